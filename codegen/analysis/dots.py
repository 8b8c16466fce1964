"""Dots, which are the sums that `lower/contractions.py` has found, and the tiles that can hold them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .. import ir
from ..ir import Expr, Fold, Order, Var
from ..ir.reductions import DOTS
from ..ir.tasks import Task
from . import access, loops


def dots_in(nodes: Iterable[Expr]) -> list[Fold]:
    return [fold for fold in ir.folds_in(nodes) if fold.reduction in DOTS]


def operands_of(dot: Fold) -> tuple[Expr, ...]:
    return dot.operands[0].args


def has_sides(dot: Fold) -> bool:
    """It has none where only some of its elements are picked, or where an operand repeats one."""
    left, right = (each.free for each in operands_of(dot))
    return dot.var in left & right and bool(left - right and right - left)


def oriented(dot: Fold, rows: Var) -> tuple[Expr, Expr]:
    """The operand that has the rows, and the other."""
    left, right = operands_of(dot)
    return (left, right) if rows in left.free else (right, left)


def as_sum(dot: Fold) -> Fold:
    return ir.fold("sum", dot.var, dot.operands, dot.span)


def as_sums(task: Task) -> Task:
    return task.regrouped(lambda fold: ir.parts(as_sum(fold)) if fold.reduction in DOTS else None)


def folds_under(roots: Iterable[Expr]) -> list[Fold]:
    """The outermost ones."""
    return ir.folds_in(ir.outermost(roots, lambda node: isinstance(node, Fold)))


class Sides(NamedTuple):
    rows: Var
    columns: Var
    # The task's reduction, if that is no dot. Its variable may be the columns.
    loop: loops.Loop | None


def sides_of(task: Task) -> Sides | None:
    """Those of the best tile on which all of a task's dots can be multiplied, if there is one."""
    outer = loops.outer_loops(task.values)
    plain = [loop for loop in outer if len(dots_in(loop.folds)) < len(loop.folds)]
    loop = plain[0] if plain else None
    if task.action != "store" or ir.scans_in(task.nodes()):
        return None
    if loop and not all(x.reduction not in DOTS for each in outer for x in each.folds):
        if not all(is_rare(x) for each in plain for x in each.folds):
            return None
        loop = None
    elif plain[1:]:
        return None
    folds = folds_under(loop.operands if loop else task.values)
    in_lanes = [loop.var] if loop and loop.var.order is not Order.FIXED else []
    pairs = (*itertools.permutations(task.axes, 2), *itertools.product(task.axes, in_lanes))
    fitting = [pair for pair in pairs if all(_fits(fold, *pair) for fold in folds)]
    best = max(fitting, key=lambda pair: _merit(task, *pair), default=None)
    return None if best is None or not dots_in(folds) else Sides(*best, loop)


def is_rare(fold: Fold) -> bool:
    return ir.is_op(fold.span[1], "if_any") and not folds_under(fold.operands)


def _fits(fold: Fold, rows: Var, columns: Var) -> bool:
    """The operand with the rows may hold dots itself, whose columns are then this one's terms."""
    if fold.reduction not in DOTS:
        return is_rare(fold) and all(_fits(each, rows, columns) for each in folds_under(fold.span))
    left, right = oriented(fold, rows)
    if rows not in left.free - right.free or columns not in right.free - left.free or not has_sides(fold):
        return False
    return not folds_under([right]) and all(_fits(each, rows, fold.var) for each in folds_under([left]))


def nested(task: Task, sides: Sides) -> Iterator[tuple[Fold, Var]]:
    """Each dot, with the variable of its columns."""
    pending = [(sides.loop.operands if sides.loop else task.values, sides.columns)]
    for roots, columns in pending:  # which grows
        for fold in folds_under(roots):
            if fold.reduction in DOTS:
                yield fold, columns
            pending.append((operands_of(fold), fold.var) if fold.reduction in DOTS else (fold.span, columns))


def _merit(task: Task, rows: Var, columns: Var) -> tuple[float, ...]:
    """A full tile whose accesses are contiguous, with what is computed on the side that is in registers."""
    dots = dots_in(task.nodes())
    tile = {rows, columns, *(dot.var for dot in dots)}
    strides = [access.strides_of(x) for x in access.loads_in(task.nodes()) if len(x.free & tile) > 1]
    scattered = sum(not any(abs(each.get(x, 0)) == 1 for x in tile) for each in strides)
    filled = min(rows.extent, 128) * min(columns.extent, 128)
    computed = sum(len(ir.walk([oriented(dot, rows)[0]])) for dot in dots)
    is_stored_along = access.strides_of(task.targets[0]).get(columns) == 1
    return filled / 4**scattered, columns.level, min(rows.extent, 64), computed, is_stored_along
