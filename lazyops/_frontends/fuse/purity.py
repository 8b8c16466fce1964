"""Describes all that a function's formula can depend on, where its bytecode shows that this is possible.

Such a function reads nothing but its arguments and names that hold numbers, tensors, functions of torch and
`math`, other such functions or small containers of these, and changes nothing. Any doubt counts against it.
"""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import math
import operator
import re
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from lazyops._codegen.vocabulary import traversal
from lazyops._frontends import torch_functions
from lazyops._frontends.torch_functions.factories import FACTORIES

_PLAIN_TYPES = {int, bool, str, type(None), type(Ellipsis), torch.dtype, torch.device}
_STRIDED, _FUNCTION, _ABSENT = torch.strided, types.FunctionType, object()
_TENSOR_TYPES = {torch.Tensor, torch.nn.Parameter}
_TENSOR_MEMBERS = [vars(kind) for kind in _TENSOR_TYPES]
_TENSOR_NAMES = [members.keys() for members in _TENSOR_MEMBERS]
_CALLABLE_TYPES = {types.FunctionType, types.BuiltinFunctionType, type}
_BUILTINS = {
    abs, all, any, bool, complex, enumerate, float, int, len, list, max, min, pow, range, reversed, round,
    sum, tuple, zip, torch.finfo, torch.iinfo, torch.promote_types, *filter(callable, vars(math).values()),
}  # fmt: skip
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
# The instructions of Python 3.10 to 3.14 that reach beyond the frame only as `_reads` follows. Any other is
# taken to have an effect, so a newer Python costs speed, and never gives a stale result.
_HARMLESS = re.compile(
    r"""
    LOAD_(GLOBAL|ATTR|METHOD|CONST|SMALL_INT|COMMON_CONSTANT|ASSERTION_ERROR|CLOSURE)
    | (LOAD|STORE|DELETE)_(FAST|DEREF) | LOAD_FAST_(CHECK|AND_CLEAR|BORROW|LOAD_FAST|BORROW_LOAD_FAST_BORROW)
    | STORE_FAST_(LOAD|STORE)_FAST | MAKE_(CELL|FUNCTION) | COPY_FREE_VARS | SET_FUNCTION_ATTRIBUTE
    | NOP | NOT_TAKEN | RESUME | EXTENDED_ARG | PUSH_NULL | POP_(TOP|ITER|BLOCK|EXCEPT) | COPY | SWAP
    | DUP_TOP(_TWO)? | ROT_(TWO|THREE|FOUR|N)
    | UNARY_(POSITIVE|NEGATIVE|NOT|INVERT) | TO_BOOL | (BINARY|COMPARE|IS|CONTAINS)_OP
    | (BINARY|INPLACE)_(ADD|SUBTRACT|(MATRIX_)?MULTIPLY|(TRUE|FLOOR)_DIVIDE|MODULO|POWER|[LR]SHIFT|AND|X?OR)
    | (BINARY|STORE)_(SUBSCR|SLICE) | DELETE_SUBSCR
    | BUILD_(TUPLE|LIST|SET|MAP|CONST_KEY_MAP|SLICE|STRING) | LIST_(APPEND|EXTEND|TO_TUPLE) | SET_(ADD|UPDATE)
    | MAP_ADD | DICT_(UPDATE|MERGE) | UNPACK_(SEQUENCE|EX) | FORMAT_(VALUE|SIMPLE|WITH_SPEC) | CONVERT_VALUE
    | PRECALL | KW_NAMES | CALL(_KW|_METHOD|_FUNCTION(_KW|_EX)?)? | RETURN_(VALUE|CONST|GENERATOR)
    | INTRINSIC_(LIST_TO_TUPLE|UNARY_POSITIVE|STOPITERATION_ERROR)
    | JUMP_(FORWARD|ABSOLUTE|BACKWARD(_NO_INTERRUPT)?|IF_(TRUE|FALSE)_OR_POP|IF_NOT_EXC_MATCH)
    | POP_JUMP(_FORWARD|_BACKWARD)?_IF_(TRUE|FALSE|NONE|NOT_NONE)
    | GET_(ITER|YIELD_FROM_ITER|LEN) | FOR_ITER | END_(FOR|SEND) | GEN_START | YIELD_(VALUE|FROM) | SEND
    | MATCH_(SEQUENCE|MAPPING|KEYS) | (SETUP|BEFORE)_WITH | WITH_EXCEPT_START | LOAD_SPECIAL
    | RAISE_VARARGS | RERAISE | SETUP_FINALLY | PUSH_EXC_INFO | CHECK_EXC_MATCH | CLEANUP_THROW
    """,
    re.VERBOSE,
)
MAX_FUNCTIONS, MAX_ITEMS = 32, 256
MAX_CODES = 1024
# The library's own functions that build a formula from nothing but their arguments.
BUILDERS: set[Callable[..., Any]] = set()

# A position in the closure or a global's name, then the attributes that are taken of it at once.
Read = tuple[int | str, tuple[str, ...]]


class Opaque(Exception):
    """The function may depend on something that cannot be described."""


class Transparent:
    """Inside a fused function, to call it is to call `_function`."""

    _function: Callable[..., Any]


class _Code:
    """Stands for a code object in a key. To hash that itself takes a pass over all its parts."""

    __slots__ = ("code", "names", "reads")

    def __init__(self, code: types.CodeType) -> None:
        nested = traversal.post_order([code], lambda x: list(filter(inspect.iscode, x.co_consts)))
        self.code, self.reads = code, _reads(code, nested)
        # Any of them may be an attribute of a tensor.
        self.names = frozenset(name for each in nested for name in each.co_names)


# By the identity of the code, which its entry keeps alive.
_codes: dict[int, _Code] = {}


def _new_code(code: types.CodeType) -> _Code:
    if len(_codes) >= MAX_CODES:
        _codes.clear()
    return _codes.setdefault(id(code), _Code(code))


def _is_torchs(function: types.FunctionType) -> bool:
    return bool(function.__globals__.get("__name__", "").partition(".")[0] == "torch")


def _is_added(member: object) -> bool:
    """Whether someone has put it on the class of tensors, from where it may read anything."""
    function = getattr(member, "fget", member)
    if isinstance(function, types.FunctionType):
        return not _is_torchs(function)
    return not isinstance(member, types.MethodDescriptorType | types.GetSetDescriptorType)


def _refuse_added_members(names: frozenset[str]) -> None:
    for members in _TENSOR_MEMBERS:
        for name in members.keys() & names:
            if _is_added(members[name]):
                raise Opaque


def _has_attributes(value: object) -> bool:
    """Other than those with an underscore, which no pure function reads."""
    return any(name[0] != "_" for name in getattr(value, "__dict__", ()))


def _reads(code: types.CodeType, nested: Iterable[types.CodeType]) -> tuple[Read, ...] | None:
    reads: list[Read] = []
    for current in nested:
        is_open = False
        for instruction in dis.get_instructions(current):
            op, name = instruction.opname, instruction.argval
            is_outer = op.endswith("_DEREF") and name in code.co_freevars
            if (
                not _HARMLESS.fullmatch(instruction.argrepr if op == "CALL_INTRINSIC_1" else op)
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


def _is_pure_library_function(function: Callable[..., Any]) -> bool:
    """A user's function must reach no cache, which would keep alive all that it refers to."""
    if isinstance(function, types.FunctionType):
        if function in BUILDERS:
            return True
        # One that is wrapped, as by `torch.no_grad()(f)`, takes the name of any f.
        if not _is_torchs(function) or hasattr(function, "__wrapped__") or _has_attributes(function):
            return False
    elif getattr(function, "__module__", None) is None:  # a method of some object
        return False
    return _is_known(function)


@functools.lru_cache(maxsize=1024)
def _is_known(function: Callable[..., Any]) -> bool:
    name = torch_functions.name_of(function)
    return function in _BUILTINS or name in FACTORIES or torch_functions.is_known(name)


def _items_of(container: list[Any] | dict[Any, Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


class Description:
    """Two calls with equal keys build the same formula, each of its own `tensors`."""

    __slots__ = ("_containers", "_functions", "_items", "_slots", "tensors")

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._slots: dict[int, int] = {}
        self._containers: dict[int, tuple[int, Any, list[Any]]] = {}
        self._functions = self._items = 0

    def key(self, values: Iterable[Any]) -> Hashable:
        keys: list[Any] = []
        # What a function reads joins the end.
        tensors, slots, pending = self.tensors, self._slots, list(values)
        for value in pending:
            kind = type(value)
            if kind in _TENSOR_TYPES:
                if (slot := slots.setdefault(id(value), len(tensors))) < len(tensors):
                    keys.append(slot)
                    continue
                if value.__dict__ or value.layout is not _STRIDED or value.is_nested:
                    raise Opaque
                tensors.append(value)
                keys.append((value.shape, value.stride(), value.dtype, value.device, value.requires_grad))
            elif kind is _FUNCTION and (code := _codes.get(id(value.__code__))) and not value.__dict__:
                keys.append(self._function(value, code, pending))
            elif kind in _CALLABLE_TYPES and _is_pure_library_function(value):
                keys.append(value)
            elif kind is _FUNCTION and not value.__dict__:
                keys.append(self._function(value, _new_code(value.__code__), pending))
            elif kind is float:
                keys.append((kind, value.hex()))
            elif kind is complex:
                keys.append((kind, value.real.hex(), value.imag.hex()))
            elif kind in _PLAIN_TYPES:
                keys.append((kind, value))
            elif kind is tuple or kind is torch.Size:
                keys.append((kind, self.key(value)))
            elif kind is list or kind is dict:
                keys.append((kind, self._container(value, pending)))
            elif isinstance(value, Transparent) and not _has_attributes(value):
                keys.append((Transparent, self.key((value._function,))))
            else:
                raise Opaque
        return tuple(keys)

    def is_unchanged(self) -> bool:
        """No bytecode tells whose item is set. But if this call changed none, no call with its key will."""
        pairs = ((before, _items_of(container)) for _, container, before in self._containers.values())
        return all(len(old) == len(new) and all(map(operator.is_, old, new)) for old, new in pairs)

    def _container(self, container: list[Any] | dict[Any, Any], values: list[Any]) -> Hashable:
        """Add its items to the values, unless it was met before. Its number tells which."""
        if (known := self._containers.get(id(container))) is None:
            self._items += len(container)
            if self._items > MAX_ITEMS:
                raise Opaque
            known = self._containers[id(container)] = len(self._containers), container, _items_of(container)
            values += known[2]
        return known[0], len(container)

    def _function(self, function: types.FunctionType, code: _Code, values: list[Any]) -> Hashable:
        """Add what it reads to the values. Its code tells how many those are."""
        self._functions += 1
        if code.reads is None or self._functions > MAX_FUNCTIONS:
            raise Opaque
        for names in _TENSOR_NAMES:
            if not names.isdisjoint(code.names):
                _refuse_added_members(code.names)
        for source, attributes in code.reads:
            try:
                if isinstance(source, int):
                    value = (function.__closure__ or ())[source].cell_contents
                elif (value := function.__globals__.get(source, _ABSENT)) is _ABSENT:
                    value = getattr(builtins, source)
                for attribute in attributes:
                    if isinstance(value, types.ModuleType):
                        value = getattr(value, attribute)
            except (AttributeError, ValueError):  # it is not defined yet
                raise Opaque from None
            values.append(value)
        if function.__defaults__ or function.__kwdefaults__:
            return code, self.key((function.__defaults__, *(function.__kwdefaults__ or {}).items()))
        return code
