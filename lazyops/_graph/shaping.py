"""Rearrangements that no single view gives: reshapes and concatenations."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import torch

from lazyops._errors import ShapeError
from lazyops._graph import Along, Node, elementwise, views
from lazyops._graph.shapes import axis_of


def completed(sizes: Sequence[int], elements: int) -> list[int] | None:
    """The sizes with their -1 worked out, or None if they cannot hold that many elements."""
    shape = list(map(operator.index, sizes))
    known = -math.prod(shape)
    if shape.count(-1) == 1 and known > 0:
        shape[shape.index(-1)] = elements // known
    return shape if min(shape, default=0) >= 0 and math.prod(shape) == elements else None


def reshape(source: Node, sizes: Sequence[int]) -> Node:
    shape = completed(sizes, source.numel)
    if shape is None:
        raise ShapeError(f"reshape: shape {source.shape} cannot be reshaped to {tuple(sizes)}")
    if [size for size in shape if size != 1] != [size for size in source.shape if size != 1]:
        return Node("reshape", None, tuple(shape), source.dtype, (source,))
    axes = (axis for axis, size in enumerate(shape) if size != 1)
    return views.view(source, shape, [(0, () if size == 1 else ((next(axes), 1),)) for size in source.shape])


def flatten(source: Node, start: int = 0, end: int = -1) -> Node:
    shape = source.shape
    first, last = axis_of("flatten", start, shape), axis_of("flatten", end, shape)
    if first > last:
        raise ShapeError(f"flatten: start_dim {start} comes after end_dim {end} in shape {shape}")
    return reshape(source, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def cat(pieces: Sequence[Node], dim: int) -> Node:
    if not pieces:
        raise ShapeError("cat: there are no tensors to join")
    dtype = functools.reduce(torch.promote_types, [piece.dtype for piece in pieces])
    # As in torch, an empty vector joins any shape.
    shapes = [piece.shape for piece in pieces if piece.shape != (0,)] or [(0,)]
    axis = axis_of("cat", dim, shapes[0])
    outside = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(outside) > 1 or not shapes[0]:
        raise ShapeError(
            f"cat: shapes {' and '.join(map(str, shapes))} must have dim {dim}, and differ nowhere else"
        )
    shape = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
    empty = (*shape[:axis], 0, *shape[axis + 1 :])
    pieces = [reshape(piece, empty) if piece.shape == (0,) else piece for piece in pieces]
    return Node("cat", Along(axis), shape, dtype, tuple(elementwise.cast(piece, dtype) for piece in pieces))


def stack(pieces: Sequence[Node], dim: int) -> Node:
    if not pieces:
        raise ShapeError("stack: there are no tensors to join")
    if len({piece.shape for piece in pieces}) != 1:
        raise ShapeError(f"stack: it needs tensors of one shape, but got {[piece.shape for piece in pieces]}")
    axis = axis_of("stack", dim, pieces[0].shape, extra=1)
    return cat([views.unsqueeze(piece, axis) for piece in pieces], axis)
