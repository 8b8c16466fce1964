"""Falkon's two Cholesky factors, C = L Lᵀ and LᵀL / m + λ I = A Aᵀ, where C is the kernel among m centres."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lazyops.kernels._kernel import Kernel
from lazyops.solvers import _triangular
from lazyops.solvers._triangular import Inverse, Panels

# The preconditioner magnifies a product's rounding to about 1 / sqrt(this) of the product.
LEAST_WEIGHT = 10
# In units of the trace's rounding. Less leaves noise where the penalty is large, and more smooths the fit.
MIN_SHIFT = 0.01
# A matrix that needs a shift of more than this fraction of its trace is not a victim of rounding.
MAX_SHIFT = 1e-5


class Preconditioner(NamedTuple):
    outer: Inverse
    inner: Inverse
    # Of |a|² in the objective, for coefficients a. It is zero unless the penalty is tiny for the dtype.
    weight: float
    # The error of a prediction, for coefficients of norm 1.
    rounding: float


def factored(kernel: Kernel, centers: Tensor, penalty: float, tick: Callable[[], object]) -> Preconditioner:
    """In float64, whatever the dtype of the centres and so of the products."""
    count, precision, wide = len(centers), torch.finfo(centers.dtype).eps, _in_widest_dtype(kernel, centers)

    def kernel_panel(start: int, stop: int) -> Tensor:
        tick()
        panel = kernel(wide[start:], wide[start:stop]).double()
        if not panel.sum().isfinite():
            raise ValueError(f"Falkon: {kernel!r} gives NaN or infinity between centres")
        return panel

    def gram_panel(start: int, _: int) -> Tensor:
        tick()
        return _triangular.gram_panel(outer, start).div_(count)

    trace = kernel.lazy(wide, wide).diagonal().abs().sum().item() or 1.0
    least_shift = torch.finfo(torch.float64).eps * trace
    # Rounding errors grow with the coefficients, and swamp the solution unless |a|² has a least weight. A
    # shift of C's diagonal gives it one of λ times the shift, but a large shift spoils the preconditioner.
    weight = LEAST_WEIGHT * (precision * trace) ** 2 / count
    shift = min(weight / penalty if penalty else math.inf, math.sqrt(weight * count))
    # That weight ties the noise to the size of the targets. A large penalty shrinks the predictions far below
    # that size, so the weight must grow with it.
    shift = max(shift, MIN_SHIFT * precision * trace, least_shift)
    outer = _factor(count, kernel_panel, shift, trace)
    inner = _factor(count, gram_panel, penalty + least_shift / count, trace)
    return Preconditioner(
        Inverse(outer), Inverse(inner), max(weight - penalty * shift, 0), precision * trace / count
    )


def _in_widest_dtype(kernel: Kernel, centers: Tensor) -> Tensor:
    """A user's kernel may hold float32 weights, which torch does not multiply with float64 points."""
    try:
        kernel.lazy(centers[:2].double(), centers[:2].double())
    except (RuntimeError, TypeError):
        return centers
    return centers.double()


def _factor(size: int, panel: Callable[[int, int], Tensor], shift: float, trace: float) -> Panels:
    while (factor := _triangular.cholesky(size, panel, shift)) is None:
        shift *= 100
        if not shift <= MAX_SHIFT * trace:
            raise ValueError(
                f"Falkon: the kernel's matrix on the {size} centres is not positive semidefinite, as kernel "
                "ridge regression needs"
            )
    return factor
