"""Eager calls. One that has been made before on the same form builds no node, and goes straight to its plan.

The key of a call holds all that its graph depends on. Only operations that read no data have one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lazyops._capture.recorder import items_of
from lazyops._compat.torch_dynamo import entry_point
from lazyops._compat.torch_internals import in_autocast
from lazyops._compat.torch_modes import is_traced
from lazyops._frontends.lazy_calls import traced
from lazyops._frontends.lazy_calls.evaluations import learn, repeated
from lazyops._frontends.lazy_calls.remembered import LEAF, NO_FORM, PART, Form, Operation, Remembered
from lazyops._graph import Node, leaves
from lazyops._graph.elementwise import is_inexact
from lazyops._graph.expression import node_of

MAX_FORMS = 4096
MAX_CALLS = 96

_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN = (str, bool, torch.dtype, type(...))
_ARITHMETIC = {f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv") for side in ("", "r")}
# Beyond it a float may become an infinity as its node is built.
_LARGEST_OPEN_FLOAT = 1e38
_new = object.__new__

_of_leaves: dict[Hashable, Form] = {}
# Those that have items. Forms refer to each other, so all are emptied together.
_in_use: list[Form] = []


def forget() -> None:
    for form in _in_use:
        form.clear()
    _in_use.clear()
    _of_leaves.clear()


def _learn(form: Form | dict[Hashable, Form], key: Hashable, outcome: Any) -> None:
    if len(_in_use) >= MAX_FORMS:
        forget()
    _in_use.append(form if isinstance(form, Form) else outcome)
    form[key] = outcome


@entry_point
def wrap(lazy: Remembered, data: Any) -> None:
    """Make it stand for a tensor, an array or another LazyTensor."""
    if is_dynamo_compiling():
        return traced.wrap(lazy, data)
    if type(data) in _TENSORS:
        try:
            form = _of_leaves[data.shape, data.dtype, data.device, data.layout]
        except (KeyError, RuntimeError, TypeError):  # a nested tensor has no shape
            form = _form_of(data)
        lazy._built, lazy._form = None, form
        lazy._call, lazy._leaves = (LEAF, held := (data,), {}), held
    elif isinstance(data, Remembered) and data._call is not None:
        lazy._built, lazy._call, lazy._form, lazy._leaves = data._built, data._call, data._form, data._leaves
    elif is_traced():
        traced.wrap(lazy, data)
    elif type((node := node_of(data)).data) in _TENSORS and isinstance(data, np.ndarray):
        wrap(lazy, node.data)  # which shares the array's memory
    else:
        lazy._node = node
    return None


def _form_of(tensor: Tensor) -> Form:
    form = Form(0, leaves.from_tensor(tensor))
    _learn(_of_leaves, (tensor.shape, tensor.dtype, tensor.device, tensor.layout), form)
    return form


def _is_operand(item: Any) -> bool:
    """Whether it is surely data, and not a number or some sizes."""
    if type(item) is np.ndarray:
        return bool(item.ndim) and item.dtype.kind in "fcb"
    return type(item) in _TENSORS and bool(item.ndim) and (item.is_floating_point() or item.numel() > 1)


def _described(items: Sequence[Any], key: list[Any], open_: list[Any], kind: type[Any]) -> list[Any] | None:
    """The items with LazyTensors for tensors, or None if some item has no key."""
    found = []
    for item in items:
        own = type(item)
        if own is int or item is None:
            key.append(item)
        elif own is slice:
            if not item.start is item.stop is item.step is None:
                bounds = item.start, item.stop, item.step
                if not all(each is None or type(each) is int for each in bounds):
                    return None
                key.append((slice, *bounds))
            else:
                key.append(slice)
        elif own is tuple or own is torch.Size:
            key.append((tuple, len(item)))
            if (inner := _described(item, key, open_, kind)) is None:
                return None
            item = tuple(inner)
        elif own is float:
            key.append((float, item.hex()))
        elif own is complex:
            key.append((complex, item.real.hex(), item.imag.hex()))
        elif own in _PLAIN or (own is torch.device and (item.index is not None or item.type == "cpu")):
            if own is str and item.startswith("cuda"):  # which means the current one
                return None
            key.append((own, item))
        else:
            if _is_operand(item):
                wrap(lazy := _new(kind), item)
                item = lazy
            if not isinstance(item, Remembered) or item._form is NO_FORM:
                return None
            key.append(item._form)
            open_ += item._leaves
        found.append(item)
    return found


def _subscript_key(items: Any) -> Hashable:
    """Of a basic subscript, or else None."""
    key: list[Any] = ["__getitem__"]
    for item in items if type(items) is tuple else (items,):
        if item is None or type(item) is int or item is ...:
            key.append(item)
        elif type(item) is not slice:
            return None
        elif item.start is item.stop is item.step is None:
            key.append(slice)
        elif _described([item], key, [], Remembered) is None:
            return None
    return tuple(key)


def _has_only_indices(items: Any) -> bool:
    """Beside basic subscripts. A mask is read at once, and a lone LazyTensor picks along the last axis."""
    return all(
        type(item) in (int, slice, type(None), type(...))
        or (type(item) is Tensor and item.dtype is torch.int64)
        for item in (items if type(items) is tuple else (items,))
    )


def method(name: str, build: Callable[..., Any], can_repeat: bool) -> Callable[..., Any]:
    """`can_repeat` says that it reads no data, and takes a LazyTensor wherever it takes a tensor."""
    operation, opens_floats = Operation(f"LazyTensor.{name}", build), name in _ARITHMETIC
    is_subscript, is_operator = name == "__getitem__", name.startswith("__")

    @entry_point
    def called(self: Remembered, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return traced.call(type(self), operation, (self, *args), kwargs)
        key: Hashable = name
        open_ = self._leaves
        if self._form is NO_FORM:
            key = None
        elif kwargs or len(args) > 1:
            key, args, open_ = _general_key(name, self, args, kwargs) if can_repeat else (None, args, ())
        elif args:
            other = args[0]
            kind = type(other)
            if is_subscript:
                if (key := _subscript_key(other)) is None and _has_only_indices(other):
                    key, args, open_ = _general_key(name, self, (other if kind is tuple else (other,),), {})
            elif kind is type(self):
                key, open_ = (name, other._form), open_ + other._leaves
            elif kind is int:
                key = name, other
            elif opens_floats and kind is float and abs(other) < _LARGEST_OPEN_FLOAT:
                # A new object, by which its scalar is found among the others.
                key, open_ = (name, float), open_ + (args := (other * 1.0,))
            elif can_repeat and kind in _TENSORS and (is_operator or _is_operand(other)):
                wrap(lazy := _new(type(self)), other)
                key, args, open_ = (name, lazy._form), (lazy,), open_ + lazy._leaves
            else:
                key, args, open_ = _general_key(name, self, args, kwargs) if can_repeat else (None, args, ())
        known = self._form.get(key)
        if type(known) is Form:
            result = _new(type(self))
            result._built, result._call, result._form = None, (operation, (self, *args), kwargs), known
            result._leaves = open_
            return result
        if known is not None and (result := repeated(known, open_)) is not None:
            return result
        return first(type(self), operation, (self, *args), kwargs, key if can_repeat else None, open_)

    return called


def _general_key(
    name: Hashable, owner: Remembered, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Hashable, Any, tuple[Any, ...]]:
    """The key, the arguments with LazyTensors for tensors, and what the result's form leaves open."""
    key, open_ = [name, *kwargs, ()], list(owner._leaves)
    described = _described(args, key, open_, type(owner))
    count = len(open_)
    if described is None or _described(list(kwargs.values()), key, open_, type(owner)) is None:
        return None, args, ()
    return (tuple(key), described, tuple(open_)) if len(open_) == count else (None, args, ())


@entry_point
def function(
    kind: type[Any], operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any], can_repeat: bool
) -> Any:
    """For one of torch's functions, or of the package's."""
    if is_dynamo_compiling():
        return traced.call(kind, operation, args, kwargs)
    key, open_, owner = None, tuple[Any, ...](), args[0] if can_repeat and args else None
    if isinstance(owner, Remembered) or type(owner) in _TENSORS:
        owner = owner if isinstance(owner, Remembered) else kind(owner)
        key, rest, open_ = _general_key(operation, owner, args[1:], kwargs)
        args, known = args if key is None else (owner, *rest), owner._form.get(key)
    elif (
        type(owner) is int
        and _described(list(kwargs.values()), described := [operation, owner], [], kind) is not None
    ):
        key = (*described, *kwargs) if len(args) == 1 else None
        known = _of_leaves.get(key)
    if key is None or type(known) is not Form:
        found = repeated(known, open_) if key is not None and known else None
        return first(kind, operation, args, kwargs, key, open_) if found is None else found
    result = _new(kind)
    result._built, result._call, result._form, result._leaves = None, (operation, args, kwargs), known, open_
    return result


def first(
    kind: type[Any],
    operation: Operation,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    key: Hashable,
    open_: tuple[Any, ...],
) -> Any:
    """A call that builds its graph. With a key, the next one may not have to."""
    if is_traced():
        return traced.call(kind, operation, args, kwargs)
    result = operation.build(*args, **kwargs)
    is_lazy = isinstance(result, Remembered)
    if is_lazy:
        for each in args:
            if each is result:
                return result
        result._node = result._node  # which forgets the calls that this one has made
        result._call = traced.call_of(operation, args, kwargs)
    elif isinstance(result, tuple | list) and result and isinstance(result[0], Remembered):
        whole = Remembered._wrap(result[0]._node)
        whole._call = traced.call_of(operation, args, kwargs)
        for position, part in enumerate(result):
            part._node, part._call = part._node, (PART, (whole, position), {})
        return result
    if key is None or getattr(args[0], "_form", None) is NO_FORM:
        return result
    items = items_of((args, kwargs))
    forms = [each._form for each in items if isinstance(each, Remembered)]
    calls = sum(form.calls + 1 for form in forms)
    if NO_FORM in forms or calls > MAX_CALLS or not _is_certain(forms, items, result):
        return result
    if is_lazy:
        result._form, result._leaves = Form(calls, result._node), open_
        _learn(forms[0] if forms else _of_leaves, key, result._form)
    elif isinstance(items_of(result)[0], Tensor):
        # From its second time on, since to learn takes as long as to build.
        if (layouts := forms[0].get(key)) is None:
            _learn(forms[0], key, [])
        else:
            learn(layouts, operation, args, kwargs, open_)
    return result


def _is_certain(forms: Sequence[Form], items: Sequence[Any], result: Any) -> bool:
    """Whether the default dtype and autocast had no say in it, and it gave no warning of complex numbers."""
    values = (x._node if isinstance(x, Remembered) else x for x in (*items, *items_of(result)))
    dtypes = {each.dtype for each in values if isinstance(each, Node | Tensor)}
    floats = {dtype for dtype in dtypes if is_inexact(dtype)}
    is_cast = isinstance(result, Remembered) and result._node.op == "cast"
    if (
        (is_cast and any(x.is_complex for x in dtypes))
        or result is NotImplemented
        or (floats and in_autocast())
    ):
        return False
    is_chosen = any(is_inexact(form.like.dtype) for form in forms) or torch.dtype in map(type, items)
    return is_chosen or not (floats or float in map(type, items))
