"""Undoes the index arithmetic of reshapes, so that a task can walk its elements as an earlier one does.

An index may then run past its axis into the next rows, which suits only backends that compute addresses.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from .. import ir
from ..analysis import access, affine
from ..ir import Buffer, Const, Expr, Load, Size, Var
from ..ir.sizes import dense_strides
from ..ir.tasks import Task


def on_axes_of(model: Task, task: Task) -> Task:
    """The task with its axes merged and split, to read at plain axes the buffers that the model does."""
    buffers = {load.buffer for load in access.loads_in(model.nodes()) if _is_plain(load)}
    while merged := next(_merges(buffers, task), None):
        task = merged
    while split := next(_splits(buffers, task), None):
        task = split
    return flattened(task)


def flattened(task: Task) -> Task:
    """Where memory is contiguous, x[t // n, t % n] is x[0, t]."""

    def flatten(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        index, strides = list(node.args), node.buffer.strides
        for axis in range(len(index) - 1):
            high, low = index[axis : axis + 2]
            are_digits = ir.is_op(high, "quotient") and ir.is_op(low, "fmod") and high.args == low.args
            if are_digits and strides[axis] == _number(low.args[1]) * strides[axis + 1] > 0:
                index[axis : axis + 2] = ir.const(0, high.dtype), low.args[0]
        return ir.load(node.buffer, index)

    return task.transformed_with_targets(flatten)


def _is_plain(load: Load) -> bool:
    places = zip(load.args, load.buffer.shape, strict=True)
    return all(at.extent == length if isinstance(at, Var) else not at.free for at, length in places)


def _indices(buffers: Set[Buffer], task: Task) -> Iterator[Expr]:
    for load in (x for x in access.loads_in(task.nodes()) if x.buffer in buffers):
        yield from reversed(ir.walk(load.args))


def _number(node: Expr) -> int:
    """That of a length, or else 0."""
    node = node.args[0] if ir.is_op(node, "cast") else node
    return int(node.value) if isinstance(node, Const | Size) else 0


def _dense_axes(index: Expr, task: Task) -> list[Var]:
    """The axes whose elements the index numbers in order, if it does."""
    form = affine.Forms()[index]
    terms = sorted(form.terms, key=lambda term: -term[1])
    axes = [term for term, _ in terms if isinstance(term, Var) and term in task.axes]
    is_dense = dense_strides([axis.extent for axis in axes]) == tuple(step for _, step in terms)
    return axes if is_dense and not form.offset else []


def _new_axis(task: Task, extent: int, count: int = 1) -> Var:
    return ir.var(0, count + max(axis.position for axis in task.axes), extent, task.axes[0].dtype)


def _merges(buffers: Set[Buffer], task: Task) -> Iterator[Task]:
    for index in _indices(buffers, task):
        if len(axes := _dense_axes(index, task)) > 1:
            whole = _new_axis(task, math.prod(axis.extent for axis in axes))
            # Each load has lengths of its own in its index.
            alike = (x for x in _indices(buffers, task) if _dense_axes(x, task) == axes)
            changes: dict[Expr, Expr] = dict.fromkeys(alike, whole)
            rest: Expr = whole
            for axis in reversed(axes[1:]):
                length = ir.size(axis.extent, "width", axis.dtype, axis)
                changes[axis], rest = ir.apply("fmod", rest, length), ir.apply("quotient", rest, length)
            yield _changed(task, changes | {axes[0]: rest}, [whole])


def _splits(buffers: Set[Buffer], task: Task) -> Iterator[Task]:
    for index in (x for x in _indices(buffers, task) if ir.is_op(x, "quotient")):
        axes, length = _dense_axes(index.args[0], task), _number(index.args[1])
        if len(axes) == 1 and 1 < length < axes[0].extent and axes[0].extent % length == 0:
            high, low = _new_axis(task, axes[0].extent // length), _new_axis(task, length, 2)
            whole = high * ir.size(length, "step", low.dtype, low) + low
            yield _changed(
                task, {index: high, ir.apply("fmod", *index.args): low, axes[0]: whole}, [high, low]
            )


def _changed(task: Task, changes: Mapping[Expr, Expr], new: Sequence[Var]) -> Task:
    axes = (*(axis for axis in task.axes if axis not in changes), *new)
    targets = tuple(access.loads_in(ir.replace(task.targets, changes)))
    return replace(task.replacing(changes), axes=axes, targets=targets)
