"""Lists the rows that the guard doubts, on the device, and states a task for those alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from codegen import ir
from codegen.ir import Expr, Load, Var
from codegen.program import LISTED_POSITION, Kernel, Limit, Task, dense_buffer
from codegen.schedule import access


class Step(NamedTuple):
    work: Task | Kernel
    limit: Limit | None
    # None for a task that is to have a direct schedule.
    role: str | None = None


class Listed(NamedTuple):
    # What must be zero before the rows are listed.
    emptied: list[Load]
    listing: Kernel
    task: Task
    limit: Limit
    # The length of each batch's own list.
    own_length: Load


def listed(task: Task, axes: Sequence[Var], doubtful: Expr) -> Listed:
    """Every batch takes as many rows as the longest list has, and repeats row 0 beyond its own."""
    *batch, rows = axes
    table = dense_buffer("doubtful_rows", [axis.extent for axis in axes], rows.dtype)
    counts = [ir.load(dense_buffer("count", table.shape[:-1], rows.dtype), batch)]
    if batch:
        counts.append(ir.load(dense_buffer("most", (), rows.dtype), ()))
    first = ir.load(table, [*batch, ir.const(0, rows.dtype)])
    appending = Task(tuple(axes), (first, *counts), (doubtful,), "append")

    place = ir.var(0, LISTED_POSITION, rows.extent, rows.dtype)
    row = ir.load(table, [*batch, place])
    return Listed(
        emptied=[*counts, ir.load(table, axes)] if batch else counts,
        listing=Kernel("list_rows", appending, {rows: 1024}, "List the rows that the guard doubts."),
        task=replace(
            task,
            axes=tuple(place if axis is rows else axis for axis in task.axes),
            targets=tuple(access.loads_in(ir.substitute(task.targets, rows, row))),
            values=tuple(ir.substitute(task.values, rows, row)),
        ),
        limit=Limit(place, counts[-1]),
        own_length=counts[0],
    )


class Redo(NamedTuple):
    emptied: list[Load]
    steps: list[Step]


def whole_rows(task: Task, axes: Sequence[Var], doubtful: Expr, gate: Limit | None = None) -> Redo:
    rows = listed(task, axes, doubtful)
    return Redo(rows.emptied, [Step(rows.listing, gate), Step(rows.task, rows.limit)])
