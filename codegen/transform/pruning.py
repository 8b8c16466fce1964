"""Whether a box of terms can still matter to a row, given the state that the row has so far."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from .. import ir
from ..analysis.boxes import InBoxes
from ..analysis.coordinates import seeks_least
from ..analysis.ends import End
from ..ir import Expr, Fold, Var
from ..ir.formula import BestGroups
from ..ir.reductions import REDUCTIONS, SOFTMAX_DOTS, State, compensated, has_shift, made_finite, quick_exp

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
    errors = (ir.apply("where", ir.apply("eq", x - x, 0), x, 0) for x in state[count:])
    return [*map(made_finite, shifts), *(x + error for x, error in zip(sums, errors, strict=False))]


def is_any_needed(merged: Mapping[Fold, Fold], bounds: InBoxes, weight: Expr, ties: bool = True) -> Expr:
    """For folds of one loop, each with what `watched` made of it. Without `ties`, only a win counts."""
    flag, stop = (
        ir.chained("or", (_is_needed(*x, bounds, weight, ties) for x in merged.items())),
        next(iter(merged)).span[1],
    )
    return flag & stop.args[0] if ir.is_op(stop, "if_any") else flag


def _is_needed(fold: Fold, merged: Fold, bounds: InBoxes, weight: Expr, ties: bool) -> Expr:
    """A sum needs the box unless `weight` times its largest term is below the rounding of the sum so far."""
    record, state = REDUCTIONS[fold.reduction], ir.parts(merged)
    first = fold.operands[0]
    if fold.reduction == "sum" and ir.is_op(first, "cast") and first.args[0].dtype == torch.bool:
        return bounds.of_term(first.args[0]).high.expr
    low, high, nan = term = bounds.of_term(first)
    if _is_float_sum(fold):
        sums = fold.operands[has_shift(fold) :]
        sizes: list[Expr] = [_or_nan(x.magnitude(), x.nan) for x in map(bounds.of_term, sums)]
        if has_shift(fold):
            scale = quick_exp(_or_nan(high, nan) - made_finite(state[0]))
            sizes = [scale if ir.is_const(x, 1) else scale * x for x in sizes]
        return ir.chained(
            "or", [_counts(*each, weight) for each in zip(sizes, state[-len(sums) :], strict=True)]
        )
    if not record.improves and not record.extreme:
        identity = record.initial(state)[0]
        assert isinstance(identity, ir.Const)
        return (nan | ~term.lies_in(identity.value, identity.value)).expr
    if not seeks_least(fold) or record.extreme == "min":
        best = _or_nan(low if seeks_least(fold) else high, nan)
    else:  # NaN comes last
        best = low.unless(low.is_nan(), -math.inf).expr
    hope = [ir.cast(best, fold.dtype), *(_first(fold, x, bounds) for x in fold.operands[1:2])]
    if record.improves:
        return record.improves(state, hope)
    return _differ(record.merge(state, hope)[: None if ties else 1], state)


def _or_nan(end: End, may_be_nan: End) -> Expr:
    return end.unless(may_be_nan, math.nan).expr


def _counts(size: Expr, so_far: Expr, weight: Expr) -> Expr:
    """No term changes a sum that is NaN, and an infinite one may change any other."""
    scale = ir.cast(weight, size.dtype) * (1 / torch.finfo(size.dtype).eps)
    return ~ir.apply("lt", size * scale, so_far) & ir.apply("ne", size, 0) & ir.apply("eq", so_far, so_far)


def _first(fold: Fold, position: Expr, bounds: InBoxes) -> Expr:
    """The lowest position wins a tie. Where a tie is only noted, any other position than the best's does."""
    if str(fold.reduction).startswith("sole"):
        return ir.const(-2, position.dtype)
    return ir.cast(bounds[position].low.expr, position.dtype)


def _differ(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    def differs(x: Expr, y: Expr) -> Expr:
        flag = ir.apply("ne", x, y)
        return flag & (ir.apply("eq", x, x) | ir.apply("eq", y, y)) if x.dtype.is_floating_point else flag

    return ir.chained("or", map(differs, a, b))
