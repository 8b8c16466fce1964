"""Top-k in linear memory.

The axis is cut into groups, and one pass finds the best value of each. The k best elements lie in the k best
groups, so only the members of those are looked at again. Where a mask may leave each row a narrow band, a
table of all groups would be mostly infinities, so that pass keeps only a list of the best.

A few more candidates than k are found with sums in any order, and ranked by sums in sequence.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import MIN_GROUP, SHORT_AXIS, Selection, Sort, ceil_div, dtypes
from lazyops._graph import Node, gathers, leaves, rearrangements, reductions, views, walk
from lazyops._graph.elementwise import alias, apply, cast, isnan, truth, where, widened

SHORT_ROW = 256
# Picoseconds on an H200: to store and select from one entry of a table, and to read a member's short vector.
ENTRY_COST = 10
MEMBER_COST = 4
# For more than these, a selection takes several times as many passes.
FEW_WINNERS = 64
# A longer list of groups would not fit in a thread's registers.
MAX_LISTED = 72
# A list of terms may spill some, as it still saves most pairs.
MAX_NEAREST = 128


class Skipping(NamedTuple):
    """Of a selection: whether a mask may leave each row few terms, and whether only nearby points matter."""

    is_banded: Callable[[Node], bool]
    is_local: Callable[[Node], bool]


@dataclass(frozen=True)
class Limits:
    # A result of this size is stored, however small the inputs are.
    result_bytes: int = 16 * 2**20
    # A table this small is simply sorted, and so is a larger one whose rows are too short for a program each.
    sorted_elements: int = 2**16
    # Where keys have no long inner axis, narrower groups would be unrolled, and slower than none.
    min_width: int = 32
    # Under a band, a row lists its best groups as it goes: from so many rows and terms on, and for long
    # vectors, which then lose the tensor cores, from more terms.
    listing_rows: int = 2**13
    listing_terms: int = 2**14
    listing_vectors: int = 2**16
    # No backend sorts points for fewer.
    local_keys: int = 2**20


def topk(
    source: Node, k: int, axis: int, largest: bool, data_elements: int, limits: Limits, skips: Skipping
) -> tuple[Node, Node]:
    shape = (*source.shape[:axis], k, *source.shape[axis + 1 :])
    if not math.prod(shape):
        return leaves.filled(shape, 0, source.dtype), leaves.filled(shape, 0, torch.int64)
    keys = views.move(cast(source, torch.int32) if source.dtype is torch.bool else widened(source), axis, -1)
    is_stored = math.prod(shape) // k <= data_elements or math.prod(shape) <= limits.result_bytes // 12
    best = _selected(keys, Selection(largest, k, width=1))
    if is_stored and _may_be_local(keys, k, limits) and skips.is_local(best):
        values, positions = _at(keys, best), cast(best, torch.int64)
    elif is_stored:
        values, positions = _by_groups(
            keys, k, largest, source.dtype is torch.bfloat16, limits, skips.is_banded
        )
    else:
        values, positions = _one_by_one(keys, k, largest)
    values = truth(values) if source.dtype is torch.bool else alias(values, source.dtype)
    return views.move(values, -1, axis), views.move(positions, -1, axis)


def _worst(keys: Node, largest: bool) -> float:
    """As in a sort, NaN is the largest value."""
    if largest:
        return dtypes.lowest(keys.dtype)
    return math.nan if keys.dtype.is_floating_point else dtypes.highest(keys.dtype)


def _best(keys: Node, largest: bool) -> Node:
    name = "max" if largest else "nanmin" if keys.dtype.is_floating_point else "min"
    return reductions.reduce(name, keys, len(keys.shape) - 1, keys.dtype)


def _position_dtype(keys: Node) -> torch.dtype:
    """Leaves room for a group to overhang the axis."""
    return torch.int32 if keys.shape[-1] < 2**30 else torch.int64


def _first_in_order(keys: Node, k: int, descending: bool) -> Node:
    if keys.dtype.is_floating_point:  # a radix sort tells apart the signs of zeros and NaNs
        keys = where(isnan(keys), math.nan, apply("add", keys, 0.0))
    else:
        keys = alias(keys, keys.dtype)
    return Node("sort", Sort(descending), (*keys.shape[:-1], k), _position_dtype(keys), (keys,))


def _taken(table: Node, positions: Node) -> Node:
    return gathers.at_positions(table, len(table.shape) - 1, positions)


def inner_length(keys: Node) -> int:
    """How many elements the long reductions take that are repeated for each key."""
    nodes = walk([keys], lambda node: node.operands if node.numel >= keys.numel else ())
    lengths = [n.operands[0].numel // n.numel for n in nodes if n.kind == "reduce" and n.numel >= keys.numel]
    return sum(length for length in lengths if length > SHORT_AXIS)


def _group_width(length: int, k: int, inner: int, narrowest: int) -> int:
    """Wide groups make the first table small, and narrow ones leave few members."""
    entry = ENTRY_COST * (1 if k <= FEW_WINNERS else 3) * (2 if inner else 1)  # a guard reads it too

    def cost(width: int) -> float:
        return length / width * entry + (width > 1) * k * width * (entry + max(inner, MEMBER_COST))

    return min([1, *(narrowest << doublings for doublings in range(16))], key=cost)


def _candidates(table: Node) -> Node:
    """A node that nothing else can share, since it may be approximate, and stored a strip at a time."""
    return Node("map", "candidates", table.shape, table.dtype, (table,))


def _selected(table: Node, selection: Selection) -> Node:
    return Node("select", selection, (*table.shape[:-1], selection.kept), _position_dtype(table), (table,))


def _may_be_local(keys: Node, k: int, limits: Limits) -> bool:
    """Before the compiler is asked, which takes a few milliseconds."""
    is_large = keys.numel >= limits.local_keys and not inner_length(keys)
    return is_large and k <= MAX_NEAREST


def _can_list(keys: Node, kept: int, inner: int, limits: Limits) -> bool:
    *rows, length = keys.shape
    is_large = length >= (limits.listing_vectors if inner else limits.listing_terms)
    is_large &= math.prod(rows) >= limits.listing_rows and length > kept * _listed_width(kept, inner)
    return is_large and keys.dtype.is_floating_point and kept <= MAX_LISTED


def _listed_width(kept: int, inner: int) -> int:
    """To list a group takes a few instructions for each that is kept, and its members are read again."""
    return 16 if kept <= 20 and not inner else 32


def _by_groups(
    keys: Node, k: int, largest: bool, often_ties: bool, limits: Limits, is_banded: Callable[[Node], bool]
) -> tuple[Node, Node]:
    *rows, length = keys.shape
    inner = inner_length(keys)
    # Long sums are approximate until the last sort, and so need room for a few more groups and members.
    spare = 3 + k // (2 if often_ties else 32) if inner and keys.dtype.is_floating_point else 0
    width = _group_width(length, k + spare, inner, MIN_GROUP if inner else limits.min_width)
    groups, dtype = ceil_div(length, width), _position_dtype(keys)
    table, members = keys, None

    def at_members(members: Node) -> Node:
        inside = apply("lt", members, leaves.size(length, dtype))
        return where(inside, _at(keys, members), _worst(keys, largest))

    listed = _listed_width(k + spare, inner)
    best = _selected(keys, Selection(largest, k + spare, spare, width=listed))
    if _can_list(keys, k + spare, inner, limits) and is_banded(best):
        members = rearrangements.reshaped(_members(best, listed), (*rows, (k + spare) * listed))
        table = at_members(members)
    elif (width > 1 or spare) and groups > k + spare:
        if width > 1:
            numbers = cast(leaves.positions(groups, len(rows), len(keys.shape)), dtype)
            table = _best(_at(keys, _members(numbers, width)), largest)
        selection = Selection(largest, k + spare, spare, length if width > 1 else None)
        members = cast(_selected(_candidates(table), selection), dtype)
        if width > 1:
            members = rearrangements.reshaped(_members(members, width), (*rows, (k + spare) * width))
        table = at_members(members)
    is_small = table.numel <= limits.sorted_elements * max(SHORT_ROW // table.shape[-1], 1)
    if table.shape[-1] > 2 * k + spare and not is_small:
        # In order of position, so that the sort gives a tie to the lowest.
        table = _candidates(table)
        chosen = _selected(table, Selection(largest, k + spare, spare))
        members = chosen if members is None else _taken(members, chosen)
        table = at_members(members) if spare else _taken(table, chosen)
    order = _first_in_order(table, k, largest)
    positions = order if members is None else _taken(members, order)
    return _taken(order.operands[0], order), cast(positions, torch.int64)


def _members(groups: Node, width: int) -> Node:
    starts = apply("mul", groups, leaves.size(width, groups.dtype))
    return apply("add", views.unsqueeze(starts, -1), cast(leaves.iota(width), groups.dtype))


def _at(keys: Node, members: Node) -> Node:
    """A group that overhangs the axis repeats its last element."""
    *rows, _ = keys.shape
    return gathers.pick(keys, (*rows, *members.shape[len(rows) :]), {len(rows): members}, "clamp")


def _one_by_one(keys: Node, k: int, largest: bool) -> tuple[Node, Node]:
    """For rows that are pairs themselves: two passes for each of its elements, and no table."""
    last = len(keys.shape) - 1
    position, place = leaves.iota(keys.shape[-1]), leaves.iota(k)
    left = leaves.constant(True, torch.bool)
    found: list[tuple[Node, Node]] = []
    for _ in range(k):
        value = views.unsqueeze(_best(where(left, keys, _worst(keys, largest)), largest), -1)
        same = apply("or", apply("eq", keys, value), apply("and", isnan(keys), isnan(value)))
        index = views.unsqueeze(reductions.reduce("argmax", apply("and", left, same), last, torch.int64), -1)
        left = apply("and", left, apply("ne", position, index))
        found.append((value, index))
    values, indices = found[0]
    for rank, (value, index) in enumerate(found[1:], 1):
        is_here = apply("eq", place, rank)
        values, indices = where(is_here, value, values), where(is_here, index, indices)
    return values, indices
