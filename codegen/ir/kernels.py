"""A kernel: a task with its tile, and with all else that its backend must be told."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, TypeVar

import torch

from .. import ir
from . import Buffer, Expr, Load, Var, reductions
from .sizes import ceil_div, next_power_of_two
from .tasks import Task

# Operands of the tensor cores up to this wide are held whole. Wider ones are read in chunks.
HELD_WIDTH = 128
CHUNK = 64
# The tensor cores spread a row of their result over this many threads, two adjacent terms at a time.
LANES = 4
# A kernel whose rows are counted on the device has no more programs than this, and each takes several tiles.
MAX_LIMITED_PROGRAMS = 2**14
# A scan of so many flags can count them in bytes: eight for each of 128 threads.
PACKED_FLAGS = 1024
# A search holds a row's flags in a tile as the bits of one word.
SEARCHED_FLAGS = 64
# So does a ranking, whose axis must have a whole tile.
RANKED_TERMS = 32
# A thread reads so many adjacent elements at once.
VECTOR = 4
# A pass of the sort of points merges so many runs.
MERGED_RUNS = 8
# A node of a tree of boxes has 2 to the power of so many children.
TREE_STEP = 2
# That of an axis whose length is read from memory. It is beyond any other's, so none is mistaken for it.
LISTED_POSITION = 64
# The shared memory of a program's own tables. Every card has it for several programs at once.
PRIVATE_BYTES = 2**15


def row_start(width: int, dtype: torch.dtype) -> ir.Size:
    """As an index, it lets the tensor cores read an input's rows of halves where they lie."""
    return ir.size(0, "row_start", dtype, width)


def tile_width(load: Load) -> int:
    """The length of the row of halves that it stands for, or 0 if it is one element."""
    widths = (at.owner for at in load.args if isinstance(at, ir.Size) and at.role == "row_start")
    return load.buffer.shape[-1] if load.buffer.tiles else next((x for x in widths if isinstance(x, int)), 0)


def padded_width(tile: Load) -> ir.Size:
    return ir.size(tile_width(tile), "padded_width", tile.args[-1].dtype, tile.buffer)


# A float32 score is added up in such chunks by every kernel, which gives it the same bits in all.
FLOAT32_CHUNK = 64


def chunks_of(width: int, is_float32: bool) -> tuple[int, ...]:
    """The powers of two in which the tensor cores take so many elements, as 64 and 16 for 80."""
    if is_float32:
        parts = (min(width - start, FLOAT32_CHUNK) for start in range(0, width, FLOAT32_CHUNK))
        return tuple(max(next_power_of_two(each), 16) for each in parts)
    whole = max(next_power_of_two(width), 16)
    rest = max(next_power_of_two(width - whole // 2), 16) if whole > 16 else whole
    return (whole // 2, rest) if rest < whole // 2 else (whole,)


def tile_number(axis: Var) -> Expr:
    return ir.apply("tile_number", ir.length(axis))


class Limit(NamedTuple):
    """An axis whose length is read from memory. A kernel without that axis runs unless it is zero."""

    axis: Var
    length: Load
    # A shorter length that depends on other axes. Tiles that lie wholly beyond it are skipped.
    own_length: Load | None = None


class Skipping(NamedTuple):
    """Which tiles of pairs a mask leaves. See `transform/masks.py`."""

    row_tile: Var
    term_tile: Var
    is_needed: Expr
    is_full: Expr
    inside: Mapping[Expr, Expr]


class Traversal(NamedTuple):
    """The loop of the folds visits the leaves that some row needs, in the tree of `transform/trees.py`.

    It starts at the last leaf that `precedes` the rows. Its steps are combined with that one's number by xor,
    which takes it through ever larger subtrees around it, and needs no stack. Within each it ascends, or
    else, under a batch vector, every leaf could win the ties of those before.
    """

    folds: tuple[ir.Fold, ...]
    leaf_terms: int
    width: ir.Size
    # A leaf, the level of the node around it, and how many nodes have been tested.
    leaf: Var
    level: Var
    tests: Var
    precedes: Expr
    # It reads the folds' states so far.
    is_needed: Expr
    # If set, whether a term has something to write or to add. Then for each target what, and at which index.
    written: tuple[Expr, ...] = ()

    @property
    def over(self) -> Var:
        return self.folds[0].var

    @property
    def counters(self) -> dict[str, Var]:
        return {"leaf": self.leaf, "level": self.level, "tests": self.tests}

    @property
    def roots(self) -> tuple[Expr, ...]:
        return self.precedes, self.is_needed, *self.written

    @property
    def steady(self) -> list[Expr]:
        """The largest values that can be computed before the loop."""
        moving: set[Expr] = {self.over, *self.counters.values(), *self.folds}
        for node in ir.walk(self.roots):
            if not moving.isdisjoint(node.args):
                moving.add(node)
        found = ir.walk(self.roots, lambda x: x.args if x in moving and x not in self.folds else ())
        return [node for node in found if node not in moving]

    @property
    def has_inner_loops(self) -> bool:
        """If so the folds take a leaf's state at each step, and else one term."""
        return any(
            self.over in x.span[0].free for fold in self.folds for x in ir.folds_in(ir.walk(fold.operands))
        )

    @property
    def span(self) -> ir.Span:
        """That of the current leaf."""
        first = ir.cast(self.leaf, self.over.dtype) * self.leaf_terms
        return (
            first,
            ir.apply("minimum", first + self.leaf_terms, ir.length(self.over)),
            ir.const(1, first.dtype),
        )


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

    # For readers. Nothing depends on it or on the summary.
    name: str
    task: Task
    # How many values of a variable are handled at once, in the order of the tile's dimensions.
    # Variables that are not listed take one value at a time.
    blocks: dict[Var, int]
    summary: str
    _: KW_ONLY
    unroll: dict[Var, int] = field(default_factory=dict)
    # Variables that one block covers, so that they need no loop.
    whole: tuple[Var, ...] = ()
    # An output axis that each program walks in order, for a scan, and the part of it that it covers.
    sweep: tuple[Var, ir.Span] | None = None
    # The axis of the grid that numbers the parts of a split loop.
    split: Var | None = None
    strips: Strips | None = None
    limit: Limit | None = None
    # For "compact", where the number of the result's rows is. The host reads it, to allocate the result.
    count: Load | None = None
    # If set, the kernel does nothing unless this flag, which is read from memory, is true.
    gate: Expr | None = None
    traversal: Traversal | None = None
    flush_denormals: bool = False
    has_float64: bool = True
    # The choice that it comes from, what `explain()` says of the other candidates, and its estimated time.
    origin: Origin | None = None
    notes: tuple[str, ...] = ()
    seconds: float = 0
    # The share of that time that is likely to be left where a mask skips tiles.
    density: float = 1

    def runs_if(self, is_local: bool) -> bool:
        """Given what its gate reads. That of a dense kernel is negated."""
        return self.gate is None or ir.is_op(self.gate, "not") != is_local

    def nodes(self) -> list[Expr]:
        task = self.task
        return (
            ir.walk((*task.values, *task.targets, *self.traversal.roots)) if self.traversal else task.nodes()
        )

    def scattered(self) -> list[tuple[Load, Expr]]:
        """What its traversal adds for a term, and where."""
        assert self.traversal is not None
        rest, stores = self.traversal.written[1:], []
        for target in self.task.targets:
            stop = 1 + len(target.args)
            stores.append((ir.load(target.buffer, rest[1:stop]), rest[0]))
            rest = rest[stop:]
        return stores

    def carried(self, scan: ir.Fold, state: Sequence[Expr]) -> list[Expr]:
        """A scan's state in the dtypes in which it passes from block to block."""
        return reductions.widened(state) if self.has_float64 and reductions.drifts(scan) else list(state)

    def read_parts(self, scan: ir.Fold, state: Sequence[Expr]) -> dict[Expr, Expr]:
        """The values for those of a scan's parts that are read, such as a `cummax`'s indices alone."""
        nodes = self.task.nodes()
        return {part: value for part, value in zip(ir.parts(scan), state, strict=True) if part in nodes}

    def steady(self, roots: Sequence[Expr]) -> list[Expr]:
        """The largest values under the roots that a program can compute before its sweep."""
        axes = set(self.grid_axes)
        return [x for x in ir.outermost(roots, lambda node: node.free <= axes) if not isinstance(x, ir.Fold)]

    @property
    def flag(self) -> Expr:
        """For "compact", the flag that it counts, without the guard on its place."""
        (count,) = ir.scans_in(ir.outermost(self.task.targets[0].args, lambda x: isinstance(x, ir.Fold)))
        return count.operands[0].args[0]

    @property
    def grid_axes(self) -> list[Var]:
        return [axis for axis in self.task.axes if self.sweep is None or axis is not self.sweep[0]]

    @property
    def programs(self) -> int:
        tiles = math.prod(ceil_div(axis.extent, self.blocks.get(axis, 1)) for axis in self.grid_axes)
        return tiles if self.limit is None else min(tiles, MAX_LIMITED_PROGRAMS)

    @property
    def workers(self) -> int:
        """How many can run side by side: programs, or on a GPU their warps."""
        return self.programs

    @property
    def scratch(self) -> set[Buffer]:
        """What it changes beside its targets."""
        return set()


@dataclass(frozen=True)
class Layout:
    """How a GPU kernel's values lie in its tile. `layouts.py` has the reasons."""

    # Variables that have no lane past the end of their axis, and loads for which such a lane is harmless.
    full: frozenset[Var] = frozenset()
    unmasked: frozenset[Load] = frozenset()
    # The arguments that are declared to be multiples of 16.
    aligned: frozenset[Buffer | ir.Size] = frozenset()
    # Variables whose lanes every state has, whether or not it depends on them.
    spanned: frozenset[Var] = frozenset()
    # Variables whose loops count in 64 bits, although they have 32.
    widened: frozenset[Var] = frozenset()
    # Loads that come before all loops, and those that come first in a loop inside the eager one.
    held: tuple[Load, ...] = ()
    leading: frozenset[Load] = frozenset()
    # Ordered sums whose result stays in the layout of their tree.
    kept_trees: frozenset[ir.Fold] = frozenset()
    # Scans that count flags in the bytes of one integer.
    packed_counts: frozenset[ir.Fold] = frozenset()
    # Scans whose total for a block is picked from its last lane, and not merged again.
    picked_totals: frozenset[ir.Fold] = frozenset()
    # Variables that walk down through memory, and so take each vector's lanes in reverse. With them, the
    # accesses that are thereby whole vectors.
    mirrored: frozenset[Var] = frozenset()
    descending: frozenset[Load] = frozenset()
    # In a kernel with runs, the accesses at which each thread takes its own elements.
    by_columns: frozenset[Load] = frozenset()


@dataclass(frozen=True, kw_only=True)
class GpuKernel(Kernel):
    warps: int = 4
    # In how many stages the loads of unrolled loops are pipelined.
    stages: int = 1
    # A cap on a thread's registers, to let one more program share a processor.
    registers: int | None = None
    # Whether the compiler may fuse multiplications into additions.
    fuses: bool = False
    # If set it never may, as where a best must not beat the bound of its box by a rounding.
    is_exact: bool = False
    # If not set, adjacent elements go to adjacent threads.
    vectorises: bool = True
    # Variables that no value has two of, and that take turns in the tile's last dimension.
    shared: frozenset[Var] = frozenset()
    # A variable whose lanes are reduced at every step, so that its states need no whole tile of registers.
    eager: Var | None = None
    # How many candidates a selection looks at in one step, or how many totals a scan looks back at.
    lanes: int = 1
    # If set, the tile's first dimension is so many runs of a scan's steps, and a thread has one run of one
    # column.
    runs: int = 0
    # Zeroed memory through which the programs of a scan tell their totals to the later ones.
    relay: Buffer | None = None
    # Whether a product of float64 tiles is a loop of outer products.
    float64_in_steps: bool = False
    layout: Layout = Layout()

    @property
    def volume(self) -> int:
        """The elements of its tile."""
        sides = (block for each, block in self.blocks.items() if each not in self.shared)
        return math.prod(sides) * max((self.blocks[each] for each in self.shared), default=1)

    def run_length(self, variable: Var) -> int:
        """It is 1 where the lanes are not dealt out in runs."""
        has_runs = self.runs and variable is next(iter(self.blocks))
        return self.blocks[variable] // self.runs if has_runs else 1

    @property
    def workers(self) -> int:
        return self.programs * self.warps

    @property
    def scratch(self) -> set[Buffer]:
        return set() if self.relay is None else {self.relay}


@dataclass(frozen=True, kw_only=True)
class RankingKernel(GpuKernel):
    """It walks tiles of terms by rows under a block mask, and each thread lists one row's best terms."""


class PrivateTable(NamedTuple):
    """A program's part of a scatter's result. Each lane of a warp goes to one of its copies."""

    # The result's axes whose index changes within a program, and the product of their lengths.
    axes: tuple[int, ...]
    places: int
    copies: int
    dtype: torch.dtype
    # Whether every term is 0 or 1.
    counts: bool


@dataclass(frozen=True, kw_only=True)
class BinningKernel(GpuKernel):
    """A scatter that has a table in shared memory for each of its targets."""

    tables: tuple[PrivateTable, ...]


@dataclass(frozen=True, kw_only=True)
class MatrixKernel(GpuKernel):
    """It walks tiles of rows by terms, whose products come from the tensor cores."""

    # Whether those add up the chunks of a long inner product too, although their rounding drifts.
    chains: bool = False


@dataclass(frozen=True, kw_only=True)
class DotKernel(GpuKernel):
    """Its blocks are those of the rows, of the columns, and of one step of each dot."""

    # Into how many float16 a quick dot's operand is split, and what it sets if their range is too short.
    pieces: int = 2
    alarm: Buffer | None = None

    @property
    def scratch(self) -> set[Buffer]:
        return set() if self.alarm is None else {self.alarm}


@dataclass(frozen=True, kw_only=True)
class AttentionKernel(DotKernel):
    """It holds a tile of rows and walks the terms. Scores and columns are whole in one step."""

    skipping: Skipping | None = None
    # If set, so many batches take each tile of rows in turn, so that the longest programs start first.
    # Those have the last rows if it `descends`.
    together: ir.Size | None = None
    descends: bool = False

    @property
    def grid_axes(self) -> list[Var]:
        return [axis for axis in self.task.axes if axis not in self.shared]


@dataclass(frozen=True, kw_only=True)
class BlasKernel(GpuKernel):
    # The variables of the batch, the rows, the terms and the columns, each from the outermost in memory.
    groups: tuple[tuple[Var, ...], ...]
    # Whether it adds to what its target holds.
    adds: bool = False


@dataclass(frozen=True, kw_only=True)
class SearchKernel(MatrixKernel):
    """It counts or lists true flags, and takes the direct formula for single pairs."""

    @property
    def flags(self) -> tuple[Expr, ...]:
        """Whether a pair is in doubt, its direct flag, and its flag by the tensor cores."""
        choices = ir.outermost(
            self.task.values[-1:], lambda x: ir.is_op(x, "where") and x.dtype == torch.bool
        )
        return choices[0].args


@dataclass(frozen=True, kw_only=True)
class CpuKernel(Kernel):
    # The variables whose blocks may be vector loops, and about how many cycles all programs take.
    in_lanes: frozenset[Var] = frozenset()
    cycles: float = 0
    # Values that get a loop over the lanes before the one that uses them, and targets that get one after.
    held: frozenset[Expr] = frozenset()
    # A variable whose folds each get a vector loop. In one loop, all their operands would take registers.
    apart: Var | None = None
    # For a target, the place to ask for as a program starts. For a read, the same at each step of its loop.
    prefetched: dict[Load, Load] = field(default_factory=dict)
    # For a variable in lanes, how many of them are taken at once. The last vector reaches back over the one
    # before, so none is left to scalar code. Variables that are not listed leave that to the compiler.
    vectors: dict[Var, int] = field(default_factory=dict)
    # If set, a scatter's programs come in groups of so many, and only those of one group share places.
    group: int = 0


@dataclass(frozen=True, kw_only=True)
class CpuAttentionKernel(CpuKernel):
    """Its blocks are those of the rows, which are in lanes, and of the terms."""

    columns: frozenset[Var]
    # How many terms or columns a product keeps in registers.
    height: int
    # Whether float32 tiles are added up in float64.
    widens: bool = False
    skipping: Skipping | None = None
    # If set, a tile of rows needs no term before the first of these, nor from the second on.
    reach: tuple[Expr, Expr] | None = None

    @property
    def grid_axes(self) -> list[Var]:
        """Programs that follow each other read the same terms."""
        return sorted((x for x in self.task.axes if x not in self.columns), key=self.blocks.__contains__)


@dataclass(frozen=True, kw_only=True)
class TorchKernel(Kernel):
    # The ops that must take torch's scalar routines, to have the same bits wherever an element lies.
    unsteady: frozenset[str] = frozenset()

    def dimension_of(self, variable: Var) -> int:
        """Variables of one level are never nested, so they share a dimension of the blocks."""
        return sorted({(x.level, x.position) for x in self.blocks}).index((variable.level, variable.position))


AnyKernel = TypeVar("AnyKernel", bound=Kernel)
