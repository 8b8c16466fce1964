"""Brings blocks of rows to a device and takes results back, while the device works on other blocks."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# One block is being used while the next arrives.
SLOTS = 2
# So many threads copy later blocks into pinned memory. Launching kernels keeps the caller's thread busy.
STAGERS = 6
# The host queues at most so many blocks ahead of the device.
_TRIPS = SLOTS + 1
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Conveyor:
    """For a device that has no streams. `slots[s][i]` takes blocks of the i-th source."""

    def __init__(
        self, sources: Sequence[Tensor], slots: Sequence[Sequence[Tensor]], blocks: Sequence[slice]
    ) -> None:
        self._sources, self._slots, self._blocks, self._finished = sources, slots, blocks, 0

    def bring(self) -> int:
        """The slot that holds the next block, for the work that is queued until `finish_block`."""
        slot = self._finished % SLOTS
        for source, target in zip(self._sources, self._slots[slot], strict=True):
            target.copy_(source[self._blocks[self._finished]])
        return slot

    def finish_block(self, result: Tensor | None = None, target: Tensor | None = None) -> None:
        """The result is copied to its target on the host, by the end of `drain` at the latest."""
        self._finished += 1
        if result is not None and target is not None:
            target.copy_(result)

    def drain(self) -> None:
        """Wait for all blocks."""


class _Trip(NamedTuple):
    done: torch.cuda.Event
    result: Tensor | None
    target: Tensor | None


class _Ring:
    """Pinned buffers that take turns to hold a source's blocks."""

    def __init__(self, source: Tensor, block: Tensor, turns: int) -> None:
        self._source, self._buffers = _bits(source), [(each, _bits(each)) for each in _pinned(block, turns)]

    def holding(self, rows: slice, turn: int) -> Tensor:
        buffer, bits = self._buffers[turn % len(self._buffers)]
        np.copyto(bits, self._source[rows])
        return buffer


class CudaConveyor(Conveyor):
    """Rows pass through pinned memory and a stream of their own."""

    def __init__(
        self, sources: Sequence[Tensor], slots: Sequence[Sequence[Tensor]], blocks: Sequence[slice]
    ) -> None:
        super().__init__(sources, slots, blocks)
        self._device = slots[0][0].device
        turns = min(STAGERS + SLOTS, len(blocks))
        self._staging = [
            _Ring(source, target, turns) if _needs_staging(source) else None
            for source, target in zip(sources, slots[0], strict=True)
        ]
        self._staged = deque(self._stage_soon(block, None) for block in range(turns))
        self._computing, self._copying = torch.cuda.current_stream(self._device), _copy_stream(self._device)
        # Queued work may still use the memory that the slots were given.
        self._copying.wait_stream(self._computing)
        self._results: Sequence[Tensor] = ()
        self._trips: deque[_Trip] = deque()

    def _stage_soon(self, block: int, after: torch.cuda.Event | None) -> Future[list[Tensor]]:
        """`after` is when the block that had its turn before has been sent."""

        def stage() -> list[Tensor]:
            if after is not None:
                after.synchronize()
            pairs = zip(self._sources, self._staging, strict=True)
            rows = self._blocks[block]
            return [source[rows] if ring is None else ring.holding(rows, block) for source, ring in pairs]

        return _stagers(self._device).submit(stage)

    def bring(self) -> int:
        if len(self._trips) == _TRIPS:
            self._complete_oldest()
        slot, parts = self._finished % SLOTS, self._staged.popleft().result()
        if len(self._trips) >= SLOTS:
            self._copying.wait_event(self._trips[-SLOTS].done)
        with torch.cuda.stream(self._copying):
            for part, target in zip(parts, self._slots[slot], strict=True):
                target.copy_(part, non_blocking=True)
        sent = self._copying.record_event()
        self._computing.wait_event(sent)
        if (later := self._finished + len(self._staged) + 1) < len(self._blocks):
            self._staged.append(self._stage_soon(later, sent))
        return slot

    def finish_block(self, result: Tensor | None = None, target: Tensor | None = None) -> None:
        if result is not None:
            self._results = self._results or _pinned(result, _TRIPS)
            result = self._results[self._finished % _TRIPS].copy_(result, non_blocking=True)
        self._trips.append(_Trip(self._computing.record_event(), result, target))
        self._finished += 1

    def drain(self) -> None:
        wait(self._staged)
        self._copying.synchronize()
        while self._trips:
            self._complete_oldest()

    def _complete_oldest(self) -> None:
        done, result, target = self._trips.popleft()
        done.synchronize()
        if result is not None and target is not None:
            np.copyto(_bits(target), _bits(result))


@functools.cache
def _stagers(device: torch.device) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(STAGERS, f"lazyops staging for {device}")


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _bits(tensor: Tensor) -> np.ndarray:
    """NumPy copies on one thread, where torch would wake all of its own. It has no bfloat16."""
    return tensor.detach().resolve_neg().view(_INTEGERS[tensor.itemsize]).numpy()


def _needs_staging(source: Tensor) -> bool:
    return source.is_cpu and not (source.is_contiguous() and source.is_pinned())


def _pinned(like: Tensor, count: int) -> Sequence[Tensor]:
    return [torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True) for _ in range(count)]
