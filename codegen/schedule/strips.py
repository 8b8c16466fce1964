"""Runs the tasks around a large table of candidates on a strip of its rows at a time, which bounds memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from codegen import ir
from codegen.formula import stored_elements
from codegen.ir import Buffer, Expr, Size, Var
from codegen.program import Kernel, Program, Strips, Task, ceil_div, dense_buffer, round_up, size_in_bytes
from codegen.schedule import access

TABLE_BYTES = 48 * 2**20
# Strips of a multiple of this many rows fill whole tiles.
ROUND_ROWS = 1024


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
            kernels += _in_strips(group, own, budget, schedule)
    return tuple(kernels)


def _in_strips(
    group: list[Task],
    tables: set[Buffer],
    budget: int,
    schedule: Callable[[Sequence[Task]], Iterable[Kernel]],
) -> list[Kernel]:
    rows = next(iter(tables)).shape[:-1]
    lengths = _lengths(rows, budget * math.prod(rows) // sum(map(size_in_bytes, tables)))
    dtype = group[0].axes[0].dtype
    offsets = {axis: ir.size(0, "first_row", dtype, axis) for axis in lengths}
    narrow = {
        table: dense_buffer(table.name, [lengths.get(k, n) for k, n in enumerate(table.shape)], table.dtype)
        for table in tables
    }
    kernels = list(schedule([_on_a_strip(task, narrow, lengths, offsets) for task in group]))
    # The last strip reaches back, so that all have one size.
    starts = [
        [min(start, rows[axis] - length) for start in range(0, rows[axis], length)]
        for axis, length in lengths.items()
    ]
    strips = Strips(tuple(offsets.values()), tuple(itertools.product(*starts)))

    once, repeated = [], []
    changing = set(narrow.values())
    for kernel in kernels:
        nodes = kernel.task.nodes()
        is_steady = set(nodes).isdisjoint(offsets.values()) and changing.isdisjoint(kernel.task.buffers())
        if is_steady and kernel.limit is None:
            once.append(kernel)
        else:
            repeated.append(replace(kernel, strips=strips))
            changing |= kernel.task.writes()
    return once + repeated


def _lengths(rows: Sequence[int], room: int) -> dict[int, int]:
    """How long a strip is along each axis that is cut. Outer axes are cut first."""
    lengths = {}
    for axis, extent in enumerate(rows):
        longest = max(room // math.prod(rows[axis + 1 :]), 1)
        if longest < extent:
            even = ceil_div(extent, ceil_div(extent, longest))
            lengths[axis] = rounded if (rounded := round_up(even, ROUND_ROWS)) <= longest else even
        if room >= math.prod(rows[axis + 1 :]):
            break
    return lengths


def _on_a_strip(
    task: Task, narrow: dict[Buffer, Buffer], lengths: dict[int, int], offsets: dict[int, Size]
) -> Task:
    """Whatever reads or writes a table does so at its own rows."""
    table = next(load for load in access.loads_in(task.nodes()) if load.buffer in narrow)
    axes: dict[Expr, Var] = {}
    moved: dict[Expr, Expr] = {}
    for axis, length in lengths.items():
        old = table.args[axis]
        assert isinstance(old, Var)
        axes[old] = ir.var(0, old.position, length, old.dtype)
        moved[old] = ir.apply("add", axes[old], offsets[axis])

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
