"""What scikit-learn expects of a regressor, without importing it before it asks."""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyops._errors import ShapeError
from lazyops._estimator_parameters import Parametrised
from lazyops.solvers import _data, _frames


class NotFittedError(ValueError, AttributeError, RuntimeError):
    """The model has not been fitted. Where scikit-learn is in use, this is also its error of that name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _not_fitted, self.args


@functools.cache
def _joined_with(other: type) -> type[NotFittedError]:
    return type("NotFittedError", (NotFittedError, other), {"__module__": __name__})


def _not_fitted(message: str) -> NotFittedError:
    theirs = sys.modules.get("sklearn.exceptions")
    return (NotFittedError if theirs is None else _joined_with(theirs.NotFittedError))(message)


class Regressor(Parametrised, ABC):
    _estimator_type = "regressor"  # for scikit-learn before 1.6
    n_features_in_: int
    feature_names_in_: np.ndarray
    # Of the frames that were fitted. Unlike scikit-learn's names, they may be integers.
    _feature_labels: _frames.Labels | None = None
    _target_labels: _frames.Labels | None = None

    @abstractmethod
    def predict(self, X: Any) -> Any: ...

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the predictions, averaged over the targets."""
        predicted = _data.numeric(self.predict(X), "the prediction").detach().cpu().double()
        truth = _data.targets(y, predicted).detach().cpu().double()
        if truth.numel() != predicted.numel() or not len(truth):
            raise ShapeError(
                f"score: y has shape {tuple(truth.shape)}, and the predictions {tuple(predicted.shape)}"
            )
        truth, predicted = truth.reshape(len(truth), -1), predicted.reshape(len(truth), -1)
        if truth.shape[1] > 1:
            order = _frames.order(_frames.labels_of(y), self._target_labels, "y", "the y that was fitted")
            truth = truth if order is None else truth[:, order]
        weights = (
            torch.ones_like(truth[:, 0])
            if sample_weight is None
            else _data.numeric(sample_weight, "sample_weight").to(truth)
        )
        if weights.shape != (len(truth),):
            raise ShapeError(f"score: sample_weight has shape {tuple(weights.shape)} for {len(truth)} points")
        errors = weights @ (truth - predicted) ** 2
        spreads = weights @ (truth - weights @ truth / weights.sum()) ** 2
        return torch.where(spreads == 0, (errors == 0).double(), 1 - errors / spreads).mean().item()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_features_in_")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        targets = TargetTags(required=True, multi_output=True)
        return Tags(estimator_type="regressor", target_tags=targets, regressor_tags=RegressorTags())

    def _require_fitted(self, method: str) -> None:
        if not self.__sklearn_is_fitted__():
            raise _not_fitted(f"this {type(self).__name__} is not fitted yet; call fit before {method}")

    def _note_columns(
        self, count: int, features: _frames.Labels | None, targets: _frames.Labels | None
    ) -> None:
        self.n_features_in_, self._feature_labels, self._target_labels = count, features, targets
        vars(self).pop("feature_names_in_", None)
        if features and all(isinstance(label, str) for label in features):
            self.feature_names_in_ = np.array(features, dtype=object)

    def _fitted_labels(self) -> _frames.Labels | None:
        names = getattr(self, "feature_names_in_", None)
        return self._feature_labels if names is None else list(map(str, names))

    def _points_like_those_fitted(self, X: Any) -> Tensor:
        if _frames.disagree(labels := _frames.labels_of(X), fitted := self._fitted_labels()):
            raise ValueError(
                f"The feature names should match those that were passed during fit, {fitted}, in the "
                f"same order, but are {labels}"
            )
        points = _data.points(X, "X")
        if points.shape[1] != self.n_features_in_:
            raise ShapeError(
                f"X has {points.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input (shape {tuple(points.shape)})"
            )
        return points
