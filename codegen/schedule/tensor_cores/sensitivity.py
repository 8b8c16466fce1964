"""How far a formula's value moves for the error of the inner products in it.

Sums, products and exponentials are differentiated, which costs an instruction or two a pair. Any other
formula is evaluated a second time, at a moved argument: its slope may be infinite or mislead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ... import ir
from ...ir import Apply, Expr, Var, dtypes
from ...lower import rewrites
from ...transform.accuracy import MAX_STEPS
from .factors import absolute, by_dependence, differ, number, product, reciprocal, times
from .matching import half_of
from .operands import WORST_CASE, Approximation, Operands

# An exponent with a larger error could be hiding a term that underflowed and should not have.
MAX_EXPONENT_ERROR = 0.25
# About ten deviations of the relative error of a float32 sum in sequence, over the root of its length.
SEQUENCE_ERROR = 1.5e-7

Factors = list[Expr]


class Error(NamedTuple):
    """About `outside` * `inside` for each pair, where only `inside` changes from term to term."""

    outside: Expr
    inside: Expr
    # Whether one term may have nearly all of a row's error, as under a square root at zero.
    is_uneven: bool
    # What must hold of the row for the estimate to mean anything.
    conditions: tuple[Expr, ...] = ()

    @property
    def value(self) -> Expr:
        return times(self.outside, self.inside)


class _Nonlinear(Exception):
    pass


class Sensitivity:
    def __init__(self, approximations: Sequence[Approximation], operands: Operands) -> None:
        self.approximations, self.operands, self.terms = approximations, operands, operands.terms
        # The inner products at which the formula is evaluated twice.
        self.sampled: set[Expr] = set()

    def approximated(self, values: Sequence[Expr]) -> list[Expr]:
        """The values and their errors from the tensor cores. Call it after every `error`."""
        return ir.replace(values, {each.inner.value: self._value(each) for each in self.approximations})

    def _value(self, source: Approximation) -> Expr:
        if not source.inner.is_distance or source.inner.value not in self.sampled:
            return source.value
        # Above zero, so that moving it to zero shows what the formula does there, unless it is known to be
        # zero. Otherwise every row of a point set against itself would be rejected.
        floored = ir.apply("maximum", source.value, times(source.unit, 1 / WORST_CASE, source.spread))
        is_close = ir.apply("le", source.value, source.reach)
        return ir.apply("where", is_close & self.operands.are_identical(source.inner), 0, floored)

    def error(self, value: Expr, is_exponent: bool = False, is_key: bool = False) -> Error | None:
        """None if the value has no inner product in it."""
        nodes, conditions, moves, is_uneven = set(ir.walk([value])), [], [], False
        for each in self.approximations:
            if each.inner.value not in nodes:
                continue
            try:
                tangent = _Tangent(each, self.terms)
                factors = tangent.of(value)
                if is_exponent:
                    tangent.require_small(factors)
                conditions += tangent.conditions
            except _Nonlinear:
                self.sampled.add(each.inner.value)
                change = _change(value, each, may_be_infinite=is_key or is_exponent)
                if each.inner.is_distance and not is_key:
                    change = ir.apply("where", _is_unresolved(each), math.inf, change)
                if _may_hide_nan(value, each.inner.value):
                    is_nan = ir.apply("ne", each.inner.value, each.inner.value)
                    change = ir.apply("where", is_nan, math.inf, change)
                factors, is_uneven = [change], True
            moves.append([f if f is each.spread else absolute(f) for f in factors])
        if not moves:
            return None
        factors = moves[0] if len(moves) == 1 else [ir.chained("add", map(product, moves))]
        outside, inside = by_dependence(factors, self.terms)
        return Error(product(outside), product(inside), is_uneven, tuple(conditions))


class _Tangent:
    """The first-order change of each node, as factors."""

    def __init__(self, source: Approximation, terms: Var) -> None:
        self.source, self.terms = source, terms
        self.conditions: list[Expr] = []

    def of(self, value: Expr) -> Factors:
        start = self.source.inner.value
        moves: dict[Expr, Factors] = {start: [self.source.unit, self.source.spread]}
        for node in ir.walk([value], lambda node: () if node is start else node.args):
            if node is not start and any(arg in moves for arg in node.args):
                if not isinstance(node, Apply) or node.dtype not in (torch.float32, *dtypes.HALVES):
                    raise _Nonlinear
                moves[node] = self._of_op(node, [moves.get(arg, []) for arg in node.args])
        return moves[value]

    def require_small(self, exponent: Factors) -> None:
        if self.source.closest_spread is None:
            return
        steady, varying = by_dependence(exponent, self.terms)
        if varying != [self.source.spread]:
            raise _Nonlinear
        error = absolute(product([*steady, self.source.closest_spread]))
        self.conditions.append(ir.apply("le", error, MAX_EXPONENT_ERROR))

    def _of_op(self, node: Apply, moves: list[Factors]) -> Factors:
        op, args = node.op.removeprefix("rounded_").removeprefix("fast_"), node.args

        def scaled(position: int, factor: Expr) -> Factors:
            """A relative error stays one, which costs nothing."""
            move = moves[position]
            if args[position] in move and op != "add_product":
                return [node, *_without(move, [args[position]])]
            return move and [factor, *move]

        match op:
            case "cast":
                return moves[0]
            case "neg":
                return scaled(0, number(-1))
            case "add" | "sub":
                return _sum(moves[0], moves[1] and [number(1 if op == "add" else -1), *moves[1]])
            case "mul":
                return _sum(scaled(0, args[1]), scaled(1, args[0]))
            case "add_product":
                return _sum(moves[0], _sum(scaled(1, args[2]), scaled(2, args[1])))
            case "div" if not moves[1]:
                return scaled(0, reciprocal(args[1]))
            case "exp" | "exp2":
                self.require_small(moves[0])
                return [number(math.log(2) if op == "exp2" else 1), node, *moves[0]]
            case "where" if any(args[k] in moves[k] and ir.is_const(args[3 - k], 0) for k in (1, 2)):
                return scaled(1 if moves[1] else 2, node)
            case "where":
                either = (product(move) if move else number(0) for move in moves[1:])
                return [ir.apply("where", args[0], *either)]
        raise _Nonlinear


def _without(factors: Factors, dropped: Factors) -> Factors:
    kept = list(factors)
    for factor in dropped:
        kept.remove(factor)
    return kept


def _sum(first: Factors, second: Factors) -> Factors:
    if not first or not second:
        return first or second
    common = [factor for factor in dict.fromkeys(first) if factor in second]
    return [*common, product(_without(first, common)) + product(_without(second, common))]


def _may_hide_nan(value: Expr, start: Expr) -> bool:
    """The pieces of an infinite operand give NaN, which elsewhere reaches the error by itself."""
    reached = {start}
    for node in ir.walk([value], lambda node: () if node is start else node.args):
        if node is not start and not reached.isdisjoint(node.args):
            if not node.dtype.is_floating_point or ir.is_op(node, "sign", "pow"):
                return True
            reached.add(node)
    return False


def _is_unresolved(source: Approximation) -> Expr:
    """Whether a distance is not zero but may be any fraction of what it seems, so that no sample tells."""
    distance = source.inner.value
    return ir.apply("gt", distance, 0) & ir.apply("le", distance, source.reach)


def span_of(source: Approximation) -> Expr:
    """How far the direct formula's value may lie. Its sum has an error of its own."""
    drift = SEQUENCE_ERROR * math.sqrt(min(source.inner.over.extent, MAX_STEPS))
    return source.reach + times(absolute(source.inner.value), drift)


def _change(value: Expr, source: Approximation, may_be_infinite: bool) -> Expr:
    """Distances err upward, so they move down, to zero if they may be zero. Steps are tried both ways."""
    start, step, reach = source.inner.value, times(source.unit, source.spread), source.reach
    span = span_of(source)
    moved, lowest, highest = start - step, start - span, start + span
    if source.inner.is_distance:
        moved = ir.apply("where", ir.apply("gt", start, reach), moved, 0)
        lowest = ir.apply("maximum", lowest, 0)

    def move(old: Expr, new: Expr) -> Expr:
        if old is start:
            return moved
        if new is not old and not may_be_infinite and (before := _unrounded(old)) is not None:
            # As in a tangent, a half may round the other way. A comparison is still tried with the rounding.
            after = new.args[0].args[0]
            return old + ir.apply("where", differ(after, before), after - before, 0)
        if new is old or not isinstance(old, Apply) or not rewrites.needs_exact_operands(old):
            return new
        if not old.args[0].dtype.is_floating_point or _steps_at_zero(old, source):
            return new
        below, above = (ir.replace([old], {start: end})[0] for end in (lowest, highest))
        either = ir.apply("where", differ(below, old), below, above)
        if old.op in ("eq", "ne"):  # level at both ends, and different in between
            first, second = (ir.apply("le", *end.args) for end in (below, above))
            return ir.apply("where", differ(first, second), ~old, either)
        return either

    (other,) = ir.transform([value], move, enters=lambda node: node is not start)
    if value.dtype != torch.float32:
        return ir.cast(differ(other, value), torch.float32)
    return ir.apply("where", differ(other, value), other - value, 0) if may_be_infinite else other - value


def _unrounded(value: Expr) -> Expr | None:
    """What it is the rounding of, if it is a float32 that has been through a half."""
    is_widened = value.dtype == torch.float32 and half_of(value) and ir.is_op(value.args[0], "cast")
    return value.args[0].args[0] if is_widened and value.args[0].args[0].dtype == torch.float32 else None


def _steps_at_zero(step: Expr, source: Approximation) -> bool:
    """Whether it compares the distance with zero, which the move itself tries."""
    tested = step.args[0].args[0] if ir.is_op(step.args[0], "fast_sqrt") else step.args[0]
    return source.inner.is_distance and tested is source.inner.value and ir.is_const(step.args[-1], 0)
