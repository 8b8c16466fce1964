"""Solvers that need only products with their matrix."""

from lazyops.solvers._cg import CGInfo, ConvergenceWarning, cg
from lazyops.solvers._falkon import Falkon, NotFittedError
from lazyops.solvers._saving import ModelFileError

__all__ = ["CGInfo", "ConvergenceWarning", "Falkon", "ModelFileError", "NotFittedError", "cg"]
