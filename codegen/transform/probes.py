"""Tells from a sample of pairs, before anything is sorted, whether enough tiles could be skipped to pay."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import ir
from ..analysis.boxes import InBoxes, spanning
from ..analysis.coordinates import Points
from ..analysis.interval_rules import Interval, everything
from ..analysis.linear import Linear
from ..ir import Expr, Fold, Load, Var
from ..ir.elementwise import finite_or_zero, least_in_size
from ..ir.tasks import Task, dense_buffer
from . import pruning, temporaries

# Fractions in 32 bits, whose multiples are spread evenly and fall on no plane of a lattice.
_ROW_STEP, *_TERM_STEPS = (int(math.sqrt(prime) % 1 * 2**32) for prime in (2, 3, 5, 7, 11))


class Prices(NamedTuple):
    """For one row, in the time that the dense path takes for a pair."""

    # Of sorting, and of each term that is needed.
    fixed: float
    needed: float
    # The side of a leaf, as a share of the distance between two terms.
    leaf_side: float


def probing(
    folds: Sequence[Fold], points: Points, prices: Prices, counts: tuple[int, int], wanted: Expr | None
) -> tuple[Task, Task, Expr]:
    """Tasks that price so many rows by so many terms and add that up, and the flag that sorting pays."""
    over, dtype = points.over, points.over.dtype
    row, term = ir.var(0, 0, counts[0], dtype), ir.var(1, 0, counts[1], dtype)
    own, *others = (_spread(term, step, over) for step in _TERM_STEPS)

    def box(operand: Expr) -> Interval:
        """That of a leaf around the term. The nearest of a few others is likely to be of its cluster."""
        value, *rest = (ir.substitute([operand], over, at)[0] for at in (own, *others))
        if not operand.dtype.is_floating_point:
            is_sorted = operand.dtype == torch.bool or any(isinstance(x, Load) for x in ir.walk([operand]))
            return spanning(value, value) if is_sorted else everything(operand.dtype)
        gap = finite_or_zero(least_in_size(each - value for each in rest))
        side = ir.cast(ir.size(round(1 / prices.leaf_side), "leaves_across", dtype), value.dtype)
        end = value + ir.apply("div", gap, side)
        return spanning(ir.apply("minimum", value, end), ir.apply("maximum", value, end))

    merged = {x: pruning.watched(x, term, ir.substitute(x.operands, over, own)) for x in folds}
    is_needed = pruning.is_any_needed(
        merged, InBoxes(Linear(points.rows, over), box), ir.const(1, torch.float32), ties=False
    )
    again = ir.var(1, 1, term.extent, dtype)
    needed = ir.reduced("sum", again, ir.cast(ir.substitute([is_needed], term, again)[0], torch.int64))
    each = round(prices.needed * over.extent / term.extent)
    cost = needed * ir.size(each, "term_price", torch.int64) + ir.size(
        round(prices.fixed), "row_price", torch.int64
    )
    saving = ir.cast(_dense_terms(points, term, own), torch.int64) - cost
    # One pass for all, since a free variable may be the sampled row's own.
    (saving,) = ir.replace([saving], {axis: _spread(row, _ROW_STEP, axis) for axis in saving.free})
    (slot,) = temporaries.slots_for("savings", [row], [saving])
    rows = ir.var(1, 0, row.extent, dtype)
    pays = ir.apply("gt", ir.reduced("sum", rows, ir.substitute([slot], row, rows)[0]), 0)
    flag = ir.load(dense_buffer("is_local", (), torch.int32), ())
    deciding = Task((), (flag,), (ir.cast(pays if wanted is None else pays & wanted, torch.int32),))
    return Task((row,), (slot,), (saving,)), deciding, ir.apply("ne", flag, 0)


def _spread(sample: Var, step: int, axis: Var) -> Expr:
    share = (ir.cast(sample, torch.int64) + 1) * step & (2**32 - 1)
    return ir.cast(
        ir.apply("shift_right", share * ir.size(axis.extent, "count", torch.int64, axis), 32), axis.dtype
    )


def _dense_terms(points: Points, term: Var, position: Expr) -> Expr:
    """The dense path takes those from the first that has the row's label to the last."""
    length = ir.size(points.over.extent, "terms", position.dtype)
    if points.label is None:
        return length
    is_own = ir.apply("eq", points.label.of_row, ir.substitute(points.label[1:], points.over, position)[0])
    last = ir.reduced("max", term, ir.apply("where", is_own, position, 0))
    return ir.apply("maximum", last - ir.reduced("min", term, ir.apply("where", is_own, position, length)), 0)
