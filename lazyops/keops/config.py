"""`pykeops.config`. Setting `gpu_available = False` keeps host arrays on the CPU."""

from __future__ import annotations

import torch

from lazyops._codegen.runtime import disk_cache

numpy_found = True
torch_found = True
gpu_available: bool


def get_build_folder() -> str:
    """The folder in which compiled kernels are kept."""
    return str(disk_cache.folder())


def __getattr__(name: str) -> bool:
    # Asked late, because a process that has looked for a GPU cannot fork workers that use it.
    if name != "gpu_available":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found = torch.cuda.is_available()
    return found
