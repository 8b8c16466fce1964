"""`fuse` itself, for functions and for modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn

from lazyops._frontends.fuse.fused import Arguments, Fused, Result
from lazyops._frontends.fuse.modules import fused_module

Module = TypeVar("Module", bound=nn.Module)


@overload
def fuse(function: Module) -> Module: ...  # type: ignore[overload-overlap]
@overload
def fuse(function: Callable[Arguments, Result]) -> Fused[Arguments, Result]: ...
def fuse(function: Any) -> Any:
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

    For an `nn.Module` it returns a module of the same class whose `forward` is fused. The two share their
    parameters, children, hooks and mode, and the original stays unfused.

    >>> layer = torch.nn.Linear(3, 2)
    >>> lazyops.fuse(layer).weight is layer.weight
    True
    """
    if isinstance(function, nn.Module):
        return fused_module(function)
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {type(function).__name__}")
    return Fused(function)
