"""Whether a condition holds throughout a tile, from its positions and from tables of operands' extremes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import ir
from ..analysis import access
from ..analysis.interval_rules import everything
from ..analysis.intervals import AtAnyLength, AtRunTime, Interval, between, in_any_strip
from ..ir import Expr, Fold, Load, Var
from ..ir.sizes import ceil_div
from ..ir.tasks import Task, dense_buffer
from . import simplify
from .tables import moved

# Of a position, the intervals of these are tight and short. Any other value of one side gets a table.
_PLAIN = frozenset({"add", "sub", "mul", "neg", "abs", "minimum", "maximum", "cast", *ir.COMPARISONS})
_LOGIC = ("and", "or", "not")
# The variables that number tiles come after any task's own axes.
_FIRST_POSITION = 32


class Tiling(NamedTuple):
    """A variable in blocks, and the variable that numbers those."""

    var: Var
    block: int
    tile: Var

    @staticmethod
    def of(var: Var, block: int, number: int) -> Tiling:
        return Tiling(var, block, ir.var(0, _FIRST_POSITION + number, ceil_div(var.extent, block), var.dtype))

    @property
    def first(self) -> Expr:
        return self.tile * self.block

    def position(self, offset: Expr | int) -> Expr:
        """A tile that overhangs the axis repeats its last element."""
        last = ir.size(self.var.extent - 1, "last", self.var.dtype, self.var)
        return ir.apply("minimum", self.first + offset, last)


class _Table(NamedTuple):
    tilings: tuple[Tiling, ...]
    operand: Expr
    extreme: str


class TileBounds:
    """`steady` variables have one value in a tile. A condition must hold for all values of any other."""

    def __init__(self, steady: Collection[Var]) -> None:
        self._steady = frozenset(steady)
        self._slots: dict[_Table, Load] = {}

    def throughout(self, conditions: Sequence[Expr], *tilings: Tiling) -> list[Expr]:
        """The results have no fold, and are free in the tiles' numbers and the steady variables."""
        sides = frozenset(each.var for each in tilings)
        given: dict[Expr, Interval] = {x.var: between(x.first, x.position(x.block - 1)) for x in tilings}
        groups = defaultdict(list)
        for operand in ir.outermost(conditions, lambda node: self._needs_table(node, sides)):
            groups[tuple(each for each in tilings if each.var in operand.free)].append(operand)
        # The tables of one side have the same axes, and so share a kernel.
        for own, operands in groups.items():
            steady = self._steady & frozenset().union(*(operand.free for operand in operands))
            axes = [*ir.ordered(steady), *(each.tile for each in own)]
            given |= {operand: self._extremes(operand, own, axes) for operand in operands}
        known = _Bounds(given, self._steady)
        holds = [known[condition].low.expr for condition in conditions]
        return simplify.decided(holds, AtAnyLength(_starts(tilings) | in_any_strip(*holds)))

    def _needs_table(self, node: Expr, sides: frozenset[Var]) -> bool:
        if node.free <= self._steady or isinstance(node, Fold):
            return False
        nodes = ir.walk([node], lambda x: () if x.free <= self._steady else x.args)
        moving = [x for x in nodes if not x.free <= self._steady]
        if len(sides) > 1 and sides <= node.free:
            reads_pairs = any(sides <= x.free for x in access.loads_in(moving))
            return reads_pairs and node.dtype == torch.bool and not ir.is_op(node, *_LOGIC)
        if ir.is_op(node, *_LOGIC) and node.free - sides - self._steady:
            return False  # or the loops of its operands would be nested
        return not all(isinstance(x, Var) or ir.is_op(x, *_PLAIN, *_LOGIC) for x in moving)

    def _extremes(self, operand: Expr, tilings: tuple[Tiling, ...], axes: Sequence[Var]) -> Interval:
        ends = []
        for extreme in ("min", "max"):
            table, dtype = _Table(tilings, operand, extreme), comparable(operand).dtype
            if table not in self._slots:
                names = {"min": "all", "max": "any"} if operand.dtype == torch.bool else {}
                buffer = dense_buffer(f"tile_{names.get(extreme, extreme)}", [x.extent for x in axes], dtype)
                self._slots[table] = ir.load(buffer, axes)
            ends.append(self._slots[table])
        return between(*(ir.apply("ne", x, 0) if operand.dtype == torch.bool else x for x in ends))

    def tasks(self, readers: Sequence[Expr]) -> list[Task]:
        """Those that fill the tables which these read."""
        read = {load.buffer for load in access.loads_in(ir.walk(readers))}
        groups: dict[tuple[Expr, ...], dict[Load, Expr]] = {}
        for table, slot in self._slots.items():
            if slot.buffer in read:
                groups.setdefault(slot.args, {})[slot] = self._found(table)
        tasks = (filling(axes, [*stores], [*stores.values()]) for axes, stores in groups.items())
        return [replace(task, bounds_tiles=True) for task in tasks]

    def _found(self, table: _Table) -> Expr:
        """Inner variables get names by their depth, so that the operands of one side share their loops."""
        value = comparable(table.operand)
        tilings = sorted(table.tilings, key=lambda each: -_stride(value, each.var))
        inner = value.free - self._steady - {each.var for each in tilings}
        extents: list[tuple[Var, Tiling | None]] = [(each.var, each) for each in tilings]
        extents += [(each, None) for each in sorted(ir.ordered(inner), key=lambda x: -_stride(value, x))]
        loops, places = [], dict[Var, Expr]()
        for level, (old, tiling) in enumerate(extents, 1):
            loops.append(ir.var(level, 0, min(tiling.block, old.extent) if tiling else old.extent, old.dtype))
            places[old] = tiling.position(loops[-1]) if tiling else loops[-1]
        (value,) = moved([value], places)
        for over in reversed(loops):
            value = ir.reduced(table.extreme, over, value)
        return value


class _Bounds(AtRunTime):
    """A kernel that evaluates these has no loop for them."""

    def _found(self, node: Expr) -> Interval:
        nodes = ir.walk([node]) if node.dtype == torch.bool and node.free <= self._steady else []
        if any(isinstance(x, ir.Param | Load) for x in nodes) and not ir.folds_in(nodes):
            return between(node, node)
        found = super()._found(node)
        has_folds = isinstance(node, ir.Part) and ir.folds_in(ir.walk([end.expr for end in found]))
        return everything(node.dtype) if has_folds else found


def _starts(tilings: Sequence[Tiling]) -> dict[Expr, Interval]:
    """A tile starts within its axis, whether or not the last is full."""
    dtype = torch.int64
    return {x.first: between(ir.const(0, dtype), ir.const(x.var.extent, dtype)) for x in tilings}


def comparable(value: Expr) -> Expr:
    if value.dtype.itemsize >= 4:
        return value
    return ir.cast(value, torch.float32 if value.dtype.is_floating_point else torch.int32)


def _stride(value: Expr, variable: Var) -> int:
    strides = (access.strides_of(load, roughly=True) for load in access.loads_in(ir.walk([value])))
    return max((abs(each.get(variable, 0)) for each in strides), default=0)


def filling(axes: Sequence[Expr], targets: Sequence[Expr], values: Sequence[Expr]) -> Task:
    """The steady variables may be those of outer folds, and become axes."""
    own = [axis for axis in axes if isinstance(axis, Var)]
    renamed = [ir.var(0, position, axis.extent, axis.dtype) for position, axis in enumerate(own)]
    results = ir.replace([*targets, *values], dict(zip(own, renamed, strict=True)))
    return Task(
        tuple(renamed), tuple(access.loads_in(results[: len(targets)])), tuple(results[len(targets) :])
    )
