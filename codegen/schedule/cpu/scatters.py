"""Lets threads share a scatter: each group of consecutive programs gets places that no other group has.

A group runs in order on one thread, and the groups follow from the sizes alone. So do the result's bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ... import ir
from ...ir import Buffer
from ...ir.kernels import CpuKernel
from ...ir.sizes import ceil_div
from ...ir.tasks import dense_buffer, size_in_bytes
from ...transform import copies
from ..planner import Context

# So many copies keep all threads busy. An interrupt is noticed between groups, so long ones make for more.
COPIES, MAX_GROUP_CYCLES = 256, 2**27
# Two threads that write to one line of the cache take turns at it, so small copies lie a line apart.
LINE_BYTES, SMALL_BYTES = 64, 2**12


@dataclass(frozen=True)
class Limits:
    # A copy must save more than it takes to clear and to merge.
    min_group_cycles: int = 2**19
    cycles_per_byte: int = 4


def shared(kernel: CpuKernel, context: Context) -> Iterator[CpuKernel]:
    """By the axes that its places follow, or else by copies of its table."""
    task = kernel.task
    own = [axis for axis in kernel.grid_axes if all(axis in target.args for target in task.targets)]
    groups = math.prod(ceil_div(axis.extent, kernel.blocks.get(axis, 1)) for axis in own)
    if 2 * groups < _count_copies(kernel, context):
        yield from in_copies(kernel, context)
    elif groups > 1:
        task = replace(task, axes=(*own, *(axis for axis in task.axes if axis not in own)))
        yield replace(kernel, task=task, group=kernel.programs // groups)
    else:
        yield kernel


def _count_copies(kernel: CpuKernel, context: Context) -> int:
    limits, size = context.limits(Limits), sum(map(size_in_bytes, kernel.task.writes()))
    wanted = max(COPIES, kernel.cycles // MAX_GROUP_CYCLES)
    useful = kernel.cycles // max(limits.min_group_cycles, limits.cycles_per_byte * size)
    count = int(min(wanted, useful, context.partial_bytes // 2 // size, kernel.programs))
    return 2 ** count.bit_length() // 2  # each short length would have kernels of its own


def in_copies(kernel: CpuKernel, context: Context) -> Iterator[CpuKernel]:
    if (count := _count_copies(kernel, context)) < 2:
        yield kernel
        return
    task, group, dtype = kernel.task, ceil_div(kernel.programs, count), kernel.task.axes[0].dtype
    buffers = {table: _copies_of(table, count) for table in dict.fromkeys(x.buffer for x in task.targets)}
    copy = ir.apply("quotient", ir.symbol("program", torch.int64), ir.size(group, "group", torch.int64))
    clearing, kernel, merging = copies.spread(kernel, buffers, ir.cast(copy, dtype))
    summary = f"{kernel.summary} Each group of programs has a copy of the table."
    yield from (each for task in clearing for each in context.plan(task, "clear"))
    yield replace(kernel, summary=summary, group=group)
    yield from (each for task in merging for each in context.plan(task, "merge"))


def _copies_of(table: Buffer, count: int) -> Buffer:
    first, *rest = table.shape
    gap = ceil_div(LINE_BYTES, math.prod(rest) * table.dtype.itemsize) * (size_in_bytes(table) < SMALL_BYTES)
    return dense_buffer("copies", (count, first + gap, *rest), table.dtype)
