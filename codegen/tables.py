"""Finds how to cut the scans that are too large to store: along a variable of the task that reads them.

Each way in which that task reads a table gets a table of its own, whose rows are the variable's. They can
then be filled and read a strip at a time.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

from codegen import ir, loops
from codegen.formula import stored_elements
from codegen.ir import Buffer, Expr, Fold, Load, Var
from codegen.program import Program, Task, dense_buffer

# A strip of one row may have this many elements beyond the data's.
SPARE_ELEMENTS = 2**22
MAX_TABLES = 48


class _CannotCut(Exception):
    pass


class Cut:
    def __init__(self, reader: Task, variable: Var, program: Program) -> None:
        self._program = program
        self._copies: dict[Hashable, dict[Buffer, Buffer]] = {}
        # The tasks that fill the tables, in order, then the one that reads them, each with its variable.
        self.tasks: list[tuple[Task, Var]] = []
        self.axes: dict[Buffer, int] = {}
        self._add(reader, variable)

    def _add(self, task: Task, variable: Var) -> None:
        def own(_: Expr, node: Expr) -> Expr:
            is_table = isinstance(node, Load) and node.buffer in self._program.strip_tables
            return self._from_own_table(node, variable) if is_table and isinstance(node, Load) else node

        if not _can_narrow(task, variable):
            raise _CannotCut
        targets = tuple(each for each in ir.transform(task.targets, own) if isinstance(each, Load))
        self.tasks.append(
            (replace(task, targets=targets, values=tuple(ir.transform(task.values, own))), variable)
        )

    def _from_own_table(self, access: Load, variable: Var) -> Load:
        filler = next(task for task in self._program.tasks if access.buffer in task.writes())
        place = filler.targets[0].args
        axes = [axis for axis, at in enumerate(access.args) if variable in at.free] or [
            axis for axis, at in enumerate(access.args) if not at.free and place[axis] in _rows(filler)
        ][:1]
        if len(axes) != 1 or len(self.axes) > MAX_TABLES:
            raise _CannotCut
        (axis,), row = axes, access.args[axes[0]]
        old = place[axis]
        is_plain = not any(
            isinstance(x, Fold) or getattr(x, "buffer", None) in self.axes for x in ir.walk([row])
        )
        if not isinstance(old, Var) or old not in _rows(filler) or not is_plain or not row.free <= {variable}:
            raise _CannotCut
        new = ir.var(0, old.position, variable.extent, old.dtype)
        (row,) = ir.substitute([row], variable, new)
        if (key := (filler, axis, row, new)) not in self._copies:
            shape = [*access.buffer.shape[:axis], new.extent, *access.buffer.shape[axis + 1 :]]
            copies = {x.buffer: dense_buffer("strip", shape, x.dtype) for x in filler.targets}
            self._copies[key] = copies
            self.axes |= dict.fromkeys(copies.values(), axis)
            targets = tuple(
                ir.load(copy, (*place[:axis], new, *place[axis + 1 :])) for copy in copies.values()
            )
            own_axes = tuple(new if each is old else each for each in filler.axes)
            self._add(Task(own_axes, targets, tuple(ir.substitute(filler.values, old, row))), new)
        return ir.load(
            self._copies[key][access.buffer], (*access.args[:axis], variable, *access.args[axis + 1 :])
        )


def can_cut(program: Program) -> bool:
    tables = program.strip_tables
    for task in program.tasks if tables else ():
        if task.writes() & tables:
            if not task.writes() <= tables:
                return False
        elif task.reads() & tables and cut_for(task, program) is None:
            return False
    return True


def cut_for(reader: Task, program: Program) -> Cut | None:
    # A table of candidates may need strips of its own.
    is_selected_from = any(task.selection and task.reads() & reader.writes() for task in program.tasks)
    if reader.action not in ("store", "add", "max") or is_selected_from:
        return None
    room = SPARE_ELEMENTS + sum(
        stored_elements(x.shape, x.strides) for x in (*program.inputs, *program.outputs)
    )
    accesses = (x for x in reader.nodes() if isinstance(x, Load) and x.buffer in program.strip_tables)
    variables = ir.ordered({variable for access in accesses for variable in access.free})
    for variable in sorted(variables, key=lambda each: -each.extent):
        try:
            cut = Cut(reader, variable, program)
        except _CannotCut:
            continue
        if all(math.prod(table.shape) <= room * variable.extent for table in cut.axes):
            return cut
    return None


def folds_over(task: Task, variable: Var) -> list[Fold]:
    return [node for node in task.nodes() if isinstance(node, Fold) and node.var is variable]


def _rows(filler: Task) -> list[Var]:
    return [axis for axis in filler.axes if not folds_over(filler, axis)]


def _can_narrow(task: Task, variable: Var) -> bool:
    """It must be an axis that no scan runs along, or that of one outermost loop."""
    folds = folds_over(task, variable)
    if variable in task.axes:
        return not folds
    is_swept = any(scan.var in task.axes for scan in ir.scans_in(task.nodes()))
    own = [loop for loop in loops.outer_loops(task.values) if loop.var is variable]
    return task.action == "store" and not is_swept and len(own) == 1 and {*own[0].folds} == {*folds}
