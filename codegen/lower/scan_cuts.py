"""Finds how to cut the scans that are too large to store: along a variable of the task that reads them.

`strip_loops.py` cuts a table along an axis that the variable itself indexes. So each other way to read rows,
as through a gather, gets a table of its own whose rows are the variable's.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from .. import ir
from ..analysis import loops
from ..ir import Buffer, Expr, Fold, Load, Var
from ..ir.formula import SHORT_AXIS
from ..ir.program import Program
from ..ir.sizes import stored_elements
from ..ir.tasks import Task, dense_buffer, size_in_bytes

# A strip of one row may have this many elements beyond the data's.
SPARE_ELEMENTS = 2**24
# Offsets within a strip have 32 bits.
MAX_ELEMENTS = 2**30
MAX_TABLES = 48


class _CannotCut(Exception):
    pass


# The task that fills a table, by what it computes.
Fillers = dict[Hashable, Task]


class Cut:
    def __init__(self, reader: Task, variable: Var, program: Program, known: Fillers) -> None:
        self._program = program
        # With those of earlier cuts, whose tables it shares.
        self.fillers = dict(known)
        self._copies: dict[Hashable, dict[Buffer, Buffer]] = {}
        # The tables that it needs, each with the axis that is cut.
        self.axes: set[tuple[Buffer, int]] = set()
        self.reader = self._with_own_tables(reader, variable)

    @property
    def tables(self) -> set[Buffer]:
        return {table for table, _ in self.axes}

    @property
    def rows(self) -> list[Buffer]:
        """The least that must exist of its tables at a time."""
        return [dense_buffer("row", x.shape[:axis] + x.shape[axis + 1 :], x.dtype) for x, axis in self.axes]

    def _with_own_tables(self, task: Task, variable: Var) -> Task:
        def own(_: Expr, node: Expr) -> Expr:
            if isinstance(node, Load) and node.buffer in self._program.strip_tables:
                return self._from_own_table(node, variable)
            return node

        is_inner = any(fold.var is not variable for fold in loops.folds_over(task, variable))
        if is_inner or not loops.can_cut(task, variable):
            raise _CannotCut
        return task.transformed_with_targets(own)

    def _from_own_table(self, access: Load, variable: Var) -> Load:
        filler = _filler(access.buffer, self._program)
        # The variable settles these coordinates. One axis takes its values, and the others get size 1.
        rows = {axis: at for axis, at in _rows_read(access, filler).items() if at.free <= {variable}}
        is_plain = not any(
            isinstance(x, Fold) or getattr(x, "buffer", None) in self.tables for x in ir.walk(rows.values())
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
            targets = tuple(at_row(dense_buffer("strip", shape, x.dtype), place, new) for x in filler.targets)
            own_axes = tuple(new if x is old else x for x in filler.axes if x is old or x not in fixed)
            own = replace(filler, axes=own_axes, targets=targets).computing(ir.replace(filler.values, fixed))
            own = self._with_own_tables(own, new)
            own = self.fillers.setdefault((own.axes, targets[0].args, own.values), own)
            self._copies[key] = {x.buffer: y.buffer for x, y in zip(filler.targets, own.targets, strict=True)}
            self.axes |= {(table, axis) for table in own.writes()}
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


def with_short_axes_first(program: Program, others: Iterable[Buffer] = ()) -> Program:
    """Readers write out a table's short axis and give their lanes to a long one, best a contiguous one."""
    layouts = {}
    for table in program.strip_tables.union(others):
        order = sorted(range(len(table.shape)), key=[size > SHORT_AXIS for size in table.shape].__getitem__)
        layouts[table] = dense_buffer(table.name, [table.shape[axis] for axis in order], table.dtype), order

    def moved(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in layouts:
            return node
        table, order = layouts[node.buffer]
        return ir.load(table, (node.args[axis] for axis in order))

    tasks = (
        tuple(task.transformed_with_targets(moved) for task in program.tasks) if layouts else program.tasks
    )
    return replace(program, tasks=tasks, strip_tables=frozenset(layouts[x][0] for x in program.strip_tables))


def can_cut(program: Program) -> bool:
    tables = program.strip_tables
    for task in program.tasks if tables else ():
        if task.writes() & tables:
            if not task.writes() <= tables:
                return False
        elif task.reads() & tables and _cut_for(task, program, {}) is None:
            return False
    return True


def with_plain_rows(program: Program) -> tuple[list[Task], set[Buffer], int]:
    """The tasks, the tables among their results, and the most bytes that one row of a reader's takes."""
    tasks, tables, most = list[Task](), set[Buffer](), 0
    fillers: Fillers = {}
    for task in (x for x in program.tasks if program.strip_tables.isdisjoint(x.writes())):
        if task.reads() & program.strip_tables:
            cut = _cut_for(task, program, fillers)
            assert cut is not None
            tasks += [*cut.fillers.values()][len(fillers) :]
            task, fillers, most = cut.reader, cut.fillers, max(most, sum(map(size_in_bytes, cut.rows)))
            tables |= cut.tables
        tasks.append(task)
    return tasks, tables, most


def _cut_for(reader: Task, program: Program, known: Fillers) -> Cut | None:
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
            cut = Cut(reader, variable, program, known)
        except _CannotCut:
            continue
        cut.axes |= {(table, rows.index(variable)) for table in candidates}
        if all(math.prod(row.shape) <= _room(program) for row in cut.rows):
            return cut
    return None


def candidates_in(program: Program) -> set[Buffer]:
    return {table for task in program.tasks if task.selection is not None for table in task.reads()}


def _room(program: Program) -> int:
    data = (*program.inputs, *program.outputs)
    return min(SPARE_ELEMENTS + sum(stored_elements(each.shape, each.strides) for each in data), MAX_ELEMENTS)


def _filler(table: Buffer, program: Program) -> Task:
    return next(task for task in program.tasks if table in task.writes())


def _rows_read(access: Load, filler: Task) -> dict[int, Expr]:
    """The coordinates of an access by axis, without the axis that is scanned and those of size 1."""
    rows = set(filler.axes).difference(fold.var for fold in filler.folds())
    return {axis: at for axis, at in enumerate(access.args) if filler.targets[0].args[axis] in rows}
