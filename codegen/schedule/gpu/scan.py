"""Scans along an output axis. The shape is seen as (before, axis, after).

| Case                        | Kernel                                                                   |
|-----------------------------|--------------------------------------------------------------------------|
| Many rows                   | A program walks its rows block by block, with a carry.                   |
| Memory runs across the axis | Columns go to the lanes, so that each thread scans its own.              |
| Few long rows               | A program has one block, and looks back at the totals of earlier ones.   |
| Few long columns            | Parts are reduced, the totals scanned, and each part continued from one. |
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from ... import ir
from ...analysis import access, code_size, loops
from ...ir import Var
from ...ir.kernels import GpuKernel
from ...ir.reductions import REDUCTIONS
from ...ir.sizes import next_power_of_two
from ...ir.tasks import Task, dense_buffer, words_in
from ...transform import scans
from .. import costs
from ..drafts import Draft
from ..planner import Answers, Context
from . import direct, general
from .direct import GpuDraft

# A thread holds about this many 32-bit words of a block. Wider states therefore get smaller blocks.
ROW_WORDS, COLUMN_WORDS = 16, 16
# In such blocks, one program for each long row runs within a few percent of a copy.
ROW_BLOCK = 1024
COLUMN_WARPS = 32
TOTALS_BLOCK = 128
FEW_ROWS_PER_PROCESSOR = 4
# A split scan reads its input once more.
SPLIT_COST = 1.5


@dataclass(frozen=True)
class Limits:
    # To a warp, so that no thread talks to another.
    columns: int = 128
    # Rows of this length that are too few to fill the device are spread over many programs.
    long_row: int = 2**14
    # A block waits for the totals of up to this many before it. Wider groups took up to 60% longer.
    look_back: int = 128
    look_back_words: int = 64


def _words(task: Task, over: Var) -> int:
    return next_power_of_two(sum(words_in(scan.operands) for scan in loops.scans_along(over, task.computed)))


def rows_in_lanes(task: Task, over: Var) -> dict[Var, int]:
    rows = max((axis for axis in task.axes if axis is not over), key=lambda axis: axis.extent, default=None)
    return {} if rows is None else {rows: 32}


def walking(task: Task, context: Context) -> GpuKernel:
    scan, columns = scans.along_output(task), context.limits(Limits).columns
    assert scan is not None
    over, words = scan.var, _words(task, scan.var)
    across = general.by_traffic(task, over)[0]
    if over in ir.in_sequence(task.computed):
        blocks, warps, summary = rows_in_lanes(task, over), 1, "each thread walks its own row"
    elif across is not over and across.extent >= columns:
        steps = min(COLUMN_WORDS // words, code_size.most_copies(task.nodes()) // 4)
        sizes = {over: max(steps, 2), across: columns // (1 if words <= 8 else 4)}
        blocks = {x: sizes[x] for x in task.axes if x in sizes}
        warps, summary = 1, "each thread walks its own columns"
    else:
        is_narrow = all(each.dtype.itemsize <= 2 for each in access.loads_in(task.nodes()))
        volume = min(ROW_BLOCK * (2 if is_narrow else 1), max(ROW_WORDS // words, 1) * 128)
        blocks = general.tile(task, over, volume)
        warps, summary = 4, "each program walks its rows with a carry"
    return GpuKernel("scan", task, blocks, f"Scan: {summary}.", warps=warps, sweep=(over, scan.span))


def scatter(task: Task, context: Context) -> Answers:
    """Never tuned or split, since those schedules may visit an output twice."""
    kernel = walking(task, context) if scans.along_output(task) else general.map_kernel(task)
    summary = "Scatter: each term goes to its place by an atomic operation."
    return direct.whole("scatter", replace(kernel, name="scatter", summary=summary), context)


def schedule(task: Task, context: Context) -> Answers:
    kernel, processors = walking(task, context), context.architecture.processors
    assert kernel.sweep is not None
    over, loop = kernel.sweep[0], scans.as_loop(kernel)

    def seconds(draft: GpuDraft) -> float:
        parts = draft.parts(loop, processors, context)
        work = costs.work_of(draft.kernel, parts.axis.extent if parts else 1)
        return work.seconds(context.architecture) * (SPLIT_COST if parts else 1)

    def apply(draft: GpuDraft) -> Iterator[GpuKernel]:
        if not (parts := draft.parts(loop, processors, context)):
            yield context.in_two_levels(draft.kernel)
            return
        totals, *prefixes, continued = scans.in_parts(draft.kernel, parts, _of_totals)
        if loop and any(REDUCTIONS[scan.reduction].is_ordered for scan in loop.folds):
            totals = replace(totals, eager=over)
        yield context.in_two_levels(totals, {over: parts.length})
        yield from (*prefixes, context.in_two_levels(continued))

    is_few = kernel.programs < FEW_ROWS_PER_PROCESSOR * processors
    if is_few and [*kernel.blocks] == [over] and over.extent >= context.limits(Limits).long_row:
        yield from _looking_back(context.in_two_levels(kernel), over, context)
    # Splitting reads the input twice, so it pays only when the device would be mostly idle.
    draft = Draft(kernel, COLUMN_WARPS, min_steps=2, min_parts=8)
    yield from direct.candidates("scan", [draft], seconds, apply)


def _looking_back(kernel: GpuKernel, over: Var, context: Context) -> Answers:
    """A row's programs are consecutive, and each waits only for earlier ones, which have started.

    Blocks form groups, and the last of a group sends the total of all so far. That order is fixed, unlike the
    usual decoupled look-back's, so results do not vary from run to run.
    """
    task, limits = replace(kernel.task, axes=(*kernel.grid_axes, over)), context.limits(Limits)
    is_light = sum(isinstance(node, ir.Apply) for node in task.nodes()) <= general.LARGE_FORMULA // 4
    running = loops.scans_along(over, task.values)
    # A block waits for microseconds, and only the bytes that waiting blocks hold keep the memory busy.
    held = limits.look_back_words * (2 if all(REDUCTIONS[x.reduction].compounds for x in running) else 1)
    per_thread = min(max(held // _words(task, over) // (1 if is_light else 4), 1), limits.look_back_words)
    per_thread = min(per_thread, code_size.most_copies(task.nodes()))
    summary = "Scan: each program scans one block, and looks back at the totals of those before it."
    kernel = GpuKernel("scan", task, {over: 128 * per_thread}, summary, lanes=limits.look_back)

    def apply(draft: GpuDraft) -> Iterator[GpuKernel]:
        words = sum(words_in(kernel.carried(scan, scan.operands)) for scan in running)
        relay = dense_buffer("relay", [draft.kernel.programs * words], torch.int64)
        slot = ir.var(0, 0, math.prod(relay.shape), over.dtype)
        (zeros,) = context.plan(Task((slot,), (ir.load(relay, [slot]),), (ir.const(0, torch.int64),)))
        yield replace(zeros, name="clear", summary="Mark every block's total as missing.", vectorises=False)
        yield replace(draft.kernel, relay=relay)

    return direct.candidates("look-back", [Draft(kernel)], partial(direct.seconds, context=context), apply)


def _of_totals(task: Task) -> GpuKernel:
    """The table is small, so what counts is that programs are many and their steps few."""
    part, *rows = task.axes
    blocks = {part: TOTALS_BLOCK} | dict.fromkeys(rows[-1:], max(16 // _words(task, part), 2))
    return GpuKernel("prefixes", task, blocks, "Scan the totals of the parts.", sweep=(part, ir.whole(part)))
