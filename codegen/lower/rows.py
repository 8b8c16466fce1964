"""Joins the tasks that pass over the same rows of stored data, as a softmax's do, so that a row is read once.

In a joined task every long variable is an output axis, that of a fold too. A result that a later member reads
is written out in its place. The folds under such results run `along` a row, and any other sums the columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from .. import ir
from ..analysis import access, dots
from ..ir import Buffer, Expr, Fold, Load, Var
from ..ir.formula import SHORT_AXIS
from ..ir.program import Program
from ..ir.tasks import Task
from . import reshapes, scan_cuts
from .sharing import MAX_DISTANCE
from .staging import MAX_UNROLLED_TERMS

MAX_NODES = 512


@dataclass(frozen=True)
class Limits:
    # Less data stays in the cache anyway, and is not worth a kernel for each width.
    min_elements: int = 2**18


def joined(program: Program, fits: Callable[[Task], bool], limits: Limits) -> Program:
    """`fits` tells whether the backend has a kernel for a joined task."""
    tables = program.strip_tables | scan_cuts.candidates_in(program)
    done: list[Task] = []
    pending = list(program.tasks)
    while pending:
        first = pending.pop(0)
        group = _Group.of(reshapes.flattened(first), limits) if _can_join(first, tables) else None
        if group is None:
            done.append(first)
            continue
        group, before, after = _grown(group, pending[:MAX_DISTANCE], tables, fits)
        if group.passes < 2 or not group.task.along:
            done.append(first)
            continue
        later = [*after, *pending[MAX_DISTANCE:]]
        needed = set(program.outputs).union(*(task.reads() for task in later))
        pending = [*before, _storing_only(needed, group.task), *later]
    return replace(program, tasks=tuple(done))


def _grown(
    group: _Group, tasks: Sequence[Task], tables: Set[Buffer], fits: Callable[[Task], bool]
) -> tuple[_Group, list[Task], list[Task]]:
    """The group with those of the tasks that can join it, and the others that run before it and after it."""

    def with_member(task: Task) -> _Group | None:
        larger = group.with_member(task) if _can_join(task, tables) else None
        return larger if larger and (not larger.task.along or fits(larger.task)) else None

    before, after = list[Task](), list[Task]()
    for task in tasks:
        is_late = any(task.needs(each) for each in after) or task.action == "compact"
        if not is_late and (larger := with_member(task)):
            group = larger
        else:
            (after if is_late or task.needs(group.task) else before).append(task)
    # A later member may be the first that has something in common with a task.
    kept: list[Task] = []
    for task in reversed(before):
        if not any(each.needs(task) for each in kept) and (larger := with_member(task)):
            group = larger
        else:
            kept.insert(0, task)
    return group, kept, after


def column_sums(task: Task) -> list[Fold]:
    """A joined task's folds across its rows."""
    return [fold for fold in task.folds() if fold.var in task.axes and fold.var not in task.along]


def with_own_variable(task: Task) -> tuple[Task, Var]:
    """For a row that is too long to hold: its folds are loops again, before the one that stores."""
    (axis,) = task.along
    over = ir.var(1, 1, axis.extent, axis.dtype)
    return task.regrouped(lambda fold: ir.parts(ir.rebound(fold, over)) if fold.var is axis else None), over


def _can_join(task: Task, tables: Set[Buffer]) -> bool:
    is_plain = task.action == "store" and not (task.stays_alone or task.along)
    return is_plain and tables.isdisjoint(task.buffers()) and all(map(_is_plain, task.folds()))


def _is_plain(fold: Fold) -> bool:
    """A loop that may be skipped need not be."""
    is_whole = fold.is_total or ir.is_op(fold.span[1], "if_any")
    return is_whole and (fold.var.extent <= SHORT_AXIS or not fold.var.order)


def _variables(task: Task, written: Set[Buffer] = frozenset()) -> set[Var]:
    """A short fold is left to be unrolled, unless it runs over results or is a level of a long one."""
    folds = [fold for fold in task.folds() if fold.var.extent > SHORT_AXIS]
    over_results = {x for load in access.loads_in(task.nodes()) if load.buffer in written for x in load.free}
    folds += (fold for fold in task.folds() if fold.var in over_results and not fold.var.order)
    for value in task.values:
        nested = []
        while isinstance(value, ir.Part) and not value.fold.var.order:
            nested.append(value.fold)
            value = value.fold.operands[0]
        folds += nested if math.prod(fold.var.extent for fold in nested) > MAX_UNROLLED_TERMS else ()
    return {*task.axes, *(fold.var for fold in folds)}


def _whole_accesses(task: Task, variables: Set[Var]) -> list[Load]:
    """Those that reach other memory for each value of the variables."""
    loads = access.loads_in(task.nodes())
    return [x for x in loads if variables <= access.strides_of(x).keys() and not access.overlaps(x)]


def _storing_only(needed: Set[Buffer], task: Task) -> Task:
    stores = {x: value for x, value in zip(task.targets, task.values, strict=True) if x.buffer in needed}
    return replace(task, targets=tuple(stores), values=tuple(stores.values()))


def renamed(task: Task, names: Mapping[Var, Var]) -> Task:
    def rename(old: Expr, node: Expr) -> Expr:
        if isinstance(node, Fold) and node.var in names:
            return ir.fold(node.reduction, names[node.var], node.operands)
        return names.get(old, old) if isinstance(old, Var) else node

    return replace(task.transformed_with_targets(rename), axes=tuple(names[axis] for axis in task.axes))


def _places(task: Task) -> list[tuple[tuple[Buffer, int, int], Var]]:
    """Which variable moves along each axis of each buffer, and how far."""
    return [
        ((load.buffer, axis, variable.extent), variable)
        for load in access.loads_in(task.nodes())
        for axis, index in enumerate(load.args)
        for variable in (index.free if len(index.free) == 1 else ())
    ]


@dataclass(frozen=True)
class _Group:
    task: Task
    # How many of its members pass over all the data.
    passes: int

    @staticmethod
    def of(task: Task, limits: Limits) -> _Group | None:
        variables = _variables(task)
        accesses = _whole_accesses(task, variables)
        if len(variables) < 2 or not accesses or math.prod(x.extent for x in variables) < limits.min_elements:
            return None
        strides = access.strides_of(accesses[0])
        by_stride = sorted(ir.ordered(variables), key=lambda variable: -abs(strides[variable]))
        names = {x: ir.var(0, position, x.extent, x.dtype) for position, x in enumerate(by_stride)}
        return _Group(replace(renamed(task, names), axes=tuple(names.values())), 1)

    def with_member(self, task: Task) -> _Group | None:
        if (member := self._on_own_axes(task)) is None:
            return None
        own, passes = self.task, bool(_whole_accesses(member, {*self.task.axes}))
        both = replace(own, targets=own.targets + member.targets, values=own.values + member.values)
        results: dict[Expr, Expr] = dict(zip(both.targets, both.values, strict=True))
        written = both.writes()
        read = [x for x in access.loads_in(ir.walk(both.values)) if x.buffer in written]
        if not (passes or read) or any(load not in results for load in read):
            return None
        both = both.replacing(results)
        # A member that passes over no data has the outer sums of a row with several axes.
        inner = [*_inner_folds(both), *ir.walk(results[x] for x in read), *(() if passes else member.folds())]
        along = {*own.along, *(fold.var for fold in ir.folds_in(inner))}
        both = replace(
            both,
            is_compared=own.is_compared or member.is_compared,
            along=tuple(axis for axis in own.axes if axis in along),
        )
        return _Group(both, self.passes + passes) if _is_valid(both) else None

    def _on_own_axes(self, task: Task) -> Task | None:
        """Any names for its variables would be right. These let it share its loads."""
        known = {
            place: variable for place, variable in _places(self.task)[::-1] if variable in self.task.axes
        }
        task = reshapes.on_axes_of(self.task, task)
        variables = _variables(task, self.task.writes())
        names = {x: known[place] for place, x in _places(task)[::-1] if place in known and x in variables}
        scopes = [{*task.axes}, *(fold.free | {fold.var} for fold in task.folds())]
        are_distinct = all(len({names.get(x, x) for x in scope}) == len(scope) for scope in scopes)
        return renamed(task, names) if names.keys() == variables and are_distinct else None


def _is_valid(task: Task) -> bool:
    nodes = task.nodes()
    # Scores that count as compared would lose the bits that they have in other kernels.
    has_scores = any(ir.is_op(x, "rounded_sub") for x in nodes) or "sumexp" in {
        x.reduction for x in task.folds()
    }
    if len(nodes) > MAX_NODES or (task.is_compared and has_scores):
        return False
    if not task.along:
        return True
    rows, across = {*task.axes} - {*task.along}, {fold.var for fold in column_sums(task)}
    for target, value in zip(task.targets, task.values, strict=True):
        summed = {fold.var for fold in dots.folds_under([value])} & {*task.axes}
        if rows - target.free != summed & across or (summed & across and summed != across):
            return False
    return bool(rows) and len(across) <= 1


def _inner_folds(task: Task) -> Iterator[Fold]:
    """Those that must be complete before another fold, or a store along their own axis."""
    for target, value in zip(task.targets, task.values, strict=True):
        for fold in dots.folds_under([value]):
            yield from ir.folds_in(ir.walk([fold] if fold.var in target.free else fold.operands))
