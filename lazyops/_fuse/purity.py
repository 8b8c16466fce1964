"""Describes all that a function's formula can depend on, where its bytecode shows that this is possible.

Such a function reads nothing but its arguments and names that hold numbers, tensors, functions of torch and
`math`, or other such functions, and it changes nothing. Any doubt counts against it.
"""

from __future__ import annotations

import builtins
import dis
import functools
import math
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch

from lazyops import _torch_functions
from lazyops._fuse.factories import FACTORIES

_PLAIN_TYPES = {int, bool, str, type(None), type(Ellipsis), torch.dtype, torch.device}
_TENSOR_TYPES = {torch.Tensor, torch.nn.Parameter}
_BUILTINS = {
    abs, all, any, bool, enumerate, float, int, len, list, max, min, pow, range, reversed, round, sum, tuple,
    zip, *filter(callable, vars(math).values()),
}  # fmt: skip
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_EFFECTS = (
    "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_", "LOAD_NAME", "LOAD_FROM_",
    "LOAD_BUILD_CLASS",
)  # fmt: skip
MAX_FUNCTIONS = 32

# A position in the closure or a global's name, then the attributes that are taken of it at once.
Read = tuple[int | str, tuple[str, ...]]


class Opaque(Exception):
    """The function may depend on something that cannot be described."""


class Transparent:
    """Inside a fused function, to call it is to call `_function`."""

    _function: Callable[..., Any]


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType) -> tuple[Read, ...] | None:
    reads: list[Read] = []
    pending = [code]
    while pending:
        current, is_open = pending.pop(), False
        pending += (each for each in current.co_consts if isinstance(each, types.CodeType))
        for instruction in dis.get_instructions(current):
            op, name = instruction.opname, instruction.argval
            is_outer = op.endswith("_DEREF") and name in code.co_freevars
            if (
                op.startswith(_EFFECTS)
                or (is_outer and op != "LOAD_DEREF")
                or (op in _ATTRIBUTE_LOADS and name[0] == "_")
            ):
                return None
            if op in _ATTRIBUTE_LOADS and is_open:
                reads[-1] = (reads[-1][0], (*reads[-1][1], name))
            elif op == "LOAD_GLOBAL" or is_outer:
                reads.append((code.co_freevars.index(name) if is_outer else name, ()))
                is_open = True
            elif op != "EXTENDED_ARG":
                is_open = False
    return tuple(dict.fromkeys(reads))


@functools.lru_cache(maxsize=1024)
def _is_pure_library_function(function: Callable[..., Any]) -> bool:
    if function in _BUILTINS:
        return True
    home = function.__globals__.get("__name__", "") if isinstance(function, types.FunctionType) else "torch"
    is_torchs = home.partition(".")[0] == "torch" and getattr(function, "__module__", None) is not None
    if hasattr(function, "__wrapped__"):  # as by `torch.no_grad()(f)`, which takes the name of any f
        return False
    name = _torch_functions.name_of(function)
    return is_torchs and (name in FACTORIES or _torch_functions.is_known(name))


class Description:
    """Two calls with equal keys build the same formula, each of its own `tensors`."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._slots: dict[int, int] = {}
        self._functions = 0

    def key(self, value: Any) -> Any:
        kind = type(value)
        if kind in _TENSOR_TYPES:
            slot = self._slots.setdefault(id(value), len(self.tensors))
            if slot < len(self.tensors):
                return slot
            if value.__dict__ or value.layout is not torch.strided or value.is_nested:
                raise Opaque
            self.tensors.append(value)
            return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        if kind is float:
            return kind, value.hex()
        if kind in _PLAIN_TYPES:
            return kind, value
        if kind is tuple or kind is torch.Size:
            return kind, *map(self.key, value)
        if kind in (types.FunctionType, types.BuiltinFunctionType, type) and _is_pure_library_function(value):
            return value
        if kind is types.FunctionType:
            return self._function(value)
        if isinstance(value, Transparent):
            return self.key(value._function)
        raise Opaque

    def _function(self, function: types.FunctionType) -> Hashable:
        reads = _reads(function.__code__)
        self._functions += 1
        if reads is None or function.__dict__ or self._functions > MAX_FUNCTIONS:
            raise Opaque
        values = [function.__defaults__, tuple((function.__kwdefaults__ or {}).items())]
        for source, attributes in reads:
            try:
                if isinstance(source, int):
                    value = (function.__closure__ or ())[source].cell_contents
                else:
                    value = (
                        function.__globals__[source]
                        if source in function.__globals__
                        else getattr(builtins, source)
                    )
                for attribute in attributes:
                    if isinstance(value, types.ModuleType):
                        value = getattr(value, attribute)
            except (AttributeError, ValueError):  # it is not defined yet
                raise Opaque from None
            values.append(value)
        return function.__code__, *map(self.key, values)
