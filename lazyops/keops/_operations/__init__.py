"""KeOps's operations: for each its arguments, its dimension, and how it becomes nodes."""

from lazyops.keops._operations.table import OPERATIONS, build, term

__all__ = ["OPERATIONS", "build", "term"]
