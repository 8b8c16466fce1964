"""Runs the tasks around a large table on a strip of its rows at a time, which bounds memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from .. import ir
from ..analysis import access
from ..ir import Buffer, Expr, Fold, Load, Var
from ..ir.formula import SHORT_AXIS
from ..ir.kernels import AnyKernel
from ..ir.program import Program
from ..ir.reductions import REDUCTIONS
from ..ir.sizes import stored_elements
from ..ir.tasks import Task, size_in_bytes
from ..lower import scan_cuts
from . import split, temporaries
from .narrowing import Narrowing


@dataclass(frozen=True)
class Limits:
    # What a table may take beside half of the data's bytes.
    table_bytes: int = 48 * 2**20


Schedule = Callable[[Sequence[Task]], Iterable[AnyKernel]]


def scheduled(
    program: Program, schedule: Schedule, has_float64: bool, limits: Limits
) -> tuple[AnyKernel, ...]:
    """`schedule` gets the tasks of one table of candidates together, and the others one by one."""
    stored = sum(stored_elements(x.shape, x.strides) * x.dtype.itemsize for x in program.inputs)
    budget = limits.table_bytes + (stored + sum(map(size_in_bytes, program.outputs))) // 2
    candidates = scan_cuts.candidates_in(program)
    kernels: list[AnyKernel] = []
    pending = [task for task in program.tasks if program.strip_tables.isdisjoint(task.writes())]
    while pending:
        own = candidates & pending[0].writes()
        group = [pending[0], *(task for task in pending[1:] if own and own & task.reads())]
        pending = [task for task in pending if not any(task is member for member in group)]
        if program.strip_tables and program.strip_tables & group[0].reads():
            cut = scan_cuts.cut_for(group[0], program)
            assert cut is not None
            kernels += _with_scans(cut, group[1:], budget, schedule, has_float64)
        elif not own or (needed := max(sum(map(size_in_bytes, own)), _gathered_bytes(group[0]))) <= budget:
            kernels += schedule(group)
        else:
            kernels += _around(group, own, budget / needed, schedule)
    return tuple(kernels)


def _gathered_bytes(task: Task) -> int:
    """Half of what it takes to pack the long vectors that each batch of rows picks for itself."""
    if len(task.axes) < 3:
        return 0
    *_, batch, rows, _ = task.axes
    picked = (
        load
        for load in access.loads_in(task.nodes())
        if batch in load.free and rows not in load.free and load.buffer.shape[-1] > SHORT_AXIS
        if batch not in access.strides_of(load)
    )
    return sum(math.prod(each.extent for each in load.free) * load.dtype.itemsize // 2 for load in picked)


def _around(group: list[Task], candidates: set[Buffer], share: float, schedule: Schedule) -> list[AnyKernel]:
    rows = next(iter(candidates)).shape[:-1]
    cut = Narrowing(rows, int(share * math.prod(rows)), group[0].axes[0].dtype)
    narrow = {table: cut.of_table(table) for table in candidates}
    tasks = [cut.narrowed(task, _access_to(candidates, task).args, narrow) for task in group]
    return cut.repeated(schedule(tasks), set(narrow.values()))


def _access_to(candidates: Container[Buffer], task: Task) -> Load:
    """Whatever reads or writes a table does so at its own rows."""
    return next(each for each in access.loads_in(task.nodes()) if each.buffer in candidates)


def _with_scans(
    cut: scan_cuts.Cut, selecting: list[Task], budget: int, schedule: Schedule, has_float64: bool
) -> list[AnyKernel]:
    """`selecting` are the tasks that read the candidates which the cut's last task writes, if it does."""

    def kernels(tasks: Iterable[Task]) -> list[AnyKernel]:
        return [kernel for task in tasks for kernel in schedule([task])]

    *fillers, (reader, variable) = cut.tasks
    room = budget * variable.extent // sum(map(size_in_bytes, cut.axes))
    strip = Narrowing([variable.extent], room, variable.dtype)
    if not strip.lengths:
        return [*kernels(task for task, _ in fillers), *schedule([reader, *selecting])]
    narrow = {table: strip.of_table(table, axis) for table, axis in cut.axes.items()}
    filling = kernels(strip.narrowed(task, [axis], narrow) for task, axis in fillers)
    if variable not in reader.axes:
        before, each_strip, after = map(kernels, _accumulating(reader, variable, strip, narrow, has_float64))
        return [*before, *strip.repeated([*filling, *each_strip], set(narrow.values())), *after]
    group = [_once_each(strip.narrowed(reader, [variable], narrow), reader.axes.index(variable), strip)]
    for task in selecting:
        place = _access_to(cut.axes, task)
        group.append(strip.narrowed(task, [place.args[cut.axes[place.buffer]]], narrow))
    return strip.repeated([*filling, *schedule(group)], set(narrow.values()))


def _once_each(task: Task, axis: int, strip: Narrowing) -> Task:
    if task.action != "add":
        return task
    is_new = ir.apply("ge", task.axes[axis], strip.overlaps[0])
    return task.computing([ir.apply("where", is_new, term, 0) for term in task.values])


def _accumulating(
    task: Task, variable: Var, strip: Narrowing, narrow: dict[Buffer, Buffer], has_float64: bool
) -> tuple[list[Task], list[Task], list[Task]]:
    """For a loop across the strips, the tasks before, in and after them. The state is kept in memory."""
    folds = scan_cuts.folds_over(task, variable)
    axes = [axis for axis in task.axes if any(axis in fold.free for fold in folds)]
    partials = split.Partials.apart((fold, _of_strip(fold, strip, narrow), axes) for fold in folds)
    first, merge, results = partials.accumulated(axes, has_float64)
    own = temporaries.storing(axes, partials.stores)
    return [first], [own, merge], [task.replacing(results)]


def _of_strip(fold: Fold, strip: Narrowing, narrow: dict[Buffer, Buffer]) -> list[Expr]:
    record = REDUCTIONS[fold.reduction]
    terms = strip.narrowed(Task((fold.var,), (), fold.operands), [fold.var], narrow)
    (over,), state = terms.axes, list(terms.values)
    if record.extreme is None:  # for which a repeated term would count twice
        is_new = ir.apply("ge", over, strip.overlaps[0])
        state = record.masked(is_new, state)
    if fold.operands[1:] != (fold.var,):
        return list(ir.parts(ir.fold(fold.reduction, over, state)))
    best, position = ir.parts(ir.fold(fold.reduction, over, (state[0], over)))
    is_tie = ir.apply("lt", position, 0)
    return [best, ir.apply("where", is_tie, position, position + strip.offsets[0])]
