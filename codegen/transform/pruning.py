"""Whether a box of terms can still matter to a row, given the state that the row has so far.

Each row is tested on its own, so a tile that spans two clusters costs no more than two tiles. A sum keeps the
sizes of what it has added, to know its rounding, and adds its leaves with compensation, or thousands of small
ones would be lost.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from .. import ir
from ..analysis.boxes import InBoxes
from ..analysis.coordinates import seeks_least
from ..analysis.ends import End
from ..ir import Expr, Fold, Var
from ..ir.elementwise import finite_or_zero
from ..ir.formula import BestGroups
from ..ir.reductions import (
    MAX_RANKED,
    REDUCTIONS,
    SOFTMAX_DOTS,
    State,
    compensated,
    has_shift,
    made_finite,
    quick_exp,
)

_IN_ANY_ORDER = {"argmin": "unordered_argmin", "argmax": "unordered_argmax"}


def grounds(fold: Fold) -> str | None:
    """For `explain()`: what it knows of the terms that are skipped. None if it can skip none."""
    record = REDUCTIONS[fold.reduction]
    if isinstance(fold.reduction, BestGroups) and not record.improves:
        return None
    if record.improves or record.extreme:
        return "cannot beat the best so far"
    if _is_float_sum(fold):
        return "are zero or below rounding"
    return "change nothing" if fold.reduction in ("sum", "prod") else None


def _is_float_sum(fold: Fold) -> bool:
    is_softmax = has_shift(fold) and fold.reduction not in SOFTMAX_DOTS
    return is_softmax or (fold.reduction == "sum" and fold.dtype.is_floating_point)


def in_any_order(fold: Fold, span: ir.Span) -> Fold:
    return ir.fold(_IN_ANY_ORDER.get(str(fold.reduction), fold.reduction), fold.var, fold.operands, span)


def watched(fold: Fold, over: Var, state: State) -> Fold:
    """The fold that merges these states of another's terms, and keeps what `is_any_needed` asks about."""
    if not _is_float_sum(fold):
        return ir.fold(_IN_ANY_ORDER.get(str(fold.reduction), fold.reduction), over, state)
    shifts, sums = state[: has_shift(fold)], state[has_shift(fold) :]
    errors, sizes = [ir.const(0, x.dtype) for x in sums], [ir.apply("abs", x) for x in sums]
    return ir.fold(compensated(len(sums) if shifts else 0), over, [*shifts, *sums, *errors, *sizes])


def results(fold: Fold, merged: Fold) -> State:
    """The first fold's state, from the one that `watched` made of it."""
    state, count = ir.parts(merged), len(fold.operands)
    if not _is_float_sum(fold):
        return state
    shifts, sums = state[: has_shift(fold)], state[has_shift(fold) : count]
    # The error of an infinite sum is NaN.
    errors = map(finite_or_zero, state[count:])
    return [*map(made_finite, shifts), *(x + error for x, error in zip(sums, errors, strict=False))]


def is_any_needed(merged: Mapping[Fold, Fold], bounds: InBoxes, weight: Expr, ties: bool = True) -> Expr:
    """For folds of one loop, each with what `watched` made of it. Without `ties`, only a win counts."""
    flag = ir.chained("or", (_is_needed(x, ir.parts(y), bounds, weight, ties) for x, y in merged.items()))
    _, stop, _ = next(iter(merged)).span
    return flag & stop.args[0] if ir.is_op(stop, "if_any") else flag


def _is_needed(fold: Fold, state: State, bounds: InBoxes, weight: Expr, ties: bool) -> Expr:
    record, first = REDUCTIONS[fold.reduction], fold.operands[0]
    if record.improves:
        return record.improves(state, _best_ranked(fold, bounds))
    if record.extreme:
        return _differ(record.merge(state, _best(fold, bounds))[: None if ties else 1], state)
    if fold.reduction == "sum" and ir.is_op(first, "cast") and first.args[0].dtype == torch.bool:
        return bounds.of_term(first.args[0]).high.expr
    if _is_float_sum(fold):
        sizes = _largest_terms(fold, state, bounds)
        return ir.chained("or", [_counts(*x, weight) for x in zip(sizes, state[-len(sizes) :], strict=True)])
    term, identity = bounds.of_term(first), int(fold.reduction == "prod")
    return (term.nan | ~term.lies_in(identity, identity)).expr


def _largest_terms(fold: Fold, state: State, bounds: InBoxes) -> list[Expr]:
    """For each of its sums, in the units of its state."""
    terms = map(bounds.of_term, fold.operands[has_shift(fold) :])
    sizes = [_or_nan(each.magnitude(), each.nan) for each in terms]
    if not has_shift(fold):
        return sizes
    _, high, nan = bounds.of_term(fold.operands[0])
    scale = quick_exp(_or_nan(high, nan) - made_finite(state[0]))
    return [scale if ir.is_const(size, 1) else scale * size for size in sizes]


def _best(fold: Fold, bounds: InBoxes) -> list[Expr]:
    """A term that none in the box beats. The lowest position wins a tie."""
    (low, high, nan), name = bounds.of_term(fold.operands[0]), str(fold.reduction)
    value = _least_number(low).expr if name == "nanmin" else _or_nan(low if seeks_least(fold) else high, nan)
    # Where a tie is only noted, any position but the best's makes one.
    places = (
        ir.const(-2, x.dtype) if name.startswith("sole") else _first(x, bounds) for x in fold.operands[1:]
    )
    return [ir.cast(value, fold.dtype), *places]


def _best_ranked(fold: Fold, bounds: InBoxes) -> list[Expr]:
    """The same for a list, which holds a NaN as an infinity at a position beyond all others."""
    key, first = fold.operands[0], _first(fold.operands[1], bounds)
    low, high, nan = bounds.of_term(key)
    if not key.dtype.is_floating_point:
        return [ir.cast((low if seeks_least(fold) else high).expr, key.dtype), first]
    value, is_nan, sign = (
        (_least_number(low), bounds.is_nan(key), 1) if seeks_least(fold) else (high, nan, -1)
    )
    return [
        value.unless(is_nan, math.inf).expr,
        ir.apply("where", is_nan.expr, first + sign * MAX_RANKED, first),
    ]


def _least_number(low: End) -> End:
    return low.unless(low.is_nan(), -math.inf)


def _first(position: Expr, bounds: InBoxes) -> Expr:
    return ir.cast(bounds[position].low.expr, position.dtype)


def _or_nan(end: End, may_be_nan: End) -> Expr:
    return end.unless(may_be_nan, math.nan).expr


def _counts(size: Expr, so_far: Expr, weight: Expr) -> Expr:
    """Unless `weight` such terms are below the sum's rounding. No term changes a sum that is NaN."""
    scale = ir.cast(weight, size.dtype) * (1 / torch.finfo(size.dtype).eps)
    return ~ir.apply("lt", size * scale, so_far) & ir.apply("ne", size, 0) & ir.apply("eq", so_far, so_far)


def _differ(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    def differs(x: Expr, y: Expr) -> Expr:
        flag = ir.apply("ne", x, y)
        return flag & (ir.apply("eq", x, x) | ir.apply("eq", y, y)) if x.dtype.is_floating_point else flag

    return ir.chained("or", map(differs, a, b))
