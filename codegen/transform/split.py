"""Splits a loop into parts, each of which stores its state, and merges those in a fixed order.

The parts may run side by side on the grid, or one after another as strips do.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .. import ir
from ..analysis import attention, dots
from ..analysis.loops import Loop
from ..ir import Expr, Fold, Load, Var, reductions
from ..ir.kernels import AnyKernel
from ..ir.sizes import ceil_div
from ..ir.tasks import Task
from . import temporaries


class Parts(NamedTuple):
    """An axis of the grid along which each program covers `length` terms, those of `span`."""

    axis: Var
    span: ir.Span
    length: int

    @staticmethod
    def of(beside: Iterable[Var], terms: int, length: int, end: Expr) -> Parts:
        axis = temporaries.new_axis(beside, ceil_div(terms, length), end.dtype)
        chunk = ir.size(length, "chunk", axis.dtype)
        start = axis * chunk
        stop = ir.apply("minimum", start + chunk, end)
        return Parts(axis, (start, stop, ir.const(1, axis.dtype)), length)

    def state(self, fold: Fold, operands: Sequence[Expr] = ()) -> Sequence[Expr]:
        """That of one part. Other operands may stand for the fold's."""
        return ir.parts(ir.fold(fold.reduction, fold.var, operands or fold.operands, self.span))

    def merge(self, reduction: ir.ReductionName, state: Sequence[Expr]) -> Sequence[Expr]:
        """The state of all parts, from an expression for that of each."""
        if self.axis.extent == 1:
            return ir.substitute(state, self.axis, ir.const(0, self.axis.dtype))
        over = ir.var(1, 1, self.axis.extent, self.axis.dtype)
        reduction = "sum" if reduction in reductions.DOTS else reduction
        return ir.parts(ir.fold(reduction, over, ir.substitute(state, self.axis, over)))


@dataclass(frozen=True)
class Partials:
    """Where the parts keep their states: for each value in a fold's state, its place in memory."""

    slots: dict[Expr, Load]
    # What one part writes there.
    stores: dict[Load, Expr]

    @staticmethod
    def apart(states: Iterable[tuple[Fold, Sequence[Expr], Sequence[Var]]]) -> Partials:
        """For each fold, the state of one part and its axes. Each value gets a buffer."""
        partials = Partials({}, {})
        for fold, state, axes in states:
            for whole, value in zip(ir.parts(fold), state, strict=True):
                (slot,) = temporaries.slots_for("partial", axes, [value])
                partials.slots[whole], partials.stores[slot] = slot, value
        return partials

    def _by_fold(self) -> dict[Fold, list[Load]]:
        folds = (whole.fold for whole in self.slots if isinstance(whole, ir.Part))
        return {fold: [self.slots[whole] for whole in ir.parts(fold)] for fold in folds}

    def merged(self, parts: Parts) -> dict[Expr, Expr]:
        """What stands for each state, once all parts have run side by side."""
        return {
            whole: value
            for fold, slots in self._by_fold().items()
            for whole, value in zip(ir.parts(fold), parts.merge(fold.reduction, slots), strict=True)
        }

    def accumulated(self, axes: Sequence[Var], has_float64: bool) -> tuple[Task, Task, dict[Expr, Expr]]:
        """For parts that take turns: a task for before all, one for after each, and the merged states."""
        starting: dict[Load, Expr] = {}
        merging: dict[Load, Expr] = {}
        results: dict[Expr, Expr] = {}
        for fold, slots in self._by_fold().items():
            record = reductions.REDUCTIONS[fold.reduction]
            wide = reductions.widened(slots) if has_float64 and reductions.drifts(fold) else slots
            so_far = [temporaries.slots_for("so_far", axes, [each])[0] for each in wide]
            starting.update(zip(so_far, record.initial(so_far), strict=True))
            merging.update(zip(so_far, record.merge(so_far, wide), strict=True))
            results |= {x: ir.cast(slot, x.dtype) for x, slot in zip(ir.parts(fold), so_far, strict=True)}
        return temporaries.storing(axes, starting), temporaries.storing(axes, merging), results


def over_grid(kernel: AnyKernel, loop: Loop, parts: Parts) -> tuple[AnyKernel, Task]:
    """The kernel that stores the states of its loop's parts, and its task with those merged."""
    axes = (parts.axis, *kernel.grid_axes)
    states = dict(zip(loop.states, (x for fold in loop.folds for x in parts.state(fold)), strict=True))
    # A result that lacks an axis of the task must be merged from states that lack it too.
    lacking = {axis for axis in kernel.grid_axes for target in kernel.task.targets if axis not in target.free}
    slots: dict[Expr, Load] = {}
    for unused in dict.fromkeys(frozenset(lacking - state.free) for state in states):
        alike = [state for state in states if lacking - state.free == unused]
        own = [axis for axis in axes if axis not in unused]
        slots.update(zip(alike, temporaries.slots_for("partial", own, alike), strict=True))
    partials = Partials(slots, {slots[whole]: value for whole, value in states.items()})
    summary = f"{kernel.summary} One part of the terms per program."
    task = temporaries.storing(axes, partials.stores)
    first = replace(kernel, task=task, summary=summary, sweep=None, split=parts.axis)
    return first, kernel.task.replacing(partials.merged(parts))


def of_attention(kernel: AnyKernel, parts: Parts) -> tuple[AnyKernel, list[Task]]:
    """The same for the outermost loop of attention. Results with other columns are merged apart."""
    task, rows = kernel.task, [axis for axis in kernel.grid_axes if axis.extent > 1]
    columns = {each.columns for each in attention.of(task).products}
    stores: dict[Load, Expr] = {}
    merged: dict[Expr, Expr] = {}
    for fold in dots.folds_under(task.values):
        state, slots = parts.state(fold), list[Expr]()
        for position, value in enumerate(state):
            is_of_row = reductions.has_shift(fold) and position < 2
            axes = [parts.axis, *rows, *(() if is_of_row else columns & fold.free)]
            (slot,) = temporaries.slots_for("partial", axes, [value])
            stores[slot] = value
            slots.append(slot)
        # What has no columns must not depend on them.
        of_row = parts.merge("sumexp", slots[:2]) if reductions.has_shift(fold) else ()
        whole = [*of_row, *parts.merge(fold.reduction, slots)[len(of_row) :]]
        merged.update(zip(ir.parts(fold), whole, strict=True))
    by_axes: dict[tuple[Var, ...], dict[Load, Expr]] = {}
    for target, value in zip(task.targets, ir.replace(task.values, merged), strict=True):
        by_axes.setdefault(tuple(x for x in task.axes if x in target.free), {})[target] = value
    first = replace(temporaries.storing((parts.axis, *task.axes), stores), rows=task.rows)
    summary = f"{kernel.summary} One part of the terms per program."
    merging = [temporaries.storing(axes, own) for axes, own in by_axes.items()]
    return replace(kernel, task=first, summary=summary, split=parts.axis), merging
