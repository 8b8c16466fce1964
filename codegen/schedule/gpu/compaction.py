"""Lists the places where a flag is true: count each part of each row, scan the counts, then write.

The flags are computed twice and never stored. Both passes must get the same ones, so where a flag holds a
long sum or a scan, whose last bits depend on the tile, they have the same tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from ... import ir
from ...analysis import access, loops
from ...ir import Expr, Fold, Load, Var
from ...ir.kernels import GpuKernel
from ...ir.sizes import ceil_div, next_power_of_two, round_up
from ...ir.tasks import Task, dense_buffer
from ...transform import accuracy, split, temporaries
from ..choice import Choice, Resources
from . import product, scan, shrinking

WRITE_BLOCK, COUNT_BLOCK = 1024, 4096
# Rows are cut into parts until each processor gets so many warps.
WARPS_PER_PROCESSOR = 128
MIN_PART_BLOCKS = 2
# Counts within a part have 32 bits.
MAX_PART = 2**30
# From so many rows on, those of a formula over pairs go to the lanes.
MANY_ROWS = 1024
ROWS_PER_PROGRAM = 256
UNROLL = 4

COUNT_SUMMARY = "Count the true flags in each part of each row."
WRITE_SUMMARY = "Compute the flags again, and write each true one's coordinates after those before it."


def unless_empty(span: ir.Span, counting: Task) -> ir.Span:
    """Parts that have nothing are not read again."""
    has_any = ir.apply("gt", counting.targets[0], ir.const(0, torch.int32))
    return span[0], ir.apply("if_any", has_any, span[1]), span[2]


def flag_of(writing: Task) -> Expr:
    """The flag that the writing task counts, without the guard on its place."""
    (count,) = ir.scans_in(ir.outermost(writing.targets[0].args, lambda node: isinstance(node, Fold)))
    return count.operands[0].args[0]


def _has_folds(task: Task) -> bool:
    return any(isinstance(node, Fold) for node in task.nodes())


def tasks(task: Task, part: Var | None, span: ir.Span) -> tuple[Task, Task, Task, Load]:
    """Those that count, scan the counts and write, and the place of the count of all."""
    *rows, over = task.axes
    axes, one = [*rows, *filter(None, [part])], ir.cast(task.values[-1], torch.int32)
    count = ir.part(ir.fold("sum", over, [one], span), 0)
    # Parts come first, so that their number is no short stride, which would be part of the code.
    (counts,) = temporaries.slots_for("counts", [*axes[len(rows) :], *rows], [count])

    flat = ir.var(0, 0, math.prod(axis.extent for axis in axes), over.dtype)
    ends = dense_buffer("ends", [flat.extent], torch.int64)
    own: Expr = ir.const(0, over.dtype)
    rest: Expr = flat
    digits: dict[Expr, Expr] = {}
    for axis in axes:
        own = ir.apply("add", ir.apply("mul", own, ir.length(axis)), axis)
    for axis in reversed(axes):
        radix = ir.size(axis.extent, "radix", over.dtype, axis)
        digits[axis] = rest if axis is axes[0] else ir.apply("fmod", rest, radix)
        rest = ir.apply("quotient", rest, radix)
    running = ir.fold("sum", flat, [ir.cast(ir.replace([counts], digits)[0], torch.int64)], running=True)

    start = ir.apply("sub", ir.load(ends, [own]), ir.cast(counts, torch.int64))
    so_far = ir.part(ir.fold("sum", over, [one], running=True), 0)
    place = ir.apply("add", ir.apply("add", start, ir.const(-1, torch.int64)), ir.cast(so_far, torch.int64))
    writes = task.values[-1]
    if _has_folds(task):  # even if a last bit differed, no write would leave its part
        writes = ir.apply("and", writes, ir.apply("le", so_far, counts))
    targets = tuple(ir.load(target.buffer, (place, target.args[1])) for target in task.targets)
    return (
        Task(tuple(axes), (counts,), (count,)),
        Task((flat,), (ir.load(ends, [flat]),), ir.parts(running)),
        Task((*axes, over), targets, (*task.values[:-1], writes), "compact"),
        ir.load(ends, [ir.size(flat.extent - 1, "last", over.dtype)]),
    )


def kernels(
    task: Task, resources: Resources, schedule: Callable[[Task], Iterable[GpuKernel]]
) -> Iterator[GpuKernel]:
    over = task.axes[-1]
    choice = _choose(task, resources)
    for packing in choice.packing:
        yield from schedule(packing)
    kernel = accuracy.sum_in_two_levels(shrinking.as_needed(choice.kernel, resources), {})
    kernel = replace(kernel, sweep=(over, ir.whole(over)), vectorises=False)
    part, span = _parts(kernel, over, resources)
    counting, scanning, writing, total = tasks(kernel.task, part, span)

    counter = replace(kernel, name="count", task=counting, summary=COUNT_SUMMARY, sweep=None, split=part)
    if kernel.blocks == {over: WRITE_BLOCK} and not _has_folds(task):
        counter = replace(counter, blocks={over: COUNT_BLOCK}, vectorises=True)
    yield replace(counter, eager=over) if choice.packing and over in kernel.blocks else counter
    yield from schedule(scanning)
    sweep = over, unless_empty(span, counting)
    yield replace(
        kernel, name="compact", task=writing, summary=WRITE_SUMMARY, sweep=sweep, split=part, count=total
    )


def _choose(task: Task, resources: Resources) -> Choice:
    *rows, over = task.axes
    if over in ir.in_sequence(task.values):
        kernel = GpuKernel("compact", task, scan.rows_in_lanes(task, over), "", warps=1)
        return Choice(kernel, WARPS_PER_PROCESSOR, min_steps=1)
    inner = loops.outer_loops(task.values)
    if (
        inner
        and isinstance(tiled := product.choose(task, inner[0], resources), Choice)
        and not tiled.kernel.eager
    ):
        return tiled
    loads = access.loads_in(task.nodes())
    shared = [axis for axis in rows if not any({axis, over} <= each.free for each in loads)]
    longest = max(shared, key=lambda axis: axis.extent, default=None)
    if longest is not None and longest.extent >= MANY_ROWS and not inner:
        kernel = GpuKernel("compact", task, {longest: ROWS_PER_PROGRAM}, "", warps=2, unroll={over: UNROLL})
    else:
        width = min(next_power_of_two(over.extent), WRITE_BLOCK) if rows else WRITE_BLOCK
        blocks = {rows[-1]: WRITE_BLOCK // width} if width < WRITE_BLOCK else {}
        kernel = GpuKernel("compact", task, blocks | {over: max(width, 2)}, "")
    return Choice(kernel, WARPS_PER_PROCESSOR, min_steps=1)


def _parts(kernel: GpuKernel, over: Var, resources: Resources) -> tuple[Var | None, ir.Span]:
    if loops.scans_along(over, kernel.task.values):
        return None, ir.whole(over)
    wanted = WARPS_PER_PROCESSOR * resources.processors // (kernel.programs * kernel.warps)
    step = COUNT_BLOCK if kernel.blocks == {over: WRITE_BLOCK} else max(kernel.blocks.get(over, 1), 64)
    length = round_up(ceil_div(over.extent, max(wanted, 1)), step)
    length = min(max(length, MIN_PART_BLOCKS * step), MAX_PART)
    part = temporaries.new_axis(kernel.task.axes, ceil_div(over.extent, length), over.dtype)
    return part, split.span_of(part, length, ir.length(over))
