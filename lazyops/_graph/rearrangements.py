"""Reshapes and concatenations as views and gathers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from lazyops._codegen.vocabulary import SHORT_AXIS, dense_strides
from lazyops._graph import Node, Shape, gathers, leaves, views
from lazyops._graph.elementwise import apply, where


def spelled(node: Node) -> Node:
    if not node.numel:
        return leaves.filled(node.shape, 0, node.dtype)
    return reshaped(node.operands[0], node.shape) if node.kind == "reshape" else _cat(node)


def integer(value: int, dtype: torch.dtype = torch.int64) -> Node:
    """Short lengths are part of the code, so that an unrolled axis costs no arithmetic."""
    return leaves.constant(value, dtype) if abs(value) <= SHORT_AXIS else leaves.size(value, dtype)


def groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that have as many elements as each other."""
    olds, news = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    while olds:
        ours, theirs = [olds.pop(0)], [news.pop(0)]
        while excess := math.prod(old[axis] for axis in ours) - math.prod(new[axis] for axis in theirs):
            if excess < 0:
                ours.append(olds.pop(0))
            else:
                theirs.append(news.pop(0))
        yield ours, theirs


def reshaped(source: Node, shape: Shape) -> Node:
    """Merge each group of axes by a gather, then split it by a view."""
    source = views.squeeze(source, None)
    runs = list(groups(source.shape, shape))
    merged, coordinates = [], []
    places: list[int | Node] = []
    for position, (olds, news) in enumerate(runs):
        lengths = [source.shape[axis] for axis in olds]
        merged.append(math.prod(lengths))
        places += digits(lengths, position, len(runs)) if len(olds) > 1 else [position]
        coordinates.append((0, tuple(zip(news, dense_strides([shape[axis] for axis in news]), strict=True))))
    if len(runs) < len(source.shape):
        source = gathers.pick(source, tuple(merged), dict(enumerate(places)), "clamp")
    return views.view(source, shape, coordinates)


def digits(lengths: Sequence[int], axis: int, rank: int) -> list[Node]:
    if len(lengths) == 1:
        return [leaves.positions(lengths[0], axis, rank)]
    rest = leaves.narrow_positions(math.prod(lengths), axis, rank)
    lower: list[Node] = []
    for length in reversed(lengths[1:]):
        base = integer(length, rest.dtype)
        lower.insert(0, apply("fmod", rest, base))
        rest = apply("quotient", rest, base)
    return [rest, *lower]


def _cat(node: Node) -> Node:
    axis, rank = node.axis, len(node.shape)
    pieces = [piece for piece in node.operands if piece.numel]
    starts = [0, *itertools.accumulate(piece.shape[axis] for piece in pieces)]
    position = leaves.positions(node.shape[axis], axis, rank)

    def joined(first: int, stop: int) -> Node:
        if stop - first > 1:
            middle = (first + stop) // 2
            is_before = apply("lt", position, integer(starts[middle]))
            return where(is_before, joined(first, middle), joined(middle, stop))
        if pieces[first].shape[axis] in (1, node.shape[axis]):
            return pieces[first]
        return gathers.at_positions(pieces[first], axis, apply("sub", position, integer(starts[first])))

    return joined(0, len(pieces))
