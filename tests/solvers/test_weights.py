"""Falkon's weights and intercept."""

import numpy as np
import pytest
import torch
from sklearn.gaussian_process.kernels import RBF, DotProduct
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import lazyops
from lazyops.kernels import Gaussian, Linear, Streamed
from lazyops.solvers import Falkon, _triangular
from tests.solvers.ridge import ridge

pd = pytest.importorskip("pandas")
pytestmark = [pytest.mark.usefixtures("any_backend"), pytest.mark.filterwarnings("error::UserWarning")]


def data(n=60, width=3, targets=(), seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, width))
    y = np.sin(x @ rng.normal(size=(width, *targets))) + 0.1 * rng.normal(size=(n, *targets))
    return x, y + 5 * rng.normal(size=targets), rng.integers(0, 5, n)


X, Y, W = data()


@pytest.mark.parametrize("seed", range(12))
def test_it_solves_the_joint_problem_for_coefficients_and_intercept(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    n, m, width, panel = map(int, rng.integers([40, 1, 2, 4], [200, 20, 5, 12]))
    monkeypatch.setattr(_triangular, "PANEL_WIDTH", panel)
    x, y, counts = data(n, width, [(), (1,), (3,)][rng.integers(3)], seed)
    weights, fit_intercept = [None, counts, np.exp(4 * rng.normal(size=n))][seed % 3], seed % 4 > 0
    centers = {"centers": rng.normal(size=(m, width))} if seed < 6 else {"n_centers": m, "random_state": seed}
    model = Falkon(Gaussian(1.0), 1e-3, fit_intercept=fit_intercept, **centers).fit(x, y, weights)
    predicted, intercept = ridge(RBF(1.0), x, y, model.centers_, 1e-3, weights, fit_intercept)
    np.testing.assert_allclose(model.predict(x), predicted, atol=1e-5, strict=True)
    np.testing.assert_allclose(model.intercept_.numpy(), intercept, atol=1e-5, strict=True)


def test_with_a_linear_kernel_it_is_ridge_and_with_every_point_a_centre_kernel_ridge():
    x, alpha = X + 3, 0.1 * W.sum()
    ours, theirs = Falkon(Linear(), 0.1, 9, fit_intercept=True).fit(x, Y, W), Ridge(alpha).fit(x, Y, W)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-6)
    np.testing.assert_allclose(ours.coef_ @ ours.centers_, theirs.coef_, atol=1e-6)
    expected = KernelRidge(alpha, kernel="rbf", gamma=0.5).fit(x, Y, W).predict(x)
    np.testing.assert_allclose(Falkon(penalty=0.1).fit(x, Y, W).predict(x), expected, atol=1e-6)


def test_it_fits_float32_on_every_backend(target):
    x, y, weights = (torch.tensor(each).float() for each in (X, Y, W))
    model = Falkon(2.0 * Gaussian() + Linear(), 1e-2, centers=X[:4], fit_intercept=True).fit(x, y, weights)
    assert (model.intercept_.dtype, model.intercept_.device.type) == (torch.float32, target[1])
    expected, _ = ridge(2.0 * RBF() + DotProduct(0), X, Y, X[:4], 1e-2, W)
    np.testing.assert_allclose(model.predict(x).cpu(), expected, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("mmv_ops", [None, Streamed(2**23)])
def test_host_data_is_weighted_on_a_gpu(mmv_ops, weighted):
    x, y, weights = data(3000)
    weights = weights if weighted else None
    with lazyops.options(backend="triton"):
        model = Falkon(Gaussian(), 1e-3, 50, fit_intercept=True, mmv_ops=mmv_ops, device="cuda")
        predicted = model.fit(x, y, weights).predict(x)
    np.testing.assert_allclose(
        predicted, ridge(RBF(), x, y, model.centers_.cpu(), 1e-3, weights)[0], atol=1e-5
    )


class Dense:
    def mmv(self, kernel, x1, x2, v):
        return RBF()(x1.numpy(), x2.numpy()) @ v.numpy()


class DenseTwice(Dense):
    def dmmv(self, kernel, x1, x2, v, w):
        matrix = torch.from_numpy(RBF()(x1.numpy(), x2.numpy()))
        return matrix.T @ (matrix @ v + (0 if w is None else w))


@pytest.mark.parametrize(
    "ops", [Dense(), DenseTwice(), Streamed(2**16, "cpu")], ids=lambda x: type(x).__name__
)
@pytest.mark.parametrize(("weighted", "fit_intercept"), [(True, True), (True, False), (False, True)])
def test_any_products_fit_a_memory_map(ops, weighted, fit_intercept, tmp_path):
    x, y, weights = data(300, targets=(2,))
    np.save(tmp_path / "x.npy", x)
    weights, model = (
        weights if weighted else None,
        Falkon(None, 1e-3, 8, fit_intercept=fit_intercept, mmv_ops=ops),
    )
    model.fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y, weights)
    expected, _ = ridge(RBF(), x, y, model.centers_, 1e-3, weights, fit_intercept)
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-6)


UNEVEN = {
    "lognormal": lambda x: np.exp(5 * x[::-1, 0]),
    "zero on one side": lambda x: x[:, 0] > 0.5,
    "light on one side": lambda x: np.where(x[:, 0] > 1, 1, 1e-4),
    "one heavy row": lambda x: np.where(np.arange(len(x)) == 999, 1e6, 1),
}


@pytest.mark.parametrize("are_given", [False, True])
@pytest.mark.parametrize("kind", UNEVEN)
def test_uneven_weights_take_no_more_iterations_than_none(kind, are_given):
    x, y, _ = data(1500)
    model = Falkon(
        Gaussian(), 1e-6, 60, centers=x[:60] if are_given else None, fit_intercept=True, random_state=0
    )
    plain, weights = model.fit(x, y).n_iter_, UNEVEN[kind](x)
    assert model.fit(x, y, weights).n_iter_ <= plain
    errors = model.predict(x) - ridge(RBF(), x, y, model.centers_, 1e-6, weights)[0]
    assert np.average(errors**2, weights=weights) < 1e-12


def test_a_sample_of_all_rows_makes_the_preconditioner_exact():
    assert Falkon(None, 1e-4, 15, fit_intercept=True).fit(X, Y, W).n_iter_ <= 2
    assert Falkon(None, 1e-4, 60, fit_intercept=True).fit(X, Y).n_iter_ <= 2


@pytest.mark.parametrize("penalty", [1e-9, 0])
@pytest.mark.parametrize("weighted", [False, True])
def test_float32_stays_sound_with_a_singular_kernel_matrix(penalty, weighted):
    x = np.random.default_rng(0).uniform(-2, 2, (400, 1)).astype(np.float32)
    y, model = (
        np.sin(x[:, 0]) + 10,
        Falkon(Gaussian(0.5), penalty, centers=x[:60].repeat(2, 0), fit_intercept=True),
    )
    assert np.abs(model.fit(x, y, np.exp(x[:, 0]) if weighted else None).predict(x) - y).max() < 1e-3


def test_a_large_mean_costs_float32_coefficients_no_digits():
    model, x = Falkon(None, 1e-2, 9, fit_intercept=True, random_state=0), X.astype(np.float32)
    torch.testing.assert_close(model.fit(x, Y + 1e7, W).coef_, model.fit(x, Y, W).coef_)


def test_rows_of_weight_zero_are_as_if_they_were_not_there():
    model, kept = Falkon(None, 1e-3, 9, fit_intercept=True, random_state=0), W > 0
    expected = model.fit(X[kept], Y[kept], W[kept]).predict(X)
    np.testing.assert_allclose(model.fit(X, np.where(kept, Y, 1e9), W).predict(X), expected, atol=1e-7)
    with pytest.warns(UserWarning, match="more than the 1 points of a weight above zero"):
        model.fit(X, Y, np.arange(60) == 7)
    np.testing.assert_allclose(model.predict(X), Y[7])


def test_weights_count_however_they_are_held():
    model, frame = (
        Falkon(None, 1e-2, 9, fit_intercept=True, random_state=0),
        pd.DataFrame(X, columns=list("abc")),
    )
    expected = model.fit(X, Y, W.astype(float)).predict(X)
    score = r2_score(Y, expected, sample_weight=W)
    for weights in [
        W.tolist(),
        W.astype(np.uint32),
        np.broadcast_to(W.astype(">f4"), 60),
        W[::-1].copy()[::-1],
        pd.Series(W, index=np.arange(60)[::-1], dtype="Int64"),
        torch.tensor(W, dtype=torch.bfloat16, requires_grad=True),
        torch.tensor(W, dtype=torch.uint8),
        W * 4e307,
        W * 1e-320,
    ]:
        np.testing.assert_allclose(model.fit(frame, Y, weights).predict(frame), expected)
        assert model.score(frame, Y, weights) == pytest.approx(score)
    expected = model.fit(X, Y).predict(X)
    for weights in (3, 0.5, np.float32(2), torch.tensor(2), [True] * 60):
        np.testing.assert_array_equal(model.fit(X, Y, weights).predict(X), expected)
        assert model.score(X, Y, weights) == pytest.approx(r2_score(Y, expected))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1] * 7 + [-2] * 53, "must not be negative, but is -2 in row 7"),
        (-1.0, "must not be negative"),
        ([1] * 7 + [np.nan] * 53, "NaN or infinity, first in row 7"),
        (pd.Series([1] * 7 + [None] * 53, dtype="Int64"), "NaN or infinity, first in row 7"),
        (np.inf, "NaN or infinity"),
        (np.zeros(60), "is zero for every row"),
        ([1.0], r"has shape \(1,\) for 60 points"),
        (np.ones((60, 1)), r"has shape \(60, 1\) for 60 points"),
        ("balanced", "must hold numbers"),
        (W * 1j, "must hold real numbers"),
    ],
)
def test_bad_weights_are_named_and_leave_the_model_as_it_was(weights, message):
    model = Falkon(None, 1e-2, 9, max_iter=1).fit(X, Y)
    coefficients = model.coef_
    for method in (model.fit, model.score):
        with pytest.raises(ValueError, match=f"sample_weight .*{message}"):
            method(X, Y, weights)
    assert model.coef_ is coefficients


def test_fit_intercept_must_be_a_bool():
    with pytest.raises(TypeError, match="fit_intercept must be True or False, not 'no'"):
        Falkon(fit_intercept="no").fit(X, Y)
