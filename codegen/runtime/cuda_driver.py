"""Loads and launches compiled kernels through the CUDA driver.

Triton's launcher costs several times as much per call, and needs a C compiler to build for each signature.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
# Triton appends pointers to scratch memory, which our kernels never use.
_SCRATCH_POINTERS = (0, 0)
# Every argument gets eight little-endian bytes, of which the driver copies as many as its type has.
_SLOT_FORMATS = {"fp32": "f4x", "fp64": "d"}

_current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


class Binary(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int


@functools.cache
def _driver() -> Any:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuLaunchKernel.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3]
    return driver


def _check(status: int) -> None:
    if status:
        message = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(f"CUDA driver error {status}: {(message.value or b'unknown').decode()}")


@functools.cache
def _context(device: int) -> ctypes.c_void_p:
    """The device's primary context, which is the one that torch uses."""
    torch.cuda.init()
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_driver().cuDeviceGet(ctypes.byref(handle), device))
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
    return context


@contextmanager
def _on(device: int) -> Iterator[None]:
    _check(_driver().cuCtxPushCurrent_v2(_context(device)))
    try:
        yield
    finally:
        _check(_driver().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())))


class LoadedKernel:
    """Stays loaded for good, since a captured CUDA graph may outlive any plan."""

    def __init__(self, binary: Binary, device: int) -> None:
        self.binary, self.device = binary, device
        module, self.handle = ctypes.c_void_p(), ctypes.c_void_p()
        with _on(device):
            _check(_driver().cuModuleLoadData(ctypes.byref(module), binary.cubin))
            _check(_driver().cuModuleGetFunction(ctypes.byref(self.handle), module, binary.name.encode()))
            _check(
                _driver().cuFuncSetAttribute(self.handle, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
            )

    def launcher(
        self, programs: int, types: Sequence[str], sizes: Sequence[int]
    ) -> Callable[[Sequence[torch.Tensor], Sequence[float]], None]:
        """A function of the tensors and numbers, which come before `sizes` among the arguments."""
        slots = [_SLOT_FORMATS.get(kind, "q") for kind in types] + ["q"] * len(_SCRATCH_POINTERS)
        pack_into, trailing = struct.Struct("<" + "".join(slots)).pack_into, (*sizes, *_SCRATCH_POINTERS)
        values = (ctypes.c_uint64 * len(slots))()
        addresses = (ctypes.c_void_p * len(slots))(
            *(ctypes.addressof(values) + 8 * k for k in range(len(slots)))
        )
        shape = (self.handle, programs, 1, 1, self.binary.threads, 1, 1, self.binary.shared_bytes)
        driver, device, wanted = _driver(), self.device, _context(self.device).value
        current, lock = ctypes.c_void_p(), threading.Lock()
        current_reference = ctypes.byref(current)

        def launch(tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> None:
            with lock:
                pack_into(values, 0, *[tensor.data_ptr() for tensor in tensors], *numbers, *trailing)
                driver.cuCtxGetCurrent(current_reference)
                if current.value == wanted:
                    status = driver.cuLaunchKernel(*shape, _current_stream(device), addresses, None)
                else:
                    with _on(device):
                        status = driver.cuLaunchKernel(*shape, _current_stream(device), addresses, None)
            _check(status)

        return launch
