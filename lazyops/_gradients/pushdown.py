"""Moves a view or a gather of a pairwise value down to the small values under it.

Its gradient would otherwise be a scatter into the pairwise shape. Afterwards it costs what was picked.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import Coordinate, Gather, Reduce, Scan, Scatter, dense_strides, traversal
from lazyops._gradients import transposes
from lazyops._graph import (
    Amax,
    Node,
    Shape,
    TopK,
    gathers,
    leaves,
    opaque,
    rearrangements,
    reductions,
    scans,
    shaping,
    views,
)
from lazyops._graph.elementwise import apply, cast, chained, clamp, mapped, where
from lazyops._graph.rearrangements import integer
from lazyops._graph.views import FIRST, following

# A coordinate that is affine in the result's, or else an index of the result's rank that is in range.
Place = Coordinate | Node


class Reindexing(NamedTuple):
    source: Node
    # It has size 1 on the axes that no place depends on.
    shape: Shape
    places: tuple[Place, ...]

    @staticmethod
    def of(source: Node, shape: Shape, places: Sequence[Place]) -> Reindexing:
        places = [FIRST if size == 1 else place for size, place in zip(source.shape, places, strict=True)]
        used: set[int] = set()
        for position, place in enumerate(places):
            if isinstance(place, Node):
                used.update(axis for axis, size in enumerate(place.shape) if size > 1)
            else:
                moving = ((axis, step) for axis, step in place.terms if shape[axis] > 1)
                places[position] = Coordinate(place.offset, tuple(sorted(moving)))
                used.update(axis for axis, _ in place.terms)
        shape = tuple(size if axis in used else 1 for axis, size in enumerate(shape))
        return Reindexing(source, shape, tuple(places))

    def position(self, place: Place) -> Node:
        if isinstance(place, Node):
            return place
        shape, rank = self.shape, len(self.shape)
        terms = (apply("mul", leaves.positions(shape[k], k, rank), integer(step)) for k, step in place.terms)
        return chained("add", [views.with_rank(leaves.size(place.offset), rank), *terms])

    def composed(self, offset: int, terms: Sequence[tuple[int, int]]) -> Place:
        """Where a coordinate of a view of the source's operand lands."""
        steps: dict[int, int] = {}
        indices = []
        for axis, step in terms:
            place = self.places[axis]
            if isinstance(place, Node):
                indices.append(place if step == 1 else apply("mul", place, integer(step)))
                continue
            offset += step * place.offset
            for own, factor in place.terms:
                steps[own] = steps.get(own, 0) + step * factor
        affine = Coordinate(offset, tuple((axis, step) for axis, step in steps.items() if step))
        if not indices:
            return affine
        first = indices.pop() if affine == FIRST else self.position(affine)
        return chained("add", [first, *indices])

    def as_gather(self) -> Node:
        def target(place: Place) -> int | Node:
            axes = [axis for axis, _ in place.terms] if isinstance(place, Coordinate) else []
            return axes[0] if axes and place == following(axes[0]) else self.position(place)

        return gathers.pick(self.source, self.shape, dict(enumerate(map(target, self.places))), "clamp")

    def applied(self) -> Node:
        coordinates = [place for place in self.places if not isinstance(place, Node)]
        if len(coordinates) < len(self.places):
            return self.as_gather()
        return views.view(self.source, self.shape, coordinates) if coordinates else self.source

    def broadcast_to(self, operand: Node) -> Reindexing:
        return Reindexing.of(operand, self.shape, self.places[len(self.places) - len(operand.shape) :])


def _moves(place: Place) -> bool:
    """Whether it is affine and not constant."""
    return not isinstance(place, Node) and bool(place.terms)


def identity(node: Node) -> Reindexing:
    return Reindexing.of(node, node.shape, list(map(following, range(len(node.shape)))))


def equivalent(node: Node) -> Node:
    """The same values by views, gathers and reductions, which is not always the quickest way to them."""
    if node.kind in ("reshape", "cat"):
        return rearrangements.spelled(node)
    source, rank = node.operands[0], len(node.shape)
    if node.kind == "scatter":
        return _by_comparison(node)
    if node.kind == "topk":
        axis, largest, _ = node.record(TopK)
        return gathers.at_positions(source, axis, reductions.topk(source, node.shape[axis], axis, largest)[1])
    axis = node.axis
    own, other = (leaves.positions(node.shape[axis], each, rank + 1) for each in (axis, rank))
    terms = views.place(source, [rank if each == axis else each for each in range(rank)], rank + 1)
    if node.kind == "others":
        return reductions.reduce("prod", where(apply("eq", own, other), 1, terms), rank, node.dtype)
    return reductions.reduce("sum", where(apply("le", other, own), terms, 0), rank, node.dtype)


def _by_comparison(scatter: Node) -> Node:
    """Each place looks through all the terms that could be sent to it, which lie along new last axes."""
    (terms, *indices), (follows, action, mode) = scatter.operands, scatter.record(Scatter)
    rank, count = len(scatter.shape), len(terms.shape)
    shared = {
        k: own for own, k in enumerate(follows) if k is not None and terms.shape[k] == scatter.shape[own]
    }
    others = [k for k in range(count) if k not in shared]
    axes, wide = (
        [shared[k] if k in shared else rank + others.index(k) for k in range(count)],
        rank + len(others),
    )
    given, found = iter(indices), views.place(terms, axes, wide)
    for own, (k, size) in enumerate(zip(follows, scatter.shape, strict=True)):
        index = next(given) if k is None else leaves.positions(terms.shape[k], k, count)
        if k is None and mode != "clamp":  # reading the indices from a range wraps and checks them
            index = gathers.by_indices(leaves.iota(size), {0: index}, mode)
        if size > 1 and (k is None or shared.get(k) != own):
            index = clamp(cast(views.with_rank(index, count), torch.int64), 0, leaves.size(size - 1))
            found = where(
                apply("eq", views.place(index, axes, wide), leaves.positions(size, own, wide)), found, 0
            )
    found = reductions.nested("sum" if action == "add" else "max", found, range(rank, wide), scatter.dtype)
    return views.broadcast_to(found if action == "add" else apply("maximum", found, 0), scatter.shape)


def _picked_rows(asked: Reindexing) -> int | None:
    """An axis of an opaque node from which an index or a subscript picks no more rows than there are."""
    node, used = asked.source, set[int]()
    for axis in opaque.rows_by_axis(node):
        place = asked.places[axis]
        if not isinstance(place, Node):
            used.update(own for own, _ in place.terms)
    for axis in opaque.rows_by_axis(node):
        place, length = asked.places[axis], node.shape[axis]
        if isinstance(place, Node):
            is_new = all(size == 1 or own not in used for own, size in enumerate(place.shape))
            if is_new and 0 < place.numel <= length > 1:
                return axis
        elif not place.terms and length > 1:
            return axis
    return None


def keeps_rows(view: Node) -> bool:
    """Whether the view or gather needs its source as it is: all rows of a scan, or of an opaque node."""
    source = view.operands[0]
    if source.kind == "opaque":
        return _picked_rows(_of_operand(identity(view))) is None
    if view.kind != "view":
        return False
    coordinates = zip(source.shape, views.moving_terms(view), strict=True)
    return source.kind == "scan" and all(terms or size == 1 for size, (_, terms) in coordinates)


def _picked_indices(asked: Reindexing) -> Iterable[Node]:
    return (asked.broadcast_to(x).applied() for x in transposes.indices_in_range(asked.source).values())


def _of_operand(
    asked: Reindexing, indices: Callable[[Reindexing], Iterable[Node]] = _picked_indices
) -> Reindexing:
    """Its source is a view or a gather."""
    node, rank = asked.source, len(asked.shape)
    if node.kind == "view":
        places = [asked.composed(*coordinate) for coordinate in node.coordinates]
    else:
        picked = (views.with_rank(index, rank) for index in indices(asked))
        places = [next(picked) if k is None else asked.places[k] for k in node.record(Gather).follows]
    return Reindexing.of(node.operands[0], asked.shape, places)


def _of_opaque(asked: Reindexing) -> Node:
    """It runs on the rows that are picked, in their order."""
    while (axis := _picked_rows(asked)) is not None:
        node, places = asked.source, list(asked.places)
        index = asked.position(places[axis])
        steps = enumerate(zip(index.shape, dense_strides(index.shape), strict=True))
        places[axis] = Coordinate(0, tuple((own, step) for own, (size, step) in steps if size > 1))
        fewer = opaque.at_rows(node, opaque.rows_by_axis(node)[axis], shaping.reshape(index, [-1]))
        asked = Reindexing.of(fewer, asked.shape, places)
    return asked.applied()


class Pushdown:
    def __init__(self, passes: Callable[[Node], bool], replaces: bool = False) -> None:
        """If the result `replaces` the node, nothing else checks its indices or has computed them."""
        self._passes, self._indices = passes, self._checked_indices if replaces else _picked_indices
        self._memo: dict[Reindexing, Node] = {}

    def __call__(self, node: Node) -> Node:
        """`node` is a view or a gather."""
        result = traversal.memoised(self._pushed, _of_operand(identity(node), self._indices), self._memo)
        return views.broadcast_to(result, node.shape)

    def _checked_indices(self, asked: Reindexing) -> Iterable[Node]:
        (follows, mode), (source, *indices) = asked.source.record(Gather), asked.source.operands
        sizes = (size for size, k in zip(source.shape, follows, strict=True) if k is None)
        for size, index in zip(sizes, indices, strict=True):
            own = asked.broadcast_to(index)
            picked = views.broadcast_to(traversal.memoised(self._pushed, own, self._memo), own.shape)
            yield gathers.by_indices(leaves.iota(size), {0: picked}, mode)

    def _pushed(self, asked: Reindexing) -> Generator[Reindexing, Node, Node]:
        """The result broadcasts to the shape that is asked for."""
        node = asked.source
        if not self._passes(node):
            return asked.applied()
        if node.kind in ("view", "gather"):
            return (yield _of_operand(asked, self._indices))
        if node.kind == "opaque":
            return _of_opaque(asked)
        if node.kind == "map":
            operands = []
            for operand in node.operands:
                operands.append((yield asked.broadcast_to(operand)))
            return mapped(node, operands)
        if node.kind in ("reduce", "amax"):
            return (yield from self._reduced(asked))
        if isinstance(node.attr, Scan) and (node.attr.name != "sum" or _moves(asked.places[node.axis])):
            return (yield from self._scanned(asked))
        return (yield asked._replace(source=equivalent(node)))

    def _scanned(self, asked: Reindexing) -> Generator[Reindexing, Node, Node]:
        """The rows that are asked for are scanned along a new last axis, and read from there."""
        node, rank, (name, axis) = asked.source, len(asked.shape), asked.source.record(Scan)
        places = [views.unsqueeze(x, rank) if isinstance(x, Node) else x for x in asked.places]
        places[axis] = following(rank)
        rows = Reindexing.of(node, (*asked.shape, node.shape[axis]), places)
        operands = []
        for operand in node.operands:
            operands.append(views.broadcast_to((yield rows._replace(source=operand)), rows.shape))
        scan, place = scans.scan(name, operands, rank, node.dtype), asked.places[axis]
        if _moves(place):
            return Reindexing.of(scan, asked.shape, [*identity(scan).places[:-1], place]).applied()
        here = views.unsqueeze(asked.position(place), rank)
        picked = where(apply("eq", leaves.iota(node.shape[axis]), here), scan, 0)
        return reductions.reduce("sum", picked, rank, node.dtype)

    def _reduced(self, asked: Reindexing) -> Generator[Reindexing, Node, Node]:
        """The reduced axes become the last ones."""
        node, rank = asked.source, len(asked.shape)
        source, (name, axes) = node.operands[0], reductions.name_and_axes(node)
        added = tuple(range(rank, rank + len(axes)))
        lengths = tuple(source.shape[axis] for axis in axes)
        places = [views.with_axes(x, added) if isinstance(x, Node) else x for x in asked.places]
        for axis, new in zip(axes, added, strict=True):
            places.insert(axis, following(new))
        terms = yield Reindexing.of(source, (*asked.shape, *lengths), places)
        terms = views.with_rank(terms, rank + len(axes))
        terms = views.broadcast_to(terms, (*terms.shape[:rank], *lengths))
        attr = Amax(name, added) if node.kind == "amax" else Reduce(name, rank)
        return Node(node.kind, attr, terms.shape[:rank], node.dtype, (terms,))
