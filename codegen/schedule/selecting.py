"""Kernels that give each row of a table of candidates a program of its own."""

from __future__ import annotations

import math

from codegen.ir import Load
from codegen.program import Kernel, Task, next_power_of_two

FEW_ROWS = 256
SUMMARIES = {
    "select": "Select each row's best candidates, in order of position.",
    "judge": "Doubt the rows in which more candidates could be among the best than there is room for.",
}


def kernel(task: Task) -> Kernel:
    """Many more lanes than winners make it likely that the lanes' best are the row's."""
    keys = task.values[0]
    assert isinstance(keys, Load) and task.selection is not None
    is_few = math.prod(axis.extent for axis in task.axes) < FEW_ROWS
    lanes = 4096 if is_few or task.selection.kept > 256 else 1024 if task.selection.kept > 32 else 256
    lanes = min(lanes, max(next_power_of_two(keys.buffer.shape[-1]), 256))
    return Kernel(task.action, task, {}, SUMMARIES[task.action], warps=min(lanes // 256, 8), lanes=lanes)
