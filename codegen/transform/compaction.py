"""Lists the places where a flag is true: count each part of each row, scan the counts, then write.

The flags are computed twice and never stored. Both passes must get the same ones, so where a flag holds a
long sum or a scan, whose last bits depend on the tile, they have the same tile.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from .. import ir
from ..ir import Expr, Load, Var
from ..ir.kernels import AnyKernel
from ..ir.tasks import Task, dense_buffer
from . import temporaries
from .split import Parts

# Counts within a part have 32 bits.
MAX_PART = 2**30


def passes(kernel: AnyKernel, length: int | None, skips: bool = True) -> tuple[AnyKernel, Task, AnyKernel]:
    """The kernel that counts, the task that scans the counts, and the kernel that writes.

    Rows are cut into parts of this length. With `skips`, a part that has nothing is not read again.
    """
    over = kernel.task.axes[-1]
    part, span = None, ir.whole(over)
    if length is not None:
        part, span, _ = Parts.of(kernel.task.axes, over.extent, min(length, MAX_PART), ir.length(over))
    counting, scanning, writing, total = _tasks(kernel.task, part, span)
    if skips:
        has_any = ir.apply("gt", counting.targets[0], 0)
        span = span[0], ir.apply("if_any", has_any, span[1]), span[2]
    summary = "Count the true flags in each part of each row."
    counter = replace(kernel, name="count", task=counting, summary=summary, sweep=None, split=part)
    summary = "Compute the flags again, and write each true one's coordinates after those before it."
    writer = replace(counter, name="compact", task=writing, summary=summary, sweep=(over, span), count=total)
    return counter, scanning, writer


def _tasks(task: Task, part: Var | None, span: ir.Span) -> tuple[Task, Task, Task, Load]:
    """Those that count, scan the counts and write, and the place of the count of all."""
    *rows, over = task.axes
    axes, one = [*rows, *filter(None, [part])], ir.cast(task.values[-1], torch.int32)
    count = ir.reduced("sum", over, one, span)
    # Parts come first, so that their number is no short stride, which would be part of the code.
    (counts,) = temporaries.slots_for("counts", [*axes[len(rows) :], *rows], [count])

    scanning, start, total = offsets(counts, axes, over.dtype)
    so_far = ir.part(ir.fold("sum", over, [one], running=True), 0)
    place = start + -1 + ir.cast(so_far, torch.int64)
    writes = task.values[-1]
    if task.folds():  # even if a last bit differed, no write would leave its part
        writes = writes & ir.apply("le", so_far, counts)
    targets = tuple(ir.load(target.buffer, (place, target.args[1])) for target in task.targets)
    return (
        Task(tuple(axes), (counts,), (count,)),
        scanning,
        Task((*axes, over), targets, (*task.values[:-1], writes), "compact"),
        total,
    )


def offsets(counts: Load, axes: Sequence[Var], dtype: torch.dtype) -> tuple[Task, Expr, Load]:
    """The task that scans the counts in the order of the axes, the sum before each, and that of all."""
    flat = ir.var(0, 0, math.prod(axis.extent for axis in axes), dtype)
    ends = dense_buffer("ends", [flat.extent], torch.int64)
    own: Expr = ir.const(0, dtype)
    rest: Expr = flat
    digits: dict[Expr, Expr] = {}
    for axis in axes:
        own = own * ir.length(axis) + axis
    for axis in reversed(axes):
        radix = ir.size(axis.extent, "radix", dtype, axis)
        digits[axis] = rest if axis is axes[0] else ir.apply("fmod", rest, radix)
        rest = ir.apply("quotient", rest, radix)
    running = ir.fold("sum", flat, [ir.cast(ir.replace([counts], digits)[0], torch.int64)], running=True)
    start = ir.load(ends, [own]) - ir.cast(counts, torch.int64)
    total = ir.load(ends, [ir.size(flat.extent - 1, "last", dtype)])
    return Task((flat,), (ir.load(ends, [flat]),), ir.parts(running)), start, total
