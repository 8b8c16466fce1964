"""Joins the tasks that pass over the same tables: maps, and reductions along either side.

A joined task has its members' variables as axes, and no member needs another. So one tile of pairs serves
all, where `lower/rows.py` needs whole rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import ir
from ..analysis import access, dots, loops
from ..ir import Apply, Fold, Var
from ..ir.tasks import Task
from ..lower import rewrites, rows
from .columns import MAX_COLUMNS
from .tables import elements

MAX_NODES = 512


@dataclass(frozen=True)
class Limits:
    min_rows: int = 32
    min_columns: int = 128
    min_pairs: int = 2**20
    # A lone task with fewer operations is bound by memory in any kernel.
    min_operations: int = 12


def joined(tasks: Sequence[Task], has_room: bool, limits: Limits) -> list[Task]:
    """Unless there is room for all the tables at once, none is filled sooner than it was."""
    done: list[Task] = []
    # What each of those is as a walk, if it can be one.
    walks: list[Task | None] = []
    for task in tasks:
        member = _as_member(task, limits)
        if member is None:
            done.append(task)
            walks.append(None)
            continue
        last = max((k for k, each in enumerate(done) if task.needs(each) or each.needs(task)), default=-1)
        stays = not has_room and any(x.free >= {*member.sides} for x in member.targets)
        for position in range(len(done) if stays else last + 1, len(done)):
            if (earlier := walks[position]) and (both := _together(earlier, member)):
                done[position] = walks[position] = both
                break
        else:
            done.append(member if _is_heavy(member, limits) else task)
            walks.append(member)
    return done


def _is_heavy(task: Task, limits: Limits) -> bool:
    operations = sum(isinstance(node, Apply | Fold) for node in task.nodes())
    steps = (access.strides_of(x).get(task.sides[1], 1) for x in access.loads_in(task.nodes()))
    is_slow = any(x.reduction == "sumexp" for x in task.folds()) or any(step != 1 for step in steps)
    return is_slow or operations >= limits.min_operations


def _without_few_columns(task: Task) -> Task:
    """Those of `v` in `table @ v` get a result each."""
    outer = loops.outer_loops(task.values)
    loads = access.loads_in(task.nodes())
    pairs = max((x.free for x in loads), key=elements, default=frozenset())
    few = [axis for axis in task.axes if axis not in pairs]
    if len(outer) != 1 or len(few) != 1 or few[0].extent > MAX_COLUMNS or task.action != "store":
        return task
    return task.written_out(few[0])


def _as_member(task: Task, limits: Limits) -> Task | None:
    """With its axes in the order of memory."""
    task = _without_few_columns(task)
    folds, outer = task.folds(), loops.outer_loops(task.values)
    is_flat = len(outer) < 2 and all(x.is_total and not x.var.order and x in outer[0].folds for x in folds)
    if task.action != "store" or task.stays_alone or ir.scans_in(folds) or dots.dots_in(folds) or not is_flat:
        return None
    variables = {*task.axes, *(loop.var for loop in outer)}
    whole = [x for x in access.loads_in(task.nodes()) if x.free == variables]
    strides = [access.strides_of(load) for load in whole]
    if len(variables) < 2 or not whole or any(each.keys() != variables for each in strides):
        return None
    *others, columns = sorted(ir.ordered(variables), key=lambda each: -strides[0][each])
    across = next((x.var for x in outer if x.var is not columns), max(others[::-1], key=lambda x: x.extent))
    is_large = across.extent >= limits.min_rows and columns.extent >= limits.min_columns
    is_even = all(x.free == {*task.axes} for x in (*task.targets, *folds))
    if any(x[columns] != 1 for x in strides) or not is_large or not is_even:
        return None
    if elements([*variables]) < limits.min_pairs:
        return None
    names = {x: ir.var(0, position, x.extent, x.dtype) for position, x in enumerate([*others, columns])}
    # As a dot's operands are, with which they then have their values in common.
    member = rows.renamed(rewrites.pinned(task, [x.operands[0] for x in folds]), names)
    return replace(member, axes=tuple(names.values()), sides=(names[across], names[columns]))


def _together(first: Task, second: Task) -> Task | None:
    if (first.axes, first.sides, first.is_compared) != (second.axes, second.sides, second.is_compared):
        return None
    both = replace(first, targets=first.targets + second.targets, values=first.values + second.values)
    sides: set[Var] = {*first.sides}
    shares = any(sides <= node.free for node in {*first.nodes()} & {*second.nodes()})
    return both if shares and len(both.nodes()) <= MAX_NODES else None
