"""Attention in one pass. A program keeps a tile of rows in its lanes, and takes the terms a tile at a time.

Every tile has the rows as its last axis, so scores and weighted sums are the same small product, and a
softmax needs no reduction across lanes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ... import ir
from ...analysis import attention, dots
from ...analysis.attention import Attention
from ...analysis.identities import Identities
from ...ir import Apply, Expr, Load, Var
from ...ir.kernels import CpuAttentionKernel, CpuKernel, Kernel, Skipping
from ...ir.sizes import ceil_div, round_up
from ...ir.tasks import Task
from ...transform import accuracy, flushing, masks, skipping, split, tables, temporaries
from ...transform.split import Parts
from .. import inner_sums, masked
from ..config import Candidate, Config, Refusal
from ..planner import Answers, Context
from . import cycles
from .schedules import MAX_PROGRAM_CYCLES

# For a tile of so many vectors of rows, the cycles that a product takes for one element of its other side.
STEP_CYCLES = {4: 2.2, 3: 1.7, 2: 1.3, 1: 1}
# An axis with so many vectors takes the widest tile, whatever its length.
MANY_VECTORS = 32
# The backward pass takes seven products where stored pairs take five. Only a mask makes up for wider ones.
MAX_UNMASKED_WIDTH = 128
# As where several biases are added to the same scores.
MAX_REPEATS = 2
# All tiles are on the stack, of which a thread on macOS has 512 KiB.
STACK_BYTES = 3 * 2**17


@dataclass(frozen=True)
class Limits:
    term_block: int = 64
    # The terms are split to get so many programs, where each still has so many tiles.
    min_programs: int = 16
    min_tiles: int = 32
    # So many tiles of rows make it worth storing an operand that is computed.
    min_readers: int = 4
    # To test more tiles one by one would take longer than a narrow band of them does.
    tested_tiles: int = 512


def schedule(task: Task, context: Context) -> Answers:
    found = attention.of(task)
    if reason := _refusal(task, found):
        yield Refusal(reason)
        return
    vector_bytes, term_block = context.target.vector_bytes, context.limits(Limits).term_block
    itemsize = max(fold.dtype.itemsize for fold in (*found.scores, *found.folds))
    vectors = _vectors(found, vector_bytes, itemsize, term_block)
    row_block = vectors * vector_bytes // itemsize
    kernel = CpuAttentionKernel(
        "attention",
        task,
        {found.rows: row_block, found.terms: term_block},
        "Attention: each lane keeps a row, and a tile of scores stays in the cache.",
        in_lanes=frozenset({found.rows}),
        flush_denormals=_may_flush(task),
        columns=frozenset(product.columns for product in found.products),
        height=8 if vectors == 1 or (vectors == 2 and vector_bytes >= 64) else 4,
    )
    kernel = replace(kernel, cycles=kernel.programs * _program_cycles(found, vectors))
    yield Candidate(Config.of("attention", kernel), cycles.seconds(kernel), lambda: _kernels(kernel, context))


def _refusal(task: Task, found: Attention) -> str | None:
    scored = {found.rows}.union(*(x.free for x in found.scores), (x.columns for x in found.products))
    if tables.elements([axis for axis in task.axes if axis not in scored]) > MAX_REPEATS:
        return "it would compute each score many times"
    if max(_widths(found)) > MAX_UNMASKED_WIDTH and Identities(found.folds, found.rows).condition is None:
        return f"it has no mask, and rows of more than {MAX_UNMASKED_WIDTH} elements"
    return None


def _widths(found: Attention) -> list[int]:
    return [each.extent for each in found.narrow_axes]


def _streamed(found: Attention) -> list[tuple[Expr, Var]]:
    """The operands that have the terms, each with its short axis."""
    of_scores = ((dots.oriented(fold, found.terms)[0], fold.var) for fold in found.scores)
    return [*of_scores, *((product.table, product.columns) for product in found.products)]


def _vectors(found: Attention, vector_bytes: int, itemsize: int, term_block: int) -> int:
    """Of rows in a tile. A wide one takes fewer loads for each term, but may have more spare lanes."""
    lanes, totals = vector_bytes // itemsize, sum(2 * x.columns.extent for x in found.products)
    held = sum(fold.var.extent for fold in found.scores)
    streamed = _streamed(found)
    copied = sum(along.extent for x, along in streamed if not isinstance(x, Load))

    def fits(count: int) -> bool:
        """In the registers and on the stack, also if the totals are widened."""
        tiles = (held + totals + len(streamed) * term_block) * count * vector_bytes
        return (count < 4 or vector_bytes >= 64) and tiles + copied * term_block * itemsize <= STACK_BYTES

    counts = [*filter(fits, STEP_CYCLES)] or [1]
    if found.rows.extent >= MANY_VECTORS * lanes:
        return counts[0]
    return min(counts, key=lambda count: ceil_div(found.rows.extent, count * lanes) * STEP_CYCLES[count])


def _program_cycles(found: Attention, vectors: int) -> float:
    below = ir.walk(found.operands, lambda node: () if node in found.scores else node.args)
    work = sum(
        cycles.of_one(x) for x in below if isinstance(x, Apply) and {found.rows, found.terms} <= x.free
    )
    terms = found.terms.extent * (found.groups.extent if found.groups else 1)
    return terms * (sum(_widths(found)) * STEP_CYCLES[vectors] + work * vectors)


def _may_flush(task: Task) -> bool:
    """Beside a softmax's largest weight a subnormal one is nothing. But its scores must keep their bits."""
    if not inner_sums.has_softmax(task):
        return flushing.where_harmless(CpuKernel("", task, {}, "")).flush_denormals
    exponents = (ir.walk(node.args) for node in task.nodes() if ir.is_op(node, "exp2"))
    return all(any(ir.is_op(node, "rounded_sub") for node in below) for below in exponents)


def _kernels(kernel: CpuAttentionKernel, context: Context) -> Iterator[Kernel]:
    kernel, packing = _with_packed_terms(kernel, context)
    for each in packing:
        yield from context.plan(each, "pack")
    found = attention.of(kernel.task)
    row_block, term_block = kernel.blocks.values()
    if tiles := masks.tiles_of(found.folds, found.rows, found.terms, row_block, term_block):
        for each in tiles.tasks:
            yield from context.plan(each, "bounds")
        summary = f"{kernel.summary} {skipping.SUMMARY}"
        kernel = replace(kernel, skipping=Skipping(*tiles[1:]), summary=summary)
        is_long = tiles.term_tile.extent > context.limits(Limits).tested_tiles
        reach = yield from masked.reach(found.folds if is_long else (), kernel, context)
        if reach and reach.rows is found.rows:
            first, last = reach.at(tiles.row_tile * row_block).ends
            kernel = replace(kernel, reach=(first * reach.width, (last + 1) * reach.width))
    parts, merging = _parts(kernel, found, context), list[Task]()
    if parts:
        kernel, merging = split.of_attention(kernel, parts)
    steps = _term_tiles(kernel, found) // (parts.axis.extent if parts else 1)
    yield replace(kernel, widens=steps > context.limits(accuracy.Limits).steps)
    for each in merging:
        yield from context.plan(each, "merge")


def _with_packed_terms(kernel: CpuAttentionKernel, context: Context) -> tuple[CpuAttentionKernel, list[Task]]:
    """And the tasks that store what every tile of rows would compute again. A bfloat16 is only shifted."""
    found = attention.of(kernel.task)
    if found.rows.extent < context.limits(Limits).min_readers * kernel.blocks[found.rows]:
        return kernel, []
    slots: dict[Expr, Expr] = {}
    packing: dict[Expr, Task] = {}
    for operand, along in _streamed(found):
        source = operand.args[0] if ir.is_op(operand, "cast") else operand
        if isinstance(source, Load) and source.dtype in (operand.dtype, torch.bfloat16):
            continue
        index = [*ir.ordered(operand.free - {found.terms, along}), found.terms, along]
        # The same rows may meet the scores and the weights.
        (key,) = ir.substitute([operand], along, ir.var(0, -1, along.extent, along.dtype))
        if key not in packing:
            packing[key] = temporaries.filling(
                index, temporaries.slots_for("packed", index, [operand]), [operand]
            )
        slots[operand] = ir.load(packing[key].targets[0].buffer, index)
    if not context.can_pack([each.targets[0].buffer for each in packing.values()], found.terms.dtype):
        return kernel, []
    return replace(kernel, task=kernel.task.replacing(slots)), list(packing.values())


def _term_tiles(kernel: CpuAttentionKernel, found: Attention) -> int:
    """That a row meets."""
    groups = found.groups.extent if found.groups else 1
    return groups * ceil_div(found.terms.extent, kernel.blocks[found.terms])


def _parts(kernel: CpuAttentionKernel, found: Attention, context: Context) -> Parts | None:
    """Few rows would leave threads idle, and an interrupt is noticed only between programs."""
    limits = context.limits(Limits)
    over, block = (found.groups, 1) if found.groups else (found.terms, kernel.blocks[found.terms])
    row_bytes = sum(x.dtype.itemsize for x in found.folds) * (2 + sum(x.extent for x in kernel.columns))
    for_threads = min(limits.min_programs // kernel.programs, _term_tiles(kernel, found) // limits.min_tiles)
    for_interrupts = int(kernel.cycles) // kernel.programs // MAX_PROGRAM_CYCLES
    room = context.partial_bytes // (row_bytes * tables.elements(kernel.grid_axes))
    length = round_up(ceil_div(over.extent, max(min(max(for_threads, for_interrupts), room), 1)), block)
    return Parts.of(kernel.task.axes, over.extent, length, ir.length(over)) if length < over.extent else None
