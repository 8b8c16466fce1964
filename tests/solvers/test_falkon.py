import io
import pickle
import re
import sys

import numpy as np
import pytest
import sklearn.exceptions
import torch
from sklearn.base import clone, is_regressor
from sklearn.datasets import load_digits
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lazyops
from lazyops.kernels import Gaussian, Kernel, Laplacian, Linear, Polynomial, Streamed
from lazyops.solvers import ConvergenceWarning, Falkon, NotFittedError, _nystrom, _triangular
from tests.processes import ROOT

pd = pytest.importorskip("pandas")
pytestmark = [pytest.mark.usefixtures("any_backend"), pytest.mark.filterwarnings("error::UserWarning")]


def data(n=60, width=3, targets=(), seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, width))
    return x, np.sin(x @ rng.normal(size=(width, *targets))) + 0.1 * rng.normal(size=(n, *targets))


def nystrom(x, y, centers, penalty, test):
    """With Gaussian(1), as a least-squares problem."""
    values, vectors = np.linalg.eigh(rbf_kernel(centers, gamma=0.5))
    root = np.sqrt(len(x) * penalty * values.clip(0))[:, None] * vectors.T
    matrix = np.vstack([rbf_kernel(x, centers, gamma=0.5), root])
    coefficients = np.linalg.lstsq(matrix, np.concatenate([y, np.zeros((len(root), *y.shape[1:]))]))[0]
    return rbf_kernel(test, centers, gamma=0.5) @ coefficients


@pytest.mark.parametrize("penalty", [1e-2, 1e-7])
@pytest.mark.parametrize(
    ("kernel", "theirs"),
    [
        (Gaussian(2.0), {"kernel": "rbf", "gamma": 1 / 8}),
        (Laplacian(2.0, p=1), {"kernel": "laplacian", "gamma": 1 / 2}),
        (Polynomial(), {"kernel": "poly"}),
        (Linear(), {"kernel": "linear"}),
    ],
)
def test_with_every_point_a_centre_it_is_kernel_ridge(kernel, theirs, penalty):
    (x, y), (test, _) = data(150, targets=(2,)), data(seed=1)
    expected = KernelRidge(alpha=150 * penalty, **theirs).fit(x, y).predict(test)
    np.testing.assert_allclose(
        Falkon(kernel, penalty, 150).fit(x, y).predict(test), expected, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("seed", range(6))
def test_with_any_centres_it_solves_the_nystrom_problem(seed, monkeypatch):
    n, m, width, panel = map(int, np.random.default_rng(seed).integers([1, 1, 2, 4], [90, 30, 5, 12]))
    monkeypatch.setattr(_triangular, "PANEL_WIDTH", panel)
    (x, y), (test, _) = data(n, width, (3,) * (seed % 2), seed), data(m, width, seed=99)
    centers = np.concatenate([test, test[: m // 2], x[:1], x[:1]])
    model = Falkon(Gaussian(1.0), 1e-3, centers=centers).fit(x, y)
    np.testing.assert_allclose(model.predict(test), nystrom(x, y, centers, 1e-3, test), atol=1e-5)


def test_it_classifies_held_out_digits():
    images, labels = load_digits(return_X_y=True)
    x, test, y, truth = train_test_split((images / 16).astype(np.float32), labels, random_state=0)
    with lazyops.options(backend="c"):
        model = Falkon(Gaussian(2.0), 1e-6, 500, max_iter=20, random_state=0).fit(x, np.eye(10)[y])
        assert (model.predict(test).argmax(1) == truth).mean() >= 0.97


@pytest.mark.parametrize("penalty", [1e-3, 1e-9, 0])
def test_float32_stays_sound_with_a_singular_kernel_matrix_and_any_penalty(penalty):
    x = np.random.default_rng(0).uniform(-2, 2, (400, 1)).astype(np.float32)
    model = Falkon(Gaussian(0.5), penalty, centers=x[:60].repeat(2, 0)).fit(x, np.sin(x[:, 0]))
    assert model.coef_.dtype == torch.float32
    assert np.abs(model.predict(x) - np.sin(x[:, 0])).max() < (0.1 if penalty == 1e-3 else 1e-3)


@pytest.mark.parametrize("kernel", [Gaussian(20.0), Linear()], ids=repr)
def test_float32_is_accurate_with_a_singular_kernel_matrix_and_a_large_penalty(kernel):
    x, y = data(150)
    narrow, wide = (Falkon(kernel, 10.0).fit(each, y).predict(each) for each in (x.astype(np.float32), x))
    assert np.linalg.norm(narrow - wide) < 1e-4 * np.linalg.norm(wide)


def test_the_homemade_mmv_ops_of_the_docs_is_used():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL)
    (source,) = (each.split("\n\n\n")[0] for each in examples if each.startswith("class Chunked"))
    namespace = {"torch": torch}
    exec(source, namespace)
    (x, y), ops = data(), namespace["Chunked"](rows=25)
    model = Falkon(Gaussian(1.0), 1e-3, centers=x[:8], mmv_ops=ops).fit(x, y)
    np.testing.assert_allclose(model.predict(x), nystrom(x, y, x[:8], 1e-3, x), atol=1e-6)
    assert len(source.splitlines()) <= 10 and ops.calls == 1 + 2 * model.n_iter_ + 1


def test_it_fits_on_every_backend(target):
    x, y = data(40, 2)
    model = Falkon(Gaussian(1.0), 1e-2, centers=x[:4]).fit(torch.tensor(x).float(), torch.tensor(y))
    predicted = model.predict(torch.tensor(x).float())
    assert predicted.device.type == target[1]
    np.testing.assert_allclose(predicted.cpu(), nystrom(x, y, x[:4], 1e-2, x), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("mmv_ops", [None, Streamed(2**23)])
def test_host_data_can_be_fitted_on_a_gpu(mmv_ops):
    x, y = data(3000)
    with lazyops.options(backend="triton"):
        model = Falkon(Gaussian(1.0), 1e-3, centers=x[:50], mmv_ops=mmv_ops, device="cuda").fit(x, y)
        np.testing.assert_allclose(model.predict(x), nystrom(x, y, x[:50], 1e-3, x), atol=1e-5)


class Dense:
    def __init__(self):
        self.calls = []

    def mmv(self, kernel, x1, x2, v):
        self.calls.append(("mmv", len(x1), len(x2)))
        return rbf_kernel(x1, x2, gamma=0.5) @ v.numpy()


class DenseTwice(Dense):
    def dmmv(self, kernel, x1, x2, v, w):
        self.calls.append(("dmmv", len(x1), len(x2)))
        matrix = torch.from_numpy(rbf_kernel(x1, x2, gamma=0.5))
        return matrix.T @ (matrix @ v + (0 if w is None else w))


@pytest.mark.parametrize(
    ("ops", "step"), [(Dense(), [("mmv", 60, 8), ("mmv", 8, 60)]), (DenseTwice(), [("dmmv", 60, 8)])]
)
def test_every_product_with_the_data_goes_through_the_mmv_ops(ops, step):
    def only_between_centres(x, y):
        assert max(len(x), y.shape[1]) <= 8
        return Gaussian(1.0).fn(x, y)

    x, y = data()
    model = Falkon(Kernel(only_between_centres), 1e-3, centers=x[:8], mmv_ops=ops).fit(x, y)
    np.testing.assert_allclose(model.predict(x[:20]), nystrom(x, y, x[:8], 1e-3, x[:20]), atol=1e-6)
    assert ops.calls == [("mmv", 8, 60), *step * model.n_iter_, ("mmv", 20, 8)]


def test_an_mmv_ops_gets_one_dtype_whatever_it_returns():
    class Widening:
        def mmv(self, kernel, x1, x2, v):
            return (kernel.fn(x1[:, None], x2[None]) @ v).double()

    x, y = data()
    model = Falkon(Gaussian(1.0), 1e-2, centers=x[:8], mmv_ops=Widening()).fit(x.astype(np.float32), y)
    np.testing.assert_allclose(model.predict(x), nystrom(x, y, x[:8], 1e-2, x), atol=1e-4)


def test_a_kernel_with_float32_weights_is_fitted():
    x, y = (torch.from_numpy(each).float() for each in data())
    layer = torch.nn.Linear(3, 3)
    model = Falkon(lambda a, b: Gaussian().fn(layer(a), layer(b)), 1e-2, centers=x[:9]).fit(x, y)
    features = layer(x).detach().double().numpy()
    np.testing.assert_allclose(
        model.predict(x), nystrom(features, y, features[:9], 1e-2, features), atol=1e-3
    )


def test_a_fitted_model_keeps_the_bandwidth_that_it_was_fitted_with():
    (x, y), kernel = data(), Gaussian(torch.ones(3))
    model = Falkon(kernel, 1e-2, 9).fit(x, y)
    predicted = model.predict(x)
    kernel.sigma.mul_(2)
    kernel.set_params(sigma=3.0)
    np.testing.assert_array_equal(model.predict(x), predicted)


def test_the_seed_decides_the_centres():
    x, y = data()
    first, again, other = (Falkon(None, 1e-2, 9, random_state=seed).fit(x, y).centers_ for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert len({tuple(row) for row in first.tolist()} & {tuple(row) for row in x.tolist()}) == 9


def test_tensors_arrays_frames_and_lists_give_one_model():
    x, y = data()
    model, frame = Falkon(Gaussian(), 1e-2, 9, random_state=0), pd.DataFrame(x, columns=list("abc"))
    expected = model.fit(x, y).predict(x)
    assert (type(expected), expected.shape) == (np.ndarray, (60,))
    for points, targets in [(x.tolist(), y.tolist()), (x[::-1].copy()[::-1], y), (frame, pd.Series(y))]:
        np.testing.assert_allclose(model.fit(points, targets).predict(points), expected)
    assert list(model.feature_names_in_) == list("abc")
    with pytest.raises(ValueError, match=r"feature names should match.*\['c', 'b', 'a'\]"):
        model.predict(frame[list("cba")])
    tensor = torch.from_numpy(x).requires_grad_()
    predicted = model.fit(tensor, torch.from_numpy(y)[:, None]).predict(tensor)
    torch.testing.assert_close(predicted, torch.from_numpy(expected)[:, None])
    assert (
        predicted.requires_grad and not model.coef_.requires_grad and not hasattr(model, "feature_names_in_")
    )
    whole = (4 * x).astype(int)
    np.testing.assert_allclose(
        model.fit(whole, y > 0).predict(whole), model.fit(1.0 * whole, 1.0 * (y > 0)).predict(whole)
    )
    assert model.predict(x[:0]).shape == (0,)


def test_it_is_a_scikit_learn_regressor():
    (x, y), kernel = data(targets=(2,)), Gaussian(0.01)
    model = Falkon(kernel, 1e-3, 20, random_state=0)
    assert is_regressor(model) and clone(model).get_params()["kernel__sigma"] == 0.01
    assert repr(model) == "Falkon(kernel=Gaussian(sigma=0.01), penalty=0.001, n_centers=20, random_state=0)"
    search = GridSearchCV(
        make_pipeline(StandardScaler(), model), {"falkon__kernel__sigma": [0.01, 2.0]}, cv=2
    )
    assert search.fit(x, y).best_params_ == {"falkon__kernel__sigma": 2.0}
    predicted, weights = model.set_params(kernel__sigma=2.0).fit(x, y).predict(x), np.arange(60)
    assert kernel.sigma == 0.01
    assert model.score(x, y, weights) == pytest.approx(r2_score(y, predicted, sample_weight=weights))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(x), predicted)
    for error in (sklearn.exceptions.NotFittedError, NotFittedError):
        with pytest.raises(error, match="call fit before predict") as caught:
            clone(model).predict(x)
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), error)


def test_more_centres_than_points_makes_every_point_a_centre():
    x, y = data(12)
    with pytest.warns(UserWarning, match="n_centers = 50 is more than the 12 points") as caught:
        model = Falkon(Gaussian(), 1e-2, 50).fit(x, y)
    assert model.centers_.tolist() == x.tolist() and caught[0].filename == __file__


def test_only_the_default_limit_on_iterations_warns(monkeypatch):
    x, y = data()
    model = Falkon(Gaussian(), 1e-6, 20, max_iter=2).fit(x, y)
    assert model.n_iter_ == 2 and model.residual_ > 1e-3
    monkeypatch.setattr("lazyops.solvers._fitting.DEFAULT_MAX_ITER", 2)
    with pytest.warns(ConvergenceWarning, match="after 2 iterations"):
        model.set_params(max_iter=None).fit(x, y)


@pytest.mark.parametrize(("is_terminal", "quiet_seconds"), [(True, 0), (False, 0), (True, 1e6)])
def test_a_long_fit_on_a_terminal_shows_progress(is_terminal, quiet_seconds, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_nystrom, "QUIET_SECONDS", quiet_seconds)
    Falkon(Gaussian(), 1e-2, 9, max_iter=3).fit(*data())
    assert ("Falkon" in stream.getvalue()) == bool(stream.getvalue()) == (is_terminal and not quiet_seconds)


class Returning:
    def __init__(self, change):
        self.mmv = lambda kernel, x1, x2, v: change(kernel.mmv(x1, x2, v))


def spoiled(array, value):
    array = array.copy()
    array[7] = value
    return array


X, Y = data()


@pytest.mark.parametrize(
    ("parameters", "x", "y", "error", "message"),
    [
        (
            {},
            spoiled(X, np.nan),
            Y,
            ValueError,
            r"X of shape \(60, 3\) contains NaN or infinity, first in row 7",
        ),
        ({}, X, spoiled(Y, np.inf), ValueError, "y of shape .* contains NaN or infinity"),
        ({}, pd.DataFrame(spoiled(X, np.nan)).astype("Float64"), Y, ValueError, "contains NaN"),
        ({}, X, Y[1:], ValueError, r"X has shape \(60, 3\) and y has shape \(59,\)"),
        ({}, X[:, 0], Y, ValueError, r"\(points, features\), but has shape \(60,\)"),
        ({}, X[:0], Y[:0], ValueError, "X has no points"),
        ({}, X, np.array(["a"] * 60), ValueError, "y must hold numbers"),
        ({}, np.zeros((60, 1), "datetime64[s]"), Y, TypeError, "X must hold numbers"),
        ({"centers": X[:, :2]}, X, Y, ValueError, r"centers must have shape \(m, 3\)"),
        ({"centers": spoiled(X, np.nan)}, X, Y, ValueError, "centers of shape .* contains NaN"),
        ({"penalty": -1}, X, Y, ValueError, "penalty must be finite and at least 0"),
        ({"n_centers": 0}, X, Y, ValueError, "n_centers must be at least 1"),
        ({"random_state": "a"}, X, Y, ValueError, "random_state must be"),
        ({"kernel": "rbf"}, X, Y, TypeError, "such as Gaussian"),
        ({"kernel": lambda x, y: (x - y).abs().sum(-1)}, X, Y, ValueError, "not positive semidefinite"),
        ({"kernel": lambda x, y: (x * y).sum(-1).log()}, X, Y, ValueError, "NaN or infinity between centres"),
        ({"mmv_ops": object()}, X, Y, TypeError, r"a method mmv\(kernel, x1, x2, v\)"),
        ({"mmv_ops": Returning(torch.t)}, X, Y, ValueError, r"mmv_ops.mmv must return shape \(9, 1\)"),
        ({"mmv_ops": Returning(lambda v: v * np.nan)}, X, Y, ValueError, "a product .* gave NaN"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(parameters, x, y, error, message):
    model = Falkon(Gaussian(), 1e-2, 9, max_iter=1).fit(X, Y)
    coefficients = model.coef_
    with pytest.raises(error, match=message):
        model.set_params(**parameters).fit(x, y)
    assert model.coef_ is coefficients


def test_predict_checks_its_points():
    model = Falkon(Gaussian(), 1e-2, 9, max_iter=1).fit(X, Y)
    with pytest.raises(ValueError, match="X has 2 features, but Falkon is expecting 3"):
        model.predict(X[:, :2])
    with pytest.raises(ValueError, match="contains NaN"):
        model.predict(spoiled(X, np.nan))
    with pytest.raises(ValueError, match=r"sample_weight has shape \(3,\) for 60 points"):
        model.score(X, Y, np.ones(3))
