"""Reductions over overlapping windows."""

from __future__ import annotations

from codegen.loops import Loop
from codegen.program import Task
from codegen.schedule.choice import Choice, Refusal, Resources


def choose(task: Task, loop: Loop, resources: Resources) -> Choice | Refusal:
    return Refusal("no operand is read in overlapping windows")
