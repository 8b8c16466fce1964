"""The gradients of views and gathers whose source is small enough to store."""

from __future__ import annotations

import functools
import math

import torch

from lazyops import _gathers, _leaves, _reductions, _views
from lazyops._elementwise import Operand, apply, cast, truth, where
from lazyops._expansion.rearrangements import integer
from lazyops._gradients.cotangent import Cotangent
from lazyops._graph import Node
from lazyops._views import Coordinate


def moving_terms(view: Node) -> list[Coordinate]:
    """A view's coordinates without the axes of size 1."""
    return [(offset, tuple(term for term in terms if view.shape[term[0]] > 1)) for offset, terms in view.attr]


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
        coordinates: list[Coordinate] = [(0, ())] * len(view.shape)
        for own, (axis, step) in whole.items():
            sizes[own] = value.shape[axis]
            coordinates[axis] = (0 if step > 0 else sizes[own] - 1, ((own, step),))
        return _views.view(value, sizes, coordinates)

    return gradient.viewed(shape, moved_back)


def summed_axes(view: Node) -> list[int]:
    """The axes along which windows overlap. Of those in one coordinate, the longest is solved for."""
    solved: set[int] = set()
    summed: list[int] = []
    for _, terms in moving_terms(view):
        unknown = sorted({axis for axis, _ in terms} - solved - {*summed}, key=view.shape.__getitem__)
        summed += unknown[:-1]
        solved.update(unknown[-1:])
    return summed


def padded(view: Node, values: Node, background: Operand) -> Node:
    """Values of the view's shape, at their places in the source's, and summed where windows overlap.

    Each element of the source looks for those of the view that show it, so no two writes meet.
    """
    summed, source_shape = summed_axes(view), view.operands[0].shape
    shape = (*source_shape, *(view.shape[axis] for axis in summed))
    positions = [_leaves.positions(size, axis, len(shape)) for axis, size in enumerate(shape)]
    known = dict(zip(summed, positions[len(source_shape) :], strict=True))
    followed = {axis: own for own, (axis, step) in _whole_axes(view).items() if step == 1}
    conditions = []
    for own, (offset, terms) in enumerate(moving_terms(view)):
        if own in followed.values():
            continue
        rest = apply("sub", positions[own], _leaves.size(offset))
        for axis, step in sorted(terms, key=lambda term: term[0] not in known):
            if axis not in known:
                known[axis] = rest if step == 1 else apply("quotient", rest, integer(step))
                conditions += [
                    apply("ge", known[axis], 0),
                    apply("lt", known[axis], _leaves.size(view.shape[axis])),
                ]
            rest = apply("sub", rest, apply("mul", known[axis], integer(step)))
        conditions.append(apply("eq", rest, 0))
    places = {axis: known.get(axis, followed.get(axis, integer(0))) for axis in range(len(view.shape))}
    shown = functools.reduce(functools.partial(apply, "and"), conditions or [truth(True)])
    found = where(shown, _gathers.pick(values, shape, places, "clamp"), background)
    return _reductions.nested("sum", found, range(len(source_shape), len(shape)), found.dtype)


def padding_cost(view: Node) -> int:
    return view.operands[0].numel * math.prod(view.shape[axis] for axis in summed_axes(view))


def indices_in_range(gather: Node) -> dict[int, Node]:
    """By the source's axis, wrapped and clamped as the kernels do."""
    (targets, mode), (source, *indices) = gather.attr, gather.operands
    result = {}
    for axis, index in zip((k for k, target in enumerate(targets) if target is None), indices, strict=True):
        index = cast(index, torch.int64)
        if mode == "wrap":
            index = where(apply("lt", index, 0), apply("add", index, _leaves.size(source.shape[axis])), index)
        result[axis] = apply("minimum", apply("maximum", index, 0), _leaves.size(source.shape[axis] - 1))
    return result


def of_gather(gather: Node, gradient: Cotangent) -> Cotangent:
    (targets, mode), (source, *indices) = gather.attr, gather.operands
    if mode == "wrap":
        indices = list(indices_in_range(gather).values())
    rank = len(gather.shape)
    used = {axis for own, axis in enumerate(targets) if source.shape[own] > 1}
    used |= {
        axis
        for index in indices
        for axis, size in enumerate(index.shape, rank - len(index.shape))
        if size > 1
    }
    terms = gradient.summed([axis for axis in range(rank) if axis not in used]).dense()
    return Cotangent.of(Node("scatter", (targets, "add"), source.shape, terms.dtype, (terms, *indices)))


def of_scatter(scatter: Node, gradient: Cotangent) -> Cotangent:
    terms, *indices = scatter.operands
    operands = (gradient.dense(), *indices)
    return Cotangent.of(Node("gather", (scatter.attr[0], "clamp"), terms.shape, gradient.dtype, operands))
