"""The matrix schedule: sums of products and squared distances on the tensor cores, under an accuracy guard.

A kernel walks tiles of rows by terms. Beside its results it estimates each row's error, from the error of the
products and the formula's slope. Rows with too much are listed, and computed again by a direct schedule.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ...ir.kernels import GpuKernel, Kernel
from ...ir.tasks import Task
from ...transform import flushing, narrowing, skipping
from .. import costs, masked
from ..config import Candidate, Config, Refusal
from ..planner import Answers, Context, loop_of, only
from . import finding
from .sweeps import Pipeline
from .tiles import Tile


def schedule(task: Task, context: Context) -> Answers:
    if context.role or context.is_redo:
        return
    found, cut = finding.find(task, loop_of(task), context), None
    if isinstance(found, finding.TooManyRows) and not context.in_strip:
        (cut, task), context = narrowing.Narrowing.along(task, *found), replace(context, in_strip=True)
        found = finding.find(task, loop_of(task), context)
    if not isinstance(found, Pipeline):
        yield found if isinstance(found, Refusal) else Refusal("its rows need too much memory")
        return

    def apply(passed_over: int) -> list[Kernel]:
        other = passed_over and finding.find(task, loop_of(task), replace(context, smaller_tile=passed_over))
        kernels = _kernels(task, other if isinstance(other, Pipeline) else found, context)
        return cut.repeated(kernels, set()) if cut else list(kernels)

    first, *others = found.kernels
    variants = [first, *(_with_tile(first, tile) for tile in found.smaller)]
    configs = [Config.of("matrix", kernel, packs=True) for kernel in variants]
    tasks = [step.task if isinstance(step, Kernel) else step for step in (*found.packing, *found.finishing)]
    works = [*map(costs.of_copy, tasks), *map(costs.work_of, others), costs.Work(launches=len(found.redo))]
    strips = cut.count if cut else 1
    for position, kernel in enumerate(variants):
        seconds = sum(work.seconds(context.architecture) for work in (costs.work_of(kernel), *works))
        smaller = next(iter(configs[position + 1 :]), None)
        yield Candidate(configs[position], seconds * strips, partial(apply, position), smaller)


def _with_tile(kernel: GpuKernel, tile: Tile) -> GpuKernel:
    """Only for an estimate, since the tile also shapes the packed operands."""
    blocks = dict(zip(kernel.blocks, (tile.rows, tile.terms, tile.columns), strict=False))
    return replace(kernel, blocks=blocks, warps=tile.warps, stages=tile.stages, registers=tile.registers)


def _kernels(task: Task, pipeline: Pipeline, context: Context) -> Iterator[Kernel]:
    for step in pipeline.packing:
        yield from planned(step, "pack", context)
    first, *others = pipeline.kernels
    folds, reach = skipping.folds_of(task), None
    # A kernel that stores something for each term must visit them all.
    only_reduces = folds and not any(folds[0].var in target.free for target in first.task.targets)
    if only_reduces and first.sweep and first.sweep[0] is folds[0].var:
        reach = yield from masked.reach(folds, first, context)
        first = reach.narrowed(first) if reach else first
    yield from map(flushing.where_harmless, (first, *others))
    for step in pipeline.finishing:
        yield from planned(step, "finish", context)
    for work, limit, role, row in pipeline.redo:
        for kernel in planned(work, role, replace(context, is_redo=role is None)):
            if reach and row is not None and reach.rows is next(iter(first.blocks)):
                kernel = reach.at(row).narrowed(kernel)
            if limit is not None:  # most data has no such rows
                summary = f"{kernel.summary} Only for rejected rows."
                kernel = replace(
                    kernel, limit=limit, summary=summary, seconds=context.architecture.launch_seconds
                )
            yield kernel


def planned(work: Task | GpuKernel | Answers, role: str | None, context: Context) -> Iterator[Kernel]:
    if isinstance(work, Task):
        return context.plan(work, role)
    answers = only(work) if isinstance(work, GpuKernel) else work
    return context.planner.best_of({"": answers}, "guard", replace(context, role=role))
