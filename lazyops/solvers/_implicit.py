"""Derivatives of the solution of A x = b, for an A whose parameters are hidden in a closure.

With the inverse held constant, the step x + A⁻¹(b - A x) leaves a solution's value as it is, and makes one
more order of its derivatives right. Autograd finds the parameters by itself, through the product A x.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lazyops.solvers._iteration import Operator, column_norms

MAX_ORDER = 3


@dataclass
class _Steps:
    solve: Operator
    has_parameters: bool
    is_differentiated_again: bool = False


def with_derivatives(x: Tensor, b: Tensor, multiply: Operator, image: Tensor, solve: Operator) -> Tensor:
    """`x` is the solution, `image` is `multiply(x)`, and `solve` applies the inverse with no gradient."""
    has_parameters = _has_derivative(image)
    if not (has_parameters or _has_derivative(b)):
        return x
    residual = b - image
    # The image is copied, since a function may write each product to one buffer.
    steps = _Steps(_guarded(solve, multiply, x, image.detach().clone(), residual.detach()), has_parameters)
    x = x + _Inverse.apply(residual, steps, 0)
    for _ in range(MAX_ORDER - 1 if image.requires_grad else 0):
        x = _Gate.apply(x, steps)
        x = x + _Inverse.apply(b - multiply(x), steps, 0)
    return x


def _guarded(solve: Operator, multiply: Operator, x: Tensor, image: Tensor, residual: Tensor) -> Operator:
    """By the backward pass, a closure may read something else, such as a loop's last value."""

    def solve_if_unchanged(columns: Tensor) -> Tensor:
        # A product need not round alike twice. The residual shows how large its rounding can be.
        allowed = 10 * column_norms(residual) + torch.finfo(x.dtype).eps ** 0.5 * column_norms(image)
        if (column_norms(multiply(x) - image) > allowed).any():
            raise RuntimeError(
                f"cg: a has changed since it was solved for shape {tuple(x.shape)}, so its derivative is "
                "lost. Change no tensor that it reads before backward, and bind a loop's variables, as in "
                "lambda v, ridge=ridge: ..."
            )
        return solve(columns)

    return solve_if_unchanged


def _has_derivative(tensor: Tensor) -> bool:
    is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    return is_recorded or forward_ad.unpack_dual(tensor).tangent is not None


class _Inverse(torch.autograd.Function):
    """A⁻¹, which is its own transpose. At order 0 its operand is a residual, which counts as zero."""

    @staticmethod
    def forward(columns: Tensor, steps: _Steps, order: int) -> Tensor:
        if order > MAX_ORDER and steps.has_parameters:
            raise NotImplementedError(
                f"cg: derivatives of a solution of shape {tuple(columns.shape)} exist up to order {MAX_ORDER}"
            )
        return steps.solve(columns) if order else torch.zeros_like(columns)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _Steps, int], output: Tensor) -> None:
        _, ctx.steps, ctx.order = inputs
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if gradient is None else _Inverse.apply(gradient, ctx.steps, ctx.order + 1), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _Inverse.apply(tangent, ctx.steps, ctx.order + 1)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int, ...], columns: Tensor, steps: _Steps, order: int) -> Any:
        return torch.stack([_Inverse.apply(each, steps, order) for each in columns.unbind(in_dims[0])]), 0


class _Gate(torch.autograd.Function):
    """Earlier steps add nothing to a first derivative, so it stops here and takes one solve."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, steps: _Steps) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _Steps], output: Tensor) -> None:
        ctx.steps = inputs[1]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        ctx.steps.is_differentiated_again |= torch.is_grad_enabled()
        return gradient if ctx.steps.is_differentiated_again else None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent
