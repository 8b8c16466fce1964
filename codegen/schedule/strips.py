"""Runs the tasks around a large table on a strip of its rows at a time, which bounds memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from codegen import ir
from codegen.formula import stored_elements
from codegen.ir import Buffer, Expr, Var
from codegen.program import Kernel, Program, Strips, Task, ceil_div, dense_buffer, round_up, size_in_bytes
from codegen.schedule import access

TABLE_BYTES = 48 * 2**20
# Strips of a multiple of so many rows fill whole tiles.
ROUND_ROWS = (1024, 128, 1)


def scheduled(program: Program, schedule: Callable[[Sequence[Task]], Iterable[Kernel]]) -> tuple[Kernel, ...]:
    """`schedule` gets the tasks of one table together, and the others one by one."""
    stored = sum(stored_elements(x.shape, x.strides) * x.dtype.itemsize for x in program.inputs)
    budget = TABLE_BYTES + (stored + sum(map(size_in_bytes, program.outputs))) // 2
    tables = {table for task in program.tasks if task.selection is not None for table in task.reads()}
    kernels: list[Kernel] = []
    pending = list(program.tasks)
    while pending:
        own = tables & pending[0].writes()
        group = [pending[0], *(task for task in pending[1:] if own and own & task.reads())]
        pending = [task for task in pending if not any(task is member for member in group)]
        if sum(map(size_in_bytes, own)) <= budget:
            kernels += schedule(group)
        else:
            kernels += _around(group, own, budget, schedule)
    return tuple(kernels)


def along(
    task: Task, axes: Sequence[Var], room: int, schedule: Callable[[Task], Iterable[Kernel]]
) -> list[Kernel]:
    """For a task whose schedule makes a table of its own, with room for so many rows."""
    cut = _Cut([axis.extent for axis in axes], room, axes[0].dtype)
    return cut.repeated(schedule(cut.narrowed(task, axes, {})), set())


def _around(
    group: list[Task],
    tables: set[Buffer],
    budget: int,
    schedule: Callable[[Sequence[Task]], Iterable[Kernel]],
) -> list[Kernel]:
    rows = next(iter(tables)).shape[:-1]
    cut = _Cut(rows, budget * math.prod(rows) // sum(map(size_in_bytes, tables)), group[0].axes[0].dtype)
    narrow = {
        table: dense_buffer(
            table.name, [cut.lengths.get(k, n) for k, n in enumerate(table.shape)], table.dtype
        )
        for table in tables
    }
    # Whatever reads or writes a table does so at its own rows.
    places = (next(x for x in access.loads_in(task.nodes()) if x.buffer in tables).args for task in group)
    tasks = [cut.narrowed(task, place, narrow) for task, place in zip(group, places, strict=True)]
    return cut.repeated(schedule(tasks), set(narrow.values()))


class _Cut:
    def __init__(self, rows: Sequence[int], room: int, dtype: torch.dtype) -> None:
        self.rows, self.lengths = rows, _lengths(rows, room)
        self.offsets = {axis: ir.size(0, "first_row", dtype, axis) for axis in self.lengths}

    def narrowed(self, task: Task, rows: Sequence[Expr], narrow: dict[Buffer, Buffer]) -> Task:
        axes: dict[Expr, Var] = {}
        moved: dict[Expr, Expr] = {}
        for axis, length in self.lengths.items():
            old = rows[axis]
            assert isinstance(old, Var)
            axes[old] = ir.var(0, old.position, length, old.dtype)
            moved[old] = ir.apply("add", axes[old], self.offsets[axis])

        def rewrite(old: Expr, node: Expr) -> Expr:
            if not isinstance(old, ir.Load) or old.buffer not in narrow:
                return moved.get(old, node)
            index = (axes.get(before, after) for before, after in zip(old.args, node.args, strict=True))
            return ir.load(narrow[old.buffer], index)

        return replace(
            task,
            axes=tuple(axes.get(axis, axis) for axis in task.axes),
            targets=tuple(access.loads_in(ir.transform(task.targets, rewrite))),
            values=tuple(ir.transform(task.values, rewrite)),
        )

    def repeated(self, kernels: Iterable[Kernel], changing: set[Buffer]) -> list[Kernel]:
        """Kernels that do the same for every strip, such as those that pack the terms, run once."""
        # The last strip reaches back, so that all have one size.
        starts = [
            [min(start, self.rows[axis] - length) for start in range(0, self.rows[axis], length)]
            for axis, length in self.lengths.items()
        ]
        strips = Strips(tuple(self.offsets.values()), tuple(itertools.product(*starts)))
        once, repeated = [], []
        for kernel in kernels:
            has_offset = not set(kernel.task.nodes()).isdisjoint(strips.offsets)
            if has_offset or kernel.limit or not changing.isdisjoint(kernel.task.buffers()):
                repeated.append(replace(kernel, strips=strips))
                changing |= kernel.task.writes()
            else:
                once.append(kernel)
        return once + repeated


def _lengths(rows: Sequence[int], room: int) -> dict[int, int]:
    """How long a strip is along each axis that is cut. Outer axes are cut first."""
    lengths = {}
    for axis, extent in enumerate(rows):
        longest = max(room // math.prod(rows[axis + 1 :]), 1)
        if longest < extent:
            even = ceil_div(extent, ceil_div(extent, longest))
            roundings = (round_up(even, multiple) for multiple in ROUND_ROWS)
            lengths[axis] = next(length for length in roundings if length <= longest)
        if room >= math.prod(rows[axis + 1 :]):
            break
    return lengths
