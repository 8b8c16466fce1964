"""A function of torch's that has no spelling here, run on tensors without memory to see its operators.

Each operator is one of ours, or is decomposed by torch into others, or runs in torch on strips of rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops._codegen.vocabulary import dense_strides
from lazyops._compat import torch_internals, torch_operators
from lazyops._compat.torch_operators import Operator
from lazyops._errors import MISTAKES, SettingError, Unsupported
from lazyops._evaluation.evaluate import evaluate
from lazyops._frontends import in_strips, separable
from lazyops._frontends.methods.scans import Scannable
from lazyops._frontends.torch_functions import operators
from lazyops._frontends.torch_functions.factories import FACTORIES
from lazyops._graph import MAX_RANK, Node, device_of, leaves
from lazyops._graph.elementwise import apply, cast, detached, is_inexact, isfinite, where
from lazyops._graph.expression import Expression

# From the name of a function of ours and its arguments, its result. It raises `Unsupported` if there is none.
Speller = Callable[[str, Sequence[Any], Mapping[str, Any]], Any]

# Their operators say nothing of the elements.
_OF_OBJECTS = {
    "item", "data", "requires_grad_", "retain_grad", "is_leaf", "retains_grad", "output_nr", "set_",
}  # fmt: skip
CONVERSIONS = {
    "bool", "byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double", "cfloat",
    "cdouble",
}  # fmt: skip


class Decomposed(NamedTuple):
    # What the function returned, with lazy values for its tensors.
    result: Any
    # Whether that would share the memory of an operand.
    is_view: bool
    # The contents of its first tensor afterwards.
    first: Node


class _Value(Tensor):
    node: Node
    # The value that it is a view of.
    base: _Value | None = None
    # Whether a write to it would have to reach another.
    is_aliased = False

    @staticmethod
    def of(node: Node, device: torch.device) -> _Value:
        make = torch_internals.tensor_without_memory
        value: _Value = make(_Value, node.shape, dense_strides(node.shape), dtype=node.dtype, device=device)
        value.node = node
        return value

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported("it needs the elements")


def is_of_operators(name: str) -> bool:
    """Whether the function of this name only calls torch's operators, and so can be tried without harm."""
    if name in CONVERSIONS or name.startswith(f"{torch.ops.aten.add.__module__}."):
        return True
    is_python = name.startswith("nn.") or name in torch.functional.__all__
    is_operator = not name.startswith("__") and any(
        hasattr(torch.ops.aten, x) for x in (name, f"special_{name}")
    )
    return (is_python or is_operator) and name not in _OF_OBJECTS


def _mapped(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: _mapped(each, kind, function) for key, each in value.items()}
    if not isinstance(value, list | tuple) or isinstance(value, torch.Size):
        return value
    items = [_mapped(each, kind, function) for each in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


def _found(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    _mapped(value, kind, found.append)
    return found


def decomposed(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    spell: Speller,
    writes: bool = False,
) -> Decomposed:
    """Every tensor among the arguments is lazy. With `writes`, the function may change the first."""
    if not (given := _found((args, kwargs), Expression)):
        raise Unsupported("it has no tensor to work on")
    device = device_of(next((x._node for x in given if x._node.device), given[0]._node))
    run = _Run(spell, device)
    with run.interpreter.listening():
        values = {id(x): _Value.of(x._node, device) for x in given}
        for position, value in enumerate(values.values()):
            value.is_aliased = bool(position) or not writes
        args, kwargs = _mapped((args, kwargs), Expression, lambda x: values[id(x)])
        try:
            result = function(*args, **kwargs)
        except MISTAKES:
            raise
        except ValueError as error:
            raise SettingError(str(error)) from None
        except (RuntimeError, TypeError, AssertionError, AttributeError) as error:
            raise Unsupported(f"torch refuses these arguments ({error})") from None
    operands, bases = list(values.values()), list[_Value]()

    def lazy(value: Tensor) -> Expression:
        if not isinstance(value, _Value):
            return given[0]._wrap(leaves.from_tensor(value.clone()))
        bases.append(value if value.base is None else value.base)
        return given[0]._wrap(value.node)

    result = _mapped(result, Tensor, lazy)
    return Decomposed(result, any(x is y for x in bases for y in operands), operands[0].node)


class _Run:
    def __init__(self, spell: Speller, device: torch.device) -> None:
        self._spell, self._device = spell, device
        self.interpreter = torch_operators.Interpreter(self._handle)
        # The operators that are being decomposed. That of a special function leads back to it.
        self._open: list[Operator] = []

    def _handle(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = torch_operators.name_of(operator)
        if operator.namespace not in ("aten", "prims"):
            raise Unsupported(f"the compiler lacks {operator}")
        if _is_random(operator) and not torch_operators.is_composite(operator):
            raise Unsupported("its random numbers are not lazy")
        if name == "_local_scalar_dense":
            with torch_operators.as_outside(), torch.no_grad():
                return evaluate([_lazy(args[0])._node])[0].item()
        if torch_operators.writes(operator):
            return self._write(operator, args, kwargs)
        records, result = torch.is_grad_enabled(), self._result(operator, args, kwargs)
        if not records:
            result = self._detached(result)
        elif name.lstrip("_").startswith("native_") and isinstance(result, tuple):  # a norm's statistics
            result = result[0], *self._detached(result[1:])
        if operator.is_view and not torch_operators.is_composite(operator) and isinstance(args[0], _Value):
            _mapped(result, _Value, functools.partial(_note_view, args[0]))
        return result

    def _write(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, target = torch_operators.name_of(operator), args[0] if args else None
        plain = torch_operators.find(name.removesuffix("_"), torch_operators.overload_of(operator))
        if torch_operators.is_composite(operator) and (plain is None or plain is operator):
            return self._decomposed(operator, args, kwargs)
        if plain in (None, operator) or not isinstance(target, _Value) or target.is_aliased:
            raise Unsupported(f"{name} writes to memory")
        node = self._handle(plain, args, kwargs).node
        if torch.Tag.inplace_view in operator.tags:
            return _Value.of(node, self._device)
        if node.shape != target.node.shape or not torch.can_cast(node.dtype, target.dtype):
            raise Unsupported(f"the result of {name} does not fit its target")
        node, old = cast(node, target.dtype), target.node
        if (
            not torch.is_grad_enabled() and old.dtype.is_floating_point
        ):  # the old contents keep their gradient
            node = apply("add", node, where(isfinite(old), apply("sub", old, detached(old)), 0))
        target.node, target.is_aliased = node, False
        return target

    def _result(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, is_aten = torch_operators.name_of(operator), operator.namespace == "aten"
        lazy = _mapped((args, kwargs), Tensor, _lazy)
        ways: list[Callable[[], Any]] = []
        if is_aten:
            ways.append(lambda: self._ours(operator, *lazy))
        if is_aten and name in separable.RULES:
            ways.append(lambda: self._in_strips(operator, lazy, separable.RULES[name]))
        if name not in operators.UNLIKE_THEIR_DECOMPOSITIONS and not self._is_circular(operator):
            ways.append(lambda: self._decomposed(operator, args, kwargs))
        if not _is_random(operator):  # or the backward pass would see other numbers
            if is_aten and (torch.Tag.pointwise in operator.tags or name in separable.POINTWISE):
                ways.append(lambda: self._in_strips(operator, lazy, separable.pointwise))
            ways.append(lambda: self._in_torch(operator, lazy))
        reasons = []
        for way in ways:
            try:
                return way()
            except Lacking:
                pass
            except Unsupported as refusal:
                reasons.append(refusal)
        if reasons or self._open:
            raise reasons[0] if reasons else Unsupported(f"the compiler lacks {name}")
        raise Lacking("the compiler lacks it")

    def _in_torch(self, operator: Operator, lazy: Any) -> Any:
        """Of constants, as for a window, or of a few integers, as for the counts of repeats."""
        nodes = list(dict.fromkeys(x._node for x in _found(lazy, Expression)))
        if any(is_inexact(x.dtype) or in_strips.is_too_large(x.numel, x, [x]) for x in nodes):
            raise Lacking
        with torch_operators.as_outside(), torch.no_grad():
            tensors = {node: evaluate([node])[0] for node in nodes}
            args, kwargs = _mapped(lazy, Expression, lambda x: tensors[x._node])
            result = operator(*args, **kwargs)
        return self._values(_mapped(result, Tensor, _lazy))

    def _detached(self, result: Any) -> Any:
        return _mapped(result, _Value, lambda x: _Value.of(detached(x.node), self._device))

    def _is_circular(self, operator: Operator) -> bool:
        return operator in self._open and (
            self._open[-1].namespace == "prims" or self._open.count(operator) > MAX_RANK
        )

    def _values(self, result: Any) -> Any:
        return _mapped(result, Expression | Node, lambda x: _Value.of(getattr(x, "_node", x), self._device))

    def _ours(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = torch_operators.name_of(operator)
        try:
            if name in FACTORIES:
                return self._values(
                    FACTORIES[name](*args, **{**kwargs, "device": None, "memory_format": None})
                )
            if name in operators.SPELLINGS and torch_operators.overload_of(operator) != "dtype":
                with torch_operators.as_outside():
                    result = operators.SPELLINGS[name](*args, **kwargs)
                return self._values(result)
            if operator.is_view and torch_operators.is_composite(operator):  # it may copy
                raise Lacking
            with torch_operators.as_outside():
                result = self._spell(operators.RENAMED.get(name, name.removeprefix("special_")), args, kwargs)
        except MISTAKES:
            raise
        except (Unsupported, TypeError):
            raise Lacking from None
        return self._values(tuple(result) if isinstance(result, tuple) else result)

    def _in_strips(self, operator: Operator, lazy: Any, rule: separable.Rule) -> Any:
        nodes = in_strips.results(operator, torch_operators.arguments(operator, *lazy), rule)
        return self._values(tuple(nodes) if nodes[1:] else nodes[0])

    def _decomposed(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        parts = operators.DECOMPOSITIONS.get(torch_operators.name_of(operator))
        if (parts := parts or torch_operators.decomposition(operator)) is None:
            raise Lacking
        self._open.append(operator)
        try:
            with self.interpreter.listening():
                return parts(*args, **kwargs)
        except ValueError as error:
            # torch's Python for an operator raises other classes than its kernel.
            if isinstance(error, MISTAKES) or torch_operators.is_composite(operator):
                raise
            raise Unsupported(f"torch refuses these arguments ({error})") from None
        finally:
            self._open.pop()


class Lacking(Unsupported):
    """One way does not know the operator, and has no reason to give."""


def _is_random(operator: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def _lazy(tensor: Tensor) -> Scannable:
    if isinstance(tensor, _Value):
        return Scannable._wrap(tensor.node)
    with torch_operators.as_outside():
        return Scannable._wrap(leaves.from_tensor(tensor.clone()))


def _note_view(source: _Value, view: _Value) -> None:
    if view is not source:
        view.base = source if source.base is None else source.base
        view.is_aliased = source.is_aliased = True
