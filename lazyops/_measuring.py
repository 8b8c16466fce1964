"""The memory of one call, for the demo and the benchmarks."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import torch


def with_peak_memory(
    call: Callable[[], torch.Tensor], device: torch.device
) -> tuple[torch.Tensor, int | None]:
    """The result, and the most bytes that the call added at any time. On a CPU this needs Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return call(), torch.cuda.max_memory_allocated() - before
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size
    except OSError:
        return call(), None
    before = _resident_bytes("VmRSS")
    return call(), _resident_bytes("VmHWM") - before


def _resident_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
