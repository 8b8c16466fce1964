"""Finds products over any semiring: a reduction whose operands each lack one of two axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from .. import ir
from ..analysis import access, loops
from ..analysis.loops import Loop
from ..ir import Expr, Fold, Load, Var
from ..ir.formula import SHORT_AXIS
from ..ir.tasks import Task
from ..transform.columns import MAX_COLUMNS, unrolled
from .config import Refusal

MIN_SIDE = 16
NO_SIDES = Refusal(f"it needs two axes of at least {MIN_SIDE} elements around a reduction")


def matches(
    task: Task, loop: Loop, min_columns: int = MIN_SIDE, held_columns: int = MAX_COLUMNS
) -> Iterator[tuple[Task, Loop, Loop, Var, Var]]:
    """The task, its loop, the product's loop, and the two sides of the tile.

    The product may be the task's own reduction, or lie inside it and have its variable as a side.
    """
    sides = sorted((axis for axis in task.axes if axis.extent >= MIN_SIDE), key=lambda axis: -axis.extent)
    for pair in itertools.combinations(sides, 2):
        rows, columns = sorted(pair, key=task.axes.index)
        yield task, loop, loop, rows, columns
    for rows, columns in itertools.product(sides, task.axes[-1:]):
        if min_columns <= columns.extent < MIN_SIDE:
            yield task, loop, loop, rows, columns
    if loop.var.extent < MIN_SIDE or not inner_loops(loop):
        return
    for rows in sides:
        widened, outer = unrolled(task, loop, rows, held_columns)
        yield from ((widened, outer, inner, rows, outer.var) for inner in inner_loops(outer))


def inner_loops(loop: Loop) -> list[Loop]:
    outside = {node for fold in loop.folds for node in loops.invariants(fold)}
    statements = loops.statements(loop.operands, outside)
    return [each for each in statements if isinstance(each, Loop) and each.var.extent > SHORT_AXIS]


def operands_of(loop: Loop, rows: Var, columns: Var) -> list[Expr] | Refusal:
    body = ir.dependents(loop.operands, loop.var)
    shared = {node for node in body if rows in node.free and columns in node.free}
    if any(isinstance(node, Load | Fold) for node in shared):
        return Refusal("an operand depends on both axes of the tile")
    if ir.scans_in(ir.walk(loop.operands)):
        return Refusal("the reduction runs over a scan")
    operands = [
        node
        for node in ir.outermost(loop.operands, lambda node: node not in shared)
        if loop.var in node.free and node.free & {rows, columns} and access.loads_in(ir.walk([node]))
    ]
    if not all(any(side in operand.free for operand in operands) for side in (rows, columns)):
        return Refusal("no two operands each lack one axis")
    if any(map(is_pairwise, operands)):
        return Refusal("an operand is itself a formula over pairs")
    if any(map(access.overlaps, access.loads_in(ir.walk(operands)))):
        return Refusal("it would pack overlapping windows at their whole shape")
    return operands


def is_pairwise(operand: Expr) -> bool:
    """Whether it has more elements than all that it reads, as the kernel matrix in K @ v does."""
    read = {load.buffer for load in access.loads_in(ir.walk([operand]))}
    return math.prod(each.extent for each in operand.free) > 2 * sum(math.prod(each.shape) for each in read)


def is_light_step(loop: Loop, rows: Var, columns: Var) -> bool:
    """Whether a step is so short that its loads would show without unrolling."""
    body = ir.dependents(loop.operands, loop.var)
    return sum(rows in node.free and columns in node.free for node in body) <= 4
