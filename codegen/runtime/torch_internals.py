"""The runtime's uses of torch below its public interface."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch


def private(path: str) -> Any:
    """What `torch.<path>` is."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        raise ImportError(
            f"lazyops cannot work with torch {torch.__version__}, which has no torch.{path}. "
            "Upgrade lazyops, or use an older torch."
        ) from None


class CudaCalls:
    """Quicker than the public ones, and only in a CUDA build. Memory is allocated on the current device."""

    def __init__(self) -> None:
        self.current_stream: Callable[[int], int] = private("_C._cuda_getCurrentRawStream")
        self.current_device: Callable[[], int] = private("_C._cuda_getDevice")
        # It parses no keywords and does not pass through the dispatcher.
        self.empty_strided: Callable[..., torch.Tensor] = private("_C._dynamo.guards._empty_strided_cuda")


def native_library() -> str:
    """The file that links torch's OpenMP runtime."""
    return str(private("_C.__file__"))
