"""Products over any semiring: a reduction whose operands each lack one of two axes.

A warp holds a tile of results in registers and takes one outer product per step. The operands are packed
first, with the reduced axis outermost and rows padded to whole tiles, so the loop has no masks and its loads
are contiguous. Whatever part of the formula belongs to one operand alone is computed while packing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ... import ir
from ...analysis import access, code_size
from ...analysis.loops import Loop
from ...ir import Expr, Load, Var, reductions
from ...ir.kernels import GpuKernel
from ...ir.sizes import next_power_of_two, round_up
from ...ir.tasks import Task, dense_buffer
from ...transform import accuracy, temporaries
from .. import products
from ..config import Refusal
from ..drafts import Draft
from ..planner import Answers, Context, loop_of
from . import direct
from .direct import GpuDraft

# Tiles by the registers that one result needs. All run on one warp, which then needs no barriers. The first,
# unrolled, takes 2.3 instructions a pair; accumulators placed by hand took 2.2 and were no faster on an H200.
TILES = ((2, (32, 64)), (4, (32, 32)))
SMALL_TILE = (16, 32)
UNROLL = 4
# Pipelining the loads saves 13% of a max-plus product and 65% of a matrix product.
STAGES = 3
# Inside another reduction the loop is short and starts often, so other programs must hide its start.
NESTED_UNROLL = 8
NESTED_STAGES = 2
NESTED_REGISTERS = 128
# With more for each pair, those would spill.
MAX_PLAIN_NODES = 24
WARPS_PER_PROCESSOR = 128


def schedule(task: Task, context: Context) -> Answers:
    passes = direct.in_runs(context)
    return direct.reducing("product", task, _drafts(task, context), context, *passes, by_runs=True)


def _drafts(task: Task, context: Context) -> Iterator[GpuDraft | Refusal]:
    yield (first := draft(task, loop_of(task), context))
    if isinstance(first, Draft) and first.kernel.unroll and first.kernel.eager is None:
        longer = dict.fromkeys(first.kernel.unroll, 2 * UNROLL)
        yield replace(first, kernel=replace(first.kernel, unroll=longer))


def draft(task: Task, loop: Loop, context: Context) -> GpuDraft | Refusal:
    answer: GpuDraft | Refusal = products.NO_SIDES
    for match in products.matches(task, loop):
        if isinstance(answer := _tiled(*match, context), Draft):
            break
    return answer


def _tiled(
    task: Task, loop: Loop, inner: Loop, rows: Var, columns: Var, context: Context
) -> GpuDraft | Refusal:
    if inner.may_be_skipped or loop.sparsity:
        return Refusal("most tiles skip the loop, so packing would not pay")
    operands = products.operands_of(inner, rows, columns)
    if isinstance(operands, Refusal):
        return operands
    per_pair = [node for node in task.nodes() if {rows, columns} <= node.free]
    # A tile's copies of these would spill, and take many seconds to compile.
    has_functions = code_size.has_functions(node for node in per_pair if inner.var in node.free)
    is_nested, is_light = (
        inner is not loop,
        products.is_light_step(inner, rows, columns) and not has_functions,
    )
    # Inside another reduction, rows go to the lanes, and each lane reduces its own terms at every step.
    sides = (columns, rows) if is_nested else (rows, columns)
    is_plain = len(per_pair) <= MAX_PLAIN_NODES
    copies = min(
        code_size.most_copies(per_pair), 16 if has_functions else 64 if is_plain or not is_nested else 32
    )
    blocks = _blocks(*sides, inner, copies)
    blocks = {side: blocks[side] for side in (rows, columns)}
    task, packing = with_packed(task, operands, inner.var, blocks)
    if not context.can_pack([buffer for each in packing for buffer in each.writes()], inner.var.dtype):
        return Refusal("its packed operands would be far larger than the inputs")
    kernel = GpuKernel(
        "product",
        _with_rounded_scores(task, {rows, columns}) if is_nested else task,
        blocks,
        "Product: one outer product a step, on a tile held in registers.",
        warps=1,
        unroll={inner.var: NESTED_UNROLL if is_nested else UNROLL} if is_light else {},
        stages=NESTED_STAGES if is_nested else STAGES,
        registers=NESTED_REGISTERS
        if is_nested and is_light and is_plain and _needs_few_registers(inner, loop)
        else None,
        eager=loop.var if is_nested else None,
    )
    return Draft(kernel, WARPS_PER_PROCESSOR, min_steps=4 if is_nested else 128, packing=packing)


def with_packed(
    task: Task, operands: Sequence[Expr], over: Var, blocks: dict[Var, int]
) -> tuple[Task, tuple[Task, ...]]:
    """And the tasks that pack them."""
    slots = [_packed(operand, over, blocks) for operand in operands]
    packing = tuple(
        temporaries.filling([axis for axis in slot.args if isinstance(axis, Var)], [slot], [operand])
        for operand, slot in zip(operands, slots, strict=True)
    )
    return task.replacing(dict(zip(operands, slots, strict=True))), packing


def _with_rounded_scores(task: Task, pair: set[Var]) -> Task:
    """A multiple of the product is rounded as in every other kernel, so that s - logsumexp(s) can be zero."""

    def round_it(_: Expr, node: Expr) -> Expr:
        is_score = any(isinstance(arg, ir.Part) and pair <= arg.free for arg in node.args)
        is_product = ir.is_op(node, "mul") and node.dtype.is_floating_point
        return ir.apply("rounded_mul", *node.args) if is_product and is_score else node

    return task.transformed(round_it)


def _blocks(rows: Var, columns: Var, loop: Loop, copies: int) -> dict[Var, int]:
    # A float32 sum keeps a second accumulator for accuracy.
    words = sum(
        state.dtype.itemsize // 4 * (2 if reductions.drifts(fold) else 1)
        for fold in loop.folds
        for state in fold.operands
    )
    fitting = (shape for limit, shape in TILES if words <= limit and math.prod(shape) <= 32 * copies)
    shape = next(fitting, (min(SMALL_TILE[0], max(copies, 2)), SMALL_TILE[1]))
    sides = zip((rows, columns), shape, strict=True)
    return {side: min(block, next_power_of_two(side.extent)) for side, block in sides}


def _packed(operand: Expr, over: Var, blocks: dict[Var, int]) -> Load:
    (side,) = operand.free & blocks.keys()
    batch = ir.ordered(operand.free - {side, over})
    padded = max(blocks[side], products.MIN_SIDE)  # which aligns the rows
    shape = [*(axis.extent for axis in batch), over.extent, round_up(side.extent, padded)]
    source = access.loads_in(ir.walk([operand]))[-1].buffer.name
    buffer = replace(dense_buffer(f"{source}_packed", shape, operand.dtype), padded=padded)
    return ir.load(buffer, [*batch, over, side])


def _needs_few_registers(inner: Loop, outer: Loop) -> bool:
    """Whether the product has a single accumulator, of 32 bits, which needs no second level."""
    is_single = [state.dtype.itemsize for state in inner.states] == [4]
    return is_single and inner.var.extent <= accuracy.MAX_STEPS and len(outer.states) <= 2
