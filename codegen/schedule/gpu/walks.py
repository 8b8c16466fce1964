"""One pass over a table for all that `transform/walks.py` has joined.

A warp walks down some columns, a few rows at a step. What depends on a column alone stays in its registers,
with the columns' states. It stores the state of each piece of a row, and other kernels merge the parts.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ... import ir
from ...analysis import access, code_size
from ...ir import Expr, Fold, Load, Var
from ...ir.kernels import GpuKernel, tile_number
from ...ir.sizes import ceil_div, next_power_of_two
from ...ir.tasks import Task, words_in
from ...transform import accuracy, flushing, split, temporaries
from ...transform.tables import elements
from .. import costs
from ..drafts import Draft
from ..planner import Answers, Context
from . import direct

# A thread reads 16 bytes of a row of halves.
VECTOR, MAX_ROWS = 8, 4
# The registers for what its columns keep.
HELD_WORDS = 64
# The operations in a thread's step.
MAX_CODE = 1024
WARPS_PER_PROCESSOR = 64
# With fewer in a part, the columns' states would be a large share of the traffic.
MIN_ROWS = 16


def schedule(task: Task, context: Context) -> Answers:
    summary = "Walk: a warp goes down some columns of a table, for all that is made of it."
    kernel = GpuKernel("walk", task, _blocks(task), summary, warps=1)
    seconds, apply = partial(_seconds, context=context), partial(_kernels, context=context)
    return direct.candidates("walk", [Draft(kernel)], seconds, apply)


def _column_states(task: Task) -> list[Expr]:
    return [state for fold in task.folds() if fold.var is task.sides[0] for state in fold.operands]


def _blocks(task: Task) -> dict[Var, int]:
    rows, columns = task.sides
    per_pair = [node for node in task.nodes() if {rows, columns} <= node.free]
    copies = min(code_size.most_copies(per_pair), max(MAX_CODE // next_power_of_two(len(per_pair)), 1))
    fields = [x for x in access.loads_in(task.nodes()) if rows not in x.free and columns in x.free]
    held = max(HELD_WORDS // next_power_of_two(max(words_in([*fields, *_column_states(task)]), 1)), 2)
    per_thread = min(VECTOR, ceil_div(next_power_of_two(columns.extent), 32), copies, held)
    height = min(copies // per_thread, MAX_ROWS)
    return {rows: height, columns: 32 * per_thread} if height > 1 else {columns: 32 * per_thread}


def _steps(kernel: GpuKernel, context: Context) -> int:
    """Those of one part of the rows."""
    task, height = kernel.task, kernel.blocks.get(kernel.task.sides[0], 1)
    # If each step were a part.
    state_bytes = 4 * words_in(_column_states(task)) * elements(task.axes) // height
    steps = max(
        ceil_div(kernel.workers, WARPS_PER_PROCESSOR * context.architecture.processors),
        ceil_div(MIN_ROWS, height),
        ceil_div(state_bytes, 2 * context.partial_bytes),
    )
    return min(steps, context.limits(accuracy.Limits).steps)


def _seconds(draft: direct.GpuDraft, context: Context) -> float:
    return costs.work_of(draft.kernel).seconds(context.architecture)


def _kernels(draft: direct.GpuDraft, context: Context) -> Iterator[GpuKernel]:
    kernel, task = draft.kernel, draft.kernel.task
    (rows, columns), folds = task.sides, task.folds()
    length = _steps(kernel, context) * kernel.blocks.get(rows, 1)
    down = split.Parts.of(task.axes, rows.extent, length, ir.length(rows))
    along = split.Parts.of([down.axis], columns.extent, kernel.blocks[columns], ir.length(columns))
    stores = {x: value for x, value in zip(task.targets, task.values, strict=True) if x.free == {*task.axes}}
    merges: list[Task] = []
    for over, parts in (rows, down), (columns, along):
        axes = [axis for axis in task.axes if axis is not over]
        own = (x for x in folds if x.var is over)
        partials = split.Partials.apart((x, _state(x, rows, down), [parts.axis, *axes]) for x in own)
        stores |= {_in_tile(x, along.axis, columns): value for x, value in partials.stores.items()}
        results = {x: value for x, value in zip(task.targets, task.values, strict=True) if over not in x.free}
        merges += [temporaries.storing(axes, results).replacing(partials.merged(parts))] * bool(results)
    kernel = replace(
        kernel,
        task=temporaries.storing([down.axis, *task.axes], stores),
        sweep=(rows, down.span),
        split=down.axis,
        eager=rows if _column_states(task) and rows in kernel.blocks else None,
        seconds=_seconds(draft, context),
    )
    yield flushing.where_harmless(kernel)
    for merge in merges:
        yield from context.plan(merge, "merge")


def _state(fold: Fold, rows: Var, down: split.Parts) -> list[Expr]:
    """A fold over an axis of the grid covers one tile."""
    return list(down.state(fold) if fold.var is rows else ir.parts(fold))


def _in_tile(slot: Load, part: Var, columns: Var) -> Load:
    return ir.load(slot.buffer, ir.substitute(slot.args, part, tile_number(columns)))
