"""Scatters, whose terms go to their places by atomic operations. Those to one place take turns.

Each program adds to a table in shared memory, and that to the result. A table that is too large for this gets
copies in global memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from ... import ir
from ...analysis import access, code_size
from ...analysis.intervals import Intervals
from ...ir import Var
from ...ir.formula import SHORT_AXIS
from ...ir.kernels import PRIVATE_BYTES, BinningKernel, GpuKernel, PrivateTable
from ...ir.sizes import next_power_of_two
from ...ir.tasks import Task, dense_buffer, size_in_bytes
from ...transform import copies, ranged_loops, scans, skipping
from ...transform.split import Parts
from ...transform.tables import elements
from .. import masked
from ..drafts import Draft
from ..planner import Answers, Context
from . import direct, general, scan

_SUMMARY = "Scatter: each term goes to its place by an atomic operation."
_BINNING = "Binning: each program fills a table of its own in shared memory, and adds that to the result."
THREADS, TERMS_PER_THREAD, WARP = 128, 4, 32
# The second-level cache should hold the copies.
MAX_COPIES, COPIED_BYTES = 1024, 2**24
PROGRAMS_PER_PROCESSOR, MIN_WALKED, MAX_WALKED = 32, 16, 1024


@dataclass(frozen=True)
class Limits:
    # From so many terms for each place on, the table has copies.
    crowded: int = 2**12
    # From so many terms on a program may have its own table, with so many terms for each place in it.
    min_terms: int = 2**16
    private_terms: int = 16
    min_lanes: int = 128


def schedule(task: Task, context: Context) -> Answers:
    def apply(draft: direct.GpuDraft) -> Iterator[GpuKernel]:
        if isinstance(draft.kernel, BinningKernel):
            yield from _skipping(draft.kernel, task, context)
        else:
            kernel = yield from masked.scattering(draft.kernel, context)
            yield from in_copies(context.in_two_levels(ranged_loops.as_loops(kernel)), context, task)

    # No estimate decides: an atomic operation on global memory takes ten times a light pair's time.
    kernel = _binning(task, context) or _tiled(task, context)
    return direct.candidates(kernel.name, [Draft(kernel)], partial(direct.seconds, context=context), apply)


def _tiled(task: Task, context: Context) -> GpuKernel:
    kernel = scan.walking(task, context) if scans.along_output(task) else general.map_kernel(task)
    return replace(kernel, name="scatter", summary=_SUMMARY)


def in_copies(kernel: GpuKernel, context: Context, dense: Task) -> Iterator[GpuKernel]:
    """Adjacent terms go to copies of their own. `dense` is the task with an axis for all that it visits."""
    tables = list(dict.fromkeys(target.buffer for target in dense.targets))
    terms, places = elements(frozenset(dense.axes)), sum(math.prod(x.shape) for x in tables)
    count = 2 ** min(COPIED_BYTES // max(sum(map(size_in_bytes, tables)), 1), MAX_COPIES).bit_length() // 2
    followed = {at for target in kernel.task.targets for at in target.args}
    axes = [axis for axis in kernel.task.axes if axis not in followed][-2:]
    if terms < context.limits(Limits).crowded * places or count < WARP or not axes:
        yield kernel
        return
    number = axes[0] * WARP + axes[1] if axes[1:] else axes[0]
    # Adjacent lanes must have adjacent addresses.
    is_last = kernel.task.axes[-1] not in followed
    buffers = {
        x: dense_buffer("copies", (*x.shape, count) if is_last else (count, *x.shape), x.dtype)
        for x in tables
    }
    copy = ir.apply("and", number, ir.size(count - 1, "last_copy", number.dtype))
    clearing, kernel, merging = copies.spread(kernel, buffers, copy, is_last)
    yield from (each for task in clearing for each in context.plan(task, "clear"))
    yield replace(kernel, summary=f"{kernel.summary} Adjacent terms go to different copies of the table.")
    yield from (each for task in merging for each in context.plan(task, "merge"))


def _binning(task: Task, context: Context) -> BinningKernel | None:
    """Its tile has one dimension. In any other, Triton may give one term to several threads."""
    limits = context.limits(Limits)
    if task.folds() or elements(frozenset(task.axes)) < limits.min_terms:
        return None
    if skipping.is_banded(task) and not _over_terms(task, context):  # to skip tiles gains more
        return None
    long = [axis for axis in general.by_traffic(task, None) if axis.extent >= limits.min_lanes]
    # If it walks another axis, a thread keeps its terms in registers.
    ways = [*itertools.permutations(long, 2), *zip(long, long, strict=True)]
    return next(filter(None, (_walking(task, lanes, over, context) for lanes, over in ways)), None)


def _over_terms(task: Task, context: Context) -> BinningKernel | None:
    """With its rows in lanes, it can leave out the terms that a mask does."""
    terms = skipping.terms_of(task)
    rows = max((x for x in task.axes if x is not terms), key=lambda axis: axis.extent, default=None)
    return None if rows is None else _walking(task, rows, terms, context)


def _skipping(kernel: BinningKernel, task: Task, context: Context) -> Iterator[GpuKernel]:
    walking = _over_terms(task, context)
    if walking and (reach := (yield from masked.reach(skipping.folds_of(task), walking, context))):
        kernel = reach.narrowed(walking)
    yield kernel


def _walking(task: Task, lanes: Var, over: Var, context: Context) -> BinningKernel | None:
    nodes, tables = task.nodes(), _private_tables(task, {lanes, over})
    loads = [x for x in access.loads_in(nodes) if x not in task.targets and over in x.free]
    gaps = (abs(access.strides_of(x, roughly=True).get(lanes, 0)) for x in loads)
    if not tables or max(gaps, default=0) > SHORT_AXIS:
        return None
    block = THREADS * min(TERMS_PER_THREAD, code_size.most_copies(nodes))
    block = max(min(block, next_power_of_two(lanes.extent)), THREADS)
    stride, per_step = (block, block) if over is lanes else (1, min(block, lanes.extent))
    least = context.limits(Limits).private_terms * sum(table.places for table in tables) / per_step
    if least > over.extent / stride:
        return None
    programs = PROGRAMS_PER_PROCESSOR * context.architecture.processors
    # Under a band most parts would be empty. Even the longest have too few terms to overflow a count.
    most: float = 2**30 // block if skipping.is_banded(task) else MAX_WALKED
    most = min(elements(frozenset(task.axes)) / per_step / programs, most)
    steps = next_power_of_two(math.ceil(max(least, most, MIN_WALKED)))
    part, span, _ = Parts.of(task.axes, over.extent, stride * steps, ir.length(over))
    task = replace(task, axes=(part, *task.axes))
    return BinningKernel(
        "binning", task, {lanes: block}, _BINNING, sweep=(over, span), split=part, tables=tables
    )


def _private_tables(task: Task, moving: set[Var]) -> tuple[PrivateTable, ...]:
    """One for each target, unless they do not fit. Room that is left over goes to copies."""
    tables, room = [], PRIVATE_BYTES // next_power_of_two(len(task.targets))
    for target, value in zip(task.targets, task.values, strict=True):
        axes = tuple(axis for axis, at in enumerate(target.args) if at.free & moving)
        places = math.prod(target.buffer.shape[axis] for axis in axes)
        is_integer = task.action == "add" and not value.dtype.is_floating_point
        counts = is_integer and Intervals()[value].lies_in(0, 1).value is True
        dtype = torch.int32 if counts else value.dtype
        fitting = room // (next_power_of_two(places) * dtype.itemsize)
        if not fitting:
            return ()
        tables.append(PrivateTable(axes, places, min(fitting, WARP), dtype, counts))
    return tuple(tables)
