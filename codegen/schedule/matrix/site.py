"""One use of the tensor cores: its kernel, the task that finishes it, and the rows to compute again."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from codegen import dtypes, ir
from codegen.ir import Expr, Fold, Load, Part, Var
from codegen.program import Kernel, Limit, Task, ceil_div, dense_buffer, round_up
from codegen.schedule import access, accuracy, temporaries
from codegen.schedule.choice import Resources
from codegen.schedule.matrix import tiles
from codegen.schedule.matrix.factors import all_of, is_finite
from codegen.schedule.matrix.matching import Inner
from codegen.schedule.matrix.operands import Operands
from codegen.schedule.matrix.sensitivity import Sensitivity

# The relative error that a row may be estimated to have. For results that are halves it is larger.
TOLERANCE = 8e-6
HALF_TOLERANCE = 2.0**-13
# Enough programs to even out the last wave, each with enough steps to pay for its start.
PROGRAMS_PER_PROCESSOR = 24
MIN_STEPS = 4
# Parts spare a wide sum its second level, for which there are no registers.
SPARE_PARTIAL_BYTES = 128 * 2**20
# Beyond the position of any other axis, so that no temporary's axis is mistaken for the listed rows.
_LISTED_ROWS = 64


@dataclass(frozen=True)
class Pipeline:
    packing: Sequence[Task | Kernel]
    kernel: Kernel
    finishing: Sequence[Task | Kernel]
    # The original task, for the rows that the guard has listed.
    redo: tuple[Task, Limit] | None


class Site:
    def __init__(
        self,
        task: Task,
        sides: tuple[Var, Var, Var | None],
        batch: Sequence[Var],
        inners: Sequence[Inner],
        tile: tiles.Tile,
        resources: Resources,
    ) -> None:
        self.task, self.batch, self.tile, self.resources = task, tuple(batch), tile, resources
        self.rows, self.terms, self.columns = sides
        self.fast = resources.fast and not any(inner.may_have_negative_weights for inner in inners)
        self.gives_halves = all(target.dtype in dtypes.HALVES for target in task.targets)
        self.tolerance = HALF_TOLERANCE if self.gives_halves else TOLERANCE
        self.operands = Operands(sides, tile, self.fast, resources.capability)
        self.approximations = {inner: self.operands.approximation(inner) for inner in inners}
        self.sensitivity = Sensitivity(list(self.approximations.values()), self.terms)
        # Sums with columns that are sound if they are finite. An infinity's pieces are NaN.
        self.unchecked: list[Expr] = []
        self.doubtful = self.per_row("doubtful", torch.int8)

    def per_row(self, name: str, dtype: torch.dtype) -> Load:
        axes = [*self.batch, self.rows]
        return ir.load(dense_buffer(name, [axis.extent for axis in axes], dtype), axes)

    def masked(self, value: Expr, identity: float, is_summed: bool = False) -> Expr:
        """The last tile overhangs the terms, and repeats the last one there.

        A factor or addend that belongs to the term alone takes the mask when it is packed, which costs the
        loop nothing. That gives NaN where the rest is infinite, but then the guard doubts the row anyway.
        """
        op = value.op if isinstance(value, ir.Apply) and is_summed and not self.fast else ""
        absorbing: tuple[int, ...]
        if identity == 0:
            absorbing = {"mul": (0, 1)}.get(op, ())
        else:
            absorbing = {"add": (0, 1), "sub": (0,), "add_product": (0,)}.get(op, ())
        for position in absorbing if value.dtype.is_floating_point else ():
            own = value.args[position]
            if self.terms in own.free and self.rows not in own.free:
                args = [self._where_inside(own, identity) if x is own else x for x in value.args]
                return ir.apply(op, *args)
        return self._where_inside(value, identity)

    def _where_inside(self, value: Expr, identity: float) -> Expr:
        inside = ir.apply("lt", self.terms, ir.length(self.terms))
        return ir.apply("where", inside, value, ir.const(identity, value.dtype))

    def sum(self, term: Expr) -> Expr:
        return ir.part(ir.fold("sum", self.terms, [term]), 0)

    def pipeline(
        self,
        results: dict[Load, Expr],
        sound: Sequence[Expr],
        streamed: dict[Load, Expr] | None = None,
        judging: Sequence[Kernel] = (),
        granule: int = 1,
    ) -> Pipeline:
        """`results` and `sound` are made of folds over the terms. `streamed` is stored from inside the loop.

        A row is doubtful unless all of `sound` hold, or else if the `judging` kernels say so. A part
        of the loop has a multiple of `granule` terms.
        """
        streamed = streamed or {}
        nodes = ir.walk([*results.values(), *sound, *self.unchecked])
        folds = [node for node in nodes if isinstance(node, Fold) and node.var is self.terms]
        states = [state for fold in folds for state in ir.parts(fold)]
        part, length = self._parts(states, granule)
        chunk = ir.size(length, "chunk", part.dtype)
        start = ir.apply("mul", part, chunk)
        stop = ir.apply("minimum", ir.apply("add", start, chunk), ir.length(self.terms))
        span = (start, stop, ir.const(1, part.dtype))

        pairs = self._from_tensor_cores([*(x for fold in folds for x in fold.operands), *streamed.values()])
        stored: dict[Load, Expr] = {}
        merged: dict[Expr, Expr] = {}
        over = ir.var(1, 1, part.extent, part.dtype)
        for fold in folds:
            own = ir.fold(fold.reduction, self.terms, [next(pairs) for _ in fold.operands], span)
            axes = [part, *self.batch, self.rows, *(fold.free & {self.columns})]
            slots = [temporaries.slots_for("partial", axes, [state])[0] for state in ir.parts(own)]
            stored.update(zip(slots, ir.parts(own), strict=True))
            whole = ir.substitute(slots, part, over if part.extent > 1 else ir.const(0, part.dtype))
            whole = list(ir.parts(ir.fold(fold.reduction, over, whole))) if part.extent > 1 else whole
            merged.update(zip(ir.parts(fold), whole, strict=True))
        stored.update(zip(streamed, pairs, strict=True))

        values = dict(zip(results, ir.replace(list(results.values()), merged), strict=True))
        sound = [*ir.replace(sound, merged), *map(self._is_finite_row, ir.replace(self.unchecked, merged))]
        verdict = {self.doubtful: ir.cast(ir.apply("not", all_of(sound)), torch.int8)} if sound else {}
        groups = (values, verdict) if self.unchecked else (values | verdict,)
        finishing: list[Task | Kernel] = [self._task(group) for group in groups if group]
        finishing += judging
        redo = None
        if sound or judging:
            listing, emptied, redo = self._redo()
            finishing.append(listing)
            stored.update((slot, ir.const(0, slot.dtype)) for slot in emptied)
        kernel = self._kernel(stored, part, span)
        if not streamed:
            kernel = accuracy.sum_in_two_levels(kernel, {self.terms: length})
        return Pipeline(self.operands.steps, kernel, finishing, redo)

    def _task(self, results: dict[Load, Expr]) -> Task:
        axes = tuple(axis for axis in self.task.axes if any(axis in target.free for target in results))
        return Task(axes, tuple(results), tuple(results.values()))

    def _is_finite_row(self, value: Expr) -> Expr:
        assert self.columns is not None
        over = ir.var(2, 1, self.columns.extent, self.columns.dtype)
        terms = ir.substitute([ir.apply("abs", value)], self.columns, over)
        return is_finite(ir.part(ir.fold("max", over, terms), 0))

    def _from_tensor_cores(self, values: list[Expr]) -> Iterator[Expr]:
        if self.fast:
            clamped = {
                inner.value: ir.apply("maximum", x.value, ir.const(0, x.value.dtype))
                for inner, x in self.approximations.items()
                if inner.is_distance
            }
            values = ir.replace(values, clamped)
        return iter(self.operands.with_packed_terms(self.sensitivity.approximated(values)))

    def _blocks(self) -> dict[Var, int]:
        blocks = {self.rows: self.tile.rows, self.terms: self.tile.terms}
        if self.columns is not None:
            blocks[self.columns] = tiles.column_block(self.columns.extent)
        return blocks

    def _axes(self) -> list[Var]:
        return [*self.batch, self.rows, *([] if self.columns is None else [self.columns])]

    def _parts(self, states: Sequence[Expr], granule: int) -> tuple[Var, int]:
        """The axis that numbers the parts of the loop, and how many terms each has."""
        blocks, steps = self._blocks(), ceil_div(self.terms.extent, self.tile.terms)
        programs = math.prod(ceil_div(axis.extent, blocks.get(axis, 1)) for axis in self._axes())
        rows = math.prod(axis.extent for axis in (*self.batch, self.rows))
        columns = self.columns.extent if self.columns else 1
        row_bytes = sum(x.dtype.itemsize * (columns if self.columns in x.free else 1) for x in states)
        wanted = ceil_div(PROGRAMS_PER_PROCESSOR * self.resources.processors, programs)
        if any(isinstance(state, Part) and state.fold.reduction.startswith("sum") for state in states):
            wanted = max(wanted, ceil_div(steps, accuracy.MAX_STEPS))
        fitting = (self.resources.partial_bytes + SPARE_PARTIAL_BYTES * (columns > 1)) // max(
            rows * row_bytes, 1
        )
        count = max(min(wanted, steps // MIN_STEPS, fitting), 1)
        length = round_up(ceil_div(self.terms.extent, count), max(self.tile.terms, granule))
        parts = ceil_div(self.terms.extent, length)
        return temporaries.new_axis(self.task.axes, parts, self.terms.dtype), length

    def _kernel(self, stored: dict[Load, Expr], part: Var, span: ir.Span) -> Kernel:
        blocks = self._blocks()
        guard = "with no guard" if self.fast else "with an estimate of each row's error"
        return Kernel(
            "matrix",
            Task((part, *self._axes()), tuple(stored), tuple(stored.values())),
            blocks,
            f"Matrix: products of halves on the tensor cores, {guard}.",
            warps=self.tile.warps,
            stages=self.tile.stages,
            registers=self.tile.registers,
            sweep=(self.terms, span),
            split=part,
            shared=frozenset(blocks) - {self.rows},
        )

    def _redo(self) -> tuple[Kernel, list[Load], tuple[Task, Limit]]:
        """The kernel that lists doubtful rows, what must be zero before it runs, and the task for its rows.

        Every batch then takes as many rows as the longest list has, and repeats row 0 beyond its own.
        """
        dtype, axes = self.rows.dtype, (*self.batch, self.rows)
        listed = self.per_row("doubtful_rows", dtype)
        count = ir.load(dense_buffer("count", [axis.extent for axis in self.batch], dtype), self.batch)
        counts = [count, ir.load(dense_buffer("most", (), dtype), ())] if self.batch else [count]
        first = ir.load(listed.buffer, [*self.batch, ir.const(0, dtype)])
        task = Task(axes, (first, *counts), (self.doubtful,), "append")
        listing = Kernel("list_rows", task, {self.rows: 1024}, "List the rows that the guard doubts.")

        place = ir.var(0, _LISTED_ROWS, self.rows.extent, dtype)
        row = ir.load(listed.buffer, [*self.batch, place])
        redo = replace(
            self.task,
            axes=tuple(place if axis is self.rows else axis for axis in self.task.axes),
            targets=tuple(access.loads_in(ir.substitute(self.task.targets, self.rows, row))),
            values=tuple(ir.substitute(self.task.values, self.rows, row)),
        )
        return listing, [*counts, *[listed] * bool(self.batch)], (redo, Limit(place, counts[-1]))
