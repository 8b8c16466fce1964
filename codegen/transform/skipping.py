"""Narrows a kernel's loop, for each tile of rows, to the terms between the first and the last that count.

A kernel is scheduled as if it had no mask, and still evaluates it. Small tasks find each tile's ends before
it runs: among wide tiles of terms first, and then within those, so the search is nearly linear.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from .. import ir
from ..analysis import access, dots, loops
from ..analysis.identities import Identities
from ..ir import Const, Expr, Fold, Var
from ..ir.kernels import AnyKernel, CpuKernel, Kernel
from ..ir.reductions import State
from ..ir.sizes import ceil_div, next_power_of_two
from ..ir.tasks import Task, size_in_bytes
from . import temporaries
from .tables import elements
from .tile_bounds import TileBounds, Tiling, filling

SUMMARY = "It skips the tiles that a mask leaves out."


@dataclass(frozen=True)
class Limits:
    # With fewer terms in all, inner loops' included, the search would cost more than it can save.
    min_work: int = 2**29
    min_cpu_work: int = 2**24
    min_rows: int = 64
    min_terms: int = 512
    # Of the kernel's own time, the most that the search may take.
    most_share: float = 0.5
    # The least tile, which must hold whole runs of `runs.py`, and the most tiles that one level searches.
    row_block: int = 32
    term_block: int = 64
    fan_out: int = 512
    # For estimates, how many terms a row keeps under a band, which only the data can tell.
    band: int = 4096


class Reach(NamedTuple):
    """Outside a row's first and last tile of terms, those of the folds over the variable are identities."""

    bounds: Sequence[Task]
    searches: Sequence[Task]
    rows: Var
    over: Var
    ends: Sequence[Expr]
    width: int
    density: float

    def at(self, row: Expr) -> Reach:
        """For a kernel that picks its rows."""
        return self._replace(ends=ir.substitute(self.ends, self.rows, row))

    def narrowed(self, kernel: AnyKernel) -> AnyKernel:
        first, last = self.ends
        # The outer loop of a sum in two levels counts the same terms.
        outer = {fold for loop in loops.outer_loops(kernel.task.values) for fold in loop.folds}
        outer = {fold for fold in outer if self.over in (fold.var, *(x.var for x in _first_level(fold)))}
        is_swept = kernel.sweep is not None and kernel.sweep[0] is self.over
        fits = first.free <= {*kernel.grid_axes} and not self.width % kernel.blocks.get(self.over, 1)
        if not fits or not (outer or is_swept):
            return kernel
        if lanes := [ir.apply("lt", x, ir.length(x)) for x in kernel.blocks if x in first.free]:
            exists = ir.chained("and", lanes)  # the other lanes hold anything
            first = ir.apply("tile_min", ir.apply("where", exists, first, torch.iinfo(first.dtype).max))
            last = ir.apply("tile_max", ir.apply("where", exists, last, 0))

        def within(start: Expr, stop: Expr, step: Expr) -> ir.Span:
            own = first * self.width
            start = own if ir.is_const(start, 0) else ir.apply("maximum", start, own)
            return start, ir.apply("minimum", stop, (last + 1) * self.width), step

        def narrow(fold: Fold) -> State | None:
            is_outer = fold in outer
            return (
                ir.parts(ir.fold(fold.reduction, fold.var, fold.operands, within(*fold.span)))
                if is_outer
                else None
            )

        return replace(
            kernel,
            task=kernel.task.regrouped(narrow),
            sweep=(self.over, within(*kernel.sweep[1])) if kernel.sweep and is_swept else kernel.sweep,
            summary=f"{kernel.summary} {SUMMARY}",
            density=self.density,
        )


def _first_level(fold: Fold) -> list[Fold]:
    return [inner for inner in dots.folds_under(fold.operands) if inner.span[0] is fold.var]


def terms_of(task: Task) -> Var:
    """The axis along which a `nonzero` or a scatter takes a row's terms."""
    longest = sorted(task.axes, key=lambda axis: axis.extent)[-2:]
    return task.axes[-1] if task.action == "compact" else ir.ordered(longest)[-1]


def folds_of(task: Task) -> Sequence[Fold]:
    """Those of its longest loop, unless something needs every term. A scatter or `nonzero` is a sum."""
    if ir.scans_in(task.nodes()) or task.along or task.sides:
        return ()
    if task.action == "compact":
        return [ir.fold("sum", task.axes[-1], [ir.cast(task.values[-1], torch.int32)])]
    if task.action in ("add", "max"):  # onto zeros
        return [ir.fold("sum", terms_of(task), [value]) for value in task.values if task.axes]
    outer = loops.outer_loops(task.values)
    longest = [loop for loop in outer if all(loop.var.extent >= other.var.extent for other in outer)]
    return longest[0].folds if len(longest) == 1 and not longest[0].sparsity else ()


def _rows_of(folds: Sequence[Fold], whole: Sequence[Var] = ()) -> Var | None:
    """The longest axis, of those that each term is not read anew for."""
    over, loads = folds[0].var, access.loads_in(ir.walk(folds))
    axes = ir.ordered(frozenset.intersection(*(fold.free for fold in folds)).difference(whole))
    shared = [axis for axis in axes if not any({axis, over} <= load.free for load in loads)]
    return max([x for x in shared if x.extent >= 32] or axes, key=lambda axis: axis.extent, default=None)


def is_banded(task: Task, least: int = 0) -> bool:
    """Whether it has more than so many terms, of which a mask may leave each row only a few."""
    rows = _rows_of(folds) if (folds := folds_of(task)) else None
    return rows is not None and folds[0].var.extent > least and Identities(folds, rows).is_banded


def reach_of(folds: Sequence[Fold], kernel: Kernel, limits: Limits, room: int) -> Reach | None:
    """For a kernel that computes these folds, perhaps from packed operands. Tables may take `room` bytes."""
    rows = _rows_of(folds, kernel.whole) if folds else None
    if rows is None or rows not in kernel.grid_axes:
        return None
    over, least = folds[0].var, limits.min_cpu_work if isinstance(kernel, CpuKernel) else limits.min_work
    work = max(elements(fold.free | {fold.var}) for fold in ir.folds_in(ir.walk(folds)))
    # A panel's rows are one step of their axis, and the lanes.
    is_panel = isinstance(kernel, CpuKernel) and bool(kernel.whole)
    is_short = (rows.extent < limits.min_rows and not is_panel) or over.extent < limits.min_terms
    if work < least or is_short or over in kernel.whole:
        return None
    identities = Identities(ir.folds_in(ir.transform(folds, _unpacked)), rows)
    # A loop that most rows skip anyway is not worth a search that may only halve it.
    if identities.condition is None or not (folds[0].is_total or identities.is_banded):
        return None
    # An axis that some fold lacks would give it another shape.
    axes = frozenset(kernel.grid_axes).intersection(*(fold.free for fold in folds)) - {*kernel.whole}
    steady = identities.batch.union(*(mask.free for mask in identities.masks)) & axes - {rows}
    height = max(kernel.blocks.get(rows, 1), 1 if is_panel else limits.row_block)
    search = _Search(identities.condition, Tiling.of(rows, height, 0), steady)
    for level, width in enumerate(widths := _widths(over, kernel, search.reads_pairs(over), limits), 1):
        if not search.refine(Tiling.of(over, width, level)):
            return None
    bounds = search.bounds.tasks(search.conditions)
    if sum(size_in_bytes(buffer) for task in (*bounds, *search.tasks) for buffer in task.writes()) > room:
        return None
    ends = ir.substitute(search.ends, search.rows.tile, ir.apply("quotient", rows, height))
    density = min(limits.band / over.extent, 1) if identities.is_banded else 1
    return Reach(bounds, search.tasks, rows, over, ends, widths[-1], density)


def _unpacked(_: Expr, node: Expr) -> Expr:
    """Only a dot kernel can read an operand in pieces."""
    if not ir.is_op(node, "scaled_pieces"):
        return node
    return node.args[0] * ir.chained("add", [ir.cast(each, node.dtype) for each in node.args[1:]])


def _widths(over: Var, kernel: Kernel, reads_pairs: bool, limits: Limits) -> list[int]:
    """Of the tiles of terms on each level. Each level takes a pass over the mask's operands."""
    widths = [max(next_power_of_two(kernel.blocks.get(over, 1)), limits.term_block)]
    while not reads_pairs and (count := ceil_div(over.extent, widths[0])) > limits.fan_out:
        widths.insert(0, widths[0] * min(next_power_of_two(round(count**0.5)), limits.fan_out))
    return widths


class _Search:
    """The first and the last tile that each tile of rows needs. It takes at least one, for a finite shift."""

    def __init__(self, condition: Expr, rows: Tiling, steady: frozenset[Var]) -> None:
        self.rows, self.bounds = rows, TileBounds(steady)
        self._condition, self._axes = condition, [*ir.ordered(steady), rows.tile]
        self._wider: Tiling | None = None
        self.conditions: list[Expr] = []
        self.tasks: list[Task] = []
        self.ends: Sequence[Expr] = ()

    def reads_pairs(self, over: Var) -> bool:
        return any({self.rows.var, over} <= x.free for x in access.loads_in(ir.walk([self._condition])))

    def refine(self, terms: Tiling) -> bool:
        """Whether some tile may be left out."""
        (is_empty,) = self.bounds.throughout([self._condition], self.rows, terms)
        self.conditions.append(is_empty)
        dtype, count = terms.tile.dtype, terms.tile.extent
        final = ir.size(count - 1, "last_tile", dtype, terms.tile)
        ratio = self._wider.block // terms.block if self._wider else count
        step = ir.var(1, 0, ratio, dtype)
        starts = [end * ratio for end in self.ends] or [ir.const(0, dtype)] * 2
        ends = []
        # If no tile within a wider one is needed after all, the end lies beyond it.
        beyonds = ir.length(step), ir.const(-1, dtype)
        for name, start, beyond in zip(("min", "max"), starts, beyonds, strict=True):
            tile = ir.apply("minimum", start + step, final) if self._wider else step
            (skips,) = ir.substitute([is_empty], terms.tile, tile)
            ends.append(start + ir.reduced(name, step, ir.apply("where", skips, beyond, step)))
        first = ir.apply("minimum", ends[0], final)
        ends = [first, ir.apply("minimum", ir.apply("maximum", ends[1], first), final)]
        self.ends = [temporaries.slots_for(name, self._axes, [first])[0] for name in ("first", "last")]
        self.tasks.append(filling(self._axes, self.ends, ends))
        self._wider = terms
        return not isinstance(is_empty, Const)
