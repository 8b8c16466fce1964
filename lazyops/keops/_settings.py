"""KeOps's tuning arguments. Those that ask for accuracy or a device are honoured, and the rest checked."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import torch

from lazyops import _options
from lazyops._errors import DeviceError
from lazyops._graph import CPU
from lazyops.keops import config

BACKENDS = (
    "auto", "CPU", "GPU", "GPU_1D", "GPU_2D", "GPU_1D_device", "GPU_1D_host", "GPU_2D_device", "GPU_2D_host",
)  # fmt: skip
# The arguments that choose how KeOps compiles a reduction, as opposed to those of a call.
COMPILATION = frozenset({
    "dtype_acc", "use_double_acc", "sum_scheme", "enable_chunks", "rec_multVar_highdim", "use_fast_math",
    "dtype", "cuda_type",
})  # fmt: skip


def asks_for_accuracy(settings: Mapping[str, Any]) -> bool:
    """Whether sums are to run in float64, which is at least as accurate as Kahan's scheme in float32."""
    accumulator, scheme = settings.get("dtype_acc", "auto"), settings.get("sum_scheme", "auto")
    _options.require_one_of("dtype_acc", accumulator, ("auto", "float16", "float32", "float64"))
    _options.require_one_of("sum_scheme", scheme, ("auto", "direct_sum", "block_sum", "kahan_scheme"))
    return accumulator == "float64" or scheme == "kahan_scheme" or bool(settings.get("use_double_acc"))


def device_for(home: torch.device, backend: str, device_id: int | torch.device | None) -> torch.device:
    """Where a reduction of data on `home` runs."""
    if backend == "CPU":
        return CPU
    if backend != "auto":
        _options.require_one_of("backend", backend, BACKENDS)
    if isinstance(device_id, torch.device):
        device_id = device_id.index
    if not isinstance(device_id, numbers.Integral | None):
        raise TypeError(f"device_id must be the number of a GPU, but is {device_id!r}")
    chosen = None if device_id is None or device_id < 0 else device_id
    if home.type != "cpu":
        if chosen not in (None, home.index):
            raise DeviceError(f"device_id is {device_id}, but the data are on {home}")
        return home
    # Whoever has named one of our own backends means it for the data where they are.
    if backend == "auto" and (not config.gpu_available or _options.chosen_backend()):
        return home
    if not torch.cuda.is_available():
        raise DeviceError(f"backend={backend!r} needs a GPU, and torch finds none. Use backend='CPU'.")
    return torch.device("cuda", torch.cuda.current_device() if chosen is None else chosen)
