"""Lists the rows that the guard doubts, on the device, and states the original task for those alone."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from codegen import ir
from codegen.ir import Load, Var
from codegen.program import Kernel, Limit, Task, dense_buffer
from codegen.schedule import access

# Beyond the position of any other axis, so that no temporary's axis is mistaken for the listed rows.
_LISTED_ROWS = 64


class Redo(NamedTuple):
    # What must be zero before the rows are listed.
    emptied: list[Load]
    listing: Kernel
    task: Task
    limit: Limit


def of(task: Task, doubtful: Load) -> Redo:
    """Every batch takes as many rows as the longest list has, and repeats row 0 beyond its own."""
    *batch, rows = axes = [axis for axis in doubtful.args if isinstance(axis, Var)]
    listed = dense_buffer("doubtful_rows", doubtful.buffer.shape, rows.dtype)
    counts = [ir.load(dense_buffer("count", listed.shape[:-1], rows.dtype), batch)]
    if batch:
        counts.append(ir.load(dense_buffer("most", (), rows.dtype), ()))
    first = ir.load(listed, [*batch, ir.const(0, rows.dtype)])
    appending = Task(tuple(axes), (first, *counts), (doubtful,), "append")

    place = ir.var(0, _LISTED_ROWS, rows.extent, rows.dtype)
    row = ir.load(listed, [*batch, place])
    return Redo(
        emptied=[*counts, ir.load(listed, axes)] if batch else counts,
        listing=Kernel("list_rows", appending, {rows: 1024}, "List the rows that the guard doubts."),
        task=replace(
            task,
            axes=tuple(place if axis is rows else axis for axis in task.axes),
            targets=tuple(access.loads_in(ir.substitute(task.targets, rows, row))),
            values=tuple(ir.substitute(task.values, rows, row)),
        ),
        limit=Limit(place, counts[-1]),
    )
