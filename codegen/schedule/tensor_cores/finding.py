"""Finds how a task can use the tensor cores: its rows, terms and columns, and the tiles that fit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ... import ir
from ...analysis import access, code_size
from ...analysis.loops import Loop
from ...ir import Apply, Expr, Fold, Order, Part, Var
from ...ir.formula import SHORT_AXIS, Selection
from ...ir.kernels import HELD_WIDTH, LANES, GpuKernel
from ...ir.sizes import round_up
from ...ir.tasks import Task
from ...transform import columns as column_strips
from ..config import Refusal
from ..planner import Context
from . import matching, repairs, selections, sums, tiles
from .matching import Inner, Outer
from .problem import Problem, ranged_loop
from .sweeps import Pipeline

MIN_SIDE = 32
MAX_FOLDS = 8
# A thread takes this many terms of a tile, and all must be of one group.
MIN_GROUP = 16
# The smallest tile copies the formula 16 times. Up to four times too many are worth their time to compile.
MIN_COPIES = 4

_LIGHT_OPS = ("add", "sub", "mul", "neg", "add_product", "rounded_add", "rounded_sub", "exp2", "where")

NO_PRODUCT = Refusal(
    "it needs a float32 or half sum of products, or a squared distance, between two long axes"
)


@dataclass(frozen=True)
class Limits:
    # With fewer multiplications than this, the direct schedules finish before the extra kernels have started.
    min_work: int = 5 * 10**7
    # A table of distances with fewer pairs than this leaves most of the device idle, however long they are.
    min_stored_pairs: int = 2**16
    # Every 128 columns would repeat the inner products. Beyond this many, the weights are stored instead.
    max_repeated_columns: int = 256
    weight_bytes: int = 96 * 2**20
    # What is kept for each row may take this much, if that leaves strips of so many rows.
    row_bytes: int = 192 * 2**20
    min_strip: int = 2048


class TooManyRows(NamedTuple):
    """The task must be cut into strips along these axes, each with no more points than there is room for."""

    axes: tuple[Var, ...]
    room: int


Answer = Pipeline | TooManyRows | Refusal


def find(task: Task, loop: Loop, context: Context) -> Answer:
    if not context.architecture.multiplies_halves:
        return Refusal("it needs compute capability 8.0")
    if loop.sparsity and (loop.sparsity.is_ragged or loop.sparsity.width < MIN_SIDE or context.selection):
        return Refusal("the mask's blocks are too small")
    if (loop.may_be_skipped and not loop.sparsity) or ir.scans_in(task.nodes()):
        return Refusal("the reduction is skipped for most rows, or runs over a scan")
    if any(ir.is_op(x, *ir.ops.BITCASTS) for x in task.nodes()):
        return Refusal("it reads the bits of its values, which no guard can sample")
    answer: Answer = NO_PRODUCT
    for attempt in _attempts(task, loop, context):
        if isinstance(attempt, Pipeline):
            attempt = against_packing(attempt.packing, loop.operands, loop.var, context) or attempt
        if not isinstance(attempt, Refusal):
            return attempt
        answer = attempt if answer is NO_PRODUCT else answer
    return answer


def against_packing(
    packing: Sequence[Task | GpuKernel], terms: Sequence[Expr], over: Var, context: Context
) -> Refusal | None:
    tasks = [step.task if isinstance(step, GpuKernel) else step for step in packing]
    nodes = ir.walk(terms, lambda node: () if isinstance(node, ir.Load) else node.args)
    # A plain matrix product promises to read windows in place.
    is_plain = all(isinstance(node, ir.Load) or ir.is_op(node, "mul", "cast") for node in nodes)
    if is_plain and any(access.overlaps(load) for task in tasks for load in access.loads_in(task.nodes())):
        return Refusal("it would pack overlapping windows at their whole shape")
    # Pieces for the tensor cores are padded further than other operands, and gain far more.
    generous = replace(context, data_bytes=context.data_bytes * 4 // 3 + 2**25)
    if not generous.can_pack([buffer for task in tasks for buffer in task.writes()], over.dtype):
        return Refusal("its packed operands would be far larger than the inputs")
    return None


def _attempts(task: Task, loop: Loop, context: Context) -> Iterator[Answer]:
    axes = sorted(task.axes, key=lambda axis: -axis.extent)
    sides = [axis for axis in axes if axis.extent >= MIN_SIDE]
    sides = [axis for axis in sides if axis in loop.span[1].free] if loop.sparsity else sides
    if selection := context.selection:
        yield from (_shortlist(task, loop, rows, selection, context) for rows in sides if selection.spare)
        return
    if loop.var.extent > SHORT_AXIS and loop.var.order is not Order.FIXED:
        for columns in (*axes[::-1], None):
            yield from (_reduced(task, loop, rows, columns, context) for rows in sides if rows is not columns)
    for rows in () if loop.sparsity else sides:
        yield from (_stored(task, rows, terms, context) for terms in sides if terms.position > rows.position)


def problem_of(
    task: Task,
    sides: tuple[Var, Var, Var | None],
    batch: Sequence[Var],
    found: tuple[Sequence[Expr], Sequence[Inner]],
    context: Context,
    outers: Sequence[Outer] = (),
    group: int | None = None,
) -> Problem | TooManyRows | Refusal:
    """`group` is how many terms make one stored value, if any is stored."""
    (rows, terms, columns), (values, inners) = sides, found
    widths, width = [inner.over.extent for inner in inners], columns.extent if columns else 0
    if not inners and width <= column_strips.MAX_COLUMNS:
        return NO_PRODUCT
    ranged, limits = ranged_loop(task), context.limits(Limits)
    height = math.prod(axis.extent for axis in (*batch, rows))
    if height * (ranged.most_terms if ranged else terms.extent) * (sum(widths) + width) < limits.min_work:
        return Refusal("it is too small to pay for packing and guarding")
    nodes = ir.walk(values, lambda node: () if isinstance(node, Part) else node.args)
    per_pair = [node for node in nodes if {rows, terms} <= node.free]
    if (copies := code_size.most_copies(per_pair)) < MIN_COPIES:
        return Refusal("its formula is too long to compile for a tile")
    demand = tiles.Demand(
        rows=ranged.sparsity.height // 4 if ranged and ranged.sparsity else rows.extent,
        max_terms=LANES * group if group and group > 1 else terms.extent + 128,
        widths=widths,
        tables=[width] * sum(x.power - (x.reuses_pieces and width <= HELD_WIDTH) for x in outers),
        columns=width,
        operations=sum(1 if x.op in _LIGHT_OPS else 4 for x in per_pair if isinstance(x, Apply)),
        transfers=len(access.loads_in(per_pair)) + len(values) * (group == 1),
        copies=copies,
    )
    demands, weights = [demand], sum(outer.power for outer in outers)
    if inners and width > limits.max_repeated_columns and not ranged:
        room = (limits.weight_bytes + context.data_bytes // 2) // (4 * weights * terms.extent)
        if room < min(height, 2 * MIN_SIDE):
            return Refusal("its rows are too long")
        if room < height:
            return TooManyRows((*batch, rows), room)
        demands = [
            demand._replace(tables=[], columns=0, transfers=demand.transfers + weights),
            demand._replace(widths=[], operations=0, transfers=weights),
        ]
    shapes: list[list[tiles.Tile]] = []
    for each in demands:
        own = each._replace(max_terms=shapes[0][0].terms) if shapes else each
        if not (fitting := list(dict.fromkeys(tiles.fitting(own, context.architecture)))):
            return Refusal("its products do not fit on chip together")
        shapes.append(fitting[min(context.smaller_tile, len(fitting) - 1) :])
    return Problem(task, sides, batch, inners, shapes, context)


def _reduced(task: Task, loop: Loop, rows: Var, columns: Var | None, context: Context) -> Answer:
    terms, keys = loop.var, [fold.operands[0] for fold in loop.folds]
    found = matching.with_inner_products(keys, rows, terms)
    if found is None or not any({rows, terms} <= key.free for key in keys):
        return NO_PRODUCT
    keys, inners = found
    sides, batch = (rows, terms, columns), [axis for axis in task.axes if axis not in (rows, columns)]
    if columns is None and selections.takes(loop.folds):
        problem = problem_of(task, sides, batch, found, context)
        if not isinstance(problem, Problem):
            return problem
        return _too_many_rows(problem) or selections.extreme(problem, loop.folds, keys[0])
    if len(loop.folds) > MAX_FOLDS or not all(map(sums.takes, loop.folds)):
        return Refusal("the guard has no rule for its reductions") if inners else NO_PRODUCT

    operands: dict[Fold, Expr | Sequence[Outer]] = dict(zip(loop.folds, keys, strict=True))
    wide = [fold for fold in loop.folds if columns in fold.free]
    if columns is not None and (not wide or any(columns in inner.value.free for inner in inners)):
        return NO_PRODUCT
    products: list[Outer] = []
    for fold in wide:
        assert columns is not None
        outers = matching.outer_products(keys[loop.folds.index(fold)], rows, terms, columns, inners)
        if not outers or (fold.reduction, fold.dtype) != ("sum", torch.float32):
            return NO_PRODUCT
        operands[fold] = outers
        products += outers
    repeats = math.prod(a.extent for a in batch if inners and not any(a in x.value.free for x in inners))
    if repeats > column_strips.MAX_COLUMNS:
        return Refusal("each of many columns would repeat its products")
    problem = problem_of(task, sides, batch, found, context, products)
    if not isinstance(problem, Problem):
        return problem
    # A part has a few sums for each fold and its guard, and the columns of its products and of their repairs.
    widths = (columns.extent if columns else 0) * (sum(outer.power for outer in products) + len(wide))
    part_bytes = 24 * len(loop.folds) + 4 * widths
    return _too_many_rows(problem, part_bytes) or sums.reduced(problem, operands)


def _too_many_rows(problem: Problem, part_bytes: int = 0) -> TooManyRows | None:
    """Also decides whether rejected rows are repaired, which takes `part_bytes` for each part of each row."""
    if problem.fast or not problem.approximations or len(problem.shapes) > 1:
        return None
    limits, of_repairs = problem.context.limits(Limits), problem.context.limits(repairs.Limits)
    rows, is_strip = math.prod(axis.extent for axis in problem.axes), problem.context.in_strip
    pairs = rows * problem.terms.extent
    is_large = rows > of_repairs.min_rows and (is_strip or pairs >= of_repairs.min_pairs)
    can_repair = part_bytes and is_large and not problem.ranged
    parts = repairs.parts_wanted(problem.terms, problem.columns is not None, of_repairs) if can_repair else 0
    # A row is packed once in pieces, and once for the direct schedule.
    packed = 8 * sum(tiles.padded_width(inner.over.extent) for inner in problem.approximations)
    room = limits.row_bytes // (packed + parts * part_bytes)
    if rows <= room:
        problem.repaired_parts = parts
    return TooManyRows(problem.axes, room) if rows > room >= limits.min_strip and not is_strip else None


def _stored(task: Task, rows: Var, terms: Var, context: Context) -> Answer:
    found = matching.with_inner_products(task.values, rows, terms)
    is_large = math.prod(axis.extent for axis in task.axes) >= context.limits(Limits).min_stored_pairs
    is_wide = any(value.dtype == torch.float64 for value in task.values)
    if found is None or is_wide or not is_large or not all({rows, terms} <= x.free for x in task.values):
        return NO_PRODUCT
    if ir.strictest(x for x in task.values if x.dtype.is_floating_point) is Order.FIXED:
        return Refusal("the values that it stores are compared, and so need all their bits")
    batch = [axis for axis in task.axes if axis not in (rows, terms)]
    problem = problem_of(task, (rows, terms, None), batch, found, context, group=1)
    if not isinstance(problem, Problem):
        return problem
    return sums.stored(problem, dict(zip(task.targets, found[0], strict=True)))


def _shortlist(task: Task, loop: Loop, rows: Var, selection: Selection, context: Context) -> Answer:
    groups, (key, *others) = task.targets[0].args[-1], task.values
    if others or not isinstance(groups, Var) or groups is rows or key.dtype != torch.float32:
        return NO_PRODUCT
    terms, width = groups, 1
    if selection.grouped is not None:
        # The key of a group's member, with the position of that member as a variable of its own.
        if not isinstance(key, Part) or loop.var.extent < MIN_GROUP:
            return NO_PRODUCT
        width = loop.var.extent
        terms = ir.var(loop.var.level, 1, round_up(selection.grouped, LANES * width), groups.dtype)
        member = selections.in_thread_order(terms, width, selection.grouped)
        pair = {groups, loop.var}
        members = [node for node in ir.walk(key.fold.operands) if _is_member(node, pair)]
        (key,) = ir.replace(key.fold.operands, dict.fromkeys(members[:1], member))
        if key.free & pair:
            return NO_PRODUCT
    found = matching.with_inner_products([key], rows, terms)
    if found is None:
        return NO_PRODUCT
    batch = [axis for axis in task.axes if axis not in (rows, groups)]
    problem = problem_of(task, (rows, terms, None), batch, found, context, group=width)
    if not isinstance(problem, Problem):
        return problem
    return selections.shortlist(problem, found[0][0], width, selection)


def _is_member(node: Expr, pair: set[Var]) -> bool:
    """The first clamp of an index made of the two variables is the one that cuts the last group short."""
    return ir.is_op(node, "minimum") and node.free == pair and not node.dtype.is_floating_point
