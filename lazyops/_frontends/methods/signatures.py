"""What a type checker sees of the methods whose result depends on `lazy`, without overloads for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, cast, overload

from torch import Tensor

Arguments = ParamSpec("Arguments")
Lazy = TypeVar("Lazy")
Lazy_co = TypeVar("Lazy_co", covariant=True)


class Bound(Protocol[Arguments, Lazy_co]):
    @overload
    def __call__(self, *args: Any, lazy: Literal[True], **kwargs: Any) -> Lazy_co: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *args: Any, lazy: Literal[False], **kwargs: Any) -> Tensor: ...
    @overload
    def __call__(self, *args: Any, lazy: bool, **kwargs: Any) -> Tensor | Lazy_co: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor: ...
    @overload
    def __call__(self, *args: Any, axis: Any, **kwargs: Any) -> Tensor: ...
    @overload
    def __call__(self, *args: Any, keepdims: bool, **kwargs: Any) -> Tensor: ...


class Method(Protocol[Arguments]):
    @overload
    def __get__(self, instance: None, owner: type) -> Callable[..., Any]: ...
    @overload
    def __get__(self, instance: Lazy, owner: type) -> Bound[Arguments, Lazy]: ...


def tensor_unless_lazy(method: Callable[Concatenate[Any, Arguments], Any]) -> Method[Arguments]:
    return cast("Method[Arguments]", method)
