"""Finds how to cut the scans that are too large to store: along an axis that every task keeps to.

A task that reads such a table gets its own copy of the tasks that fill it, and all run a strip at a time.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from codegen import ir, loops
from codegen.formula import stored_elements
from codegen.ir import Buffer, Fold, Load, Var
from codegen.program import Program, Task

# A strip of one row may have this many elements beyond the data's.
SPARE_ELEMENTS = 2**22


class Cut(NamedTuple):
    # The tasks that fill the tables, in order, then the one that reads them, each with the variable to cut.
    tasks: list[tuple[Task, Var]]
    axes: dict[Buffer, int]


def readers(program: Program) -> list[Task]:
    tables = program.strip_tables
    return [task for task in program.tasks if tables and task.reads() & tables and not task.writes() & tables]


def can_cut(program: Program) -> bool:
    fillers = [task for task in program.tasks if task.writes() & program.strip_tables]
    is_apart = all(task.writes() <= program.strip_tables for task in fillers)
    return is_apart and all(cut_for(task, program) for task in readers(program))


def cut_for(reader: Task, program: Program) -> Cut | None:
    if reader.action not in ("store", "add", "max") or _feeds_selection(reader, program):
        return None
    room = SPARE_ELEMENTS + sum(
        stored_elements(x.shape, x.strides) for x in (*program.inputs, *program.outputs)
    )
    variables = [at for at in _accesses(reader, program)[0].args if isinstance(at, Var)]
    for variable in sorted(variables, key=lambda each: -each.extent):
        cut = _followed(reader, variable, program) if _can_narrow(reader, variable) else None
        if cut and all(math.prod(x.shape) <= room * x.shape[axis] for x, axis in cut.axes.items()):
            return cut
    return None


def folds_over(task: Task, variable: Var) -> list[Fold]:
    return [node for node in task.nodes() if isinstance(node, Fold) and node.var is variable]


def _feeds_selection(task: Task, program: Program) -> bool:
    """Its result may need strips of its own."""
    return any(later.selection is not None and later.reads() & task.writes() for later in program.tasks)


def _accesses(task: Task, program: Program) -> list[Load]:
    return [node for node in task.nodes() if isinstance(node, Load) and node.buffer in program.strip_tables]


def _can_narrow(task: Task, variable: Var) -> bool:
    """It must be an axis that no scan runs along, or that of one outermost loop."""
    folds = folds_over(task, variable)
    if variable in task.axes:
        return not folds
    scans = ir.scans_in(task.nodes())
    is_swept = any(scan.var in task.axes for scan in scans)
    own = [loop for loop in loops.outer_loops(task.values) if loop.var is variable]
    return task.action == "store" and not is_swept and len(own) == 1 and {*own[0].folds} == {*folds}


def _followed(reader: Task, variable: Var, program: Program) -> Cut | None:
    cut = Cut([], {})
    earlier = program.tasks[: next(k for k, task in enumerate(program.tasks) if task is reader)]
    for task in (reader, *reversed(earlier)):
        if task is not reader:
            places = {x.args[cut.axes[x.buffer]] for x in task.targets if x.buffer in cut.axes}
            if not places:
                continue
            place = places.pop()
            if places or not isinstance(place, Var) or not _can_narrow(task, place):
                return None
            variable = place
        for access in _accesses(task, program):
            uses = [axis for axis, at in enumerate(access.args) if variable in at.free]
            if len(uses) != 1 or access.args[uses[0]] is not variable:
                return None
            if cut.axes.setdefault(access.buffer, uses[0]) != uses[0]:
                return None
            if access.buffer.shape[uses[0]] != variable.extent:
                return None
        cut.tasks.insert(0, (task, variable))
    return cut
