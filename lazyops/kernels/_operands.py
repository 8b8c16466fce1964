"""The checked operands of a kernel's matrix and products."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops._arguments import as_tensor, require_number
from lazyops._errors import ShapeError


class Operands(NamedTuple):
    x1: Tensor
    x2: Tensor
    v: Tensor
    w: Tensor | None
    dtype: torch.dtype


def float_dtype(*tensors: Tensor | None) -> torch.dtype:
    dtype = functools.reduce(torch.promote_types, [each.dtype for each in tensors if each is not None])
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def parameter_like(value: Any, points: Tensor) -> Any:
    """A number stays one, and becomes an argument of the compiled code."""
    if isinstance(value, numbers.Real):
        return float(value)
    dtype = torch.promote_types(points.dtype, torch.float32)
    if not isinstance(value, Tensor):
        listed = value.tolist() if hasattr(value, "tolist") else value  # torch refuses some arrays
        return torch.tensor(listed, dtype=dtype, device=points.device)
    return value if (value.dtype, value.device) == (dtype, points.device) else value.to(points.device, dtype)


def require_scalar(what: str, value: Any) -> None:
    if not isinstance(value, Tensor) and not getattr(value, "ndim", 0):
        require_number(what, value, minimum=-math.inf)
    elif as_tensor(value, what).numel() != 1:
        raise ShapeError(f"{what} must have one value, but has shape {tuple(value.shape)}")


def points(name: str, x1: Any, x2: Any) -> tuple[Tensor, Tensor]:
    x1, x2 = as_tensor(x1, f"{name}: x1"), as_tensor(x2, f"{name}: x2")
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ShapeError(
            f"{name}: x1 and x2 must have shapes (N, D) and (M, D), but have {tuple(x1.shape)} and "
            f"{tuple(x2.shape)}"
        )
    return x1, x2


def operands(name: str, x1: Any, x2: Any, v: Any, w: Any = None) -> Operands:
    (x1, x2), v = points(name, x1, x2), as_tensor(v, f"{name}: v")
    if not v.ndim or v.shape[-2:][0] != x2.shape[-2]:
        raise ShapeError(
            f"{name}: v must have a row for each point of x2, but v has shape {tuple(v.shape)} and x2 has "
            f"shape {tuple(x2.shape)}"
        )
    if w is not None:
        w = as_tensor(w, f"{name}: w")
        wanted = (x1.shape[-2], v.shape[-1]) if v.ndim > 1 else (x1.shape[-2],)
        if w.shape[-len(wanted) :] != wanted or w.ndim > len(wanted) + max(x1.ndim, x2.ndim, v.ndim) - 2:
            raise ShapeError(
                f"{name}: w must have the shape of K v, {wanted} for x1 of shape {tuple(x1.shape)} and v of "
                f"shape {tuple(v.shape)}, but has shape {tuple(w.shape)}"
            )
    return Operands(x1, x2, v, w, float_dtype(x1, x2, v, w))
