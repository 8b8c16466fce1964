"""Scans along an output axis. The shape is seen as (before, axis, after).

| Case                        | GpuKernel                                                                   |
|-----------------------------|--------------------------------------------------------------------------|
| Many rows                   | A program walks its rows block by block, with a carry.                   |
| Memory runs across the axis | Columns go to the lanes, so that each thread scans its own.              |
| Few long rows               | A program has one block, and looks back at the totals of earlier ones.   |
| Few long columns            | Parts are reduced, the totals scanned, and each part continued from one. |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from ... import ir
from ...analysis import access, code_size, loops
from ...analysis.loops import Loop
from ...ir import Expr, Fold, Var, reductions
from ...ir.kernels import AnyKernel, GpuKernel
from ...ir.reductions import REDUCTIONS
from ...ir.sizes import next_power_of_two
from ...ir.tasks import Task, dense_buffer, words_in
from ...transform import accuracy, split, temporaries
from ..choice import Choice, Resources
from . import general, shrinking

# A thread holds about this many 32-bit words of a block. Wider states therefore get smaller blocks.
ROW_WORDS, COLUMN_WORDS, LOOK_BACK_WORDS = 16, 16, 64
ROW_BLOCK = 1024
COLUMNS = 128
COLUMN_WARPS = 32
TOTALS_BLOCK = 128
# A block waits for the totals of up to this many before it.
LOOK_BACK = 128
# Rows of this length that are too few to fill the device are spread over many programs.
LONG_ROW = 2**14
FEW_ROWS_PER_PROCESSOR = 4


def along_output(task: Task) -> Fold | None:
    return next((scan for scan in ir.scans_in(task.nodes()) if scan.var in task.axes), None)


def _words(task: Task, over: Var) -> int:
    return next_power_of_two(sum(words_in(scan.operands) for scan in loops.scans_along(over, task.computed)))


def rows_in_lanes(task: Task, over: Var) -> dict[Var, int]:
    rows = max((axis for axis in task.axes if axis is not over), key=lambda axis: axis.extent, default=None)
    return {} if rows is None else {rows: 32}


def choose(task: Task, scan: Fold) -> Choice:
    over, words = scan.var, _words(task, scan.var)
    across = general.by_traffic(task, over)[0]
    if over in ir.in_sequence(task.computed):
        kernel = GpuKernel(
            "scan", task, rows_in_lanes(task, over), "Scan: each thread walks its own row.", warps=1
        )
    elif across is not over and across.extent >= COLUMNS:
        steps = min(COLUMN_WORDS // words, code_size.most_copies(task.nodes()) // 4)
        sizes = {over: max(steps, 2), across: COLUMNS // (1 if words <= 8 else 4)}
        blocks = {axis: sizes[axis] for axis in task.axes if axis in sizes}
        kernel = GpuKernel("scan", task, blocks, "Scan: each thread walks its own columns.", warps=1)
    else:
        is_narrow = all(each.dtype.itemsize <= 2 for each in access.loads_in(task.nodes()))
        volume = min(ROW_BLOCK * (2 if is_narrow else 1), max(ROW_WORDS // words, 1) * 128)
        summary = "Scan: each program walks its rows with a carry."
        kernel = GpuKernel("scan", task, general.tile(task, over, volume), summary)
    # Splitting reads the input twice, so it pays only when the device would be mostly idle.
    return Choice(replace(kernel, sweep=(over, scan.span)), COLUMN_WARPS, min_steps=2, min_parts=8)


def kernels(
    task: Task, scan: Fold, resources: Resources, schedule: Callable[[Task], Iterable[GpuKernel]]
) -> Iterator[GpuKernel]:
    choice, over = choose(task, scan), scan.var
    kernel = shrinking.as_needed(choice.kernel, resources)
    is_few = kernel.programs < FEW_ROWS_PER_PROCESSOR * resources.processors
    if is_few and [*kernel.blocks] == [over] and over.extent >= LONG_ROW:
        yield from _looking_back(accuracy.sum_in_two_levels(kernel, {}), over, resources, schedule)
        return
    if parts := parts_for(replace(choice, kernel=kernel), resources):
        yield from in_parts(kernel, parts, _of_totals)
    else:
        yield accuracy.sum_in_two_levels(kernel, {})


def parts_for(choice: Choice, resources: Resources) -> split.Parts | None:
    """The totals of a scan of a scan would need the other's."""
    assert choice.kernel.sweep is not None
    over, span = choice.kernel.sweep
    scans = loops.scans_along(over, choice.kernel.task.values)
    is_chained = any(loops.scans_along(over, each.operands) for each in scans)
    if is_chained or any(each.in_sequence for each in scans):
        return None
    return split.plan(choice, Loop(over, span, tuple(scans)), resources)


def _looking_back(
    kernel: GpuKernel, over: Var, resources: Resources, schedule: Callable[[Task], Iterable[GpuKernel]]
) -> Iterator[GpuKernel]:
    """A row's programs are consecutive, and each waits only for earlier ones, which have started."""
    task = replace(kernel.task, axes=(*kernel.grid_axes, over))
    is_light = sum(isinstance(node, ir.Apply) for node in task.nodes()) <= general.LARGE_FORMULA // 4
    scans = loops.scans_along(over, task.values)
    # A block waits for microseconds, and only the bytes that waiting blocks hold keep the memory busy.
    held = LOOK_BACK_WORDS * (2 if all(REDUCTIONS[scan.reduction].compounds for scan in scans) else 1)
    per_thread = min(max(held // _words(task, over) // (1 if is_light else 4), 1), LOOK_BACK_WORDS)
    per_thread = min(per_thread, code_size.most_copies(task.nodes()))
    summary = "Scan: each program scans one block, and looks back at the totals of those before it."
    kernel = GpuKernel("scan", task, {over: 128 * per_thread}, summary, lanes=LOOK_BACK)
    kernel = shrinking.as_needed(kernel, resources)
    words = sum(words_in(kernel.carried(scan, scan.operands)) for scan in scans)
    relay = dense_buffer("relay", [kernel.programs * words], torch.int64)
    slot = ir.var(0, 0, math.prod(relay.shape), over.dtype)
    (zeros,) = schedule(Task((slot,), (ir.load(relay, [slot]),), (ir.const(0, torch.int64),)))
    yield replace(zeros, name="clear", summary="Mark every block's total as missing.", vectorises=False)
    yield replace(kernel, relay=relay)


def _total(scan: Fold, span: ir.Span) -> list[Expr]:
    if REDUCTIONS[scan.reduction].is_ordered:
        return reductions.last_of(scan, ir.apply("sub", span[1], ir.const(1, scan.var.dtype)), span)
    return list(ir.parts(ir.fold(scan.reduction, scan.var, scan.operands, span)))


def _of_totals(task: Task) -> GpuKernel:
    """The table is small, so what counts is that programs are many and their steps few."""
    part, *rows = task.axes
    blocks = {part: TOTALS_BLOCK} | dict.fromkeys(rows[-1:], max(16 // _words(task, part), 2))
    return GpuKernel("prefixes", task, blocks, "Scan the totals of the parts.", sweep=(part, ir.whole(part)))


def in_parts(
    kernel: AnyKernel, parts: split.Parts, of_totals: Callable[[Task], AnyKernel]
) -> Iterator[AnyKernel]:
    assert kernel.sweep is not None
    scans = loops.scans_along(kernel.sweep[0], kernel.task.values)
    over, part, axes = scans[0].var, parts.axis, (parts.axis, *kernel.grid_axes)
    totals = [_total(scan, parts.span) for scan in scans]
    slots = [temporaries.slots_for("partial", axes, total) for total in totals]
    reducing = Task(axes, tuple(x for each in slots for x in each), tuple(x for each in totals for x in each))
    summary = "Reduce each part of a scan."
    reduction = replace(kernel, name="totals", task=reducing, summary=summary, sweep=None, split=part)
    if isinstance(reduction, GpuKernel) and any(REDUCTIONS[x.reduction].is_ordered for x in scans):
        reduction = replace(reduction, eager=over)
    yield accuracy.sum_in_two_levels(reduction, {over: parts.length})

    zero = ir.const(0, part.dtype)
    is_first, previous = ir.apply("eq", part, zero), ir.apply("sub", part, ir.const(1, part.dtype))
    changes: dict[Expr, Expr] = {}
    for scan, stored in zip(scans, slots, strict=True):
        record = REDUCTIONS[scan.reduction]
        running = ir.parts(ir.fold(scan.reduction, part, stored, running=True))
        through = temporaries.slots_for("before", axes, running)
        yield of_totals(Task(axes, tuple(through), running))
        before = ir.substitute(through, part, ir.apply("maximum", previous, zero))
        if not record.is_ordered:
            pairs = zip(record.initial(through), before, strict=True)
            before = [ir.apply("where", is_first, *pair) for pair in pairs]
        changes.update(zip(ir.parts(scan), record.continued(is_first, before, ir.parts(scan)), strict=True))
    task = Task(
        (part, *kernel.task.axes), kernel.task.targets, tuple(ir.replace(kernel.task.values, changes))
    )
    summary = "Scan: each program continues from the total before its part."
    continued = replace(kernel, task=task, summary=summary, sweep=(over, parts.span), split=part)
    yield accuracy.sum_in_two_levels(continued, {})
