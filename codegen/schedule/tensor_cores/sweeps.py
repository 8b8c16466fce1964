"""One kernel of the matrix schedule: programs walk their part of the terms, and store their folds' states."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ... import ir
from ...analysis.loops import Loop
from ...ir import Expr, Fold, Load, Var
from ...ir.kernels import GpuKernel, MatrixKernel
from ...ir.reductions import drifts
from ...ir.sizes import ceil_div, round_up
from ...ir.tasks import Task
from ...transform import accuracy, ranged_loops, split, temporaries
from . import tiles

# Enough programs to even out the last wave, each with enough steps to pay for its start.
PROGRAMS_PER_PROCESSOR = 24
MIN_STEPS = 4


class Parts(NamedTuple):
    """The axis of the grid that numbers the parts, and the terms of each."""

    axis: Var
    span: ir.Span
    length: int
    # For each state of the folds: where a part's is stored, and what gives the whole row's from those.
    slots: dict[Expr, Expr]
    merged: dict[Expr, Expr]


@dataclass(frozen=True)
class Sweep:
    batch: tuple[Var, ...]
    rows: Var
    terms: Var
    columns: Var | None
    tile: tiles.Tile
    processors: int
    partial_bytes: int
    # A part has a multiple of this many terms.
    granule: int = 1
    min_parts: int = 1
    # The task's loop, if it visits only some ranges of the terms.
    ranged: Loop | None = None

    @property
    def _axes(self) -> list[Var]:
        return [*self.batch, self.rows, *([] if self.columns is None else [self.columns])]

    @property
    def _most_terms(self) -> int:
        return self.ranged.most_terms if self.ranged else self.terms.extent

    @property
    def _blocks(self) -> dict[Var, int]:
        blocks = {self.rows: self.tile.rows, self.terms: self.tile.terms}
        if self.columns is not None:
            blocks[self.columns] = self.tile.columns
        return blocks

    def kernel(
        self, folds: Mapping[Fold, Sequence[Expr]], stores: Mapping[Load, Expr], summary: str
    ) -> tuple[GpuKernel, Parts]:
        """`folds` has each one's operands."""
        length = self._part_length(list(folds))
        part = temporaries.new_axis(self._axes, ceil_div(self._most_terms, length), self.terms.dtype)
        span = split.span_of(part, length, self.ranged.span[1] if self.ranged else ir.length(self.terms))

        stored: dict[Load, Expr] = {}
        parts = Parts(part, span, length, {}, {})
        for fold, operands in folds.items():
            states = ir.parts(ir.fold(fold.reduction, self.terms, operands, span))
            axes = [part, *(axis for axis in self._axes if axis is not self.columns or axis in fold.free)]
            slots = [temporaries.slots_for("partial", axes, [state])[0] for state in states]
            stored.update(zip(slots, states, strict=True))
            parts.slots.update(zip(ir.parts(fold), slots, strict=True))
            parts.merged.update(zip(ir.parts(fold), _merged(fold.reduction, slots, part), strict=True))
        stored.update(stores)
        kernel = MatrixKernel(
            "matrix",
            Task((part, *self._axes), tuple(stored), tuple(stored.values())),
            self._blocks,
            summary,
            warps=self.tile.warps,
            stages=self.tile.stages,
            registers=self.tile.registers,
            sweep=(self.terms, span),
            split=part,
            shared=frozenset(self._blocks) - {self.rows},
        )
        kernel = ranged_loops.skipping(kernel) if self.ranged else kernel
        return accuracy.sum_in_two_levels(kernel, {self.terms: length}), parts

    def _part_length(self, folds: Sequence[Fold]) -> int:
        steps = ceil_div(self._most_terms, self.tile.terms)
        programs = math.prod(ceil_div(axis.extent, self._blocks.get(axis, 1)) for axis in self._axes)
        wanted = ceil_div(PROGRAMS_PER_PROCESSOR * self.processors, programs)
        if any(map(drifts, folds)):  # a second level of sums would take registers
            wanted = max(wanted, ceil_div(steps, accuracy.MAX_STEPS))
        rows, columns = math.prod(x.extent for x in (*self.batch, self.rows)), self._axes[-1].extent
        row_bytes = sum(
            state.dtype.itemsize * (columns if self.columns in fold.free else 1)
            for fold in folds
            for state in fold.operands
        )
        count = max(
            min(wanted, steps // MIN_STEPS, self.partial_bytes // max(rows * row_bytes, 1)), self.min_parts
        )
        return round_up(ceil_div(self._most_terms, count), max(self.tile.terms, self.granule))


def _merged(reduction: str, slots: Sequence[Load], part: Var) -> Sequence[Expr]:
    if part.extent == 1:
        return ir.substitute(slots, part, ir.const(0, part.dtype))
    over = ir.var(1, 1, part.extent, part.dtype)
    return ir.parts(ir.fold(reduction, over, ir.substitute(slots, part, over)))
