"""Finds how to cut the scans that are too large to store: along a variable of the task that reads them.

Each way in which that task reads a table gets a table of its own, whose rows are the variable's. They can
then be filled and read a strip at a time.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from .. import ir
from ..analysis import loops
from ..ir import Buffer, Expr, Fold, Load, Var
from ..ir.program import Program
from ..ir.sizes import stored_elements
from ..ir.tasks import Task, dense_buffer

# A strip of one row may have this many elements beyond the data's.
SPARE_ELEMENTS = 2**24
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
            if isinstance(node, Load) and node.buffer in self._program.strip_tables:
                return self._from_own_table(node, variable)
            return node

        if not _can_narrow(task, variable):
            raise _CannotCut
        targets = tuple(each for each in ir.transform(task.targets, own) if isinstance(each, Load))
        values = tuple(ir.transform(task.values, own))
        self.tasks.append((replace(task, targets=targets, values=values), variable))

    def _from_own_table(self, access: Load, variable: Var) -> Load:
        filler = _filler(access.buffer, self._program)
        # The variable settles these coordinates. One axis takes its values, and the others get size 1.
        rows = {axis: at for axis, at in _rows_read(access, filler).items() if at.free <= {variable}}
        is_plain = not any(
            isinstance(x, Fold) or getattr(x, "buffer", None) in self.axes for x in ir.walk(rows.values())
        )
        if not rows or not is_plain or len(self.axes) > MAX_TABLES:
            raise _CannotCut
        place, axis = filler.targets[0].args, max(rows, key=lambda each: len(rows[each].free))
        # Places in a row may depend on the variable, unless it would then take many steps through each row.
        within = [at for other, at in enumerate(access.args) if other not in rows and variable in at.free]
        count = math.prod(access.buffer.shape[each] for each, at in rows.items() if at.free)
        if within and (variable in within or variable.extent > count):
            raise _CannotCut
        old = place[axis]
        assert isinstance(old, Var)
        new = ir.var(0, old.position, variable.extent, old.dtype)
        moved = ir.substitute([*rows.values()], variable, new)
        fixed = {place[k]: at for k, at in zip(rows, moved, strict=True)}

        def at_row(buffer: Buffer, index: Sequence[Expr], row: Var) -> Load:
            settled: dict[int, Expr] = {**dict.fromkeys(rows, ir.const(0, row.dtype)), axis: row}
            return ir.load(buffer, (settled.get(k, at) for k, at in enumerate(index)))

        if (key := (filler, new, *fixed.items())) not in self._copies:
            sizes = dict.fromkeys(rows, 1) | {axis: new.extent}
            shape = [sizes.get(k, size) for k, size in enumerate(access.buffer.shape)]
            copies = {x.buffer: dense_buffer("strip", shape, x.dtype) for x in filler.targets}
            self._copies[key] = copies
            self.axes |= dict.fromkeys(copies.values(), axis)
            targets = tuple(at_row(copy, place, new) for copy in copies.values())
            own_axes = tuple(new if x is old else x for x in filler.axes if x is old or x not in fixed)
            own = replace(filler, axes=own_axes, targets=targets)
            self._add(own.computing(ir.replace(filler.values, fixed)), new)
        return at_row(self._copies[key][access.buffer], access.args, variable)


def with_single_rows(program: Program) -> Program:
    """A task that reads only one row of a table gets that row in an ordinary temporary."""
    if not program.strip_tables:
        return program
    tasks: list[Task] = []
    copies: dict[Hashable, dict[Buffer, Buffer]] = {}

    def own(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in program.strip_tables:
            return node
        filler = _filler(node.buffer, program)
        place, rows = filler.targets[0].args, _rows_read(node, filler)
        shape = [1 if axis in rows else size for axis, size in enumerate(node.buffer.shape)]
        if any(x.free for x in ir.walk(rows.values())) or math.prod(shape) > _room(program):
            return node

        def in_row(buffer: Buffer, index: Sequence[Expr]) -> Load:
            return ir.load(buffer, (ir.const(0, x.dtype) if k in rows else x for k, x in enumerate(index)))

        if (key := (filler, *rows.values())) not in copies:
            copies[key] = {x.buffer: dense_buffer("tmp", shape, x.dtype) for x in filler.targets}
            fixed = {place[axis]: at for axis, at in rows.items()}
            axes = tuple(axis for axis in filler.axes if axis not in fixed)
            targets = tuple(in_row(copy, place) for copy in copies[key].values())
            add(replace(filler, axes=axes, targets=targets).computing(ir.replace(filler.values, fixed)))
        return in_row(copies[key][node.buffer], node.args)

    def add(task: Task) -> None:
        tasks.append(task.transformed(own))

    for task in program.tasks:
        add(task)
    return replace(program, tasks=tuple(tasks))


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
    candidates = reader.writes() & candidates_in(program)
    selects_from_scans = any(
        task.reads() & candidates and task.reads() & program.strip_tables for task in program.tasks
    )
    if reader.action not in ("store", "add", "max") or selects_from_scans:
        return None
    accesses = (x for x in reader.nodes() if isinstance(x, Load) and x.buffer in program.strip_tables)
    variables = ir.ordered({variable for access in accesses for variable in access.free})
    # Candidates may be too many to store as well, so they are selected from strip by strip.
    rows = reader.targets[0].args[:-1]
    variables = [variable for variable in variables if not candidates or variable in rows]
    for variable in sorted(variables, key=lambda each: -each.extent):
        try:
            cut = Cut(reader, variable, program)
        except _CannotCut:
            continue
        cut.axes |= {table: rows.index(variable) for table in candidates}
        if all(math.prod(table.shape) <= _room(program) * variable.extent for table in cut.axes):
            return cut
    return None


def candidates_in(program: Program) -> set[Buffer]:
    return {table for task in program.tasks if task.selection is not None for table in task.reads()}


def folds_over(task: Task, variable: Var) -> list[Fold]:
    return [node for node in task.nodes() if isinstance(node, Fold) and node.var is variable]


def _room(program: Program) -> int:
    data = (*program.inputs, *program.outputs)
    return SPARE_ELEMENTS + sum(stored_elements(each.shape, each.strides) for each in data)


def _filler(table: Buffer, program: Program) -> Task:
    return next(task for task in program.tasks if table in task.writes())


def _rows_read(access: Load, filler: Task) -> dict[int, Expr]:
    """The coordinates of an access by axis, without the axis that is scanned and those of size 1."""
    rows = [axis for axis in filler.axes if not folds_over(filler, axis)]
    return {axis: at for axis, at in enumerate(access.args) if filler.targets[0].args[axis] in rows}


def _can_narrow(task: Task, variable: Var) -> bool:
    """It must be an axis that no scan runs along, or that of outermost loops that need no other's result."""
    folds = folds_over(task, variable)
    if variable in task.axes:
        return not folds
    is_swept = any(scan.var in task.axes for scan in ir.scans_in(task.nodes()))
    own = {fold for loop in loops.outer_loops(task.values) if loop.var is variable for fold in loop.folds}
    are_independent = own.isdisjoint(ir.walk([arg for fold in own for arg in fold.args]))
    return task.action == "store" and not is_swept and bool(own) and own == {*folds} and are_independent
