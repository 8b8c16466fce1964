"""Block masks in the compiler's steps.

Where a reduction's terms count for nothing outside a mask, the mask becomes the bounds of its loop. Anywhere
else it is a binary search of its row's ranges, and skips tiles as any other mask does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import (
    BEFORE,
    RANKED_TERMS,
    SHORT_AXIS,
    START,
    STOP,
    RangedReduce,
    Reduce,
    Selection,
    Sparsity,
    dtypes,
)
from lazyops._expansion import masking
from lazyops._expansion.masking import Mask
from lazyops._expansion.selection import inner_length
from lazyops._graph import Blocks, Node, gathers, leaves, views, walk
from lazyops._graph.blocks import FIRST, LAST, PANEL_START, PLACE
from lazyops._graph.derived import Interner, rewritten
from lazyops._graph.elementwise import alias, apply, cast, where, widened

# A reduction over ranges is always stored, so its result may have no more elements than this many times the
# data's, plus a few million.
STORED_RATIO, STORED_SPARE = 16, 2**22

TopK = Callable[[Node, int, int, bool], tuple[Node, Node]]


@dataclass(frozen=True)
class Limits:
    """When each row lists its best terms as it meets them."""

    # A longer list of keys and positions would not fit in a thread's registers.
    list_bytes: int = 576
    # A row's terms are not split, so it takes many rows, or few terms, to fill the device.
    many_rows: int = 2**13
    few_terms: int = 2**14
    # Long vectors lose the tensor cores. Those pay beyond so many terms for each group that is read again,
    # and each step of the search for its members.
    terms_per_group: int = 512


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


def topk(
    dense: TopK, limits: Limits | None, data_elements: int, source: Node, k: int, axis: int, largest: bool
) -> tuple[Node, Node]:
    """It takes a panel of rows with the same ranges at a time. Without `limits`, no row keeps a list."""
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
    row, has_terms = apply("add", start, panels.positions(height, 1)), apply("lt", rows.first, rows.last)
    among_panels = views.subscript(rows.rows, [slice(None), None, PLACE])
    slot = [apply(op, among_panels, leaves.constant(height, dtype)) for op in ("quotient", "fmod")]

    def picked(value: Node, shape: Sequence[int], *indices: int | Node) -> Node:
        return gathers.pick(value, (*batch, *shape), dict(enumerate(indices, len(batch))), "clamp")

    def by_row(results: Sequence[Node]) -> list[Node]:
        values, indices = (picked(x, (rows.first.shape[0], k), *slot, len(batch) + 1) for x in results)
        return [where(has_terms, values, worst), where(has_terms, cast(indices, dtype), rows.positions(k, 1))]

    if limits and _can_list(keys, k, rows, data_elements, limits):
        terms = picked(keys, (*row.shape[:2], length), row, len(batch) + 2)
        values, columns = by_row(_listed(terms, row, panels, k, largest))
    else:  # a dense problem: the panel's own columns, and k of the others
        place = panels.positions(min(rows.sparsity.longest + k, length), 2)
        is_own, column = panels.candidate(place, k)
        own = where(is_own, picked(keys, (*row.shape[:2], place.shape[2]), row, column), worst)
        values, places = by_row(dense(own, k, len(batch) + 2, largest))
        columns = where(*rows.candidate(places, k), places)
    return views.move(values, [-2, -1], pair), views.move(cast(columns, torch.int64), [-2, -1], pair)


def _can_list(keys: Node, k: int, rows: _Rows, data_elements: int, limits: Limits) -> bool:
    sparsity, count = rows.sparsity, math.prod(keys.shape[:-1])
    # The tensor cores keep a few groups more than k.
    worth_groups = limits.terms_per_group * (k + 3) * sparsity.most_ranges.bit_length()
    return (
        keys.dtype.is_floating_point
        and keys.shape[-1] >= RANKED_TERMS
        and k * (dtypes.computed_in(keys.dtype).itemsize + rows.first.dtype.itemsize) <= limits.list_bytes
        and count <= data_elements + STORED_SPARE // k
        and sparsity.panel_height > 1
        and (count >= limits.many_rows or sparsity.longest <= limits.few_terms)
        and (sparsity.longest <= worth_groups or not inner_length(keys))
        and not any(node.kind == "scan" for node in walk([keys]))
    )


def _listed(keys: Node, row: Node, panels: _Rows, k: int, largest: bool) -> tuple[Node, Node]:
    """Rows beyond the end of a panel's block get no ranges, so that their tiles do nothing."""
    is_inside = apply("eq", _looked_up(panels.rows, row, FIRST), panels.first)
    ends = (views.squeeze(each, 2) for each in (panels.first, where(is_inside, panels.last, panels.first)))
    operands = (wide := widened(keys), *ends, panels.table)
    attr, shape = Selection(largest, k, width=1, sparsity=panels.sparsity), (*keys.shape[:-1], k)
    values, columns = (Node("select", attr, shape, dtype, operands) for dtype in (wide.dtype, row.dtype))
    return alias(values, keys.dtype), columns
