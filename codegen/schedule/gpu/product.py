"""Products over any semiring: a reduction whose operands each lack one of two axes.

A warp holds a tile of results in registers and takes one outer product per step. The operands are packed
first, with the reduced axis outermost and rows padded to whole tiles, so the loop has no masks and its loads
are contiguous. Whatever part of the formula belongs to one operand alone is computed while packing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ... import ir
from ...analysis import access, code_size, loops
from ...analysis.loops import Loop
from ...ir import Expr, Fold, Load, Var, reductions
from ...ir.formula import SHORT_AXIS
from ...ir.kernels import GpuKernel
from ...ir.sizes import next_power_of_two, round_up
from ...ir.tasks import Task, dense_buffer
from ...transform import accuracy, temporaries
from ...transform.columns import unrolled
from ..choice import Choice, Refusal, Resources

MIN_SIDE = 16
# Tiles by the registers that one result needs. All run on one warp, which then needs no barriers.
TILES = ((2, (32, 64)), (4, (32, 32)))
SMALL_TILE = (16, 32)
UNROLL = 4
STAGES = 3
# Inside another reduction the loop is short and starts often, so other programs must hide its start.
NESTED_UNROLL = 8
NESTED_STAGES = 2
NESTED_REGISTERS = 128
WARPS_PER_PROCESSOR = 128


def choose(task: Task, loop: Loop, resources: Resources) -> Choice | Refusal:
    """The product may be the task's own reduction, or lie inside it and have its variable as a side."""
    answer: Choice | Refusal = Refusal(
        f"it needs two axes of at least {MIN_SIDE} elements around a reduction"
    )
    for candidate in candidates(task, loop):
        answer = _tiled(*candidate, resources)
        if isinstance(answer, Choice):
            break
    return answer


def _tiled(
    task: Task, loop: Loop, inner: Loop, rows: Var, columns: Var, resources: Resources
) -> Choice | Refusal:
    if inner.may_be_skipped or loop.sparsity:
        return Refusal("most tiles skip the loop, so packing would not pay")
    operands = operands_of(inner, rows, columns)
    if isinstance(operands, Refusal):
        return operands
    per_pair = [node for node in task.nodes() if {rows, columns} <= node.free]
    is_nested, is_light = inner is not loop, is_light_step(inner, rows, columns)
    # Inside another reduction, rows go to the lanes, and each lane reduces its own terms at every step.
    sides = (columns, rows) if is_nested else (rows, columns)
    blocks = _blocks(*sides, inner, code_size.most_copies(per_pair))
    blocks = {side: blocks[side] for side in (rows, columns)}
    slots = [_packed(operand, inner.var, blocks) for operand in operands]
    if not resources.can_pack([slot.buffer for slot in slots], inner.var.dtype):
        return Refusal("its packed operands would be far larger than the inputs")
    task = task.computing(ir.replace(task.values, dict(zip(operands, slots, strict=True))))
    kernel = GpuKernel(
        "product",
        _with_rounded_scores(task, {rows, columns}) if is_nested else task,
        blocks,
        "Product: one outer product a step, on a tile held in registers.",
        warps=1,
        unroll={inner.var: NESTED_UNROLL if is_nested else UNROLL} if is_light else {},
        stages=NESTED_STAGES if is_nested else STAGES,
        registers=NESTED_REGISTERS
        if is_nested and is_light and _needs_few_registers(inner) and len(loop.states) <= 2
        else None,
        eager=loop.var if is_nested else None,
    )
    packing = tuple(
        temporaries.filling([axis for axis in slot.args if isinstance(axis, Var)], [slot], [operand])
        for operand, slot in zip(operands, slots, strict=True)
    )
    return Choice(kernel, WARPS_PER_PROCESSOR, min_steps=4 if is_nested else 128, packing=packing)


def _with_rounded_scores(task: Task, pair: set[Var]) -> Task:
    """A multiple of the product is rounded as in every other kernel, so that s - logsumexp(s) can be zero."""

    def round_it(_: Expr, node: Expr) -> Expr:
        is_score = any(isinstance(arg, ir.Part) and pair <= arg.free for arg in node.args)
        is_float = node.dtype.is_floating_point
        return (
            ir.apply("rounded_mul", *node.args) if ir.is_op(node, "mul") and is_float and is_score else node
        )

    return task.computing(ir.transform(task.values, round_it))


def candidates(task: Task, loop: Loop) -> Iterator[tuple[Task, Loop, Loop, Var, Var]]:
    """The task, its loop, the product's loop, and the two sides of the tile."""
    sides = sorted((axis for axis in task.axes if axis.extent >= MIN_SIDE), key=lambda axis: -axis.extent)
    for pair in itertools.combinations(sides, 2):
        rows, columns = sorted(pair, key=task.axes.index)
        yield task, loop, loop, rows, columns
    if loop.var.extent < MIN_SIDE or not _inner_loops(loop):
        return
    for rows in sides:
        widened, outer = unrolled(task, loop, rows)
        yield from ((widened, outer, inner, rows, outer.var) for inner in _inner_loops(outer))


def _inner_loops(loop: Loop) -> list[Loop]:
    outside = {node for fold in loop.folds for node in loops.invariants(fold)}
    statements = loops.statements(loop.operands, outside)
    return [each for each in statements if isinstance(each, Loop) and each.var.extent > SHORT_AXIS]


def operands_of(loop: Loop, rows: Var, columns: Var) -> list[Expr] | Refusal:
    body = ir.dependents(loop.operands, loop.var)
    shared = {node for node in body if rows in node.free and columns in node.free}
    if any(isinstance(node, Load | Fold) for node in shared):
        return Refusal("an operand depends on both axes of the tile")
    if ir.scans_in(ir.walk(loop.operands)):
        return Refusal("the reduction runs over a scan")
    operands = [
        node
        for node in ir.outermost(loop.operands, lambda node: node not in shared)
        if loop.var in node.free and node.free & {rows, columns} and access.loads_in(ir.walk([node]))
    ]
    if not all(any(side in operand.free for operand in operands) for side in (rows, columns)):
        return Refusal("no two operands each lack one axis")
    if any(map(is_pairwise, operands)):
        return Refusal("an operand is itself a formula over pairs")
    if any(map(access.overlaps, access.loads_in(ir.walk(operands)))):
        return Refusal("it would pack overlapping windows at their whole shape")
    return operands


def is_pairwise(operand: Expr) -> bool:
    """Whether it has more elements than all that it reads, as the kernel matrix in K @ v does."""
    read = {load.buffer for load in access.loads_in(ir.walk([operand]))}
    return math.prod(each.extent for each in operand.free) > 2 * sum(math.prod(each.shape) for each in read)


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
    padded = max(blocks[side], MIN_SIDE)  # which aligns the rows
    shape = [*(axis.extent for axis in batch), over.extent, round_up(side.extent, padded)]
    source = access.loads_in(ir.walk([operand]))[-1].buffer.name
    buffer = replace(dense_buffer(f"{source}_packed", shape, operand.dtype), padded=padded)
    return ir.load(buffer, [*batch, over, side])


def _needs_few_registers(loop: Loop) -> bool:
    """Whether it has a single accumulator, of 32 bits, which needs no second level."""
    return [state.dtype.itemsize for state in loop.states] == [4] and loop.var.extent <= accuracy.MAX_STEPS


def is_light_step(loop: Loop, rows: Var, columns: Var) -> bool:
    """Whether a step is so short that its loads would show without unrolling."""
    body = ir.dependents(loop.operands, loop.var)
    return sum(rows in node.free and columns in node.free for node in body) <= 4
