"""Gives each column, as of `v` in K @ v, its own accumulator, so that they share the work on a pair."""

from __future__ import annotations

from .. import ir
from ..analysis import loops
from ..analysis.loops import Loop
from ..ir import Expr, Var
from ..ir.sizes import ceil_div
from ..ir.tasks import Task
from . import temporaries

# More columns than this are taken in strips: their accumulators would leave too few warps resident.
# Sixteen at once took three times as long as eight on an H200.
MAX_COLUMNS = 10
STRIP_COLUMNS = 8


def unrolled(task: Task, loop: Loop, rows: Var) -> tuple[Task, Loop]:
    per_pair = [node for node in ir.dependents(loop.operands, loop.var) if rows in node.free]
    shared = [axis for axis in task.axes if len({axis in node.free for node in per_pair}) == 2]
    shared = [axis for axis in shared if axis not in loop.span[1].free]
    if not shared:
        return task, loop
    columns, dtype = shared[-1], rows.dtype
    axes = [axis for axis in task.axes if axis is not columns]
    width = columns.extent if columns.extent <= MAX_COLUMNS else STRIP_COLUMNS
    positions: list[Expr] = [ir.const(column, dtype) for column in range(width)]
    if width < columns.extent:
        # The last strip repeats the last column where it overhangs.
        strip = temporaries.new_axis(task.axes, ceil_div(columns.extent, width), dtype)
        last = ir.size(columns.extent - 1, "last_column", dtype)
        positions = [ir.apply("minimum", strip * width + position, last) for position in positions]
        axes.insert(0, strip)
    task = Task(tuple(axes), task.targets, task.values).at(columns, positions)
    (loop,) = loops.outer_loops(task.values)
    return task, loop
