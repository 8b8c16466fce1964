"""Plans the tasks that tell a kernel which tiles its mask leaves out."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

from ..ir import Fold
from ..ir.kernels import Kernel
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
