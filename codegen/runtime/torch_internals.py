"""The runtime's uses of torch below its public interface, each with the route that is taken if it is gone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def private(path: str) -> Any:
    """What `torch.<path>` is, or None."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _public_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def _public_empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


class CudaCalls:
    """The quickest calls that agree with the public ones. The device must be the current one."""

    def __init__(self, device: int) -> None:
        self.current_stream: Callable[[int], int] = _agreeing(
            "_C._cuda_getCurrentRawStream", _public_stream, device
        )
        self.current_device: Callable[[], int] = _agreeing("_C._cuda_getDevice", torch.cuda.current_device)
        # The private one parses no keywords and does not pass through the dispatcher.
        self.empty_strided: Callable[..., torch.Tensor] = _agreeing(
            "_C._dynamo.guards._empty_strided_cuda", _public_empty, (0, 2), (2, 1), torch.int16
        )


def _agreeing(path: str, public: Callable[..., Any], *arguments: Any) -> Any:
    def outline(value: Any) -> Any:
        return (value.shape, value.dtype, value.device) if isinstance(value, torch.Tensor) else value

    function, expected = private(path), outline(public(*arguments))
    try:
        return function if outline(function(*arguments)) == expected else public
    except (TypeError, RuntimeError):
        return public


def native_library() -> str | None:
    """The file that links torch's OpenMP runtime. None makes `ctypes` search the process's own symbols."""
    path: str | None = private("_C.__file__")
    return path
