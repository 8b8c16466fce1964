"""Several passes over the same rows, which `lower/rows.py` has joined.

A program holds whole rows in its registers. If columns are summed too, it takes one tile of rows after
another and stores their sums once. A row that is too long is walked for each pass, while the cache has it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ... import ir
from ...analysis import access, code_size
from ...ir import Expr
from ...ir.kernels import GpuKernel
from ...ir.sizes import ceil_div, next_power_of_two
from ...ir.tasks import Task, words_in
from ...lower import rewrites, rows
from ...transform import accuracy, split, temporaries
from .. import costs
from ..drafts import Draft
from ..planner import Answers, Context
from . import direct, general

MAX_WARPS = 32
# A tile is at least this long in the direction that memory runs.
COALESCED = 16
# Short rows share a tile of this size. With more warps each would merge the lanes of more rows.
VOLUME, PER_THREAD = 1024, 16
# For column sums. Each part of the rows stores a whole row of them.
WARPS_PER_PROCESSOR, MIN_STEPS = 64, 4


@dataclass(frozen=True)
class Limits:
    # The registers that a program's rows may take. A processor has 65,536.
    held_words: int = 40960
    # Fewer rows than this cannot fill the device if each is walked by one program.
    min_walked_rows: int = 256
    walked_block: int = 8192


def fits(task: Task, context: Context) -> bool:
    return any(_kernels(task, context.limits(Limits)))


def schedule(task: Task, context: Context) -> Answers:
    def apply(draft: direct.GpuDraft) -> Iterator[GpuKernel]:
        if rows.column_sums(draft.kernel.task):
            yield from _in_parts(draft.kernel, context)
        else:
            yield draft.kernel if draft.kernel.whole else context.in_two_levels(draft.kernel)

    drafts = [Draft(kernel) for kernel in _kernels(task, context.limits(Limits)) if kernel]
    return direct.candidates("rows", drafts, lambda x: _seconds(x.kernel, context), apply, descending=True)


def _seconds(kernel: GpuKernel, context: Context) -> float:
    return costs.work_of(kernel).seconds(context.architecture)


def _kernels(task: Task, limits: Limits) -> list[GpuKernel | None]:
    return [_held(task, limits), _walked(task, limits)]


def _held(task: Task, limits: Limits) -> GpuKernel | None:
    blocks = {axis: next_power_of_two(axis.extent) for axis in task.along}
    per_thread = min(PER_THREAD, code_size.most_copies(task.nodes()))
    volume = min(VOLUME, 128 * per_thread)
    for rank, axis in enumerate(general.by_traffic(task, None)):
        if axis not in task.along:
            block = max(volume // math.prod(blocks.values()), 1 if rank else COALESCED)
            blocks[axis] = min(block, next_power_of_two(axis.extent))
    volume = math.prod(blocks.values())
    loads = [x for x in access.loads_in(task.nodes()) if x not in task.targets]
    held: list[Expr] = [*loads, *(x for fold in rows.column_sums(task) for x in fold.operands)]
    words = sum(words_in([x]) * math.prod(blocks.get(axis, 1) for axis in x.free) for x in held)
    if max(words, volume) > limits.held_words or volume > 2 * per_thread * 32 * MAX_WARPS:
        return None
    return GpuKernel(
        "rows",
        _with_lanes_last(rewrites.with_shifts_first(task)),
        {axis: blocks[axis] for axis in task.axes if blocks[axis] > 1},
        "Rows: each is read once, and stays in registers.",
        warps=min(max(volume // (32 * per_thread), 1), MAX_WARPS),
        whole=task.along,
    )


def _with_lanes_last(task: Task) -> Task:
    """Of nested sums, that along the threads comes last, when each thread has one value left."""

    def reorder(fold: ir.Fold) -> Sequence[Expr] | None:
        variables, term = [], ir.parts(fold)[0]
        while isinstance(term, ir.Part) and term.fold.reduction == "sum" and term.fold.var in task.along:
            variables.append(term.fold.var)
            term = term.fold.operands[0]
        for variable in ir.ordered(variables):
            term = ir.reduced("sum", variable, term)
        return [term] if variables else None

    return task.regrouped(reorder)


def _walked(task: Task, limits: Limits) -> GpuKernel | None:
    axis = general.by_traffic(task, None)[0]
    count = math.prod(each.extent for each in task.axes) // axis.extent
    if task.along != (axis,) or rows.column_sums(task) or count < limits.min_walked_rows:
        return None
    task, over = rows.with_own_variable(task)
    task, lanes = rewrites.relax_loop_math(task), (axis, over)
    threads = 32 * MAX_WARPS
    block = min(
        limits.walked_block, threads * code_size.most_copies(task.nodes()), next_power_of_two(axis.extent)
    )
    return GpuKernel(
        "rows",
        task,
        dict.fromkeys(lanes, block),
        "Rows: each is walked once for each pass, while the cache has it.",
        warps=min(MAX_WARPS, max(block // 128, 1)),
        shared=frozenset(lanes),
        sweep=(axis, ir.whole(axis)),
    )


def _in_parts(kernel: GpuKernel, context: Context) -> Iterator[GpuKernel]:
    """Each program walks one part of the rows, and a second kernel merges the parts' column sums."""
    task, folds = kernel.task, rows.column_sums(kernel.task)
    over = folds[0].var
    steps = ceil_div(kernel.workers, WARPS_PER_PROCESSOR * context.architecture.processors)
    steps = min(max(steps, MIN_STEPS), context.limits(accuracy.Limits).steps)
    parts = split.Parts.of(task.axes, over.extent, steps * kernel.blocks.get(over, 1), ir.length(over))
    others = [axis for axis in task.axes if axis is not over]
    partials = split.Partials.apart(
        (fold, parts.state(fold), [parts.axis, *(x for x in others if x in fold.free or x not in task.along)])
        for fold in folds
    )
    stores = dict(zip(task.targets, task.values, strict=True))
    of_rows = {target: value for target, value in stores.items() if over in target.free}
    yield replace(
        kernel,
        task=temporaries.storing([parts.axis, *task.axes], of_rows | partials.stores),
        summary=f"{kernel.summary} Columns are summed over one part of the rows per program.",
        sweep=(over, parts.span),
        split=parts.axis,
        seconds=_seconds(kernel, context),
    )
    for axes in dict.fromkeys(target.free for target in stores if target not in of_rows):
        merging = temporaries.storing(ir.ordered(axes), {x: y for x, y in stores.items() if x.free == axes})
        yield from context.plan(merging.replacing(partials.merged(parts)), "merge")
