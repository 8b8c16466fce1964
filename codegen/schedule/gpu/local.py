"""The GPU's kernels for `schedule/local/`. A warp walks the tree, and so needs no barrier."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ... import ir
from ...analysis.coordinates import is_ranking
from ...ir import Var
from ...ir.kernels import MERGED_RUNS, GpuKernel
from ...ir.tasks import Task
from ...transform import temporaries
from ...transform.curve import Order
from ...transform.split import Parts
from ...transform.tables import elements
from ...transform.traversals import Traversed
from .. import costs, local
from ..planner import Context
from . import scatter

WARP, BLOCK, PROBED_LANES, ORDERED_ROWS = 32, 128, 512, 8
# A best is found among a few leaves. So where rows are few, more and smaller tiles hide the waits for them.
MIN_TILES = 2048


def _heights(problem: local.Problem) -> Sequence[int]:
    if not all(map(is_ranking, problem.folds)):
        return WARP, 2 * WARP
    rows = elements(frozenset(problem.task.axes))
    return (next((x for x in (WARP, WARP // 2) if rows >= x * MIN_TILES), WARP // 4),)


def _mapping(name: str, summary: str, task: Task) -> GpuKernel:
    return GpuKernel(name, task, {task.axes[-1]: BLOCK}, summary, is_exact=True)


def _reducing(name: str, summary: str, task: Task) -> GpuKernel:
    blocks = {x.var: min(x.var.extent, PROBED_LANES) for x in task.folds() if x.var.level == 1}
    return GpuKernel(
        name, task, blocks, summary, warps=max(blocks.values()) // WARP, shared=frozenset(blocks)
    )


def _walking(summary: str, found: Traversed, seconds: float) -> GpuKernel:
    lanes = found.task.axes[-1]
    blocks = {lanes: lanes.extent}
    return GpuKernel(
        "local",
        found.task,
        blocks,
        summary,
        whole=(lanes,),
        warps=1,
        traversal=found.traversal,
        seconds=seconds,
        is_exact=any(map(is_ranking, found.traversal.folds)),
    )


def _ordering(summary: str, task: Task) -> GpuKernel:
    """A warp takes a few rows in turn, since even a program that its gate stops takes time."""
    rows = task.axes[-1]
    part, span, _ = Parts.of(task.axes, rows.extent, ORDERED_ROWS, ir.length(rows))
    task = replace(task, axes=(*task.axes, part))
    return GpuKernel(task.action, task, {}, summary, warps=1, lanes=WARP, sweep=(rows, span))


def _sorting(order: Order) -> tuple[Sequence[GpuKernel], Order]:
    """Unlike torch's sort, its passes can be left out on the device."""
    axes, other, kernels, run = order.axes, order.spare(), [], 1
    summary = f"Merge {MERGED_RUNS} sorted runs of keys into one."
    while run < axes[-1].extent:
        task = temporaries.filling(axes, other, [*order, ir.size(run, "run", axes[-1].dtype)])
        task = replace(task, action="order")
        kernels.append(GpuKernel("merge_runs", task, {task.axes[-1]: BLOCK}, summary))
        order, other, run = other, order, run * MERGED_RUNS
    return kernels, order


def _seconds(task: Task, rows: Var, height: int, context: Context) -> float:
    kernel = GpuKernel(
        "", task, {rows: height}, "", warps=1, unroll={x.var: local.MAX_RUN for x in task.folds()}
    )
    return local.WITH_TESTS * costs.work_of(kernel).seconds(context.architecture)


MACHINE = local.Machine(
    heights=_heights,
    mapping=_mapping,
    reducing=_reducing,
    walking=_walking,
    scattering=scatter.in_copies,
    ordering=_ordering,
    sorting=_sorting,
    seconds=_seconds,
    point_seconds=0.5e-9,
    pair_seconds=0.35e-12,
    kept_seconds=1e-9,
    samples=(128, 1024),
    scatter_seconds=5e-12,
)
schedule = partial(local.schedule, MACHINE)
