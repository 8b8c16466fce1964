"""Kernels as formulas, and their products with vectors in linear memory."""

from lazyops.kernels._kernel import Kernel
from lazyops.kernels._ready_made import Gaussian, Laplacian, Linear, Matern, Polynomial
from lazyops.kernels._streamed import Streamed

__all__ = ["Gaussian", "Kernel", "Laplacian", "Linear", "Matern", "Polynomial", "Streamed"]
