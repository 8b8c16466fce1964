"""Gives a scatter several copies of its table, so that terms for one place need not take turns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from .. import ir
from ..ir import Buffer, Expr, Load, Var
from ..ir.kernels import AnyKernel
from ..ir.tasks import Task


def spread(
    kernel: AnyKernel, copies: Mapping[Buffer, Buffer], copy: Expr, is_last: bool = False
) -> tuple[list[Task], AnyKernel, list[Task]]:
    """The tasks that clear the copies, the kernel that adds to them, and the tasks that merge them.

    The axis of the copies is their first or their last.
    """
    task = kernel.task

    def placed(index: Sequence[Expr], number: Expr = copy) -> tuple[Expr, ...]:
        return (*index, number) if is_last else (number, *index)

    targets = tuple(ir.load(copies[x.buffer], placed(x.args)) for x in task.targets)
    if path := kernel.traversal:
        written = (x for target, value in kernel.scattered() for x in (value, *placed(target.args)))
        path = path._replace(written=(path.written[0], *written))
    merging = [
        _merging(table, each, ir.var(1, 0, each.shape[-is_last], copy.dtype), placed, task.action)
        for table, each in copies.items()
    ]
    clearing = [_clearing(each, copy.dtype) for each in copies.values()]
    return clearing, replace(kernel, task=replace(task, targets=targets), traversal=path), merging


def _whole(buffer: Buffer, dtype: torch.dtype) -> tuple[tuple[Var, ...], Load]:
    axes = {axis: ir.var(0, axis, size, dtype) for axis, size in enumerate(buffer.shape) if size > 1}
    index = [axes.get(axis, ir.const(0, dtype)) for axis in range(len(buffer.shape))]
    return tuple(axes.values()), ir.load(buffer, index)


def _clearing(copies: Buffer, dtype: torch.dtype) -> Task:
    axes, target = _whole(copies, dtype)
    return Task(axes, (target,), (ir.const(0, copies.dtype),))


def _merging(
    table: Buffer, copies: Buffer, over: Var, placed: Callable[..., Sequence[Expr]], action: str
) -> Task:
    """The table may hold the terms of earlier strips."""
    axes, target = _whole(table, over.dtype)
    name, op = ("sum", "add") if action == "add" else ("max", "maximum")
    merged = ir.reduced(name, over, ir.load(copies, placed(target.args, over)))
    return Task(axes, (target,), (ir.apply(op, target, merged),))
