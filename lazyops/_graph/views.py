"""Views: each source coordinate is an offset plus integer multiples of the result's coordinates."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from lazyops._codegen.vocabulary import Coordinate
from lazyops._errors import ShapeError
from lazyops._graph import MAX_RANK, Node, Shape
from lazyops._graph.shapes import axes_of, axis_of

MAX_SHAPES = 1024

_ALL = slice(None)
FIRST = Coordinate(0, ())
_FOLLOWING = tuple(Coordinate(0, ((axis, 1),)) for axis in range(MAX_RANK + 1))


def following(axis: int) -> Coordinate:
    """The coordinate that is simply the result's on this axis."""
    return _FOLLOWING[axis] if axis <= MAX_RANK else Coordinate(0, ((axis, 1),))


def view(source: Node, shape: Sequence[int], coordinates: Iterable[tuple[int, Any]]) -> Node:
    """Each coordinate is an offset and its terms."""
    attr = tuple([each if type(each) is Coordinate else Coordinate(*each) for each in coordinates])
    return Node("view", attr, tuple(shape), source.dtype, (source,))


def moving_terms(view: Node) -> list[Coordinate]:
    """A view's coordinates without the axes of size 1."""
    return [
        Coordinate(offset, tuple((axis, step) for axis, step in terms if view.shape[axis] > 1))
        for offset, terms in view.coordinates
    ]


def on_device(source: Node, device: torch.device | None) -> Node:
    """The same values, counted as being on a device. CPU tensors under them are copied at evaluation."""
    node = view(source, source.shape, _FOLLOWING[: len(source.shape)])
    node.device = device
    return node


def place(source: Node, axes: Sequence[int], rank: int) -> Node:
    """Move the source's dimensions to the given axes. The others have size 1."""
    shape = [1] * rank
    for axis, size in zip(axes, source.shape, strict=True):
        shape[axis] = size
    return view(source, shape, map(following, axes))


def subscript(source: Node, items: Sequence[Any]) -> Node:
    """Basic indexing by ints, slices and None, with no more items than dimensions and no ellipsis."""
    shape: list[int] = []
    coordinates: list[Coordinate] = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis = len(coordinates)
        size = source.shape[axis]
        if isinstance(item, slice):
            if item.start is item.stop is item.step is None:
                coordinates.append(following(len(shape)))
                shape.append(size)
                continue
            start, stop, step = item.indices(size)
            if step < 0:
                raise ValueError(
                    f"a slice's step must be positive, not {step} (shape {source.shape}); use flip"
                )
            coordinates.append(Coordinate(start, ((len(shape), step),)))
            shape.append(len(range(start, stop, step)))
        elif -size <= item < size:
            coordinates.append(Coordinate(item % size, ()))
        else:
            raise IndexError(
                f"index {item} is out of range for dimension {axis} with size {size}, "
                f"in a tensor of shape {source.shape}"
            )
    for size in source.shape[len(coordinates) :]:
        coordinates.append(following(len(shape)))
        shape.append(size)
    return Node("view", tuple(coordinates), tuple(shape), source.dtype, (source,))


def permute(source: Node, dims: Sequence[int]) -> Node:
    if len(dims) != len(source.shape):
        raise ShapeError(f"permute: dims {tuple(dims)} do not order the dimensions of shape {source.shape}")
    order = axes_of("permute", tuple(dims), source.shape)
    return place(source, [order.index(axis) for axis in range(len(order))], len(order))


def transpose(source: Node, first: int, second: int) -> Node:
    shape = source.shape
    coordinates, shape = _swapped(
        shape, axis_of("transpose", first, shape), axis_of("transpose", second, shape)
    )
    return Node("view", coordinates, shape, source.dtype, (source,))


@functools.lru_cache(maxsize=MAX_SHAPES)
def _swapped(shape: Shape, first: int, second: int) -> tuple[tuple[Coordinate, ...], Shape]:
    order = [{first: second, second: first}.get(axis, axis) for axis in range(len(shape))]
    return tuple(map(following, order)), tuple([shape[axis] for axis in order])


def unsqueeze(source: Node, dim: int) -> Node:
    new, shape = axis_of("unsqueeze", dim, source.shape, extra=1), source.shape
    coordinates = _FOLLOWING[:new] + _FOLLOWING[new + 1 : len(shape) + 1]
    return Node("view", coordinates, (*shape[:new], 1, *shape[new:]), source.dtype, (source,))


def squeeze(source: Node, dims: Any) -> Node:
    axes = range(len(source.shape)) if dims is None else axes_of("squeeze", dims, source.shape)
    items = [0 if size == 1 and axis in axes else _ALL for axis, size in enumerate(source.shape)]
    return subscript(source, items)


def expand(source: Node, sizes: Sequence[int]) -> Node:
    coordinates, shape = _expanded(source.shape, tuple(map(operator.index, sizes)))
    return Node("view", coordinates, shape, source.dtype, (source,))


@functools.lru_cache(maxsize=MAX_SHAPES)
def _expanded(old: Shape, sizes: Shape) -> tuple[tuple[Coordinate, ...], Shape]:
    added = len(sizes) - len(old)
    own = dict(enumerate(old, added))
    shape = [own.get(axis, size) if size == -1 else size for axis, size in enumerate(sizes)]
    if added < 0 or min(shape, default=0) < 0 or any(size not in (1, shape[k]) for k, size in own.items()):
        raise ShapeError(f"expand: shape {old} cannot be expanded to {sizes}")
    return tuple([FIRST if size == 1 else following(axis) for axis, size in own.items()]), tuple(shape)


def flip(source: Node, dims: Any) -> Node:
    coordinates = list(_FOLLOWING[: len(source.shape)])
    for axis in axes_of("flip", dims, source.shape):
        coordinates[axis] = Coordinate(source.shape[axis] - 1, ((axis, -1),))
    return view(source, source.shape, coordinates)


def broadcast_to(source: Node, shape: Sequence[int]) -> Node:
    return source if source.shape == tuple(shape) else expand(source, shape)


def with_rank(source: Node, rank: int) -> Node:
    """With the leading axes that broadcasting would add."""
    own = len(source.shape)
    return source if own == rank else place(source, range(rank - own, rank), rank)


def with_axes(source: Node, axes: Sequence[int]) -> Node:
    """With axes of size 1 at these positions, as `keepdim` gives."""
    rank = len(source.shape) + len(axes)
    return place(source, [axis for axis in range(rank) if axis not in axes], rank) if axes else source


def move(source: Node, origins: Any, destinations: Any) -> Node:
    origins, destinations = (axes_of("movedim", dims, source.shape) for dims in (origins, destinations))
    if len(origins) != len(destinations):
        raise ShapeError(
            f"movedim: dims {origins} and {destinations} differ in number (shape {source.shape})"
        )
    rank, moved = len(source.shape), dict(zip(origins, destinations, strict=True))
    free = (axis for axis in range(rank) if axis not in destinations)
    return place(source, [moved[axis] if axis in moved else next(free) for axis in range(rank)], rank)


def narrow(source: Node, dim: int, start: int, length: int) -> Node:
    axis = axis_of("narrow", dim, source.shape)
    size = source.shape[axis] if source.shape else -1
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        error = IndexError if abs(start) > size >= 0 else ShapeError  # as in torch
        raise error(f"narrow: {length} elements from {start} exceed dim {dim} of shape {source.shape}")
    return subscript(source, [*[_ALL] * axis, slice(first, first + length)])
