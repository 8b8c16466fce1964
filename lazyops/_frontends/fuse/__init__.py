"""`@lazyops.fuse`: plain torch code whose operations build a formula instead of running."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from lazyops._evaluation import inspection, strides
from lazyops._frontends.fuse import trace
from lazyops._frontends.fuse.purity import Transparent
from lazyops._frontends.fuse.replay import Replays
from lazyops._frontends.fuse.tape import twin_of
from lazyops._frontends.fuse.trace import Trace
from lazyops._graph import Node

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
            result: Result = torch.compiler.disable(Fused.__call__)(self, *args, **kwargs)
        elif trace.is_recording():
            result = self._function(*args, **kwargs)
        else:
            result = self._replays.call(self._function, args, kwargs)
        return result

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

    def _formula(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Node], list[str]]:
        recording = Trace()
        nodes = recording.record(self._function, args, kwargs).nodes()
        recording.abandon()
        aside = {
            "ran in torch, on stored operands": recording.ran_in_torch,
            "ran in lazyops, as programs of their own": recording.values.ran_apart,
        }
        return nodes, [f"{how}: {', '.join(names)}" for how, names in aside.items() if names]

    def source(self, /, *args: Any, target: str = "triton", **kwargs: Any) -> str:
        """The generated module that computes the results."""
        nodes, _ = self._formula(args, kwargs)
        return inspection.source(_as_stored(nodes), target) if nodes else '"""No result is a formula."""\n'

    def signature(self, /, *args: Any, **kwargs: Any) -> str:
        """As `LazyTensor.signature`."""
        return inspection.signature(self._formula(args, kwargs)[0])

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """As `LazyTensor.explain`, after the operations that ran on their own."""
        nodes, lines = self._formula(args, kwargs)
        return "\n".join([*lines, inspection.explain(_as_stored(nodes)) if nodes else "kernels: 0"])


def _as_stored(nodes: list[Node]) -> list[Node]:
    return [
        strides.in_memory_order(node, twin.strides)[0] if (twin := twin_of(node)) else node for node in nodes
    ]


def fuse(function: Callable[Arguments, Result]) -> Fused[Arguments, Result]:
    """Run dense torch code as generated kernels, without storing its pairwise values.

    >>> @lazyops.fuse
    ... def nearest(x, y):
    ...     return ((x[:, None] - y[None]) ** 2).sum(-1).argmin(1)
    >>> nearest(torch.tensor([[0.0], [9.0]]), torch.tensor([[8.0], [1.0]]))
    tensor([1, 0])

    The function means what it means undecorated, and no result is ever stale. An operation that the
    compiler lacks runs in torch, or raises `UnsupportedOperationError` if its operand is pairwise.

    It returns a callable that also has `source`, `signature` and `explain`, as a LazyTensor does. Those take
    the function's arguments.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {type(function).__name__}")
    return Fused(function)
