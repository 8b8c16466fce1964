"""Checks of shapes and dimensions, with errors that show the user's shapes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from lazyops._errors import ShapeError
from lazyops._graph import Shape


def broadcast(operation: str, shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result or not shape:
            continue
        longer, shorter = (shape, result) if len(shape) > len(result) else (result, shape)
        sizes = list(longer)
        for axis in range(-len(shorter), 0):
            if sizes[axis] == 1:
                sizes[axis] = shorter[axis]
            elif shorter[axis] not in (1, sizes[axis]):
                raise ShapeError(
                    f"{operation}: shapes {' and '.join(map(str, shapes))} do not broadcast: "
                    f"dimension {axis} has sizes {result[axis]} and {shape[axis]}"
                )
        result = tuple(sizes)
    return result


def axis_of(operation: str, dim: Any, shape: Shape, extra: int = 0) -> int:
    """A dimension from 0. As in torch, a tensor with no dimensions accepts 0 and -1."""
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"{operation}: dim must be an int, not {dim!r} (shape {shape})")
    dim, rank = operator.index(dim), max(len(shape) + extra, 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"{operation}: dim {dim} is out of range for shape {shape}; expected {-rank} to {rank - 1}"
        )
    return int(dim % rank)


def axes_of(operation: str, dims: Any, shape: Shape) -> list[int]:
    axes = [axis_of(operation, dim, shape) for dim in (dims if isinstance(dims, tuple | list) else [dims])]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{operation}: dims {tuple(dims)} name a dimension of shape {shape} twice")
    return axes if shape else []
