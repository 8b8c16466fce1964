"""Kernels that give each row of a table of candidates a program of its own."""

from __future__ import annotations

import math

from ...ir import Load
from ...ir.kernels import GpuKernel
from ...ir.sizes import next_power_of_two
from ...ir.tasks import Task

FEW_ROWS = 256
MIN_LANES, MAX_LANES = 128, 4096
LANES_PER_THREAD = 16
# A pass over a row waits for memory at each of its steps.
STEPS = 4
SORT_SUMMARY = "Order a table of candidates with torch's stable sort."
SUMMARIES = {
    "select": "Select each row's best candidates, in order of position.",
    "rank": "Order each row's best candidates, as a stable sort would.",
    "judge": "Doubt the rows in which more candidates could be among the best than there is room for.",
}


def kernel(task: Task) -> GpuKernel:
    """Many more lanes than winners make it likely that the lanes' best are the row's."""
    if task.sorts:
        return GpuKernel(task.action, task, {}, SORT_SUMMARY)
    keys = task.values[0]
    assert isinstance(keys, Load) and task.selection is not None
    length, is_few = keys.buffer.shape[-1], math.prod(axis.extent for axis in task.axes) < FEW_ROWS
    wanted = MAX_LANES if is_few else max(length // STEPS, 8 * task.selection.kept)
    lanes = min(max(next_power_of_two(min(wanted, length)), MIN_LANES), MAX_LANES)
    warps = max(lanes // (32 * LANES_PER_THREAD), 1)
    return GpuKernel(task.action, task, {}, SUMMARIES[task.action], warps=warps, lanes=lanes)
