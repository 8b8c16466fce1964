"""Tiles for `nonzero`, whose passes are those of `transform/compaction.py`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ... import ir
from ...analysis import access, loops
from ...ir.kernels import PACKED_FLAGS, GpuKernel
from ...ir.sizes import ceil_div, next_power_of_two, round_up
from ...ir.tasks import Task
from ...transform import compaction, skipping
from .. import costs, masked
from ..drafts import Draft
from ..planner import Answers, Context
from . import direct, product, scan
from .direct import GpuDraft

# Rows are cut into parts until each processor gets so many warps.
WARPS_PER_PROCESSOR = 128
MIN_PART_BLOCKS = 2
ROWS_PER_PROGRAM = 256
UNROLL = 4


@dataclass(frozen=True)
class Limits:
    write_block: int = PACKED_FLAGS
    count_block: int = 4096
    # From so many rows on, those of a formula over pairs go to the lanes.
    many_rows: int = 1024


def schedule(task: Task, context: Context) -> Answers:
    over, limits = task.axes[-1], context.limits(Limits)

    def length(kernel: GpuKernel) -> int | None:
        """That of a part."""
        if loops.scans_along(over, kernel.task.values):
            return None
        wanted = WARPS_PER_PROCESSOR * context.architecture.processors // kernel.workers
        is_flat = kernel.blocks == {over: limits.write_block}
        step = limits.count_block if is_flat else max(kernel.blocks.get(over, 1), 64)
        return max(round_up(ceil_div(over.extent, max(wanted, 1)), step), MIN_PART_BLOCKS * step)

    def apply(draft: GpuDraft) -> Iterator[GpuKernel]:
        for packing in draft.packing:
            yield from context.plan(packing, "pack")
        # Adjacent flags go to adjacent threads, and so do their stores: vector loads cost 45% more.
        kernel = replace(context.in_two_levels(draft.kernel), sweep=(over, ir.whole(over)), vectorises=False)
        counter, scanning, writer = compaction.passes(kernel, length(kernel))
        if kernel.blocks == {over: limits.write_block} and not task.folds():
            counter = replace(counter, blocks={over: limits.count_block}, vectorises=True)
        reach = yield from masked.reach(skipping.folds_of(task), counter, context)
        if reach:
            counter, writer = reach.narrowed(counter), reach.narrowed(writer)
        yield replace(counter, eager=over) if draft.packing and over in kernel.blocks else counter
        yield from context.plan(scanning)
        # The data decides how many flags are true. Say half, or as many as the inputs have elements.
        inputs = sum(math.prod(buffer.shape) for buffer in task.reads())
        flags = min(math.prod(axis.extent for axis in task.axes) / 2, inputs)
        work = replace(costs.work_of(writer), memory_bytes=8 * len(task.targets) * flags)
        yield replace(writer, seconds=work.seconds(context.architecture))

    def seconds(draft: GpuDraft) -> float:
        return 2 * costs.work_of(draft.kernel).seconds(context.architecture)

    return direct.candidates("compact", [_draft(task, context)], seconds, apply)


def _draft(task: Task, context: Context) -> GpuDraft:
    *rows, over = task.axes
    if over in ir.in_sequence(task.values):
        return Draft(GpuKernel("compact", task, scan.rows_in_lanes(task, over), "", warps=1))
    inner, limits = loops.outer_loops(task.values), context.limits(Limits)
    tiled = product.draft(task, inner[0], context) if inner else None
    if isinstance(tiled, Draft) and not tiled.kernel.eager:
        return tiled
    loads = access.loads_in(task.nodes())
    shared = [axis for axis in rows if not any({axis, over} <= each.free for each in loads)]
    longest = max(shared, key=lambda axis: axis.extent, default=None)
    if longest is not None and longest.extent >= limits.many_rows and not inner:
        blocks = {longest: ROWS_PER_PROGRAM}
        return Draft(GpuKernel("compact", task, blocks, "", warps=2, unroll={over: UNROLL}))
    width = min(next_power_of_two(over.extent), limits.write_block) if rows else limits.write_block
    blocks = {rows[-1]: limits.write_block // width} if width < limits.write_block else {}
    return Draft(GpuKernel("compact", task, blocks | {over: max(width, 2)}, ""))
