"""Which tasks may skip far tiles, and what each backend supplies for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ... import ir
from ...analysis import access, loops
from ...analysis.coordinates import Points, is_ranking, points_of, seeks_least
from ...analysis.identities import Identities
from ...ir import Expr, Fold, Var
from ...ir.formula import BestGroups
from ...ir.kernels import Kernel
from ...ir.reductions import MAX_RANKED
from ...ir.tasks import Task, size_in_bytes
from ...lower import rewrites
from ...transform import columns, curve, pruning, temporaries, traversals
from ...transform.curve import Order
from ...transform.skipping import terms_of
from ...transform.tables import elements, moved
from ...transform.trees import Tree
from ..config import Refusal
from ..planner import Context

MAX_COORDINATES, MAX_INNER_TERMS = 8, 64
# The bounds of a longer formula would take too long to compile.
MAX_NODES = 768
# A curve's tiles are no cubes, but so many times as wide.
RAGGEDNESS = 1.2
# For each pair beside the dense path, before that is planned. A list of the best adds as much for each place.
SLOWDOWN = 2
# The tests of boxes take up to so much, beside the terms.
WITH_TESTS = 1.5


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
    # A kernel with this name and summary. Its last axis is in lanes, or for `reducing` its loops are.
    mapping: Callable[[str, str, Task], Kernel]
    reducing: Callable[[str, str, Task], Kernel]
    # One that walks a tree, for a tile of rows, or that sorts each row's pairs.
    walking: Callable[[str, traversals.Traversed, float], Kernel]
    # The kernels for a walk that scatters, given the task that visits all pairs.
    scattering: Callable[[Any, Context, Task], Iterable[Kernel]]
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
    # What a visited pair of a scatter takes beyond the dense kernel's, whose table is in shared memory.
    scatter_seconds: float = 0


class Problem(NamedTuple):
    # It stores what its folds give. That of a `nonzero` or a scatter counts.
    task: Task
    points: Points
    # False for the rows that need no result, if the task has such a flag.
    is_wanted: Expr | None
    leaf_terms: int

    @property
    def folds(self) -> Sequence[Fold]:
        return self.task.folds()

    @property
    def operands(self) -> list[Expr]:
        return [operand for fold in self.folds for operand in fold.operands]

    def side(self, count: int, of: Var) -> float:
        """That of so many adjacent rows or terms, as a share of their cloud's."""
        return float(RAGGEDNESS * min(count / of.extent, 1) ** (1 / len(self.points.coordinates)))

    def visited(self, share: float, height: int) -> float:
        """The share of all terms that a tile visits, if each of its rows needs this share."""
        dimensions = len(self.points.coordinates)
        sides = self.side(height, self.points.rows) + self.side(self.leaf_terms, self.points.over)
        return float((share ** (1 / dimensions) + sides) ** dimensions)


def problem_of(task: Task, machine: Machine, context: Context) -> Problem | Refusal | None:
    """None for a task that is small, or has no points."""
    limits, counts = context.limits(Limits), task.action != "store"
    if len(task.axes) <= counts or task.action not in ("store", "add", "compact"):
        return None
    if any(isinstance(x, Fold) for x in ir.walk(task.targets)):
        return None
    if any(ir.is_op(x, *ir.ops.BITCASTS) for x in task.nodes()):  # which no box bounds
        return None
    task = _counting(task) if counts else task
    outer = loops.outer_loops(task.values)
    if len(outer) != 1 or ir.scans_in(task.nodes()):
        return None
    folds, over, (start, stop, _) = outer[0].folds, outer[0].var, outer[0].span
    is_wanted, stop = stop.args if ir.is_op(stop, "if_any") else (None, stop)
    least = limits.min_cpu_pairs if context.target.backend == "c" else limits.min_pairs
    axes = frozenset.intersection(*(fold.free for fold in folds))
    is_large = elements(axes | {over}) >= least * (limits.ranking_share if outer[0].lists_groups else 1)
    is_plain = (start, stop) == ir.whole(over)[:2] and not over.order and over.extent < MAX_RANKED
    if not (is_large and is_plain and all(map(pruning.grounds, folds))):
        return None
    body = ir.dependents(outer[0].operands, over)
    shared = [x for x in ir.ordered(axes) if not access.reads_pairs(body, x, over)]
    rows = max(shared, key=lambda axis: axis.extent, default=None)
    if rows is None or (points := points_of(folds, rows)) is None:
        return None
    # As a gradient has for the columns of a product.
    if not counts and not any(x.reduction == "ordered_sum" for x in task.folds()):
        task = rewrites.unroll_short_folds(task, fuse=True, longest=min(MAX_INNER_TERMS, over.extent - 1))
    if len(task.folds()) > len(folds):
        return Refusal("it has a long inner loop")
    leaf_terms = limits.leaf_terms * (1 if all(map(is_ranking, folds)) else 2)
    problem = Problem(task if counts else _with_columns_shared(task, points), points, is_wanted, leaf_terms)
    return _obstacle(problem, machine, context) or problem


def _counting(task: Task) -> Task:
    """The terms that a `nonzero` lists, or with which a scatter changes something."""
    terms, lists = terms_of(task), task.action == "compact"
    counts = task.values[-1] if lists else ir.chained("or", [ir.apply("ne", x, 0) for x in task.values])
    rows, over = [x for x in task.axes if x is not terms], ir.var(1, 0, terms.extent, terms.dtype)
    (flag,) = moved([counts], {terms: over})
    count = ir.reduced("sum", over, ir.cast(flag, torch.int32))
    return temporaries.storing(rows, dict.fromkeys(temporaries.slots_for("counts", rows, [count]), count))


def _with_columns_shared(task: Task, points: Points) -> Task:
    """Not those that the order depends on."""
    sorted_by = frozenset().union(
        *(x.free for each in (*points.coordinates, points.label or ()) for x in each)
    )
    loop = loops.outer_loops(task.values)[0]
    found = columns.shared(task, loop, points.rows)
    if found is None or found[0] in sorted_by:
        return task
    shared, _ = columns.unrolled(task, loop, points.rows)
    if sorted_by <= {*shared.axes, points.over}:
        return shared
    return columns.unrolled(task, loop, points.rows, most=found[1])[0]  # so no second axis has room


def _obstacle(problem: Problem, machine: Machine, context: Context) -> Refusal | None:
    (rows, over, coordinates, label), limits = problem.points, context.limits(Limits)
    if len(coordinates) > MAX_COORDINATES:
        return Refusal(f"its points have more than {MAX_COORDINATES} coordinates")
    if len(ir.dependents(problem.operands, over)) > MAX_NODES:
        return Refusal("its formula is too long")
    # A row's times, in those of a light pair.
    kept = sum(len(fold.operands) // 2 for fold in problem.folds if isinstance(fold.reduction, BestGroups))
    visited = problem.visited(0, max(machine.heights(problem)[0], 16)) * over.extent
    sorting = (1 + over.extent / rows.extent) * machine.point_seconds / machine.pair_seconds
    dense = over.extent + kept * machine.kept_seconds / machine.pair_seconds
    if limits.min_gain * (sorting + min(visited, over.extent) * SLOWDOWN * max(kept, 1)) > dense:
        return Refusal(f"its points are too few for {len(coordinates)} coordinates")
    if not _has_room(problem, context):
        return Refusal("its sorted copies would take too much memory")
    if kept and label is None:
        best = [ir.fold("min" if seeks_least(x) else "max", over, x.operands[:1]) for x in problem.folds]
        if Identities(best, rows).is_banded:
            return Refusal("a mask leaves each row a band")
    return None


def _has_room(problem: Problem, context: Context) -> bool:
    """The sort takes the keys and positions twice over, and the boxes take up to half the records' bytes."""
    rows, over, *_ = problem.points
    orders = [curve.unsorted(problem.points, side)[1] for side in (rows, over)]
    packing, _ = Tree(over, orders[1], problem.leaf_terms).records(problem.operands, rows)
    keys, records = (
        [x.buffer for each in orders for x in each],
        [x for each in packing for x in each.writes()],
    )
    needed = 2 * sum(map(size_in_bytes, keys)) + 1.5 * sum(map(size_in_bytes, records))
    is_addressable = all(2 * math.prod(x.shape) < torch.iinfo(over.dtype).max for x in (*keys, *records))
    return is_addressable and needed <= 3 * context.data_bytes + context.target.workspace * 3 // 4
