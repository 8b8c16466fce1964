"""NumPy's arrays, scalars, dtypes and keywords, as those of torch and Python."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from lazyops._codegen.vocabulary import sizes
from lazyops._errors import DTypeError

KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
Function = TypeVar("Function", bound=Callable[..., Any])

# By NumPy's kind and item size. torch computes almost nothing in unsigned types beyond a byte.
_WIDENED = {("u", 2): "int32", ("u", 4): "int64", ("u", 8): "int64"}
_HELD_AS = _WIDENED | {
    (np.dtype(name).kind, np.dtype(name).itemsize): name
    for name in (
        "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64",
        "complex128",
    )
}  # fmt: skip
_ORDINARY_DTYPES = frozenset(map(np.dtype, _HELD_AS.values()))
# Contiguous, aligned and writable. Asked for those by name, NumPy warns of what `broadcast_arrays` gives.
_ORDINARY_FLAGS = frozenset(x.flags.num for own in (np.empty(2), np.empty((2, 2))) for x in (own, own[:]))


def taking_numpy_keywords(function: Function) -> Function:
    """As in torch, `axis` and `keepdims` stand for `dim` and `keepdim`."""

    @functools.wraps(function)
    def translating(*args: Any, **keywords: Any) -> Any:
        if "axis" not in keywords and "keepdims" not in keywords:
            return function(*args, **keywords)
        translated = {KEYWORDS.get(name, name): value for name, value in keywords.items()}
        if len(translated) < len(keywords):
            raise TypeError(f"{function.__name__}: got two names for one argument among {list(keywords)}")
        return function(*args, **translated)

    return cast(Function, translating)


def python_number(value: Any) -> Any:
    """The number in a NumPy scalar, whose own arithmetic would round or wrap. Other values pass."""
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.complexfloating):
        return complex(value)
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biu" else value


def torch_dtype(dtype: Any) -> Any:
    """The dtype that holds the values of NumPy's, or of Python's numbers. Others pass."""
    if isinstance(dtype, type) and (dtype in (float, int, bool, complex) or issubclass(dtype, np.generic)):
        dtype = np.dtype(dtype)
    if isinstance(dtype, np.dtype) and (name := _HELD_AS.get((dtype.kind, dtype.itemsize))):
        return getattr(torch, name)
    return dtype


def plain(array: np.ndarray) -> np.ndarray:
    """Without the meaning that a subclass, such as `np.matrix`, gives to subscripts."""
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise TypeError(
            f"the mask of this array of shape {array.shape} would be ignored. Pass array.filled(value)."
        )
    return np.asarray(array)


def can_share(array: np.ndarray) -> bool:
    """Whether torch can read the array where it lies."""
    dtype = array.dtype
    if not (dtype.isnative and array.flags.aligned) or (dtype.kind, dtype.itemsize) in _WIDENED:
        return False
    return all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)


def tensor_of(array: np.ndarray) -> torch.Tensor:
    """It shares the array's memory if it can, even a read-only one's, and so must never be written to."""
    if type(array) is np.ndarray and array.flags.num in _ORDINARY_FLAGS and array.dtype in _ORDINARY_DTYPES:
        try:
            return torch.from_numpy(array)
        except ValueError:  # the flags ignore the stride of an axis of size 1
            pass
    array = plain(array)
    if (array.dtype.kind, array.itemsize) not in _HELD_AS:
        raise DTypeError(f"torch has no dtype for this array of {array.dtype} (shape {array.shape})")
    if not can_share(array):
        return _copied(array)
    # torch warns of a read-only array, and to silence a warning would reach other threads.
    interface = array.__array_interface__
    interface["data"] = interface["data"][0], False
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, base=array)))


def _copied(array: np.ndarray) -> torch.Tensor:
    """Elements that a broadcast or windows repeat are copied once."""
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    step = math.gcd(*array.strides)
    if step and min(array.strides) >= 0 and array.size:
        steps = [stride // step for stride in array.strides]
        span = sizes.span(array.shape, steps)
        if span < distinct.size:
            return _converted(as_strided(array, (span,), (step,))).as_strided(array.shape, steps)
    return _converted(distinct).expand(array.shape)


def _converted(array: np.ndarray) -> torch.Tensor:
    key = array.dtype.kind, array.itemsize
    if key == ("u", 8) and (largest := int(array.max(initial=0))) >= 2**63:
        raise ValueError(f"a uint64 array is read as int64, which cannot hold its value {largest}")
    return torch.from_numpy(array.astype(_HELD_AS[key]))


class Unshared:
    """A leaf's data in an array that torch cannot read in place. Each evaluation takes a new copy."""

    requires_grad = False

    def __init__(self, array: np.ndarray, view: torch.Tensor | None = None) -> None:
        """`view` is the part of an earlier copy that is meant, if not all of it."""
        self._array = plain(array).view()  # whose shape nobody else can assign to
        self._part = None if view is None else (view.shape, view.stride(), view.storage_offset())

    def read(self) -> torch.Tensor:
        copy = tensor_of(self._array)
        return copy if self._part is None else copy.as_strided(*self._part)
