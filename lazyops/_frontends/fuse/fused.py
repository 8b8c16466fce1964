"""The decorator, and the callable that it returns."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from lazyops._evaluation import inspection
from lazyops._frontends.fuse import inspecting, trace
from lazyops._frontends.fuse.purity import Transparent
from lazyops._frontends.fuse.replay import Replays

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Fused(Transparent, Generic[Arguments, Result]):
    """A function under `fuse`. Its inspection methods take the same arguments as it does."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[Arguments, Result] = function
        self._replays = Replays()

    def __call__(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(Fused.__call__)(self, *args, **kwargs)
        if trace.is_recording():
            return self._function(*args, **kwargs)
        return self._replays.call(self._function, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        return Fused(self._function.__get__(instance, owner))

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


def fuse(function: Callable[Arguments, Result]) -> Fused[Arguments, Result]:
    """Run dense torch code as generated kernels, without storing its pairwise values.

    >>> @lazyops.fuse
    ... def nearest(x, y):
    ...     return ((x[:, None] - y[None]) ** 2).sum(-1).argmin(1)
    >>> nearest(torch.tensor([[0.0], [9.0]]), torch.tensor([[8.0], [1.0]]))
    tensor([1, 0])

    The function means what it means undecorated, and no result is ever stale. An operation that the
    compiler lacks runs in torch, on pairs a strip at a time. One that needs all pairs at once raises
    `UnsupportedOperationError` if they are beyond the workspace.

    It returns a callable that also has `source`, `signature` and `explain`, as a LazyTensor does. Those take
    the function's arguments.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {type(function).__name__}")
    return Fused(function)
