"""Compiles, caches and launches generated modules. A front end needs only these names."""

from ..emit.explanation import readable_bytes
from ..lower import bounds
from ..lower.bounds import OutOfRangeError
from ..schedule.architectures import OLDEST as OLDEST_CAPABILITY
from .backends import BACKENDS, Backend, backend_for
from .cache import disk_cache
from .cache.kernels import kernel_cache
from .cpu import c_compiler
from .cuda import triton_toolchain
from .footprint import allocated, peak_bytes
from .memory import ResultTooLargeError
from .plan import Plan
from .torch_internals import private
from .tuning import seconds_of

__all__ = [
    "BACKENDS",
    "OLDEST_CAPABILITY",
    "Backend",
    "OutOfRangeError",
    "Plan",
    "ResultTooLargeError",
    "allocated",
    "backend_for",
    "bounds",
    "c_compiler",
    "disk_cache",
    "kernel_cache",
    "peak_bytes",
    "private",
    "readable_bytes",
    "seconds_of",
    "triton_toolchain",
]
