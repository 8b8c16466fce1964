"""What the operands of a value on pairs must be like for it to be finite, so that a mask can absorb it.

Each condition is on one operand, so that a table can tell whether it holds throughout a tile.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import torch

from .. import ir
from ..ir import Const, Expr, Fold, Load, Var
from ..ir.reductions import DOTS
from . import affine, dots
from .intervals import Interval, Intervals, between, in_any_strip

# Bounds on the operands, of which the loosest that proves enough is taken.
BOUNDS = (math.inf, 2.0**40, 2.0**20, 2.0**4)
# Each sign of up to so many scalars is tried, as an exponential needs that of its scale.
MAX_SIGNED, SIGNED_BOUND = 3, 2.0**20
# Up to these sizes, scores lie far above a large finite filling.
USUAL_OPERAND, USUAL_SCORE = 2.0**6, 2.0**11
# That of the variables that run over a table, which is beyond any fold's.
TABLE_LEVEL = 64

Ranges = dict[Expr, tuple[float, float]]


def cases(value: Expr, infinities: Collection[float], sides: frozenset[Var]) -> list[list[Expr]]:
    """If all the conditions of any one case hold, the value is neither NaN nor one of the infinities."""
    operands = _Operands(value, infinities, sides)

    def suffices(assumed: Ranges) -> bool:
        return _avoids(operands.interval(assumed), infinities)

    if (loosest := next(filter(suffices, map(operands.within, BOUNDS[:-1])), None)) is not None:
        return [_conditions(loosest, sides)]
    enough = list(filter(suffices, _with_signs(operands.within(SIGNED_BOUND))))
    return [_conditions(each, sides) for each in enough or filter(suffices, [operands.within(BOUNDS[-1])])]


def ceiling(value: Expr, sides: frozenset[Var]) -> tuple[float, list[Expr]] | None:
    """A number that the value does not exceed, under conditions that ordinary data meets."""
    operands = _Operands(value, [math.inf], sides)
    assumed = operands.within(USUAL_SCORE if operands.is_operand(value) else USUAL_OPERAND)
    interval = operands.interval(assumed)
    return (interval.high.value, _conditions(assumed, sides)) if _avoids(interval, [math.inf]) else None


class _Operands:
    """Those of a value: what belongs to one side alone, or is read from memory for a pair."""

    def __init__(self, value: Expr, infinities: Collection[float], sides: frozenset[Var]) -> None:
        self._infinities, self._sides = infinities, sides
        (self._value,) = ir.transform([value], self._plainer)
        self._offsets = in_any_strip(value)
        self._anyway = Intervals(self._offsets)
        nodes = ir.walk([self._value], lambda x: x.args if _is_float(x) and not self.is_operand(x) else ())
        own = (x for x in nodes if _is_float(x) and not isinstance(x, Const) and self.is_operand(x))
        self._unbounded = [x for x in own if not _avoids(self._anyway[x], (math.inf, -math.inf))]
        self._added = set(_summands(self._value))

    def is_operand(self, node: Expr) -> bool:
        return isinstance(node, Load) or not (self._sides <= node.free or ir.folds_in(ir.walk([node])))

    def within(self, bound: float) -> Ranges:
        """Another mask may be added, with the infinity that is allowed."""

        def end(operand: Expr, infinity: float) -> float:
            is_allowed = operand in self._added and infinity not in self._infinities
            return (
                infinity
                if is_allowed
                else math.copysign(min(bound, torch.finfo(operand.dtype).max), infinity)
            )

        return {each: (end(each, -math.inf), end(each, math.inf)) for each in self._unbounded}

    def interval(self, assumed: Ranges) -> Interval:
        given = dict(self._offsets)
        for operand, ends in assumed.items():
            own = between(*(ir.const(end, operand.dtype) for end in ends))
            given[operand] = own.clipped(*self._anyway[operand][:2])
        return Intervals(given)[self._value]

    def _plainer(self, _: Expr, node: Expr) -> Expr:
        """No interval says that a divisor of either sign is far from zero, and none is known for a dot."""
        if isinstance(node, Fold) and node.reduction in DOTS:
            return dots.as_sum(node)
        if _is_root_or_one(node):
            info = torch.finfo(node.dtype)
            least = math.sqrt(info.tiny) * math.sqrt(info.eps) / 2
            return ir.apply("where", node.args[0], ir.apply("maximum", node.args[1], least), node.args[2])
        if ir.is_op(node, "div", "fast_div") and self.is_operand(node.args[1]) and not self.is_operand(node):
            return node.args[0] * ir.apply("div", 1, node.args[1])
        return node


def _is_float(node: Expr) -> bool:
    return node.dtype.is_floating_point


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

    def is_looked_up(at: Expr) -> bool:
        return sides <= at.free or (sides <= load.free and bool(sides & at.free) and affine.steps(at) is None)

    index = [
        ir.var(TABLE_LEVEL, axis, length, at.dtype) if is_looked_up(at) else at
        for axis, (at, length) in enumerate(zip(load.args, load.buffer.shape, strict=True))
    ]
    return ir.load(load.buffer, index)
