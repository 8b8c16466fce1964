"""Scans along an output axis: a program walks its rows block by block, with a carry.

Too few rows are cut into parts. Each part is reduced, the totals are scanned, and then each part is scanned
from the total before it.
"""

from __future__ import annotations

import math
from dataclasses import replace

from codegen import ir
from codegen.ir import Fold
from codegen.program import Kernel, Task
from codegen.reductions import REDUCTIONS
from codegen.schedule import access, general, temporaries
from codegen.schedule.choice import Choice, Resources
from codegen.schedule.split import Parts

# Rows of this length that are too few to fill the device take wide blocks, to keep more loads in flight.
LONG_ROW = 2**15
FEW_ROWS_PER_PROCESSOR = 6


def along_output(task: Task) -> Fold | None:
    return next((scan for scan in ir.scans_in(task.nodes()) if scan.var in task.axes), None)


def choose(task: Task, scan: Fold, resources: Resources) -> Choice:
    blocks, warps = general.tile(task, scan.var, 1024), 4
    rows = math.prod(axis.extent for axis in task.axes if axis is not scan.var)
    is_long = blocks.get(scan.var) == 1024 and scan.var.extent >= LONG_ROW
    if is_long and rows < FEW_ROWS_PER_PROCESSOR * resources.processors:
        blocks, warps = general.tile(task, scan.var, 4096), 8
    summary = "Scan: each program walks its rows with a carry."
    kernel = Kernel("scan", task, blocks, summary, warps, sweep=(scan.var, scan.span))
    # Splitting reads the input twice, so it pays only when the device would be mostly idle.
    return Choice(kernel, warps_per_processor=64, min_steps=1, min_parts=8)


def from_totals(kernel: Kernel, scan: Fold, totals: Kernel, parts: Parts) -> tuple[Task, Kernel]:
    """The task that scans the totals before each part, and the kernel that continues from them."""
    reduction, axis = REDUCTIONS[scan.reduction], parts.axis
    zero = ir.const(0, axis.dtype)
    previous = ir.apply("maximum", ir.apply("sub", axis, ir.const(1, axis.dtype)), zero)
    shifted = ir.substitute(totals.task.targets, axis, previous)
    terms = [
        ir.apply("where", ir.apply("gt", axis, zero), total, nothing)
        for total, nothing in zip(shifted, reduction.initial(shifted), strict=True)
    ]
    running = ir.parts(ir.fold(scan.reduction, axis, terms, running=True))
    before = access.loads_in(temporaries.slots_for("before", totals.task.axes, running))

    own = ir.parts(scan)
    values = ir.replace(kernel.task.values, dict(zip(own, reduction.extend(before, own), strict=True)))
    task = Task((axis, *kernel.task.axes), kernel.task.targets, tuple(values))
    summary = "Scan: each program continues from the total before its part."
    continued = replace(kernel, task=task, summary=summary, sweep=(scan.var, parts.span), split=axis)
    return Task(totals.task.axes, tuple(before), running), continued
