"""The kernel cache, as users see it."""

from typing import NamedTuple

from lazyops._codegen.runtime import kernel_cache
from lazyops._evaluation import evaluate, plans


class CacheInfo(NamedTuple):
    hits: int
    compiles: int


def cache_info() -> CacheInfo:
    """How many evaluations found their kernels, in memory or on disk, and how many had to compile them."""
    return CacheInfo(kernel_cache.hits, kernel_cache.compiles)


def cache_clear() -> None:
    """Forget every compiled kernel, in memory and on disk, and reset the counts. Other files stay."""
    plans.plan_for.cache_clear()
    evaluate.warn_once_if_large.cache_clear()
    kernel_cache.clear()
