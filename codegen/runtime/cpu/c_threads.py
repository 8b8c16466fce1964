"""Launches compiled C kernels, without the GIL, on the threads that torch has.

One foreign call runs all of a call's kernels. It borrows torch's OpenMP pool, so kernels need no OpenMP
library of their own.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import multiprocessing
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import torch

from ...emit.c.c_module import entry_of
from ...emit.module import Call
from ...ir import Buffer
from ...ir.kernels import CpuKernel
from ...ir.sizes import ceil_div, round_up
from ..arguments import Table
from ..stages import Place
from ..torch_internals import native_library
from .c_compiler import Library

# No thread is woken for fewer cycles.
THREAD_CYCLES = 2**17
# A thread takes many programs at once, since neighbours often write to the same cache lines.
TURNS, MIN_TURN_CYCLES, MAX_TURN_CYCLES = 256, 2**15, 2**22
# The words of the runtime's `Call` before its table.
_HEADER_WORDS = 5
# A fresh large tensor costs more in page faults than most kernels do, unless it gets huge pages.
HUGE_FROM_BYTES = 2**22
# A process with another id is a fork.
_IMPORTED_IN = os.getpid()


@functools.cache
def _torchs_pool() -> ctypes.c_void_p | None:
    """The entry to the OpenMP runtime that torch has loaded. Threads of our own would compete with its."""
    with suppress(OSError, AttributeError):
        return ctypes.cast(ctypes.CDLL(native_library()).GOMP_parallel, ctypes.c_void_p)
    return None


def _pool() -> ctypes.c_void_p | None:
    """After a fork, that runtime would wait for ever for threads that only the parent has."""
    return None if os.getpid() != _IMPORTED_IN or multiprocessing.parent_process() else _torchs_pool()


def _useful_threads(kernel: CpuKernel) -> int:
    """A scatter's programs may write to one place."""
    group = kernel.group or (kernel.programs if kernel.task.scatters else 1)
    return min(int(kernel.cycles) // THREAD_CYCLES, ceil_div(kernel.programs, max(group, 1)), 2**20)


def launcher(
    runtime: Library, library: Library, calls: Sequence[Call], places: Mapping[Buffer, Place]
) -> Callable[[Sequence[torch.Tensor], Sequence[float]], None]:
    table = Table(calls, places)
    positions = [
        (ctypes.c_int64 * len(x.arguments))(*map(table.positions.__getitem__, x.arguments.values()))
        for x in calls
    ]
    entries = {function: library.address_of(entry_of(function)) for function in {x.function for x in calls}}
    words = []
    for call, own in zip(calls, positions, strict=True):
        kernel = call.kernel
        turn_cycles = min(max(int(kernel.cycles) // TURNS, MIN_TURN_CYCLES), MAX_TURN_CYCLES)
        turn = ceil_div(turn_cycles * kernel.programs, int(kernel.cycles) + 1)
        words += [
            entries[call.function],
            ctypes.addressof(own),
            len(own),
            kernel.programs,
            round_up(turn, kernel.group or 1),
            _useful_threads(kernel),
        ]
    launches = (ctypes.c_int64 * len(words))(*words)
    first = [ctypes.addressof(launches), len(calls), *[0] * (_HEADER_WORDS - 2), *table.fixed]
    # Each call has a copy, since several threads may be inside at once.
    template, new_call = struct.pack(f"{len(first)}q", *first), (ctypes.c_int64 * len(first)).from_buffer_copy
    run, fill, is_small = runtime.symbols.run, table.fill, all(_useful_threads(x.kernel) < 2 for x in calls)

    def launch(tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        call = new_call(template)
        fill(call, 8 * _HEADER_WORDS, tensors, scalars)
        threads, pool = (1, None) if is_small else (torch.get_num_threads(), _pool())
        while run(call, threads, pool):
            pass

    launch.__dict__["needs"] = library, positions, launches
    return launch


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if tensor.nbytes >= HUGE_FROM_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _libc().madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor
