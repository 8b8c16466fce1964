"""Reductions over points of a few coordinates, of which only nearby pairs matter.

Both sides are sorted along a curve, and a tile of rows visits only the leaves of a tree of boxes that some
row needs. Whether that pays depends on the data. So the dense kernels are launched too, and a probe on the
device lets one of the two run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from .. import ir
from ..analysis import access, code_size, loops
from ..analysis.coordinates import Points, is_ranking, points_of, seeks_least
from ..analysis.identities import Identities
from ..ir import Expr, Fold, Var
from ..ir.formula import BestGroups
from ..ir.kernels import Kernel
from ..ir.reductions import MAX_RANKED, improving
from ..ir.tasks import Task, dense_buffer, size_in_bytes
from ..lower import rewrites
from ..transform import columns, compaction, curve, flushing, probes, pruning, temporaries, traversals
from ..transform.curve import Order
from ..transform.tables import elements, moved
from ..transform.trees import Tree
from . import costs
from .config import Candidate, Config, Refusal
from .planner import Answers, Context

MAX_COORDINATES, MAX_INNER_TERMS = 8, 64
# The bounds of a longer formula would take too long to compile.
MAX_NODES = 768
# A leaf's terms are written out in runs of up to so many, and of up to so many ops in all.
MAX_RUN, RUN_NODES = 8, 256
# A curve's tiles are no cubes, but so many times as wide.
RAGGEDNESS = 1.2
# For each pair beside the dense path, before that is planned. A list of the best adds as much for each place.
SLOWDOWN = 2
# Each row of a `nonzero` is sorted again, which pays up to this share of its terms.
MAX_LISTED_SHARE = 1 / 128
# Beside tables, the dense path may take so many times as long, or any time where they take this long.
MAX_LOSS, HOPELESS_SECONDS = 2, 20
SUMMARIES = {
    "probe": "Price a few rows by the share of a few terms that they need.",
    "decide": "Tell whether enough tiles could be skipped to pay for sorting the points.",
    "curve": "Find each point's place on a Hilbert curve through its coordinates.",
    "gather": "Store the terms in the order of the curve.",
    "enclose": "Find each operand's least and greatest value in each node on one level of the terms' tree.",
    "local": "Local: each tile of rows walks the tree, and skips the boxes whose terms {}.",
    "order_rows": "Put each row's pairs in torch's order, and write their coordinates.",
}


@dataclass(frozen=True)
class Limits:
    # With fewer pairs, the launches would take a good share of the dense time.
    min_pairs: float = 2**31
    min_cpu_pairs: float = 2**26
    # A list of the best has a slower dense path, and needs only this share of those.
    ranking_share: float = 1 / 64
    # Where most is skipped, the estimate must be so many times as quick as the dense path.
    min_gain: float = 1.5
    # A sum's leaves have twice as many, as its tests take longer and its terms less.
    leaf_terms: int = 16
    # If set, the probe allows this share of needed terms, or with 1 there is no probe.
    share: float | None = None


class Machine(NamedTuple):
    """What differs between the backends."""

    # The tiles of rows, with the best first.
    heights: Callable[[Problem], Sequence[int]]
    # A kernel with this name and summary, and with this variable in lanes.
    plain: Callable[[str, str, Task, Var], Kernel]
    # One that walks a tree, for a tile of rows, or that sorts each row's pairs.
    walking: Callable[[str, traversals.Traversed, float], Kernel]
    ordering: Callable[[str, Task], Kernel]
    sorting: Callable[[Order], tuple[Sequence[Kernel], Order]]
    # If such tiles visited all terms.
    seconds: Callable[[Task, Var, int, Context], float]
    # To sort and store a point. On the dense path, for a light pair and for each result of a `topk`.
    point_seconds: float
    pair_seconds: float
    kept_seconds: float
    # The probe's rows and terms.
    samples: tuple[int, int]


class Problem(NamedTuple):
    # It stores what its folds give. That of a `nonzero` counts.
    task: Task
    points: Points
    # False for the rows that need no result, if the task has such a flag.
    is_wanted: Expr | None
    leaf_terms: int

    @property
    def folds(self) -> Sequence[Fold]:
        return self.task.folds()

    def visited(self, share: float, height: int) -> float:
        """The share of all terms that a tile visits, if each of its rows needs this share."""
        rows, over, dimensions = self.points.rows, self.points.over, len(self.points.coordinates)
        sides = (x ** (1 / dimensions) for x in (min(height / rows.extent, 1), self.leaf_terms / over.extent))
        return float((share ** (1 / dimensions) + RAGGEDNESS * sum(sides)) ** dimensions)


def _problem(task: Task, machine: Machine, context: Context) -> Problem | Refusal | None:
    """None for a task that is small, or has no points."""
    task, limits = _counting(task) if task.action == "compact" else task, context.limits(Limits)
    outer = loops.outer_loops(task.values)
    if len(outer) != 1 or not task.axes or ir.scans_in(task.nodes()):
        return None
    folds, over, (start, stop, _) = outer[0].folds, outer[0].var, outer[0].span
    is_wanted, stop = stop.args if ir.is_op(stop, "if_any") else (None, stop)
    least = limits.min_cpu_pairs if context.target.backend == "c" else limits.min_pairs
    axes = frozenset.intersection(*(fold.free for fold in folds))
    is_large = elements(axes | {over}) >= least * (limits.ranking_share if outer[0].lists_groups else 1)
    is_plain = (start, stop) == ir.whole(over)[:2] and not over.order and over.extent < MAX_RANKED
    if not (is_large and is_plain and all(map(pruning.grounds, folds))):
        return None
    loads = access.loads_in(ir.walk(folds))
    shared = [x for x in ir.ordered(axes) if not any(_is_read_per_pair(each, x, over) for each in loads)]
    rows = max(shared, key=lambda axis: axis.extent, default=None)
    if rows is None or (points := points_of(folds, rows)) is None:
        return None
    # As a gradient has for the columns of a product.
    if not any(x.reduction == "ordered_sum" for x in task.folds()):
        task = rewrites.unroll_short_folds(task, fuse=True, longest=min(MAX_INNER_TERMS, over.extent - 1))
    if len(task.folds()) > len(folds):
        return Refusal(f"each pair has a loop of more than {MAX_INNER_TERMS} steps")
    leaf_terms = limits.leaf_terms * (1 if all(map(is_ranking, folds)) else 2)
    problem = Problem(_with_columns_shared(task, points), points, is_wanted, leaf_terms)
    return _obstacle(problem, machine, context) or problem


def _is_read_per_pair(load: ir.Load, rows: Var, over: Var) -> bool:
    return {rows, over} <= load.free and not access.strides_of(load, roughly=True).keys().isdisjoint(
        {rows, over}
    )


def _counting(task: Task) -> Task:
    *rows, last = task.axes
    over = ir.var(1, 0, last.extent, last.dtype)
    count = ir.reduced("sum", over, ir.cast(moved(task.values[-1:], {last: over})[0], torch.int32))
    return temporaries.storing(
        rows, {temporaries.slots_for("counts", rows, [count])[0]: count} if rows else {}
    )


def _with_columns_shared(task: Task, points: Points) -> Task:
    loop = loops.outer_loops(task.values)[0]
    found = columns.shared(task, loop, points.rows)
    sorted_by = (x for each in (*points.coordinates, points.label or ()) for x in each)
    if found is None or any(found[0] in each.free for each in sorted_by):
        return task
    return columns.unrolled(task, loop, points.rows)[0]


def _obstacle(problem: Problem, machine: Machine, context: Context) -> Refusal | None:
    (rows, over, coordinates, label), limits = problem.points, context.limits(Limits)
    if len(coordinates) > MAX_COORDINATES:
        return Refusal(f"its points have more than {MAX_COORDINATES} coordinates")
    if len(ir.dependents([x for fold in problem.folds for x in fold.operands], over)) > MAX_NODES:
        return Refusal("its formula is too long")
    # A row's times, in those of a light pair.
    kept = sum(len(fold.operands) // 2 for fold in problem.folds if isinstance(fold.reduction, BestGroups))
    visited = problem.visited(0, max(machine.heights(problem)[0], 16)) * over.extent
    sorting = (1 + over.extent / rows.extent) * machine.point_seconds / machine.pair_seconds
    dense = over.extent + kept * machine.kept_seconds / machine.pair_seconds
    if limits.min_gain * (sorting + min(visited, over.extent) * SLOWDOWN * max(kept, 1)) > dense:
        return Refusal(f"its points are too few for {len(coordinates)} coordinates")
    if kept and label is None:
        best = [ir.fold("min" if seeks_least(x) else "max", over, x.operands[:1]) for x in problem.folds]
        if Identities(best, rows).is_banded:
            return Refusal("a mask leaves each row a band")
    return None


def schedule(machine: Machine, task: Task, context: Context) -> Answers:
    if context.role or context.is_redo or context.in_strip or context.is_dense or context.selection:
        return
    problem = _problem(task, machine, context)
    if not isinstance(problem, Problem):
        yield from filter(None, [problem])
        return
    heights = machine.heights(problem)
    if (needed := _bytes(problem)) > 3 * context.data_bytes + context.target.workspace * 3 // 4:
        yield Refusal(f"its sorted copies would take {needed >> 20} MiB")
        return
    for height in heights:
        smaller = Config("local", (height // 2,)) if height // 2 in heights else None
        apply = partial(_Kernels(machine, problem, height, context).of, task)
        yield Candidate(
            Config("local", (height,)), _seconds(machine, problem, height, context), apply, smaller, True
        )


def is_worth_risking(own: Sequence[Kernel], tabled: Sequence[Kernel]) -> bool:
    """Whether to take a program that may skip tiles over one with tables, which is quicker if it cannot."""
    dense, rival = costs.of_call(replace(each, density=1) for each in own), costs.of_call(tabled)
    return costs.of_call(own) < rival and (dense < MAX_LOSS * rival or rival > HOPELESS_SECONDS)


def _bytes(problem: Problem) -> int:
    """Each side's keys and positions, twice over for the sort, and the records with half as much in boxes."""
    (rows, over, *_), operands = problem.points, [x for fold in problem.folds for x in fold.operands]
    orders = [curve.unsorted(problem.points, side)[1] for side in (rows, over)]
    packing, _ = Tree(over, orders[1], problem.leaf_terms).records(operands, rows)
    return (
        2 * sum(size_in_bytes(x.buffer) for each in orders for x in each)
        + 3 * sum(size_in_bytes(x) for each in packing for x in each.writes()) // 2
    )


def _seconds(machine: Machine, problem: Problem, height: int, context: Context) -> float:
    """If a row needs as many terms as a few leaves have."""
    share = problem.visited(4 * problem.leaf_terms / problem.points.over.extent, height)
    return min(share, 1) * machine.seconds(problem.task, problem.points.rows, height, context)


@dataclass(frozen=True)
class _Kernels:
    machine: Machine
    problem: Problem
    height: int
    context: Context

    def of(self, task: Task) -> Iterator[Kernel]:
        """The dense ones come first, so that they do not wait for the launches of the others."""
        local = list(self._listing(task) if task.action == "compact" else self._reducing())
        if improving(self.problem.folds) is not None or self.context.limits(Limits).share == 1:
            yield from local
            return
        dense = list(self.context.plan(task, is_dense=True))
        prices = self._prices(sum(kernel.seconds for kernel in dense), task.action == "compact")
        if prices is None:
            yield from dense
            return
        wanted = yield from self._is_any_wanted()
        *tasks, pays = probes.probing(
            self.problem.folds, self.problem.points, prices, self.machine.samples, wanted
        )
        for name, each in zip(("probe", "decide"), tasks, strict=True):
            yield self._plain(name, each, next(x.var for x in each.folds() if x.var.level == 1))
        dense = [replace(kernel, gate=~pays, density=0) for kernel in dense]
        local = [replace(kernel, gate=pays) for kernel in local]
        if task.action != "compact":
            yield from (*dense, *local)
            return
        # The host reads one count, and all kernels that write the result follow that.
        assert dense[-1].count is not None and local[-2].count is not None
        total = ir.load(dense_buffer("pairs", [1], torch.int64), [ir.const(0, torch.int64)])
        choosing = Task((), (total,), (ir.apply("where", pays, local[-2].count, dense[-1].count),))
        yield from (*dense[:-1], *local[:-2], *self.context.plan(choosing, "total"))
        yield from (replace(dense[-1], count=total), replace(local[-2], count=None), local[-1])

    def _plain(self, name: str, task: Task, lanes: Var | None = None) -> Kernel:
        return self.machine.plain(name, SUMMARIES[name], task, lanes or task.axes[-1])

    def _prices(self, dense_seconds: float, lists: bool) -> probes.Prices | None:
        """None if the dense path is quicker whatever the data."""
        machine, problem, limits = self.machine, self.problem, self.context.limits(Limits)
        (rows, over, coordinates, _), dimensions = problem.points, len(problem.points.coordinates)
        side = min(RAGGEDNESS * 3 * (problem.leaf_terms / over.extent) ** (1 / dimensions), 1)
        if limits.share is not None:
            return probes.Prices(0, 1 / limits.share, side)
        slowdown = max(machine.seconds(problem.task, rows, self.height, self.context) / dense_seconds, 1)
        batch = elements(frozenset().union(*(x.free for x in coordinates[0])) - {rows, over})
        sorting = batch * (rows.extent + over.extent) * machine.point_seconds / dense_seconds
        least = problem.visited(0, self.height)
        if (room := (1 - sorting) / slowdown) <= least:
            return None
        # The probe's boxes are as large as leaves already.
        share = (
            room ** (1 / dimensions) - RAGGEDNESS * min(self.height / rows.extent, 1) ** (1 / dimensions)
        ) ** dimensions
        fixed = sorting + least * slowdown
        return probes.Prices(
            fixed * over.extent, (1 - fixed) / (min(share, MAX_LISTED_SHARE) if lists else share), side
        )

    def _is_any_wanted(self) -> Generator[Kernel, None, Expr | None]:
        """Where no row needs a result, the dense path skips its loop, and sorts nothing."""
        if (flag := self.problem.is_wanted) is None or not flag.free:
            return flag
        axes = ir.ordered(flag.free)
        places = {axis: ir.var(level, 0, axis.extent, axis.dtype) for level, axis in enumerate(axes, 1)}
        (found,) = moved([ir.cast(flag, torch.int32)], places)
        for over in reversed(places.values()):
            found = ir.reduced("max", over, found)
        slot = ir.load(dense_buffer("is_wanted", (), torch.int32), ())
        yield from self.context.plan(Task((), (slot,), (found,)), is_dense=True)
        return ir.apply("ne", slot, 0)

    def _sorted(self) -> tuple[list[Kernel], Order, Tree]:
        points, kernels, orders = self.problem.points, [], []
        for side in (points.over, points.rows):
            task, order = curve.unsorted(points, side)
            sorting, order = self.machine.sorting(order)
            kernels += [self._plain("curve", task), *sorting]
            orders.append(order)
        return kernels, orders[1], Tree(points.over, orders[0], self.problem.leaf_terms)

    def _traversed(
        self, task: Task, order: Order, tree: Tree, listed: Sequence[Expr] = ()
    ) -> traversals.Traversed:
        body = ir.dependents([x for fold in task.folds() for x in fold.operands], tree.over)
        run = min(
            MAX_RUN,
            tree.leaf_terms,
            code_size.most_copies(body),
            2 ** int(math.log2(max(RUN_NODES // len(body), 1))),
        )
        return traversals.traversed(task, self.problem.points.rows, order, tree, self.height, run, listed)

    def _walking(self, found: traversals.Traversed) -> Iterator[Kernel]:
        yield from (self._plain("gather", each) for each in found.packing)
        yield from (self._plain("enclose", level) for level in found.levels)
        grounds = ", or that ".join(dict.fromkeys(filter(None, map(pruning.grounds, self.problem.folds))))
        seconds = _seconds(self.machine, self.problem, self.height, self.context)
        kernel = self.machine.walking(SUMMARIES["local"].format(grounds), found, seconds)
        yield flushing.where_harmless(kernel)

    def _reducing(self) -> Iterator[Kernel]:
        kernels, order, tree = self._sorted()
        yield from (*kernels, *self._walking(self._traversed(self.problem.task, order, tree)))

    def _listing(self, task: Task) -> Iterator[Kernel]:
        """Count, scan the counts, list each row's terms in the result's last column, and sort them."""
        kernels, order, tree = self._sorted()
        counting, (fold,) = self.problem.task, self.problem.folds
        scanning, start, total = compaction.offsets(counting.targets[0], counting.axes)
        first = start + total * (len(task.targets) - 1)
        listed = (
            first + ir.cast(ir.part(fold, 0), torch.int64),
            ir.cast(tree.over, torch.int64),
            fold.operands[0].args[0],
        )
        found = self._traversed(counting, order, tree, listed)
        counter = found._replace(traversal=found.traversal._replace(listed=()))
        yield from (*kernels, *self._walking(counter), *self.context.plan(scanning))
        writing = replace(found.task, targets=task.targets[-1:], action="list")
        *_, writer = self._walking(found._replace(task=writing))
        yield replace(writer, count=total)
        position = ir.symbol("position", task.axes[-1].dtype)
        values = start, counting.targets[0], total, *ir.substitute(task.values[:-1], task.axes[-1], position)
        yield self.machine.ordering(
            SUMMARIES["order_rows"], Task(counting.axes, task.targets, values, "order_rows")
        )
