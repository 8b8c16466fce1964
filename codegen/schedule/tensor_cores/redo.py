"""Lists the rows that the guard rejects, on the device, and states a task for those alone.

Only the device knows their number, so their kernels have a fixed grid whose programs loop over the tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ... import ir
from ...analysis import access
from ...ir import Expr, Load, Var
from ...ir.kernels import LISTED_POSITION, GpuKernel, Limit
from ...ir.tasks import Task, dense_buffer
from ..planner import Answers


class Work(NamedTuple):
    task: Task | GpuKernel | Answers
    limit: Limit | None
    # None for a task that is to have a direct schedule.
    role: str | None = None
    # The row at each place of its list, if it computes folds again.
    row: Expr | None = None


class Listed(NamedTuple):
    listing: GpuKernel
    task: Task
    limit: Limit
    # The length of each batch's own list.
    own_length: Load
    row: Expr


def listed(task: Task, axes: Sequence[Var], rejected: Expr) -> Listed:
    """Every batch takes as many rows as the longest list has. Beyond its own list lies row 0."""
    *batch, rows = axes
    table = dense_buffer("rejected_rows", [axis.extent for axis in axes], rows.dtype)
    counts = [ir.load(dense_buffer("count", table.shape[:-1], rows.dtype), batch)]
    if batch:
        counts.append(ir.load(dense_buffer("most", (), rows.dtype), ()))
    first = ir.load(table, [*batch, ir.const(0, rows.dtype)])
    appending = Task(tuple(axes), (first, *counts), (rejected,), "append")

    place = ir.var(0, LISTED_POSITION, rows.extent, rows.dtype)
    # A schedule that takes these for its columns may visit all places, whatever the limit.
    row = ir.apply("where", ir.apply("lt", place, counts[0]), ir.load(table, [*batch, place]), 0)
    return Listed(
        listing=GpuKernel("list_rows", appending, {rows: 1024}, "List the rows that the guard rejects."),
        task=replace(
            task,
            axes=tuple(place if axis is rows else axis for axis in task.axes),
            targets=tuple(access.loads_in(ir.substitute(task.targets, rows, row))),
            values=tuple(ir.substitute(task.values, rows, row)),
        ),
        limit=Limit(place, counts[-1]),
        own_length=counts[0],
        row=row,
    )


def whole_rows(task: Task, axes: Sequence[Var], rejected: Expr, gate: Limit | None = None) -> list[Work]:
    rows = listed(task, axes, rejected)
    return [Work(rows.listing, gate), Work(rows.task, rows.limit, row=rows.row)]


def counters(steps: Sequence[Work]) -> list[Load]:
    """What must be zero before the rows are listed."""
    listings = (step.task.task for step in steps if isinstance(step.task, GpuKernel))
    return [counter for listing in listings for counter in listing.targets[1:]]
