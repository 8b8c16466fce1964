"""Sorts of whole rows, which torch does, and the `topk` that gives a few of their first or last places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazyops._codegen.vocabulary import Coordinate
from lazyops._graph import Node, leaves, opaque, reductions, views, walk
from lazyops._graph.derived import rewritten
from lazyops._graph.elementwise import apply, require_real
from lazyops._graph.opaque import Opaque, Rows
from lazyops._graph.shapes import axis_of

# A `topk` is quicker up to this share of a row. It stores what it keeps, so that must not grow with the row.
MAX_SHARE, MAX_KEPT = 1 / 4, 1024


class _Sort(NamedTuple):
    axis: int
    descending: bool
    name: str = "sort"

    def __call__(self, *keys: Tensor) -> Sequence[Tensor]:
        return keys[0].sort(stable=True, dim=self.axis, descending=self.descending)


def sort(source: Node, dim: int, descending: bool) -> Sequence[Node]:
    """The values and their indices. It is stable, and NaN is the largest."""
    require_real("sort", source)
    axis = axis_of("sort", dim, source.shape)
    if not source.shape or source.shape[axis] <= 1 or not source.numel:
        return source, leaves.filled(source.shape, 0, torch.int64, source.device)
    rows = [Rows((k,), (k, k)) for k in range(len(source.shape)) if k != axis]
    kinds = [(source.shape, source.dtype), (source.shape, torch.int64)]
    return opaque.results(_Sort(axis, bool(descending)), [source], rows, kinds)


def with_topk(roots: Sequence[Node]) -> list[Node]:
    if not any(map(_is_sort, walk(roots))):
        return list(roots)
    return rewritten(roots, as_topk, {})


def _is_sort(node: Node) -> bool:
    return node.kind == "opaque" and isinstance(node.record(Opaque).operation, _Sort)


def as_topk(node: Node) -> Node:
    """The node itself, unless it is a slice from either end of a sort."""
    if node.kind != "view" or not node.numel or not _is_sort(whole := node.under("view", "alias", "detach")):
        return node
    operation, _, part = whole.record(Opaque)
    assert isinstance(operation, _Sort)
    # Its coordinates in the sort, and the maps on the way, which keep values.
    coordinates, maps, step = views.moving_terms(node), list[Node](), node.operands[0]
    while step is not whole:
        if step.kind == "view":
            coordinates = [_composed(each, coordinates) for each in step.coordinates]
        else:
            maps.append(step)
        step = step.operands[0]
    (keys,), axis, (offset, terms) = whole.operands, operation.axis, coordinates[operation.axis]
    reaches, length = [each * (node.shape[own] - 1) for own, each in terms], keys.shape[axis]
    first, last = (offset + sum(end(each, 0) for each in reaches) for end in (min, max))
    if (count := min(last + 1, length - first)) > min(MAX_SHARE * length, MAX_KEPT):
        return node
    if count == last + 1:
        best = reductions.topk(keys, count, axis, operation.descending)[part]
    else:  # a stable sort ends with the highest index among equals
        best = reductions.topk(views.flip(keys, axis), count, axis, not operation.descending)[part]
        best = apply("sub", leaves.size(length - 1), best) if part else best
        coordinates[axis] = Coordinate(length - 1 - offset, tuple((own, -each) for own, each in terms))
    found = views.view(best, node.shape, coordinates)
    for each in reversed(maps):
        found = Node("map", each.attr, node.shape, each.dtype, (found,))
    return found


def _composed(inner: Coordinate, outer: Sequence[Coordinate]) -> Coordinate:
    steps: dict[int, int] = {}
    for axis, step in inner.terms:
        for own, factor in outer[axis].terms:
            steps[own] = steps.get(own, 0) + step * factor
    offset = inner.offset + sum(step * outer[axis].offset for axis, step in inner.terms)
    return Coordinate(offset, tuple(steps.items()))
