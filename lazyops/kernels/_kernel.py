"""A kernel from any formula, and its two products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyops._compat.numpy_inputs import Unshared, can_share
from lazyops._compat.torch_internals import memory_of
from lazyops._estimator_parameters import Parametrised
from lazyops._frontends.fuse import trace
from lazyops._graph import walk
from lazyops._tensor import LazyTensor
from lazyops.kernels import _operands
from lazyops.kernels._tracing import Pairs, pairs_of


class Kernel(Parametrised):
    """The kernel whose matrix is `fn(x_i, y_j)`, for points of shapes (N, 1, D) and (1, M, D).

    >>> cauchy = lazyops.kernels.Kernel(lambda x, y: 1 / (1 + ((x - y) ** 2).sum(-1)))
    >>> points = torch.tensor([[0.0], [1.0]])
    >>> cauchy.mmv(points, points, torch.tensor([2.0, 4.0]))
    tensor([4., 5.])

    `fn` is plain torch code. It is traced as under `fuse` at each call, so its reductions are lazy, and
    gradients reach the tensors that it closes over. A subclass may define `fn` as a method instead.
    """

    def __init__(self, fn: Callable[[Tensor, Tensor], Any] | None = None) -> None:
        if callable(fn):
            self.fn: Callable[..., Any] = fn
        elif fn is not None or not hasattr(type(self), "fn"):
            raise TypeError(f"Kernel takes a function of x_i and y_j, not {type(fn).__name__}")

    @classmethod
    def _parameter_names(cls) -> list[str]:
        return [name for name in super()._parameter_names() if name != "fn" or not hasattr(cls, "fn")]

    def __call__(self, x1: Any, x2: Any) -> Tensor:
        """The stored matrix, of shape (N, M)."""
        return self.lazy(x1, x2).materialize()

    def lazy(self, x1: Any, x2: Any) -> LazyTensor:
        """The matrix as a LazyTensor of shape (N, M), for points of shapes (N, D) and (M, D)."""
        points = _operands.points("kernel", x1, x2)
        matrix = self._pairs(*points, _operands.float_dtype(*points)).matrix
        for given, tensor in zip((x1, x2), points, strict=True):
            # A fused function reads its arguments as they are now.
            if isinstance(given, np.ndarray) and not can_share(given) and not trace.is_recording():
                _follow(matrix, tensor, given)
        return matrix

    def mmv(self, x1: Any, x2: Any, v: Any) -> Tensor:
        """K(x1, x2) v as a tensor, for `v` of shape (M,) or (M, k). The matrix is never stored."""
        x1, x2, v, _, dtype = _operands.operands("mmv", x1, x2, v)
        product: Tensor = self._pairs(x1, x2, dtype).matrix @ v.to(dtype)
        return product

    def dmmv(self, x1: Any, x2: Any, v: Any, w: Any = None) -> Tensor:
        """Kᵀ(K v + w) for K = K(x1, x2), which need not be symmetric. `w` has the shape of K v."""
        x1, x2, v, w, dtype = _operands.operands("dmmv", x1, x2, v, w)
        matrix = self._pairs(x1, x2, dtype).matrix
        inner = matrix @ v.to(dtype)
        inner = inner if w is None else inner + w
        product: Tensor = (matrix.mT @ inner[..., None])[..., 0] if v.ndim == 1 else matrix.mT @ inner
        return product

    def _frozen(self) -> Kernel:
        """One that later changes to the parameters do not reach. What a function reads cannot be copied."""
        return self

    def _pairs(self, x1: Tensor, x2: Tensor, dtype: torch.dtype) -> Pairs:
        return pairs_of(self.fn, x1, x2, dtype)


def _follow(formula: LazyTensor, copy: Tensor, array: np.ndarray) -> None:
    """Make the leaves that are views of the copy read the array anew at each evaluation."""
    for node in walk([formula._node]):
        is_alike = isinstance(node.data, Tensor) and node.dtype is copy.dtype and node.numel
        if is_alike and memory_of(node.data) == memory_of(copy):
            node.data = Unshared(array, node.data)


def as_kernel(kernel: Any) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(f"the kernel must be a lazyops.kernels.Kernel, such as Gaussian(1.0), not {kernel!r}")
    return Kernel(kernel)
