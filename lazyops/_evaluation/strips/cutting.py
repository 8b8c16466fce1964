"""The part of a value that one strip needs, as a formula of parts of the inputs.

All strips but the last have one formula, and so one plan: where a strip starts is only in its arguments.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import Coordinate, Gather, Scatter, traversal
from lazyops._gradients import pushdown
from lazyops._graph import Node, Shape, gathers, leaves, opaque, rearrangements, reductions, shaping, views
from lazyops._graph.derived import Slot
from lazyops._graph.elementwise import apply


class Span(NamedTuple):
    """Strip number k has `length` positions, from `offset + k * stride` on."""

    offset: int
    stride: int
    length: int

    def start(self, strip: int) -> int:
        return self.offset + strip * self.stride


class Slice(NamedTuple):
    """How a strip gets a tensor: from that in another slot."""

    source: int
    axis: int
    span: Span


class _Asked(NamedTuple):
    node: Node
    axis: int
    span: Span


_Cutting = Generator[_Asked, Node, Node]


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _remade(node: Node, shape: Shape, operands: Sequence[Node]) -> Node:
    return Node(node.kind, node.attr, shape, node.dtype, tuple(operands))


class Cutter:
    def __init__(self, slots: Iterator[int], is_pairwise: Callable[[Node], bool]) -> None:
        """`slots` gives numbers that no tensor and no scalar has."""
        self._slots, self._is_pairwise = slots, is_pairwise
        self._memo: dict[_Asked, Node] = {}
        # By their slots, the tensors and the scalars that differ from strip to strip.
        self.slices: dict[int, Slice] = {}
        self.starts: dict[int, Span] = {}
        # The parts that are read from a whole value.
        self.windows: set[Node] = set()
        # Strips would keep to the rows under a reshape if they were this many times as long.
        self.misalignment = 1

    def part(self, node: Node, axis: int, span: Span) -> Node:
        return traversal.memoised(self._part, _Asked(node, axis, span), self._memo)

    def broadcast_part(self, node: Node, rank: int, axis: int, span: Span) -> Node:
        """Of a node that broadcasts to a shape of this rank, whose axis is meant."""
        axis -= rank - len(node.shape)
        return self.part(node, axis, span) if axis >= 0 and node.shape[axis] > 1 else node

    def start(self, span: Span) -> Node:
        slot = next(self._slots)
        self.starts[slot] = span
        return Node("scalar", None, (), torch.int64, data=Slot(slot))

    def _part(self, asked: _Asked) -> _Cutting:
        node, axis, span = asked
        shape, operands = _with_length(node.shape, axis, span.length), node.operands
        match node.kind:
            case "input":
                slot = next(self._slots)
                self.slices[slot] = Slice(node.data.position, axis, span)
                return Node("input", None, shape, node.dtype, data=Slot(slot))
            case "iota":
                return apply("add", leaves.iota(span.length), self.start(span))
            case "map":
                return _remade(node, shape, (yield from _broadcast(operands, len(shape), axis, span)))
            case "view":
                return (yield from _of_view(asked))
            case "gather":
                source = operands[0]
                for own, followed in enumerate(node.record(Gather).follows):
                    if followed == axis and source.shape[own] > 1:
                        source = yield _Asked(source, own, span)
                indices = yield from _broadcast(operands[1:], len(shape), axis, span)
                return _remade(node, shape, [source, *indices])
            case "scatter" if (followed := _followed_axis(node, axis)) is not None:
                rank = len(operands[0].shape)
                return _remade(node, shape, (yield from _broadcast(operands, rank, followed, span)))
            case "scatter" if self._is_pairwise(node):
                return (yield asked._replace(node=pushdown.equivalent(node)))
            case "reduce" | "amax":
                reduced = reductions.name_and_axes(node)[1]
                kept = [own for own in range(len(operands[0].shape)) if own not in reduced]
                source = yield _Asked(operands[0], kept[axis], span)
                needed = yield from _broadcast(operands[1:], len(shape), axis, span)
                return _remade(node, shape, [source, *needed])
            case "topk" | "scan" | "others" | "cat" if axis != node.axis:
                return _remade(node, shape, (yield from _broadcast(operands, len(shape), axis, span)))
            case "cat":
                return (yield asked._replace(node=rearrangements.spelled(node)))
            case "reshape":
                if (under := self._under_reshape(asked)) is None:
                    return (yield asked._replace(node=rearrangements.spelled(node)))
                return shaping.reshape((yield under), shape)
            case "opaque" if rows := opaque.rows_by_axis(node).get(axis):
                parts = []
                for operand, its in zip(operands, rows.operands, strict=True):
                    parts.append(operand if its is None else (yield _Asked(operand, its, span)))
                return opaque.on_rows(node, rows, parts)
        positions = yield _Asked(leaves.iota(node.shape[axis]), 0, span)
        window = gathers.at_positions(node, axis, views.place(positions, [axis], len(shape)))
        self.windows.add(window)
        return window

    def _under_reshape(self, asked: _Asked) -> _Asked | None:
        """The rows of its source that hold the same elements, if there are such."""
        (node, axis, span), source = asked, asked.node.operands[0]
        groups = rearrangements.groups(source.shape, node.shape)
        if (group := next((each for each in groups if each[1][0] == axis), None)) is None:
            return None
        olds, news = group
        old, new = math.prod(source.shape[k] for k in olds[1:]), math.prod(node.shape[k] for k in news[1:])
        if any(each * new % old for each in span):
            self.misalignment = math.lcm(self.misalignment, old // math.gcd(span.stride * new, old))
            return None
        return _Asked(source, olds[0], Span(*(each * new // old for each in span)))


def _broadcast(
    nodes: Sequence[Node], rank: int, axis: int, span: Span
) -> Generator[_Asked, Node, list[Node]]:
    parts = []
    for node in nodes:
        own = axis - rank + len(node.shape)
        parts.append((yield _Asked(node, own, span)) if own >= 0 and node.shape[own] > 1 else node)
    return parts


def _of_view(asked: _Asked) -> _Cutting:
    """Along each axis that it moves on, the source is cut to the range that the part reads."""
    node, axis, span = asked
    shape, source = _with_length(node.shape, axis, span.length), node.operands[0]
    coordinates = list(node.coordinates)
    for own, (offset, terms) in enumerate(coordinates):
        if step := dict(terms).get(axis):
            reaches = [each * (shape[k] - 1) for k, each in terms]
            back, extent = sum(min(each, 0) for each in reaches), 1 + sum(map(abs, reaches))
            if source.shape[own] > 1:
                source = yield _Asked(
                    source, own, Span(offset + step * span.offset + back, step * span.stride, extent)
                )
                coordinates[own] = Coordinate(-back, terms)
    return views.view(source, shape, coordinates)


def _followed_axis(scatter: Node, axis: int) -> int | None:
    """The axis of its terms that runs along this one, alone and completely."""
    follows = scatter.record(Scatter).follows
    if (followed := follows[axis]) is None or follows.count(followed) > 1:
        return None
    return followed if scatter.operands[0].shape[followed] == scatter.shape[axis] else None


def spans(total: int, step: int) -> list[tuple[int, Span]]:
    """How many strips have each span. The last one may be shorter."""
    count, rest = divmod(total, step)
    return list(
        itertools.compress([(count, Span(0, step, step)), (1, Span(count * step, 0, rest))], (count, rest))
    )
