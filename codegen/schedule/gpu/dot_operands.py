"""Stores what a dot kernel reads many times in the form that it reads fastest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cache, partial

import torch

from ... import ir
from ...analysis import access, affine, dots
from ...analysis.dots import Sides
from ...ir import Expr, Fold, Load, Var
from ...ir.sizes import round_up
from ...ir.tasks import Task, dense_buffer
from ...transform import tables, temporaries
from ..planner import Context
from ..tensor_cores.operands import SCALED_SIZE

# An operand is worth storing in pieces, with its scales, or just aligned, if it meets so many columns.
MIN_REUSE, MIN_SCALED_REUSE, MIN_ALIGNED_REUSE = 1024, 256, 128
ALIGNMENT = 16


def is_ready(load: Expr, variables: frozenset[Var]) -> bool:
    """Whether it can be read 16 bytes at a time along one of the variables."""
    if not isinstance(load, Load) or any(affine.steps(at) is None for at in load.args):
        return False
    strides = access.strides_of(load)
    along = next((each for each in variables if strides.get(each) == 1), None)
    offsets = [x.value for x in ir.walk(load.args) if isinstance(x, ir.Size) and x.role == "offset"]
    if along is None or not load.buffer.aligned:
        return False
    others = (stride for each, stride in strides.items() if each is not along)
    length = ALIGNMENT if load.buffer.rounded else along.extent
    return not any(each % ALIGNMENT for each in (length, *others, *offsets))


def packed(task: Task, sides: Sides, context: Context) -> tuple[Task, tuple[Task, ...]]:
    """With the tasks that must run before it."""
    packer = _Packer(replace(context, data_bytes=context.data_bytes + context.target.workspace // 32))
    task = packer.with_fields(packer.aligned(task.regrouped(packer.in_pieces), sides), sides)
    return task, tuple(packer.tasks)


class _Packer:
    def __init__(self, context: Context) -> None:
        self.tasks: list[Task] = []
        self._context, self._pieces = context, 1 if context.target.fast else 2
        self._packed = cache(self._pack)

    def _takes(self, tasks: Sequence[Task]) -> bool:
        buffers = [buffer for each in (*self.tasks, *tasks) for buffer in each.writes()]
        fits = self._context.can_pack(buffers, tasks[0].axes[0].dtype)
        self.tasks += tasks if fits else ()
        return fits

    def _pack(self, source: Expr, terms: Var, pieces: int) -> Expr:
        if not isinstance(source, Load) or access.overlaps(source) or ir.folds_in(ir.walk([source])):
            return source
        tasks, value = _packing(source, terms, pieces)
        return value if self._takes(tasks) else source

    def _scaled(self, source: Expr, terms: Var, reuse: int) -> Expr:
        """A pass that finds the scales takes less than a kernel does to find one for each step."""
        if not isinstance(source, Load) or ir.folds_in(ir.walk([source])) or reuse < MIN_SCALED_REUSE:
            return source
        scaling, unit, halves = _in_pieces(source, terms, self._pieces)
        return ir.apply("scaled_pieces", unit, *halves) if self._takes([scaling]) else source

    def in_pieces(self, fold: Fold) -> Sequence[Expr] | None:
        if fold.reduction != "quick_dot":
            return None
        left, right = (
            self._packed(own, fold.var, self._pieces)
            if tables.elements(other.free - own.free) >= MIN_REUSE
            else self._scaled(own, fold.var, tables.elements(other.free - own.free))
            for own, other in itertools.permutations(dots.operands_of(fold))
        )
        return ir.parts(ir.fold(fold.reduction, fold.var, [left * right], fold.span))

    def aligned(self, task: Task, sides: Sides) -> Task:
        """The operands, and the other arrays with long rows."""
        found = dots.dots_in(task.nodes())
        operands = {_uncast(x): dot.var for dot in found for x in dots.operands_of(dot)}
        variables = frozenset().union(*(dot.operands[0].free for dot in found))
        copies: dict[Expr, Expr] = {}
        for load in access.loads_in(ir.walk(task.values)):
            is_reused = tables.elements(variables - load.free) > MIN_ALIGNED_REUSE
            is_reused &= not {sides.rows, sides.columns} <= load.free
            along = next((each for each, step in access.strides_of(load).items() if step == 1), None)
            terms = operands.get(load, along if along and along.extent >= ALIGNMENT else None)
            if terms in load.free and is_reused and len(load.free) > 1 and not is_ready(load, load.free):
                # Under numbered variables, so that all the reads of one array share its copy.
                free = [node for node in ir.walk([load]) if isinstance(node, Var)]
                own = {x: ir.var(0, position, x.extent, x.dtype) for position, x in enumerate(free)}
                copy = self._packed(tables.moved([load], own)[0], own[terms], 0)
                (copies[load],) = tables.moved([copy], {new: old for old, new in own.items()})
        return task.replacing(copies)

    def with_fields(self, task: Task, sides: Sides) -> Task:
        """What is computed for a column or a term alone, which each thread would compute for dozens."""
        tile = {sides.rows, sides.columns, *(dot.var for dot in dots.dots_in(task.nodes()))}
        for along in ir.ordered(tile - {sides.rows}) if sides.rows.extent >= MIN_REUSE else ():
            others = tile - {along}
            found = ir.outermost(task.values, partial(_is_field, others))
            fields = [x for x in found if along in x.free and access.loads_in(ir.walk([x]))]
            fields = [x for x in fields if not is_ready(x, frozenset({along}))]
            is_vector = [isinstance(x, Load) and access.strides_of(x).get(along) == 1 for x in fields]
            if along.extent > MIN_ALIGNED_REUSE and not all(is_vector):
                batch = ir.ordered(frozenset().union(*(x.free for x in fields)) - {along})
                storing, loads = stored([*batch, along], [("field", x) for x in fields])
                task = (
                    task.replacing(dict(zip(fields, loads, strict=True))) if self._takes([storing]) else task
                )
        return task


def _is_field(others: Set[Var], node: Expr) -> bool:
    is_plain = node.free.isdisjoint(others) and not ir.folds_in(ir.walk([node]))
    return is_plain and (node.dtype.is_floating_point or isinstance(node, Load))


def _uncast(value: Expr) -> Expr:
    return value.args[0] if ir.is_op(value, "cast") else value


def _packing(source: Load, terms: Var, pieces: int) -> tuple[list[Task], Expr]:
    """The tasks, and what stands for the source."""
    strides, name = access.strides_of(source, roughly=True), source.buffer.name
    order = sorted(ir.ordered(source.free), key=lambda x: -abs(strides.get(x, 2**62)))
    if abs(strides.get(order[-1], 0)) != 1 or order[-1].extent < ALIGNMENT:
        order.sort(key=lambda each: each is terms)
    if not pieces:
        storing, (copy,) = stored(order, [(f"{name}_packed", source)])
        return [storing], copy
    scaling, unit, halves = _in_pieces(source, terms, pieces)
    storing, loads = stored(order, list(zip((f"{name}_high", f"{name}_low"), halves, strict=False)))
    return [scaling, storing], ir.apply("scaled_pieces", unit, *loads)


def _in_pieces(source: Load, terms: Var, pieces: int) -> tuple[Task, Load, list[Expr]]:
    """The task that finds each row's scale, that scale, and the pieces."""
    rows = ir.ordered(source.free - {terms})
    largest = ir.apply("power_of_two", ir.reduced("max", terms, ir.apply("abs", source)))
    (unit,) = temporaries.slots_for(f"{source.buffer.name}_scale", rows, [largest])
    scaling = filling(rows, {unit: ir.apply("maximum", largest * (1 / SCALED_SIZE), 2.0**-126)})
    scaled = source * ir.apply("div", 1, unit)
    high = ir.cast(scaled, torch.float16)
    return scaling, unit, [high, ir.cast(scaled - ir.cast(high, torch.float32), torch.float16)][:pieces]


def stored(order: Sequence[Var], values: Sequence[tuple[str, Expr]]) -> tuple[Task, list[Load]]:
    """In arrays of those names, whose rows are padded with zeros."""
    *outer, last = order
    wide = temporaries.new_axis([*order], round_up(last.extent, ALIGNMENT), last.dtype)
    stores: dict[Load, Expr] = {}
    for name, value in values:
        buffer = dense_buffer(name, [*(x.extent for x in outer), wide.extent], value.dtype)
        buffer = replace(buffer, padded=ALIGNMENT, rounded=wide.extent > last.extent)
        stores[ir.load(buffer, [*outer, wide])] = _padded(value, last, wide)
    return filling([*outer, wide], stores), [ir.load(target.buffer, order) for target in stores]


def _padded(value: Expr, last: Var, wide: Var) -> Expr:
    if wide.extent == last.extent:
        return ir.substitute([value], last, wide)[0]
    end = ir.size(last.extent - 1, "last", last.dtype, last)
    (inside,) = ir.substitute([value], last, ir.apply("minimum", wide, end))
    return ir.apply("where", ir.apply("le", wide, end), inside, 0)


def filling(axes: Sequence[Var], stores: dict[Load, Expr]) -> Task:
    own = [ir.var(0, position, each.extent, each.dtype) for position, each in enumerate(axes)]
    moved = tables.moved([*stores, *stores.values()], dict(zip(axes, own, strict=True)))
    return Task(tuple(own), tuple(access.loads_in(moved[: len(stores)])), tuple(moved[len(stores) :]))
