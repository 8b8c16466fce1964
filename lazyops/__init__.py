"""Lazy tensor formulas, compiled to kernels that run in linear memory.

The names in `__all__` are the stable interface. Modules and names with a leading underscore are internal.
"""

from lazyops import distributed, keops, kernels, linalg, solvers
from lazyops._codegen.runtime import ResultTooLargeError
from lazyops._errors import DeviceError, DTypeError, LargeResultWarning, ShapeError, UnsupportedOperationError
from lazyops._evaluation.evaluate import CacheInfo, cache_clear, cache_info
from lazyops._frontends.associative import associative_scan
from lazyops._frontends.fuse.decorator import fuse
from lazyops._options import options
from lazyops._tensor import LazyTensor, arange, block_mask, cat, from_sympy, stack, where

__version__ = "0.1.0"

__all__ = [
    "CacheInfo",
    "DTypeError",
    "DeviceError",
    "LargeResultWarning",
    "LazyTensor",
    "ResultTooLargeError",
    "ShapeError",
    "UnsupportedOperationError",
    "arange",
    "associative_scan",
    "block_mask",
    "cache_clear",
    "cache_info",
    "cat",
    "distributed",
    "from_sympy",
    "fuse",
    "keops",
    "kernels",
    "linalg",
    "options",
    "solvers",
    "stack",
    "where",
]
