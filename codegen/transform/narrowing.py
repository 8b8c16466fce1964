"""Narrows tasks to one strip of their rows, and repeats their kernels for every strip."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from .. import ir
from ..ir import Buffer, Expr, Var
from ..ir.kernels import AnyKernel, Strips
from ..ir.sizes import ceil_div, round_up
from ..ir.tasks import Task, dense_buffer

# Strips of a multiple of so many rows fill whole tiles.
ROUND_ROWS = (1024, 128, 1)


def is_narrowed(task: Task) -> bool:
    return any(isinstance(node, ir.Size) and node.role == "first_row" for node in task.nodes())


def repeated(kernels: Iterable[AnyKernel], strips: Strips, changing: set[Buffer]) -> list[AnyKernel]:
    """Kernels that do the same for every strip, such as those that pack the terms, run once."""
    kernels = list(kernels)
    # What a scatter adds to is cleared for each strip, if it is cleared here at all.
    changing = changing.union(*(x.task.writes() if x.task.scatters else x.scratch for x in kernels))
    once, each_time = [], []
    for kernel in kernels:
        has_offset = not set(kernel.task.nodes()).isdisjoint(strips.offsets)
        if has_offset or kernel.limit or kernel.scratch or not changing.isdisjoint(kernel.task.buffers()):
            each_time.append(replace(kernel, strips=strips))
            changing |= kernel.task.writes()
        else:
            once.append(kernel)
    return once + each_time


class Narrowing:
    def __init__(self, rows: Sequence[int], room: int, dtype: torch.dtype) -> None:
        self.rows, self.lengths = rows, _lengths(rows, room)
        self.offsets = {axis: ir.size(0, "first_row", dtype, axis) for axis in self.lengths}

    @staticmethod
    def along(task: Task, axes: Sequence[Var], room: int) -> tuple[Narrowing, Task]:
        """For a task whose schedule makes a table of its own, with room for so many rows."""
        cut = Narrowing([axis.extent for axis in axes], room, axes[0].dtype)
        return cut, cut.narrowed(task, axes, {})

    def of_table(self, table: Buffer) -> Buffer:
        """Room for one strip of a table."""
        shape = [self.lengths.get(axis, length) for axis, length in enumerate(table.shape)]
        return dense_buffer(table.name, shape, table.dtype)

    @property
    def count(self) -> int:
        return math.prod(ceil_div(self.rows[axis], length) for axis, length in self.lengths.items())

    def narrowed(self, task: Task, rows: Sequence[Expr], narrow: dict[Buffer, Buffer]) -> Task:
        axes: dict[Expr, Var] = {}
        moved: dict[Expr, Expr] = {}
        for axis, length in self.lengths.items():
            old = rows[axis]
            assert isinstance(old, Var)
            axes[old] = ir.var(old.level, old.position, length, old.dtype)
            moved[old] = axes[old] + self.offsets[axis]

        def rewrite(old: Expr, node: Expr) -> Expr:
            if not isinstance(old, ir.Load) or old.buffer not in narrow:
                return moved.get(old, node)
            index = (axes.get(before, after) for before, after in zip(old.args, node.args, strict=True))
            return ir.load(narrow[old.buffer], index)

        narrowed = task.transformed_with_targets(rewrite)
        return replace(narrowed, axes=tuple(axes.get(axis, axis) for axis in task.axes))

    def repeated(self, kernels: Iterable[AnyKernel], changing: set[Buffer]) -> list[AnyKernel]:
        """The last strip reaches back, so that all have one size."""
        starts = (
            [min(start, self.rows[axis] - length) for start in range(0, self.rows[axis], length)]
            for axis, length in self.lengths.items()
        )
        return repeated(kernels, Strips((*self.offsets.values(),), (*itertools.product(*starts),)), changing)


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
