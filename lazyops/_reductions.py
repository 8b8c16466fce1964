"""Reductions, scans and the operations that are made of them. A node reduces one axis; several are nested."""

from __future__ import annotations

from typing import Any

import torch

from lazyops import _elementwise, _gathers, _leaves, _views
from lazyops._errors import DTypeError, ShapeError
from lazyops._graph import Node
from lazyops._shapes import axes_of, axis_of, broadcast


def reduced_axes(operation: str, source: Node, dim: Any) -> list[int]:
    if dim is None or (isinstance(dim, tuple | list) and not dim):
        return list(range(len(source.shape)))
    return sorted(axes_of(operation, dim, source.shape))


def _reduce(name: str, source: Node, axis: int, dtype: torch.dtype) -> Node:
    shape = source.shape
    return Node("reduce", (name, axis), shape[:axis] + shape[axis + 1 :], dtype, (source,))


def _require_elements(name: str, source: Node, axes: list[int]) -> None:
    for axis in axes:
        if source.shape[axis] == 0:
            raise ShapeError(
                f"{name}: dimension {axis} of shape {source.shape} is empty, so it has no {name[-3:]}"
            )


def _to_sum(source: Node, dtype: torch.dtype | None) -> tuple[Node, torch.dtype]:
    """The terms, and the dtype of their sum."""
    if dtype is None:
        return source, source.dtype if source.dtype.is_floating_point else torch.int64
    _leaves.require_supported(dtype, source.shape)
    return _elementwise.cast(source, dtype), dtype


def total(source: Node, axes: list[int], dtype: torch.dtype | None = None) -> Node:
    source, dtype = _to_sum(source, dtype)
    for axis in reversed(axes):
        source = _reduce("sum", source, axis, dtype)
    return _elementwise.cast(source, dtype)


def extreme(name: str, source: Node, axes: list[int]) -> Node:
    _require_elements(name, source, axes)
    for axis in reversed(axes):
        source = _reduce(name, source, axis, source.dtype)
    return source


def position_of_extreme(name: str, source: Node, axes: list[int]) -> Node:
    """`axes` is one axis, or all of them for a position in row-major order."""
    _require_elements(name, source, axes)
    if not axes:
        return _leaves.constant(0, torch.int64, source.device)
    if len(axes) == 1:
        return _reduce(name, source, axes[0], torch.int64)
    # Find the first slice that holds the extreme, then look inside that slice alone.
    position = None
    while source.shape:
        per_slice = extreme(name[-3:], source, list(range(1, len(source.shape))))
        here = _reduce(name, per_slice, 0, torch.int64)
        if position is not None:
            position = _elementwise.apply("mul", position, source.shape[0])
        position = here if position is None else _elementwise.apply("add", position, here)
        source = _gathers.by_indices(source, {0: here})
    assert position is not None
    return position


def cumulative_sum(source: Node, dim: int, dtype: torch.dtype | None, reverse: bool) -> Node:
    axis = axis_of("cumsum", dim, source.shape)
    source, dtype = _to_sum(source, dtype)
    if not source.shape:
        return _elementwise.cast(source, dtype)
    scan = Node(
        "scan", ("sum", axis), source.shape, dtype, (_views.flip(source, axis) if reverse else source,)
    )
    return _views.flip(scan, axis) if reverse else scan


def squared_distance(a: Node, b: Node) -> Node:
    if not broadcast("sqdist", [a.shape, b.shape]):
        raise ShapeError(f"sqdist: shapes {a.shape} and {b.shape} have no last axis")
    squares = _elementwise.square(_elementwise.apply("sub", a, b))
    return total(squares, [len(squares.shape) - 1])


def matmul(a: Node, b: Node) -> Node:
    if not a.shape or not b.shape:
        raise ShapeError(f"matmul: both operands need a dimension, but got shapes {a.shape} and {b.shape}")
    if a.dtype is not b.dtype or a.dtype is torch.bool:
        raise DTypeError(f"matmul: operands need one numeric dtype, but got {_elementwise.describe([a, b])}")
    inner = b.shape[-2:][0]
    if a.shape[-1] != inner:
        raise ShapeError(
            f"matmul: shapes {a.shape} and {b.shape} have unequal inner sizes, {a.shape[-1]} and {inner}"
        )
    try:
        broadcast("matmul", [a.shape[:-2], b.shape[:-2]])
    except ShapeError:
        raise ShapeError(
            f"matmul: the batch dimensions of shapes {a.shape} and {b.shape} do not broadcast"
        ) from None
    summed = -1
    if len(b.shape) > 1:
        summed = -2
        b = _views.unsqueeze(b, -3) if len(a.shape) > 1 else b
        a = _views.unsqueeze(a, -1)
    products = _elementwise.apply("mul", a, b)
    return _reduce("sum", products, len(products.shape) + summed, products.dtype)
