"""Block masks in the compiler's steps.

Where a reduction's terms count for nothing outside a mask, the mask becomes the bounds of its loop. Anywhere
else it is a binary search of its row's ranges.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from codegen import dtypes
from codegen.formula import SHORT_AXIS, Sparsity
from codegen.ranges import BEFORE, START, STOP
from lazyops import _gathers, _leaves, _views
from lazyops._derived import Interner, rewritten
from lazyops._elementwise import apply, cast, where
from lazyops._expansion import masking
from lazyops._expansion.masking import Mask
from lazyops._graph import Node, walk

# A reduction over ranges is always stored, so its result may have no more elements than this many times the
# data's, plus a few million.
STORED_RATIO, STORED_SPARE = 16, 2**22

TopK = Callable[[Node, int, int, bool], tuple[Node, Node]]


class _Rows(NamedTuple):
    """The ranges of each row, along one axis of a value. Everything here has that value's rank."""

    first: Node
    last: Node
    columns: Node
    table: Node
    sparsity: Sparsity

    @staticmethod
    def of(mask: Mask, axis: int, rank: int) -> _Rows:
        side = int(mask.axes[1] != axis)
        (rows, table), across = mask.node.operands[2 * side :][:2], mask.axes[side]
        shape = [rows.shape[0] if k == across else 1 for k in range(rank)]
        row = (0, () if across is None else ((across, 1),))
        first, last, columns = (_views.view(rows, shape, [row, (column, ())]) for column in range(3))
        return _Rows(first, last, columns, table, mask.node.attr[side])

    def _at(self, entry: Node, column: int) -> Node:
        values = _views.subscript(self.table, [slice(None), column])
        return _gathers.pick(values, entry.shape, {0: entry}, "clamp")

    def _last_entry(self, is_reached: Callable[[Node], Node]) -> Node:
        """The last range that is reached, or else the first."""
        entry = self.first
        for level in reversed(range(self.sparsity.most_ranges.bit_length() - 1)):
            later = apply("add", entry, _leaves.constant(2**level, entry.dtype))
            entry = where(apply("and", apply("lt", later, self.last), is_reached(later)), later, entry)
        return entry

    def contain(self, column: Node) -> Node:
        entry = self._last_entry(lambda later: apply("le", self._at(later, START), column))
        inside = apply("le", self._at(entry, START), column), apply("lt", column, self._at(entry, STOP))
        return apply("and", apply("lt", entry, self.last), apply("and", *inside))

    def kept(self, place: Node) -> Node:
        """The column that has so many of the row's own before it."""
        entry = self._last_entry(lambda later: apply("le", self._at(later, BEFORE), place))
        return apply("add", self._skipped(entry), place)

    def left_out(self, place: Node) -> Node:
        """The column that has so many of the others before it."""
        entry = self._last_entry(lambda later: apply("le", self._skipped(later), place))
        is_past = apply("and", apply("lt", entry, self.last), apply("le", self._skipped(entry), place))
        return apply(
            "add", place, where(is_past, apply("sub", self._at(entry, STOP), self._skipped(entry)), 0)
        )

    def _skipped(self, entry: Node) -> Node:
        return apply("sub", self._at(entry, START), self._at(entry, BEFORE))

    def positions(self, length: int, axis: int) -> Node:
        return cast(_leaves.positions(length, axis, len(self.first.shape)), self.first.dtype)

    def mask(self, length: int, axis: int) -> Node:
        return self.contain(self.positions(length, axis))


def _searched(blocks: Node) -> Node:
    return _views.broadcast_to(_Rows.of(Mask(blocks, (0, 1)), 1, 2).mask(blocks.shape[1], 1), blocks.shape)


def spelled(roots: Sequence[Node], data_elements: int) -> list[Node]:
    """The roots have no other kinds of node that the compiler lacks."""
    roots = rewritten(
        Interner()(roots), lambda x: _restricted(x, data_elements) if x.kind == "reduce" else x, {}
    )
    return rewritten(roots, lambda x: _searched(x) if x.kind == "blocks" else x, {})


def _identity(name: str, dtype: torch.dtype) -> float:
    if name in ("sum", "prod") or dtype is torch.bool:
        return int(name == "prod" or name.endswith("min"))
    return dtypes.highest(dtype) if name.endswith("min") else dtypes.lowest(dtype)


def _restricted(reduction: Node, data_elements: int) -> Node:
    (name, axis), (source, *needed) = reduction.attr, reduction.operands
    identity = _identity(name, source.dtype)
    found = masking.without_mask(source, axis, identity)
    if found is None:
        return reduction
    mask, terms = found
    rows = _Rows.of(mask, axis, len(source.shape))
    # These are compared as int32, so the loop starts from a value beyond their own.
    is_narrow = not source.dtype.is_floating_point and source.dtype.itemsize < 4
    if (
        source.shape[axis] <= SHORT_AXIS
        or reduction.numel > STORED_RATIO * data_elements + STORED_SPARE
        or any(node.kind == "scan" for node in walk([terms]))  # it would need the terms that are skipped
        or (is_narrow and "arg" in name)
    ):
        masked = where(rows.mask(source.shape[axis], axis), terms, _leaves.constant(identity, source.dtype))
        return reduction.over([masked, *needed])
    first, last = (_views.squeeze(each, axis) for each in (rows.first, rows.last))
    operands = (terms, first, where(needed[0], last, 0) if needed else last, rows.table)
    result = Node("reduce", (name, axis, rows.sparsity), reduction.shape, reduction.dtype, operands)
    if is_narrow and name in ("max", "min"):
        return where(apply("lt", first, last), result, _leaves.constant(identity, source.dtype))
    return result


def topk(dense: TopK, source: Node, k: int, axis: int, largest: bool) -> tuple[Node, Node]:
    """Each row's own columns are moved to the front, and k of the others after them."""
    worst = _identity("max" if largest else "min", source.dtype)
    found = masking.without_mask(source, axis, worst)
    if found is None:
        return dense(source, k, axis, largest)
    mask, keys = found
    rows = _Rows.of(mask, axis, len(source.shape))
    place = rows.positions(min(rows.sparsity.longest + k, source.shape[axis]), axis)
    own = _gathers.at_positions(keys, axis, rows.kept(place))
    values, places = dense(
        where(apply("lt", place, rows.columns), own, _leaves.constant(worst, source.dtype)), k, axis, largest
    )
    places = cast(places, place.dtype)
    others = rows.left_out(apply("sub", places, rows.columns))
    return values, cast(where(apply("lt", places, rows.columns), rows.kept(places), others), torch.int64)
