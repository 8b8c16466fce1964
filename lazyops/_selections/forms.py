"""A selection's dense form: the same formula on every flag of the mask, selected or not."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from lazyops._gradients.pushdown import Place, Reindexing
from lazyops._graph import Node, Shape, leaves, reductions, scans, shaping, views
from lazyops._graph.elementwise import apply, cast, chained, truth, where
from lazyops._selections.listings import Listing


class Mask(NamedTuple):
    """Which elements a value has along one of its axes. Equal masks select alike.

    The first axes of `flags` run along the value's axes `rows`, and each row has as many true flags. The
    rest are the span, which takes the place of `axis` in the dense form.
    """

    flags: Node
    axis: int
    rows: tuple[int, ...] = ()

    @property
    def span(self) -> Shape:
        return self.flags.shape[len(self.rows) :]

    @property
    def span_axes(self) -> list[int]:
        return list(range(self.axis, self.axis + len(self.span)))

    def dense_axis(self, axis: int) -> int:
        return axis if axis <= self.axis else axis + len(self.span) - 1

    def dense_shape(self, shape: Shape, span: Sequence[int] | None = None) -> Shape:
        return (*shape[: self.axis], *(self.span if span is None else span), *shape[self.axis + 1 :])

    def shifted(self, added: int) -> Mask:
        """For a value with so many more leading axes."""
        return Mask(self.flags, self.axis + added, tuple(row + added for row in self.rows))

    def without(self, axes: Sequence[int]) -> Mask:
        """For a value that has lost these other axes."""
        axis, *rows = (own - sum(each < own for each in axes) for own in (self.axis, *self.rows))
        return Mask(self.flags, axis, tuple(rows))

    def placed(self, like_flags: Node, rank: int) -> Node:
        """Something of the flags' shape, to broadcast with the dense form of a value of this rank."""
        axes, dense_rank = [*map(self.dense_axis, self.rows), *self.span_axes], rank + len(self.span) - 1
        return like_flags if axes == list(range(dense_rank)) else views.place(like_flags, axes, dense_rank)


class Form(NamedTuple):
    # It has size 1 on the axes of the span along which it does not change.
    dense: Node
    mask: Mask
    listing: Listing

    @property
    def rank(self) -> int:
        return len(self.dense.shape) - len(self.mask.span) + 1

    def full(self) -> Node:
        shape, (first, *_), last = self.dense.shape, self.mask.span_axes, self.mask.span_axes[-1]
        return views.broadcast_to(self.dense, (*shape[:first], *self.mask.span, *shape[last + 1 :]))


def merged(value: Node, axes: Sequence[int]) -> Node:
    """With these adjacent axes as one."""
    return shaping.flatten(value, axes[0], axes[-1]) if len(axes) > 1 else value


def _counts(flags: Node, axes: Iterable[int]) -> Node:
    axes = list(axes)
    if not axes:
        return cast(flags, torch.int32 if max(flags.shape) < 2**31 else torch.int64)
    return reductions.total(flags, axes)


def _running(counts: Node) -> Node:
    return scans.cumulative(counts, "sum", -1, dtype=counts.dtype)


def ranks(mask: Mask) -> Node:
    """For each true flag, its position among those of its row."""
    rank, parts = len(mask.flags.shape), []
    for axis in range(len(mask.rows), rank):
        counts = _counts(mask.flags, later := range(axis + 1, rank))
        parts.append(views.with_axes(apply("sub", _running(counts), counts if later else 1), later))
    return chained("add", parts)


def located(mask: Mask, rows: Sequence[Place], position: Node, shape: Shape) -> list[Node]:
    """The coordinates in the span of the true flags at some positions, and in some rows.

    Both are given for each element of the shape. Each takes one scan of a line of flags, for each axis.
    """
    rank, found = len(shape), list[Node]()
    for axis in range(len(mask.rows), len(mask.flags.shape)):
        counts = _counts(mask.flags, range(axis + 1, len(mask.flags.shape)))
        known = [views.unsqueeze(x, rank) if isinstance(x, Node) else x for x in (*rows, *found)]
        line = Reindexing.of(counts, (*shape, counts.shape[-1]), [*known, views.following(rank)]).applied()
        is_before = apply("le", _running(line), views.unsqueeze(cast(position, line.dtype), rank))
        found.append(apply("minimum", reductions.total(is_before, [rank]), counts.shape[-1] - 1))
        position = apply("sub", position, reductions.total(where(is_before, line, 0), [rank]))
    return found


def is_before(mask: Mask, rank: int, winner: Node) -> Node:
    """In a dense form, whether each place comes before one that is given in the span's row-major order."""
    dense_rank, terms = rank + len(mask.span) - 1, []
    for k, (axis, size) in enumerate(zip(mask.span_axes, mask.span, strict=True)):
        terms.append(apply("mul", leaves.positions(size, axis, dense_rank), math.prod(mask.span[k + 1 :])))
    return truth(apply("lt", chained("add", terms), views.with_axes(winner, mask.span_axes)))


def axis_counted_by(index: Node) -> tuple[int, int] | None:
    """The axis and the length, if its values are simply the coordinates along one of its axes."""
    asked = Reindexing.of(index, index.shape, list(map(views.following, range(len(index.shape)))))
    while (node := asked.source).kind != "iota":
        places = asked.places
        if node.kind == "view":
            places = tuple(asked.composed(*coordinate) for coordinate in node.coordinates)
            node = node.operands[0]
        elif node.op == "alias" or (node.op == "cast" and node.dtype in (torch.int32, torch.int64)):
            node = node.operands[0]
        elif node.kind == "cat" and not isinstance(at := places[node.axis], Node) and not at.terms:
            if any(piece.shape[node.axis] != 1 for piece in node.operands):
                return None
            node = node.operands[at.offset]
        else:
            return None
        asked = Reindexing.of(node, index.shape, places)
    (place,) = asked.places
    if isinstance(place, Node) or not place.terms or place != views.following(axis := place.terms[0][0]):
        return None
    return axis, index.shape[axis]
