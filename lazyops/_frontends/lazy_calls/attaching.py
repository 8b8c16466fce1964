"""Makes LazyTensor's methods, and the functions that take or make one, remember their calls."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lazyops._capture import functions
from lazyops._compat import torch_dynamo
from lazyops._compat.torch_modes import is_traced
from lazyops._frontends import torch_functions
from lazyops._frontends.lazy_calls import repeating, traced
from lazyops._frontends.lazy_calls.remembered import NO_FORM, Operation, Remembered
from lazyops._frontends.methods.reductions import Reducible
from lazyops._frontends.methods.scans import Scannable
from lazyops._graph.expression import Expression

F = TypeVar("F", bound=Callable[..., Any])

# These give no formula and no tensor.
_INSPECTING = {"explain", "signature", "source", "to_sympy"}
_OF_LAYOUT = {"shape", "ndim", "dtype", "device", "dim", "size", "numel", "__len__", "is_complex"}
_OF_OBJECTS = {*vars(object), "__array__", "__bool__", "__iter__", "__getstate__"} - {
    f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_VIEWS = """
    __getitem__ permute transpose movedim swapaxes swapdims moveaxis t unsqueeze squeeze expand flip narrow
    unfold diagonal tril triu reshape view flatten unflatten repeat gather take_along_dim index_select T mT
"""
# These read no data as their graph is built.
_REPEATABLE = {*vars(Expression), *vars(Reducible), *vars(Scannable), *_VIEWS.split(), "materialize"}
_REPEATABLE -= {"sort", "argsort", "argwhere"}


_REDUCTIONS = {"sum", "mean", "logsumexp", "amax", "amin", "argmax", "argmin", "any", "all", "cumsum"}


def _of_layout(name: str, build: Callable[..., Any]) -> Callable[..., Any]:
    @torch_dynamo.entry_point
    def called(self: Remembered, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and self._form is not NO_FORM:
            return build(self._form.like, *args, **kwargs)
        is_open = is_dynamo_compiling() or (self._built is None and is_traced())
        like = traced.like(self) if is_open else None
        if like is None:
            return build(self, *args, **kwargs)
        found = getattr(like, name)
        return found if name in ("shape", "ndim", "dtype", "device") else found(*args, **kwargs)

    return called


def to_methods(kind: type[Any]) -> None:
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        build = member.fget if isinstance(member, property) else member
        is_public = not name.startswith("_") or (name.endswith("__") and name not in _OF_OBJECTS)
        if not inspect.isfunction(build) or not is_public or name in _INSPECTING:
            continue
        if name in _OF_LAYOUT:
            called = _of_layout(name, build)
        else:
            called = functions.OURS[f"LazyTensor.{name}"] = repeating.method(name, build, name in _REPEATABLE)
        functools.update_wrapper(called, build)
        setattr(kind, name, called if build is member else property(called))
    functions.OURS["lazyops.LazyTensor"] = kind


def to_function(kind: type[Any], can_repeat: bool = True) -> Callable[[F], F]:
    def decorate(build: F) -> F:
        name = f"lazyops.{build.__name__.lstrip('_')}"
        operation = Operation(name, build)

        @functools.wraps(build)
        @torch_dynamo.entry_point
        def called(*args: Any, **kwargs: Any) -> Any:
            return repeating.function(kind, operation, args, kwargs, can_repeat)

        functions.OURS[name] = called
        return cast(F, called)

    return decorate


def _dispatch(kind: type[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return torch_functions.dispatch(kind, function, args, kwargs)


@functools.lru_cache(maxsize=4096)
def _operation(kind: Any, function: Callable[..., Any]) -> tuple[Operation, bool]:
    """And whether it can be repeated."""
    operation = Operation(None, functools.partial(_dispatch, kind, function), function)
    name = torch_functions.name_of(function)
    is_method = name in _REDUCTIONS and name == function.__name__ and name not in torch_functions.SPELLINGS
    return operation, is_method or name in _REPEATABLE & vars(Expression).keys()


@torch_dynamo.run_while_tracing
def _operator_name(function: Callable[..., Any]) -> str | None:
    """A strict export passes Python's operators in place of methods."""
    is_operator = getattr(function, "__module__", None) == operator.add.__module__
    return f"__{function.__name__.rstrip('_')}__" if is_operator else None


@torch_dynamo.entry_point
def torch_function(
    kind: Any, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if is_dynamo_compiling():
        torch_dynamo.mend_reflections()
        if function is torch_dynamo.subscripted:
            return function(*args)
        if (name := _operator_name(function)) is not None:
            if isinstance(args[0], Remembered):
                return getattr(args[0], name if hasattr(kind, name) else f"__{name[3:]}")(*args[1:])
            function = getattr(Tensor, name)
        operation = Operation(None, functools.partial(_dispatch, kind, function), function)
        return traced.call(kind, operation, args, kwargs)
    operation, can_repeat = _operation(kind, function)
    return repeating.function(kind, operation, args, kwargs, can_repeat)
