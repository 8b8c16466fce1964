"""Moves subexpressions out of a task and into memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from .. import ir
from ..analysis import loops
from ..analysis.loops import Loop
from ..ir import Buffer, Expr, Load, Var
from ..ir.sizes import dense_strides, round_up
from ..ir.tasks import Task, dense_buffer


def new_axis(beside: Iterable[Var], extent: int, dtype: torch.dtype) -> Var:
    return ir.var(0, 1 + max((axis.position for axis in beside), default=0), extent, dtype)


def storing(axes: Iterable[Var], stores: Mapping[Load, Expr]) -> Task:
    return Task(tuple(axes), tuple(stores), tuple(stores.values()))


def filling(axes: Sequence[Var], targets: Sequence[Load], values: Sequence[Expr]) -> Task:
    """The task that stores the values. Loop variables among the axes become output axes."""
    exprs, renamed = [*targets, *values], list(axes)
    for position, axis in enumerate(axes):
        if axis.level > 0:
            renamed[position] = new_axis(renamed, axis.extent, axis.dtype)
            exprs = ir.substitute(exprs, axis, renamed[position])
    stores = tuple(target for target in exprs[: len(targets)] if isinstance(target, Load))
    return Task(tuple(renamed), stores, tuple(exprs[len(targets) :]))


def slots_for(name: str, axes: Sequence[Var], values: Sequence[Expr]) -> list[Load]:
    """A place for each value at each point of the axes. Values of one dtype share a buffer."""
    slots = {}
    for dtype in dict.fromkeys(value.dtype for value in values):
        alike = [position for position, value in enumerate(values) if value.dtype == dtype]
        extents = [axis.extent for axis in axes]
        if len(alike) == 1:
            slots[alike[0]] = ir.load(dense_buffer(name, extents, dtype), axes)
            continue
        buffer = dense_buffer(name, [extents[0], len(alike), *extents[1:]], dtype)
        for field, position in enumerate(alike):
            slots[position] = ir.load(buffer, [axes[0], ir.const(field, axes[0].dtype), *axes[1:]])
    return [slots[position] for position in range(len(values))]


def field_name(value: Expr) -> str:
    """For a field of a record: y[j, 2] is called y_2."""
    if not isinstance(value, Load):
        return "term"
    index = (at for at, length in zip(value.args, value.buffer.shape, strict=True) if length > 1)
    return "_".join([value.buffer.name, *(str(at.value) for at in index if isinstance(at, ir.Const))])


def aligning(*names: str) -> Callable[[Task], Task]:
    """A pass after which the rows of the buffers with these names start at multiples of 16."""

    @functools.cache
    def aligned(buffer: Buffer) -> Buffer:
        if (
            buffer.name not in names
            or len(buffer.shape) < 2
            or buffer.shape[-1] <= 16
            or not buffer.shape[-1] % 16
        ):
            return buffer
        shape = (*buffer.shape[:-1], round_up(buffer.shape[-1], 16))
        return replace(buffer, shape=shape, strides=dense_strides(shape), rounded=True)

    def rule(_: Expr, node: Expr) -> Expr:
        return ir.load(aligned(node.buffer), node.args) if isinstance(node, Load) else node

    return lambda task: task.transformed_with_targets(rule)


def without(loop: Loop, task: Task) -> tuple[Task, Task]:
    """A task for one loop's results and a task for the rest, so that each loop gets its own schedule."""
    nodes = set(task.nodes())
    states = [state for state in loop.states if state in nodes]
    axes = [axis for axis in task.axes if any(axis in state.free for state in states)]
    # A buffer each, since a shared one could outgrow 32-bit offsets.
    slots = [slot for state in states for slot in slots_for("tmp", axes, [state])]
    return filling(axes, slots, states), task.replacing(dict(zip(states, slots, strict=True)))


def movable_loops(task: Task) -> list[Loop]:
    """The outer loops that need no scan along an output axis."""
    outer = loops.outer_loops(task.values)
    return [loop for loop in outer if not any(x.var in task.axes for x in ir.scans_in(ir.walk(loop.folds)))]
