"""Brings blocks of rows to a device and takes results back, while the device works on other blocks.

Under a small budget the host is the limit, so a block takes as few calls as may be. The copy into pinned
memory is torch's, on all its threads.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# One block is being used while the next arrives.
SLOTS = 2
# Meanwhile the host fills a third.
_TRIPS = SLOTS + 1
# A source or a result up to this size is pinned whole, which saves a copy on the host for each block.
PINNED_WHOLE_BYTES = 16 * 2**20


class Conveyor:
    """For a device that has no streams. `slots[s][i]` takes blocks of the i-th source."""

    def __init__(self, sources: Sequence[Tensor], slots: Sequence[Sequence[Tensor]]) -> None:
        self._sources, self._slots, self._finished = sources, slots, 0

    def bring(self, rows: slice) -> int:
        """The slot that holds these rows, for the work that is queued until `finish_block`."""
        slot = self._finished % SLOTS
        for source, target in zip(self._sources, self._slots[slot], strict=True):
            target.copy_(source[rows])
        return slot

    def finish_block(self, result: Tensor | None = None, target: Tensor | None = None) -> None:
        """The result is copied to its rows of a `host_result`, by the end of `drain` at the latest."""
        self._finished += 1
        if result is not None and target is not None:
            target.copy_(result)

    def drain(self) -> None:
        """Wait for all blocks."""


class _Trip(NamedTuple):
    done: torch.cuda.Event
    # A result in pinned memory, and where it belongs.
    delivery: tuple[Tensor, Tensor] | None


class CudaConveyor(Conveyor):
    """Rows pass through pinned memory and a stream of their own. The host waits only for its oldest block."""

    def __init__(self, sources: Sequence[Tensor], slots: Sequence[Sequence[Tensor]]) -> None:
        super().__init__(list(map(_pinned_if_small, sources)), slots)
        device = slots[0][0].device
        self._computing, self._copying = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        # Queued work may still use the memory that the slots were given.
        self._copying.wait_stream(self._computing)
        self._staging = [
            _ring(target) if _needs_staging(source) else None
            for source, target in zip(self._sources, slots[0], strict=True)
        ]
        self._results: Sequence[Tensor] | None = None
        self._trips: deque[_Trip] = deque()
        self._arrival, *self._events = (torch.cuda.Event() for _ in range(1 + _TRIPS))

    def bring(self, rows: slice) -> int:
        if len(self._trips) == _TRIPS:
            self._complete_oldest()
        slot, turn = self._finished % SLOTS, self._finished % _TRIPS
        blocks = [
            source[rows] if staging is None else staging[turn].copy_(source[rows])
            for source, staging in zip(self._sources, self._staging, strict=True)
        ]
        if len(self._trips) >= SLOTS:
            self._copying.wait_event(self._trips[-SLOTS].done)
        with self._copying:
            for block, target in zip(blocks, self._slots[slot], strict=True):
                target.copy_(block, non_blocking=True)
        self._computing.wait_event(self._copying.record_event(self._arrival))
        return slot

    def finish_block(self, result: Tensor | None = None, target: Tensor | None = None) -> None:
        delivery = None
        if result is not None and target is not None:
            if self._results is None:
                self._results = _ring(result) if _needs_staging(target) else ()
            if self._results:
                delivery = self._results[self._finished % _TRIPS], target
            (target if delivery is None else delivery[0]).copy_(result, non_blocking=True)
        self._trips.append(
            _Trip(self._computing.record_event(self._events[self._finished % _TRIPS]), delivery)
        )
        self._finished += 1

    def drain(self) -> None:
        self._copying.synchronize()
        while self._trips:
            self._complete_oldest()

    def _complete_oldest(self) -> None:
        done, delivery = self._trips.popleft()
        done.synchronize()
        if delivery is not None:
            result, target = delivery
            target.copy_(result)


def host_result(rows: int, columns: int, dtype: torch.dtype, from_cuda: bool) -> Tensor:
    if from_cuda and rows * columns * dtype.itemsize <= PINNED_WHOLE_BYTES:
        return _pinned((rows, columns), dtype)
    return torch.empty(rows, columns, dtype=dtype, device="cpu")


def _pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def _ring(like: Tensor) -> Sequence[Tensor]:
    return [_pinned(like.shape, like.dtype) for _ in range(_TRIPS)]


def _needs_staging(tensor: Tensor) -> bool:
    return tensor.is_cpu and not (tensor.is_contiguous() and tensor.is_pinned())


def _pinned_if_small(source: Tensor) -> Tensor:
    if source.nbytes <= PINNED_WHOLE_BYTES and _needs_staging(source):
        return _pinned(source.shape, source.dtype).copy_(source)
    return source
