"""Histograms, and the search for each value's bin. Values on an edge go where torch puts them."""

from __future__ import annotations

import torch

from lazyops._errors import DTypeError, ShapeError
from lazyops._graph import Node, gathers, leaves, reductions, scatters, views
from lazyops._graph.elementwise import apply, cast, describe, result_dtype, rounded, where, widened
from lazyops._graph.keys import with_number


def searched(name: str, sequence: Node, values: Node, right: bool) -> Node:
    """In int32, if it fits. It halves the range as torch does, which decides where NaN goes."""
    if not sequence.shape:
        raise ShapeError(f"{name}: the sorted sequence needs a dimension")
    if sequence.shape[1:] and (sequence.shape[:-1] != values.shape[:-1] or not values.shape):
        raise ShapeError(
            f"{name}: the sorted sequence {sequence.shape} must be a vector, "
            f"or differ from the values {values.shape} only in the last dimension"
        )
    if (dtype := result_dtype([sequence, values])) is torch.bool:
        raise DTypeError(f"{name}: it needs numbers, but got {describe([sequence, values])}")
    sequence, values = (rounded(cast(each, dtype)) for each in (sequence, values))
    length, rank = sequence.shape[-1], len(sequence.shape)
    kind = torch.int32 if length < 2**30 else torch.int64
    low, high = leaves.constant(0, kind), leaves.size(length, kind)
    for _ in range(length.bit_length()):
        middle = with_number("bitwise_right_shift", apply("add", low, high), 1)
        if rank == 1:
            pivot = gathers.pick(sequence, middle.shape, {0: middle}, "clamp")
        else:
            pivot = gathers.at_positions(sequence, rank - 1, views.with_rank(middle, rank))
        is_before = apply("gt" if right else "ge", pivot, values)
        after = apply("minimum", with_number("add", middle, 1), high)
        low, high = where(is_before, low, after), where(is_before, middle, high)
    if length > 1:  # so that intervals know the result for values that are far away
        is_beyond = apply(
            "gt",
            values,
            views.narrow(sequence, -1, length - 1, 1) if rank > 1 else views.subscript(sequence, [-1]),
        )
        low = where(is_beyond, leaves.size(length, kind), low)
    return views.broadcast_to(low, values.shape)


def counted(index: Node, bins: int, weights: Node | None = None, inside: Node | None = None) -> Node:
    """Each bin's count as int64, or its total weight. An index out of range goes to the nearest bin."""
    terms = leaves.constant(True, torch.bool) if inside is None else inside
    terms = terms if weights is None else weights if inside is None else where(inside, weights, 0)
    places, terms = scatters.placed((bins,), [index], views.broadcast_to(terms, index.shape), "clamp")
    return places.total(terms)


def occurrences(index: Node, bins: int, largest: int) -> Node:
    """The largest is often that of all far pairs. It is counted as what is left, so they can be skipped."""
    last = leaves.scalar(largest, index.dtype)
    counts = counted(index, bins, inside=apply("lt", index, last))
    rest = apply("sub", leaves.size(index.numel), reductions.total(counts, [0]))
    return where(apply("eq", leaves.iota(bins), cast(last, torch.int64)), rest, counts)


def _between(values: Node, low: Node, high: Node) -> Node:
    return apply("and", apply("ge", values, low), apply("le", values, high))


def _even_bin(values: Node, bins: int, low: Node, high: Node) -> Node:
    """With torch's operations in torch's order, since each rounds."""
    scaled = apply("mul", apply("sub", values, low), leaves.size(bins, values.dtype))
    quotient = apply("div" if values.dtype.is_floating_point else "quotient", scaled, apply("sub", high, low))
    # Under a rounding, a GPU divides by the reciprocal with the same result.
    return cast(apply("trunc", quotient), torch.int32 if bins < 2**30 else torch.int64)


def histc(source: Node, bins: int, low: float, high: float) -> Node:
    values = widened(rounded(source)) if source.dtype.is_floating_point else cast(source, torch.int64)
    first, last = (leaves.scalar(each, values.dtype) for each in (low, high))
    counts = counted(_even_bin(values, bins, first, last), bins, inside=_between(values, first, last))
    return cast(counts, source.dtype)


def histogram(values: Node, edges: Node, are_even: bool, weights: Node | None, density: bool) -> Node:
    bins = edges.numel - 1
    low, high = (views.subscript(edges, [each]) for each in (0, bins))
    if are_even:  # the quotient may be one bin off the stored edges
        guess = apply("minimum", _even_bin(values, bins, low, high), leaves.size(bins - 1, torch.int32))
        left, right = (
            gathers.pick(edges, values.shape, {0: each}, "clamp")
            for each in (guess, with_number("add", guess, 1))
        )
        up, down = (cast(x, guess.dtype) for x in (apply("ge", values, right), apply("lt", values, left)))
        index = apply("add", guess, apply("sub", up, down))
    else:
        index = with_number("sub", searched("histogram", edges, values, right=True), 1)
    totals = cast(counted(index, bins, weights, _between(values, low, high)), values.dtype)
    if not density:
        return totals
    widths = apply("sub", *(views.narrow(edges, 0, start, bins) for start in (1, 0)))
    return apply("div", apply("div", totals, reductions.total(totals, [0])), widths)
