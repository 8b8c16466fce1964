import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.gaussian_process import kernels as processes

from lazyops.kernels import Constant, Gaussian, Kernel, Laplacian, Linear, Matern, Polynomial, Streamed
from lazyops.solvers import Falkon, ModelFileError, NotFittedError
from tests.processes import ROOT

pytestmark = pytest.mark.usefixtures("any_backend")

# Never regenerate them: they stand for the files that users have.
VERSION_1 = ROOT / "tests/data/falkon-1.pt"
VERSION_2 = ROOT / "tests/data/falkon-2.pt"
X = np.random.default_rng(0).normal(size=(12, 2))


def fitted(kernel):
    return Falkon(
        kernel, np.float64(1e-2), np.int64(3), fit_intercept=np.True_, max_iter=2, random_state=0
    ).fit(X, X[:, 0])


@pytest.mark.parametrize(
    "kernel",
    [
        Gaussian(torch.nn.Parameter(torch.tensor([1.0, 2.0]))),
        Laplacian(np.float32(2), p=1),
        Matern(np.array([1.0, 2.0]), np.inf),
        Polynomial(2),
        Linear(),
        Constant(2),
        sum([Gaussian(), torch.nn.Parameter(torch.tensor(2.0)) * Linear(), np.float32(3)]),
        (Matern([1.0, 2.0]) + 1) ** 2 * Polynomial(2),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_a_ready_made_kernel_is_stored_by_name(kernel, tmp_path):
    model = fitted(kernel)
    model.save(tmp_path / "model")
    assert torch.load(tmp_path / "model", weights_only=True)["kernel"]["name"] == type(kernel).__name__
    loaded = Falkon.load(str(tmp_path / "model"))
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_array_equal(loaded.fit(X, X[:, 0]).predict(X), model.predict(X))


class Wider(Gaussian):
    def fn(self, x_i, y_j):
        return super().fn(x_i / 2, y_j / 2)


@pytest.mark.parametrize(
    "kernel", [Kernel(lambda x, y: (x * y).sum(-1).exp()), Wider(), Linear() + 2.0 * Wider()]
)
def test_a_custom_kernel_must_be_passed_again(kernel, tmp_path):
    model, ops = fitted(kernel), Streamed(devices="cpu")
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"custom kernel.*Falkon\.load\(path, kernel=\.\.\.\)"):
        Falkon.load(tmp_path / "model")
    loaded = Falkon.load(tmp_path / "model", kernel, ops)
    assert loaded.mmv_ops is ops
    np.testing.assert_allclose(loaded.predict(X), model.predict(X))


def test_a_file_of_version_1_still_opens():
    model = Falkon.load(VERSION_1)
    assert (model.penalty, model.kernel.nu, list(model.feature_names_in_)) == (0.01, 2.5, ["a", "b"])
    predicted = model.predict(pytest.importorskip("pandas").DataFrame({"a": [0.5, -1.0], "b": [0.25, 2.0]}))
    np.testing.assert_allclose(
        predicted, [[0.378171512215, 0.516760056628], [-0.305123660226, 0.079831959287]], rtol=1e-9
    )


def test_a_file_of_version_1_is_saved_again_as_version_2_with_no_intercept(tmp_path):
    old = Falkon.load(VERSION_1)
    old.save(tmp_path / "model")
    new = Falkon.load(tmp_path / "model")
    assert torch.load(tmp_path / "model", weights_only=True)["version"] == 2
    assert new.fit_intercept is False and new.intercept_.tolist() == [0, 0]
    np.testing.assert_array_equal(new.predict(X), old.predict(X))


def test_a_file_and_a_pickle_of_version_2_still_open():
    contents = torch.load(VERSION_2, weights_only=True)
    theirs = 2.0 * processes.RBF([1.0, 2.0]) + processes.DotProduct(0) * 0.5
    expected = theirs(X, contents["centers"].numpy()) @ contents["coefficients"].numpy()
    for model in (Falkon.load(VERSION_2), pickle.loads(VERSION_2.with_suffix(".pickle").read_bytes())):
        assert model.fit_intercept is True and model.get_params()["kernel__k1__k1__constant_value"] == 2
        np.testing.assert_allclose(model.predict(X), expected + contents["intercept"].numpy(), rtol=1e-10)


def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupted(contents, file):
        file.write(b"half")
        raise KeyboardInterrupt

    path, model = tmp_path / "model", Falkon.load(VERSION_1)
    path.write_bytes(b"old")
    with pytest.raises(NotFittedError, match="call fit before save"):
        Falkon().save(path)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        model.save(tmp_path / "missing" / "model")
    monkeypatch.setattr(torch, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    path, whole = tmp_path / "model", VERSION_1.read_bytes()
    contents = torch.load(VERSION_1, weights_only=True)
    later, endless = torch.load(VERSION_2, weights_only=True), {"name": "Sum"}
    endless["parameters"] = {"k1": endless, "k2": endless}
    flipped = bytearray(whole)
    flipped[whole.index(contents["coefficients"].numpy().tobytes())] ^= 1
    for damaged in (b"", b"text", whole[: len(whole) // 2], flipped):
        path.write_bytes(damaged)
        with pytest.raises(ModelFileError, match="model is damaged"):
            Falkon.load(path)
    for foreign, message in [
        (torch.ones(3), "not one that Falkon.save wrote"),
        (Gaussian(), "holds Python objects"),
        (contents | {"version": 3}, "format version 3, and this lazyops reads up to version 2"),
        (later | {"intercept": torch.ones(3)}, "damaged"),
        (later | {"kernel": {"name": "Sum", "parameters": {"k1": "Linear()", "k2": 1}}}, "damaged"),
        (later | {"kernel": {"name": "Kernel", "parameters": {}}}, "damaged"),
        (later | {"kernel": endless}, "damaged"),
        (contents | {"coefficients": torch.ones(1)}, "damaged"),
        (contents | {"kernel": {}}, "damaged"),
    ]:
        torch.save(foreign, path)
        with pytest.raises(ModelFileError, match=message):
            Falkon.load(path)


def test_a_model_that_was_pickled_with_the_first_release_predicts_the_same():
    model, predicted = pickle.loads(VERSION_1.with_suffix(".pickle").read_bytes())
    np.testing.assert_allclose(model.predict(X), predicted, rtol=1e-10)
    assert model.intercept_ == 0 and clone(model).get_params()["fit_intercept"] is False
