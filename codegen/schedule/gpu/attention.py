"""Attention on the tensor cores: a program holds a tile of rows, and takes the terms a tile at a time.

Halves are multiplied as they are, and float32 as three bfloat16 in six products.

A program finds which tiles of terms its mask leaves, 64 at a time as bits, and walks the full ones and then
the others. The longest programs start first.

A float32 score has the same pieces and chunks here as in a dot kernel, which may have found its shift. A
score is scaled, rounded and then shifted, so that the best one cancels however large it is: one fused
multiply-add for the three would overflow from scores of about 1e9 on. With Triton 3.6, tensor descriptors
gain little and warp specialisation does not compile, so the kernels use neither.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ... import ir
from ...analysis import access, attention, code_size
from ...analysis.attention import MAX_FLOAT32_WIDTH, Attention
from ...analysis.intervals import Intervals, number
from ...ir import Expr
from ...ir.kernels import AttentionKernel, Kernel, Skipping, chunks_of
from ...ir.sizes import ceil_div, round_up
from ...ir.tasks import Task
from ...transform import flushing, integers, masks, split, tables
from ...transform.skipping import SUMMARY
from ...transform.split import Parts
from .. import costs
from ..config import Candidate, Config, Refusal
from ..planner import Answers, Context
from ..tensor_cores.tiles import Tile
from . import attention_operands
from .dot import block_for

# Each list goes from the fastest on an H200 to those that need less.
_SMALL = [Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 16, 4, 1), Tile(16, 16, 1, 1)]
# By the number of dots, and the widest that they may be.
HALF_TILES = {
    (2, 64): [Tile(64, 64, 4, 3, 128), Tile(64, 64, 4, 3, 168)],
    (2, 80): [Tile(64, 64, 4, 3, 168)],
    (2, 128): [Tile(128, 64, 8, 3)],
    (2, 256): [Tile(128, 64, 8, 2)],
    (3, 32): [Tile(64, 64, 4, 3, 128), Tile(64, 64, 4, 3, 168)],
    (3, 80): [Tile(64, 64, 4, 3, 168)],
    (3, 128): [Tile(128, 64, 8, 3)],
    (3, 256): [Tile(128, 32, 8, 3)],
    (4, 32): [Tile(64, 64, 4, 3, 128), Tile(64, 64, 4, 3)],
    (4, 64): [Tile(64, 64, 4, 3)],
    (4, 128): [Tile(128, 64, 8, 3)],
    (4, 256): [Tile(128, 32, 8, 3)],
}
FLOAT32_TILES = {
    **{(count, 64): [Tile(128, 64, 8, 2)] for count in (2, 3, 4)},
    (2, 128): [Tile(128, 32, 8, 2)],
    **{(count, 128): [Tile(64, 32, 4, 2)] for count in (3, 4)},
}
# With more operations on each pair than this for each dot, a thread needs more than 128 registers.
LIGHT = 6
# For so few rows, the time is that of reading the terms.
FEW_ROWS, FEW_ROWS_TILE = 32, Tile(32, 64, 4, 3)
# Batches that take turns should have their tables in the second-level cache together.
CACHED_BYTES = 2**24
# A float32 accumulator takes so many steps.
MAX_STEPS = 2048


@dataclass(frozen=True)
class Limits:
    # If set, it comes before all others.
    tile: Tile | None = None
    # A part of a split loop has at least so many terms.
    min_part: int = 512
    # Fewer have too few tiles to pay for finding the empty ones.
    min_masked_terms: int = 256


def schedule(task: Task, context: Context) -> Answers:
    found = attention.of(task)
    if reason := _refusal(found, context):
        yield Refusal(reason)
        return
    kernels = [_tiled(task, found, tile) for tile in _tiles(found, context)]
    fitting = [x for x in kernels if _shared_bytes(x, found) <= context.architecture.shared_bytes]
    by_config = {Config.of("attention", x): x for x in fitting or kernels[-1:]}
    for (config, kernel), smaller in zip(by_config.items(), [*by_config, None][1:], strict=True):
        seconds = _seconds(kernel, found, context)
        yield Candidate(
            config, seconds, partial(_kernels, replace(kernel, seconds=seconds), context), smaller
        )


def _widths(found: Attention) -> list[int]:
    return [sum(chunks_of(each.extent, found.is_float32)) for each in found.narrow_axes]


def _refusal(found: Attention, context: Context) -> str | None:
    if not context.architecture.multiplies_halves:
        return "the card has no tensor cores for it"
    if any(fold.dtype != torch.float32 for fold in (*found.scores, *found.folds)):
        return "its sums are not float32"
    if found.is_float32 and max(_widths(found)) > MAX_FLOAT32_WIDTH:
        return f"it has float32 rows of more than {MAX_FLOAT32_WIDTH} elements"
    if found.is_float32 and found.rows.extent <= FEW_ROWS:
        return "its rows are too few to pay for splitting the terms into pieces"
    return None


def _tiles(found: Attention, context: Context) -> list[Tile]:
    widths, own = _widths(found), context.limits(Limits).tile
    listed = FLOAT32_TILES if found.is_float32 else HALF_TILES
    count = min(max(len(widths), 2), 4)
    tiles = next(listed[key] for key in listed if key[0] == count and key[1] >= max(widths))
    body = ir.dependents(found.operands, found.terms)
    per_pair = [node for node in body if found.rows in node.free]
    if sum(not ir.is_op(node, "cast") for node in per_pair) > LIGHT * count:
        tiles = tiles[-1:]
    tiles = [*[FEW_ROWS_TILE] * (found.rows.extent <= FEW_ROWS), *tiles, *_SMALL]
    copies = code_size.most_copies(per_pair)
    tiles = [x for x in tiles[:-2] if x.rows * x.terms <= 32 * x.warps * copies] + tiles[-2:]
    return [own, *tiles] if own else tiles


def _tiled(task: Task, found: Attention, tile: Tile) -> AttentionKernel:
    rows = block_for(found.rows, tile.rows)
    blocks = {found.rows: rows, found.terms: block_for(found.terms, tile.terms)}
    blocks.update(zip(found.narrow_axes, _widths(found), strict=True))
    summary = "Attention: scores, their weights and the weighted sums, in one pass over the terms."
    return AttentionKernel(
        "attention",
        task,
        blocks,
        summary,
        warps=min(tile.warps, max(rows // 16, 4)),
        stages=tile.stages,
        registers=tile.registers,
        shared=frozenset(blocks) - {found.rows},
    )


def _shared_bytes(kernel: AttentionKernel, found: Attention) -> int:
    """At least. A table is mostly the operand of a score too, unless there is one score only."""
    scores = sum(kernel.blocks[each.var] for each in found.scores)
    step = max(scores, sum(_widths(found)) * (len(found.scores) == 1)) * kernel.blocks[found.terms]
    return (6 if found.is_float32 else 2) * (scores * kernel.blocks[found.rows] + step * kernel.stages)


def _seconds(kernel: AttentionKernel, found: Attention, context: Context) -> float:
    """The same for every tile, whose order comes from timings."""
    loops = [found.terms, *filter(None, [found.groups])]
    pairs, profile = tables.elements([*kernel.grid_axes, *loops]), costs.profile_of(kernel.task)
    tile = {found.rows, found.terms}
    counts = [own for variables, own in profile.instructions.items() if tile <= variables]
    instructions = {
        unit: pairs * sum(own[unit] for own in counts) for unit in ("plain", "special", "float64")
    }
    instructions["tensor"] = pairs * sum(_widths(found)) * (6 if found.is_float32 else 1)
    return costs.Work(instructions, profile.memory_bytes).seconds(context.architecture)


def _kernels(kernel: AttentionKernel, context: Context) -> Iterator[Kernel]:
    task = kernel.task.regrouped(attention_operands.scaled_after)
    task, features = attention_operands.with_features_stored(task, context)
    kernel = replace(kernel, task=task)
    given = attention.of(kernel.task)
    rows, terms, tiles = given.rows, given.terms, None
    # For few rows, to look for a NaN under the mask would take as long as the terms do.
    if rows.extent > FEW_ROWS and terms.extent >= context.limits(Limits).min_masked_terms:
        groups = [given.groups] if given.groups else []
        tiles = masks.tiles_of(given.folds, rows, terms, kernel.blocks[rows], kernel.blocks[terms], groups)
    inside = kernel.task.replacing(tiles.inside) if tiles else kernel.task
    if _factors(attention.of(inside)) != _factors(given):
        inside = kernel.task  # since a full tile would have other products
    task, inside, packing = attention_operands.prepared(kernel.task, inside, context)
    for each in (*features, *packing):
        yield from context.plan(each, "pack")
    kernel, merging = _split(replace(kernel, task=_sharers_last(task)), context)
    if tiles:
        for each in tiles.tasks:
            yield from context.plan(each, "bounds")
        twins = (attention.of(each).operands for each in (task, inside))
        flags = integers.narrowed([tiles.is_needed, tiles.is_full])
        skipping = Skipping(
            tiles.row_tile, tiles.term_tile, flags[0], flags[1], dict(zip(*twins, strict=True))
        )
        summary = f"{kernel.summary} {SUMMARY}"
        kernel = _longest_first(replace(kernel, skipping=skipping, summary=summary), given)
    yield flushing.where_harmless(kernel)
    for each in merging:
        yield from context.plan(each, "merge")


def _factors(found: Attention) -> list[Expr]:
    return [*found.scores, *(each.table for each in found.products)]


def _sharers_last(task: Task) -> Task:
    """Batches that read the same bias or mask for each pair run together, and so find it in the cache."""
    sides = {*attention.of(task)[:2]}
    loads = [x for x in access.loads_in(task.nodes()) if sides <= x.free]
    return replace(
        task, axes=tuple(sorted(task.axes, key=lambda axis: sum(axis not in x.free for x in loads)))
    )


def _longest_first(kernel: AttentionKernel, found: Attention) -> AttentionKernel:
    """Under a mask that leaves one corner of the pairs, as a causal one does."""
    assert kernel.skipping is not None
    rows, terms, _, is_full, _ = kernel.skipping
    corners = ({rows: 0, terms: terms.extent - 1}, {rows: rows.extent - 1, terms: 0})
    upper, lower = (
        Intervals({x: number(at, x.dtype) for x, at in corner.items()}).decided(is_full) is False
        for corner in corners
    )
    if upper == lower:
        return kernel
    table_bytes = 2 * found.terms.extent * sum(_widths(found)[:2]) * (3 if found.is_float32 else 1)
    together = ir.size(max(CACHED_BYTES // table_bytes, 1), "together", found.rows.dtype)
    return replace(kernel, together=together, descends=upper)


def _split(kernel: AttentionKernel, context: Context) -> tuple[AttentionKernel, Sequence[Task]]:
    """Where the rows are too few to fill the device. With the tasks that then merge the parts."""
    task, found = kernel.task, attention.of(kernel.task)
    over, block = (found.groups, 1) if found.groups else (found.terms, kernel.blocks[found.terms])
    columns = {each.columns for each in found.products}
    part_bytes = 4 * tables.elements(kernel.grid_axes) * (2 + sum(each.extent for each in columns))
    count = 2 * context.architecture.processors // kernel.programs
    if not found.groups:
        steps = over.extent // block * found.is_float32
        count = max(min(count, over.extent // context.limits(Limits).min_part), ceil_div(steps, MAX_STEPS))
    length = round_up(ceil_div(over.extent, max(min(count, context.partial_bytes // part_bytes), 1)), block)
    if length >= over.extent:
        return kernel, []
    return split.of_attention(kernel, Parts.of(task.axes, over.extent, length, ir.length(over)))
