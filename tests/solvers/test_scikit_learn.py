"""Falkon inside scikit-learn's searches, pipelines and checks."""

import pickle

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

from lazyops.kernels import Gaussian, Linear
from lazyops.solvers import Falkon
from tests.solvers.ridge import ridge

pytestmark = pytest.mark.usefixtures("any_backend")

X, W = np.random.default_rng(0).normal(size=(60, 2)), np.arange(60) % 7
Y = np.sin(X[:, 0]) + 3
# Each fold is scored on the rows that it was fitted to, which is what the oracle predicts.
FOLDS = [(np.arange(40), np.arange(40))]


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_it_passes_the_estimator_checks(fit_intercept):
    with pytest.warns(UserWarning, match="does not inherit from"):
        results = check_estimator(Falkon(fit_intercept=fit_intercept), on_skip=None)
    passed = {each["check_name"] for each in results if each["status"] == "passed"}
    assert "check_sample_weight_equivalence_on_dense_data" in passed


def test_a_search_reaches_the_default_kernel_which_no_two_models_share():
    model = Falkon(n_centers=9, random_state=0)
    search = GridSearchCV(model, {"kernel__sigma": [0.01, 2.0]}, cv=2).fit(X, Y)
    assert search.best_estimator_.kernel_.sigma == 2.0
    model.fit(X, Y).kernel_.sigma = 5.0
    assert (
        model.kernel is None and model.get_params()["kernel__sigma"] == Falkon().fit(X, Y).kernel_.sigma == 1
    )
    with pytest.raises(ValueError, match="sigma must be finite and above 0"):
        model.set_params(kernel__sigma=0)
    assert model.kernel is None


def test_a_search_reaches_the_parts_of_a_combination():
    grid = {"kernel__k1__k2__sigma": [0.01, 2.0], "kernel__k1__k1__constant_value": [1e-9, 1.0]}
    model = Falkon(2.0 * Gaussian() + Linear(), 1e-4, 9, fit_intercept=True, random_state=0)
    best = GridSearchCV(model, grid, cv=2).fit(X, Y).best_estimator_
    assert repr(best.kernel_) == "1.0 * Gaussian(sigma=2.0) + Linear()"
    assert repr(model.kernel) == "2.0 * Gaussian(sigma=1.0) + Linear()"


def test_a_search_and_a_pipeline_pass_weights_on():
    model = Falkon(penalty=0.1, centers=X[:5], fit_intercept=True)
    expected, _ = ridge(RBF(2.0), X, Y, X[:5], 0.1, W)
    search = GridSearchCV(model, {"kernel__sigma": [2.0]}, cv=2).fit(X, Y, sample_weight=W)
    pipeline = make_pipeline(FunctionTransformer(), clone(model).set_params(kernel__sigma=2.0))
    for fitted in (search, pipeline.fit(X, Y, falkon__sample_weight=W)):
        np.testing.assert_allclose(fitted.predict(X), expected, atol=1e-6)


def test_metadata_routing_passes_weights_where_they_are_requested():
    model = Falkon(penalty=0.1, centers=X[:5], fit_intercept=True)
    with pytest.raises(RuntimeError, match="enable_metadata_routing=True"):
        model.set_fit_request(sample_weight=True)
    with sklearn.config_context(enable_metadata_routing=True):
        with pytest.raises(UnsetMetadataPassedError, match=r"Falkon\.fit"):
            cross_validate(model, X, Y, cv=FOLDS, params={"sample_weight": W})
        model.set_fit_request(sample_weight="other").set_score_request(sample_weight=True).set_fit_request()
        pipeline = make_pipeline(FunctionTransformer(), pickle.loads(pickle.dumps(model)))
        scores = cross_validate(pipeline, X, Y, cv=FOLDS, params={"other": W, "sample_weight": W[::-1]})
    expected, _ = ridge(RBF(), X[:40], Y[:40], X[:5], 0.1, W[:40])
    assert scores["test_score"] == pytest.approx(r2_score(Y[:40], expected, sample_weight=W[::-1][:40]))
