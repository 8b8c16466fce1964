"""The kernel cache, as users see it."""

from typing import NamedTuple

from codegen.runtime import plan


class CacheInfo(NamedTuple):
    hits: int
    compiles: int


def cache_info() -> CacheInfo:
    """How many evaluations found their kernels, in memory or on disk, and how many had to compile them."""
    return CacheInfo(plan.kernel_cache.hits, plan.kernel_cache.compiles)


def cache_clear() -> None:
    """Forget every compiled kernel, in memory and on disk, and reset the counts."""
    plan.clear_caches()
