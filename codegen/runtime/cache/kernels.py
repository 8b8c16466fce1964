"""Finds a compiled module in memory or on disk, or builds it, in one thread at a time.

Lengths and Python numbers are arguments of a kernel, so a formula has one module for each class of lengths
and layouts. The classes differ in:

- the schedule, its tile, what it packs, and which axis has the lanes. A short axis, or a row that stays in
  registers, has a tile of its length rounded up to a power of two;
- the number of rows, if up to 16 share a pass over a long axis;
- whether a loop or a scan is split over the grid, and whether a sum is long enough to need two levels;
- whether contiguous lengths, strides, offsets and addresses are multiples of 16, and any stride up to 16;
- whether a slice starts at 0, and whether two reductions have one length and so share a loop;
- whether a mask fills with 0, 1 or an infinity, and on how many levels its tiles are searched;
- under a block mask, the typical size of its blocks and a row's most ranges, each to a power of two;
- for `topk`, the width of its groups, and the k of one that stays in registers;
- which values are stored in tables, along which axes those are cut, and whether the last strip is shorter;
- on the tensor cores, whether rejected rows are repaired in parts;
- on a CPU, the width of a product's panels, and which reads are prefetched;
- 32-bit or 64-bit offsets.

A kernel that has been loaded onto a GPU stays there, since a CUDA graph may refer to it. Triton's own cache
is neither read nor written.
"""

from __future__ import annotations

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

from . import disk_cache

MAX_LOADED_MODULES = 2048
FORK_WAITS_SECONDS = 30.0

Loaded = TypeVar("Loaded")

_lock = threading.RLock()


def compiling() -> AbstractContextManager[bool]:
    """Keeps out other threads, and forks.

    A child would inherit the locks that compiling takes, with no thread to release them, and the open end of
    the pipe that the C compiler is reading.
    """
    return _lock


def _before_fork() -> None:
    _lock.acquire(timeout=FORK_WAITS_SECONDS)


def _after_fork_in_parent() -> None:
    with suppress(RuntimeError):  # if the wait ran out
        _lock.release()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )


def _key(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()


class KernelCache:
    def __init__(self) -> None:
        self.hits = 0
        self.compiles = 0
        self._loaded: OrderedDict[str, Any] = OrderedDict()

    def get(self, description: str, build: Callable[[], bytes], load: Callable[[bytes], Loaded]) -> Loaded:
        """`description` must cover everything that `build` depends on."""
        with compiling():
            if (found := self.find(description, load)) is not None:
                self.hits += 1
                return found
            payload = build()
            self.compiles += 1
            disk_cache.write(key := _key(description), payload)
            return self._kept(key, load(payload))

    def find(self, description: str, load: Callable[[bytes], Loaded]) -> Loaded | None:
        key = _key(description)
        with compiling():
            if key in self._loaded:
                return self._kept(key, self._loaded.pop(key))
            if (payload := disk_cache.read(key)) is not None:
                # An intact entry may still not load, as after a change of the system's libraries.
                with suppress(Exception):
                    return self._kept(key, load(payload))
        return None

    def _kept(self, key: str, loaded: Loaded) -> Loaded:
        self._loaded[key] = loaded
        if len(self._loaded) > MAX_LOADED_MODULES:
            self._loaded.popitem(last=False)
        return loaded

    def clear(self) -> None:
        with compiling():
            self.hits = self.compiles = 0
            self._loaded.clear()
            disk_cache.clear()


class NoCache(KernelCache):
    def get(self, description: str, build: Callable[[], bytes], load: Callable[[bytes], Loaded]) -> Loaded:
        return load(build())


kernel_cache = KernelCache()
