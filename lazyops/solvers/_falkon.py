"""The Falkon estimator."""

from __future__ import annotations

import os
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from lazyops.kernels._kernel import Kernel
from lazyops.kernels._products import Products
from lazyops.solvers import _fitting, _frames, _saving
from lazyops.solvers._regressor import Regressor

F = TypeVar("F", bound="Falkon")


class Falkon(Regressor):
    """Kernel ridge regression on a few centres, in memory of the order of the data plus centres².

    >>> x = torch.linspace(0, 6, 200)[:, None]
    >>> model = lazyops.solvers.Falkon(lazyops.kernels.Gaussian(1.0), 1e-7, 30, random_state=0)
    >>> model.fit(x, x[:, 0].sin()).predict(torch.tensor([[1.57]])).round(decimals=2)
    tensor([1.])

    It minimises mean((f(x) - y)²) + penalty |f|² over f = Σ coef_[j] kernel(·, centers_[j]).

    kernel: a symmetric positive semidefinite `Kernel`. By default `Gaussian(1.0)`.
    penalty: with every point a centre, the model is scikit-learn's `KernelRidge` with alpha = n * penalty.
    n_centers: how many points to draw as centres, by default 1,000. If there are fewer, all are taken.
    centers: the centres themselves, in which case `n_centers` and `random_state` do not count. The columns of
        a data frame are matched with those of X by name.
    max_iter: the most iterations. By default 200, with a warning if that is not enough.
    tol: the relative residual at which to stop. By default 1e-5 in float32 and 1e-8 in float64.
    random_state: a seed or a generator for the draw.
    mmv_ops: computes every product with the data. It has `mmv(kernel, x1, x2, v)` and may have
        `dmmv(kernel, x1, x2, v, w)`. See `lazyops.kernels.Streamed` and `lazyops.distributed.Sharded`.
    device: where to compute, by default where X is. An `mmv_ops` still gets X where it is.
    """

    kernel_: Kernel
    centers_: Tensor
    coef_: Tensor
    n_iter_: int
    residual_: float

    def __init__(
        self,
        kernel: Any = None,
        penalty: float = 1e-6,
        n_centers: int | None = None,
        *,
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
        self.centers = centers
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.mmv_ops = mmv_ops
        self.device = device

    def fit(self: F, X: Any, y: Any) -> F:
        """Fit `y`, of shape (n,) or (n, k), at the points `X`, of shape (n, d), and return this model.

        It sets `centers_`, `coef_`, `n_iter_` and `residual_`. A fit that fails leaves the model as it was.
        """
        self.kernel_, self.centers_, self.coef_, self.n_iter_, self.residual_ = _fitting.fit(self, X, y)
        self._note_columns(self.centers_.shape[1], _frames.labels_of(X), _frames.labels_of(y))
        return self

    @overload
    def predict(self, X: Tensor) -> Tensor: ...
    @overload
    def predict(self, X: Any) -> Any: ...
    def predict(self, X: Any) -> Any:
        """The fitted function at the points `X`, with the shape of a row of `y` for each.

        A tensor gives a tensor on its device, with a gradient. Anything else gives a NumPy array.
        """
        self._require_fitted("predict")
        x, mmv_ops = self._points_like_those_fitted(X), _fitting.local_ops(self.mmv_ops)
        dtype = torch.promote_types(x.dtype, self.coef_.dtype)
        with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
            operand = _fitting.as_operand(x, dtype, mmv_ops, self.device)
            centers, weights = (each.to(operand.device, dtype) for each in (self.centers_, self.coef_))
            product = Products(mmv_ops, self.kernel_).mmv(operand, centers, weights.reshape(len(centers), -1))
            predicted = product.reshape(len(x), *weights.shape[1:]).to(x.device, dtype)
        return predicted if isinstance(X, Tensor) else predicted.numpy()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model. If that is interrupted, an earlier file at `path` stays whole."""
        self._require_fitted("save")
        _saving.write(_saving.contents_of(self), path)

    @classmethod
    def load(cls: type[F], path: str | os.PathLike[str], kernel: Any = None, mmv_ops: Any = None) -> F:
        """Read a saved model, to the CPU. A file holds no code, so a custom kernel must be passed again."""
        parameters, fitted, labels = _saving.read(path, kernel)
        model = cls(**parameters, mmv_ops=mmv_ops)
        vars(model).update(fitted)
        model._note_columns(model.centers_.shape[1], *labels)
        return model
