"""Estimates a GPU kernel's time, from its instructions by unit, its bytes, its launches and its code's size.

The constants are fitted to the times of `benchmarks/` on an H200. `python -m benchmarks.costs` compares them.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .. import ir
from ..analysis import access, affine, dots, loops
from ..analysis.loops import Loop
from ..ir import Apply, Expr, Fold, Load, Var, ops, ranges
from ..ir.kernels import LANES, DotKernel, GpuKernel, Kernel, tile_width
from ..ir.reductions import DOTS, REDUCTIONS
from ..ir.sizes import ceil_div, stored_elements
from ..ir.tasks import Task, size_in_bytes
from .architectures import Architecture

# Ordinary instructions and those of the special function unit. Ops that are not listed go by their row in the
# table: an operator, a function or a long one.
_INSTRUCTIONS = {
    **dict.fromkeys(("neg", "abs", "not"), (0, 0)),
    **dict.fromkeys(("floor", "ceil", "round", "trunc", "copysign", "fmin", "larger", "smaller"), (1, 0)),
    **dict.fromkeys(("rounded_add", "rounded_sub", "rounded_mul"), (1, 0)),
    **dict.fromkeys(("exp2", "fast_div", "fast_sqrt", "rsqrt"), (1, 1)),
    "fast_log1p": (9, 0),
    **dict.fromkeys(("exp", "div", "sqrt", "tanh", "quotient"), (8, 1)),
}
# Those that split an operand of a dot into its pieces.
_SPLITTING: dict[ir.ReductionName, int] = {"half_dot": 0, "quick_dot": 10, "dot": 8}
# What a processor does in a cycle, on every card: special functions, and bytes from the second-level cache.
SPECIAL_LANES, CACHE_BYTES = 16, 24
SECTOR_BYTES = 32
# In instructions: a load, and merging one state across a warp's lanes.
LOAD, ACROSS_LANES = 1.5, 15
# In a dot's kernel few warps are resident, so that instructions take this many times as long. A tile that is
# no operand changes its layout through shared memory, at so many instructions for each element.
BESIDE_DOTS, TILE_BESIDE_DOTS = 1.8, 4
# The shares of a data sheet's figures that kernels reach.
ISSUE_RATE, TENSOR_RATE, MEMORY_RATE = 0.85, 0.6, 0.85
# A processor hides its waits with so many independent steps of warps, of which one warp has up to so many.
BUSY_STEPS, MOST_IN_FLIGHT = 32, 8
# A thread's code beyond so many instructions is fetched again at every step.
CACHED_INSTRUCTIONS = 8192
# A long function has so many more in its code than it usually runs.
RARE_BRANCHES = 100
# The share of its tiles that run a loop which most skip.
RARE = 1 / 64
# The host's share of a repeated call.
CALL_SECONDS = 30e-6

Variables = frozenset[Var]


@dataclass(frozen=True)
class Work:
    # Instructions of all threads by unit: "plain", "special" and "float64". For "tensor", multiplications.
    # Those that are "unused" only take room in the code.
    instructions: Mapping[str, float] = field(default_factory=Counter)
    memory_bytes: float = 0
    cache_bytes: float = 0
    # How many independent steps its warps have at a time, and the instructions in a thread's code.
    steps: float = math.inf
    code: float = 0
    launches: int = 1

    def seconds(self, card: Architecture) -> float:
        """Units overlap, but for the tensor cores, whose results the others wait for."""
        count = self.instructions
        issued = count["plain"] / card.lanes * min(max(self.code / CACHED_INSTRUCTIONS, 1), 2)
        busiest = max(issued, count["special"] / SPECIAL_LANES, count["float64"] / card.float64_lanes)
        cycles = busiest / ISSUE_RATE + count["tensor"] / card.tensor_lanes / TENSOR_RATE
        computing = max(cycles, self.cache_bytes / CACHE_BYTES) / (card.processors * card.clock * 1e9)
        busy = max(computing, self.memory_bytes / (card.bandwidth * 1e12 * MEMORY_RATE))
        return self.launches * card.launch_seconds + busy * max(BUSY_STEPS * card.processors / self.steps, 1)


class Profile(NamedTuple):
    """What a task does, whatever its tile. Counts are for one value of the variables that they are under."""

    instructions: dict[Variables, Counter[str]]
    # With how far each variable moves them.
    accesses: dict[Load, dict[Var, int]]
    # How many values of each loop's variable are visited.
    lengths: dict[Var, float]
    memory_bytes: float
    # For each loop's variable, those of the loops around it.
    around: dict[Var, Variables]


def _instructions(nodes: Iterable[Expr]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in nodes:
        if not isinstance(node, Apply) or (
            node.dtype in affine.INDEX_DTYPES and affine.steps(node) is not None
        ):
            continue
        row = ops.OF_EXPRESSIONS.get(node.op)
        usual = (1, 0) if row is None or not row.triton else (30 if row.is_long else 20, 1)
        plain, special = _INSTRUCTIONS.get(node.op, usual)
        if node.args[-1].dtype == torch.float64:
            counts["float64"] += plain + 12 * special
        else:
            counts.update(plain=plain * max(node.dtype.itemsize // 4, 1), special=special)
            counts["unused"] += RARE_BRANCHES * bool(row and row.is_long)
    return counts


@functools.lru_cache(maxsize=256)
def _per_term(reduction: ir.ReductionName, dtypes: tuple[torch.dtype, ...]) -> Counter[str]:
    """To take in one term. Some reductions take several more cheaply."""
    states = [[ir.symbol(f"{term} {k}", dtype) for k, dtype in enumerate(dtypes)] for term in range(5)]
    counts = _instructions(ir.walk(REDUCTIONS[reduction].joined(states)))
    return Counter({unit: ceil_div(count, 4) for unit, count in counts.items()})


def _multiplications(product: Apply) -> int:
    """For each element. Operands are sums of halves, and the products of small ones are left out."""
    pieces = access.loads_in(product.args[-3:] if product.op != "inner_product" else product.args)
    if product.op == "inner_product":
        return tile_width(pieces[0]) * math.comb(len(pieces) // 2 + 1, 2)
    return math.comb(sum(piece.buffer.tiles for piece in pieces) + 1, 2)


def tensor_products(dot: Fold) -> int:
    """For how many products of halves one of its own counts."""
    return 16 if dot.dtype == torch.float64 else {"half_dot": 1, "quick_dot": 3, "dot": 6}[str(dot.reduction)]


@functools.lru_cache(maxsize=64)
def profile_of(task: Task) -> Profile:
    nodes = task.nodes()
    instructions: dict[Variables, Counter[str]] = defaultdict(Counter)
    products = {dot.operands[0]: dot for dot in dots.dots_in(nodes)}
    for node in nodes:
        if node in products:
            instructions[node.free]["tensor"] += tensor_products(products[node])
            for operand in node.args:
                instructions[operand.free]["plain"] += _SPLITTING[products[node].reduction] * (
                    node.dtype == torch.float32 and not ir.is_op(operand, "scaled_pieces")
                )
        elif isinstance(node, Apply) and node.op in ir.MATRIX_PRODUCTS:
            instructions[node.free]["tensor"] += _multiplications(node)
        elif isinstance(node, Apply):
            instructions[node.free].update(_instructions([node]))
        elif isinstance(node, Fold) and not ir.is_op(node.operands[0], "outer_product", "scaled_product"):
            terms = frozenset({node.var}).union(*(each.free for each in node.operands))
            if node.reduction not in ("sum", *DOTS) or not ir.is_op(
                node.operands[0], "mul"
            ):  # which is fused into it
                instructions[terms].update(_per_term(node.reduction, tuple(x.dtype for x in node.operands)))
    lengths = {x.var: x.var.extent / x.span[2].value for x in task.folds() if isinstance(x.span[2], ir.Const)}
    lengths |= {loop.var: loop.most_terms for loop in loops.outer_loops(task.values) if loop.sparsity}
    for fold in task.folds():
        is_rare = any(ir.is_op(node, "if_any") for node in ir.walk(fold.span))
        if is_rare and not ranges.sparsity_of(fold.span):
            lengths[fold.var] = fold.var.extent * RARE
    accesses = {load: access.strides_of(load, roughly=True) for load in access.loads_in(nodes)}
    touched: Counter[ir.Buffer] = Counter()
    for load in accesses:
        touched[load.buffer] += math.prod(each.extent for each in load.free) * _width(load)
    memory_bytes = sum(
        min(n, stored_elements(x.shape, x.strides)) * x.dtype.itemsize for x, n in touched.items()
    )
    around: dict[Var, Variables] = {}
    for fold in reversed(task.folds()):
        outer = [x for x in fold.free if 0 < x.level < fold.var.level]
        around[fold.var] = around.get(fold.var, frozenset()).union(outer, *(around.get(x, ()) for x in outer))
    return Profile(instructions, accesses, lengths, memory_bytes, around)


def _width(load: Load) -> int:
    """One load of the tensor cores' halves may stand for a whole row."""
    return 1 if load.buffer.tiles and load.args[-1].free else tile_width(load) or 1


class _Tiling:
    """How often a kernel's programs and threads meet the values of some variables."""

    def __init__(self, kernel: GpuKernel) -> None:
        self.kernel, self.profile, self.threads = kernel, profile_of(kernel.task), 32 * kernel.warps
        self.grid, self.volume = frozenset(kernel.grid_axes) - {kernel.split}, kernel.volume
        operands = [x for dot in dots.dots_in(kernel.task.folds()) for x in dots.operands_of(dot)]
        self.operands = {*operands, *(arg for each in operands for arg in each.args)}

    def tiles(self, variables: Variables) -> float:
        lengths, blocks = self.profile.lengths, self.kernel.blocks
        # What is in a loop is not hoisted out of those around it, unless one block covers it.
        stepped = (x for x in variables if x.extent > blocks.get(x, 1))
        variables = variables.union(*(self.profile.around.get(each, ()) for each in stepped))
        is_looped = any(each in lengths for each in variables)
        counted = self.grid | (variables - {self.kernel.split} if is_looped else variables)
        return math.prod(math.ceil(lengths.get(x, x.extent) / blocks.get(x, 1)) for x in counted)

    def elements(self, variables: Variables) -> int:
        return math.prod(self.kernel.blocks.get(each, 1) for each in variables)

    def per_thread(self, variables: Variables) -> float:
        """A thread's share of the tile is about as square as the tile."""
        if isinstance(self.kernel, DotKernel):
            # Four threads have a row, and each of them a quarter of the columns.
            rows, *others = self.kernel.blocks
            has_rows = rows in variables or len(variables.intersection(others)) > 1
            return max(self.elements(variables) / (self.threads if has_rows else LANES), 1)
        return max(self.volume / self.threads, 1) ** math.log(self.elements(variables), max(self.volume, 2))


def work_of(kernel: GpuKernel, parts: int = 1) -> Work:
    """`parts` is how many ways its loop is yet to be split."""
    tiling = _Tiling(kernel)
    loads, cache_bytes = _loads(tiling)
    counts: dict[str, float] = defaultdict(float, plain=loads + _merges_across_lanes(tiling))
    code = 0.0
    for variables, instructions in tiling.profile.instructions.items():
        met, copies = tiling.tiles(variables), tiling.per_thread(variables)
        unrolled = math.prod(kernel.unroll.get(x, 1) for x in variables)
        code += copies * unrolled * (instructions["plain"] + instructions["unused"])
        for unit, count in instructions.items():
            per_tile = tiling.elements(variables) if unit == "tensor" else copies * tiling.threads
            counts[unit] += count * met * per_tile
    if isinstance(kernel, DotKernel):
        counts.update((unit, counts[unit] * BESIDE_DOTS) for unit in ("plain", "special"))
    in_flight = min(max(tiling.volume / tiling.threads, *kernel.unroll.values(), 1), MOST_IN_FLIGHT)
    return Work(counts, tiling.profile.memory_bytes, cache_bytes, kernel.workers * parts * in_flight, code)


def _merges_across_lanes(tiling: _Tiling) -> float:
    kernel, states = tiling.kernel, 0.0
    for fold in kernel.task.folds():
        if fold.var in kernel.blocks and fold.reduction not in DOTS:
            met = tiling.tiles(fold.free | {fold.var} if fold.var is kernel.eager else fold.free)
            states += len(fold.operands) * met * tiling.per_thread(fold.free - {fold.var})
    return ACROSS_LANES * states * tiling.threads


def _loads(tiling: _Tiling) -> tuple[float, float]:
    """Their instructions, and the bytes that they take from the second-level cache."""
    kernel, instructions = tiling.kernel, 0.0
    moved: dict[tuple[ir.Buffer, Variables], float] = defaultdict(float)
    for load, strides in tiling.profile.accesses.items():
        # Where a thread unrolls two variables of an address, as over windows, diagonals share their loads.
        runs = [kernel.unroll[each] for each in strides if each in kernel.unroll]
        met = tiling.tiles(load.free) * (sum(runs) / math.prod(runs) if runs[1:] else 1)
        is_tile = tile_width(load) or (
            isinstance(kernel, DotKernel) and len(load.free & kernel.blocks.keys()) > 1
        )
        instructions += 0 if is_tile else LOAD * met * tiling.per_thread(load.free) * tiling.threads
        if isinstance(kernel, DotKernel) and is_tile and load not in tiling.operands:
            instructions += TILE_BESIDE_DOTS * met * tiling.elements(load.free)
        loaded, own = met * tiling.elements(load.free), load.dtype.itemsize * _width(load)
        if load in kernel.task.targets:
            loaded = min(loaded, size_in_bytes(load.buffer) / own)
        if runs[1:]:  # and the first-level cache serves most of those
            loaded /= SECTOR_BYTES
        # Lanes that are far apart take a sector each, but the loads of one row's fields share them.
        gaps = {each: abs(stride) * load.dtype.itemsize for each, stride in strides.items()}
        gap = min((gaps.get(each, SECTOR_BYTES) for each in load.free if each in kernel.blocks), default=0)
        total = moved[load.buffer, load.free] + loaded * max(min(gap, SECTOR_BYTES), own)
        moved[load.buffer, load.free] = min(total, loaded * gap) if gap > own else total
    return instructions, sum(moved.values())


def of_copy(task: Task) -> Work:
    """For a task that is bound by memory, before it has a tile."""
    return Work(memory_bytes=profile_of(task).memory_bytes)


def of_merge(kernel: GpuKernel, loop: Loop, parts: int) -> Work:
    outputs = math.prod(axis.extent for axis in kernel.grid_axes)
    return Work(memory_bytes=2 * parts * outputs * sum(state.dtype.itemsize for state in loop.states))


def of_call(kernels: Iterable[Kernel], threads: int = 1, is_local: bool = False) -> float:
    """A CPU's estimates are for one thread. Only the data can tell whether sorted points skip their tiles."""
    launches = ((x, len(x.strips.values) if x.strips else 1) for x in kernels if x.runs_if(is_local))
    return CALL_SECONDS + sum(x.seconds * x.density * n / min(threads, x.programs) for x, n in launches)


def readable_seconds(seconds: float) -> str:
    unit, scale = next((each for each in (("s", 1), ("ms", 1e-3)) if seconds >= each[1]), ("µs", 1e-6))
    return f"{float(f'{seconds / scale:.2g}'):g} {unit}"
