"""Dots on the tensor cores, in a kernel that also computes their operands and what is made of their results.

| Dot         | Operands                                  | Products                                    |
|-------------|-------------------------------------------|---------------------------------------------|
| `half_dot`  | Halves                                    | One                                         |
| `dot`       | float64, or float32 in three bfloat16     | One, or six                                 |
| `quick_dot` | float32, scaled and in two float16 pieces | Three, and six more if their range is short |
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from ... import ir
from ...analysis import access, code_size, dots, loops
from ...analysis.attention import MAX_FLOAT32_WIDTH
from ...analysis.dots import Sides
from ...ir import Expr, Fold, Var
from ...ir.kernels import FLOAT32_CHUNK, DotKernel, GpuKernel, Limit
from ...ir.sizes import ceil_div, next_power_of_two, round_up
from ...ir.tasks import Task, dense_buffer
from ...transform import flushing, temporaries
from ..config import Candidate, Config
from ..drafts import Draft
from ..planner import Answers, Context, one_by_one
from ..tensor_cores.tiles import Tile
from . import direct, dot_operands
from .direct import GpuDraft

# Each list goes from the fastest on an H200 to those that need less. `terms` is a step of a dot's loop.
_LEAST = [Tile(64, 32, 4, 2, columns=64), Tile(64, 16, 4, 1, columns=32), Tile(16, 16, 2, 1, columns=32)]
_SMALL = [Tile(128, 64, 8, 2, columns=64), Tile(64, 64, 4, 2, columns=64), *_LEAST]
HALF_TILES = [Tile(128, 64, 8, 3, columns=256), Tile(128, 64, 8, 3, 128), Tile(128, 64, 8, 3), *_SMALL]
QUICK_TILES = [Tile(128, 64, 8, 3), Tile(64, 64, 4, 2), *_SMALL]
FLOAT32_TILES = _LEAST
FLOAT64_TILES = [Tile(64, 16, 4, 3, columns=64), *_LEAST[1:]]
# A dot this short takes one step, so that the loop around it is the one that is pipelined.
ONE_STEP: dict[ir.ReductionName, int] = {"half_dot": 128, "quick_dot": 64, "dot": FLOAT32_CHUNK}
LONG_FLOAT32_STEP = 32
# With more operations or loads for each pair, a large tile spills and takes seconds to compile.
HEAVY, MANY_FIELDS = 48, 3
# With more, it pays to have two programs on a processor: one multiplies while the other finishes its tile.
LIGHT = 8
# The widest tile is quicker by less than this.
MAX_PADDING = 1.15
# Enough to even out the last wave. A dot's own loop is split only to fill the device, as its parts are large.
WARPS_PER_PROCESSOR, SPLIT_WARPS_PER_PROCESSOR = 128, 16
# A part that stores a whole tile has so many terms, or else its merge would take longer than its products.
MIN_PART = 1024


def schedule(task: Task, context: Context) -> Answers:
    sides = dots.sides_of(task)
    if sides is None:
        yield from _in_pieces(task, context)
        return
    drafts = list(_drafts(task, sides, context))
    is_checked = any(x.reduction == "quick_dot" for x in task.folds()) and not context.target.fast
    apply = partial(_checked, task) if is_checked else _kernels
    seconds = partial(direct.seconds, context=context)
    yield from direct.candidates("dot", drafts, seconds, partial(apply, context=context), descending=True)


def _in_pieces(task: Task, context: Context) -> Answers:
    """For a task that fits no tile. What has no sides at all is a plain sum."""
    if len(loops.outer_loops(task.values)) > 1 and not ir.scans_in(task.nodes()) and task.action == "store":
        return one_by_one(task, context)
    if task.values[1:] and task.action == "store" and not ir.scans_in(task.nodes()):
        stores = zip(task.targets, task.values, strict=True)
        pieces = [replace(task, targets=(target,), values=(value,)) for target, value in stores]
    else:
        pieces = [dots.as_sums(task)]
    return [Candidate(Config("one by one"), 0, lambda: [x for each in pieces for x in context.plan(each)])]


def _kernels(draft: GpuDraft, context: Context) -> Iterator[GpuKernel]:
    return direct.kernels(draft, context, [flushing.where_harmless])


def _checked(task: Task, draft: GpuDraft, context: Context) -> Iterator[GpuKernel]:
    """If float16 lacks the range for some row, or a number is not finite, all is done again in bfloat16."""
    flag = ir.load(dense_buffer("out_of_range", (), torch.int32), ())
    (zeros,) = context.plan(Task((), (flag,), (ir.const(0, flag.dtype),)))
    yield replace(zeros, name="clear", summary="No row is known to be out of range.")
    assert isinstance(draft.kernel, DotKernel)
    yield from _kernels(replace(draft, kernel=replace(draft.kernel, alarm=flag.buffer)), context)

    def safe(fold: Fold) -> Sequence[Expr] | None:
        return (
            ir.parts(ir.fold("dot", fold.var, fold.operands, fold.span))
            if fold.reduction == "quick_dot"
            else None
        )

    gate = Limit(temporaries.new_axis(task.axes, 1, flag.dtype), flag)
    again = task.regrouped(safe)
    for kernel in context.plan(again, is_redo=True):
        summary = f"{kernel.summary} Only if a row is out of range."
        yield replace(kernel, limit=gate, summary=summary, seconds=context.architecture.launch_seconds)


def _drafts(task: Task, sides: Sides, context: Context) -> Iterator[GpuDraft]:
    task = task.regrouped(_rare_in_sequence)
    task, packing = (task, ()) if context.is_redo else dot_operands.packed(task, sides, context)
    sides = sides._replace(loop=sides.loop and loops.outer_loops(task.values)[0])
    task = replace(task, axes=_in_order(task, sides))
    found = list(dots.nested(task, sides))
    kernels = [_tiled(task, sides, found, tile, context) for tile in _tiles(task, sides, found)]
    fitting = [x for x in kernels if _shared_bytes(x, found) <= context.architecture.shared_bytes]
    for kernel in {Config.of("dot", x): x for x in fitting or kernels[-1:]}.values():
        if context.is_redo:
            yield Draft(kernel, 1, min_steps=4)
        elif sides.loop:
            steps = 8 if kernel.eager else ceil_div(MIN_PART, sum(dot.var.extent for dot, _ in found))
            yield Draft(kernel, WARPS_PER_PROCESSOR, steps, packing=packing, granule=1)
        else:
            is_alone = len(dots.folds_under(task.values)) == 1
            yield Draft(kernel, SPLIT_WARPS_PER_PROCESSOR * is_alone, min_steps=16, packing=packing)


def _rare_in_sequence(fold: Fold) -> Sequence[Expr] | None:
    """The tile has no room for its terms, though a dot may have the same variable."""
    if fold.reduction != "sum" or not dots.is_rare(fold) or not dots.dots_in(ir.walk(fold.span)):
        return None
    moved = ir.rebound(fold, fold.var.in_order(ir.Order.KEPT))
    return ir.parts(ir.fold("sum", moved.var, moved.operands, fold.span))


def _in_order(task: Task, sides: Sides) -> tuple[Var, ...]:
    """Adjacent programs differ along the shorter side, and so share the other operand in the cache."""
    own = sorted((x for x in task.axes if x in sides[:2]), key=lambda axis: -axis.extent)
    return (*(axis for axis in task.axes if axis not in own), *own)


def _tiles(task: Task, sides: Sides, found: Sequence[tuple[Fold, Var]]) -> Sequence[Tile]:
    kinds, nodes = {dot.reduction for dot, _ in found}, task.nodes()
    if "dot" in kinds:
        return FLOAT64_TILES if any(dot.dtype == torch.float64 for dot, _ in found) else FLOAT32_TILES
    if _has_turned_tile(found, sides.rows):  # several small programs hide its loads instead
        return [tile._replace(stages=1) for tile in _SMALL[1:]]
    per_pair = [node for node in nodes if {sides.rows, sides.columns} <= node.free]
    # A thread has a quarter of the columns, and loads each one's fields for itself.
    fields = [x for x in access.loads_in(nodes) if sides.columns in x.free and found[0][0].var not in x.free]
    fields = [x for x in fields if x not in task.targets]
    # A long loop is bound by the cache, for which a large tile is worth some spills.
    is_long = any(
        dot.var.extent > 2 * ONE_STEP["half_dot"] and columns is sides.columns for dot, columns in found
    )
    is_heavy = len(per_pair) > HEAVY << is_long or len(fields) > MANY_FIELDS << is_long
    operands = ir.walk(dots.oriented(dot, sides.rows)[0] for dot, _ in found)
    is_heavy |= (
        sum(sides.rows not in x.free and bool(x.free) for x in access.loads_in(operands)) > 2 * MANY_FIELDS
    )
    if is_heavy or code_size.most_copies(per_pair) < 64 or len(dots.folds_under(task.values)) > 2:
        return _SMALL
    # A loop that is not along the columns has a whole tile of states.
    has_states = sides.loop and (sides.loop.var is not sides.columns or sides.loop.folds[1:])
    if has_states and "quick_dot" in kinds:
        return _SMALL
    if not is_long and not found[1:] and (has_states or len(per_pair) > 2 * LIGHT):
        return [_SMALL[0]._replace(registers=128), *_SMALL]
    if "quick_dot" in kinds:
        return QUICK_TILES[len(found) > 1 :]
    # With a column for each thread, Triton would move the products out of the tensor cores' layout.
    if found[1:] or fields:
        return HALF_TILES[2:]
    if sides.loop and found[0][0].var.extent <= ONE_STEP["half_dot"]:  # whose steps take more shared memory
        return [HALF_TILES[1]._replace(stages=2), *HALF_TILES[1:]]
    wide, narrow = (round_up(sides.columns.extent, tile.columns) for tile in HALF_TILES[:2])
    is_busy = sides.loop is not None or len(per_pair) > LIGHT or bool(task.reads() & task.writes())
    return HALF_TILES[is_busy or wide > MAX_PADDING * narrow :]


def block_for(variable: Var, most: int) -> int:
    return min(max(next_power_of_two(variable.extent), 16), most)


def _tiled(
    task: Task, sides: Sides, found: Sequence[tuple[Fold, Var]], tile: Tile, context: Context
) -> DotKernel:
    rows, columns, loop = sides
    blocks = {rows: block_for(rows, tile.rows), columns: block_for(columns, tile.columns)}
    for dot, _ in found:
        # The chunks in which a float32 is added up decide its bits, and so depend on no tile.
        is_short = dot.var.extent <= ONE_STEP[dot.reduction] and dot.dtype != torch.float64
        is_fixed = is_short or (dot.reduction != "half_dot" and dot.dtype != torch.float64)
        step = block_for(dot.var, ONE_STEP[dot.reduction] if is_fixed else tile.terms)
        if is_fixed and dot.reduction == "dot" and dot.var.extent > MAX_FLOAT32_WIDTH:  # and so no score
            step = min(step, LONG_FLOAT32_STEP)
        blocks[dot.var] = min(step, blocks.get(dot.var, step))
    return DotKernel(
        "dot",
        task,
        blocks,
        "Dot: products on the tensor cores, with their operands and what is made of them.",
        warps=min(tile.warps, max(blocks[rows] // 16, 4)),
        stages=tile.stages,
        registers=tile.registers,
        shared=frozenset(blocks) - {rows},
        eager=columns if loop and loop.var is columns else None,
        pieces=1 if context.target.fast else 2,
    )


def _has_turned_tile(found: Sequence[tuple[Fold, Var]], rows: Var) -> bool:
    """Beside a dot within a dot, Triton would buffer a tile that lies along the rows element by element."""
    nested = (
        x for dot, _ in found if dot.reduction == "half_dot" for x in dot.operands if dots.folds_under([x])
    )
    loads = access.loads_in(ir.walk(nested, lambda node: () if isinstance(node, Fold) else node.args))
    return any(access.strides_of(x).get(rows) == 1 and x.free & {dot.var for dot, _ in found} for x in loads)


def _shared_bytes(kernel: DotKernel, found: Sequence[tuple[Fold, Var]]) -> int:
    """About. What a loop loads is buffered for each stage."""
    blocks, grid = kernel.blocks, {*kernel.task.axes}
    single = {dot.var for dot, _ in found if dot.var.extent <= blocks[dot.var]}
    loads = (x for x in access.loads_in(kernel.task.nodes()) if len(x.free & blocks.keys()) > 1)
    return sum(
        math.prod(blocks.get(x, 1) for x in load.free)
        * load.dtype.itemsize
        * (1 if load.free <= grid | single else kernel.stages)
        for load in loads
        if not load.free <= grid
    )
