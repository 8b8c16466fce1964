"""The cheap steps between a model's layers, which torch is done with before they could become formulas.

A norm, an activation or a residual sum of features takes longer to build and to compile than it could save.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyops._compat import torch_internals
from lazyops._frontends.fuse.deferred import Deferred, operands_in
from lazyops._frontends.fuse.values import Values

# So many steps may follow a layer. A longer chain is worth fusing, and may be a loop.
MAX_STEPS = 48
# Beyond this many elements, a pass over memory takes longer than a formula's Python.
MAX_ON_CPU, MAX_ON_GPU = 2**20, 2**25

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "neg")
_STEPS = {
    *(form.format(name) for name in _ARITHMETIC for form in ("{}", "__{}__", "__r{}__")),
    "rsub", "square", "sqrt", "rsqrt", "tanh", "sigmoid", "relu", "erf", "mean", "cat", "stack", "to",
    "type_as", "float", "half", "bfloat16", "nn.relu", "nn.gelu", "nn.silu",
}  # fmt: skip
# Attention of a few queries stores no more than its keys. In decoding, each length would need its own plan.
_PRODUCTS = {"matmul", "__matmul__", "bmm"}
_OF_DECODING = {*_PRODUCTS, "softmax", "nn.softmax", "expand"}
NAMES = _STEPS | _OF_DECODING
# How many heads may share their keys.
MAX_GROUP = 16


class Between:
    def __init__(self, values: Values) -> None:
        self._values, self._steps_left = values, 0
        self._weights: set[tuple[int, int]] = set()

    def note_layer(self, operands: Sequence[Tensor]) -> bool:
        """For a call that runs in torch. Whether it has a weight that no earlier one had, as a loop would."""
        count = len(self._weights)
        for each in operands:
            if not isinstance(each, Deferred) and not each.is_nested and each.ndim > 1:
                owner = each if (base := torch_internals.base_of(each)) is None else base
                if isinstance(owner, torch.nn.Parameter) and each.layout is torch.strided:
                    self._weights.add((id(owner), int(each.storage_offset())))
        if is_new := len(self._weights) > count:
            self._steps_left = MAX_STEPS
        return is_new

    def takes(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """For one of the `NAMES`."""
        is_step = name in _STEPS or not torch.is_grad_enabled()
        if not is_step or not self._steps_left or (kwargs and ("out" in kwargs or kwargs.get("inplace"))):
            return False
        operands = operands_in(args, kwargs)
        if len(operands) == 1 and isinstance(operands[0], Deferred):
            return False
        with torch_internals.without_torch_functions():
            if not operands:
                return False
            largest = max(operands, key=Tensor.numel) if len(operands) > 1 else operands[0]
            if not _is_activation(largest):
                return False
            if name in _PRODUCTS:
                is_taken = len(args) == 2 and _is_short_product(*args)
            elif name == "expand":
                is_taken = _is_few_repeats(largest, Tensor.expand(*args, **kwargs))
            else:
                is_taken = True
                for each in operands:
                    if each is not largest and not self._suits(each, largest, name in ("cat", "stack")):
                        return False
        self._steps_left -= is_taken
        return is_taken

    def _suits(self, operand: Tensor, largest: Tensor, is_joined: bool) -> bool:
        """A smaller formula, as of a rotary embedding, is stored once for all layers."""
        if isinstance(operand, Deferred):
            is_table = operand.is_floating_point() and operand.device == largest.device
            if not is_table or operand.numel() == largest.numel() or self._values.has_pairs(operand):
                return False
        elif operand.is_nested:
            return False
        return is_joined or _broadcasts_to(operand.shape, largest.shape)


@functools.lru_cache(maxsize=256)
def _broadcasts_to(shape: torch.Size, other: torch.Size) -> bool:
    sizes = itertools.zip_longest(reversed(shape), reversed(other), fillvalue=1)
    return all(size in (1, its) for size, its in sizes)


def _is_short_product(a: Any, b: Any) -> bool:
    if not all(isinstance(x, Tensor) and _is_activation(x) and x.ndim > 2 for x in (a, b)):
        return False
    return bool(a.shape[:-2] == b.shape[:-2] and min(a.shape[-2], b.shape[-1]) <= a.shape[-1])


def _is_few_repeats(x: Tensor, repeated: Tensor) -> bool:
    return repeated.numel() <= min(MAX_GROUP * x.numel(), _limit_for(x))


def _limit_for(x: Tensor) -> int:
    return MAX_ON_CPU if x.is_cpu else MAX_ON_GPU


def _is_activation(x: Tensor) -> bool:
    """It has memory for each of its elements, and not too many."""
    if isinstance(x, Deferred) or x.layout is not torch.strided or x.is_nested or not x.is_floating_point():
        return False
    if x.numel() > _limit_for(x):
        return False
    if type(x) is Tensor and x.is_contiguous() and not torch_internals.in_transform():
        return True  # without an object for its storage, which is slow to make
    return torch_internals.memory_of(x) is not None and x.nbytes <= x.untyped_storage().nbytes()
