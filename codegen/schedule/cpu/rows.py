"""Several passes over the same rows, which `lower/rows.py` has joined. A program takes one row."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ... import ir
from ...analysis import access
from ...ir.kernels import CpuKernel
from ...ir.tasks import Task
from ...lower import rewrites, rows
from ..planner import Answers, Context, only
from . import cycles
from .lanes import HELD_LANES, STREAMED_LANES
from .schedules import finished

# A longer row would leave the second-level cache between its passes.
MAX_LENGTH = 2**17


@dataclass(frozen=True)
class Limits:
    # Fewer would leave threads idle.
    min_rows: int = 64


def fits(task: Task, context: Context) -> bool:
    axis = task.along[0]
    loads = [x for x in access.loads_in(task.nodes()) if axis in x.free]
    is_contiguous = all(access.strides_of(load).get(axis) == 1 for load in loads)
    count = math.prod(each.extent for each in task.axes) // axis.extent
    is_shaped = axis.extent <= MAX_LENGTH and count >= context.limits(Limits).min_rows
    return len(task.along) == 1 and is_contiguous and is_shaped and not rows.column_sums(task)


def schedule(task: Task, context: Context) -> Answers:
    (axis,) = task.along
    task, over = rows.with_own_variable(rewrites.with_shifts_first(task))
    task, blocks = rewrites.relax_loop_math(task), {axis: STREAMED_LANES, over: HELD_LANES}
    kernel = CpuKernel(
        "rows",
        task,
        blocks,
        "Rows: each stays in the cache for all its passes.",
        sweep=(axis, ir.whole(axis)),
        in_lanes=frozenset(blocks),
        cycles=cycles.cycles(task, blocks),
    )
    return only(finished(kernel, context))
