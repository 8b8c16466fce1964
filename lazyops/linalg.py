"""Matrix products that copy no operand, and the matrix exponential."""

from lazyops._linalg.exponential import matrix_exp
from lazyops._linalg.products import bmm, matmul

__all__ = ["bmm", "matmul", "matrix_exp"]
