"""Reductions and the operations that are made of them. A node reduces one axis; several are nested."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from lazyops._codegen.vocabulary import Reduce
from lazyops._compat.torch_internals import autocasts
from lazyops._errors import DTypeError, ShapeError
from lazyops._graph import Amax, Node, TopK, device_of, elementwise, gathers, leaves, views
from lazyops._graph.shapes import axes_of, axis_of, broadcast


def reduced_axes(operation: str, source: Node, dim: Any) -> list[int]:
    """As in torch, an empty tuple means all dimensions, except to `any` and `all`."""
    if type(dim) is int:
        return axes_of(operation, dim, source.shape)
    if dim is None or (isinstance(dim, tuple | list) and not dim and operation not in ("any", "all")):
        return list(range(len(source.shape)))
    return sorted(axes_of(operation, dim, source.shape))


def reduce(name: str, source: Node, axis: int, dtype: torch.dtype, needed: Node | None = None) -> Node:
    if source.dtype.is_complex and name != "sum":
        elementwise.require_real({"shift": "logsumexp"}.get(name, name), source)
    shape, operands = source.shape, (source,) if needed is None else (source, needed)
    return Node("reduce", Reduce(name, axis), shape[:axis] + shape[axis + 1 :], dtype, operands)


def name_and_axes(node: Node) -> tuple[str, tuple[int, ...]]:
    """Of a "reduce" or an "amax"."""
    return node.attr if isinstance(node.attr, Amax) else (node.record(Reduce).name, (node.axis,))


def nested(name: str, source: Node, axes: Sequence[int], dtype: torch.dtype) -> Node:
    for axis in reversed(axes):
        source = reduce(name, source, axis, dtype)
    return source


def _require_elements(name: str, source: Node, axes: list[int]) -> None:
    elementwise.require_real(name, source)
    for axis in axes:
        if source.shape[axis] == 0:
            raise ShapeError(
                f"{name}: dimension {axis} of shape {source.shape} is empty, so it has no {name[-3:]}"
            )


def to_sum(source: Node, dtype: torch.dtype | None) -> tuple[Node, torch.dtype]:
    """The terms, and the dtype of their sum."""
    if dtype is None:
        return source, source.dtype if elementwise.is_inexact(source.dtype) else torch.int64
    dtype = leaves.supported(dtype, source.shape)
    return elementwise.cast(source, dtype), dtype


def total(source: Node, axes: Sequence[int], dtype: torch.dtype | None = None) -> Node:
    source, dtype = to_sum(source, dtype)
    return elementwise.cast(nested("sum", source, axes, dtype), dtype)


def product(source: Node, axes: Sequence[int], dtype: torch.dtype | None = None) -> Node:
    source, dtype = to_sum(source, dtype)
    return elementwise.cast(nested("prod", source, axes, dtype), dtype)


def product_of_others(source: Node, axis: int) -> Node:
    """For each element, in linear time, and right at zeros."""
    is_zero = elementwise.apply("eq", source, 0)
    factors = elementwise.where(is_zero, 1, source)
    whole = views.unsqueeze(product(factors, [axis]), axis)
    zeros = views.unsqueeze(total(is_zero, [axis]), axis)
    return elementwise.where(
        elementwise.apply("eq", zeros, elementwise.cast(is_zero, zeros.dtype)),
        elementwise.apply("div", whole, factors),
        0,
    )


def extreme(name: str, source: Node, axes: list[int]) -> Node:
    """The first winner gets the gradient."""
    _require_elements(name, source, axes)
    return nested(name, source, axes, source.dtype)


def shared_extreme(name: str, source: Node, axes: list[int]) -> Node:
    """The winners share the gradient."""
    if not axes or not source.dtype.is_floating_point:
        return extreme(name, source, axes)
    _require_elements(name, source, axes)
    shape = tuple(size for axis, size in enumerate(source.shape) if axis not in axes)
    return Node("amax", Amax(name, tuple(axes)), shape, source.dtype, (source,))


def quantified(name: str, source: Node, axes: list[int]) -> Node:
    """`any` or `all`."""
    if any(source.shape[axis] == 0 for axis in axes):
        shape = [size for axis, size in enumerate(source.shape) if axis not in axes]
        result = leaves.filled(shape, name == "all", torch.bool, source.device)
    else:
        result = nested("max" if name == "any" else "min", elementwise.truth(source), axes, torch.bool)
    return elementwise.cast(result, torch.uint8) if source.dtype is torch.uint8 else result


def topk(source: Node, k: int, dim: int, largest: bool) -> tuple[Node, Node]:
    elementwise.require_real("topk", source)
    axis, k, shape = axis_of("topk", dim, source.shape), operator.index(k), source.shape
    if not 0 <= k <= (shape[axis] if shape else 1):
        raise ShapeError(f"topk: k = {k} is out of range for dim {dim} of shape {shape}")
    if not shape:
        return source, leaves.constant(0, torch.int64, source.device)
    shape = (*shape[:axis], k, *shape[axis + 1 :])
    return (
        Node("topk", TopK(axis, bool(largest), "values"), shape, source.dtype, (source,)),
        Node("topk", TopK(axis, bool(largest), "indices"), shape, torch.int64, (source,)),
    )


def position_of_extreme(name: str, source: Node, axes: list[int]) -> Node:
    """Of several `axes`, which are adjacent, the position in row-major order."""
    _require_elements(name, source, axes)
    if not axes:
        return leaves.constant(0, torch.int64, source.device)
    if len(axes) == 1:
        return reduce(name, source, axes[0], torch.int64)
    # Find the first slice that holds the extreme, then look inside that slice alone.
    first, position = axes[0], None
    for last in reversed(axes):
        per_slice = extreme(name[-3:], source, list(range(first + 1, last + 1)))
        here = reduce(name, per_slice, first, torch.int64)
        if position is None:
            position = here
        else:
            position = elementwise.apply("mul", position, leaves.size(source.shape[first]))
            position = elementwise.apply("add", position, here)
        if name.startswith("sole"):  # which is negative for a tie
            position = elementwise.where(elementwise.apply("lt", here, 0), here, position)
        places = views.with_axes(here, range(first, last + 1))
        source = views.squeeze(gathers.at_positions(source, first, places), first)
    assert position is not None
    return position


def nonzero(source: Node) -> Node:
    """The number of its rows depends on the data, so nothing lazy is made of it."""
    if not source.numel:
        return leaves.filled((0, len(source.shape)), 0, torch.int64, source.device)
    flags = elementwise.truth(source if source.shape else views.unsqueeze(source, 0))
    return Node("nonzero", None, (0, len(flags.shape)), torch.int64, (flags,))


def matmul(a: Node, b: Node) -> Node:
    if not a.shape or not b.shape:
        raise ShapeError(f"matmul: both operands need a dimension, but got shapes {a.shape} and {b.shape}")
    # Under autocast a layer's half output may meet a float32 tensor, and torch multiplies them.
    if a.dtype is not b.dtype and autocasts(device_of(a if a.device else b).type):
        a, b = elementwise.widened(a), elementwise.widened(b)
    if a.dtype is not b.dtype or a.dtype is torch.bool:
        raise DTypeError(f"matmul: operands need one numeric dtype, but got {elementwise.describe([a, b])}")
    inner = b.shape[-2:][0]
    if a.shape[-1] != inner:
        raise ShapeError(
            f"matmul: shapes {a.shape} and {b.shape} have unequal inner sizes, {a.shape[-1]} and {inner}"
        )
    try:
        if len(b.shape) > 2:
            broadcast("matmul", [a.shape[:-2], b.shape[:-2]])
    except ShapeError:
        raise ShapeError(
            f"matmul: the batch dimensions of shapes {a.shape} and {b.shape} do not broadcast"
        ) from None
    summed = -1
    if len(b.shape) > 1:
        summed = -2
        b = views.unsqueeze(b, -3) if len(a.shape) > 1 else b
        a = views.unsqueeze(a, -1)
    products = elementwise.apply("mul", a, b)
    return reduce("sum", products, len(products.shape) + summed, products.dtype)
