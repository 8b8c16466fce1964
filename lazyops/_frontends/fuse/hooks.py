"""Refusals for the gradient of a pairwise value that was never stored, which would otherwise be missed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from lazyops._compat import torch_internals
from lazyops._errors import unsupported
from lazyops._frontends import torch_functions

_HOOKS = {"register_hook", "retain_grad"}


def gradients_wanted(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors whose gradient a call asks for."""
    if name in _HOOKS:
        return [args[0]]
    if name not in ("torch.autograd.grad", "torch.autograd.backward", "backward"):
        return []
    inputs = args[1] if name == "torch.autograd.grad" else kwargs.get("inputs")
    inputs = list(inputs.values()) if isinstance(inputs, Mapping) else inputs
    every = inputs if isinstance(inputs, list | tuple) else [inputs]
    return [each for each in every if isinstance(each, torch.Tensor)]


def require_gradients(values: Iterable[torch.Tensor]) -> None:
    if any(getattr(value, "is_bypassed", False) for value in values):
        raise unsupported(
            "this value of a fused function was too large to store, so the gradients of what was computed "
            "from it do not pass through it. Compute it by a fused function of its own to get its gradient"
        )


class Bypassed(torch.Tensor):
    """Such a value, once it has memory after all. Only a class of its own sees who asks for its gradient."""

    is_bypassed = True

    if not TYPE_CHECKING:

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            name, kwargs = torch_functions.name_of(function), kwargs or {}
            require_gradients(gradients_wanted(name, args, kwargs))
            if not all(issubclass(cls, kind) for kind in types):
                return NotImplemented
            with torch_internals.without_torch_functions():
                if name in ("__repr__", "__reduce_ex__", "__deepcopy__"):
                    args = (args[0].as_subclass(torch.Tensor), *args[1:])
                return function(*args, **kwargs)


class Guarded(torch.autograd.Function):
    """The history of a formula that outlives its call. Only a use that nothing has intercepted reaches it."""

    @staticmethod
    def forward(ctx: Any, values: list[torch.Tensor], anchor: torch.Tensor) -> torch.Tensor:
        return values.pop()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        raise unsupported(
            "a pairwise value that a fused function kept went into a custom autograd function after the "
            "call, which its gradient cannot follow. Return it from the fused function instead"
        )
