"""Gives each column, as of `v` in K @ v, its own accumulator, so that they share the work on a pair."""

from __future__ import annotations

from .. import ir
from ..analysis import loops
from ..analysis.loops import Loop
from ..ir import Expr, Var
from ..ir.formula import SHORT_AXIS
from ..ir.sizes import ceil_div
from ..ir.tasks import Task
from . import temporaries

# More columns than this are taken in strips: their accumulators would leave too few warps resident.
# Sixteen at once took three times as long as eight on an H200.
MAX_COLUMNS = 10
STRIP_COLUMNS = 8
# A batch that shares little more than a mask would only multiply the code.
MAX_OWN_SHARE = 0.9
# Columns that each have much work of their own share little, and their copies would be slow to compile.
MAX_COPIED_NODES = 384


def shared(task: Task, loop: Loop, rows: Var, most: int = MAX_COLUMNS) -> tuple[Var, int] | None:
    """The axis that some of the work on a pair lacks, and how many of its values to take at once."""
    per_pair = [node for node in ir.dependents(loop.operands, loop.var) if rows in node.free]
    for axis in reversed(task.axes):
        own = sum(axis in node.free for node in per_pair)
        if 0 < own <= MAX_OWN_SHARE * len(per_pair) and axis not in loop.span[1].free:
            room = max(MAX_COPIED_NODES // own, 1)
            if axis.extent > SHORT_AXIS:  # its length is no part of the code
                return axis, min(STRIP_COLUMNS, room)
            return axis, ceil_div(axis.extent, ceil_div(axis.extent, min(most, room)))
    return None


def unrolled(task: Task, loop: Loop, rows: Var, most: int = MAX_COLUMNS) -> tuple[Task, Loop]:
    if not (found := shared(task, loop, rows, most)):
        return task, loop
    (columns, width), dtype = found, rows.dtype
    axes = [axis for axis in task.axes if axis is not columns]
    positions: list[Expr] = [ir.const(column, dtype) for column in range(width)]
    if width < columns.extent:
        # The last strip repeats the last column where it overhangs.
        strip = temporaries.new_axis(task.axes, ceil_div(columns.extent, width), dtype)
        last = ir.size(columns.extent - 1, "last_column", dtype)
        positions = [ir.apply("minimum", strip * width + position, last) for position in positions]
        axes.insert(0, strip)
    task = Task(tuple(axes), task.targets, task.values).at(columns, positions)
    (loop,) = loops.outer_loops(task.values)
    if width == columns.extent and 2 * width <= most and has_few(task, loop, rows):
        return unrolled(task, loop, rows, most // width)
    return task, loop


def has_few(task: Task, loop: Loop, rows: Var) -> bool:
    found = shared(task, loop, rows)
    return found is not None and found[0].extent <= SHORT_AXIS
