"""Splits a long loop over the grid when the outputs alone cannot fill the device.

Every part stores its state and a second kernel merges them in a fixed order, so runs agree bit for bit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from .. import ir
from ..analysis.loops import Loop
from ..ir import Var
from ..ir.kernels import AnyKernel
from ..ir.sizes import ceil_div, round_up
from ..ir.tasks import Task
from ..schedule.choice import Choice, Resources
from . import runs, temporaries

MIN_REDO_PARTS = 16


@dataclass(frozen=True)
class Parts:
    """An axis of the grid along which each program covers `length` terms, those of `span`."""

    axis: Var
    span: ir.Span
    length: int


def plan(choice: Choice, loop: Loop, resources: Resources) -> Parts | None:
    kernel, over, states = choice.kernel, loop.var, loop.states
    if over.order:
        return None
    block = kernel.blocks.get(over, 1)
    part_bytes = math.prod(axis.extent for axis in kernel.grid_axes) * sum(x.dtype.itemsize for x in states)
    count = min(
        choice.warps_per_processor * resources.processors // kernel.workers,
        loop.most_terms // (block * choice.min_steps),
        resources.partial_bytes // part_bytes,
    )
    if resources.is_redo:  # which has room for all rows and mostly none to compute, so must not set the peak
        count = min(count, max(resources.data_bytes // 2 // part_bytes, MIN_REDO_PARTS))
    if count < choice.min_parts:
        return None
    length = round_up(ceil_div(loop.most_terms, count), max(block, runs.SEARCHED_TERMS))
    axis = temporaries.new_axis(kernel.task.axes, ceil_div(loop.most_terms, length), over.dtype)
    return Parts(axis, span_of(axis, length, loop.span[1]), length)


def span_of(part: Var, length: int, end: ir.Expr) -> ir.Span:
    chunk = ir.size(length, "chunk", part.dtype)
    start = ir.apply("mul", part, chunk)
    return start, ir.apply("minimum", ir.apply("add", start, chunk), end), ir.const(1, part.dtype)


def partial_states(kernel: AnyKernel, loop: Loop, parts: Parts) -> AnyKernel:
    """The kernel that stores the state of each fold over each part."""
    axes = (parts.axis, *kernel.grid_axes)
    folds = [ir.fold(fold.reduction, fold.var, fold.operands, parts.span) for fold in loop.folds]
    states = [state for fold in folds for state in ir.parts(fold)]
    slots: dict[ir.Expr, ir.Load] = {}
    # A result that lacks an axis of the task must be merged from states that lack it too.
    lacking = {axis for axis in axes for target in kernel.task.targets if axis not in target.free} - {
        parts.axis
    }
    for unused in dict.fromkeys(frozenset(lacking - state.free) for state in states):
        alike = [state for state in states if lacking - state.free == unused]
        own = [axis for axis in axes if axis not in unused]
        slots.update(zip(alike, temporaries.slots_for("partial", own, alike), strict=True))
    task = Task(axes, tuple(slots[state] for state in states), tuple(states))
    summary = f"{kernel.summary} One part of the terms per program."
    return replace(kernel, task=task, summary=summary, sweep=None, split=parts.axis)


def merging(task: Task, loop: Loop, partial: AnyKernel, parts: Parts) -> Task:
    """The original task, reading its folds from the partial states."""
    over = ir.var(1, 0, parts.axis.extent, parts.axis.dtype)
    stored = iter(ir.substitute(partial.task.targets, parts.axis, over))
    merged = [ir.fold(fold.reduction, over, [next(stored) for _ in fold.operands]) for fold in loop.folds]
    states = (state for fold in merged for state in ir.parts(fold))
    return task.computing(ir.replace(task.values, dict(zip(loop.states, states, strict=True))))
