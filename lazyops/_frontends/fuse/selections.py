"""Selections in a fused function: a large mask's positions are values without memory, like any other."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lazyops._codegen.vocabulary import dense_strides
from lazyops._errors import DTypeError
from lazyops._frontends.fuse.deferred import Deferred, needs_gradient
from lazyops._frontends.fuse.tape import Twin, twin_of
from lazyops._frontends.fuse.values import SIZE_FLOOR, Values
from lazyops._graph import Node, leaves, views
from lazyops._graph.elementwise import alias, truth
from lazyops._graph.shapes import broadcast
from lazyops._selections import selecting

_MASKS = (torch.bool, torch.uint8)


def is_large_mask(values: Values, mask: Tensor) -> bool:
    return mask.dtype is torch.bool and (mask.numel() > SIZE_FLOOR or values.has_pairs(mask))


def positions(values: Values, flags: Tensor, device: torch.device | None = None) -> tuple[Tensor, ...]:
    """As `nonzero(as_tuple=True)`. A mask that is on no device yet is counted on `device`."""
    node = truth(values.node_of(flags, records=False))
    if node.device is None and device is not None:
        node = leaves.pinned(node, device)
    values.ran_apart["nonzero"] = None
    with values.reading(node):
        columns = selecting.positions(node)
    return tuple(
        x.data if isinstance(x.data, Tensor) else values.new(alias(x, x.dtype), False) for x in columns
    )


def table(values: Values, flags: Node) -> Tensor:
    """As `nonzero`. It has no memory if the positions are themselves pairwise."""
    found = selecting.table(truth(flags))
    return (
        found
        if isinstance(found, Tensor)
        else values.new(found, False, Twin(found.shape, (1, found.shape[0])))
    )


def require_fit(source: Tensor, key: Any, mask: Tensor) -> None:
    """Its positions alone could be in range even so."""
    items = key if isinstance(key, tuple) else (key,)
    used = [
        0 if x is None or x is Ellipsis else x.ndim if getattr(x, "dtype", None) in _MASKS else 1
        for x in items
    ]
    for place in (k for k, item in enumerate(items) if item is mask):
        is_from_end = any(item is Ellipsis for item in items[:place])
        axis = source.ndim - sum(used[place:]) if is_from_end else sum(used[:place])
        if axis < 0 or mask.shape != source.shape[axis : axis + mask.ndim]:
            shapes = tuple(mask.shape), tuple(source.shape)
            raise IndexError(
                f"a mask of shape {shapes[0]} does not match shape {shapes[1]} at dim {max(axis, 0)}"
            )


def alike(values: Values, input: Tensor, mask: Tensor, out: None = None) -> tuple[Tensor, Tensor]:
    """The operands of `masked_select`, broadcast to one shape."""
    if mask.dtype is not torch.bool:
        raise DTypeError(f"masked_select: the mask must be bool, but is {mask.dtype} {tuple(mask.shape)}")
    shape = broadcast("masked_select", [tuple(input.shape), tuple(mask.shape)])

    def widened(tensor: Tensor) -> Tensor:
        node = values.node_of(tensor, torch.is_grad_enabled())
        # Its gradient is laid out like it, where that of a subscript is contiguous.
        if node.shape == shape and (tensor.is_contiguous() or not needs_gradient(tensor)):
            return tensor
        return _derived(values, tensor, node, views.expand(node, shape))

    return widened(input), widened(mask)


def _derived(values: Values, tensor: Tensor, old: Node, new: Node) -> Tensor:
    twin = Twin(new.shape, dense_strides(new.shape), [twin_of(old)])
    return values.new(alias(new, new.dtype), needs_gradient(tensor), twin)


def unnested(values: Values, source: Tensor, key: Any) -> tuple[Tensor, Any]:
    """For a lone mask that is itself a selection, the dense source and mask that select the same."""
    items = key if isinstance(key, tuple) else (key,)
    if (place := selecting.lone_mask(items, source.ndim, _rank_if_mask)) is None:
        return source, key
    position, axis = place
    records = torch.is_grad_enabled()
    old, flags = values.node_of(source, records), values.node_of(items[position], records=False)
    with values.reading(flags):
        dense, both = selecting.unnested(old, flags, axis)
    if both is flags:
        return source, key
    return _derived(values, source, old, dense), (*[slice(None)] * axis, values.new(both, False))


def _rank_if_mask(item: Any) -> int | None:
    return item.ndim if isinstance(item, Deferred) and item.dtype is torch.bool else None
