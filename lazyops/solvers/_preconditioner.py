"""Falkon's two Cholesky factors, C = L Lᵀ and G + λ I = A Aᵀ, where C is the kernel among m centres.

G estimates the weighted mean of f fᵀ over the data, for the features f = L⁻¹ (k - μ) of a point whose kernel
with the centres is k. μ is the mean of k if there is an intercept, and else zero. Without weights the centres
stand for the data, and their L⁻¹ k are the rows of L. With weights, a sample of the rows does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lazyops.kernels._kernel import Kernel
from lazyops.solvers import _triangular
from lazyops.solvers._triangular import Inverse, Panels
from lazyops.solvers._weights import Sample

# The preconditioner magnifies a product's rounding to about 1 / sqrt(this) of the product.
LEAST_WEIGHT = 10
# In units of the trace's rounding. Less leaves noise where the penalty is large, and more smooths the fit.
MIN_SHIFT = 0.01
# A matrix that needs a shift of more than this fraction of its trace is not a victim of rounding.
MAX_SHIFT = 1e-5

PanelSource = Callable[[int, int], Tensor]


class Preconditioner(NamedTuple):
    outer: Inverse
    inner: Inverse
    # Of |a|² in the objective, for coefficients a. It is zero unless the penalty is tiny for the dtype.
    weight: float
    # The error of a prediction, for coefficients of norm 1.
    rounding: float


def factored(
    kernel: Kernel,
    centers: Tensor,
    penalty: float,
    means: Tensor | None,
    sample: Sample | None,
    tick: Callable[[], object],
) -> Preconditioner:
    """In float64, whatever the dtype of the centres and so of the products."""
    count, precision, wide = len(centers), torch.finfo(centers.dtype).eps, _in_widest_dtype(kernel, centers)

    def kernel_panel(start: int, stop: int) -> Tensor:
        tick()
        panel = kernel(wide[start:], wide[start:stop]).double()
        if not panel.sum().isfinite():
            raise ValueError(f"Falkon: {kernel!r} gives NaN or infinity between centres")
        return panel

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
    weight, inner_shift = max(weight - penalty * shift, 0), penalty + least_shift / count
    means = None if means is None else means.to(wide.device).double()
    if sample is None:
        gram_panel = _gram_of_centers(outer, means, tick)
    else:
        gram_panel = _gram_of_sample(count, lambda: _features(kernel, wide, outer, means, sample, tick))
        inner_shift += weight / shift  # for the weight of |a|², which the centres' G has by the shift
    inner = _factor(count, gram_panel, inner_shift, trace)
    return Preconditioner(Inverse(outer), Inverse(inner), weight, precision * trace / count)


def _gram_of_centers(outer: Panels, means: Tensor | None, tick: Callable[[], object]) -> PanelSource:
    count = len(outer[0])
    if means is not None:
        # The centres' features are taken from their own mean to that of the data.
        own = _triangular.row_sum(outer) / count
        gap = own - _triangular.solved(outer, means)
        left, right = torch.cat([gap, -own], 1), torch.cat([gap, own], 1)

    def panel(start: int, stop: int) -> Tensor:
        tick()
        columns = _triangular.gram_panel(outer, start).div_(count)
        return columns if means is None else columns.addmm_(left[start:], right[start:stop].mT)

    return panel


def _gram_of_sample(count: int, features: Callable[[], Iterator[Tensor]]) -> PanelSource:
    panels: Panels = []

    def panel(start: int, _: int) -> Tensor:
        if not start:  # the factor takes over their memory, so a second try needs new ones
            panels.clear()
            panels.extend(_triangular.gram_panels(count, features()))
        return panels.pop(0)

    return panel


def _features(
    kernel: Kernel,
    centers: Tensor,
    outer: Panels,
    means: Tensor | None,
    sample: Sample,
    tick: Callable[[], object],
) -> Iterator[Tensor]:
    """Times the roots of their shares, as columns, in blocks that are no larger than a panel."""
    width = outer[0].shape[1]
    for points, shares in zip(sample.points.split(width), sample.shares.split(width), strict=True):
        tick()
        block = kernel(centers, points.to(centers)).double()
        if not block.sum().isfinite():
            raise ValueError(f"Falkon: {kernel!r} gives NaN or infinity between centres and rows of X")
        block = _triangular.solved(outer, block if means is None else block - means)
        yield block.mul_(shares.to(block).sqrt())


def _in_widest_dtype(kernel: Kernel, centers: Tensor) -> Tensor:
    """A user's kernel may hold float32 weights, which torch does not multiply with float64 points."""
    try:
        kernel.lazy(centers[:2].double(), centers[:2].double())
    except (RuntimeError, TypeError):
        return centers
    return centers.double()


def _factor(size: int, panel: PanelSource, shift: float, trace: float) -> Panels:
    while (factor := _triangular.cholesky(size, panel, shift)) is None:
        shift *= 100
        if not shift <= MAX_SHIFT * trace:
            raise ValueError(
                f"Falkon: the kernel's matrix on the {size} centres is not positive semidefinite, as kernel "
                "ridge regression needs"
            )
    return factor
