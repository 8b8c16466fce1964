"""Reductions over pairs (i, j) in which nothing is read per pair, such as kernel sums.

Each lane keeps a few rows in registers and every lane visits the same j, so a step costs one broadcast load
for all of them and no lane ever talks to another. Where the rows are too few for that, the lanes take
different terms and all keep the same rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ... import ir
from ...analysis import access, code_size, loops
from ...analysis.loops import Loop
from ...ir import Fold, Load, Var
from ...ir.formula import SHORT_AXIS
from ...ir.kernels import GpuKernel
from ...ir.reductions import REDUCTIONS
from ...ir.sizes import round_up
from ...ir.tasks import Task, dense_buffer
from ...transform import columns, runs, temporaries
from ..config import Refusal
from ..drafts import Draft
from ..planner import Answers, Context, loop_of
from . import direct
from .direct import GpuDraft

MIN_ROWS = 32
# With this many pairs, wide tiles and records pay for few rows too, if those fill their tiles.
MANY_PAIRS = 2**29
MAX_PADDING = 1.08
RECORD_FIELDS = 4
# By how many values a row keeps in registers.
ROWS_PER_LANE = ((6, 8), (20, 4), (48, 2))
UNROLL = 4
# So many even out the last wave.
WARPS_PER_PROCESSOR = 256
LIGHT_BODY = 128
# Under a block mask, the tiles that straddle two blocks then waste about as much as larger ones would save.
TILES_PER_BLOCK = 8

# With terms in lanes. Wider formulas would spend their time on strided loads.
SHARED_ROWS = 8
MAX_SHARED_VALUES = 12
# Up to this many pairs the launches count, and terms in lanes fill the device without a split and a merge.
FEW_PAIRS = 2**24
# A pair then costs up to this many times as much, which pays if a tile of rows in lanes is that empty.
SPREAD_COST = 1.6


@dataclass(frozen=True)
class Limits:
    # From here on, wide tiles waste little and packing the j side into records pays for its launch.
    many_rows: int = 4096
    # Fewer are not worth the lanes.
    min_spread_terms: float = 128


def schedule(task: Task, context: Context) -> Answers:
    passes = direct.in_runs(context)
    return direct.reducing("pairwise", task, _drafts(task, context), context, *passes, by_runs=True)


def _drafts(task: Task, context: Context) -> Iterator[GpuDraft | Refusal]:
    loop, limits = loop_of(task), context.limits(Limits)
    body = ir.dependents(loop.operands, loop.var)
    if any(isinstance(node, Fold) and (node.running or node.var.extent > SHORT_AXIS) for node in body):
        yield Refusal(f"each term has a scan or an inner axis longer than {SHORT_AXIS}")
        return
    used = {variable for operand in loop.operands for variable in operand.free}
    long_axes = [axis for axis in task.axes if axis.extent > SHORT_AXIS and axis in used]
    too_few_rows = Refusal(f"it needs an output axis of at least {MIN_ROWS} elements")
    free_axes = [axis for axis in long_axes if not access.reads_pairs(body, axis, loop.var)]
    if not free_axes:
        has_rows = any(axis.extent >= MIN_ROWS for axis in long_axes)
        yield Refusal("it reads memory for every pair") if has_rows else too_few_rows
        return
    rows = max(free_axes, key=lambda axis: axis.extent)

    task, loop = columns.unrolled(task, loop, rows)
    held = len(loop.states) + len({n for f in loop.folds for n in loops.invariants(f) if rows in n.free})
    copies = code_size.most_copies(body)
    rows_per_lane = min(_rows_per_lane(loop, held), copies)
    is_light = len(body) <= LIGHT_BODY
    unrolls = is_light and rows_per_lane * UNROLL <= copies
    if loop.sparsity and rows in loop.span[1].free:
        yield _in_ranges(task, loop, rows, rows_per_lane, unrolls, context)
        return
    can_spread = is_light and copies >= SHARED_ROWS and held <= MAX_SHARED_VALUES and not loop.may_be_skipped
    spread = [_terms_in_lanes(task, loop, rows)] * (can_spread and loop.var.extent >= limits.min_spread_terms)
    if _has_few_rows(loop, rows, limits):
        yield from spread
    if rows.extent < MIN_ROWS:
        yield too_few_rows
        return
    is_large = math.prod(axis.extent for axis in (*task.axes, loop.var)) >= MANY_PAIRS
    filling = [
        count
        for count in (rows_per_lane, max(rows_per_lane // 2, 1))
        if is_large and round_up(rows.extent, 128 * count) <= MAX_PADDING * rows.extent
    ]
    if rows.extent >= limits.many_rows or filling:
        packed, packing = _pack_records(task, loop, rows, context)
        blocks = {rows: 128 * (*filling, rows_per_lane)[0]}
        yield replace(_rows_in_lanes(packed, blocks, 4, loop if unrolls else None, packing), unpacked=task)
    yield _rows_in_lanes(task, {rows: 32 * min(rows_per_lane, 4)}, 1, loop if unrolls else None, None)
    yield from spread


def _rows_per_lane(loop: Loop, held: int) -> int:
    held += runs.MERGED_TERMS * any(REDUCTIONS[fold.reduction].merge_many for fold in loop.folds)
    count = next((count for limit, count in ROWS_PER_LANE if held <= limit), 1)
    # An exact division has a branch, so a lane's rows take turns at it and only more warps hide its wait.
    per_pair = (x for x in ir.dependents(loop.operands, loop.var) if len(x.free) > 1)
    return min(count, 4) if any(ir.is_op(x, "div") and x.dtype == torch.float32 for x in per_pair) else count


def _rows_in_lanes(
    task: Task, blocks: dict[Var, int], warps: int, unrolled: Loop | None, packing: Task | None
) -> GpuDraft:
    summary = "Pairwise: rows stay in registers, and all lanes visit the same term."
    kernel = GpuKernel(
        "pairwise", task, blocks, summary, warps=warps, unroll={unrolled.var: UNROLL} if unrolled else {}
    )
    return Draft(kernel, WARPS_PER_PROCESSOR, min_steps=64, packing=(packing,) if packing else ())


def _in_ranges(
    task: Task, loop: Loop, rows: Var, rows_per_lane: int, unrolls: bool, context: Context
) -> GpuDraft:
    """A tile visits the ranges of all its rows, so it is small beside the blocks."""
    sparsity = loop.sparsity
    assert sparsity is not None
    if sparsity.is_ragged:
        summary = "Pairwise: the lanes share one row's terms."
        kernel = GpuKernel("pairwise", task, {loop.var: 32}, summary, warps=1)
        return Draft(kernel, workers=64, min_steps=16)
    rows_per_lane = min(rows_per_lane, max(sparsity.height // (32 * TILES_PER_BLOCK), 1))
    packs = rows.extent >= context.limits(Limits).many_rows
    task, packing = _pack_records(task, loop, rows, context) if packs else (task, None)
    return _rows_in_lanes(task, {rows: 32 * rows_per_lane}, 1, loop if unrolls else None, packing)


def _has_few_rows(loop: Loop, rows: Var, limits: Limits) -> bool:
    outputs = math.prod(axis.extent for axis in frozenset().union(*(fold.free for fold in loop.folds)))
    if outputs >= limits.many_rows:
        return False
    return outputs * loop.var.extent <= FEW_PAIRS or round_up(rows.extent, 128) >= SPREAD_COST * rows.extent


def _terms_in_lanes(task: Task, loop: Loop, rows: Var) -> GpuDraft:
    blocks = {rows: SHARED_ROWS, loop.var: 256 if len(loop.states) <= 2 else 128}
    summary = "Pairwise: all lanes keep the same rows, and share the terms."
    return Draft(GpuKernel("pairwise", task, blocks, summary), workers=64, min_steps=16)


def _pack_records(task: Task, loop: Loop, rows: Var, context: Context) -> tuple[Task, Task | None]:
    """Compute what depends on j alone once, and store it so that one load fetches four. That saves 10%."""
    outer = {*task.axes, loop.var} - {rows}
    of_terms = ir.outermost(loop.operands, lambda node: node.free <= outer and not isinstance(node, Fold))
    fields = [node for node in of_terms if loop.var in node.free and node.dtype == torch.float32]
    if not fields:
        return task, None
    batch = ir.ordered(frozenset().union(*(field.free for field in fields)) - {loop.var})
    # Both paddings keep every stride a multiple of 16.
    shape = [round_up(loop.var.extent, RECORD_FIELDS), round_up(len(fields), RECORD_FIELDS)]
    shape = [*(axis.extent for axis in batch), *shape]
    buffer = replace(
        dense_buffer("records", shape, torch.float32), fields=tuple(map(temporaries.field_name, fields))
    )
    if not context.can_pack([buffer], rows.dtype):
        return task, None
    axes = [*batch, loop.var]
    slots: list[Load] = [ir.load(buffer, [*axes, ir.const(k, rows.dtype)]) for k in range(len(fields))]
    packed = task.replacing(dict(zip(fields, slots, strict=True)))
    return packed, temporaries.filling(axes, slots, fields)
