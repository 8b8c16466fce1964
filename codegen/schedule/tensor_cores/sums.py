"""Sums over the terms, and values stored for every pair, each with the sums that its guard needs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ... import ir
from ...ir import Const, Expr, Fold, Load, Part
from ...ir.reductions import REDUCTIONS
from . import guard
from .factors import absolute, is_finite, number, times
from .matching import Outer, half_of
from .operands import PRODUCT_ERRORS, WORST_CASE
from .problem import Problem
from .sensitivity import Error
from .sweeps import Pipeline, pipeline

# A stored distance keeps at least this fraction of accuracy, however small it is beside its row's others.
STORED_DISTANCE_ERROR = 2.0**-12


@dataclass(frozen=True)
class Limits:
    # A stored distance that later kernels compare or exponentiate, out of the guard's sight, must be right to
    # float32 rounding.
    intermediate_error: float = 5e-7


def takes(fold: Fold) -> bool:
    if fold.dtype.is_floating_point:
        return fold.dtype == torch.float32 and fold.reduction in ("sum", "sumexp")
    return fold.reduction in ("sum", "max", "min")


def reduced(problem: Problem, terms: Mapping[Fold, Expr | Sequence[Outer]]) -> Pipeline:
    """`terms` has each fold's operand in terms of inner products, or as outer products."""
    states: dict[Expr, Expr] = {}
    errors: dict[Expr, Expr] = {}
    for fold, term in terms.items():
        if not isinstance(term, Expr):
            results: Sequence[Expr] = [ir.chained("add", (_outer_product(problem, x) for x in term))]
        elif fold.reduction == "sumexp":
            results = _exponentials(problem, term, errors)
        else:
            results = [_plain(problem, fold, term, errors)]
        states.update(zip(ir.parts(fold), results, strict=True))
    values = ir.replace(problem.task.values, states)
    for state, error in errors.items():
        guard.of_aftermath(problem, values, state, error)
        if isinstance(state, Part) and state.fold.reduction != "sum":
            guard.of_exponentials(problem, values, state, error)
    return pipeline(problem, dict(zip(problem.task.targets, values, strict=True)), states=states)


def stored(problem: Problem, results: dict[Load, Expr]) -> Pipeline:
    """Values for every pair, whose errors are judged as if they were summed."""
    problem.streamed |= results
    if problem.fast:
        return pipeline(problem, {})
    for value in results.values():
        if value.dtype.is_floating_point:
            value = ir.cast(value.args[0] if ir.is_op(value, "cast") else value, torch.float32)
        term = problem.masked(value, 0)
        guard.of_terms(problem, term, problem.sensitivity.error(term), number(0))
    context = problem.context
    error = context.limits(Limits).intermediate_error if context.is_intermediate else STORED_DISTANCE_ERROR
    for inner, each in problem.approximations.items():
        if inner.is_distance:
            problem.sensitivity.sampled.add(inner.value)
            is_small = ir.apply("lt", inner.value, times(each.unit, 1 / error, each.spread))
            lost = ir.cast(is_small & ir.apply("ne", inner.value, 0), torch.float32)
            problem.sound.append(ir.apply("eq", problem.sum(problem.masked(lost, 0)), 0))
    return pipeline(problem, {})


def _plain(problem: Problem, fold: Fold, term: Expr, errors: dict[Expr, Expr]) -> Expr:
    (identity,) = REDUCTIONS[fold.reduction].initial([term])
    assert isinstance(identity, Const)
    term = problem.masked(term, identity.value, is_summed=True)
    result = ir.reduced(fold.reduction, problem.terms, term)
    if not problem.fast:
        error = problem.sensitivity.error(term)
        guard.of_terms(problem, term, error, result)
        if error is not None and term.dtype == torch.float32:
            errors[result] = guard.relative_error(problem, term, error)
            largest = ir.apply("sqrt", problem.sum(times(term, term)))
            guard.against_peaks(problem, problem.sum(absolute(term)), largest)
    return result


def _exponentials(problem: Problem, exponent: Expr, errors: dict[Expr, Expr]) -> Sequence[Expr]:
    state = [problem.masked(exponent, -math.inf, is_summed=True), number(1)]
    error = None if problem.fast else problem.sensitivity.error(exponent, is_exponent=True)
    if error is None:
        fold = ir.fold("sumexp", problem.terms, state)
    else:
        inside = problem.masked(error.inside, 0) if error.is_uneven else error.inside
        fold = ir.fold("sumexp_and_error", problem.terms, [*state, inside])
        errors[ir.part(fold, 1)] = times(error.outside, ir.apply("div", ir.part(fold, 2), ir.part(fold, 1)))
        guard.of_weights(problem, fold, error)
    if not problem.fast:
        guard.in_every_part(problem, is_finite(ir.part(fold, 1)))
    return ir.parts(fold)[:2]


def _outer_product(problem: Problem, outer: Outer) -> Expr:
    assert problem.columns is not None
    weight, table, own = problem.masked(outer.weight, 0), outer.table, None
    distance = outer.source if outer.source is not None and outer.source.is_distance else None
    rounded = weight
    if distance is not None:
        sides = [distance.left, distance.right]
        if problem.gives_halves and distance.half == torch.bfloat16 and outer.power == 1:
            # Both sums take the same rounded weights, so they still cancel.
            rounded = ir.cast(ir.cast(weight, distance.half), torch.float32)
        else:
            sides = [side - problem.operands.centre(distance) for side in sides]
        own, table = ir.substitute(sides, distance.over, problem.columns)
    half = half_of(table) if half_of(table) == half_of(outer.weight) else None
    result, size = _multiplied(problem, outer, rounded, table, half)
    if own is not None:
        crossed, result = result, times(own, problem.sum(rounded)) - result
        if outer.power == 2:
            squares, _ = _multiplied(problem, replace(outer, source=None), weight, times(table, table), None)
            result = times(own, result - crossed) + squares
    if problem.fast:
        return times(outer.outside, result)

    # The two sums of a difference cancel as far as the row is further from the centre than from its terms.
    error, bias = problem.sensitivity.error(weight), PRODUCT_ERRORS[64] * problem.operands.caution
    if distance is not None and outer.has_source:
        near = problem.approximations[distance]
        assert near.norm is not None
        # The least that it may be, so that a point on the row does not seem to add to the row's size.
        squared = ir.apply("add_product", near.value, times(near.unit, -WORST_CASE), near.spread)
        squared = ir.apply("maximum", squared, 0)
        size, far = (ir.apply("fast_sqrt", x) if outer.power == 1 else x for x in (squared, near.norm))
        lost = times(bias * outer.power, far, absolute(weight))
        inside = lost if error is None else ir.apply("add_product", lost, error.value, size)
        error = Error(number(1), inside, True, error.conditions if error else ())
    elif error is not None:
        error = error._replace(inside=times(error.inside, size))
    if error is not None:
        guard.of_terms(problem, times(weight, size), error, number(0))
    elif own is not None:
        net, scatter = absolute(problem.sum(weight)), ir.apply("sqrt", problem.sum(times(weight, weight)))
        problem.wide_sums[result] = times(own, bias, net + scatter)
    elif not half:
        problem.wide_sums[result] = None
    return times(outer.outside, result)


def _multiplied(
    problem: Problem, outer: Outer, weight: Expr, table: Expr, half: torch.dtype | None
) -> tuple[Expr, Expr]:
    """The sum of weight * table, and a measure of the size of each of the table's rows."""
    assert problem.columns is not None
    if outer.source is not None and outer.reuses_pieces:
        rows, scale, _ = problem.approximations[outer.source].right
        pieces = [ir.load(row.buffer, [*row.args[:-1], problem.columns]) for row in rows]
        weight = problem.handed_over(times(weight, scale))
        return problem.sum(ir.apply("scaled_product", weight, *pieces)), scale
    if not half and problem.gives_halves and half_of(table) == torch.float16:  # a weight may lack its range
        pieces, size = problem.operands.table(table, problem.columns, torch.float16, 1)
        return problem.sum(ir.apply("scaled_product", problem.handed_over(weight), *pieces)), size
    order = (
        1
        if half or (problem.gives_halves and half_of(table))
        else 2
        if problem.fast or problem.gives_halves
        else 3
    )
    pieces, size = problem.operands.table(table, problem.columns, half or torch.bfloat16, order)
    weight = problem.handed_over(weight)
    return problem.sum(ir.apply("outer_product", ir.const(order, torch.int32), weight, *pieces)), size
