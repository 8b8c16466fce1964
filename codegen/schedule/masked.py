"""Plans the tasks that tell a kernel which tiles its mask leaves out."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from .. import ir
from ..ir import Fold
from ..ir.kernels import AnyKernel, Kernel
from ..transform import skipping
from ..transform.skipping import Reach
from .planner import Context


def reach(folds: Sequence[Fold], kernel: Kernel, context: Context) -> Generator[Any, None, Reach | None]:
    """Yields the kernels that must run first. Those that serve another, or a guard's rows, skip nothing."""
    if context.role or context.is_redo:
        return None
    found = skipping.reach_of(folds, kernel, context.limits(skipping.Limits), context.partial_bytes)
    for tasks, role in ((found.bounds, "bounds"), (found.searches, "reach")) if found else ():
        for task in tasks:
            yield from context.plan(task, role)
    return found


def scattering(kernel: AnyKernel, context: Context) -> Generator[AnyKernel, None, AnyKernel]:
    """Under a mask, a program walks the terms that its rows need. Else each tile has a program."""
    folds = skipping.folds_of(kernel.task)
    if not folds or kernel.sweep:
        return kernel
    walking = replace(kernel, sweep=(folds[0].var, ir.whole(folds[0].var)))
    has_enough_rows = walking.programs >= context.limits(skipping.Limits).min_rows
    found = yield from reach(folds if has_enough_rows else (), walking, context)
    return found.narrowed(walking) if found else kernel
