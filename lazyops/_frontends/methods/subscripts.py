"""What `t[...]` means: a view for ints and slices, then a gather for tensors and masks."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lazyops._compat import numpy_inputs
from lazyops._graph import Node, Shape, gathers, leaves, views
from lazyops._selections import selecting

_ALL = slice(None)
_BASIC = frozenset({int, slice, type(None)})


class _Mask(NamedTuple):
    shape: Shape
    positions: Sequence[Node]


def is_basic(key: Sequence[Any], shape: Shape) -> bool:
    """Whether `views.subscript` takes it as it is."""
    return _BASIC.issuperset(map(type, key)) and len(key) - key.count(None) <= len(shape)


def subscript(source: Node, key: Sequence[Any]) -> Node:
    """`key` is the subscript as a tuple, with nodes in place of lazy tensors."""
    if (lone := selecting.lone_mask(key, len(source.shape), _rank_if_mask)) is not None:
        source, flags = selecting.unnested(source, key[lone[0]], lone[1])
        key = (*[_ALL] * lone[1], flags)
    items = _without_ellipsis([_normalised(item, source) for item in key], source.shape)
    basic: list[Any] = []
    indices: dict[int, Node] = {}
    consumed = produced = 0
    for item in items:
        if isinstance(item, _Mask):
            if item.shape != source.shape[consumed : consumed + len(item.shape)]:
                raise IndexError(
                    f"a mask of shape {item.shape} does not match shape {source.shape} at dim {consumed}"
                )
            # A mask with no dimensions adds an axis, and then keeps its element or not.
            basic += [_ALL] * len(item.shape) or [None]
            indices.update(enumerate(item.positions, produced))
        elif isinstance(item, Node):
            basic.append(_ALL)
            indices[produced] = item
        else:
            basic.append(item)
        consumed += _dimensions_used(item)
        produced += len(item.positions) if isinstance(item, _Mask) else not isinstance(item, int)
    result = views.subscript(source, basic)
    # An index with no dimensions acts as an int does, so it has no say in where the others' shape goes.
    for axis in sorted((axis for axis, index in indices.items() if not index.shape), reverse=True):
        result = gathers.by_indices(result, {axis: indices.pop(axis)})
        indices = {k - (k > axis): index for k, index in indices.items()}
    return gathers.by_indices(result, indices) if indices else result


def _rank_if_mask(item: Any) -> int | None:
    return len(item.shape) if isinstance(item, Node) and item.dtype is torch.bool else None


def _mask(flags: Node, source: Node) -> _Mask:
    vector = flags if flags.shape else views.unsqueeze(flags, 0)
    is_placed = vector.device is not None or source.device is None
    return _Mask(
        flags.shape, selecting.positions(vector if is_placed else leaves.pinned(vector, source.device))
    )


def _normalised(item: Any, source: Node) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice) or type(item) is int:
        return item
    if isinstance(item, Node) and item.dtype is torch.bool:
        return _mask(item, source)
    if isinstance(item, np.integer):
        return operator.index(item)
    if isinstance(item, bool | np.bool_ | list | tuple | range):
        item = np.array(item)
        item = item if item.size else item.astype(np.int64)
    if isinstance(item, np.ndarray):
        is_mask = item.dtype in (np.bool_, np.uint8)
        item = numpy_inputs.tensor_of(item) if is_mask else leaves.from_array(item)
    if isinstance(item, torch.Tensor):
        if item.dtype in (torch.bool, torch.uint8):
            flags = leaves.from_tensor(item)  # which refuses a sparse one
            if flags.dtype is torch.bool and selecting.may_be_many(flags):
                return _mask(flags, source)
            positions = torch.atleast_1d(item).nonzero(as_tuple=True)
            return _Mask(tuple(item.shape), [leaves.from_tensor(each) for each in positions])
        item = leaves.from_tensor(item)
    if not isinstance(item, Node):
        raise IndexError(
            f"a subscript must be an int, a slice, None, ..., a list or a tensor, not {type(item).__name__} "
            f"(shape {source.shape})"
        )
    gathers.require_integer("index", item, source)
    return item


def _dimensions_used(item: Any) -> int:
    return 0 if item is None or item is Ellipsis else len(item.shape) if isinstance(item, _Mask) else 1


def _without_ellipsis(items: list[Any], shape: Shape) -> list[Any]:
    used = sum(map(_dimensions_used, items))
    if used > len(shape):
        raise IndexError(f"too many indices for shape {shape}: got {used}")
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    if len(dots) > 1:
        raise IndexError(f"a subscript can have only one ellipsis (shape {shape})")
    if dots:
        items[dots[0] : dots[0] + 1] = [_ALL] * (len(shape) - used)
    return items
