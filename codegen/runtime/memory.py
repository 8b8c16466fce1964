"""Refuses calls that cannot fit before anything is allocated, and names the cause if an allocation fails."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

import torch

from ..emit.explanation import readable_bytes
from ..emit.notation import describe
from ..ir import Buffer
from ..ir.sizes import round_up
from ..ir.tasks import size_in_bytes

# Asking how much memory there is costs more than a small call does.
CHECKED_FROM_BYTES = 256 * 2**20
# For each version of cgroups: the file of the limit, and the field of memory.stat for what cannot be dropped.
_CONTAINER_LIMITS = (
    (Path("/sys/fs/cgroup/memory.max"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), "total_rss"),
)
_MEMINFO = Path("/proc/meminfo")
# Outside CUDA, torch raises a plain RuntimeError.
_OUT_OF_MEMORY = ("DefaultCPUAllocator", "std::bad_alloc", "MPS backend out of memory")
# Torch's CUDA allocator rounds a request up to this, and may give a large one a block that is 1 MiB larger.
_GRANULE, _LARGE = 512, 2**20


class ResultTooLargeError(torch.OutOfMemoryError, MemoryError):
    """A result, or it and its temporaries, does not fit in the device's memory."""


class TooManyPositions(Exception):
    """A `nonzero` has counted more than `most_positions`, and so lists none. Its argument is the count."""


most_positions: ContextVar[float] = ContextVar("lazyops_most_positions", default=math.inf)


def allocated(size: int, device: torch.device) -> int:
    """The most that a request for so many bytes takes."""
    if device.type != "cuda":
        return size
    return round_up(size, _GRANULE) + (_LARGE if size > _LARGE else 0)


def require_room(results: Sequence[Buffer], device: torch.device, temporary_bytes: int = 0) -> None:
    room, result_bytes = _room(device), sum(map(size_in_bytes, results))
    if room is not None and result_bytes > room:
        raise too_large(results, device)
    if room is not None and result_bytes + temporary_bytes > room:
        raise too_large_to_compute(results, device, temporary_bytes)


def is_out_of_memory(error: Exception) -> bool:
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(words in str(error) for words in _OUT_OF_MEMORY)


def too_large(results: Sequence[Buffer], device: torch.device) -> ResultTooLargeError:
    size = readable_bytes(sum(map(size_in_bytes, results)))
    return ResultTooLargeError(
        f"the result, {describe(results[0])}, needs {size}, which does not fit in the memory of {device}. "
        "If it is an intermediate value, pass lazy=True to keep it lazy and reduce it further."
    )


def too_large_to_compute(
    results: Sequence[Buffer], device: torch.device, temporary_bytes: int
) -> ResultTooLargeError:
    size = readable_bytes(sum(map(size_in_bytes, results)))
    planned = f" of {readable_bytes(temporary_bytes)} or more" if temporary_bytes else ""
    return ResultTooLargeError(
        f"the result, {describe(results[0])}, needs {size} and temporaries{planned}, which do not fit in the "
        f"memory of {device}. Free some memory, or evaluate the formula in slices."
    )


def _room(device: torch.device) -> int | None:
    """An upper bound. On the CPU it must be a close one: Linux grants too much, then kills the process."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type != "cpu":
        return None
    limits, swap = [], 0
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError, ValueError):
        fields = _fields(_MEMINFO)
        swap = 1024 * int(fields["SwapFree:"])
        limits.append(1024 * int(fields["MemAvailable:"]) + swap)
    for path, in_use in _CONTAINER_LIMITS:
        with suppress(OSError, KeyError, ValueError):
            limits.append(limit := int(path.read_text()))
            limits.append(limit + swap - int(_fields(path.with_name("memory.stat"))[in_use]))
    return min(limits, default=None)


def _fields(path: Path) -> dict[str, str]:
    return dict(line.split()[:2] for line in path.read_text().splitlines())
