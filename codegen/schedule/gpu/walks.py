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
from .. import costs
from ..drafts import Draft
from ..planner import Answers, Context
from . import direct

# A thread reads 16 bytes of a row of halves.
COLUMNS, PER_THREAD, MAX_ROWS = 256, 32, 4
# The registers for what its columns keep.
HELD_WORDS = 64
# The operations in a thread's step.
MAX_CODE = 1024
WARPS_PER_PROCESSOR = 64
# With fewer in a part, the columns' states would be a large share of the traffic.
MIN_ROWS = 16


def schedule(task: Task, context: Context) -> Answers:
    rows, columns = task.sides
    per_pair = [node for node in task.nodes() if {rows, columns} <= node.free]
    copies = min(PER_THREAD, code_size.most_copies(per_pair), MAX_CODE // next_power_of_two(len(per_pair)))
    loads = access.loads_in(task.nodes())
    held = [x for x in loads if rows not in x.free and columns in x.free]
    words = words_in([*held, *(x for fold in task.folds() if fold.var is rows for x in fold.operands)])
    width = min(COLUMNS, next_power_of_two(columns.extent), 32 * copies)
    width = min(width, max(32 * HELD_WORDS // next_power_of_two(max(words, 1)), 64))
    copies = min(copies, MAX_ROWS * width // 32)
    blocks = {rows: 32 * copies // width, columns: width}
    summary = "Walk: a warp goes down some columns of a table, for all that is made of it."
    kernel = GpuKernel("walk", task, {x: n for x, n in blocks.items() if n > 1}, summary, warps=1)
    seconds, apply = partial(_seconds, context=context), partial(_kernels, context=context)
    return direct.candidates("walk", [Draft(kernel)], seconds, apply)


def _seconds(draft: direct.GpuDraft, context: Context) -> float:
    return costs.work_of(draft.kernel).seconds(context.architecture)


def _kernels(draft: direct.GpuDraft, context: Context) -> Iterator[GpuKernel]:
    kernel, task = draft.kernel, draft.kernel.task
    (rows, columns), folds = task.sides, task.folds()
    step, is_reduced = kernel.blocks.get(rows, 1), any(fold.var is rows for fold in folds)
    steps = ceil_div(kernel.workers, WARPS_PER_PROCESSOR * context.architecture.processors)
    steps = max(steps, ceil_div(MIN_ROWS, step))
    steps = min(steps, context.limits(accuracy.Limits).steps)
    down = split.Parts.of(task.axes, rows.extent, steps * step, ir.length(rows))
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
        eager=rows if is_reduced and rows in kernel.blocks else None,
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
