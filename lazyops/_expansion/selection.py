"""Top-k in linear memory.

The axis is cut into groups, and one pass finds the best value of each. The k best elements lie in the k best
groups, so only those are cut into smaller groups and looked at again, until a group is one element.
"""

from __future__ import annotations

import math

import torch

from codegen import dtypes
from codegen.program import ceil_div, next_power_of_two
from lazyops import _gathers, _leaves, _reductions, _shaping, _views
from lazyops._elementwise import alias, apply, cast, isnan, truth, where, widened
from lazyops._expansion import rearrangements
from lazyops._graph import Node

# How many groups one group is cut into: as many as keep the table of their values within `TABLE_BYTES`.
FANOUTS = (32, 16, 8, 4)
TABLE_BYTES = 24 * 2**20


def topk(source: Node, k: int, axis: int, largest: bool, data_elements: int) -> tuple[Node, Node]:
    shape = (*source.shape[:axis], k, *source.shape[axis + 1 :])
    if not math.prod(shape):
        return _leaves.filled(shape, 0, source.dtype), _leaves.filled(shape, 0, torch.int64)
    keys = _views.move(cast(source, torch.int32) if source.dtype is torch.bool else widened(source), axis, -1)
    fanouts = [each for each in FANOUTS if math.prod(shape) * each * keys.dtype.itemsize <= TABLE_BYTES]
    if fanouts or math.prod(shape) <= data_elements:
        values, positions = _by_groups(keys, k, largest, max(fanouts, default=FANOUTS[-1]))
    else:
        values, positions = _one_by_one(keys, k, largest)
    values = truth(values) if source.dtype is torch.bool else alias(values, source.dtype)
    return _views.move(values, -1, axis), _views.move(positions, -1, axis)


def _worst(keys: Node, largest: bool) -> float:
    """As in a sort, NaN is the largest value."""
    if largest:
        return dtypes.lowest(keys.dtype)
    return math.nan if keys.dtype.is_floating_point else dtypes.highest(keys.dtype)


def _best(keys: Node, largest: bool) -> Node:
    name = "max" if largest else "nanmin" if keys.dtype.is_floating_point else "min"
    return _reductions.reduce(name, keys, len(keys.shape) - 1, keys.dtype)


def _first_in_order(keys: Node, k: int, descending: bool) -> Node:
    if keys.dtype.is_floating_point:  # a radix sort tells apart the signs of zeros and NaNs
        keys = where(isnan(keys), math.nan, apply("add", keys, 0.0))
    else:
        keys = alias(keys, keys.dtype)
    return Node("sort", descending, (*keys.shape[:-1], k), torch.int64, (keys,))


def _taken(table: Node, positions: Node) -> Node:
    return _gathers.at_positions(table, len(table.shape) - 1, positions)


def _scaled(positions: Node, factor: int) -> Node:
    return positions if factor == 1 else apply("mul", positions, _leaves.size(factor, positions.dtype))


def _by_groups(keys: Node, k: int, largest: bool, fanout: int) -> tuple[Node, Node]:
    *rows, length = keys.shape
    width = next_power_of_two(ceil_div(length, k * fanout))
    dtype = torch.int32 if length < 2**30 else torch.int64
    starts = _scaled(
        cast(_leaves.positions(ceil_div(length, width), len(rows), len(keys.shape)), dtype), width
    )
    table = keys if width == 1 else _group_values(keys, starts, width, largest)
    while True:
        order = _first_in_order(table, k, largest)
        every_start = _views.broadcast_to(starts, table.shape)
        if width == 1:
            return _taken(order.operands[0], order), cast(_taken(every_start, order), torch.int64)
        # In order of position, so that the next sort gives a tie to the lowest.
        chosen = _taken(every_start, order)
        ascending = _first_in_order(chosen, k, descending=False)
        chosen = _taken(ascending.operands[0], ascending)
        parts = min(fanout, width)
        width //= parts
        starts = apply("add", _views.unsqueeze(chosen, -1), _scaled(cast(_leaves.iota(parts), dtype), width))
        starts = _flat(starts)
        inside = apply("lt", starts, _leaves.size(length, dtype))
        table = where(inside, _group_values(keys, starts, width, largest), _worst(keys, largest))


def _flat(starts: Node) -> Node:
    return (
        rearrangements.spelled(merged)
        if (merged := _shaping.flatten(starts, -2)).kind == "reshape"
        else merged
    )


def _group_values(keys: Node, starts: Node, width: int, largest: bool) -> Node:
    """A group that overhangs the axis repeats its last element."""
    *rows, _ = keys.shape
    members = apply("add", _views.unsqueeze(starts, -1), cast(_leaves.iota(width), starts.dtype))
    places: dict[int, int | Node] = {**{axis: axis for axis in range(len(rows))}, len(rows): members}
    return _best(_gathers.pick(keys, (*rows, starts.shape[-1], width), places, "clamp"), largest)


def _one_by_one(keys: Node, k: int, largest: bool) -> tuple[Node, Node]:
    """For a result that is too large to store: two passes for each of its elements, and no table."""
    last = len(keys.shape) - 1
    position, place = _leaves.iota(keys.shape[-1]), _leaves.iota(k)
    left = _leaves.constant(True, torch.bool)
    found: list[tuple[Node, Node]] = []
    for _ in range(k):
        value = _views.unsqueeze(_best(where(left, keys, _worst(keys, largest)), largest), -1)
        same = apply("or", apply("eq", keys, value), apply("and", isnan(keys), isnan(value)))
        index = _views.unsqueeze(
            _reductions.reduce("argmax", apply("and", left, same), last, torch.int64), -1
        )
        left = apply("and", left, apply("ne", position, index))
        found.append((value, index))
    values, indices = found[0]
    for rank, (value, index) in enumerate(found[1:], 1):
        values, indices = (
            where(apply("eq", place, rank), value, values),
            where(apply("eq", place, rank), index, indices),
        )
    return values, indices
