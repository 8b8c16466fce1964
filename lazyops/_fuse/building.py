"""Turns one of torch's calls into deferred values, or raises `Unsupported` to leave it to torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazyops import _torch_functions, _torch_internals
from lazyops._elementwise import alias
from lazyops._errors import DeviceError, Unsupported
from lazyops._expression import Expression
from lazyops._fuse import autocast, routes, writes
from lazyops._fuse.deferred import Deferred, View, mapped, root_of, tensors_in
from lazyops._fuse.factories import FACTORIES
from lazyops._fuse.values import Values
from lazyops._reduction_methods import Reducible, ValuesAndIndices


def as_formula(values: Values, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    is_write = writes.written_argument(name, args, kwargs) is not None
    if not (is_write or _torch_functions.is_known(name) or name in FACTORIES or name in routes.COPIES):
        raise Unsupported("the compiler lacks it")
    if routes.is_better_in_torch(name, args, kwargs, values.has_pairs):
        raise Unsupported("torch is quicker")
    if name == "__getitem__" and not writes.is_basic(args[1]):
        args = (args[0], _subscript(values, args[1]))
    build = (
        functools.partial(_write, values, name)
        if is_write
        else functools.partial(_result, values, name, function)
    )
    try:
        return build(args, kwargs)
    except (TypeError, DeviceError):
        # A tensor with no dimensions may stand for a number, or be on the CPU.
        rest, keywords = mapped((args[1:], kwargs), Tensor, functools.partial(_as_number, values))
        return build((*args[:1], *rest), keywords)


def _as_number(values: Values, value: Tensor) -> Any:
    if value.ndim:
        return value
    stored = values.read(value, "item", "it is a number")
    return stored if stored.is_floating_point() else stored.item()


def _subscript(values: Values, key: Any) -> tuple[Any, ...]:
    """As a tuple, so that a lone index means what it does in torch."""
    as_number = functools.partial(_as_number, values)

    def normalised(item: Any) -> Any:
        if isinstance(item, slice):
            return slice(*mapped((item.start, item.stop, item.step), Tensor, as_number))
        if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
            return values.read(item, "indexing by a mask", "its result's shape depends on the data").bool()
        return mapped(item, Tensor, as_number) if isinstance(item, list) else item

    return tuple(map(normalised, key if isinstance(key, tuple) else (key,)))


def _lazy(values: Values, args: Any, kwargs: Any) -> tuple[list[Any], Any, bool]:
    """The arguments with formulas for tensors, and whether any of those needs a gradient."""
    records, needs_gradient = torch.is_grad_enabled(), False

    def lazy(tensor: Tensor) -> Reducible:
        nonlocal needs_gradient
        if not isinstance(tensor, Deferred):
            needs_gradient |= tensor.requires_grad
        else:
            needs_gradient |= tensor.needs_gradient if tensor.stored is None else tensor.stored.requires_grad
        return Reducible._wrap(values.node_of(tensor, records))

    operands = [mapped(each, Tensor, lazy) for each in args]
    return operands, mapped(kwargs, Tensor, lazy) if kwargs else kwargs, needs_gradient


def _result(values: Values, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    operands, keywords, needs_gradient = _lazy(values, args, kwargs)
    if name in FACTORIES:
        return values.new(FACTORIES[name](*operands, **keywords), False)
    if _torch_internals.in_autocast():
        operands, keywords = autocast.converted(name, (operands, keywords))
    if name == "contiguous" and root_of(args[0]) is args[0]:
        return args[0]
    result = (
        operands[0] if name in routes.COPIES else _torch_functions.call(name, operands, keywords, lazy=True)
    )

    def deferred(part: Expression, position: int | None = None) -> Tensor:
        node = part._node
        if operands and isinstance(operands[0], Expression) and node is operands[0]._node:
            if name in routes.CONVERSIONS:
                return args[0]
            node = alias(node, node.dtype)
        value = values.new(node, needs_gradient and name != "detach")
        if args and routes.gives_view(name, args):
            value.base_node = values.contents(args[0])
            value.view_of = _view(name, function, args, kwargs, position)
        return value

    if isinstance(result, Expression):
        return deferred(result)
    parts = tuple(deferred(part, position) for position, part in enumerate(result))
    return getattr(torch.return_types, name)(parts) if isinstance(result, ValuesAndIndices) else parts


def _view(name: str, function: Callable[..., Any], args: Any, kwargs: Any, position: int | None) -> View:
    # Any other tensor, as in `expand_as`, gives only its shape.
    rest, keywords = mapped(
        (args[1:], kwargs), Tensor, lambda other: torch.empty((), device="cpu").expand(other.shape)
    )

    def chosen(result: Any) -> Any:
        return result if position is None else result[position]

    return View(
        args[0],
        lambda node: (
            chosen(_torch_functions.call(name, (Reducible._wrap(node), *rest), keywords, lazy=True))._node
        ),
        lambda tensor: chosen(function(tensor, *rest, **keywords)),
    )


def _write(values: Values, name: str, args: Any, kwargs: Any) -> Any:
    target = args[0] if args and kwargs.get("out") is None else None
    if not isinstance(target, Deferred) or not isinstance(root := root_of(target), Deferred):
        raise Unsupported("it writes to memory")
    if (root is not target or name == "__setitem__") and not values.has_pairs(root):
        # A chain of partial writes would make every read search through them all.
        takes_numbers = not any(each.ndim for each in tensors_in(args[-1] if args[1:] else ()))
        if values.is_of_the_order_of_inputs(root.node) or not takes_numbers:
            raise Unsupported("it writes to memory")
    if name.removesuffix("_") in routes.VIEWS or (root.needs_gradient and not torch.is_grad_enabled()):
        raise Unsupported("it changes more than the elements")
    (old, *operands), keywords, needs_gradient = _lazy(values, args, kwargs)
    contents = writes.contents_after(name, old, operands, keywords)
    if root is not target:
        contents = writes.written_through(target.node, root.node, contents)
    values.assign(root, contents, needs_gradient or root.needs_gradient)
    return None if name == "__setitem__" else target
