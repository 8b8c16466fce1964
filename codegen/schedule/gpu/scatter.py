"""Scatters, whose terms go to their places by atomic operations. None is ever split and merged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from ... import ir
from ...analysis import access, code_size
from ...ir.kernels import GpuKernel
from ...ir.tasks import Task
from ...transform import scans
from ...transform.split import Parts
from .. import masked
from ..drafts import Draft
from ..planner import Answers, Context
from . import direct, general, scan

_SUMMARY = "Scatter: each term goes to its place by an atomic operation."
TERMS_PER_THREAD = 4


@dataclass(frozen=True)
class Limits:
    # From so many rows and terms on, a program walks this many rows.
    min_side: int = 2048
    walked_rows: int = 256


def schedule(task: Task, context: Context) -> Answers:
    kernel = scan.walking(task, context) if scans.along_output(task) else general.map_kernel(task)
    tiled = replace(kernel, name="scatter", summary=_SUMMARY)
    if (walking := _over_rows(task, context.limits(Limits))) is not None:

        def apply(draft: direct.GpuDraft) -> Iterator[GpuKernel]:
            skipping = yield from masked.scattering(tiled, context)
            yield skipping if skipping.sweep else draft.kernel

        yield from direct.candidates(
            "binning", [Draft(walking)], partial(direct.seconds, context=context), apply
        )
    yield from direct.whole("scatter", tiled, context)


def _over_rows(task: Task, limits: Limits) -> GpuKernel | None:
    """For places that are computed from pairs of points, as a histogram's are.

    A thread keeps a few terms, and their copies of the table, in registers. In a tile it would hold a load
    for each of its rows, and so take five times the registers.
    """
    if len(task.axes) < 2 or task.folds():
        return None
    *_, rows, terms = task.axes
    nodes, places = task.nodes(), ir.walk([at for target in task.targets for at in target.args])
    loads = [load for load in access.loads_in(nodes) if load not in task.targets]
    is_of_pairs = any({rows, terms} <= x.free and x.dtype.is_floating_point for x in places)
    if min(rows.extent, terms.extent) < limits.min_side or not is_of_pairs:
        return None
    if any({rows, terms} <= access.strides_of(load, roughly=True).keys() for load in loads):
        return None
    part, span, _ = Parts.of(task.axes, rows.extent, limits.walked_rows, ir.length(rows))
    blocks = {terms: 128 * min(TERMS_PER_THREAD, code_size.most_copies(nodes))}
    summary = f"{_SUMMARY} Terms stay in registers, and a program walks a part of the rows."
    task = replace(task, axes=(part, *task.axes))
    return GpuKernel("binning", task, blocks, summary, sweep=(rows, span), split=part)
