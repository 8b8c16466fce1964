"""The sorted terms as records, and a tree over them whose nodes hold each operand's least and greatest value.

A leaf has a few consecutive terms, and any other node four children. With `width` a power of two that is at
least the number of leaves, the node of 2**level leaves around a leaf is at (width + leaf) >> level.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from .. import ir
from ..analysis.boxes import spanning
from ..analysis.interval_rules import Interval
from ..ir import Expr, Load, Var
from ..ir.kernels import TREE_STEP, VECTOR
from ..ir.sizes import ceil_div, next_power_of_two, round_up
from ..ir.tasks import Task, dense_buffer
from . import temporaries
from .curve import Order
from .tile_bounds import comparable

_ENDS = {"minimum": "low", "maximum": "high"}


class Tree:
    def __init__(self, over: Var, order: Order, leaf_terms: int) -> None:
        self.over, self.order, self.leaf_terms = over, order, leaf_terms
        self.leaves = ceil_div(over.extent, leaf_terms)
        self.width = next_power_of_two(self.leaves)
        # What stands for each end of each operand, until it is known which are read.
        self._ends: dict[tuple[Expr, str], Expr] = {}

    def bounds(self, operand: Expr) -> Interval:
        """For `InBoxes`."""
        for op in _ENDS:
            self._ends.setdefault(
                (operand, op), ir.symbol(f"end {len(self._ends)}", comparable(operand).dtype)
            )
        return spanning(*(_read(self._ends[operand, op], operand) for op in _ENDS))

    def records(self, roots: Sequence[Expr], rows: Var) -> tuple[list[Task], list[Expr]]:
        """The tasks that store what the roots need of each term, and the roots of the sorted terms."""
        over = self.over
        fields = [x for x in ir.outermost(roots, lambda node: rows not in node.free) if over in x.free]
        values = ir.substitute(list(map(comparable, fields)), over, self.order.positions)
        slots = _in_records("records", over, over.extent, values, [_name(x, over) for x in fields])
        sorted_roots = ir.replace(roots, {x: _read(slot, x) for x, slot in zip(fields, slots, strict=True)})
        stores = _by_batch(dict(zip(slots, values, strict=True)))
        return [
            temporaries.filling(axes, [*own], [*own.values()]) for axes, own in stores.items()
        ], sorted_roots

    def boxes(self, test: Expr, node: Expr) -> tuple[list[Task], Expr]:
        """The tasks that fill each level with the ends that a test reads, and that test of one node."""
        read = set(ir.walk([test]))
        ends = {key: symbol for key, symbol in self._ends.items() if symbol in read}
        values = ir.substitute([comparable(x) for x, _ in ends], self.over, self.order.positions)
        names = [f"{_name(operand, self.over)}_{_ENDS[op]}" for operand, op in ends]
        slots = _in_records("boxes", self.over, 2 * self.width, values, names)
        ops, tasks = {slot: op for slot, (_, op) in zip(slots, ends, strict=True)}, []
        for (*batch, _), own in _by_batch(dict(zip(slots, values, strict=True))).items():
            own_ops = {slot: ops[slot] for slot in own}
            tasks += [self._lowest(batch, own_ops, [*own.values()]), *self._higher(batch, own_ops)]
        return tasks, ir.replace([test], dict(zip(ends.values(), self._at(slots, node), strict=True)))[0]

    def _at(self, values: Sequence[Expr], place: Expr) -> list[Expr]:
        return ir.substitute(values, self.over, place)

    def _level(self, batch: Sequence[Var], slots: Sequence[Load], level: int) -> tuple[Var, Task]:
        """Its nodes, and the task that stores their own values in them."""
        node = temporaries.new_axis(batch, ceil_div(self.leaves, 2**level), self.over.dtype)
        targets = self._at(slots, ir.size(self.width >> level, "first_node", node.dtype) + node)
        return node, Task((*batch, node), tuple(x for x in targets if isinstance(x, Load)), tuple(targets))

    def _lowest(self, batch: Sequence[Var], ops: Mapping[Load, str], values: Sequence[Expr]) -> Task:
        leaf, task = self._level(batch, [*ops], 0)
        member = ir.var(1, 0, self.leaf_terms, leaf.dtype)
        last = ir.size(self.over.extent - 1, "last", leaf.dtype)
        terms = self._at(values, ir.apply("minimum", leaf * self.leaf_terms + member, last))
        return task.computing(
            [ir.reduced(op[:3], member, x) for op, x in zip(ops.values(), terms, strict=True)]
        )

    def _higher(self, batch: Sequence[Var], ops: Mapping[Load, str]) -> Iterator[Task]:
        for level in range(TREE_STEP, self.width.bit_length() - 1, TREE_STEP):
            (node, task), below = self._level(batch, [*ops], level), level - TREE_STEP
            first = ir.size(self.width >> below, "first_child", node.dtype)
            last = ir.size(ceil_div(self.leaves, 2**below) - 1, "last_child", node.dtype)
            places = (first + ir.apply("minimum", node * 2**TREE_STEP + k, last) for k in range(2**TREE_STEP))
            children = zip(*(self._at([*ops], place) for place in places), strict=True)
            yield task.computing(list(map(ir.chained, ops.values(), children)))


def _by_batch(stores: Mapping[Load, Expr]) -> dict[tuple[Var, ...], dict[Load, Expr]]:
    groups: dict[tuple[Var, ...], dict[Load, Expr]] = {}
    for slot, value in stores.items():
        groups.setdefault(tuple(ir.ordered(slot.free)), {})[slot] = value
    return groups


def _read(stored: Expr, like: Expr) -> Expr:
    return ir.apply("ne", stored, 0) if like.dtype == torch.bool else ir.cast(stored, like.dtype)


def _name(value: Expr, over: Var) -> str:
    return "position" if value is over else temporaries.field_name(value)


def _in_records(
    name: str, over: Var, length: int, values: Sequence[Expr], names: Sequence[str]
) -> list[Load]:
    """Values of one dtype and batch lie side by side, so that one load fetches four."""
    slots: dict[int, Load] = {}
    for dtype, free in dict.fromkeys((value.dtype, value.free) for value in values):
        alike = [
            position for position, value in enumerate(values) if (value.dtype, value.free) == (dtype, free)
        ]
        batch = ir.ordered(free - {over})
        shape = [*(axis.extent for axis in batch), round_up(length, VECTOR)]
        buffer = dense_buffer(name, [*shape, round_up(len(alike), VECTOR) if alike[1:] else 1], dtype)
        buffer = replace(buffer, fields=tuple(names[each] for each in alike)) if alike[1:] else buffer
        slots |= {x: ir.load(buffer, [*batch, over, ir.const(k, over.dtype)]) for k, x in enumerate(alike)}
    return [slots[position] for position in range(len(values))]
