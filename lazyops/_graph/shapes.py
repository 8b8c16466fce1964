"""Checks of shapes and dimensions, with errors that show the user's shapes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from lazyops._errors import ShapeError
from lazyops._graph import Shape


def broadcast(operation: str, shapes: Sequence[Shape]) -> Shape:
    return _broadcast(operation, *shapes)


@functools.lru_cache(maxsize=4096)
def _broadcast(operation: str, *shapes: Shape) -> Shape:
    sizes = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            if sizes[axis] == 1:
                sizes[axis] = size
            elif size not in (1, sizes[axis]):
                raise ShapeError(
                    f"{operation}: shapes {' and '.join(map(str, shapes))} do not broadcast: "
                    f"dimension {axis} has sizes {sizes[axis]} and {size}"
                )
    return tuple(sizes)


def axis_of(operation: str, dim: Any, shape: Shape, extra: int = 0) -> int:
    """A dimension from 0. As in torch, a tensor with no dimensions accepts 0 and -1."""
    rank = len(shape) + extra or 1
    if type(dim) is int and -rank <= dim < rank:
        return dim % rank
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"{operation}: dim must be an int, not {type(dim).__name__} (shape {shape})")
    dim = operator.index(dim)
    if not -rank <= dim < rank:
        raise IndexError(
            f"{operation}: dim {dim} is out of range for shape {shape}; expected {-rank} to {rank - 1}"
        )
    return int(dim % rank)


def axes_of(operation: str, dims: Any, shape: Shape) -> list[int]:
    if type(dims) is int and shape:
        return [axis_of(operation, dims, shape)]
    axes = [axis_of(operation, dim, shape) for dim in (dims if isinstance(dims, tuple | list) else [dims])]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{operation}: dims {tuple(dims)} name a dimension of shape {shape} twice")
    return axes if shape else []
