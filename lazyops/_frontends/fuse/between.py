"""The cheap steps between a model's layers, which torch is done with before they could become formulas.

A norm, an activation or a residual sum of features takes longer to build and to compile than it could save.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyops._compat import torch_internals
from lazyops._frontends.fuse.deferred import Deferred, tensors_in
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
        if not self._steps_left or name not in _STEPS or "out" in kwargs or kwargs.get("inplace"):
            return False
        with torch_internals.without_torch_functions():
            operands = tensors_in((args, kwargs) if kwargs else args, (Tensor, np.ndarray))
            if not operands or any(isinstance(each, np.ndarray) for each in operands):
                return False
            if not _is_activation(largest := max(operands, key=Tensor.numel)):
                return False
            for each in operands:
                if each is not largest and not self._suits(each, largest, name in ("cat", "stack")):
                    return False
        self._steps_left -= 1
        return True

    def _suits(self, operand: Tensor, largest: Tensor, is_joined: bool) -> bool:
        """A smaller formula, as of a rotary embedding, is stored once for all layers."""
        if isinstance(operand, Deferred):
            is_table = operand.is_floating_point() and operand.device == largest.device
            if not is_table or operand.numel() == largest.numel() or self._values.has_pairs(operand):
                return False
        elif operand.is_nested:
            return False
        sizes = itertools.zip_longest(reversed(operand.shape), reversed(largest.shape), fillvalue=1)
        return is_joined or all(size in (1, its) for size, its in sizes)


def _is_activation(x: Tensor) -> bool:
    """It has memory for each of its elements, and not too many."""
    if isinstance(x, Deferred) or x.layout is not torch.strided or x.is_nested or not x.is_floating_point():
        return False
    if x.numel() > (MAX_ON_CPU if x.is_cpu else MAX_ON_GPU) or torch_internals.memory_of(x) is None:
        return False
    return x.nbytes <= x.untyped_storage().nbytes()
