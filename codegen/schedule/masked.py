"""Plans the tasks that tell a kernel which tiles its mask leaves out."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from .. import ir
from ..ir import Fold
from ..ir.kernels import AnyKernel, CpuKernel, GpuKernel, Kernel
from ..transform import skipping
from ..transform.skipping import Reach
from . import costs
from .cpu import cycles
from .planner import Context


def reach(folds: Sequence[Fold], kernel: Kernel, context: Context) -> Generator[Any, None, Reach | None]:
    """Yields the kernels that must run first. Those that serve another, or a guard's rows, skip nothing."""
    if context.role or context.is_redo:
        return None
    limits = context.limits(skipping.Limits)
    if (found := skipping.reach_of(folds, kernel, limits, context.partial_bytes)) is None:
        return None
    roles = ((found.bounds, "bounds"), (found.searches, "reach"))
    kernels = [each for tasks, role in roles for task in tasks for each in context.plan(task, role)]
    if sum(each.seconds for each in kernels) > limits.most_share * _dense_seconds(kernel, context):
        return None
    yield from kernels
    return found


def _dense_seconds(kernel: Kernel, context: Context) -> float:
    if isinstance(kernel, CpuKernel):
        return kernel.seconds or cycles.seconds(kernel)
    assert isinstance(kernel, GpuKernel)
    return kernel.seconds or costs.work_of(kernel).seconds(context.architecture)


def scattering(kernel: AnyKernel, context: Context) -> Generator[AnyKernel, None, AnyKernel]:
    """Under a mask, a program walks the terms that its rows need. Else each tile has a program."""
    folds = skipping.folds_of(kernel.task)
    if not folds or kernel.sweep:
        return kernel
    walking = replace(kernel, sweep=(folds[0].var, ir.whole(folds[0].var)))
    has_enough_rows = walking.programs >= context.limits(skipping.Limits).min_rows
    found = yield from reach(folds if has_enough_rows else (), walking, context)
    return found.narrowed(walking) if found else kernel
