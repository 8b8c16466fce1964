"""Refusals for the gradient of a pairwise value that was never stored, which would otherwise be missed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from lazyops._errors import unsupported

_WATCHING = ("register_hook", "retain_grad")


def _refuse_gradient(*args: Any, **kwargs: Any) -> NoReturn:
    raise unsupported(
        "this value of a fused function was too large to store, so the gradients of what was computed from "
        "it do not pass through it. Return it from the function to get its gradient"
    )


def refuse(values: Iterable[torch.Tensor]) -> None:
    """For values that gradients bypass. The refusal stays with the object if it later gets memory."""
    for value in values:
        vars(value).update(dict.fromkeys(_WATCHING, _refuse_gradient))


def require_gradients(values: Iterable[torch.Tensor]) -> None:
    if any(vars(value).get(_WATCHING[0]) is _refuse_gradient for value in values):
        _refuse_gradient()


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

    @staticmethod
    def attach(value: torch.Tensor) -> None:
        Guarded.apply([value], torch.empty(0, device="cpu", requires_grad=True))
