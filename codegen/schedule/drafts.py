"""A kernel whose tile is chosen, but whose loop is not yet split. It is what the cost model compares."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic

from ..analysis.loops import Loop
from ..ir.kernels import AnyKernel
from ..ir.sizes import ceil_div, round_up
from ..ir.tasks import Task
from ..transform import runs
from ..transform.split import Parts
from .planner import Context

# The loop for a guard's rows is split as finely as if only one row in so many were computed.
REDO_SPREAD = 32
MIN_REDO_PARTS = 16


@dataclass(frozen=True)
class Limits:
    # If set, a loop is split however short that makes its parts.
    splits_any_length: bool = False
    most_parts: int = 2**31


@dataclass(frozen=True)
class Draft(Generic[AnyKernel]):
    kernel: AnyKernel
    # How many warps each processor should get in all, or on a CPU how many programs there should be, and the
    # fewest loop steps that are worth a program. Together they say how far to split the loop.
    workers: int = 0
    min_steps: int = 1
    min_parts: int = 2
    # Tasks that fill the kernel's packed operands.
    packing: tuple[Task, ...] = ()
    # A part has a multiple of so many terms.
    granule: int = runs.SEARCHED_TERMS
    # The task before packing, if that may hide a mask.
    unpacked: Task | None = None

    def parts(self, loop: Loop | None, processors: int, context: Context) -> Parts | None:
        """For when the outputs alone cannot fill the device."""
        if loop is None or loop.var.order or loop.lists_groups:
            return None
        kernel, limits = self.kernel, context.limits(Limits)
        min_steps, min_parts = (1, 2) if limits.splits_any_length else (self.min_steps, self.min_parts)
        block = kernel.blocks.get(loop.var, 1)
        outputs = math.prod(axis.extent for axis in kernel.grid_axes)
        part_bytes = outputs * sum(state.dtype.itemsize for state in loop.states)
        count = min(
            self.workers * (REDO_SPREAD if context.is_redo else 1) * processors // kernel.workers,
            loop.most_terms // (block * min_steps),
            context.partial_bytes // part_bytes,
            limits.most_parts,
        )
        if context.is_redo:  # it has room for all rows and mostly none to compute, so must not set the peak
            count = min(count, max(context.data_bytes // 2 // part_bytes, MIN_REDO_PARTS))
        length = round_up(ceil_div(loop.most_terms, max(count, 1)), max(block, self.granule))
        if count < min_parts or length >= loop.most_terms:
            return None
        return Parts.of(kernel.task.axes, loop.most_terms, length, loop.span[1])
