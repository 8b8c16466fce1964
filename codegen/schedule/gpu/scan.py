"""Scans along an output axis. The shape is seen as (before, axis, after).

| Case                        | Kernel                                                                   |
|-----------------------------|--------------------------------------------------------------------------|
| Many rows                   | A program walks its rows block by block, with a carry.                   |
| Memory runs across the axis | Columns go to the lanes, so that each thread scans its own.              |
| The same, with few columns  | Several threads share a column, and each scans a run of its steps.       |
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
from ...ir.kernels import VECTOR, GpuKernel
from ...ir.reductions import REDUCTIONS
from ...ir.sizes import ceil_div, next_power_of_two
from ...ir.tasks import Task, dense_buffer, words_in
from ...transform import scans
from .. import costs
from ..drafts import Draft
from ..planner import Answers, Context
from . import direct, general
from .direct import GpuDraft

# A thread holds about this many 32-bit words of a block. Wider states therefore get smaller blocks.
WORDS = 32
# Columns get up to so many runs, until a processor has so many warps.
MAX_RUN, MAX_RUNS, RUN_WARPS = 16, 8, 12
# In such blocks, one program for each long row runs within a few percent of a copy.
ROW_BLOCK = 1024
COLUMN_WARPS = 32
TOTALS_BLOCK = 128
FEW_ROWS_PER_PROCESSOR = 4
# A split scan reads its input once more.
SPLIT_COST = 1.5


@dataclass(frozen=True)
class Limits:
    # So many columns of this length are split into parts, which are slower in runs.
    split_columns: range = range(128, 2049)
    long_column: int = 2**12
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
    scan = scans.along_output(task)
    assert scan is not None
    over, runs, warps = scan.var, 0, 4
    reduced = (fold.var for fold in task.folds() if not fold.running and fold.var in task.axes)
    whole = {each: next_power_of_two(each.extent) for each in reduced}
    if over in ir.in_sequence(task.computed):
        blocks, warps, summary = rows_in_lanes(task, over), 1, "each thread walks its own row"
    elif general.by_traffic(task, over)[0] is not over:
        columns, steps, runs = _of_columns(task, over, whole, context)
        blocks, warps = {over: steps * runs} | columns, math.prod(columns.values()) * runs // 32
        summary = "each thread walks its own column" + f", in {runs} runs side by side" * (runs > 1)
    else:
        blocks, runs = _of_rows(task, over, whole)
        summary = "each program walks its rows with a carry"
    kernel = GpuKernel("scan", task, blocks, f"Scan: {summary}.", warps=warps, sweep=(over, scan.span))
    return replace(kernel, runs=runs, whole=(*whole,), vectorises=not runs)


def _of_rows(task: Task, over: Var, whole: dict[Var, int]) -> tuple[dict[Var, int], int]:
    """The tile and its runs."""
    is_narrow = all(each.dtype.itemsize <= 2 for each in access.loads_in(task.nodes()))
    words = _words(task, over)
    volume = min(ROW_BLOCK * (2 if is_narrow else 1), max(WORDS // words, 1) * 128)
    if whole:
        return whole | {over: max(2 * volume // math.prod(whole.values()), 16)}, 0
    blocks = general.tile(task, over, volume)
    # Rows that are not aligned have no vectors, so runs take their place. Longer ones waste the cache.
    if over.extent % 16 and words >= 4 and [*blocks] == [over] and blocks[over] >= 128 * VECTOR:
        return {over: 128 * VECTOR}, 128
    return blocks, 0


def _of_columns(
    task: Task, over: Var, whole: dict[Var, int], context: Context
) -> tuple[dict[Var, int], int, int]:
    """Their blocks, a run's steps, and the runs, which make up for columns too few to fill the device."""
    limits, length = context.limits(Limits), next_power_of_two(over.extent)
    steps = max(min(WORDS // _words(task, over), code_size.most_copies(task.nodes()), MAX_RUN, length), 2)
    columns = [each for each in general.by_traffic(task, over) if each is not over]
    count = math.prod(each.extent for each in columns)
    blocks, lanes = dict(whole), math.prod(whole.values())
    wanted = next_power_of_two(ceil_div(32 * RUN_WARPS * context.architecture.processors, count))
    is_split = count in limits.split_columns and over.extent >= limits.long_column
    runs = 1 if is_split else max(min(wanted, 32 * MAX_RUNS // max(lanes, 32), length // steps), 1)
    for each in [x for x in columns if x not in whole][:2]:
        blocks[each] = min(next_power_of_two(each.extent), max(max(128 // runs, 32) // lanes, 1))
        lanes *= blocks[each]
    return {x: block for x, block in reversed(blocks.items()) if block > 1}, steps, max(runs, 32 // lanes)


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
