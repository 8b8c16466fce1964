"""Calls under a tracer. They build no graph, and one that evaluates gives all of them to the operator.

Dynamo inlines the functions of the first half, so they keep to plain Python.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lazyops._capture import functions, recorder, regions
from lazyops._capture.recorder import LITERALS, mapped
from lazyops._compat import torch_dynamo, torch_modes, torch_tracers
from lazyops._errors import unsupported
from lazyops._frontends import torch_functions
from lazyops._frontends.lazy_calls import dense
from lazyops._frontends.lazy_calls.remembered import LEAF, NO_FORM, PART, Call, Operation, Remembered
from lazyops._frontends.methods.scans import Scannable
from lazyops._frontends.torch_functions import draws

# A name, arguments and keywords, in which "%3" stands for the result of the fourth.
Steps = list[tuple[str, Any, Any]]

# These methods may give several results, or a tensor by a rule of their own.
_ALWAYS_EVALUATING = ("materialize", "__matmul__", "__rmatmul__", "nonzero", "argwhere", "matrix_exp")
_WITH_PARTS = (
    "topk", "sort", "unbind", "max_argmax", "min_argmin", "cummax", "cummin", "kthvalue", "median",
    "nanmedian", "histogram",
)  # fmt: skip


def wrap(lazy: Remembered, data: Any) -> None:
    if isinstance(data, Remembered):
        lazy._built, lazy._call, lazy._form, lazy._leaves = None, data._call, NO_FORM, ()
        if data._call is None:
            lazy._built = data._built
    else:
        tensor = data if isinstance(data, Tensor) else torch.as_tensor(data)
        lazy._built, lazy._call, lazy._form, lazy._leaves = None, (LEAF, (tensor,), {}), NO_FORM, ()


def call_of(operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """The user may go on to change a list."""
    for each in args:
        if type(each) is list:
            return operation, tuple([list(x) if type(x) is list else x for x in args]), kwargs
    return operation, args, kwargs


def _made(kind: type[Any], operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    lazy = object.__new__(kind)
    lazy._built, lazy._call, lazy._form, lazy._leaves = None, call_of(operation, args, kwargs), NO_FORM, ()
    return lazy


def _operands(item: Any) -> list[Any]:
    if isinstance(item, tuple | list):
        return [found for each in item for found in _operands(each)]
    return [item]


def _position(lazy: Remembered, listed: list[Remembered]) -> int | None:
    for position in range(len(listed) - 1, -1, -1):
        if listed[position] is lazy:
            return position
    return None


def _referring(item: Any, listed: list[Remembered]) -> Any:
    if isinstance(item, Remembered):
        return f"%{_position(item, listed)}"
    if isinstance(item, np.ndarray):  # as a NumPy scalar is to Dynamo
        return torch.as_tensor(item)
    if isinstance(item, list):
        return [_referring(each, listed) for each in item]
    return tuple([_referring(each, listed) for each in item]) if isinstance(item, tuple) else item


def _steps(root: Remembered) -> Steps | None:
    """None if some call is not known, or cannot be traced."""
    if torch_dynamo.in_transform():
        return None
    if is_dynamo_compiling():
        _prepare_dynamo()
    steps: Steps = []
    listed: list[Remembered] = []
    stack = [root]
    while stack:
        lazy = stack[-1]
        if lazy._call is None:
            return None
        operation, args, kwargs = lazy._call
        name = operation.name or _name_of(operation.function)
        items = _operands((args, list(kwargs.values())))
        if name is None or not all(
            isinstance(x, (Remembered, Tensor, np.ndarray, np.generic, slice, *LITERALS)) for x in items
        ):
            return None
        waiting = [x for x in items if isinstance(x, Remembered) and _position(x, listed) is None]
        if waiting:
            stack.append(waiting[0])
        else:
            keywords = {key: _referring(each, listed) for key, each in kwargs.items()}
            steps.append((name, _referring(tuple(args), listed), keywords))
            listed.append(stack.pop())
    return steps


def like(lazy: Remembered) -> Any:
    """A tensor of its shape, dtype and device, or None if its node must tell."""
    steps = _steps(lazy)
    return None if steps is None else _stand_ins(steps)


def call(kind: type[Any], operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    lazy, name = _made(kind, operation, args, kwargs), (operation.name or "").rpartition(".")[2]
    evaluates = name in _ALWAYS_EVALUATING or (_takes_lazy(name) and not kwargs.get("lazy"))
    if name == "index_put":
        evaluates = evaluates and (args[3] if len(args) > 3 else kwargs.get("accumulate", False))
    if name and not evaluates and name not in _WITH_PARTS:
        return lazy
    steps = _steps(lazy)
    if steps is None:
        return (torch.compiler.disable(operation.build) if is_dynamo_compiling() else operation.build)(
            *args, **kwargs
        )
    results: Any = None if evaluates else _stand_ins(steps)
    if not name:
        has_two = "other" in kwargs or (len(args) > 1 and isinstance(args[1], Remembered | Tensor))
        accumulates = (len(args) > 3 and args[3] is True) or kwargs.get("accumulate") is True
        rank = _operands(results)[0].ndim
        evaluates = _evaluates(operation.function, has_two, accumulates, rank)
    if evaluates:
        return _evaluated(steps)
    if isinstance(results, Tensor):
        return lazy
    parts = [_made(kind, PART, (lazy, position), {}) for position in range(len(results))]
    return type(results)(*parts) if hasattr(results, "_fields") else tuple(parts)


# What Dynamo runs as it traces, or puts into its graph


@torch_dynamo.run_while_tracing
def _prepare_dynamo() -> None:
    """To do so on import would import Dynamo."""
    torch.compiler.allow_in_graph([_stand_ins, _evaluated])


@torch_dynamo.run_while_tracing
def _takes_lazy(name: str) -> bool:
    method = getattr(Scannable, "matmul" if name == "bmm" else name, None)
    return inspect.isfunction(method) and "lazy" in inspect.signature(method).parameters


@torch_dynamo.run_while_tracing
def _name_of(function: Any) -> str | None:
    """Two evaluations of one draw would not agree, and a write has no lazy form."""
    name = functions.name_of(function)
    is_write = name is None or (name.endswith("_") and not name.endswith("__")) or ".__i" in name
    return None if is_write or torch_functions.name_of(function) in draws.NAMES else name


@torch_dynamo.run_while_tracing
def _evaluates(function: Any, has_two: bool, accumulates: bool, rank: int) -> bool:
    kwargs = {"accumulate": accumulates, **({"other": None} if has_two else {})}
    return torch_functions.evaluates(torch_functions.name_of(function), kwargs, rank)


def _run(steps: Steps, apply: Any) -> Any:
    results: list[Any] = []

    def resolved(item: Any) -> Any:
        return results[int(item[1:])] if isinstance(item, str) and item.startswith("%") else item

    for name, given, keywords in steps:
        args, kwargs = mapped(resolved, (given, dict(keywords)))
        if name == PART.name:
            results.append(args[0][args[1]])
        else:
            picks = name == "LazyTensor.__getitem__" and isinstance(given[1], str)
            results.append(apply(name, picks, args, kwargs))
    return results[-1]


def _eagerly(name: str, picks: bool, args: Any, kwargs: Any) -> Any:
    function = functions.find(name)
    assert function is not None
    with torch_tracers.with_torch_functions():  # which Dynamo turns off around its graphs
        return function(*args, **kwargs)


def _on_fakes(name: str, picks: bool, args: Any, kwargs: Any) -> Any:
    recording = recorder.current()
    assert recording is not None
    if any(isinstance(each, Tensor) and each.is_meta for each in recorder.items_of(args)):
        raise unsupported("a formula on the meta device has no data to evaluate")
    return recording.call(name, dense.equivalent(name, picks), args, kwargs)


@torch_modes.untraced
def _evaluated(steps: Steps) -> Any:
    if not torch_modes.is_traced():
        return _run(steps, _eagerly)
    return regions.captured(_run, (steps, _on_fakes), {}, is_fused=False)


@torch_modes.untraced
def _stand_ins(steps: Steps) -> Any:
    if torch_modes.is_traced():
        with nullcontext() if recorder.current() else recorder.Recorder().recording():
            return _run(steps, _on_fakes)

    def stand_in(x: Any) -> Tensor:
        return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)

    return dense.for_each(stand_in, _run(steps, _eagerly))
