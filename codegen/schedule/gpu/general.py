"""The schedule that is right for every task: a tile over the variables that memory runs along."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from ... import ir
from ...analysis import access, code_size
from ...analysis.loops import Loop
from ...ir import Load, Var
from ...ir.formula import SHORT_AXIS
from ...ir.kernels import GpuKernel
from ...ir.sizes import next_power_of_two
from ...ir.tasks import Task
from ...transform import columns
from .. import inner_sums
from ..config import Refusal
from ..drafts import Draft
from ..planner import Answers, Context, loop_of
from . import direct

MAX_TILE_RANK = 3
# A thread's code is the formula repeated for each of its elements, so large formulas get small tiles.
LARGE_FORMULA = 64
MIN_SHARED_LOADS = 3
POINTS_BYTES = 8192
WARPS_PER_PROCESSOR = 32


@dataclass(frozen=True)
class Limits:
    # So many are worth a kernel for each number of rows, which then share one pass over them.
    many_points: int = 2**16


def elementwise(task: Task, context: Context) -> Answers:
    return direct.whole("elementwise", map_kernel(task), context)


def map_kernel(task: Task) -> GpuKernel:
    blocks = _tile_of_pairs(task) or tile(task, None, 1024)
    return GpuKernel("elementwise", task, blocks, "Elementwise.", warps=4 if blocks else 1)


def _tile_of_pairs(task: Task) -> dict[Var, int]:
    """Where rows share several loads, a thread gets a few rows by a few columns, and loads each once."""
    nodes, long = task.nodes(), [axis for axis in task.axes if axis.extent >= 64]
    if len(long) < 2 or (across := by_traffic(task, None)[0]) not in long:
        return {}
    loads = [load for load in access.loads_in(nodes) if across in load.free]
    shared = {axis: sum(axis not in load.free for load in loads) for axis in long}
    rows = max(long[::-1], key=shared.__getitem__)
    if shared[rows] < MIN_SHARED_LOADS:
        return {}
    per_pair = [node for node in nodes if {rows, across} <= node.free]
    copies = min(code_size.most_copies(per_pair), max(2048 // next_power_of_two(len(per_pair)), 4), 32)
    if len(access.loads_in(per_pair)) > 8:  # which would spill
        copies = min(copies, 8)
    width = 64 if copies > 8 else 32
    blocks = {rows: 128 * copies // width, across: width}
    return {axis: blocks[axis] for axis in task.axes if axis in blocks}


def reduction(task: Task, context: Context) -> Answers:
    many = context.limits(Limits).many_points
    given, (task, loop) = task, _with_few_columns_unrolled(task, loop_of(task), many)
    is_in_sequence = loop.var in ir.in_sequence(loop.folds)
    is_rare = loop.may_be_skipped and not loop.sparsity and not is_in_sequence
    has_many_outputs = math.prod(axis.extent for axis in task.axes) >= 1024 * context.architecture.processors
    walked = ir.in_sequence(inner_sums.inner_folds(loop)) | ({loop.var} if is_in_sequence else set())
    min_steps = 8
    if is_rare and (blocks := _tile_for_skipping(task, loop)):
        kernel = GpuKernel("reduce", task, blocks, "General reduction, skipped for most rows.")
    elif walked and not has_many_outputs and not is_rare:
        # No lane can share such a sum, so it takes many small programs to fill the device.
        blocks, min_steps = tile(task, None if is_in_sequence else loop.var, 32), 1
        summary = "General reduction: each lane walks its own sum."
        kernel = GpuKernel("reduce", task, blocks, summary, warps=1, unroll={ir.ordered(walked)[-1]: 8})
    elif is_in_sequence or (
        has_many_outputs and by_traffic(task, loop.var)[0] is not loop.var and not loop.may_be_skipped
    ):
        summary = "General reduction: outputs in lanes, one term a step."
        kernel = GpuKernel("reduce", task, tile(task, None, 512), summary, unroll={loop.var: 4})
    else:
        blocks = tile(task, loop.var, 2048 if len(loop.states) == 1 else 1024)
        if block := _block_of_points(task, loop, many):
            task, blocks = columns.unrolled(task, loop, loop.var)[0], {loop.var: block}
        elif task is not given:
            blocks = _for_many_sums(blocks, loop, many)
        kernel = GpuKernel("reduce", task, blocks, "General reduction: each lane reduces its own terms.")
    if len(kernel.blocks) > 2 and any(fold.reduction == "ordered_sum" for fold in loop.folds):
        return [Refusal("a sum in a tree needs a tile of rows by terms")]
    if context.orders_sums and inner_sums.inner_folds(loop) and inner_sums.has_softmax(task):
        # Otherwise one kernel might fuse a score's products, and not the next.
        kernel = replace(kernel, is_exact=True)
    draft = Draft(kernel, WARPS_PER_PROCESSOR, min_steps)
    drafts = [draft, *direct.split_otherwise(draft, 4, context)]
    return direct.candidates(
        "reduce", drafts, partial(direct.seconds, context=context), partial(direct.kernels, context=context)
    )


def _with_few_columns_unrolled(task: Task, loop: Loop, many: int) -> tuple[Task, Loop]:
    """They then share what is read and computed for each pair."""
    rows = max(task.axes, key=lambda axis: axis.extent, default=loop.var)
    is_long = min(rows.extent, loop.var.extent) > 4 * SHORT_AXIS or rows.extent >= many
    if rows is loop.var or not is_long or loop.sparsity or inner_sums.inner_folds(loop):
        return task, loop
    return columns.unrolled(task, loop, rows) if columns.has_few(task, loop, rows) else (task, loop)


def _block_of_points(task: Task, loop: Loop, many: int) -> int:
    """For a handful of rows that share many terms, or else 0.

    Each coordinate is a load of its own, so the first-level cache must keep a block of points for all.
    """
    loads = access.loads_in(body := ir.dependents(loop.operands, loop.var))
    is_thin = math.prod(axis.extent for axis in task.axes) <= SHORT_AXIS and loop.var.extent >= many
    if not is_thin or loop.may_be_skipped or ir.folds_in(body) or any(x.free != {loop.var} for x in loads):
        return 0
    gap = max((abs(access.strides_of(x).get(loop.var, 0)) * x.dtype.itemsize for x in loads), default=0)
    if gap <= 8 and not task.axes:
        return 0
    block = POINTS_BYTES // next_power_of_two(max(gap, 16))
    return max(min(block, 128 * code_size.most_copies(body)), 128)


def _for_many_sums(blocks: dict[Var, int], loop: Loop, many: int) -> dict[Var, int]:
    """With several sums for each of many short rows, merging the lanes would cost more than the terms."""
    rows = [each for each in blocks if each.extent >= many]
    if len(rows) != 1 or blocks.keys() != {*rows, loop.var} or loop.var.extent > 512:
        return blocks
    lanes = min(blocks[loop.var], 16)
    return {each: lanes if each is loop.var else math.prod(blocks.values()) // lanes for each in blocks}


def _tile_for_skipping(task: Task, loop: Loop) -> dict[Var, int]:
    """One needed row then runs one row of tiles. They have the device to themselves, so steps are wide."""
    others = [axis for axis in task.axes if axis not in loop.span[1].free and axis.extent >= 128]
    return {loop.var: 16, others[-1]: 128} if others else {}


def tile(task: Task, loop: Var | None, volume: int) -> dict[Var, int]:
    """Blocks of about `volume` elements in all, over the output axes and the loop's variable."""
    nodes = task.nodes()
    if (count := sum(isinstance(node, ir.Apply) for node in nodes)) > LARGE_FORMULA:
        has_pairs = any(buffer.name == "table" for buffer in task.buffers())  # which are worth more code
        volume = max(volume // min(next_power_of_two(count) // LARGE_FORMULA if has_pairs else 8, 8), 128)
    volume = min(volume, 128 * code_size.most_copies(nodes))
    ranked = by_traffic(task, loop)[:MAX_TILE_RANK]
    if not ranked:
        return {}
    blocks, limit = {}, _first_block_limit(access.loads_in(nodes), ranked, loop) or volume
    for variable in ranked:
        blocks[variable] = min(next_power_of_two(variable.extent), limit, volume)
        limit = volume = volume // blocks[variable]
    # When the other axes are too short to fill the tile, the first takes the rest.
    blocks[ranked[0]] *= volume
    return {variable: blocks[variable] for variable in _variables(task, loop) if blocks.get(variable, 1) > 1}


def _variables(task: Task, loop: Var | None) -> list[Var]:
    return [*task.axes, loop] if loop is not None and loop not in task.axes else list(task.axes)


def by_traffic(task: Task, loop: Var | None) -> list[Var]:
    candidates = _variables(task, loop)[::-1]
    weights = access.traffic(access.loads_in(task.nodes()), candidates)
    ranked = sorted(candidates, key=lambda variable: -weights[variable])
    if loop is not None and ranked[0] is not loop:
        ranked.remove(loop)
        ranked.insert(1, loop)
    return ranked


def _first_block_limit(accesses: list[Load], ranked: list[Var], loop: Var | None) -> int | None:
    """Leave room for a second variable where that saves traffic."""
    if len(ranked) == 1:
        return None
    first, second = ranked[:2]
    weights = access.traffic(accesses, ranked)
    if second is loop or 4 * weights[second] > weights[first]:
        return 64
    reused = any(first in each.free and second not in each.free for each in accesses)
    return 256 if reused else None
