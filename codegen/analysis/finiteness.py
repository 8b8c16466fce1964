"""What the operands of a value on pairs must be like for it to be finite, so that a mask can absorb it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import torch

from .. import ir
from ..ir import Const, Expr, Fold, Load, Var
from ..ir.reductions import DOTS
from . import dots
from .ends import NO
from .intervals import Interval, Intervals, between, in_any_strip

# Bounds on the operands, of which the loosest that proves enough is taken.
BOUNDS = (math.inf, 2.0**40, 2.0**20, 2.0**4)
# Each sign of up to so many scalars is tried, as an exponential needs that of its scale.
MAX_SIGNED, SIGNED_BOUND = 3, 2.0**20
# That of the variables that run over a table, which is beyond any fold's.
_TABLE_LEVEL = 64

Ranges = dict[Expr, tuple[float, float]]


def cases(value: Expr, infinities: Collection[float], sides: frozenset[Var]) -> list[list[Expr]]:
    """If all the conditions of any one case hold, the value is neither NaN nor one of the infinities.

    Each condition is on one operand: a value of one side alone, or what is read from memory for a pair.
    """

    def is_operand(node: Expr) -> bool:
        return isinstance(node, Load) or not (sides <= node.free or ir.folds_in(ir.walk([node])))

    def plainer(_: Expr, node: Expr) -> Expr:
        """No interval says that a divisor of either sign is far from zero, and none is known for a dot."""
        if isinstance(node, Fold) and node.reduction in DOTS:
            return dots.as_sum(node)
        if _is_root_or_one(node):
            info = torch.finfo(node.dtype)
            least = math.sqrt(info.tiny) * math.sqrt(info.eps) / 2
            return ir.apply("where", node.args[0], ir.apply("maximum", node.args[1], least), node.args[2])
        divides = ir.is_op(node, "div", "fast_div") and is_operand(node.args[1]) and not is_operand(node)
        return node.args[0] * ir.apply("div", 1, node.args[1]) if divides else node

    def inputs(node: Expr) -> Sequence[Expr]:
        return node.args if node.dtype.is_floating_point and not is_operand(node) else ()

    (value,) = ir.transform([value], plainer)
    floats = (x for x in ir.walk([value], inputs) if x.dtype.is_floating_point and not isinstance(x, Const))
    anyway = Intervals(offsets := in_any_strip(value))
    operands = [x for x in floats if is_operand(x) and not _avoids(anyway[x], (math.inf, -math.inf))]
    # Another mask may be added, with the infinity that is allowed.
    added = set(_summands(value))

    def ranges(bound: float) -> Ranges:
        found = {}
        for each in operands:
            most = min(bound, torch.finfo(each.dtype).max)
            low, high = (
                end if each in added and end not in infinities else math.copysign(most, end)
                for end in (-math.inf, math.inf)
            )
            found[each] = low, high
        return found

    def suffices(assumed: Ranges) -> bool:
        given = {x: between(*(ir.const(end, x.dtype) for end in ends)) for x, ends in assumed.items()}
        given = {x: own.clipped(anyway[x].low, anyway[x].high)._replace(nan=NO) for x, own in given.items()}
        return _avoids(Intervals(given | offsets)[value], infinities)

    if enough := next(([each] for each in map(ranges, BOUNDS[:-1]) if suffices(each)), None):
        return [_conditions(each, sides) for each in enough]
    enough = list(filter(suffices, _with_signs(ranges(SIGNED_BOUND))))
    return [_conditions(each, sides) for each in enough or filter(suffices, [ranges(BOUNDS[-1])])]


def _is_root_or_one(node: Expr) -> bool:
    """As the slope of a distance divides by. A root that is not zero is far from it."""
    if not ir.is_op(node, "where") or not ir.is_op(root := node.args[1], "sqrt", "fast_sqrt"):
        return False
    test = node.args[0]
    return ir.is_op(test, "ne") and test.args[0] is root and ir.is_const(test.args[1], 0)


def _avoids(interval: Interval, infinities: Collection[float]) -> bool:
    return not (interval.nan.value or interval.low.value in infinities or interval.high.value in infinities)


def _summands(value: Expr) -> list[Expr]:
    def added(node: Expr) -> Sequence[Expr]:
        if ir.is_op(node, "add", "rounded_add", "cast", "where"):
            return node.args
        return node.args[:1] if ir.is_op(node, "add_product", "sub", "rounded_sub") else ()

    return ir.walk([value], added)


def _with_signs(ranges: Ranges) -> Iterator[Ranges]:
    scalars = sorted(ranges, key=lambda each: len(each.free))[:MAX_SIGNED]
    scalars = [each for each in scalars if len(each.free) <= 1 and all(not x.level for x in each.free)]
    halves = ([(0.0, ranges[each][1]), (ranges[each][0], 0.0)] for each in scalars)
    for signs in itertools.product(*halves) if scalars else ():
        yield ranges | dict(zip(scalars, signs, strict=True))


def _conditions(ranges: Ranges, sides: frozenset[Var]) -> list[Expr]:
    conditions = []
    for operand, (low, high) in ranges.items():
        value = _anywhere(operand, sides) if isinstance(operand, Load) else operand
        if value.dtype.itemsize < 4:
            value = ir.cast(value, torch.float32)
        if low == -high:
            conditions.append(ir.apply("le", ir.apply("abs", value), high))
        else:
            ends = ("ge", low), ("le", high)
            conditions += [ir.apply(op, value, end) for op, end in ends if not math.isinf(end)]
    return conditions


def _anywhere(load: Load, sides: frozenset[Var]) -> Load:
    """A table that pairs look up, as of relative positions, is smaller than they are."""
    index = [
        ir.var(_TABLE_LEVEL, axis, length, at.dtype) if sides <= at.free else at
        for axis, (at, length) in enumerate(zip(load.args, load.buffer.shape, strict=True))
    ]
    return ir.load(load.buffer, index)
