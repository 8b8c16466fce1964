"""A function of tensors whose backward passes, of any order, keep nothing but its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyops import _options
from lazyops._compat import torch_internals

OfTensors = Callable[..., Sequence[Tensor]]


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: OfTensors, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.options = function, _options.current.get()
        ctx.save_for_backward(*tensors)
        with torch_internals.without_torch_functions(), torch_internals.without_autocast():
            return tuple(function(*tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        pullback = functools.partial(_gradients, ctx.function, wanted)
        with _options.changed(**ctx.options._asdict()):  # this may be another thread
            found = iter(Recomputed.apply(pullback, *ctx.saved_tensors, *gradients))
        return None, *(next(found) if flag else None for flag in wanted)


def _gradients(function: OfTensors, wanted: Sequence[bool], *tensors: Tensor) -> Sequence[Tensor]:
    """`tensors` are the function's arguments and then the gradients of its results."""
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        arguments = [
            x.view_as(x) if is_differentiated and x.requires_grad else x.detach().requires_grad_(flag)
            for x, flag in zip(tensors, wanted, strict=False)
        ]
        inputs = [x for x, flag in zip(arguments, wanted, strict=True) if flag]
        pairs = zip(function(*arguments), tensors[len(wanted) :], strict=True)
        totals = [(x * gradient).sum() for x, gradient in pairs if x.requires_grad]
    if not totals:
        return list(map(torch.zeros_like, inputs))
    return torch.autograd.grad(totals, inputs, create_graph=is_differentiated, materialize_grads=True)
