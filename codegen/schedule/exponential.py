"""Tiles for the matrix exponential."""

from __future__ import annotations

from codegen.program import Kernel, Task
from codegen.schedule.choice import Resources


def kernel(task: Task, resources: Resources) -> Kernel:
    return Kernel("expm", task, {}, "Matrix exponential.")
