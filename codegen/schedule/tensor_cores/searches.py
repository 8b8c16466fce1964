"""`nonzero` of a formula of inner products, as in a radius search.

The tensor cores decide nearly every pair. One whose flag their error could flip is settled on the spot by the
direct formula, so the passes that count and that write both have exact flags, and no row is computed again.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import partial

import torch

from ... import ir
from ...ir import Expr
from ...ir.kernels import LANES, SEARCHED_FLAGS, Kernel, SearchKernel
from ...ir.sizes import ceil_div
from ...ir.tasks import Task
from ...transform import compaction, skipping
from .. import costs, masked
from ..config import Candidate, Config, Refusal
from ..planner import Answers, Context
from . import finding, matching, matrix, sensitivity, sweeps
from .factors import differ, times
from .problem import Problem

# A pair in doubt costs so little that its range can be wider than a guard's.
CAUTION = 2
# Each step of the direct formula waits for memory.
UNROLL = 16

_MONOTONIC = (
    *("lt", "le", "gt", "ge", "add", "sub", "mul", "neg", "add_product", "minimum", "maximum", "where"),
    *("sqrt", "fast_sqrt", "exp", "exp2", "log", "tanh"),
)


def schedule(task: Task, context: Context) -> Answers:
    # The guard costs a search little, so it has no fast form.
    context = replace(context, target=replace(context.target, fast=False))
    if isinstance(first := _problem(task, context), Refusal):
        yield first
        return
    searches = [_Search(first)]
    for passed_over in range(1, len(first.smaller) + 1):
        problem = _problem(task, replace(context, smaller_tile=passed_over))
        assert isinstance(problem, Problem)
        searches.append(_Search(problem))
    if refusal := finding.against_packing(searches[0].packing, task.values, task.axes[-1], context):
        yield refusal
        return
    configs = [Config.of("matrix", search.counter, packs=True) for search in searches]
    for search, config, smaller in zip(searches, configs, [*configs[1:], None], strict=True):
        yield Candidate(config, 2 * search.counter.seconds, partial(search.kernels, context), smaller)


def _problem(task: Task, context: Context) -> Problem | Refusal:
    *others, terms = task.axes
    if not context.architecture.multiplies_halves or ir.scans_in(task.nodes()):
        return Refusal("it needs compute capability 8.0, and a formula without a scan")
    for rows in sorted(others, key=lambda axis: -axis.extent):
        found = matching.with_inner_products(task.values[-1:], rows, terms)
        if found and min(rows.extent, terms.extent) >= finding.MIN_SIDE and found[1]:
            batch = [axis for axis in others if axis is not rows]
            problem = finding.problem_of(
                task, (rows, terms, None), batch, found, context, group=SEARCHED_FLAGS // LANES
            )
            assert not isinstance(problem, finding.TooManyRows)
            return problem
    return finding.NO_PRODUCT


def _flag(problem: Problem) -> Expr:
    """The direct flag where the other is in doubt. The kernel relies on that form."""
    found = matching.with_inner_products(problem.task.values[-1:], problem.rows, problem.terms)
    assert found is not None
    (flag,), _ = found
    in_doubt, likely = sweeps.from_tensor_cores(problem, _by_ends(flag, problem) or _by_error(flag, problem))
    return ir.apply("where", in_doubt, problem.task.values[-1], likely)


def _by_error(flag: Expr, problem: Problem) -> list[Expr]:
    error = problem.sensitivity.error(flag)
    assert error is not None
    return [~ir.chained("and", [ir.apply("eq", error.value, 0), *error.conditions]), flag]


def _by_ends(flag: Expr, problem: Problem) -> list[Expr] | None:
    """A comparison of a monotonic function is sure if it is the same at both ends of a product's range.

    That takes a third of the instructions.
    """
    if len(problem.approximations) > 1:
        return None
    (source,) = problem.approximations.values()
    start = source.inner.value
    moved, comparisons = {start}, []
    for node in ir.walk([flag], lambda node: () if node is start else node.args):
        if node is start or moved.isdisjoint(node.args):
            continue
        if not _is_monotonic(node, moved):
            return None
        if node.dtype == torch.bool:
            comparisons.append(node)
        else:
            moved.add(node)
    span = times(sensitivity.span_of(source), CAUTION)
    lowest, highest = start - span, start + span
    lowest = ir.apply("maximum", lowest, 0) if source.inner.is_distance else lowest
    doubts = []
    for comparison in comparisons:
        (side,) = moved.intersection(comparison.args)
        (below, low), (above, high) = (ir.replace([comparison, side], {start: x}) for x in (lowest, highest))
        doubts += [differ(below, above), differ(low, low) | differ(high, high)]
    return [ir.chained("or", doubts), *ir.replace([flag], {start: highest})]


def _is_monotonic(node: Expr, moved: Container[Expr]) -> bool:
    places = [place for place, arg in enumerate(node.args) if arg in moved]
    if ir.is_op(node, "mul") and node.args[0] is node.args[1]:
        return ir.is_op(node.args[0], "sqrt", "fast_sqrt")
    if ir.is_op(node, "div", "fast_div", "cast"):
        return places == [0] and node.dtype.is_floating_point
    return len(places) == 1 and ir.is_op(node, *_MONOTONIC)


class _Search:
    def __init__(self, problem: Problem) -> None:
        task, context, (tile,), terms = problem.task, problem.context, problem.shapes, problem.terms
        kernel = SearchKernel(
            "compact",
            task.computing([*task.values[:-1], _flag(problem)]),
            {problem.rows: tile.rows, terms: tile.terms},
            "",
            warps=tile.warps,
            stages=tile.stages,
            unroll={inner.over: UNROLL for inner in problem.approximations},
            sweep=(terms, ir.whole(terms)),
            chains=problem.chains,
        )
        self._task, self.packing = task, problem.operands.steps()
        parts = ceil_div(sweeps.PROGRAMS_PER_PROCESSOR * context.architecture.processors, kernel.programs)
        steps = max(ceil_div(terms.extent, parts * tile.terms), context.limits(sweeps.Limits).min_steps)
        counter, self.scanning, writer = compaction.passes(context.in_two_levels(kernel), steps * tile.terms)
        in_doubt, _, likely = kernel.flags
        usual = replace(kernel, task=Task(task.axes, (), (in_doubt, likely)), sweep=None, unroll={})
        seconds = costs.work_of(usual).seconds(context.architecture)
        note = "The tensor cores decide all pairs but the closest calls."
        (count,) = counter.task.values
        assert isinstance(count, ir.Part)
        self.counter = replace(
            counter, summary=f"{counter.summary} {note}", sweep=(terms, count.fold.span), seconds=seconds
        )
        self.writer = replace(writer, seconds=seconds)

    def kernels(self, context: Context) -> Iterator[Kernel]:
        for step in self.packing:
            yield from matrix.planned(step, "pack", context)
        reach = yield from masked.reach(skipping.folds_of(self._task), self.counter, context)
        yield reach.narrowed(self.counter) if reach else self.counter
        yield from context.plan(self.scanning)
        yield reach.narrowed(self.writer) if reach else self.writer
