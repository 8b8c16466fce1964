"""Remembers the views and reshapes that have been built, which are nearly half of a model's formulas.

Each follows from its operand's layout and a few integers, and so is the same in every layer and step.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops._compat.torch_internals import in_autocast
from lazyops._frontends.fuse import layouts
from lazyops._frontends.fuse.deferred import Deferred, Function, needs_gradient
from lazyops._graph import Node, Shape
from lazyops._graph.derived import Strides

NAMES = {"__getitem__", "expand", "permute", "reshape", "squeeze", "transpose", "unsqueeze", "view"}
MAX_KNOWN = 1024

_OPERANDS = (Deferred, Tensor, torch.nn.Parameter)
_BOUNDS = {int, type(None)}


class Reshaping(NamedTuple):
    """A node and its twin, without their operand."""

    kind: str
    attr: Hashable
    shape: Shape
    strides: Strides
    call: layouts.Call
    # The two functions of a `View`, unless torch would copy.
    viewing: tuple[Callable[[Node], Node], Callable[[Tensor], Tensor]] | None


known: dict[Hashable, Reshaping] = {}


def plain_arguments(args: Sequence[Any]) -> Hashable | None:
    """Those after the operand. None unless that is an ordinary tensor, and they are exactly integers."""
    return _plain(args[1:], may_nest=True) if args and type(args[0]) in _OPERANDS else None


def _plain(items: Iterable[Any], may_nest: bool = False) -> tuple[Any, ...] | None:
    """A tuple within a subscript's tuple would be an index."""
    keys: list[Any] = []
    for item in items:
        kind = type(item)
        if kind is int or item is None or item is Ellipsis:
            keys.append(item)
        elif kind is slice and {type(item.start), type(item.stop), type(item.step)} <= _BOUNDS:
            keys.append((slice, item.start, item.stop, item.step))
        elif may_nest and (kind is tuple or kind is torch.Size) and (inner := _plain(item)) is not None:
            keys.append(inner)
        else:
            return None
    return tuple(keys)


def key_of(name: str, function: Function, operand: Tensor, source: Node, arguments: Hashable) -> Hashable:
    """None for a slice of a reshape, which may be a matrix without its diagonal."""
    if name == "__getitem__" and source.kind == "reshape":
        return None
    layout = source.shape, operand.stride(), source.dtype, operand.is_cpu, needs_gradient(operand)
    return name, function, arguments, layout, in_autocast()


def remember(key: Hashable, source: Node, result: Any) -> None:
    """If the result is a single step from its source."""
    if not isinstance(result, Deferred):
        return
    node, view = result.node, result.view_of
    if node.kind in ("view", "reshape") and node.operands == (source,) and node.device == source.device:
        if len(known) >= MAX_KNOWN:
            known.clear()
        viewing = None if view is None else (view.of_node, view.of_tensor)
        known[key] = Reshaping(node.kind, node.attr, node.shape, node.twin.strides, node.twin.call, viewing)
