"""The gradients of views and gathers whose source is small enough to store."""

from __future__ import annotations

import math

import torch

from lazyops._codegen.vocabulary import Coordinate, Gather, Scatter, ceil_div
from lazyops._gradients.cotangent import Cotangent
from lazyops._graph import Node, gathers, leaves, reductions, views
from lazyops._graph.elementwise import Operand, apply, cast, chained, truth, where
from lazyops._graph.rearrangements import integer
from lazyops._graph.views import moving_terms


def _whole_axes(view: Node) -> dict[int, tuple[int, int]]:
    """The source axes that one axis of the view runs through, alone and completely, with its step."""
    coordinates, shape = moving_terms(view), view.operands[0].shape
    uses = [axis for _, terms in coordinates for axis, _ in terms]
    return {
        own: terms[0]
        for own, (_, terms) in enumerate(coordinates)
        if len(terms) == 1 and uses.count(terms[0][0]) == 1 and view.shape[terms[0][0]] == shape[own]
    }


def covers_source(view: Node) -> bool:
    """Whether it only permutes, flips and repeats."""
    return len(_whole_axes(view)) == sum(size > 1 for size in view.operands[0].shape)


def of_view(view: Node, gradient: Cotangent) -> Cotangent:
    shape, whole = view.operands[0].shape, _whole_axes(view)
    used = {axis for _, terms in moving_terms(view) for axis, _ in terms}
    gradient = gradient.summed([axis for axis in range(len(view.shape)) if axis not in used])
    if not covers_source(view):
        return Cotangent.of(padded(view, gradient.dense(), background=0), shape)

    def moved_back(value: Node) -> Node:
        sizes = [1] * len(shape)
        coordinates = [views.FIRST] * len(view.shape)
        for own, (axis, step) in whole.items():
            sizes[own] = value.shape[axis]
            coordinates[axis] = Coordinate(0 if step > 0 else sizes[own] - 1, ((own, step),))
        return views.view(value, sizes, coordinates)

    return gradient.viewed(shape, moved_back)


def summed_axes(view: Node) -> dict[int, int]:
    """The axes along which windows overlap. Of those in one coordinate, the longest is solved for.

    Each has a period: if windows start h apart, only every h-th place in them can hold a given element.
    """
    solved: set[int] = set()
    periods: dict[int, int] = {}
    for _, terms in moving_terms(view):
        steps = dict(terms)
        unknown = sorted(steps.keys() - solved - periods.keys(), key=view.shape.__getitem__)
        periods |= dict.fromkeys(unknown[:-1], 1)
        solved.update(unknown[-1:])
        within = next((axis for axis in unknown[:-1] if steps[axis] == 1), None)
        if within is not None:
            periods[within] = max(steps[unknown[-1]], 1)
    return periods


def _loop_lengths(view: Node) -> dict[int, int]:
    """By summed axis. The longest comes first, as the outer loop is the one that a schedule can split."""
    lengths = {axis: ceil_div(view.shape[axis], period) for axis, period in summed_axes(view).items()}
    return dict(sorted(lengths.items(), key=lambda item: -item[1]))


def padded(view: Node, values: Node, background: Operand) -> Node:
    """Values of the view's shape, at their places in the source's, and summed where windows overlap.

    Each element of the source looks for those of the view that show it, so no two writes meet.
    """
    periods, lengths, source_shape = summed_axes(view), _loop_lengths(view), view.operands[0].shape
    shape = (*source_shape, *lengths.values())
    dtype = torch.int32 if max(shape, default=0) < 2**30 else torch.int64
    positions = [leaves.positions(size, axis, len(shape)) for axis, size in enumerate(shape)]
    counters = dict(zip(lengths, positions[len(source_shape) :], strict=True))
    known = {axis: counters[axis] for axis, period in periods.items() if period == 1}
    followed = {axis: own for own, (axis, step) in _whole_axes(view).items() if step == 1}
    conditions, zero = [], integer(0, dtype)

    def plus(value: Node, steps: Node, step: int) -> Node:
        return apply("add", value, apply("mul", cast(steps, dtype), integer(step, dtype)))

    for own, (offset, terms) in enumerate(moving_terms(view)):
        if own in followed.values():
            continue
        rest = apply("sub", cast(positions[own], dtype), leaves.size(offset, dtype))
        unknown = {axis: step for axis, step in terms if axis not in known}
        for axis, step in terms:
            if axis in known:
                rest = plus(rest, known[axis], -step)
        if not unknown:
            conditions.append(apply("eq", rest, zero))
            continue
        ((solved, step),) = (term for term in unknown.items() if term[0] not in periods)
        known[solved] = apply("mul" if abs(step) == 1 else "quotient", rest, integer(step, dtype))
        remainder = plus(rest, known[solved], -step)
        if len(unknown) > 1:
            (within,) = unknown.keys() - {solved}
            known[within] = plus(remainder, counters[within], step)
            known[solved] = plus(known[solved], counters[within], -1)
        elif abs(step) > 1:
            conditions.append(apply("eq", remainder, zero))
        for axis in unknown:
            length = leaves.size(view.shape[axis], dtype)
            conditions += [apply("ge", known[axis], zero), apply("lt", known[axis], length)]
    places = {axis: known.get(axis, followed.get(axis, zero)) for axis in range(len(view.shape))}
    shown = chained("and", conditions or [truth(True)])
    found = where(shown, gathers.pick(values, shape, places, "clamp"), background)
    return reductions.nested("sum", found, range(len(source_shape), len(shape)), found.dtype)


def padding_cost(view: Node) -> int:
    return view.operands[0].numel * math.prod(_loop_lengths(view).values())


def indices_in_range(gather: Node) -> dict[int, Node]:
    """By the source's axis, wrapped and clamped as the kernels do."""
    (follows, mode), (source, *indices) = gather.record(Gather), gather.operands
    result = {}
    for axis, index in zip((k for k, target in enumerate(follows) if target is None), indices, strict=True):
        index = cast(index, torch.int64)
        if mode == "wrap":
            index = where(apply("lt", index, 0), apply("add", index, leaves.size(source.shape[axis])), index)
        result[axis] = apply("minimum", apply("maximum", index, 0), leaves.size(source.shape[axis] - 1))
    return result


def of_gather(gather: Node, gradient: Cotangent) -> Cotangent:
    (follows, mode), (source, *indices) = gather.record(Gather), gather.operands
    if mode == "wrap":
        indices = list(indices_in_range(gather).values())
    rank = len(gather.shape)
    used = {axis for own, axis in enumerate(follows) if source.shape[own] > 1}
    for index in indices:
        used.update(axis for axis, size in enumerate(index.shape, rank - len(index.shape)) if size > 1)
    terms = gradient.summed([axis for axis in range(rank) if axis not in used]).dense()
    scatter = Node("scatter", Scatter(follows, "add"), source.shape, terms.dtype, (terms, *indices))
    return Cotangent.of(scatter)


def is_diagonal(view: Node) -> bool:
    """Whether it takes one element from each row, by running along two axes at once."""
    axes = [terms for _, terms in moving_terms(view) if terms]
    return len(axes) == len({*axes}) + 1 and view.numel * max(view.shape) >= view.operands[0].numel


def pick_in_each_row(gather: Node) -> tuple[int, dict[int, int]] | None:
    """The source's axis along which it picks one element, and which of its own axes each of the others is."""
    source, follows = gather.operands[0], gather.record(Gather).follows
    indices, rank, picked = iter(gather.operands[1:]), len(gather.shape), []
    rows: dict[int, int] = {}
    for own, axis in enumerate(follows):
        if axis is None and (index := next(indices)).under("view", "cast").kind == "iota":
            counts = index.under("cast") if index.kind != "view" else index.operands[0].under("cast")
            is_range = counts.kind == "iota" and counts.numel == index.numel == max(index.shape, default=0)
            is_range &= index.kind != "view" or index.coordinates[0].offset == 0
            axis = index.shape.index(index.numel) + rank - len(index.shape) if is_range else None
        if axis is not None and axis not in rows.values() and gather.shape[axis] == source.shape[own]:
            rows[own] = axis
        elif source.shape[own] > 1:
            picked.append(own)
    is_one = len(picked) == 1 and follows[picked[0]] is None
    return (picked[0], rows) if is_one and gather.numel * source.shape[picked[0]] == source.numel else None


def of_pick(gather: Node, axis: int, rows: dict[int, int], gradient: Cotangent) -> Cotangent:
    shape, rank = gather.operands[0].shape, len(gather.shape)
    places = {theirs: own for own, theirs in rows.items()}

    def by_row(value: Node) -> Node:
        value = views.with_rank(value, rank)
        sizes = [value.shape[rows[own]] if own in rows else 1 for own in range(len(shape))]
        return views.view(
            value, sizes, [views.following(places[k]) if k in places else views.FIRST for k in range(rank)]
        )

    position = leaves.narrow_positions(shape[axis], axis, len(shape))
    is_picked = apply("eq", position, cast(by_row(indices_in_range(gather)[axis]), position.dtype))
    return gradient.viewed(shape, by_row).masked(is_picked)
