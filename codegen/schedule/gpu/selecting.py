"""Kernels that give each row of a table of candidates a program of its own."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from ...ir import Load
from ...ir.kernels import GpuKernel
from ...ir.sizes import next_power_of_two
from ...ir.tasks import Task, size_in_bytes
from .. import costs
from ..planner import SELECTIONS, Answers, Context, only

FEW_ROWS = 256
MIN_LANES, MAX_LANES = 128, 4096
LANES_PER_THREAD = 16
# A pass over a row waits for memory at each of its steps.
STEPS = 4
# For the estimate.
KEY_INSTRUCTIONS = 60


def schedule(task: Task, context: Context) -> Answers:
    (table,) = task.reads()
    work = costs.Work(Counter(plain=KEY_INSTRUCTIONS * math.prod(table.shape)), size_in_bytes(table))
    return only(replace(kernel(task), seconds=work.seconds(context.architecture)))


def kernel(task: Task) -> GpuKernel:
    """With many more lanes than winners, the lanes' best are mostly the row's, and three passes do."""
    if task.sorts:
        return GpuKernel(task.action, task, {}, SELECTIONS[task.action])
    keys = task.values[0]
    assert isinstance(keys, Load) and task.selection is not None
    length, is_few = keys.buffer.shape[-1], math.prod(axis.extent for axis in task.axes) < FEW_ROWS
    wanted = MAX_LANES if is_few else max(length // STEPS, 8 * task.selection.kept)
    lanes = min(max(next_power_of_two(min(wanted, length)), MIN_LANES), MAX_LANES)
    warps = max(lanes // (32 * LANES_PER_THREAD), 1)
    return GpuKernel(task.action, task, {}, SELECTIONS[task.action], warps=warps, lanes=lanes)
