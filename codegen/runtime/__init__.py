"""Compiles, caches and launches generated modules. A front end needs only these names."""
# ruff: noqa: F401

from ..emit.explanation import readable_bytes
from ..lower import bounds
from ..lower.bounds import OutOfRangeError
from ..schedule.architectures import OLDEST as OLDEST_CAPABILITY
from .backends import BACKENDS, Backend, backend_for
from .cache import disk_cache
from .cache.kernels import NoCache, kernel_cache
from .cpu import c_compiler
from .cuda import triton_toolchain
from .memory import ResultTooLargeError, TooManyPositions, allocated, most_positions
from .plan import Plan, peak_bytes
from .torch_internals import private
from .tuning import seconds_of
