"""Solvers that need only products with their matrix."""

from lazyops.solvers._cg import CGInfo, ConvergenceWarning, cg

__all__ = ["CGInfo", "ConvergenceWarning", "cg"]
