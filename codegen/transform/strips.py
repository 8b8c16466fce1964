"""Runs the tasks around a large table on a strip of its rows at a time, which bounds memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..analysis import access
from ..ir import Buffer, Load
from ..ir.formula import SHORT_AXIS
from ..ir.kernels import Kernel
from ..ir.program import Program
from ..ir.sizes import stored_elements
from ..ir.tasks import Task, size_in_bytes
from ..lower import scan_cuts
from . import strip_loops
from .narrowing import Narrowing


@dataclass(frozen=True)
class Limits:
    # What a table may take beside half of the data's bytes.
    table_bytes: int = 48 * 2**20


Schedule = Callable[[Sequence[Task]], Iterable[Kernel]]


def scheduled(program: Program, schedule: Schedule, has_float64: bool, limits: Limits) -> tuple[Kernel, ...]:
    """`schedule` gets the tasks of one table of candidates together, and the others one by one."""
    stored = sum(stored_elements(x.shape, x.strides) * x.dtype.itemsize for x in program.inputs)
    budget = limits.table_bytes + (stored + sum(map(size_in_bytes, program.outputs))) // 2
    candidates = scan_cuts.candidates_in(program)

    def in_turn(tasks: Sequence[Task], strip_bytes: int) -> Iterator[Kernel]:
        pending = list(tasks)
        while pending:
            own = set() if strip_bytes else candidates & pending[0].writes()
            group = [pending[0], *(task for task in pending[1:] if own and own & task.reads())]
            pending = [task for task in pending if not any(task is member for member in group)]
            if own and (needed := max(sum(map(size_in_bytes, own)), _gathered_bytes(group[0]))) > budget:
                yield from _around(group, own, budget / needed, schedule)
            else:
                yield from schedule(group)

    if not program.strip_tables:
        return tuple(in_turn(program.tasks, 0))
    tasks, tables, row_bytes = scan_cuts.with_plain_rows(program)
    room = strip_loops.Room(budget, max(budget * 5 // 4, row_bytes), has_float64)
    return tuple(strip_loops.scheduled(tasks, tables, room, in_turn))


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


def _around(group: list[Task], candidates: set[Buffer], share: float, schedule: Schedule) -> list[Kernel]:
    rows = next(iter(candidates)).shape[:-1]
    cut = Narrowing(rows, int(share * math.prod(rows)), group[0].axes[0].dtype)
    narrow = {table: cut.of_table(table) for table in candidates}
    tasks = [cut.narrowed(task, _access_to(candidates, task).args, narrow) for task in group]
    return cut.repeated(schedule(tasks), set(narrow.values()))


def _access_to(candidates: Container[Buffer], task: Task) -> Load:
    """Whatever reads or writes a table does so at its own rows."""
    return next(each for each in access.loads_in(task.nodes()) if each.buffer in candidates)
