"""Extremes and top-k. The tensor cores give bounds, and the direct formula has the last word."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ... import ir
from ...ir import Expr, Fold, Var
from ...ir.formula import Selection
from ...ir.kernels import LANES, GpuKernel
from ...ir.reductions import REDUCTIONS
from ...ir.tasks import Task
from ...lower import rewrites
from ..gpu import selecting
from .factors import absolute, number, times
from .operands import WORST_CASE, clamped, slot
from .problem import Problem
from .sweeps import Pipeline, pipeline


def takes(folds: Sequence[Fold]) -> bool:
    """Whether all the folds look for the same extreme of the same key."""
    first = folds[0]
    return first.dtype == torch.float32 and all(
        REDUCTIONS[fold.reduction].extreme is not None
        and _is_max(fold) == _is_max(first)
        and fold.operands in (first.operands[:1], (first.operands[0], first.var))
        for fold in folds
    )


def _is_max(fold: Fold) -> bool:
    return REDUCTIONS[fold.reduction].extreme == "max"


def _bound(problem: Problem, key: Expr, upper: bool) -> Expr:
    error = None if problem.fast else problem.sensitivity.error(key, is_key=True)
    if error is None:
        return key
    factor = times(error.outside, WORST_CASE if upper else -WORST_CASE)
    bound = ir.apply("add_product", key, factor, error.inside)
    for condition in error.conditions:
        bound = ir.apply("where", condition, bound, math.nan)
    return bound


def extreme(problem: Problem, folds: Sequence[Fold], key: Expr) -> Pipeline:
    """The term with the best bound has won if its true value beats the second best bound."""
    terms, is_max = problem.terms, _is_max(folds[0])

    def ascending(value: Expr) -> Expr:
        return -value if is_max else value

    hope = problem.masked(ascending(_bound(problem, key, upper=is_max)), math.inf)
    name = "quick_argmin" if problem.fast else "runner_up"
    least, position, *second = ir.parts(ir.fold(name, terms, REDUCTIONS[name].lift(hope, terms)))
    position = clamped(position, terms)
    (best,) = ir.substitute(folds[0].operands[:1], terms, position)
    if problem.ranged:  # a row may have no terms
        best = ir.apply("where", ir.apply("eq", least, math.inf), ascending(number(math.inf)), best)
    states = {old: new for f in folds for old, new in zip(ir.parts(f), (best, position), strict=False)}
    results = dict(zip(problem.task.targets, ir.replace(problem.task.values, states), strict=True))
    problem.sound += [ir.apply("lt", ascending(best), bound) for bound in second]
    found = pipeline(problem, results)
    (task,) = found.finishing
    assert isinstance(task, Task)
    if all(ir.part(fold, 0) not in problem.task.nodes() for fold in folds):
        return replace(found, finishing=[rewrites.in_any_order(task)])
    unroll = {fold.var: 4 for fold in task.folds()}
    summary = "Evaluate each row's winner by the direct formula."
    kernel = GpuKernel("finish", task, {problem.rows: 128}, summary, unroll=unroll)
    return replace(found, finishing=[problem.context.in_two_levels(kernel)])


def in_thread_order(place: Var, width: int, length: int) -> Expr:
    """The term at each place, such that a thread meets all of a group's terms, and no other thread does.

    Places beyond the last term repeat it.
    """
    within = ir.apply("fmod", place, LANES * width)
    lane = ir.apply("quotient", ir.apply("fmod", place, 2 * LANES), 2)
    pair = ir.apply("quotient", within, 2 * LANES)
    term = place - within + lane * width + pair * 2 + ir.apply("fmod", place, 2)
    return ir.apply("minimum", term, ir.size(length - 1, "last", place.dtype))


def shortlist(problem: Problem, key: Expr, width: int, selection: Selection) -> Pipeline:
    """Each group's best bound. A row is sound if the spare places take every group that could be needed.

    The slack is the most by which a group's best value can fall short of its bound.
    """
    (target,), terms, is_max = problem.task.targets, problem.terms, selection.descending
    size = ir.const(width, terms.dtype)

    def best(upper: bool) -> Expr:
        bound = _bound(problem, key, upper)
        return ir.apply("group_max" if is_max else "group_min", size, bound) if width > 1 else bound

    hope, assured = best(upper=is_max), best(upper=not is_max)
    group = ir.apply("quotient", terms, size) if width > 1 else terms
    problem.streamed[ir.load(target.buffer, [*target.args[:-1], group])] = hope
    if problem.fast:
        return pipeline(problem, {}, granule=LANES * width)
    gap = ir.apply("where", ir.apply("eq", hope, assured), 0, absolute(hope - assured))
    slack = slot("slack", problem.axes, torch.float32)
    widest = ir.reduced("max", terms, gap if width > 1 else problem.masked(gap, 0))
    row = ir.load(target.buffer, [*target.args[:-1], ir.const(0, terms.dtype)])
    judge = selecting.kernel(Task(problem.axes, (problem.rejected,), (row, slack), "judge", selection))
    return pipeline(problem, {slack: widest}, judge, LANES * width)
