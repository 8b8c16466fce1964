"""Matrix products that copy no operand, and the matrix exponential."""

from lazyops.linalg._exponential import matrix_exp
from lazyops.linalg._products import bmm, matmul

__all__ = ["bmm", "matmul", "matrix_exp"]
