"""The k-th smallest of all pairs, by a radix selection: each pass counts one digit of the values' keys.

A pass takes only the keys that start with the digits found so far, so after the first, few terms count.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import PRIVATE_BYTES, SHORT_AXIS, ceil_div, next_power_of_two
from lazyops._graph import Node, flattening, gathers, keys, leaves, reductions, scans, shaping, views
from lazyops._graph.elementwise import apply, cast, detached, proxied, where, widened
from lazyops._graph.keys import with_number
from lazyops._graph.nodes import device_of
from lazyops._graph.scatters import Places

# A digit has so many bits, or fewer if all the rows and ranks would otherwise have more counters than this.
MIN_BITS, MAX_BITS, MAX_COUNTERS = 4, 16, 2**18
# More rows than a short axis has are taken if each is a flattened table of pairs.
MAX_ROWS, MIN_FLATTENED = 256, 2**16


class Rows(NamedTuple):
    """Values whose first axes number the rows. All the others hold a row's elements, in order."""

    values: Node
    axes: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[: self.axes]


def rows_of(source: Node, axis: int | None) -> Rows | None:
    """Along an axis, or of all elements. None for many rows, which are better taken one by one."""
    if axis is None or not source.shape:
        return Rows(flattening.all_unflattened([views.with_rank(source, len(source.shape) or 1)])[0], 0)
    last = len(source.shape) - 1
    (values,), lengths = flattening.unflattened(
        [source if axis == last else views.move(source, axis, last)], last
    )
    count = math.prod(values.shape[:last])
    if count > SHORT_AXIS and not (lengths[1:] and count <= MAX_ROWS and source.shape[axis] >= MIN_FLATTENED):
        return None
    return Rows(values, last)


def _bits_for(rows: Rows, ranks: int) -> int:
    """On a GPU, more passes cost less than counters that shared memory cannot hold."""
    counters = MAX_COUNTERS // max(math.prod(rows.shape), 1)
    if device_of(rows.values).type == "cuda":
        counters = min(counters, PRIVATE_BYTES // 4)
    return min(max((counters // next_power_of_two(ranks)).bit_length() - 1, MIN_BITS), MAX_BITS)


def _shifted(key: Node, bits: int) -> Node:
    return with_number("bitwise_right_shift", key, bits) if bits else key


def _bin_of(counts: Node, rank: Node) -> tuple[Node, Node]:
    """Along the last axis, the bin of the element of this rank, and its rank within that bin."""
    last = len(counts.shape) - 1
    is_before = apply("le", scans.cumulative(counts, "sum", last), views.unsqueeze(rank, -1))
    found = apply("minimum", reductions.total(is_before, [last]), leaves.size(counts.shape[last] - 1))
    return found, apply("sub", rank, reductions.total(where(is_before, counts, 0), [last]))


def _count_at(counts: Node, digit: Node) -> Node:
    """As a sum, which a backward pass is handed. For a gather it would count the pairs again."""
    own = where(apply("eq", leaves.iota(counts.shape[-1]), digit), counts, 0)
    return reductions.total(own, [len(own.shape) - 1])


class Found(NamedTuple):
    """For each row and rank: a key, how many elements have it, and which of those has the rank."""

    key: Node
    ties: Node
    among_ties: Node


class Selection:
    """Ranks count from 0, with NaN last. They and all results have an axis of their own after the rows'."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._keys, self._bits = rows, keys.of(rows.values), keys.bits_of(rows.values.dtype)
        high, low, of_nan = self._bits
        self._width = width = min(max(_bits_for(rows, 1), of_nan), high - low)
        self._digits = cast(
            with_number("add", _shifted(self._keys, high - width), 2 ** (width - 1)), torch.int32
        )
        self._counts = views.unsqueeze(self._places([2**width], self._digits).counts(), -2)
        # From the counts and not from the shape, so that a mask may leave out any terms.
        self.length = reductions.total(self._counts, [rows.axes + 1])
        self.nans = leaves.constant(0, torch.int64)
        if of_nan:
            self.nans = _count_at(self._counts, leaves.size(2**width - 1))
        self.numbers = apply("sub", self.length, self.nans)

    def _places(self, lengths: list[int], *indices: Node, terms: tuple[int, ...] | None = None) -> Places:
        """In a table for each row."""
        targets = (*range(self._rows.axes), *indices)
        return Places((*self._rows.shape, *lengths), targets, terms or self._keys.shape)

    def _beside_terms(self, value: Node) -> Node:
        """For one rank."""
        ones = [1] * (len(self._keys.shape) - self._rows.axes)
        return shaping.reshape(value, (*self._rows.shape, *ones) if self._rows.axes else ())

    def find(self, ranks: Node) -> Found:
        shape, (high, low, _) = (*self._rows.shape, ranks.shape[-1]), self._bits
        width, shift, counts, digits = self._width, high - self._width, self._counts, self._digits
        passes = ceil_div(shift - low, _bits_for(self._rows, shape[-1]))
        ranks, prefix = views.broadcast_to(ranks, shape), leaves.constant(0, self._keys.dtype)
        # Ranks with the same digits so far share their counters. A term of no rank has the slot -1.
        slots = own_slots = leaves.constant(0, torch.int32)
        for left in range(passes, -1, -1):
            digit, ranks = _bin_of(counts, ranks)
            ties = _count_at(counts, views.unsqueeze(digit, -1))
            prefix = apply("add", with_number("bitwise_left_shift", prefix, width), cast(digit, prefix.dtype))
            prefix = with_number("sub", prefix, 2 ** (width - 1)) if left == passes else prefix
            if not left:
                break
            if shape[-1] == 1:
                matches = apply("eq", _shifted(self._keys, shift), self._beside_terms(prefix))
            else:
                lengths = [1 if left == passes else shape[-1], 2**width]
                own = self._places(lengths, own_slots, digit, terms=shape)
                table = with_number("sub", own.largest(_from_one(shape[-1])), 1)
                later = self._places(lengths, slots, digits).read(table)
                slots, own_slots = where(with_number("lt", slots, 0), slots, later), own.read(table)
                matches = with_number("ge", slots, 0)
            width = ceil_div(shift - low, left)
            shift -= width
            digits = cast(with_number("and", _shifted(self._keys, shift), 2**width - 1), torch.int32)
            counts = self._next_counts(shape, width, (slots, own_slots), digits, matches, ties)
        return Found(with_number("bitwise_left_shift", prefix, low), ties, ranks)

    def _next_counts(
        self,
        shape: tuple[int, ...],
        width: int,
        slots: tuple[Node, Node],
        digits: Node,
        matches: Node,
        ties: Node,
    ) -> Node:
        """Tied values are mostly round, as integers are. So the digit 0 is counted as what is left over."""
        places = self._places([shape[-1], 2**width], slots[0], digits)
        counts = places.total(apply("and", matches, with_number("ne", digits, 0)))
        if shape[-1] > 1:
            counts = gathers.at_positions(counts, len(shape) - 1, views.unsqueeze(slots[1], -1))
        rest = views.unsqueeze(apply("sub", ties, reductions.total(counts, [len(shape)])), -1)
        return where(with_number("eq", leaves.iota(2**width), 0), rest, counts)

    def _with_gradient(self, found: Found, surrogate: Callable[[], Node]) -> Node:
        value = keys.value_of(found.key, self._rows.values.dtype)
        return proxied(detached(value), surrogate()) if value.dtype.is_floating_point else value

    def shared(self, rank: Node) -> Node:
        """The value of one rank. The elements that have it share the gradient."""
        found, (values, axes) = self.find(rank), self._rows

        def mean_of_ties() -> Node:
            ties = where(apply("eq", self._keys, self._beside_terms(found.key)), widened(values), 0)
            total = views.unsqueeze(reductions.total(ties, range(axes, len(values.shape))), -1)
            return apply("div", total, cast(found.ties, total.dtype))

        return self._with_gradient(found, mean_of_ties)

    def picked(self, ranks: Node, stable: bool = False) -> tuple[Node, Node]:
        """The values, and the positions that get their gradients: the first ties, or a stable sort's."""
        found, (values, axes) = self.find(ranks), self._rows
        rank, within, position = len(values.shape) + 1, found.among_ties, leaves.constant(0, torch.int64)
        wanted = views.place(found.key, range(axes + 1), rank)
        ties, coordinates = apply("eq", views.unsqueeze(self._keys, axes), wanted), dict[int, int | Node]()
        # Find the slice along the first axis, then look inside that slice alone.
        for axis in range(axes, len(values.shape)):
            own = len(ties.shape)
            per_slice = reductions.total(ties, range(axes + 2, own))
            if stable:
                here, within = _bin_of(per_slice, within)
            else:
                here = reductions.reduce(
                    "argmax", with_number("minimum", per_slice, 1), axes + 1, torch.int64
                )
            ties = gathers.at_positions(ties, axes + 1, views.place(here, range(axes + 1), own))
            ties, coordinates[axis] = views.squeeze(ties, axes + 1), here
            position = apply("add", apply("mul", position, leaves.size(values.shape[axis])), here)
        element = gathers.pick(values, position.shape, coordinates, "clamp")
        return self._with_gradient(found, lambda: element), position


def _from_one(count: int) -> Node:
    return with_number("add", leaves.narrow_positions(count, 0, 1), 1)


def median_rank(selection: Selection, skips_nan: bool) -> Node:
    """The lower of the two middle ones, or else the first NaN."""
    middle = _shifted(with_number("maximum", with_number("sub", selection.numbers, 1), 0), 1)
    return middle if skips_nan else where(with_number("gt", selection.nans, 0), selection.numbers, middle)


def quantiles(rows: Rows, q: Node, interpolation: str, skips_nan: bool) -> Node:
    """For each row, those of a vector of shares."""
    selection, dtype = Selection(rows), rows.values.dtype
    last = with_number("maximum", with_number("sub", selection.numbers, 1), 0)
    # torch rounds the rank to the values' dtype, and refuses more elements than float32 can number.
    exact = apply("mul", cast(q, torch.float64), cast(last, torch.float64))
    ranks = where(with_number("lt", last, 2**24), cast(cast(exact, dtype), torch.float64), exact)
    if not skips_nan:
        of_nan = cast(with_number("sub", selection.length, 1), torch.float64)
        ranks = where(with_number("gt", selection.nans, 0), of_nan, ranks)
    if rounding := {"lower": "floor", "higher": "ceil", "nearest": "round"}.get(interpolation):
        return selection.picked(cast(apply(rounding, ranks), torch.int64))[0]
    below, above = apply("floor", ranks), apply("ceil", ranks)
    both = selection.picked(cast(shaping.cat([below, above], -1), torch.int64))[0]
    start, end = (views.narrow(both, -1, first, q.numel) for first in (0, q.numel))
    weight = (
        leaves.constant(0.5, dtype)
        if interpolation == "midpoint"
        else cast(apply("sub", ranks, below), dtype)
    )
    # From the nearer end, so that both ends are exact.
    gap = apply("sub", end, start)
    from_end = apply("sub", end, apply("mul", gap, apply("sub", leaves.constant(1, dtype), weight)))
    return where(apply("lt", weight, 0.5), apply("add", start, apply("mul", weight, gap)), from_end)
