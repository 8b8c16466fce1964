"""The sums over the rows of the data that Falkon's linear system is made of.

With weights W, each sum has them as a factor. The best intercept for coefficients a is ȳ - μᵀa, where ȳ and
μ are the weighted means of y and of the rows of K. So it leaves the system, in which y - ȳ and K - μᵀ take
the place of y and K.
"""

from __future__ import annotations

from torch import Tensor

from lazyops.distributed._ranks import OneProcess
from lazyops.kernels._products import Products
from lazyops.solvers._weights import Weights


class Rows:
    """This rank's. All ranks must make theirs together.

    means: μ as a column, or None without an intercept.
    """

    def __init__(
        self,
        products: Products,
        x: Tensor,
        y: Tensor,
        centers: Tensor,
        weights: Weights,
        has_intercept: bool,
        ranks: OneProcess,
    ) -> None:
        self._products, self._x, self._centers = products, x, centers
        self._weights = None if weights.values is None else weights.values.to(centers)[:, None]
        self.means: Tensor | None = None
        if has_intercept:
            ones = centers.new_ones(len(x), 1)
            self.means = ranks.sum_of(lambda: products.mmv(centers, x, self._weighted(ones))) / weights.rows
            # In float64, so that a large mean does not cost the targets their digits.
            wide = y.cpu().double()
            total = ranks.sum_of(lambda: wide.sum(0) if weights.values is None else weights.values @ wide)
            self._mean_of_y = total / weights.rows
            y = wide - self._mean_of_y
        self._y = y.to(centers)

    def projected(self) -> Tensor:
        """Kᵀy."""
        return self._transposed_times(self._y)

    def gram_product(self, v: Tensor, with_targets: bool) -> Tensor:
        """Kᵀ(K v + y) with the targets, and else KᵀK v."""
        if self._weights is None and self.means is None:
            return self._products.dmmv(self._x, self._centers, v, self._y if with_targets else None)
        values = self._products.mmv(self._x, self._centers, v)
        if self.means is not None:
            values = values - (self.means * v).sum(0)
        return self._transposed_times(values + self._y if with_targets else values)

    def intercept(self, coefficients: Tensor) -> Tensor:
        if self.means is None:
            return coefficients.new_zeros(coefficients.shape[1])
        means, wide = (each.cpu().double() for each in (self.means, coefficients))
        return (self._mean_of_y - (means * wide).sum(0)).to(coefficients)

    def _weighted(self, values: Tensor) -> Tensor:
        return values if self._weights is None else values * self._weights

    def _transposed_times(self, values: Tensor) -> Tensor:
        values = self._weighted(values)
        product = self._products.mmv(self._centers, self._x, values)
        # Over all ranks the sum is zero but for rounding. Without it, μ's rounding would make the matrix
        # indefinite.
        return product if self.means is None else product - self.means * values.sum(0)
