"""Brings blocks of rows to a device and takes results back, while the device works on other blocks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# One block is being used while the next arrives.
SLOTS = 2
# Meanwhile the host fills a third.
_TRIPS = SLOTS + 1

Delivery = Callable[[Tensor], object]


class Conveyor:
    """For a device that has no streams. `slots[s][i]` takes blocks of the i-th source."""

    def __init__(self, sources: Sequence[Tensor], slots: Sequence[Sequence[Tensor]]) -> None:
        self._sources, self._slots, self._blocks = sources, slots, 0

    def bring(self, rows: slice) -> int:
        """The slot that holds these rows, for the work that is queued until `finish_block`."""
        slot = self._blocks % SLOTS
        for source, target in zip(self._sources, self._slots[slot], strict=True):
            target.copy_(source[rows])
        return slot

    def finish_block(self, result: Tensor | None = None, deliver: Delivery | None = None) -> None:
        """`deliver` gets the result on the host, by the end of `drain` at the latest."""
        self._blocks += 1
        if result is not None and deliver is not None:
            deliver(result.cpu())

    def drain(self) -> None:
        """Wait for all blocks."""


class _Trip(NamedTuple):
    done: torch.cuda.Event
    result: Tensor | None
    deliver: Delivery | None


class CudaConveyor(Conveyor):
    """Rows pass through pinned memory and a stream of their own. The host waits only for its oldest block."""

    def __init__(self, sources: Sequence[Tensor], slots: Sequence[Sequence[Tensor]]) -> None:
        super().__init__(sources, slots)
        device = slots[0][0].device
        self._computing, self._copying = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        # Queued work may still use the memory that the slots were given.
        self._copying.wait_stream(self._computing)
        self._staging = [
            _pinned(target) if source.is_cpu and not _can_be_sent(source, target) else None
            for source, target in zip(sources, slots[0], strict=True)
        ]
        self._results: Sequence[Tensor] = ()
        self._trips: deque[_Trip] = deque()

    def bring(self, rows: slice) -> int:
        if len(self._trips) == _TRIPS:
            self._complete_oldest()
        slot, turn = self._blocks % SLOTS, self._blocks % _TRIPS
        blocks = [
            source[rows] if staging is None else staging[turn].copy_(source[rows])
            for source, staging in zip(self._sources, self._staging, strict=True)
        ]
        if len(self._trips) >= SLOTS:
            self._copying.wait_event(self._trips[-SLOTS].done)
        with torch.cuda.stream(self._copying):
            for block, target in zip(blocks, self._slots[slot], strict=True):
                target.copy_(block, non_blocking=True)
        self._computing.wait_stream(self._copying)
        return slot

    def finish_block(self, result: Tensor | None = None, deliver: Delivery | None = None) -> None:
        if result is not None:
            self._results = self._results or _pinned(result)
            result = self._results[self._blocks % _TRIPS].copy_(result, non_blocking=True)
        self._trips.append(_Trip(self._computing.record_event(), result, deliver))
        self._blocks += 1

    def drain(self) -> None:
        self._copying.synchronize()
        while self._trips:
            self._complete_oldest()

    def _complete_oldest(self) -> None:
        done, result, deliver = self._trips.popleft()
        done.synchronize()
        if result is not None and deliver is not None:
            deliver(result)


def _can_be_sent(source: Tensor, target: Tensor) -> bool:
    return source.dtype is target.dtype and source.is_contiguous() and source.is_pinned()


def _pinned(like: Tensor) -> Sequence[Tensor]:
    return [torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True) for _ in range(_TRIPS)]
