"""The two products of an `mmv_ops`, which may be missing, lack `dmmv`, or return the wrong thing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lazyops._arguments import as_tensor
from lazyops._errors import ShapeError
from lazyops.kernels._kernel import Kernel
from lazyops.kernels._operands import float_dtype


class Products:
    """Of a symmetric kernel. With no rows in `x1`, the `mmv_ops` is not troubled."""

    def __init__(self, mmv_ops: Any, kernel: Kernel) -> None:
        if mmv_ops is not None and (isinstance(mmv_ops, type) or not callable(getattr(mmv_ops, "mmv", None))):
            raise TypeError(
                f"mmv_ops must be an object with a method mmv(kernel, x1, x2, v), not {mmv_ops!r}"
            )
        self._ops, self._kernel = mmv_ops, kernel

    def mmv(self, x1: Tensor, x2: Tensor, v: Tensor) -> Tensor:
        if self._ops is None:
            return self._kernel.mmv(x1, x2, v)
        if not (len(x1) and len(x2)):
            return v.new_zeros(len(x1), *v.shape[1:], dtype=float_dtype(x1, x2, v))
        return _checked("mmv", self._ops.mmv(self._kernel, x1, x2, v), x1, x2, v)

    def dmmv(self, x1: Tensor, x2: Tensor, v: Tensor, w: Tensor | None = None) -> Tensor:
        if self._ops is None:
            return self._kernel.dmmv(x1, x2, v, w)
        if getattr(self._ops, "dmmv", None) is not None and len(x1):
            return _checked("dmmv", self._ops.dmmv(self._kernel, x1, x2, v, w), x1, x2, v)
        inner = self.mmv(x1, x2, v)
        return self.mmv(x2, x1, inner if w is None else inner + w)


def _checked(name: str, result: Any, x1: Tensor, x2: Tensor, v: Tensor) -> Tensor:
    product = as_tensor(result, f"the result of mmv_ops.{name}")
    wanted = (len(x1 if name == "mmv" else x2), *v.shape[1:])
    if product.shape != torch.Size(wanted):
        raise ShapeError(
            f"mmv_ops.{name} must return shape {wanted} for x1 {tuple(x1.shape)}, x2 {tuple(x2.shape)} and "
            f"v {tuple(v.shape)}, but returned {tuple(product.shape)}"
        )
    return product.to(v.device, float_dtype(x1, x2, v))
