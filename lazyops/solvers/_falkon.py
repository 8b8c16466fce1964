"""The Falkon estimator. It is a regressor of scikit-learn, without importing that before it asks."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from lazyops._errors import ShapeError
from lazyops._estimator_parameters import Parametrised
from lazyops.kernels._kernel import Kernel
from lazyops.kernels._products import Products
from lazyops.kernels._ready_made import Gaussian
from lazyops.solvers import _data, _fitting, _frames, _saving
from lazyops.solvers._routing import RoutesWeights

F = TypeVar("F", bound="Falkon")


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


class Falkon(Parametrised, RoutesWeights):
    """Kernel ridge regression on a few centres, in memory of the order of the data plus centres².

    >>> x = torch.linspace(0, 6, 200)[:, None]
    >>> model = lazyops.solvers.Falkon(lazyops.kernels.Gaussian(1.0), 1e-7, 30, random_state=0)
    >>> model.fit(x, x[:, 0].sin()).predict(torch.tensor([[1.57]])).round(decimals=2)
    tensor([1.])

    It minimises mean(w (f(x) + intercept_ - y)²) + penalty |f|² over f = Σ coef_[j] kernel(·, centers_[j]),
    where w are the weights of `fit`. The method is conjugate gradients with the two-Cholesky preconditioner
    of Rudi, Carratino and Rosasco (2017) and Meanti et al. (2020).

    kernel: a symmetric positive semidefinite `Kernel`. By default `Gaussian(1.0)`, which `kernel__sigma`
        reaches.
    penalty: with every point a centre, the model is scikit-learn's `KernelRidge` with alpha = n * penalty.
    n_centers: how many distinct rows to draw as centres, by default 1,000. If there are fewer, all are taken.
    fit_intercept: whether to fit `intercept_`, which is not penalised. Otherwise it is zero.
    centers: the centres themselves, in which case `n_centers` and `random_state` do not count. Duplicates do
        no harm. The columns of a data frame are matched with those of X by name.
    max_iter: the most iterations. By default 200, with a warning if that is not enough. A limit that
        you set gets no warning.
    tol: the relative residual at which to stop. By default 1e-5 in float32 and 1e-8 in float64.
    random_state: a seed or a generator for the draw. Without one, `torch.manual_seed` decides.
    mmv_ops: computes every product with the data. It has `mmv(kernel, x1, x2, v)` and may have
        `dmmv(kernel, x1, x2, v, w)`. See `lazyops.kernels.Streamed` and `lazyops.distributed.Sharded`.
        It gets the model's kernel and tensors of one dtype on the device of X, with `v` of shape (M, k) and
        `w` perhaps None. The data may be `x1` or `x2`. An iteration calls `dmmv` once, or `mmv` twice if
        there is no `dmmv`, or with uneven weights or an intercept. The preconditioner uses the kernel itself.
    device: where to compute, by default where X is. An `mmv_ops` still gets X where it is.

    Products are in the dtype of X, with halves in float32 and integers in float64. The factors and the
    iteration are in float64. Coefficients that are large and cancel would turn rounding into noise in the
    predictions. So the objective has a term of at least m ε k max(10 ε k, penalty / 100) |coef_|², for m
    centres, the dtype's precision ε and the mean k of the kernel's diagonal, and the iteration restarts from
    the true residual when that noise outweighs it. In float64 the term is negligible.
    """

    kernel_: Kernel
    centers_: Tensor
    coef_: Tensor
    intercept_: Tensor
    n_iter_: int
    residual_: float
    n_features_in_: int
    feature_names_in_: np.ndarray
    # Of the frames that were fitted. Unlike scikit-learn's names, they may be integers.
    _feature_labels: _frames.Labels | None = None
    _target_labels: _frames.Labels | None = None
    _estimator_type = "regressor"  # for scikit-learn before 1.6

    def __init__(
        self,
        kernel: Any = None,
        penalty: float = 1e-6,
        n_centers: int | None = None,
        *,
        fit_intercept: bool = False,
        centers: Any = None,
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Any = None,
        mmv_ops: Any = None,
        device: Any = None,
    ) -> None:
        self.kernel = kernel
        self.penalty = penalty
        self.n_centers = n_centers
        self.fit_intercept = fit_intercept
        self.centers = centers
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.mmv_ops = mmv_ops
        self.device = device

    def fit(self: F, X: Any, y: Any, sample_weight: Any = None) -> F:
        """Fit `y`, of shape (n,) or (n, k), at the points `X`, of shape (n, d), and return this model.

        X, y: tensors, arrays, lists, or frames of pandas, Polars or Arrow. Rows go by position. A frame's
            columns count by their values, so nullable numbers work, and a missing one is NaN. NaN, infinity,
            text, dates, durations, and complex or sparse data raise an error that names the row or column.
        sample_weight: a scalar, or a number from 0 for each row. They are scaled to a mean of 1, so `penalty`
            keeps its meaning. A row of weight zero is never drawn as a centre. With uneven weights the
            preconditioner is made from a sample of about 5 rows for each centre, which takes about ten times
            the arithmetic of the plain one, and far fewer iterations.

        It sets `centers_`, `coef_`, `intercept_`, `n_iter_`, `residual_`, `n_features_in_`, from a frame
        `feature_names_in_`, and `kernel_`. That is a copy of a ready-made kernel, so later changes to the
        bandwidth do not reach it. A custom kernel is not copied, and must stay as it was fitted.

        A fit that fails leaves the model as it was. One of over half a second shows a progress bar on a
        terminal, unless `TQDM_DISABLE=1`.
        """
        self._adopt(_fitting.fit(self, X, y, sample_weight))
        return self

    @overload
    def predict(self, X: Tensor) -> Tensor: ...
    @overload
    def predict(self, X: Any) -> Any: ...
    def predict(self, X: Any) -> Any:
        """The fitted function at the points `X`, with the shape of a row of `y` for each.

        A tensor gives a tensor on its device, with a gradient. Anything else gives a NumPy array. A frame
        must have the columns that were fitted, in their order.
        """
        self._require_fitted("predict")
        x, mmv_ops = self._points_like_those_fitted(X), _fitting.local_ops(self.mmv_ops)
        dtype = torch.promote_types(x.dtype, self.coef_.dtype)
        with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
            operand = _fitting.as_operand(x, dtype, mmv_ops, self.device)
            centers, weights = (each.to(operand.device, dtype) for each in (self.centers_, self.coef_))
            product = Products(mmv_ops, self.kernel_).mmv(operand, centers, weights.reshape(len(centers), -1))
            predicted = product.reshape(len(x), *weights.shape[1:]).to(x.device, dtype)
            predicted = predicted + self.intercept_.to(predicted)
        return predicted if isinstance(X, Tensor) else predicted.numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the predictions, averaged over the targets. A frame `y` has its columns matched by name."""
        predicted = _data.numeric(self.predict(X), "the prediction").detach().cpu().double()
        truth = _data.targets(y, predicted).detach().cpu().double()
        if truth.numel() != predicted.numel() or not len(truth):
            raise ShapeError(
                f"score: y has shape {tuple(truth.shape)}, and the predictions {tuple(predicted.shape)}"
            )
        truth, predicted = truth.reshape(len(truth), -1), predicted.reshape(len(truth), -1)
        if truth.shape[1] > 1:
            order = _frames.order(_frames.labels_of(y), self._target_labels, "y", "the y that was fitted")
            truth = truth[:, order]
        weights = _data.weights(1 if sample_weight is None else sample_weight, len(truth))
        weights = weights / _data.heaviest(weights.max().item())
        errors = weights @ (truth - predicted) ** 2
        spreads = weights @ (truth - weights @ truth / weights.sum()) ** 2
        return torch.where(spreads == 0, (errors == 0).double(), 1 - errors / spreads).mean().item()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model. If that is interrupted, an earlier file at `path` stays whole.

        The file is a dictionary that `torch.load(path, weights_only=True)` reads, with these keys:

        format, version: "lazyops.Falkon" and 2. Version 1 has no `intercept`, no `fit_intercept` and no
            combined kernel.
        kernel: a dictionary of its `name` and `parameters`, which are None and empty for a custom kernel. The
            parts of a combination are such dictionaries too.
        centers, coefficients, intercept: CPU tensors of shapes (m, d), (m,) or (m, k), and () or (k,).
        settings: `penalty`, `n_centers`, `fit_intercept`, `max_iter`, `tol` and `random_state`, which is None
            unless it is an integer.
        centers_were_given: a bool.
        feature_names, target_names: the labels of a frame's columns as a list, or None. The second may be
            absent.
        iterations, residual: of the fit.
        """
        self._require_fitted("save")
        _saving.write(_saving.contents_of(self), path)

    @classmethod
    def load(cls: type[F], path: str | os.PathLike[str], kernel: Any = None, mmv_ops: Any = None) -> F:
        """Read a saved model, to the CPU.

        Every release reads all earlier versions. A damaged, foreign or later file raises `ModelFileError`.
        A file holds no code, so a custom kernel must be passed again, as must a combination that has one.
        """
        parameters, fit = _saving.read(path, kernel)
        model = cls(**parameters, mmv_ops=mmv_ops)
        model._adopt(fit)
        return model

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of the first release have no intercept."""
        vars(self).update({"fit_intercept": False} | state)
        if "coef_" in state and "intercept_" not in state:
            self.intercept_ = self.coef_.new_zeros(self.coef_.shape[1:])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_features_in_")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        targets = TargetTags(required=True, multi_output=True)
        return Tags(estimator_type="regressor", target_tags=targets, regressor_tags=RegressorTags())

    def _in_effect(self, name: str, value: Any) -> Any:
        return Gaussian() if name == "kernel" and value is None else value

    def _require_fitted(self, method: str) -> None:
        if not self.__sklearn_is_fitted__():
            raise _not_fitted(f"this {type(self).__name__} is not fitted yet; call fit before {method}")

    def _adopt(self, fit: _fitting.Fit) -> None:
        self.kernel_, self.centers_, self.coef_, self.intercept_ = fit[:4]
        self.n_iter_, self.residual_, features, targets = fit[4:]
        self._feature_labels, self._target_labels = features, targets
        self.n_features_in_ = fit.centers.shape[1]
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
