"""Splits a scan along an output axis into parts that run side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from .. import ir
from ..analysis import loops
from ..ir import Expr, Fold, reductions
from ..ir.kernels import AnyKernel, Kernel
from ..ir.reductions import REDUCTIONS
from ..ir.tasks import Task
from . import split, temporaries


def along_output(task: Task) -> Fold | None:
    return next((scan for scan in ir.scans_in(task.nodes()) if scan.var in task.axes), None)


def _total(scan: Fold, span: ir.Span) -> list[Expr]:
    if REDUCTIONS[scan.reduction].is_ordered:
        return reductions.last_of(scan, span[1] - 1, span)
    return list(ir.parts(ir.fold(scan.reduction, scan.var, scan.operands, span)))


def in_parts(
    kernel: AnyKernel, parts: split.Parts, of_totals: Callable[[Task], AnyKernel]
) -> Iterator[AnyKernel]:
    """Reduce each part, scan their totals, and continue each part from the total before it."""
    assert kernel.sweep is not None
    scans = loops.scans_along(kernel.sweep[0], kernel.task.values)
    over, part, axes = scans[0].var, parts.axis, (parts.axis, *kernel.grid_axes)
    totals = [_total(scan, parts.span) for scan in scans]
    slots = [temporaries.slots_for("partial", axes, total) for total in totals]
    reducing = Task(axes, tuple(x for each in slots for x in each), tuple(x for each in totals for x in each))
    summary = "Reduce each part of a scan."
    yield replace(kernel, name="totals", task=reducing, summary=summary, sweep=None, split=part)

    is_first, previous = ir.apply("eq", part, 0), ir.apply("maximum", part - 1, 0)
    changes: dict[Expr, Expr] = {}
    for scan, stored in zip(scans, slots, strict=True):
        record = REDUCTIONS[scan.reduction]
        running = ir.parts(ir.fold(scan.reduction, part, stored, running=True))
        through = temporaries.slots_for("before", axes, running)
        yield of_totals(Task(axes, tuple(through), running))
        before = ir.substitute(through, part, previous)
        if not record.is_ordered:
            before = ir.selected(is_first, record.initial(through), before)
        changes.update(zip(ir.parts(scan), record.continued(is_first, before, ir.parts(scan)), strict=True))
    task = Task((part, *kernel.task.axes), kernel.task.targets, kernel.task.values).replacing(changes)
    summary = "Scan: each program continues from the total before its part."
    yield replace(kernel, task=task, summary=summary, sweep=(over, parts.span), split=part)


def as_loop(kernel: Kernel) -> loops.Loop | None:
    """The sweep, if it can be split. The totals of a scan of a scan would need the other's."""
    assert kernel.sweep is not None
    over, span = kernel.sweep
    scans = loops.scans_along(over, kernel.task.values)
    is_whole = any(each.in_sequence or loops.scans_along(over, each.operands) for each in scans)
    return None if is_whole else loops.Loop(over, span, tuple(scans))
