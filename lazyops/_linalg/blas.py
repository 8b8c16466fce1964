"""Whether torch multiplies two tensors where they lie, and as accurately as lazyops promises."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazyops import _options
from lazyops._codegen.vocabulary import dense_strides, dtypes, sizes
from lazyops._compat.torch_internals import float32_precision, in_autocast
from lazyops._evaluation.plans import MAX_PLANS

_FULL_PRECISION = ("none", "ieee")


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @property
    def repeats_elements(self) -> bool:
        return sizes.stored_elements(self.shape, self.strides) < math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in axes)

    def transposed(self) -> _Operand:
        shape, strides = ((*each[:-2], *each[-2:][::-1]) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def expanded(self, batch: Sequence[int]) -> _Operand:
        own = [stride * (size > 1) for size, stride in zip(self.shape[:-2], self.strides, strict=False)]
        strides = (*[0] * (len(batch) - len(own)), *own, *self.strides[-2:])
        return self._replace(shape=(*batch, *self.shape[-2:]), strides=strides)


def obstacle(a: Tensor, b: Tensor, as_on_gpu: bool = False) -> str | None:
    """Why the product should not go to torch, if there is a reason. The shapes need not be valid."""
    dtype, on_cpu = a.dtype, a.is_cpu and not as_on_gpu
    if dtype is torch.float32:
        precision = float32_precision("mkldnn" if on_cpu else "cuda", "matmul")
        if precision not in _FULL_PRECISION and _loses_accuracy(
            precision, "cuda" if as_on_gpu else a.device.type
        ):
            return f"torch is set to multiply float32 in {precision}"
    elif not (on_cpu or dtype.is_floating_point or dtype.is_complex):
        return "torch multiplies integers only on the CPU"
    # The usual case, decided in less time than it takes to look up.
    rank = a.ndim
    is_paired = rank == b.ndim and (rank == 2 or (rank == 3 and a.shape[0] == b.shape[0]))
    if is_paired and a.is_contiguous() and b.is_contiguous():
        return None
    return _copy(
        (a.shape, a.stride(), dtype, a.requires_grad),
        (b.shape, b.stride(), b.dtype, b.requires_grad),
        on_cpu,
        torch.is_grad_enabled(),
        _autocast_dtype(a.device.type) if in_autocast() else None,
    )


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def _loses_accuracy(precision: str, device_type: str) -> bool:
    if _options.current.get().precision == "fast" or _autocast_dtype(device_type):
        return False
    if device_type == "cpu":  # most CPUs have no TF32, and torch then ignores the switch
        return precision != "tf32" or bool(torch.cpu.get_capabilities().get("amx_fp16"))
    return device_type == "cuda"


_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, bool]


@functools.lru_cache(maxsize=MAX_PLANS)
def _copy(left: _Layout, right: _Layout, on_cpu: bool, records: bool, cast: torch.dtype | None) -> str | None:
    """What torch would copy. It makes one `mm` of a batch and a matrix if it can, and else one `bmm`."""
    a, b = _Operand(*left), _Operand(*right)
    sizes = itertools.zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1)
    batch = [ours if theirs == 1 else theirs for ours, theirs in sizes][::-1]
    # It takes a batch of one that needs a gradient for a matrix.
    if len(a.shape) == len(b.shape) == 3 and batch != [1]:
        a, b = (
            x._replace(shape=x.shape[1:], strides=x.strides[1:]) if x.shape[0] == 1 and x.requires_grad else x
            for x in (a, b)
        )
    is_folded = _is_folded(a, b)
    for name, own in (("first", a), ("second", b)):
        seen = own if is_folded else own.expanded(batch)
        rows = own.transposed() if own is b else own
        merges = _merges(rows.shape[:-1], rows.strides) if is_folded else _merges(batch, seen.strides)
        is_dense = seen.is_contiguous or seen.transposed().is_contiguous
        if cast not in (None, own.dtype) and own.dtype != torch.float64 and own.repeats_elements:
            return f"autocast would convert the {name} operand at its whole shape"
        if not _has_blas_strides(own, takes_steps=own is b or len(b.shape) == 1):
            return f"torch would copy the {name} operand, whose strides {own.strides} do not suit BLAS"
        if not merges:
            return f"torch would copy the {name} operand, to give its batch a single stride"
        if on_cpu and (cast or own.dtype) in dtypes.HALVES and not is_dense:
            return f"torch may copy the {name} operand, as the CPU takes only dense halves"
        if records and own.requires_grad and seen.repeats_elements:
            return f"torch would store a gradient for each repeated element of the {name} operand"
    return None


def _is_folded(a: _Operand, b: _Operand) -> bool:
    """Whether the batch of one operand joins its rows. If the other needs a gradient, it always does."""
    large, small = (a, b) if len(a.shape) >= len(b.shape) else (b.transposed(), a)
    if len(small.shape) > 2 or len(large.shape) <= 2:
        return False
    axes = itertools.pairwise(zip(large.shape[:-1], large.strides, strict=False))
    is_free = len(a.shape) != 2 and all(outer == size * stride for (_, outer), (size, stride) in axes)
    return small.requires_grad or is_free


def _has_blas_strides(operand: _Operand, takes_steps: bool) -> bool:
    """One stride is 1 and the other leaves the lines apart. A vector may have a step unless it is a row."""
    if operand.is_contiguous:
        return True
    if len(operand.shape) == 1:
        return takes_steps and operand.strides[0] > 0
    (rows, columns), (down, across) = operand.shape[-2:], operand.strides[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _merges(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the axes can be viewed as one."""
    moving = [(size, stride) for size, stride in zip(shape, strides, strict=False) if size > 1]
    return all(outer == size * stride for (_, outer), (size, stride) in itertools.pairwise(moving))
