"""Block masks in the compiler's steps.

Where a reduction's terms count for nothing outside a mask, the mask becomes the bounds of its loop. Anywhere
else it is a binary search of its row's ranges, and skips tiles as any other mask does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import (
    BEFORE,
    SHORT_AXIS,
    START,
    STOP,
    RangedReduce,
    Reduce,
    Sparsity,
    dtypes,
)
from lazyops._expansion import masking
from lazyops._expansion.masking import Mask
from lazyops._graph import Blocks, Node, gathers, leaves, views, walk
from lazyops._graph.blocks import FIRST, LAST, PANEL_START, PLACE
from lazyops._graph.derived import Interner, rewritten
from lazyops._graph.elementwise import apply, cast, where

# A reduction over ranges is always stored, so its result may have no more elements than this many times the
# data's, plus a few million.
STORED_RATIO, STORED_SPARE = 16, 2**22

TopK = Callable[[Node, int, int, bool], tuple[Node, Node]]


def _looked_up(table: Node, row: Node, column: int) -> Node:
    return gathers.pick(views.subscript(table, [slice(None), column]), row.shape, {0: row}, "clamp")


class _Rows(NamedTuple):
    """The ranges of each row, along one axis of a value. Everything here has that value's rank."""

    rows: Node
    table: Node
    sparsity: Sparsity
    # Each row's first entry in the table, and the entry after its last.
    first: Node
    last: Node

    @staticmethod
    def of(mask: Mask, axis: int, rank: int) -> _Rows:
        side = int(mask.axes[1] != axis)
        (rows, table), across = mask.node.operands[2 * side :][:2], mask.axes[side]
        shape = [rows.shape[0] if k == across else 1 for k in range(rank)]
        row = (0, () if across is None else ((across, 1),))
        first, last = (views.view(rows, shape, [row, (column, ())]) for column in (FIRST, LAST))
        return _Rows(rows, table, mask.node.record(Blocks)[side], first, last)

    def of_panels(self) -> tuple[Node, _Rows]:
        """The first row of each panel, and its ranges, as the third axis from the end."""
        start = views.view(self.rows, (self.sparsity.panels, 1, 1), [(0, ((0, 1),)), (PANEL_START, ())])
        first, last = (_looked_up(self.rows, start, column) for column in (FIRST, LAST))
        return start, self._replace(first=first, last=last)

    def _at(self, entry: Node, column: int) -> Node:
        return _looked_up(self.table, entry, column)

    def _last_entry(self, is_reached: Callable[[Node], Node]) -> Node:
        """The last range that is reached, or else the first."""
        entry = self.first
        for level in reversed(range(self.sparsity.most_ranges.bit_length() - 1)):
            later = apply("add", entry, leaves.constant(2**level, entry.dtype))
            entry = where(apply("and", apply("lt", later, self.last), is_reached(later)), later, entry)
        return entry

    def _is_in(self, entry: Node, column: Node) -> Node:
        inside = apply("le", self._at(entry, START), column), apply("lt", column, self._at(entry, STOP))
        return apply("and", apply("lt", entry, self.last), apply("and", *inside))

    def candidate(self, place: Node, others: int) -> tuple[Node, Node]:
        """Whether a place holds one of the row's own columns, and if so which. Else it holds its own number.

        The places list the row's columns and the first few of the others, ascending, as ties need.
        """

        def begin(entry: Node) -> Node:
            latest = apply("add", self._at(entry, BEFORE), leaves.size(others, entry.dtype))
            return apply("minimum", self._at(entry, START), latest)

        entry = self._last_entry(lambda later: apply("le", begin(later), place))
        column = apply("add", apply("sub", self._at(entry, START), begin(entry)), place)
        return self._is_in(entry, column), column

    def positions(self, length: int, axis: int) -> Node:
        return cast(leaves.positions(length, axis, len(self.first.shape)), self.first.dtype)

    def mask(self, length: int, axis: int) -> Node:
        """Between the row's first column and its last, which tells kernels what tiles to skip."""
        column = self.positions(length, axis)
        final = apply("sub", self.last, leaves.constant(1, self.last.dtype))
        has_terms = apply("lt", self.first, self.last)
        start, stop = self._at(self.first, START), where(has_terms, self._at(final, STOP), 0)
        is_between = apply("and", apply("le", start, column), apply("lt", column, stop))
        if self.sparsity.most_ranges == 1:
            return is_between
        entry = self._last_entry(lambda later: apply("le", self._at(later, START), column))
        return apply("and", is_between, apply("lt", column, self._at(entry, STOP)))


def _searched(blocks: Node) -> Node:
    return views.broadcast_to(_Rows.of(Mask(blocks, (0, 1)), 1, 2).mask(blocks.shape[1], 1), blocks.shape)


def spelled(roots: Sequence[Node], data_elements: int) -> list[Node]:
    """The roots have no other kinds of node that the compiler lacks."""
    roots = Interner()(roots)
    roots = rewritten(roots, lambda x: _restricted(x, data_elements) if x.kind == "reduce" else x, {})
    return rewritten(roots, lambda x: _searched(x) if x.kind == "blocks" else x, {})


def _identity(name: str, dtype: torch.dtype) -> float:
    if name in ("sum", "prod") or dtype is torch.bool:
        return int(name == "prod" or name.endswith("min"))
    return dtypes.highest(dtype) if name.endswith("min") else dtypes.lowest(dtype)


def _restricted(reduction: Node, data_elements: int) -> Node:
    (name, axis), (source, *needed) = reduction.record(Reduce), reduction.operands
    identity = _identity(name, source.dtype)
    found = masking.without_mask(source, axis, identity)
    if found is None:
        return reduction
    mask, terms = found
    rows = _Rows.of(mask, axis, len(source.shape))
    if name == "max" and source.dtype is torch.bool and masking.literal(terms) == 1:
        has_terms = views.squeeze(apply("lt", rows.first, rows.last), axis)
        return views.broadcast_to(has_terms, reduction.shape)
    # These are compared as int32, so the loop starts from a value beyond their own.
    is_narrow = not source.dtype.is_floating_point and source.dtype.itemsize < 4
    if (
        source.shape[axis] <= SHORT_AXIS
        or reduction.numel > STORED_RATIO * data_elements + STORED_SPARE
        or any(node.kind == "scan" for node in walk([terms]))  # it would need the terms that are skipped
        or (is_narrow and "arg" in name)
    ):
        masked = where(rows.mask(source.shape[axis], axis), terms, leaves.constant(identity, source.dtype))
        return reduction.over([masked, *needed])
    first, last = (views.squeeze(each, axis) for each in (rows.first, rows.last))
    operands = (terms, first, where(needed[0], last, 0) if needed else last, rows.table)
    attr = RangedReduce(name, axis, rows.sparsity)
    result = Node("reduce", attr, reduction.shape, reduction.dtype, operands)
    if is_narrow and name in ("max", "min"):
        return where(apply("lt", first, last), result, leaves.constant(identity, source.dtype))
    return result


def topk(dense: TopK, source: Node, k: int, axis: int, largest: bool) -> tuple[Node, Node]:
    """A panel of rows with the same ranges is a dense problem: its own columns, and k of the others."""
    identity = _identity("max" if largest else "min", source.dtype)
    found, worst = masking.without_mask(source, axis, identity), leaves.constant(identity, source.dtype)
    if found is None or None in found[0].axes or not k:
        return dense(source, k, axis, largest)
    mask, keys = found
    pair = [*(each for each in mask.axes if each != axis), axis]
    keys = views.move(keys, pair, [-2, -1])
    *batch, _, length = keys.shape
    rows = _Rows.of(Mask(mask.node, (0, 1) if mask.axes[1] == axis else (1, 0)), 1, 2)
    (start, panels), height, dtype = rows.of_panels(), rows.sparsity.panel_height, rows.first.dtype

    def picked(value: Node, shape: Sequence[int], *indices: int | Node) -> Node:
        return gathers.pick(value, (*batch, *shape), dict(enumerate(indices, len(batch))), "clamp")

    place = panels.positions(min(rows.sparsity.longest + k, length), 2)
    row = apply("add", start, panels.positions(height, 1))
    is_own, column = panels.candidate(place, k)
    own = where(is_own, picked(keys, (*row.shape[:2], place.shape[2]), row, column), worst)
    among_panels = views.subscript(rows.rows, [slice(None), None, PLACE])
    slot = [apply(op, among_panels, leaves.constant(height, dtype)) for op in ("quotient", "fmod")]
    values, places = (
        picked(each, (rows.first.shape[0], k), *slot, len(batch) + 1)
        for each in dense(own, k, len(batch) + 2, largest)
    )
    has_terms = apply("lt", rows.first, rows.last)
    places = where(has_terms, cast(places, dtype), rows.positions(k, 1))
    columns = where(*rows.candidate(places, k), places)
    results = where(has_terms, values, worst), cast(columns, torch.int64)
    return views.move(results[0], [-2, -1], pair), views.move(results[1], [-2, -1], pair)
