"""What the stages hand to each other: tasks, scheduled kernels and whole programs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from .. import ir
from . import Buffer, Expr, Load, Var, reductions
from .formula import Selection

# Operands of the tensor cores up to this wide are held whole. Wider ones are read in chunks.
HELD_WIDTH = 128
CHUNK = 64
# The tensor cores spread a row of their result over this many threads, two adjacent terms at a time.
LANES = 4
# A kernel whose rows are counted on the device has no more programs than this, and each takes several tiles.
MAX_LIMITED_PROGRAMS = 2**14


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def dense_buffer(name: str, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
    return Buffer(name, tuple(shape), dense_strides(shape), dtype)


def size_in_bytes(buffer: Buffer) -> int:
    return math.prod(buffer.shape) * buffer.dtype.itemsize


@dataclass(frozen=True)
class Task:
    """For every value of the axes, write each of `values` to the element that its target names.

    The actions "add" and "max" combine with what is there, in any order. "sort" and "sort_descending" take
    their value's whole buffer, and write the first positions in the stable order of its last axis. "select",
    "rank" and "judge" take the rows that start at their values, and "expm" the matrices. "append" lists the
    rows whose value is true. "compact" has one more value than targets, and writes only where that is true.
    """

    axes: tuple[Var, ...]
    targets: tuple[Load, ...]
    values: tuple[Expr, ...]
    action: str = "store"
    selection: Selection | None = None
    # If set, its schedule and so its bits must not depend on the other tasks.
    stays_alone: bool = False
    # Whether a later task compares its values.
    is_compared: bool = False

    @property
    def sorts(self) -> bool:
        return self.action.startswith("sort")

    def computing(self, values: Sequence[Expr]) -> Task:
        return replace(self, values=tuple(values))

    def nodes(self) -> list[Expr]:
        return ir.walk((*self.values, *self.targets))

    @property
    def computed(self) -> tuple[Expr, ...]:
        """The values, and the places too where those are a scatter's."""
        places = (index for target in self.targets for index in target.args if self.action != "store")
        return (*self.values, *places)

    def reads(self) -> set[Buffer]:
        return {node.buffer for node in ir.walk(self.computed) if isinstance(node, Load)}

    def writes(self) -> set[Buffer]:
        return {target.buffer for target in self.targets}

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(node.buffer for node in self.nodes() if isinstance(node, Load)))


def words_in(state: Sequence[Expr]) -> int:
    return sum(max(each.dtype.itemsize // 4, 1) for each in state)


# That of an axis whose length is read from memory. It is beyond any other's, so none is mistaken for it.
LISTED_POSITION = 64


class Limit(NamedTuple):
    """An axis whose length is read from memory. A kernel without that axis runs unless it is zero."""

    axis: Var
    length: Load
    # A shorter length that depends on other axes. Tiles that lie wholly beyond it are skipped.
    own_length: Load | None = None


@dataclass(frozen=True, eq=False)
class Strips:
    """Consecutive kernels that share one of these run in a loop, with these sizes taking these values."""

    offsets: tuple[ir.Size, ...]
    values: tuple[tuple[int, ...], ...]


# The number of a program's task, and the name under which one of its kernels was given a tile.
Origin = tuple[int, str]


@dataclass(frozen=True)
class Kernel:
    """A task with every decision made. Emitters only print it."""

    name: str
    task: Task
    # How many values of a variable are handled at once, in the order of the tile's dimensions.
    # Variables that are not listed take one value at a time.
    blocks: dict[Var, int]
    summary: str
    warps: int = 4
    unroll: dict[Var, int] = field(default_factory=dict)
    # In how many stages the loads of unrolled loops are pipelined.
    stages: int = 1
    # An output axis that each program walks in order, for a scan, and the part of it that it covers.
    sweep: tuple[Var, ir.Span] | None = None
    # The axis of the grid that numbers the parts of a split loop.
    split: Var | None = None
    # Why the tuned schedules that were not taken do not apply.
    notes: tuple[str, ...] = ()
    flush_denormals: bool = False
    # Whether the compiler may fuse multiplications into additions.
    fuses: bool = False
    has_float64: bool = True
    # Whether a product of float64 tiles is a loop of outer products.
    float64_in_steps: bool = False
    # Variables that no value has two of, and that take turns in the tile's last dimension.
    shared: frozenset[Var] = frozenset()
    # Variables that one block covers, so that they need no loop.
    whole: tuple[Var, ...] = ()
    # A variable whose lanes are reduced at every step, so that its states need no whole tile of registers.
    eager: Var | None = None
    # How many candidates a selection looks at in one step, or how many totals a scan looks back at.
    lanes: int = 1
    # A cap on a thread's registers, to let one more program share a processor.
    registers: int | None = None
    # What to ask a smaller tile for, if there can be one.
    origin: Origin | None = None
    limit: Limit | None = None
    strips: Strips | None = None
    # Zeroed memory through which the programs of a scan tell their totals to the later ones.
    relay: Buffer | None = None
    # For "compact", where the number of the result's rows is. The host reads it, to allocate the result.
    count: Load | None = None
    # If not set, adjacent elements go to adjacent threads.
    vectorises: bool = True
    # The ops that must take torch's scalar routines, to have the same bits wherever an element lies.
    unsteady: frozenset[str] = frozenset()
    # On a CPU, the variables whose blocks may be vector loops, and about how many cycles all programs take.
    in_lanes: frozenset[Var] = frozenset()
    cycles: float = 0

    def carried(self, scan: ir.Fold, state: Sequence[Expr]) -> list[Expr]:
        """A scan's state in the dtypes in which it passes from block to block."""
        return reductions.widened(state) if self.has_float64 and reductions.drifts(scan) else list(state)

    @property
    def grid_axes(self) -> list[Var]:
        return [axis for axis in self.task.axes if self.sweep is None or axis is not self.sweep[0]]

    @property
    def programs(self) -> int:
        tiles = math.prod(ceil_div(axis.extent, self.blocks.get(axis, 1)) for axis in self.grid_axes)
        return tiles if self.limit is None else min(tiles, MAX_LIMITED_PROGRAMS)


def sorting_kernel(task: Task) -> Kernel:
    return Kernel(task.action, task, {}, "Order a table of candidates with torch's stable sort.")


@dataclass(frozen=True)
class Program:
    inputs: tuple[Buffer, ...]
    scalars: tuple[ir.Param, ...]
    outputs: tuple[Buffer, ...]
    # What the program computes, before any scheduling.
    tasks: tuple[Task, ...]
    # Whether some scan is too large to store and is not read in order, which takes quadratic time.
    repeats_scans: bool
    # Scans that are too large to store, and so are made a strip at a time for each task that reads them.
    strip_tables: frozenset[Buffer] = frozenset()
    kernels: tuple[Kernel, ...] = ()

    def temporaries(self) -> list[Buffer]:
        written = (target.buffer for kernel in self.kernels for target in kernel.task.targets)
        return [buffer for buffer in dict.fromkeys(written) if buffer not in self.outputs]
