"""A user's combine function as scalar steps, and its value in the IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import ir
from . import Expr, dtypes
from .elementwise import lower_map
from .formula import Step

# These cost little more in float64 than in float32.
_CHEAP = ir.COMPARISONS | {
    *("add", "sub", "mul", "neg", "abs", "minimum", "maximum", "clamp_min", "clamp_max", "relu", "sign"),
    *("where", "cast", "alias", "detach"),
}
_EXACT = _CHEAP - {"add", "sub", "mul"}


class Combiner(NamedTuple):
    """Steps are maps, constants and arguments. Those number the earlier state's parts, then the later's."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    # The part of the state that a scan step stands for.
    part: int = 0

    def __str__(self) -> str:
        return "combine"

    def _float_maps(self) -> list[Step]:
        return [step for step in self.steps if step.kind == "map" and step.dtype.is_floating_point]

    @property
    def rounds(self) -> bool:
        return any(step.attr not in _EXACT for step in self._float_maps())

    @property
    def multiplies_cheaply(self) -> bool:
        maps = self._float_maps()
        products = (step.operands for step in maps if step.attr == "mul")
        varies = any(all(self.steps[each].kind != "constant" for each in pair) for pair in products)
        return varies and all(step.attr in _CHEAP for step in maps)

    def combined(self, earlier: Sequence[Expr], later: Sequence[Expr]) -> list[Expr]:
        """If the states' float32 parts have been widened, so is all that is computed from them."""
        declared = [dtypes.computed_in(self.steps[output].dtype) for output in self.outputs]
        is_wide = (torch.float32, torch.float64) in zip(declared, (x.dtype for x in later), strict=True)
        arguments: list[Expr] = [*earlier, *later]
        values: list[Expr] = []
        for step in self.steps:
            own = dtypes.computed_in(step.dtype)
            dtype = torch.float64 if is_wide and own == torch.float32 else own
            if step.kind == "argument":
                value = arguments[step.attr]
            elif step.kind == "constant":
                value = ir.const(float(step.attr) if own.is_floating_point else int(step.attr), dtype)
            else:
                op = "alias" if step.attr == "detach" else step.attr
                target = dtype if step.dtype == torch.float32 else step.dtype
                value = lower_map(op, [values[operand] for operand in step.operands], target)
            values.append(ir.cast(value, dtype))
        return [ir.cast(values[output], x.dtype) for output, x in zip(self.outputs, later, strict=True)]
