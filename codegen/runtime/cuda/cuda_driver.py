"""Loads and launches compiled kernels through the CUDA driver.

Triton's launcher costs several times as much per call, and needs a C compiler to build for each signature.
"""

from __future__ import annotations

import ctypes
import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ...emit.module import Call, Function
from ...emit.writer import Argument
from ...ir import Buffer
from ..arguments import Table
from ..stages import Place
from ..torch_internals import CudaCalls
from .fitting import Usage

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_OUT_OF_MEMORY = 2
# Triton appends pointers to scratch memory, which our kernels never use.
_SCRATCH_POINTERS = 2


@dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes
    usage: Usage
    _loaded: dict[int, LoadedKernel] = field(default_factory=dict, compare=False)

    def on(self, device: int) -> LoadedKernel:
        """Devices of one kind share a binary, and each loads it when it first needs it."""
        if device not in self._loaded:
            self._loaded[device] = LoadedKernel(self, device)
        return self._loaded[device]


def mismatches(ptx: str, function: Function, threads: int) -> list[str]:
    """How the kernel's entry differs from what `launcher` passes."""
    entry = re.search(r"\.entry\s+\w+\s*\(([^)]*)\)([^{]*)\{", ptx)
    if entry is None:
        return ["has no entry point"]
    parameters = [each.split() for each in entry[1].split(",") if each.strip()]
    declared = [_declared_bits(" ".join(words[:-1])) for words in parameters]
    passed = [64 if kind[0] == "*" else max(8, int(kind.lstrip("iufbp"))) for _, kind in function.types]
    own, body, found = len(passed), ptx[entry.end() :], []
    # The driver reads no more arguments than the kernel declares.
    if len(declared) < own or declared != (passed + [64] * _SCRATCH_POINTERS)[: len(declared)]:
        found.append(f"takes arguments of {declared} bits, not {passed} and scratch pointers")
    elif any(re.search(rf"\b{re.escape(words[-1])}\b", body) for words in parameters[own:]):
        found.append("reads a scratch pointer")
    if (required := re.search(r"\.reqntid\s+(\d+)", entry[2])) and int(required[1]) != threads:
        found.append(f"needs {required[1]} threads, not {threads}")
    return found


def _declared_bits(declaration: str) -> int | None:
    """None for an aggregate, whose alignment comes first."""
    scalar = re.match(r"\.param \.[bfsu](\d+)\b", declaration)
    return int(scalar[1]) if scalar else None


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        message = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(message))
        kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"CUDA driver error {status}: {(message.value or b'unknown').decode()}")


def _recover(status: int, function: Callable[..., int], arguments: Sequence[Any]) -> None:
    """The driver needs memory for code and for spilled registers, and torch may have cached it all."""
    if status == _OUT_OF_MEMORY and not torch.cuda.is_current_stream_capturing():
        torch.cuda.empty_cache()
        status = function(*arguments)
    _check(status)


class _Answer(threading.local):
    def __init__(self) -> None:
        handle = ctypes.c_void_p()
        self.place = handle, ctypes.byref(handle)


class Context:
    """A device's primary context, which is the one that torch uses."""

    def __init__(self, device: int) -> None:
        torch.cuda.init()
        handle, self._context = ctypes.c_int(), ctypes.c_void_p()
        _check(_driver().cuDeviceGet(ctypes.byref(handle), device))
        _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(self._context), handle))
        self._device, self._get_current, self._answer = device, _driver().cuCtxGetCurrent, _Answer()
        with self.made_current():
            self.torch = CudaCalls()
        self._current_device = self.torch.current_device

    def is_current(self) -> bool:
        """For both the driver and torch, which puts off a change to a device that has no context yet."""
        current, reference = self._answer.place
        self._get_current(reference)
        return bool(current.value == self._context.value) and self._current_device() == self._device

    @contextmanager
    def made_current(self) -> Iterator[None]:
        with torch.cuda.device(self._device):
            current, reference = self._answer.place
            self._get_current(reference)
            if not current.value:  # as after a thread's first kernel of torch's, or cuBLAS would warn
                _check(_driver().cuCtxSetCurrent(self._context))
            _check(_driver().cuCtxPushCurrent_v2(self._context))
            try:
                yield
            finally:
                _check(_driver().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())))


context_of = functools.cache(Context)


class LoadedKernel:
    """Stays loaded for good, since a captured CUDA graph may outlive any plan."""

    def __init__(self, binary: Binary, device: int) -> None:
        self.usage = usage = binary.usage
        module, self.handle = ctypes.c_void_p(), ctypes.c_void_p()
        with context_of(device).made_current():
            for function, *arguments in (
                (_driver().cuModuleLoadData, ctypes.byref(module), binary.cubin),
                (_driver().cuModuleGetFunction, ctypes.byref(self.handle), module, binary.name.encode()),
            ):
                _recover(function(*arguments), function, arguments)
            _check(
                _driver().cuFuncSetAttribute(self.handle, _MAX_DYNAMIC_SHARED_SIZE_BYTES, usage.shared_bytes)
            )


def launcher(
    kernels: Sequence[LoadedKernel], calls: Sequence[Call], places: Mapping[Buffer, Place], device: int
) -> Callable[[Sequence[torch.Tensor], Sequence[float]], None]:
    """Launches the kernels in turn, on the current stream. The device's context must be current.

    The driver takes pointers to a kernel's arguments. They all point into one table, which a call fills once.
    """
    arguments = Table(calls, places)
    table, fill = (ctypes.c_int64 * (len(arguments.fixed) + 1))(*arguments.fixed), arguments.fill
    positions: dict[Argument | None, int] = {None: len(arguments.fixed)}
    positions.update(arguments.positions.items())
    pointers = {value: ctypes.addressof(table) + 8 * position for value, position in positions.items()}

    configs, launches = [], []
    for kernel, call in zip(kernels, calls, strict=True):
        usage, own = kernel.usage, [*call.arguments.values(), *[None] * _SCRATCH_POINTERS]
        configs.append(_LaunchConfig((call.kernel.programs, 1, 1), (usage.threads, 1, 1), usage.shared_bytes))
        parameters = (ctypes.c_void_p * len(own))(*(pointers[value] for value in own))
        launches.append((ctypes.byref(configs[-1]), kernel.handle, ctypes.byref(parameters), None))
    launch_kernel, lock, configured = _driver().cuLaunchKernelEx, threading.Lock(), None
    current_stream = context_of(device).torch.current_stream

    def launch(tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        nonlocal configured
        stream = current_stream(device)
        with lock:
            fill(table, 0, tensors, scalars)
            if stream != configured:
                configured = None  # in case of an interrupt
                for config in configs:
                    config.stream = stream
                configured = stream
            for each in launches:
                if status := launch_kernel(*each):
                    _recover(status, launch_kernel, each)

    return launch
