"""The conjugate gradient iteration itself, on columns that converge independently."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]
Ending = Literal["converged", "max_iter", "not finite", "not definite", "interrupted"]


class Iterate(NamedTuple):
    x: Tensor
    iterations: int
    residual_norms: Tensor
    ending: Ending


def column_norms(columns: Tensor) -> Tensor:
    return torch.linalg.vector_norm(columns, dim=-2, keepdim=True)


def column_scales(columns: Tensor) -> Tensor:
    """Powers of two that bring each column near 1, so that its squares neither overflow nor vanish."""
    largest = columns.abs().amax(-2, keepdim=True).clamp(min=torch.finfo(columns.dtype).tiny)
    return torch.where(largest.isfinite(), largest.log2().floor().exp2(), 1)


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-2, keepdim=True)


def iterate(
    multiply: Operator,
    b: Tensor,
    goals: Tensor,
    max_iter: int,
    precondition: Operator | None = None,
    interrupts: Callable[[Tensor, Tensor], bool] | None = None,
) -> Iterate:
    """Start from zero, and stop each column of `b` (..., n, k) once its residual's norm is within its goal.

    The residual is the recurrence's own, which rounding can take below the true one. After each step but
    the last allowed, `interrupts` gets the iterate and the residuals' norms.
    """
    x, direction, residual = torch.zeros_like(b), torch.zeros_like(b), b
    norms = column_norms(b)
    previous = torch.ones_like(norms)
    failed, stuck = ~norms.isfinite(), torch.zeros_like(norms, dtype=torch.bool)
    iterations = 0
    while True:
        active = (norms > goals) & ~stuck
        # The one wait for the device in a step.
        has_failed, is_active, is_stuck = torch.stack([failed.any(), active.any(), stuck.any()]).tolist()
        if has_failed:
            x, norms = x.masked_fill(failed, torch.nan), norms.masked_fill(failed, torch.nan)
            return Iterate(x, iterations, norms, "not finite")
        if interrupts is not None and 0 < iterations < max_iter and interrupts(x, norms):
            return Iterate(x, iterations, norms, "interrupted")
        if not is_active or iterations == max_iter:
            ending: Ending = "not definite" if is_stuck else "max_iter" if is_active else "converged"
            return Iterate(x, iterations, norms, ending)
        preconditioned = residual if precondition is None else precondition(residual)
        energy = _dots(residual, preconditioned)
        direction = torch.where(active, preconditioned + energy / previous * direction, 0)
        image = multiply(direction)
        curvature = _dots(direction, image)
        step = energy / curvature
        stuck |= active & ((curvature <= 0) | (energy <= 0) | step.isinf())
        step = torch.where(active & ~stuck, step, 0)
        x, residual = x + step * direction, residual - step * image
        norms, previous = column_norms(residual), energy
        failed = active & ~(norms.isfinite() & curvature.isfinite())
        iterations += 1
