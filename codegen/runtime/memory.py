"""Refuses results that cannot fit, before anything is allocated."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from codegen.emit.explanation import readable_bytes
from codegen.emit.notation import describe
from codegen.ir import Buffer
from codegen.program import size_in_bytes

# Asking how much memory there is costs more than a small call does.
CHECKED_FROM_BYTES = 256 * 2**20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class ResultTooLargeError(torch.OutOfMemoryError, MemoryError):
    """A result does not fit in the device's memory."""


def require_room(results: Sequence[Buffer], device: torch.device) -> None:
    room = _room(device)
    if room is not None and sum(map(size_in_bytes, results)) > room:
        raise too_large(results, device)


def too_large(results: Sequence[Buffer], device: torch.device) -> ResultTooLargeError:
    size = readable_bytes(sum(map(size_in_bytes, results)))
    return ResultTooLargeError(
        f"the result, {describe(results[0])}, needs {size}, which does not fit in the memory of {device}. "
        "If it is an intermediate value, pass lazy=True to keep it lazy and reduce it further."
    )


def _room(device: torch.device) -> int | None:
    """An upper bound. On the CPU it must be a close one: Linux grants too much, then kills the process."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type != "cpu":
        return None
    limits = []
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError):
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        limits.append(1024 * (int(fields["MemAvailable:"]) + int(fields["SwapFree:"])))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)
