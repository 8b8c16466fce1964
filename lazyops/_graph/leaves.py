"""Leaves of the graph: tensors, NumPy arrays, numbers and ranges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lazyops._codegen.vocabulary import dtypes
from lazyops._compat import numpy_inputs
from lazyops._compat.numpy_inputs import Unshared
from lazyops._compat.torch_modes import refuse_tracers
from lazyops._errors import DeviceError, DTypeError
from lazyops._graph import CPU, Node, views

_LISTED = (*dtypes.SUPPORTED, torch.complex64, torch.complex128)
_SUPPORTED = frozenset(_LISTED)
# Rounds to infinity in float32.
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def supported(dtype: Any, shape: tuple[int, ...]) -> torch.dtype:
    """torch's dtype for one of its own, of NumPy's or of Python's."""
    found: torch.dtype = numpy_inputs.torch_dtype(dtype)
    if found not in _SUPPORTED:
        names = ", ".join(map(dtypes.name_of, _LISTED))
        raise DTypeError(f"dtype {found} is not supported (shape {shape}); the supported ones are {names}")
    return found


def from_tensor(tensor: torch.Tensor) -> Node:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"only dense tensors can be lazy, and this one is {tensor.layout} or nested")
    if type(tensor) is not torch.Tensor:
        refuse_tracers()  # whose tensors may have symbols for sizes
    shape, dtype = tuple(tensor.shape), tensor.dtype
    if dtype not in _SUPPORTED:
        supported(dtype, shape)  # which raises
    # As in torch, a CPU tensor with no dimensions mixes with any device.
    device = None if not shape and tensor.is_cpu else tensor.device
    return Node("input", None, shape, dtype, (), device, tensor)


def from_array(array: np.ndarray) -> Node:
    """It reads the array at each evaluation: in place, or through a copy where torch cannot."""
    array = numpy_inputs.plain(array)
    dtype = supported(array.dtype, array.shape)
    if backwards := [axis for axis, stride in enumerate(array.strides) if stride < 0]:
        return views.flip(from_array(np.flip(array, tuple(backwards))), backwards)
    if numpy_inputs.can_share(array):
        return from_tensor(numpy_inputs.tensor_of(array))
    return Node("input", None, array.shape, dtype, (), CPU if array.shape else None, Unshared(array))


def scalar(value: Any, dtype: torch.dtype) -> Node:
    """A number that is passed to the kernel, so that changing it compiles nothing."""
    if dtype.is_floating_point:
        value = float(value)
        if dtype is not torch.float64 and abs(value) >= _FLOAT32_OVERFLOW:
            value = math.copysign(math.inf, value)
    elif dtype is torch.bool:
        return constant(bool(value), dtype)
    elif dtype.is_complex:
        # A part that is zero is known to be, so that exp(2j * x) takes no exponential.
        parts = ((scalar if part else constant)(part, dtype.to_real()) for part in (value.real, value.imag))
        return Node("map", "complex", (), dtype, tuple(parts))
    else:
        if not -(2**63) <= value < 2**64:
            raise OverflowError(f"{value} does not fit in 64 bits")
        limits = torch.iinfo(dtype)
        value = (int(value) - limits.min) % 2**limits.bits + limits.min  # wraps, as in torch
    return Node("scalar", None, (), dtype, (), None, value)


def constant(value: float, dtype: torch.dtype, device: torch.device | None = None) -> Node:
    """A number that is part of the formula."""
    if dtype.is_complex:
        return Node("map", "cast", (), dtype, (constant(value, dtype.to_real(), device),))
    text = repr(float(value) if dtype.is_floating_point else int(value))
    return Node("constant", text, (), dtype, (), device)


def iota(length: int) -> Node:
    return Node("iota", None, (length,), torch.int64)


def size(value: int, dtype: torch.dtype = torch.int64) -> Node:
    """An integer that follows from the shapes. Kernels take it as an argument, so other shapes reuse them."""
    node = Node("size", value, (), torch.int64)
    return node if dtype is torch.int64 else Node("map", "cast", (), dtypes.computed_in(dtype), (node,))


def positions(length: int, axis: int, rank: int) -> Node:
    """The coordinate along one axis, with size 1 on the others."""
    return views.place(iota(length), [axis], rank)


def narrow_positions(length: int, axis: int, rank: int) -> Node:
    """In 32 bits if the sum of two still fits. A GPU compares and divides those several times faster."""
    wide = positions(length, axis, rank)
    return Node("map", "cast", wide.shape, torch.int32, (wide,)) if length < 2**30 else wide


def filled(
    shape: Sequence[int], value: float, dtype: torch.dtype, device: torch.device | None = None
) -> Node:
    return views.expand(constant(value, dtype, device), shape)


def pinned(node: Node, device: Any) -> Node:
    """The node on a device. Only one that could join any device can be given another."""
    device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
    if node.device not in (None, device):
        raise DeviceError(
            f"a formula of shape {node.shape} on {node.device} cannot move to {device}; move its inputs"
        )
    return node if node.device else views.on_device(node, device)
