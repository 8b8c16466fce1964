"""Repairs a rejected row of sums by computing again only those parts of its terms that hold the error.

Where a narrow kernel or a sharp softmax defeats the guard, a few terms have nearly all of the weight, and so
of the error. A row with many such parts is computed again whole, by a schedule that is faster for that.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ... import ir
from ...analysis import loops
from ...ir import Expr, Load, Var
from ...ir.kernels import GpuKernel
from ...ir.tasks import Task
from ...transform import flushing, temporaries
from ..drafts import Draft
from ..gpu import direct, vectors
from ..planner import Answers
from . import redo
from .factors import is_finite, number, times
from .operands import WORST_CASE, slot
from .problem import Problem, Split
from .redo import Work

# A relative error that a direct float32 sum could have too, whatever is then made of it.
ROUNDING = 3e-7
# More parts make each repair smaller, and cost sound rows time and memory. Each has its own sums of columns.
# On an H200, 32 parts cost a sound Gaussian sum nothing and 64 parts 3%. With columns, 16 parts cost 5%.
PARTS, PARTS_WITH_COLUMNS, MIN_PARTS = 32, 16, 8
# A part costs so many times its share of a whole row, where that can take the product schedule.
PART_COST = 4


@dataclass(frozen=True)
class Limits:
    min_terms: int = 2048
    # With fewer pairs, the extra launches would show.
    min_pairs: int = 2**30
    # One program takes a part's terms in turn. Fewer rejected rows than this are quicker whole, split finely.
    min_rows: int = 1024


def parts_wanted(terms: Var, has_columns: bool, limits: Limits) -> int:
    count = min(PARTS_WITH_COLUMNS if has_columns else PARTS, terms.extent // limits.min_terms)
    return count if count >= MIN_PARTS else 0


class Repair:
    """`states` has those of the task's folds, from the tensor cores' sums."""

    def __init__(self, problem: Problem, states: Mapping[Expr, Expr], split: Split) -> None:
        self.problem, self.states, self.split, self.parts = problem, states, split, split.parts
        self.task, self.axes, self.context = problem.task, problem.axes, problem.context
        (self.loop,) = loops.outer_loops(self.task.values)
        self.cells = (*self.axes[:-1], self.parts.axis, problem.rows)
        self.flags = slot("rejected_part", self.cells, torch.int8)
        self.is_flagged = ir.apply("ne", self.flags, 0)

    def steps(self) -> list[Work] | None:
        exact = {x: slot("exact", [self.parts.axis, *self._axes_of(x)], x.dtype) for x in self.states}
        (count,) = self.parts.merge("sum", [ir.cast(self.flags, torch.int32)])
        rows = redo.listed(self._merging(exact), self.axes, self.problem.rejected)
        is_crowded = ir.cast(ir.apply("ge", count, self._too_many_parts(rows.limit.length)), torch.int8)
        crowded = slot("too_rejected", self.axes, torch.int8)

        cells = redo.listed(self._direct(exact), self.cells, self.is_flagged & ir.apply("eq", crowded, 0))
        repairs = self._schedule(cells.task)
        if repairs is None:
            return None
        gate = rows.limit._replace(axis=temporaries.new_axis([rows.limit.axis], 1, rows.limit.axis.dtype))
        judging = [*self._judging(), Task(self.axes, (crowded,), (is_crowded,))]
        return [
            Work(rows.listing, None),
            *(Work(task, gate, "judge_parts") for task in judging),
            Work(cells.listing, gate),
            Work(repairs, cells.limit._replace(own_length=cells.own_length), row=cells.row),
            Work(rows.task, rows.limit, "merge"),
            *redo.whole_rows(self.task, self.axes, crowded, gate),
        ]

    def _too_many_parts(self, rejected_rows: Expr) -> Expr:
        """From how many rejected parts on a row is quicker whole."""
        has_columns = len(self.task.axes) > len(self.axes)
        cost = 1 if has_columns or self.context.orders_sums else PART_COST
        most = ir.size(self.parts.axis.extent // cost, "most_parts", torch.int32)
        if has_columns:  # which leave no memory to split a whole row more finely
            return most
        return ir.apply("where", ir.apply("lt", rejected_rows, self.context.limits(Limits).min_rows), 1, most)

    def _axes_of(self, value: Expr) -> list[Var]:
        return [axis for axis in self.task.axes if axis in self.axes or axis in value.free]

    def _judging(self) -> tuple[Task, Task]:
        """Each part gets an equal share of the error that its row may have."""
        problem, slots = self.problem, self.split.slots
        per_row: dict[Load, Expr] = {}

        def stored(name: str, value: Expr) -> Load:
            per_row[place := slot(name, self.axes, value.dtype)] = value
            return place

        fraction = number(problem.tolerance)
        if problem.tolerant:
            (is_tolerant,) = ir.replace([ir.chained("and", problem.tolerant)], self.split.merged)
            fraction = ir.apply("where", is_tolerant, fraction, ROUNDING)
        count = ir.cast(ir.length(self.parts.axis), torch.float32)
        sound = ir.replace(problem.sound_parts, slots)
        for error, size, power in problem.budgets:
            shared = ir.outermost([error], lambda node: ir.is_op(node, "of_whole_row"))
            merged = {node: ir.replace(node.args, self.split.merged)[0] for node in shared}
            (assured,) = ir.replace([size - times(error, WORST_CASE**power)], {**slots, **merged})
            counts = ir.apply("gt", assured, 0) & is_finite(assured)
            (total,) = self.parts.merge("sum", [ir.apply("where", counts, assured, 0)])
            allowed = stored("allowance", ir.apply("div", times(total, *[fraction] * power), count))
            known = {node: stored("shift", value) for node, value in merged.items()}
            sound.append(ir.apply("le", *ir.replace([error], {**slots, **known}), allowed))
        flag = ir.cast(ir.cast(problem.rejected, torch.bool) & ~ir.chained("and", sound), torch.int8)
        return temporaries.storing(self.axes, per_row), Task(self.cells, (self.flags,), (flag,))

    def _direct(self, exact: Mapping[Expr, Load]) -> Task:
        states = (state for fold in self.loop.folds for state in self.parts.state(fold))
        stores = {exact[whole]: state for whole, state in zip(self.loop.states, states, strict=True)}
        return temporaries.storing((self.parts.axis, *self.task.axes), stores)

    def _schedule(self, task: Task) -> Answers | None:
        (loop,) = loops.outer_loops(task.values)
        kernel = vectors.around(task, loop, self.context)
        if kernel is None:
            return None

        def apply(draft: direct.GpuDraft) -> list[GpuKernel]:
            in_two_levels = self.context.in_two_levels(draft.kernel, {loop.var: self.parts.length})
            return [flushing.where_harmless(in_two_levels)]

        draft = Draft(replace(kernel, name="repair", summary="Compute the rejected parts of rows directly."))
        return direct.candidates("repair", [draft], lambda _: 0, apply)

    def _merging(self, exact: Mapping[Expr, Load]) -> Task:
        results: dict[Expr, Expr] = {}
        for fold in self.loop.folds:
            own = ir.parts(fold)
            approximate = ir.replace([self.states[state] for state in own], self.split.slots)
            either = ir.selected(self.is_flagged, [exact[state] for state in own], approximate)
            results.update(zip(own, self.parts.merge(fold.reduction, either), strict=True))
        return self.task.replacing(results)
