"""Packs float32 operands as sums of pieces, which are halves: all that tensor cores multiply at full speed.

An inner product takes two float16 pieces of each row, scaled by a power of two, and three products. An outer
product takes three bfloat16 pieces and six products, since its columns may be of any size beside each other.
A gradient, whose table is an inner product's operand, reuses that one's pieces.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ... import ir
from ...analysis import access
from ...ir import Expr, Fold, Load, Var
from ...ir.kernels import HELD_WIDTH, GpuKernel, row_start, tile_width
from ...ir.sizes import round_up
from ...ir.tasks import Task, dense_buffer
from ...transform import temporaries
from ..architectures import Architecture
from ..gpu import vectors
from . import tiles
from .factors import absolute, is_finite, number, product, times
from .matching import Inner, half_of

# A row's largest element is scaled to between this and twice as much, near the top of float16's range.
SCALED_SIZE = 2.0**14
CENTRE_SAMPLES = 64

# Errors measured on an H200, about one and a half deviations above the mean. The first is relative to the
# sum of two squared norms. Tensor cores round toward zero, so the error of a product, by the length that
# they accumulate, is a bias relative to its value.
ROUNDING_ERROR = 1e-7
PRODUCT_ERRORS = {32: 2e-7, 64: 3e-7, 128: 7e-7}
STREAMED_ERROR = 4e-7
# The largest error seen is less than this many times those.
WORST_CASE = 4.0


class Side(NamedTuple):
    pieces: list[Load]
    scale: Expr
    norm: Expr


@dataclass(frozen=True)
class Approximation:
    """An inner product from the tensor cores. Its error is about `unit` * `spread`."""

    inner: Inner
    value: Expr
    unit: Expr
    spread: Expr
    right: Side
    # For a distance: the row's squared norm, and the spread of a term that lies on the row.
    norm: Expr | None = None
    closest_spread: Expr | None = None

    @property
    def reach(self) -> Expr:
        """The most that it is taken to be off by."""
        return times(self.unit, WORST_CASE, self.spread)


def slot(name: str, axes: Sequence[Var], dtype: torch.dtype, **layout: Any) -> Load:
    """The element of a new buffer at each point of the axes."""
    return ir.load(replace(dense_buffer(name, [axis.extent for axis in axes], dtype), **layout), axes)


def clamped(index: Expr, axis: Var) -> Expr:
    return ir.apply("minimum", index, ir.size(axis.extent - 1, "last", axis.dtype, axis))


class _Layout:
    """Buffers for values along one side of the tile. They are padded with its last row, and with zeros."""

    def __init__(
        self, free: frozenset[Var], side: Var, block: int, overhang: int, over: Var | None, width: int
    ) -> None:
        self.side, self.block, self.over = side, block, over
        self.batch = ir.ordered(free - {side, over})
        self.row = temporaries.new_axis(free, round_up(side.extent, block) + overhang, side.dtype)
        self.column = temporaries.new_axis([self.row], width, side.dtype)
        self.stored: dict[Load, Expr] = {}

    def padded(self, value: Expr) -> Expr:
        inside = ir.apply("lt", self.row, ir.size(self.side.extent, "length", self.side.dtype))
        (value,) = ir.replace([value], {ir.apply("lt", self.side, ir.length(self.side)): inside})
        (value,) = ir.substitute([value], self.side, clamped(self.row, self.side))
        if self.over is None:
            return value
        if self.over.extent == self.column.extent:
            return ir.substitute([value], self.over, self.column)[0]
        (value,) = ir.substitute([value], self.over, clamped(self.column, self.over))
        inside = ir.apply("lt", self.column, ir.size(self.over.extent, "width", self.over.dtype))
        return ir.apply("where", inside, value, 0)

    def across(self, reduction: str, value: Expr) -> Expr:
        assert self.over is not None
        over = ir.var(max(self.over.level, 1), 0, self.column.extent, self.column.dtype)
        return ir.reduced(reduction, over, ir.substitute([value], self.column, over)[0])

    def per_row(self, name: str, value: Expr) -> Load:
        place = slot(name, [*self.batch, self.row], value.dtype, padded=self.block)
        self.stored[place] = value
        return ir.load(place.buffer, [*self.batch, self.side])

    def pieces(self, name: str, value: Expr, dtype: torch.dtype, count: int, column: Expr) -> list[Load]:
        axes, loads = [*self.batch, self.row, self.column], []
        for label in {1: ["half"], 2: ["high", "low"], 3: ["high", "middle", "low"]}[count]:
            place = slot(f"{name}_{label}", axes, dtype, padded=self.block, tiles=True)
            piece = self.stored[place] = ir.cast(value, dtype)
            value -= ir.cast(piece, torch.float32)
            loads.append(ir.load(place.buffer, [*self.batch, self.side, column]))
        return loads

    def steps(self) -> list[Task | GpuKernel]:
        axes = (*self.batch, self.row)
        if not any(place.buffer.tiles for place in self.stored):
            return [temporaries.storing(axes, self.stored)] if self.stored else []
        task = temporaries.storing((*axes, self.column), self.stored)
        if self.column.extent <= vectors.MAX_WIDTH and not any(self.column in x.free for x in task.folds()):
            inner = [fold.var for fold in task.folds() if fold.var.extent == self.column.extent]
            if kernel := vectors.kernel(task, self.row, self.column, inner):
                summary = "Split an operand into pieces for tensor cores."
                return [replace(kernel, name="pack", summary=summary)]
        known: dict[Expr, Expr] = {}
        steps: list[Task | GpuKernel] = []
        for place, value in self.stored.items():
            if not place.buffer.tiles:
                steps.append(Task(axes, (place,), (value,)).replacing(known))
                known[value] = place
        pieces = {place: value for place, value in self.stored.items() if place.buffer.tiles}
        return [*steps, temporaries.storing(task.axes, pieces).replacing(known)]


def _name_of(value: Expr) -> str:
    loads = access.loads_in(ir.walk([value], lambda node: () if isinstance(node, Load) else node.args))
    return max(loads, key=lambda load: len(load.free)).buffer.name if loads else "term"


def _in_place(value: Expr, side: Var, over: Var, width: int) -> Load | None:
    """The rows of a half operand, if they lie as packed ones would. Those beyond the last repeat it."""
    source = value.args[0]
    if not isinstance(source, Load) or not source.buffer.aligned or over.extent != width:
        return None
    index: list[Expr] = []
    for at, stride in zip(source.args, source.buffer.strides, strict=True):
        if at is over and stride == 1:
            index.append(row_start(width, over.dtype))
        elif ir.is_const(at, 0) or (over not in at.free and stride % 16 == 0):
            index += ir.substitute([at], side, clamped(side, side))
        else:
            return None
    tile = ir.load(source.buffer, index)
    return tile if tile_width(tile) else None


class Operands:
    """Gives the tensor cores' operands, and collects the steps that pack them."""

    def __init__(
        self,
        sides: tuple[Var, Var, Var | None],
        tile: tiles.Tile,
        fast: bool,
        architecture: Architecture,
        in_ranges: bool,
    ) -> None:
        (self.rows, self.terms, self.columns), self.tile, self.fast = sides, tile, fast
        # A range starts anywhere, and so its last tile may reach this far beyond the terms.
        self._overhang = tile.terms * in_ranges
        # Other generations keep fewer bits as they add, or have not been measured.
        self.caution = 1 if architecture.is_measured else 2
        self._pending: list[Task | _Layout] = []
        self._layouts: dict[tuple[Inner, Var], _Layout] = {}
        self.centre = functools.cache(self._centre)
        self.table = functools.cache(self._table)
        self.are_identical = functools.cache(self._are_identical)

    def steps(self) -> list[Task | GpuKernel]:
        return [step for x in self._pending for step in ([x] if isinstance(x, Task) else x.steps())]

    def _layout(self, free: frozenset[Var], side: Var, over: Var | None = None, width: int = 1) -> _Layout:
        block, overhang = (self.tile.rows, 0) if side is self.rows else (self.tile.terms, self._overhang)
        return _Layout(free, side, block, overhang, over, width)

    def _centre(self, inner: Inner) -> Expr:
        """The mean of a few terms. Any point would be right, and a central one cancels least."""
        terms, right, dtype = self.terms, inner.right, self.terms.dtype
        for own in right.free - inner.left.free - {terms}:
            (right,) = ir.substitute([right], own, ir.const(0, dtype))
        sample = ir.var(inner.over.level + 1, 1, CENTRE_SAMPLES, dtype)
        # The middles of equal stretches: the first and last terms are the likeliest to be special.
        place = times(ir.cast(sample, torch.float32) + 0.5, 1 / CENTRE_SAMPLES)
        last = ir.size(terms.extent - 1, "last", dtype, terms)
        position = ir.apply("minimum", ir.cast(times(place, ir.cast(last, torch.float32)), dtype), last)
        (value,) = ir.substitute([right], terms, position)
        value = ir.apply("where", is_finite(value), value, 0)
        mean = ir.reduced("sum", sample, times(value, 1 / CENTRE_SAMPLES))
        axes = ir.ordered(mean.free)
        slots = temporaries.slots_for("centre", axes, [mean])
        self._pending.append(temporaries.filling(axes, slots, [mean]))
        return slots[0]

    def _side(self, inner: Inner, value: Expr, side: Var) -> Side:
        name = _name_of(value)
        if inner.scale is not None and not inner.half:
            value = product([value - self.centre(inner), inner.scale])
        width = tiles.padded_width(inner.over.extent)
        if self.columns is not None:  # the pieces may serve as a table too
            width = round_up(width, tiles.column_block(width))
        layout = self._layouts[inner, side] = self._layout(value.free, side, inner.over, width)
        ready = _in_place(value, side, inner.over, width) if inner.half else None
        value, first, scale = layout.padded(value), ir.const(0, side.dtype), number(1)
        if inner.half:
            pieces = [ready] if ready else layout.pieces(name, value, inner.half, 1, first)
        else:
            largest = ir.apply("power_of_two", layout.across("max", absolute(value)))
            unit = ir.apply("maximum", times(largest, 1 / SCALED_SIZE), 2.0**-126)
            scale = layout.per_row(f"{name}_scale", unit)
            scaled = value * ir.apply("div", 1, unit)
            pieces = layout.pieces(name, scaled, torch.float16, 1 if self.fast else 2, first)
            if self.fast:  # the distance of the rounded points errs least where they are close
                value = times(ir.cast(ir.cast(scaled, torch.float16), torch.float32), unit)
        norm = number(0)
        if inner.is_distance:
            norm = layout.per_row(f"{name}_norm", layout.across("sum", value * value))
        self._pending.append(layout)
        return Side(pieces, scale, norm)

    def approximation(self, inner: Inner, chains: bool) -> Approximation:
        right, left = self._side(inner, inner.right, self.terms), self._side(inner, inner.left, self.rows)
        raw = ir.apply("inner_product", *left.pieces, *right.pieces)
        scaled = times(right.scale, raw)
        width = tiles.padded_width(inner.over.extent)
        streamed = PRODUCT_ERRORS[HELD_WIDTH] * width / HELD_WIDTH if chains else STREAMED_ERROR
        bias = self.caution * PRODUCT_ERRORS.get(width, streamed)
        if not inner.is_distance:
            # Products that cancel leave an error of the order of the largest.
            spread = absolute(scaled) + times(right.scale, 0 if inner.half else SCALED_SIZE**2)
            return Approximation(inner, times(left.scale, scaled), times(left.scale, bias), spread, right)
        norms, ratio = left.norm + right.norm, bias / ROUNDING_ERROR
        return Approximation(
            inner,
            value=ir.apply("add_product", norms, times(left.scale, -2), scaled),
            unit=number(ROUNDING_ERROR),
            spread=ir.apply("add_product", norms, times(left.scale, 2 * ratio), absolute(scaled)),
            right=right,
            norm=left.norm,
            closest_spread=times(left.norm, 2 + 2 * ratio),
        )

    def _are_identical(self, inner: Inner) -> Expr:
        """Whether two points have one 32-bit hash. Those that are also too close to tell apart are equal."""
        hashes = []
        for value, side in ((inner.left, self.rows), (inner.right, self.terms)):
            layout = self._layouts[inner, side]
            mixed = ir.apply("hashed", layout.padded(value), ir.cast(layout.column, torch.int32))
            hashes.append(layout.per_row(f"{_name_of(value)}_hash", layout.across("sum", mixed)))
        return ir.apply("eq", *hashes)

    def _table(self, value: Expr, columns: Var, dtype: torch.dtype, order: int) -> tuple[list[Load], Expr]:
        """The pieces of an outer product's table, and the largest magnitude in each of its rows."""
        width = round_up(columns.extent, tiles.column_block(columns.extent))
        layout, name = self._layout(value.free, self.terms, columns, width), _name_of(value)
        half = half_of(value)
        count = order if half is None else 1 if half == dtype else 2
        # A spare term has no weight, but 0 times an infinity would be NaN.
        value = layout.padded(ir.apply("where", ir.apply("lt", self.terms, ir.length(self.terms)), value, 0))
        largest = layout.per_row(f"{name}_size", layout.across("max", absolute(value)))
        pieces = layout.pieces(name, value, dtype, count, columns)
        self._pending.append(layout)
        return pieces, largest

    def with_packed_terms(self, values: Sequence[Expr]) -> list[Expr]:
        """Compute once what depends on the term alone, and let the loop read it without a mask."""
        by_variables: dict[frozenset[Var], list[Expr]] = {}
        for node in ir.outermost(values, lambda x: self.rows not in x.free and not isinstance(x, Fold)):
            loads = access.loads_in(ir.walk([node], lambda x: () if isinstance(x, Load) else x.args))
            if self.terms in node.free and not all(x.buffer.padded or tile_width(x) for x in loads):
                by_variables.setdefault(node.free, []).append(node)
        slots: dict[Expr, Expr] = {}
        for free, nodes in by_variables.items():
            layout = self._layout(free, self.terms)
            slots |= {node: layout.per_row(f"{_name_of(node)}_packed", layout.padded(node)) for node in nodes}
            self._pending.append(layout)
        return ir.replace(values, slots)
