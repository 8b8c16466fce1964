"""Which dtype a value is computed and accumulated in."""

import torch

HALVES = (torch.float16, torch.bfloat16)
NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)
SUPPORTED = (torch.bool, *NARROW_INTEGERS, torch.int32, torch.int64, *HALVES, torch.float32, torch.float64)


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """Halves exist only in memory: kernels compute in float32."""
    return torch.float32 if dtype in HALVES else dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def lowest(dtype: torch.dtype) -> float:
    return -float("inf") if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    return float("inf") if dtype.is_floating_point else torch.iinfo(dtype).max
