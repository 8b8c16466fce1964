"""The parts of its operands that a part of a value is made from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

import torch

from lazyops._codegen.vocabulary import Gather
from lazyops._graph import Node, Shape, reductions, views

# Ascending ranges of positions with gaps between them, each as its start and its stop.
Spans = tuple[tuple[int, int], ...]
Box = tuple[Spans, ...]


def whole(shape: Shape) -> Box:
    return tuple(((0, size),) for size in shape)


def shape_of(box: Box) -> Shape:
    return tuple(sum(stop - start for start, stop in spans) for spans in box)


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def along(box: Box, axis: int, spans: Spans) -> Box:
    return (*box[:axis], spans, *box[axis + 1 :])


def cut(box: Box, axis: int, length: int) -> list[Box]:
    ((start, stop),) = box[axis]
    return [along(box, axis, ((at, min(at + length, stop)),)) for at in range(start, stop, length)]


def _union(ours: Spans, theirs: Spans) -> Spans:
    if ours == theirs:
        return ours
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ours + theirs):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return tuple(merged)


def has_unit_steps(view: Node) -> bool:
    return all([step for _, step in each.terms] in ([], [1]) for each in views.moving_terms(view))


def is_plain_view(view: Node) -> bool:
    """Whether it only shifts, picks, permutes and repeats."""
    axes = [axis for each in views.moving_terms(view) for axis, _ in each.terms]
    return has_unit_steps(view) and len(set(axes)) == len(axes)


def of_operands(node: Node, box: Box) -> list[Box | None]:
    """None for an operand that is not read."""

    def broadcast(operand: Node) -> Box:
        own = zip(operand.shape, box[len(box) - len(operand.shape) :], strict=True)
        return box if operand.shape == node.shape else tuple(((0, 1),) if n == 1 else x for n, x in own)

    source = node.operands[0]
    if node.kind == "map":
        return list(map(broadcast, node.operands))
    if node.kind == "view":
        spans = ((x.offset, box[x.terms[0][0]] if x.terms else ((0, 1),)) for x in views.moving_terms(node))
        return [tuple(tuple((start + by, stop + by) for start, stop in each) for by, each in spans)]
    if node.kind == "cat":
        starts = itertools.accumulate((piece.shape[node.axis] for piece in node.operands), initial=0)
        parts = (_within(box[node.axis], *ends) for ends in itertools.pairwise(starts))
        return [along(box, node.axis, part) if part else None for part in parts]
    if node.kind == "gather":
        follows = zip(node.record(Gather).follows, source.shape, strict=True)
        read = tuple(((0, size),) if axis is None else box[axis] for axis, size in follows)
        return [read, *map(broadcast, node.operands[1:])]
    if node.kind in ("topk", "scan"):
        return [along(broadcast(x), node.axis, ((0, x.shape[node.axis]),)) for x in node.operands]
    kept, axes = iter(box), reductions.name_and_axes(node)[1]
    return [tuple(((0, size),) if axis in axes else next(kept) for axis, size in enumerate(source.shape))]


def _within(spans: Spans, first: int, last: int) -> Spans:
    clipped = ((max(start, first) - first, min(stop, last) - first) for start, stop in spans)
    return tuple((start, stop) for start, stop in clipped if start < stop)


def needed(nodes: Sequence[Node], roots: Collection[Node], box: Box) -> dict[Node, Box]:
    """For the nodes, which are in order, and their operands: what this part of the roots is made from."""
    boxes = dict.fromkeys(roots, box)
    for node in reversed(nodes):
        for operand, part in (
            zip(node.operands, of_operands(node, boxes[node]), strict=True) if node in boxes else ()
        ):
            if part is not None:
                boxes[operand] = tuple(map(_union, boxes.get(operand, part), part))
    return boxes


def read(tensor: torch.Tensor, held: Box, wanted: Box) -> torch.Tensor:
    """A part of a tensor that itself holds only a part of its value."""
    for axis, (ours, theirs) in enumerate(zip(held, wanted, strict=True)):
        if ours != theirs:
            places = (sum(min(b, start) - a for a, b in ours if a < start) for start, _ in theirs)
            parts = [tensor.narrow(axis, at, b - a) for at, (a, b) in zip(places, theirs, strict=True)]
            tensor = torch.cat(parts, axis) if parts[1:] else parts[0]
    return tensor
