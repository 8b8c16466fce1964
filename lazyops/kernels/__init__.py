"""Kernels as formulas, and their products with vectors in linear memory."""

from lazyops.kernels._kernel import Constant, Exponentiation, Kernel, Product, Sum
from lazyops.kernels._ready_made import Gaussian, Laplacian, Linear, Matern, Polynomial
from lazyops.kernels._streamed import Streamed

__all__ = [
    "Constant",
    "Exponentiation",
    "Gaussian",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Polynomial",
    "Product",
    "Streamed",
    "Sum",
]
