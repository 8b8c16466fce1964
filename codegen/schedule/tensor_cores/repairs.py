"""Repairs a rejected row of sums by computing again only those parts of its terms that hold the error.

Where a narrow kernel or a sharp softmax defeats the guard, a few terms have nearly all of the weight, and so
of the error. A row with many such parts is computed again whole, by a schedule that is faster for that.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ... import ir
from ...analysis import loops
from ...ir import Expr, Fold, Load, Var
from ...ir.kernels import GpuKernel
from ...ir.tasks import Task
from ...transform import flushing, temporaries
from ..drafts import Draft
from ..gpu import direct, vectors
from ..planner import Answers, Context
from . import redo
from .factors import all_of, is_finite, number, times
from .operands import WORST_CASE
from .redo import Redo, Work
from .sweeps import Split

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


class Budget(NamedTuple):
    """An error must be small beside a size. Both are sums over the terms, of squares if `power` is 2."""

    error: Expr
    size: Expr
    power: int = 1


@dataclass
class Criteria:
    """The guard's conditions, in a form that applies to each part of a row's terms."""

    conditions: list[Expr] = field(default_factory=list)
    budgets: list[Budget] = field(default_factory=list)
    # Conditions on the whole row. Where one fails, later kernels would magnify its error, so each part gets a
    # share of `ROUNDING` and not of the tolerance.
    tolerant: list[Expr] = field(default_factory=list)


def of_whole_row(value: Expr) -> Expr:
    """For use in a budget, whose other folds are over one part."""
    return ir.apply("of_whole_row", value)


def parts_wanted(terms: Var, has_columns: bool, limits: Limits) -> int:
    count = min(PARTS_WITH_COLUMNS if has_columns else PARTS, terms.extent // limits.min_terms)
    return count if count >= MIN_PARTS else 0


class Repair:
    """`axes` end with the rows. `states` has those of the task's folds, from the tensor cores' sums."""

    def __init__(self, task: Task, axes: Sequence[Var], states: Mapping[Expr, Expr], split: Split) -> None:
        self.task, self.axes, self.states = task, list(axes), states
        self.split, self.parts = split, split.parts
        (self.loop,) = loops.outer_loops(task.values)
        self.cells = [*self.axes[:-1], self.parts.axis, self.axes[-1]]
        self.flags = self._slot("rejected_part", self.cells, ir.const(0, torch.int8))
        self.is_flagged = ir.apply("ne", self.flags, ir.const(0, torch.int8))

    def steps(self, rejected: Load, criteria: Criteria, tolerance: float, context: Context) -> Redo | None:
        exact = {
            state: self._slot("exact", [self.parts.axis, *self._axes_of(state)], state)
            for state in self.states
        }
        (count,) = self.parts.merge("sum", [ir.cast(self.flags, torch.int32)])
        rows = redo.listed(self._merging(exact), self.axes, rejected)
        is_crowded = ir.cast(
            ir.apply("ge", count, self._too_many_parts(rows.limit.length, context)), torch.int8
        )
        crowded = self._slot("too_rejected", self.axes, is_crowded)

        wanted = ir.apply("and", self.is_flagged, ir.apply("eq", crowded, ir.const(0, torch.int8)))
        cells = redo.listed(self._direct(exact), self.cells, wanted)
        repairs = self._schedule(cells.task, context)
        if repairs is None:
            return None
        gate = rows.limit._replace(axis=temporaries.new_axis([rows.limit.axis], 1, rows.limit.axis.dtype))
        judging = [
            *self._judging(rejected, criteria, tolerance),
            Task(tuple(self.axes), (crowded,), (is_crowded,)),
        ]
        whole = redo.whole_rows(self.task, self.axes, crowded, gate)
        steps = [
            Work(rows.listing, None),
            *(Work(task, gate, "judge_parts") for task in judging),
            Work(cells.listing, gate),
            Work(repairs, cells.limit._replace(own_length=cells.own_length)),
            Work(rows.task, rows.limit, "merge"),
        ]
        return Redo([*rows.emptied, *cells.emptied, *whole.emptied], [*steps, *whole.steps])

    def _too_many_parts(self, rejected_rows: Expr, context: Context) -> Expr:
        """From how many rejected parts on a row is quicker whole."""
        has_columns = len(self.task.axes) > len(self.axes)
        cost = 1 if has_columns or context.orders_sums else PART_COST
        most = ir.size(self.parts.axis.extent // cost, "most_parts", torch.int32)
        if has_columns:  # which leave no memory to split a whole row more finely
            return most
        are_few = ir.apply(
            "lt", rejected_rows, ir.const(context.limits(Limits).min_rows, rejected_rows.dtype)
        )
        return ir.apply("where", are_few, ir.const(1, torch.int32), most)

    @staticmethod
    def _slot(name: str, axes: Sequence[Var], like: Expr) -> Load:
        return temporaries.slots_for(name, axes, [like])[0]

    def _axes_of(self, value: Expr) -> list[Var]:
        return [axis for axis in self.task.axes if axis in self.axes or axis in value.free]

    def _judging(self, rejected: Load, criteria: Criteria, tolerance: float) -> tuple[Task, Task]:
        """Each part gets an equal share of the error that its row may have."""
        per_row: dict[Load, Expr] = {}

        def stored(name: str, value: Expr) -> Load:
            per_row[slot := self._slot(name, self.axes, value)] = value
            return slot

        fraction = number(tolerance)
        if criteria.tolerant:
            (is_tolerant,) = ir.replace([all_of(criteria.tolerant)], self.split.merged)
            fraction = ir.apply("where", is_tolerant, fraction, number(ROUNDING))
        count = ir.cast(ir.length(self.parts.axis), torch.float32)
        sound = ir.replace(criteria.conditions, self.split.slots)
        for error, size, power in criteria.budgets:
            shared = ir.outermost([error], lambda node: ir.is_op(node, "of_whole_row"))
            merged = {node: ir.replace(node.args, self.split.merged)[0] for node in shared}
            (assured,) = ir.replace(
                [ir.apply("sub", size, times(error, WORST_CASE**power))], {**self.split.slots, **merged}
            )
            counts = all_of([ir.apply("gt", assured, number(0)), is_finite(assured)])
            (total,) = self.parts.merge("sum", [ir.apply("where", counts, assured, number(0))])
            allowed = stored("allowance", ir.apply("div", times(total, *[fraction] * power), count))
            known = {node: stored("shift", value) for node, value in merged.items()}
            sound.append(ir.apply("le", *ir.replace([error], {**self.split.slots, **known}), allowed))
        flag = all_of([ir.cast(rejected, torch.bool), ir.apply("not", all_of(sound))])
        return (
            Task(tuple(self.axes), tuple(per_row), tuple(per_row.values())),
            Task(tuple(self.cells), (self.flags,), (ir.cast(flag, torch.int8),)),
        )

    def _direct(self, exact: Mapping[Expr, Load]) -> Task:
        def of_one_part(_: Expr, node: Expr) -> Expr:
            if not isinstance(node, Fold) or node not in self.loop.folds:
                return node
            return ir.fold(node.reduction, node.var, node.operands, self.parts.span)

        states = ir.transform(list(exact), of_one_part)
        return Task((self.parts.axis, *self.task.axes), tuple(exact.values()), tuple(states))

    def _schedule(self, task: Task, context: Context) -> Answers | None:
        (loop,) = loops.outer_loops(task.values)
        kernel = vectors.around(task, loop, context)
        if kernel is None:
            return None

        def apply(draft: direct.GpuDraft) -> list[GpuKernel]:
            return [
                flushing.where_harmless(context.in_two_levels(draft.kernel, {loop.var: self.parts.length}))
            ]

        draft = Draft(replace(kernel, name="repair", summary="Compute the rejected parts of rows directly."))
        return direct.candidates("repair", [draft], lambda _: 0, apply)

    def _merging(self, exact: Mapping[Expr, Load]) -> Task:
        results: dict[Expr, Expr] = {}
        for fold in self.loop.folds:
            own = ir.parts(fold)
            approximate = ir.replace([self.states[state] for state in own], self.split.slots)
            either = [
                ir.apply("where", self.is_flagged, exact[x], y) for x, y in zip(own, approximate, strict=True)
            ]
            results.update(zip(own, self.parts.merge(fold.reduction, either), strict=True))
        return self.task.computing(ir.replace(self.task.values, results))
