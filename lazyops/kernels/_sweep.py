"""One pass of blocks of points through the devices, against points that stay there."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazyops.kernels._conveyor import SLOTS, Conveyor, CudaConveyor
from lazyops.kernels._footprint import Prepared, allocated
from lazyops.kernels._tracing import Pairs


class Sweep(NamedTuple):
    """Kᵀ(K v + w) if `sums`, and else K v, for K = pairs(streamed, held). `v` or `w` may be missing."""

    pairs: Callable[[Tensor, Tensor], Pairs]
    streamed: Tensor
    held: Tensor
    v: Tensor | None
    w: Tensor | None
    sums: bool
    columns: int
    dtype: torch.dtype


class Block(NamedTuple):
    """How many points of each side are on a device at a time."""

    streamed: int
    held: int


class _Span(NamedTuple):
    rows: slice
    # How many of its first rows the span before it has had.
    repeated: int


def _spans(total: int, length: int) -> Iterator[_Span]:
    """The last overlaps the one before it, so that all have one shape, one plan and one footprint."""
    for start in range(0, total, length):
        first = min(start, total - length)
        yield _Span(slice(first, first + length), start - first)


class Lane:
    """One device's buffers, and the formulas over them."""

    def __init__(self, sweep: Sweep, block: Block, device: torch.device) -> None:
        self._sweep, self._device, self._bytes = sweep, device, 0
        width, columns = sweep.held.shape[1], sweep.columns
        self._held = self._buffer(block.held, width, sweep.held.dtype)
        self._v = None if sweep.v is None else self._buffer(block.held, columns, sweep.dtype)
        self._points = [self._buffer(block.streamed, width, sweep.streamed.dtype) for _ in range(SLOTS)]
        self._weights = [
            self._buffer(block.streamed, columns, sweep.dtype) for _ in range(SLOTS * sweep.sums)
        ]
        # So that thousands of blocks add no rounding error.
        wide = sweep.dtype if device.type == "mps" else torch.float64
        self.total = self._buffer(block.held * sweep.sums, columns, wide)
        self._prepared: dict[int, tuple[Prepared | None, Prepared | None]] = {}

    def _buffer(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        self._bytes += allocated(rows * columns * dtype.itemsize, self._device)
        return torch.zeros(rows, columns, dtype=dtype, device=self._device)

    def _formulas(self, slot: int) -> tuple[Prepared | None, Prepared | None]:
        """K v and Kᵀ weights, of those that the sweep needs."""
        if slot in self._prepared:
            return self._prepared[slot]
        matrix, follows_points = self._sweep.pairs(self._points[slot], self._held)
        formulas = (
            None if self._v is None else Prepared(matrix.matmul(self._v, lazy=True)),
            Prepared(matrix.mT.matmul(self._weights[slot], lazy=True)) if self._sweep.sums else None,
        )
        if follows_points:
            self._prepared[slot] = formulas
        return formulas

    def peak_bytes(self) -> int:
        working = max(formula.peak_bytes() for formula in self._formulas(0) if formula is not None)
        return self._bytes + max(working, 2 * allocated(self.total.nbytes, self._device))

    def start(self, span: _Span) -> None:
        """Take these of the held points."""
        sweep = self._sweep
        self._held.copy_(sweep.held[span.rows])
        if self._v is not None and sweep.v is not None:
            self._v.copy_(sweep.v[span.rows])[: span.repeated].zero_()
        self.total.zero_()
        kind = CudaConveyor if self._device.type == "cuda" else Conveyor
        if sweep.w is None:
            self.conveyor = kind([sweep.streamed], [[points] for points in self._points])
        else:
            self.conveyor = kind(
                [sweep.streamed, sweep.w], list(zip(self._points, self._weights, strict=True))
            )

    def work_on(self, span: _Span, result: Tensor) -> None:
        """Queue these of the streamed points. Their part is added to `total`, or else to `result`."""
        slot = self.conveyor.bring(span.rows)
        forward, backward = self._formulas(slot)
        if backward is None:
            assert forward is not None
            own = result[span.rows][span.repeated :]
            self.conveyor.finish_block(forward(), lambda part: own.add_(part[span.repeated :]))
            return
        weights = self._weights[slot]
        if forward is not None:
            (weights.copy_ if self._sweep.w is None else weights.add_)(forward())
        if span.repeated:
            weights[: span.repeated].zero_()
        self.total.add_(backward())
        self.conveyor.finish_block()


def run(sweep: Sweep, block: Block, lanes: Sequence[Lane]) -> Tensor:
    """The result is on the host. Devices take the blocks in turn, so it does not depend on their speed."""
    rows = len(sweep.held if sweep.sums else sweep.streamed)
    result = torch.zeros(rows, sweep.columns, dtype=sweep.dtype, device="cpu")
    for held in _spans(len(sweep.held), block.held):
        for lane in lanes:
            lane.start(held)
        try:
            for span, lane in zip(_spans(len(sweep.streamed), block.streamed), itertools.cycle(lanes)):
                lane.work_on(span, result)
        finally:  # no copy may outlive its buffers
            for lane in lanes:
                lane.conveyor.drain()
        if sweep.sums:
            result[held.rows] = torch.stack([lane.total.cpu() for lane in lanes]).sum(0)
    return result
