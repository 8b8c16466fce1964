"""What the passes hand to each other: formulas, expressions, tasks and kernels."""

from .nodes import *  # noqa: F403
from .ops import ACROSS_TILE, COMPARISONS, MATRIX_PRODUCTS  # noqa: F401
