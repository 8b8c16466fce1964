"""The callable that `fuse` makes of a function."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from lazyops._capture import regions
from lazyops._compat.torch_dynamo import WithOwnGraphs, entry_point, hidden_get
from lazyops._compat.torch_modes import is_traced
from lazyops._evaluation import inspection
from lazyops._frontends.fuse import inspecting, trace, traced
from lazyops._frontends.fuse.purity import Transparent
from lazyops._frontends.fuse.replay import Replays

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Fused(Transparent, WithOwnGraphs, Generic[Arguments, Result]):
    """A function under `fuse`. Its inspection methods take the same arguments as it does."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[Arguments, Result] = function
        self._replays = Replays()
        if isinstance(function, types.FunctionType) and function.__code__.co_varnames[:1] == ("self",):
            self.__set_name__(None, "")  # Dynamo may be the first to look for it on its class

    @entry_point
    def __call__(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling():
            return traced.under_dynamo(self._function, args, kwargs)
        if is_traced():
            return regions.captured(self._function, args, kwargs, is_fused=True)
        if trace.is_recording():
            return self._function(*args, **kwargs)
        return self._replays.call(self._function, args, kwargs)

    def __set_name__(self, owner: type | None, name: str) -> None:
        self.__class__ = _Method

    @hidden_get
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        self.__set_name__(owner, "")  # it was assigned to a class that existed
        return self.__get__(instance, owner)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is found by its name, which now means this object."""
        name = getattr(self._function, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Fused, (self._function,))

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """As `LazyTensor.source`, with its keywords `target`, `backward` and `capability`."""
        request = inspecting.take_request(self._function, args, kwargs, default_target="triton")
        sections, _ = inspecting.sections(self._function, args, kwargs, request)
        return request.source(sections or ["No result is a formula."])

    def signature(self, /, *args: Any, **kwargs: Any) -> str:
        """As `LazyTensor.signature`."""
        with inspecting.traced(self._function, args, kwargs) as (_, outcome):
            return inspection.signature(outcome.nodes())

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """As `LazyTensor.explain`, with its keywords `target`, `backward` and `capability`.

        The operations that ran on their own come first.
        """
        request = inspecting.take_request(self._function, args, kwargs, default_target=None)
        sections, aside = inspecting.sections(self._function, args, kwargs, request)
        return request.explain([*aside, *(sections or ["kernels: 0"])])


class _Method(Fused[Arguments, Result]):
    """One that a class holds."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        if torch.compiler.is_dynamo_compiling() and isinstance(self._function, types.FunctionType):
            return functools.partial(self, instance)
        return Fused(self._function.__get__(instance, owner))
