"""One call of a fused function. Each of torch's operations becomes a formula, or else runs in torch."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lazyops import _torch_functions, _torch_internals
from lazyops._elementwise import alias
from lazyops._errors import DeviceError, DTypeError, ShapeError, Unsupported, users_stack_level
from lazyops._expression import Expression
from lazyops._fuse import autocast, routes, writes
from lazyops._fuse.deferred import Deferred, View, mapped, root_of, tensors_in
from lazyops._fuse.factories import FACTORIES
from lazyops._fuse.values import Values
from lazyops._graph import Node
from lazyops._reduction_methods import Reducible, ValuesAndIndices

# What building a formula raises for arguments that it does not take. torch may take them, or has its own error.
_REFUSALS = (Unsupported, TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError)

_local = threading.local()


def _current() -> Trace | None:
    return getattr(_local, "trace", None)


def is_recording() -> bool:
    trace = _current()
    return trace is not None and trace.is_recording()


def _custom_function(name: str, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    trace = _current()
    if (trace is not None and trace.is_recording()) or any(isinstance(each, Deferred) for each in args):
        return (trace or Trace()).in_torch(name, apply, args, kwargs)
    return apply(*args, **kwargs)


@functools.cache
def _intercept_custom_functions() -> None:
    _torch_internals.intercept_custom_functions(_custom_function)


class _Result:
    """Takes a deferred result's place, so that what else still refers to that can be told."""

    __slots__ = ("position",)

    def __init__(self, position: int) -> None:
        self.position = position


class Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.values = Values(self)
        self.ran_in_torch: dict[str, None] = {}
        self._level = _torch_internals.transform_level()
        self._arguments: Any = None
        # While it is set, torch's operations are this package's own, or inside one that runs in torch.
        self._busy = True

    def is_recording(self) -> bool:
        return not self._busy and _torch_internals.transform_level() == self._level

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outline, results = self._recorded(function, args, kwargs)
        with _torch_internals.without_torch_functions():
            tensors = self.values.finish(results)
            self.values.make_plain()
        return mapped(outline, _Result, lambda result: tensors[result.position])

    def formula(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Node]:
        _, results = self._recorded(function, args, kwargs)
        return list(dict.fromkeys(node for node, _ in results))

    def _recorded(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[tuple[Node, bool]]]:
        _intercept_custom_functions()
        outer, self._arguments = _current(), (args, kwargs)
        _local.trace, self._busy = self, False
        try:
            with self:
                returned = function(*args, **kwargs)
        finally:
            _local.trace, self._busy, self._arguments = outer, True, None
        results: list[tuple[Node, bool]] = []

        def outlined(value: Deferred) -> Any:
            if not isinstance(root_of(value), Deferred):
                return self.values.tensor_of(value)
            results.append((self.values.node_of(value, records=False), value.records))
            return _Result(len(results) - 1)

        with _torch_internals.without_torch_functions():
            return mapped(returned, Deferred, outlined), results

    def node_of(self, tensor: Tensor) -> Node:
        with _torch_internals.without_torch_functions():
            return self.values.node_of(tensor, torch.is_grad_enabled())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(function, args, kwargs or {}, types)

    def handle(self, function: Callable[..., Any], args: Any, kwargs: Any, types: Sequence[type] = ()) -> Any:
        name = _torch_functions.name_of(function)
        if name in routes.METADATA:
            return self._metadata(name, function, args, kwargs)
        for kind in types:
            if issubclass(kind, Expression):
                return kind.__torch_function__(function, types, args, kwargs)  # type: ignore[attr-defined]
        reason = "it is outside the fused function"
        if self.is_recording():
            if routes.stays_in_torch(name, args, kwargs):
                return function(*args, **kwargs)
            reason = (
                "the compiler lacks it" if set(types) <= {Deferred, Tensor} else "it has a tensor subclass"
            )
            if set(types) <= {Deferred, Tensor}:
                self._busy = True
                try:
                    return self._as_formula(name, function, args, kwargs)
                except _REFUSALS as refusal:
                    if isinstance(
                        refusal, ShapeError | DTypeError | DeviceError | IndexError
                    ) and self._has_pairs(args, kwargs):
                        raise
                    reason = (
                        str(refusal)
                        if isinstance(refusal, Unsupported)
                        else f"it does not take these arguments ({refusal})"
                    )
                finally:
                    self._busy = False
        elif not self._busy:
            warnings.warn(
                "a torch.func transform inside a fused function runs as plain torch; fuse the function that it takes",
                stacklevel=users_stack_level(),
            )
        return self.in_torch(name, function, args, kwargs, reason)

    def _metadata(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with _torch_internals.without_torch_functions():
            if args and isinstance(args[0], Deferred):
                if args[0].stored is not None:
                    args = (args[0].stored, *args[1:])
                elif name == "requires_grad":
                    return args[0].needs_gradient
            return function(*args, **kwargs)

    def _has_pairs(self, *arguments: Any) -> bool:
        with _torch_internals.without_torch_functions():
            self._measure(arguments)
            return any(
                isinstance(x, Deferred) and x.stored is None and not self.values.can_store(x)
                for x in tensors_in(arguments)
            )

    def _measure(self, arguments: Any) -> None:
        tensors = tensors_in((arguments, self._arguments))
        self.values.inputs.measure(tensor for tensor in tensors if not isinstance(tensor, Deferred))

    def in_torch(
        self,
        name: str,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        reason: str = "the compiler lacks it",
    ) -> Any:
        was_busy, self._busy = self._busy, True
        try:
            with _torch_internals.without_torch_functions():
                if name == "__repr__" and self._has_pairs(args):
                    return f"tensor(<pairwise, not stored>, size={args[0].node.shape}, dtype={args[0].node.dtype})"
                written = tensors_in(writes.written_argument(name, args, kwargs))
                operands = tensors_in((args, kwargs))
                if any(isinstance(each, Deferred) for each in operands):
                    self._measure(operands)
                    self.ran_in_torch[name] = None
                    self.values.store(operands, name.rpartition(".")[2], reason, written)
                    args, kwargs = mapped((args, kwargs), Deferred, self.values.tensor_of)
                for tensor in tensors_in(writes.written_argument(name, args, kwargs)):
                    self.values.inputs.before_writing(tensor)
            result = function(*args, **kwargs)
            # An in-place operation returns its target itself.
            return (
                written[0]
                if len(written) == 1 and result is writes.written_argument(name, args, kwargs)
                else result
            )
        finally:
            self._busy = was_busy

    def _as_formula(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_write = writes.written_argument(name, args, kwargs) is not None
        if not (is_write or name in FACTORIES or name in routes.COPIES or _torch_functions.is_known(name)):
            raise Unsupported("the compiler lacks it")
        with _torch_internals.without_torch_functions():
            if routes.is_better_in_torch(name, args, kwargs, self._has_pairs):
                raise Unsupported("torch is quicker")
            if name == "__getitem__":
                args = (args[0], self._subscript(args[1]))
            build = self._write if is_write else self._build
            try:
                return build(name, function, args, kwargs)
            except (TypeError, DeviceError):
                # A tensor with no dimensions may stand for a number, or be on the CPU.
                rest, keywords = mapped((args[1:], kwargs), Tensor, self._as_number)
                return build(name, function, (*args[:1], *rest), keywords)

    def _stored(self, value: Tensor, name: str, reason: str) -> Tensor:
        self._measure(value)
        self.values.store([value], name, reason, ())
        return self.values.tensor_of(value)

    def _as_number(self, value: Tensor) -> Any:
        if value.ndim:
            return value
        stored = self._stored(value, "", "")
        return stored if stored.is_floating_point() else stored.item()

    def _subscript(self, key: Any) -> tuple[Any, ...]:
        """As a tuple, so that a lone index means what it does in torch. A mask decides the shape, so it is read now."""

        def normalised(item: Any) -> Any:
            if isinstance(item, slice):
                bounds = mapped((item.start, item.stop, item.step), Tensor, self._as_number)
                return slice(*bounds)
            if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
                return self._stored(
                    item, "indexing by a mask", "its result's shape depends on the data"
                ).bool()
            return mapped(item, Tensor, self._as_number) if isinstance(item, list) else item

        return tuple(map(normalised, key if isinstance(key, tuple) else (key,)))

    def _lazy(self, name: str, arguments: Any) -> tuple[Any, bool]:
        """The arguments with formulas for tensors, and whether any of those needs a gradient."""
        records, needs_gradient = torch.is_grad_enabled(), False

        def lazy(tensor: Tensor) -> Reducible:
            nonlocal needs_gradient
            real = tensor.stored if isinstance(tensor, Deferred) else tensor
            needs_gradient |= tensor.needs_gradient if real is None else real.requires_grad  # type: ignore[attr-defined]
            return Reducible._wrap(self.values.node_of(tensor, records))

        arguments = mapped(arguments, Tensor, lazy)
        return autocast.converted(
            name, arguments
        ) if _torch_internals.in_autocast() else arguments, needs_gradient

    def _build(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        (operands, keywords), needs_gradient = self._lazy(name, (args, kwargs))
        records = torch.is_grad_enabled()
        if name in FACTORIES:
            return self.values.new(FACTORIES[name](*operands, **keywords), records, False)
        if name in routes.COPIES:
            is_kept = name == "contiguous" and root_of(args[0]) is args[0]
            node = operands[0]._node
            return args[0] if is_kept else self.values.new(alias(node, node.dtype), records, needs_gradient)

        def result_of(receiver: Any, *others: Any) -> Any:
            return _torch_functions.call(name, (receiver, *others), keywords, lazy=True)

        def deferred(result: Expression, part: int | None = None) -> Tensor:
            if operands and isinstance(operands[0], Expression) and result._node is operands[0]._node:
                if name in routes.CONVERSIONS:
                    return args[0]  # type: ignore[no-any-return]
                result = result._wrap(alias(result._node, result.dtype))
            value = self.values.new(result._node, records, needs_gradient and name != "detach")
            if is_view:

                def chosen(parts: Any) -> Any:
                    return parts if part is None else parts[part]

                value.base_node = self.values.contents(args[0])
                value.view_of = View(
                    args[0],
                    lambda node: chosen(result_of(Reducible._wrap(node), *others))._node,
                    lambda tensor: chosen(function(tensor, *shapes, **kwargs)),
                )
            return value

        if is_view := bool(args) and routes.gives_view(name, args):
            others, shapes = operands[1:], mapped(args[1:], Tensor, _only_its_shape)
        result = _torch_functions.call(name, operands, keywords, lazy=True)
        if isinstance(result, Expression):
            return deferred(result)
        parts = tuple(deferred(each, part) for part, each in enumerate(result))
        return getattr(torch.return_types, name)(parts) if isinstance(result, ValuesAndIndices) else parts

    def _write(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        target = args[0] if args else None
        root = None if target is None or kwargs.get("out") is not None else root_of(target)
        if not isinstance(root, Deferred) or not isinstance(target, Deferred):
            raise Unsupported("it writes to memory")
        self._measure(args)
        is_partial = root is not target or name == "__setitem__"
        takes_numbers = not any(each.ndim for each in tensors_in(args[-1] if args[1:] else ()))
        # A chain of partial writes would make every read search through all of them.
        if (
            is_partial
            and self.values.can_store(root)
            and (self.values.is_of_the_order_of_inputs(root.node) or not takes_numbers)
        ):
            raise Unsupported("it writes to memory")
        records = torch.is_grad_enabled()
        if name.removesuffix("_") in routes.VIEWS or (root.needs_gradient and not records):
            raise Unsupported("it changes more than the elements")
        ((old, *operands), keywords), needs_gradient = self._lazy("", (args, kwargs))
        contents = writes.contents_after(name, old, operands, keywords)
        if root is not target:
            contents = writes.written_through(target.node, root.node, contents)
        self.values.assign(root, contents, records, needs_gradient or root.needs_gradient)
        return None if name == "__setitem__" else target


def _only_its_shape(tensor: Tensor) -> Tensor:
    return torch.empty((), device="cpu").expand(tensor.shape)
