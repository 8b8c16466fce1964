"""KeOps's operations: for each its arguments, its dimension, and how it becomes nodes."""

from lazyops.keops._operations.table import FORMULA_KINDS, OPERATIONS, build, term

__all__ = ["FORMULA_KINDS", "OPERATIONS", "build", "term"]
