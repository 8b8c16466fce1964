"""Offers the sorted kernels to the planner, beside the dense ones and a probe that chooses on the device."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from ... import ir
from ...ir import Expr
from ...ir.kernels import Kernel
from ...ir.reductions import improving
from ...ir.tasks import Task, dense_buffer
from ...transform import probes
from ...transform.tables import elements, moved
from .. import costs
from ..config import Candidate, Config
from ..planner import Answers, Context
from .kernels import Sorted
from .problems import Limits, Machine, Problem, problem_of

# Each row of a `nonzero` is sorted again, which pays up to this share of its terms.
MAX_LISTED_SHARE = 1 / 128
# A cloud is about so many times as wide as the least of the gaps that the probe measures.
GAPS_ACROSS = 3
# Beside tables, the dense path may take so many times as long, or any time where they take this long.
MAX_LOSS, HOPELESS_SECONDS = 2, 20
_PROBING = {
    "probe": "Price a few rows by the share of a few terms that they need.",
    "decide": "Tell whether enough tiles could be skipped to pay for sorting the points.",
}


def schedule(machine: Machine, task: Task, context: Context) -> Answers:
    if context.role or context.is_redo or context.in_strip or context.is_dense or context.selection:
        return
    problem = problem_of(task, machine, context)
    if not isinstance(problem, Problem):
        yield from filter(None, [problem])
        return
    rows, over, *_ = problem.points
    for height in machine.heights(problem):
        # Only the data can tell. Say that a row needs the terms of a few leaves.
        share = min(problem.visited(4 * problem.leaf_terms / over.extent, height), 1)
        seconds = share * machine.seconds(problem.task, rows, height, context)
        apply = partial(_kernels, task, Sorted(machine, problem, height, seconds), context)
        yield Candidate(Config("local", (height,)), seconds, apply, binds=True)


def is_worth_risking(own: Sequence[Kernel], tabled: Sequence[Kernel]) -> bool:
    """Whether to take a program that may skip tiles over one with tables, which is quicker if it cannot."""
    dense, rival = costs.of_call(own), costs.of_call(tabled)
    return costs.of_call(own, is_local=True) < rival and (
        dense < MAX_LOSS * rival or rival > HOPELESS_SECONDS
    )


def _kernels(task: Task, path: Sorted, context: Context) -> Iterator[Kernel]:
    """The dense ones come first, so that they do not wait for the launches of the others."""
    problem, lists = path.problem, task.action == "compact"
    adds = task.action == "add"
    local = list(
        path.listing(task, context) if lists else path.scattering(task, context) if adds else path.reducing()
    )
    # A `topk` has other tasks on the dense path, and is slow there whatever the data.
    if improving(problem.folds) is not None or context.limits(Limits).share == 1:
        yield from local
        return
    dense = list(context.plan(task, is_dense=True))
    if (prices := _prices(path, sum(kernel.seconds for kernel in dense), task.action, context)) is None:
        yield from dense
        return
    wanted = yield from _is_any_wanted(problem.is_wanted, context)
    *tasks, pays = probes.probing(problem.folds, problem.points, prices, path.machine.samples, wanted)
    yield from map(path.machine.reducing, _PROBING, _PROBING.values(), tasks)
    dense = [replace(kernel, gate=~pays) for kernel in dense]
    local = [replace(kernel, gate=pays) for kernel in local]
    if not lists:
        yield from (*dense, *local)
        return
    # The host reads one count, and all kernels that write the result follow that.
    assert dense[-1].count is not None and local[-2].count is not None
    total = ir.load(dense_buffer("pairs", [1], torch.int64), [ir.const(0, torch.int64)])
    choosing = Task((), (total,), (ir.apply("where", pays, local[-2].count, dense[-1].count),))
    yield from (*dense[:-1], *local[:-2], *context.plan(choosing, "total"))
    yield from (replace(dense[-1], count=total), replace(local[-2], count=None), local[-1])


def _prices(path: Sorted, dense_seconds: float, action: str, context: Context) -> probes.Prices | None:
    """None if the dense path is quicker whatever the data."""
    machine, problem, height = path.machine, path.problem, path.height
    (rows, over, coordinates, _), dimensions = problem.points, len(problem.points.coordinates)
    side = min(GAPS_ACROSS * problem.side(problem.leaf_terms, over), 1)
    if (forced := context.limits(Limits).share) is not None:
        return probes.Prices(0, 1 / forced, side)
    scattering = machine.scatter_seconds * elements(frozenset(problem.task.axes)) * over.extent
    walking = machine.seconds(problem.task, rows, height, context) + scattering * (action == "add")
    slowdown = max(walking / dense_seconds, 1)
    batch = elements(frozenset().union(*(x.free for x in coordinates[0])) - {rows, over})
    sorting = batch * (rows.extent + over.extent) * machine.point_seconds / dense_seconds
    if (fixed := sorting + problem.visited(0, height) * slowdown) >= 1:
        return None
    # At this share of needed leaves the two paths take as long.
    share = (((1 - sorting) / slowdown) ** (1 / dimensions) - problem.side(height, rows)) ** dimensions
    return probes.Prices(
        fixed * over.extent, (1 - fixed) / min(share, MAX_LISTED_SHARE if action == "compact" else 1), side
    )


def _is_any_wanted(flag: Expr | None, context: Context) -> Generator[Kernel, None, Expr | None]:
    """Where no row wants a result, the dense path skips its loop, and sorts nothing."""
    if flag is None or not flag.free:
        return flag
    places = {x: ir.var(level, 0, x.extent, x.dtype) for level, x in enumerate(ir.ordered(flag.free), 1)}
    (found,) = moved([ir.cast(flag, torch.int32)], places)
    for over in reversed(places.values()):
        found = ir.reduced("max", over, found)
    slot = ir.load(dense_buffer("is_wanted", (), torch.int32), ())
    yield from context.plan(Task((), (slot,), (found,)), is_dense=True)
    return ir.apply("ne", slot, 0)
