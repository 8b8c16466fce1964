"""A task: what one stored value is, as scalar expressions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from .. import ir
from . import Buffer, Expr, Fold, Load, Var
from .attributes import Selection
from .sizes import dense_strides

Action = Literal[
    "store",
    "add",
    "max",
    "sort",
    "sort_descending",
    "select",
    "rank",
    "judge",
    "expm",
    "append",
    "compact",
    "matmul",
    "order",
    "list",
    "order_rows",
]


def dense_buffer(name: str, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
    return Buffer(name, tuple(shape), dense_strides(shape), dtype)


def size_in_bytes(buffer: Buffer) -> int:
    return math.prod(buffer.shape) * buffer.dtype.itemsize


@dataclass(frozen=True)
class Task:
    """For every value of the axes, write each of `values` to the element that its target names.

    The actions "add" and "max" combine with what is there, in any order. "sort" and "sort_descending" take
    their value's whole buffer, and write the first positions in the stable order of its last axis. "select",
    "rank" and "judge" take the rows that start at their values, and "expm" the matrices. "append" lists the
    rows whose value is true. "compact" has one more value than targets, and writes only where that is true.
    "matmul" stores the matrix product of its two values. `schedule/local/` has the rest: "order" sorts keys
    with their positions, "list" writes the terms that its traversal finds, and "order_rows" sorts that.
    """

    axes: tuple[Var, ...]
    targets: tuple[Load, ...]
    values: tuple[Expr, ...]
    action: Action = "store"
    selection: Selection | None = None
    # If set, its schedule and so its bits must not depend on the other tasks.
    stays_alone: bool = False
    # Whether a later task compares its values.
    is_compared: bool = False
    # If set, its folds run over its own axes, of which these make up a row. See `lower/rows.py`.
    along: tuple[Var, ...] = ()
    # If set, its folds run over these two of its axes, and none needs another. See `transform/walks.py`.
    sides: tuple[Var, ...] = ()
    # If set, it is attention, and this axis has the rows of its pairs. See `transform/attention.py`.
    rows: Var | None = None
    # Whether each of its values is an extreme over one tile of an operand. See `transform/tile_bounds.py`.
    bounds_tiles: bool = False

    @property
    def sorts(self) -> bool:
        return self.action.startswith("sort")

    @property
    def scatters(self) -> bool:
        return self.action in ("add", "max")

    @property
    def is_left_to_torch(self) -> bool:
        return self.sorts or self.action == "matmul"

    def computing(self, values: Sequence[Expr]) -> Task:
        return replace(self, values=tuple(values))

    def transformed(self, rule: Callable[[Expr, Expr], Expr]) -> Task:
        return self._with_computed(ir.transform(self._rewritten, rule))

    def transformed_with_targets(self, rule: Callable[[Expr, Expr], Expr]) -> Task:
        targets = tuple(each for each in ir.transform(self.targets, rule) if isinstance(each, Load))
        return replace(self.computing(ir.transform(self.values, rule)), targets=targets)

    def replacing(self, replacements: Mapping[Expr, Expr]) -> Task:
        return self._with_computed(ir.replace(self._rewritten, replacements))

    @property
    def _rewritten(self) -> tuple[Expr, ...]:
        """A scatter's places are computed from pairs as its terms are, and must be rewritten alike."""
        return self.computed if self.scatters else self.values

    def _with_computed(self, computed: Sequence[Expr]) -> Task:
        values, places = computed[: len(self.values)], iter(computed[len(self.values) :])
        if not self.scatters:
            return self.computing(values)
        targets = tuple(ir.load(x.buffer, [next(places) for _ in x.args]) for x in self.targets)
        return replace(self.computing(values), targets=targets)

    def regrouped(self, rule: Callable[[Fold], Sequence[Expr] | None]) -> Task:
        """With the state that the rule gives for a fold, if any, in place of its own."""

        def regroup(_: Expr, node: Expr) -> Expr:
            return state[node.position] if isinstance(node, ir.Part) and (state := rule(node.fold)) else node

        return self.transformed(regroup)

    def at(self, axis: Var, places: Sequence[Expr]) -> Task:
        """Its stores, once for each of these values of an axis."""
        targets = (each for place in places for each in ir.substitute(self.targets, axis, place))
        values = tuple(each for place in places for each in ir.substitute(self.values, axis, place))
        return replace(self, targets=tuple(x for x in targets if isinstance(x, Load)), values=values)

    def written_out(self, axis: Var) -> Task:
        """Without a short axis: each of its values has stores of its own."""
        others = tuple(each for each in self.axes if each is not axis)
        return replace(self, axes=others).at(axis, [ir.const(k, axis.dtype) for k in range(axis.extent)])

    def folds(self) -> list[Fold]:
        return ir.folds_in(self._nodes)

    def nodes(self) -> list[Expr]:
        return list(self._nodes)

    @cached_property
    def _nodes(self) -> list[Expr]:
        return ir.walk((*self.values, *self.targets))

    @property
    def computed(self) -> tuple[Expr, ...]:
        """The values, and the places too where those are a scatter's."""
        places = (index for target in self.targets for index in target.args if self.action != "store")
        return (*self.values, *places)

    def reads(self) -> set[Buffer]:
        return {node.buffer for node in ir.walk(self.computed) if isinstance(node, Load)}

    def writes(self) -> set[Buffer]:
        return {target.buffer for target in self.targets}

    def needs(self, earlier: Task) -> bool:
        return not earlier.writes().isdisjoint(self.reads() | self.writes())

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(node.buffer for node in self.nodes() if isinstance(node, Load)))


def words_in(state: Sequence[Expr]) -> int:
    return sum(max(each.dtype.itemsize // 4, 1) for each in state)
