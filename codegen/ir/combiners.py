"""A user's combine function in the IR.

It has no identity and its order matters, so nothing masks a scan's lanes and the first block takes no carry.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .. import ir
from . import Expr, dtypes
from .elementwise import lower_map
from .formula import Combiner, Step

# These cost little more in float64 than in float32.
_CHEAP = ir.COMPARISONS | {
    *("add", "sub", "mul", "neg", "abs", "minimum", "maximum", "clamp_min", "clamp_max", "relu", "sign"),
    *("where", "cast", "alias", "detach"),
}
_EXACT = _CHEAP - {"add", "sub", "mul"}


def _float_maps(combiner: Combiner) -> list[Step]:
    return [step for step in combiner.steps if step.kind == "map" and step.dtype.is_floating_point]


def rounds(combiner: Combiner) -> bool:
    return any(step.op not in _EXACT for step in _float_maps(combiner))


def multiplies_cheaply(combiner: Combiner) -> bool:
    maps = _float_maps(combiner)
    products = (step.operands for step in maps if step.op == "mul")
    varies = any(all(combiner.steps[each].kind != "constant" for each in pair) for pair in products)
    return varies and all(step.op in _CHEAP for step in maps)


def combined(combiner: Combiner, earlier: Sequence[Expr], later: Sequence[Expr]) -> list[Expr]:
    """If the states' float32 parts have been widened, so is all that is computed from them."""
    declared = [dtypes.computed_in(combiner.steps[output].dtype) for output in combiner.outputs]
    is_wide = (torch.float32, torch.float64) in zip(declared, (x.dtype for x in later), strict=True)
    arguments: list[Expr] = [*earlier, *later]
    values: list[Expr] = []
    for step in combiner.steps:
        own = dtypes.computed_in(step.dtype)
        dtype = torch.float64 if is_wide and own == torch.float32 else own
        if step.kind == "argument":
            value = arguments[step.record(int)]
        elif step.kind == "constant":
            value = ir.const(step.number, dtype)
        else:
            op = "alias" if step.op == "detach" else step.op
            target = dtype if step.dtype == torch.float32 else step.dtype
            value = lower_map(op, [values[operand] for operand in step.operands], target)
        values.append(ir.cast(value, dtype))
    return [ir.cast(values[output], x.dtype) for output, x in zip(combiner.outputs, later, strict=True)]
