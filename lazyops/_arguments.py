"""Checks and conversions for the arguments of kernels and solvers. `what` names one in the error."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
import torch

from lazyops._compat.numpy_inputs import tensor_of
from lazyops._errors import DTypeError
from lazyops._graph import leaves
from lazyops._tensor import LazyTensor


def as_tensor(data: Any, what: str) -> torch.Tensor:
    """An array's memory is shared, also if it is read-only, unless torch cannot have its layout."""
    if isinstance(data, torch.Tensor):
        if data.layout is not torch.strided or data.is_nested:
            raise TypeError(f"{what} must be dense, but is {data.layout} or nested")
        if data.is_complex():
            raise DTypeError(f"{what} must be real, but is {data.dtype} {tuple(data.shape)}")
        return data
    if isinstance(data, LazyTensor):
        return as_tensor(data.materialize(), what)
    if not isinstance(data, np.ndarray):
        raise TypeError(f"{what} must be a tensor or a NumPy array, not {type(data).__name__}")
    leaves.supported(data.dtype, data.shape)
    return as_tensor(tensor_of(data), what)


def _unboxed(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0 else value


def require_number(what: str, value: Any, minimum: float, *, or_equal: bool = True) -> float:
    value = _unboxed(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number) or number < minimum or (number == minimum and not or_equal):
        raise ValueError(
            f"{what} must be finite and {'at least' if or_equal else 'above'} {minimum}, not {value}"
        )
    return number


def require_count(what: str, value: Any, minimum: int) -> int:
    value = _unboxed(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{what} must be at least {minimum}, not {value}")
    return int(value)
