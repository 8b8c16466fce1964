"""The linear system of Nyström kernel ridge regression, solved with Falkon's preconditioner.

With K the kernel between the n points and the m centres, and C that among the centres, the coefficients solve
(KᵀK / n + λ C) a = Kᵀy / n. Since KᵀK / n is near C² / m, the factors C = L Lᵀ and LᵀL / m + λ I = A Aᵀ turn
the matrix into nearly the identity: A⁻¹ (L⁻¹ KᵀK L⁻ᵀ / n + λ I) A⁻ᵀ. The unknowns are then Aᵀ Lᵀ a.

Weights and an intercept change what K and y are (see _rows.py), and with them the matrix that A factors.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from lazyops.kernels._kernel import Kernel
from lazyops.solvers import _preconditioner
from lazyops.solvers._iteration import Ending, column_norms, column_scales, iterate
from lazyops.solvers._weights import Sample

# A fit that is over by then shows no progress bar.
QUIET_SECONDS = 0.5
# The coefficients' rounding is looked at once the relative residual is below this, and whenever it halves.
NEARLY_SOLVED = 1e-2

# Kᵀ(K v + y) if the flag is set, and else KᵀK v.
GramProduct = Callable[[Tensor, bool], Tensor]


class Problem(NamedTuple):
    kernel: Kernel
    # In the dtype of the products, and on the device of the factors.
    centers: Tensor
    penalty: float
    # Of the kernel with each centre over the rows, if there is an intercept.
    means: Tensor | None
    sample: Sample | None
    rows: int
    tol: float
    max_iter: int


class Solution(NamedTuple):
    coefficients: Tensor
    iterations: int
    residual: float
    ending: Ending


def solve(problem: Problem, gram_product: GramProduct, projected: Tensor) -> Solution:
    """`projected` is Kᵀy. All but the products is in float64."""
    with _progress_bar(problem.max_iter) as bar:
        return _Solver(problem, gram_product, projected, bar).solution()


def _progress_bar(total: int) -> tqdm:
    # Left to itself, tqdm shows nothing on a terminal that reports no size, as in many containers.
    columns, lines = shutil.get_terminal_size()
    return tqdm(
        total=total,
        desc="Falkon",
        postfix="factoring",
        disable=True if os.environ.get("TQDM_DISABLE") else None,  # None shows it on a terminal only
        leave=False,
        delay=QUIET_SECONDS,
        miniters=0,
        ncols=(columns or 80) - 1,
        nrows=lines or 24,
    )


class _Solver:
    """Its vectors are divided by the scales of the right-hand sides."""

    def __init__(self, problem: Problem, gram_product: GramProduct, projected: Tensor, bar: tqdm) -> None:
        self._problem, self._gram_product, self._projected, self._bar = problem, gram_product, projected, bar
        self._factors = _preconditioner.factored(*problem[:5], tick=lambda: bar.update(0))
        b = self._factors.inner.times(self._factors.outer.times(self._averaged(projected)))
        self._scales = column_scales(b)
        self._b = b / self._scales
        self._sizes = column_norms(self._b)
        self._goals = self._sizes * max(problem.tol, torch.finfo(b.dtype).eps)
        self._start, self._noise_at_start, self._next_look = torch.zeros_like(b), torch.inf, NEARLY_SOLVED

    def solution(self) -> Solution:
        """Rounding leaves large coefficients that cancel, and that the recurrence's residual does not see.

        They make the predictions noisy. The true residual has them, so the iteration starts again from that.
        """
        residual, iterations, limit = self._b, 0, self._problem.max_iter
        while True:
            run = iterate(self._times, residual, self._goals, limit - iterations, interrupts=self._is_noisy)
            self._start, iterations = self._start + run.x, iterations + run.iterations
            if run.ending != "interrupted":
                break
            residual = self._times(-self._start, with_targets=True)
        coefficients = self._coefficients(self._start) * self._scales
        return Solution(coefficients.cpu(), iterations, self._relative(run.residual_norms), run.ending)

    def _averaged(self, product: Tensor) -> Tensor:
        return product.to(self._problem.centers.device).double() / self._problem.rows

    def _coefficients(self, unknowns: Tensor) -> Tensor:
        return self._factors.outer.transposed_times(self._factors.inner.transposed_times(unknowns))

    def _times(self, unknowns: Tensor, with_targets: bool = False) -> Tensor:
        """With the targets it adds the right-hand side, before the rounding of the sum over the points."""
        outer, inner, weight, _ = self._factors
        whitened = inner.transposed_times(unknowns)
        coefficients, scales = outer.transposed_times(whitened), self._scales if with_targets else 1
        product = self._gram_product((coefficients * scales).to(self._projected), with_targets)
        product = self._averaged(product) / scales + weight * coefficients
        return inner.times(outer.times(product) + self._problem.penalty * whitened)

    def _relative(self, norms: Tensor) -> float:
        return torch.where(self._sizes == 0, 0, norms / self._sizes).max().item()

    def _is_noisy(self, progress: Tensor, norms: Tensor) -> bool:
        """Whether the predictions' rounding outweighs the residual, and starting again has helped so far."""
        residual = self._relative(norms)
        self._bar.set_postfix_str(f"residual {residual:.1e}", refresh=False)
        self._bar.update()
        if residual > max(self._next_look, self._problem.tol):
            return False
        self._next_look = residual / 2
        coefficients = self._coefficients(self._start + progress)
        noise = self._factors.rounding * self._relative(column_norms(coefficients))
        if not max(residual, 10 * self._problem.tol) < noise < self._noise_at_start / 2:
            return False
        self._noise_at_start, self._next_look = noise, NEARLY_SOLVED
        return True
