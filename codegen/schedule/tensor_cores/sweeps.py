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
from ...transform import accuracy, ranged_loops, temporaries
from ...transform.split import Partials, Parts
from ..planner import Context
from . import tiles

# Enough programs to even out the last wave.
PROGRAMS_PER_PROCESSOR = 24


@dataclass(frozen=True)
class Limits:
    # Enough to pay for a program's start.
    min_steps: int = 4


class Split(NamedTuple):
    parts: Parts
    # For each state of the folds: where a part's is stored, and what gives the whole row's from those.
    slots: Mapping[Expr, Expr]
    merged: dict[Expr, Expr]


@dataclass(frozen=True)
class Sweep:
    batch: tuple[Var, ...]
    rows: Var
    terms: Var
    columns: Var | None
    tile: tiles.Tile
    context: Context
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
    ) -> tuple[GpuKernel, Split]:
        """`folds` has each one's operands."""
        length = self._part_length(list(folds))
        end = self.ranged.span[1] if self.ranged else ir.length(self.terms)
        parts = Parts.of(self._axes, self._most_terms, length, end)
        partials = Partials.apart(
            (
                fold,
                parts.state(fold, operands),
                [parts.axis, *(x for x in self._axes if x is not self.columns or x in fold.free)],
            )
            for fold, operands in folds.items()
        )
        kernel = MatrixKernel(
            "matrix",
            temporaries.storing((parts.axis, *self._axes), {**partials.stores, **stores}),
            self._blocks,
            summary,
            warps=self.tile.warps,
            stages=self.tile.stages,
            registers=self.tile.registers,
            sweep=(self.terms, parts.span),
            split=parts.axis,
            fuses=True,
            shared=frozenset(self._blocks) - {self.rows},
        )
        kernel = ranged_loops.skipping(kernel) if self.ranged else kernel
        return self.context.in_two_levels(kernel, {self.terms: length}), Split(
            parts, dict(partials.slots.items()), partials.merged(parts)
        )

    def _part_length(self, folds: Sequence[Fold]) -> int:
        steps = ceil_div(self._most_terms, self.tile.terms)
        programs = math.prod(ceil_div(axis.extent, self._blocks.get(axis, 1)) for axis in self._axes)
        wanted = ceil_div(PROGRAMS_PER_PROCESSOR * self.context.architecture.processors, programs)
        if any(map(drifts, folds)):  # a second level of sums would take registers
            wanted = max(wanted, ceil_div(steps, self.context.limits(accuracy.Limits).steps))
        rows, columns = math.prod(x.extent for x in (*self.batch, self.rows)), self._axes[-1].extent
        row_bytes = sum(
            state.dtype.itemsize * (columns if self.columns in fold.free else 1)
            for fold in folds
            for state in fold.operands
        )
        count = max(
            min(
                wanted,
                steps // self.context.limits(Limits).min_steps,
                self.partial_bytes // max(rows * row_bytes, 1),
            ),
            self.min_parts,
        )
        return round_up(ceil_div(self._most_terms, count), max(self.tile.terms, self.granule))
