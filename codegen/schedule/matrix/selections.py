"""Extremes and top-k. The tensor cores give bounds, and the direct formula has the last word."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from codegen import ir
from codegen.formula import Selection
from codegen.ir import Expr, Fold, Load
from codegen.program import Task
from codegen.reductions import REDUCTIONS
from codegen.schedule import selecting
from codegen.schedule.matrix.factors import times
from codegen.schedule.matrix.operands import WORST_CASE
from codegen.schedule.matrix.site import Pipeline, Site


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


def _bound(site: Site, key: Expr, upper: bool) -> Expr:
    error = None if site.fast else site.sensitivity.error(key, may_be_infinite=True)
    if error is None:
        return key
    bound = ir.apply(
        "add_product", key, times(error.outside, WORST_CASE if upper else -WORST_CASE), error.inside
    )
    for condition in error.conditions:
        bound = ir.apply("where", condition, bound, ir.const(math.nan, key.dtype))
    return bound


def extreme(site: Site, folds: Sequence[Fold], key: Expr) -> Pipeline:
    """The term with the best bound has won if its true value beats the second best bound."""
    terms, is_max = site.terms, _is_max(folds[0])

    def ascending(value: Expr) -> Expr:
        return ir.apply("neg", value) if is_max else value

    hope = site.masked(ascending(_bound(site, key, upper=is_max)), math.inf)
    name = "quick_argmin" if site.fast else "runner_up"
    _, position, *second = ir.parts(ir.fold(name, terms, REDUCTIONS[name].lift(hope, terms)))
    position = ir.apply("minimum", position, ir.size(terms.extent - 1, "last", terms.dtype, terms))
    (best,) = ir.substitute(folds[0].operands[:1], terms, position)
    states = {old: new for f in folds for old, new in zip(ir.parts(f), (best, position), strict=False)}
    results = dict(zip(site.task.targets, ir.replace(site.task.values, states), strict=True))
    return site.pipeline(results, [ir.apply("lt", ascending(best), bound) for bound in second])


def shortlist(site: Site, key: Expr, width: int, selection: Selection) -> Pipeline:
    """Each group's best bound. A row is sound if the spare places take every group that could be needed."""
    (target,), terms, is_max = site.task.targets, site.terms, selection.descending
    size = ir.const(width, terms.dtype)
    group = ir.apply("quotient", terms, size) if width > 1 else terms

    def table(buffer: ir.Buffer, upper: bool) -> dict[Load, Expr]:
        bound = site.masked(_bound(site, key, upper), -math.inf if is_max else math.inf)
        best = ir.apply("group_max" if is_max else "group_min", size, bound) if width > 1 else bound
        return {ir.load(buffer, [*target.args[:-1], group]): best}

    hopes = table(target.buffer, upper=is_max)
    if site.fast:
        return site.pipeline({}, [], hopes)
    assured = replace(target.buffer, name="assured")
    start = [*target.args[:-1], ir.const(0, terms.dtype)]
    rows = (ir.load(target.buffer, start), ir.load(assured, start))
    judge = selecting.kernel(Task((*site.batch, site.rows), (site.doubtful,), rows, "judge", selection))
    return site.pipeline({}, [], hopes | table(assured, upper=not is_max), [judge])
