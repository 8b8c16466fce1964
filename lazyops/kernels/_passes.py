"""One pass of blocks of points through the devices, against points that stay there."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from lazyops._codegen.runtime import allocated, peak_bytes
from lazyops._codegen.vocabulary import round_up
from lazyops._compat import torch_internals
from lazyops._evaluation import plans
from lazyops._evaluation.complex_tensors import as_real_call
from lazyops._evaluation.recording import Dense
from lazyops._expansion import Layout
from lazyops._graph import FlatGraph, with_data
from lazyops._tensor import LazyTensor
from lazyops.kernels._conveyor import SLOTS, Conveyor, CudaConveyor, host_result
from lazyops.kernels._tracing import Pairs

ALIGNMENT = 16


class StreamedProduct(NamedTuple):
    """Kᵀ(K v + w) if `sums`, and else K v, for K = pairs(streamed, held). `v` or `w` may be missing."""

    pairs: Callable[[Tensor, Tensor], Pairs]
    streamed: Tensor
    held: Tensor
    v: Tensor | None
    w: Tensor | None
    columns: int
    dtype: torch.dtype
    sums: bool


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


class _Prepared:
    """A formula to be evaluated again and again. It reads its inputs each time, and records no gradient."""

    def __init__(self, formula: LazyTensor) -> None:
        real = as_real_call(*with_data([formula._node], formula.device), Dense())
        self._flat, self._tensors, self._scalars, _ = real
        # A tuned plan could take more memory than was reckoned with.
        self._setting = plans.setting_on(formula.device)._replace(tune=False)

    def __call__(self) -> Tensor:
        return plans.launch(self._flat, self._tensors, self._scalars, self._setting)[0]

    def reading(self, moves: Sequence[tuple[Tensor, Tensor]]) -> _Prepared:
        """The same formula, on the second of each pair in place of the first. They share their storage."""
        other = copy.copy(self)
        for old, new in moves:
            memory, distance = torch_internals.memory_of(old), new.storage_offset() - old.storage_offset()
            other._tensors = [
                x.as_strided(x.shape, x.stride(), x.storage_offset() + distance)
                if torch_internals.memory_of(x) == memory
                else x
                for x in other._tensors
            ]
        return other

    def peak_bytes(self) -> int:
        """Of its result and temporaries, from its schedule. Nothing is compiled or run."""
        return _peak_bytes(self._flat, plans.layouts_of(self._tensors), self._setting)


@functools.lru_cache(maxsize=plans.MAX_PLANS)
def _peak_bytes(flat: FlatGraph, layouts: tuple[Layout, ...], setting: plans.Setting) -> int:
    formula, _ = plans.for_compiler(flat, layouts, setting, False)
    return peak_bytes(formula, setting.compiler(), setting.check_bounds)


class Lane:
    """One device's buffers, and the formulas over them."""

    def __init__(self, product: StreamedProduct, block: Block, device: torch.device) -> None:
        self._product, self._device, self._bytes = product, device, 0
        width, columns = product.held.shape[1], product.columns
        self._held = self._buffer(block.held, width, product.held.dtype)
        self._v = None if product.v is None else self._buffer(block.held, columns, product.dtype)
        self._points = self._slots(block.streamed, width, product.streamed.dtype)
        self._weights = self._slots(block.streamed, columns, product.dtype) if product.sums else []
        # So that thousands of blocks add no rounding error.
        wide = product.dtype if device.type == "mps" else torch.float64
        self.total = self._buffer(block.held * product.sums, columns, wide)
        self._prepared: dict[int, Sequence[_Prepared | None]] = {}

    def _buffer(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        self._bytes += allocated(rows * columns * dtype.itemsize, self._device)
        return torch.zeros(rows, columns, dtype=dtype, device=self._device)

    def _slots(self, rows: int, columns: int, dtype: torch.dtype) -> list[Tensor]:
        """From one allocation, and each aligned, so that they share their kernels."""
        padded = round_up(rows, ALIGNMENT)
        return [slot[:rows] for slot in self._buffer(SLOTS * padded, columns, dtype).split(padded)]

    def _formulas(self, slot: int) -> Sequence[_Prepared | None]:
        """K v and Kᵀ weights, of those that the product needs."""
        if slot in self._prepared:
            return self._prepared[slot]
        matrix, follows_points = self._product.pairs(self._points[slot], self._held)
        formulas = (
            None if self._v is None else _Prepared(matrix.matmul(self._v, lazy=True)),
            _Prepared(matrix.mT.matmul(self._weights[slot], lazy=True)) if self._product.sums else None,
        )
        for other in range(SLOTS * follows_points):
            moves = [(each[slot], each[other]) for each in (self._points, self._weights) if each]
            self._prepared[other] = [formula and formula.reading(moves) for formula in formulas]
        return formulas

    def peak_bytes(self) -> int:
        working = max(formula.peak_bytes() for formula in self._formulas(0) if formula is not None)
        return self._bytes + max(working, 2 * allocated(self.total.nbytes, self._device))

    def start(self, held: _Span) -> None:
        """Take these of the held points."""
        product = self._product
        self._held.copy_(product.held[held.rows])
        if self._v is not None and product.v is not None:
            self._v.copy_(product.v[held.rows])[: held.repeated].zero_()
        self.total.zero_()
        kind = CudaConveyor if self._device.type == "cuda" else Conveyor
        if product.w is None:
            self.conveyor = kind([product.streamed], [[points] for points in self._points])
        else:
            slots = list(zip(self._points, self._weights, strict=True))
            self.conveyor = kind([product.streamed, product.w], slots)

    def work_on(self, span: _Span, result: Tensor) -> None:
        """Queue a block. Its part is added to `total`, or else goes to its rows of `result`."""
        slot = self.conveyor.bring(span.rows)
        forward, backward = self._formulas(slot)
        if backward is None:
            assert forward is not None
            self.conveyor.finish_block(forward(), result[span.rows])
            return
        weights = self._weights[slot]
        if forward is not None:
            (weights.copy_ if self._product.w is None else weights.add_)(forward())
        if span.repeated:
            weights[: span.repeated].zero_()
        self.total.add_(backward())
        self.conveyor.finish_block()


def run(product: StreamedProduct, block: Block, lanes: Sequence[Lane]) -> Tensor:
    """The result is on the host."""
    spans = list(_spans(len(product.streamed), block.streamed))
    parts = (_against(held, product, spans, lanes) for held in _spans(len(product.held), block.held))
    return torch.cat(list(parts)) if product.sums else functools.reduce(Tensor.add_, parts)


def _against(held: _Span, product: StreamedProduct, spans: Sequence[_Span], lanes: Sequence[Lane]) -> Tensor:
    """Devices take the blocks in turn, so that the result does not depend on their speed."""
    from_cuda = not product.sums and any(lane.total.is_cuda for lane in lanes)
    length = 0 if product.sums else len(product.streamed)
    rows = host_result(length, product.columns, product.dtype, from_cuda)
    with ExitStack() as drains:  # no copy may outlive its buffers
        for lane in lanes:
            lane.start(held)
            drains.callback(lane.conveyor.drain)
        for span, lane in zip(spans, itertools.cycle(lanes)):
            lane.work_on(span, rows)
    if not product.sums:
        return rows
    total = functools.reduce(torch.add, [lane.total.cpu() for lane in lanes])
    return total[held.repeated :].to(product.dtype, copy=True)
