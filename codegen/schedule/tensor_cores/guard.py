"""The conditions under which a row of sums is sound. Those for a part of it go to the problem's criteria."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ... import ir
from ...ir import Expr, Fold
from .factors import all_of, differ, factors_of, is_finite, number, times
from .problem import Problem
from .repairs import ROUNDING, Budget, of_whole_row
from .sensitivity import Error

MAX_SHARE = 0.8


def _at_most(error: Expr, size: Expr, fraction: Expr | float) -> Expr:
    return ir.apply("le", error, times(size, fraction))


def _totals(problem: Problem, term: Expr, error: Error) -> tuple[Expr, Expr]:
    """The sums of the terms' errors and of their magnitudes."""
    return times(error.outside, problem.sum(error.inside)), problem.sum(ir.apply("abs", term))


def relative_error(problem: Problem, term: Expr, error: Error) -> Expr:
    estimate, size = _totals(problem, term, error)
    return ir.apply("where", ir.apply("eq", estimate, number(0)), number(0), ir.apply("div", estimate, size))


def of_terms(problem: Problem, term: Expr, error: Error | None, result: Expr) -> list[Expr]:
    """The terms' errors must be small beside their magnitudes, and integers must have none."""
    if error is None:
        return in_every_part(problem, [is_finite(result)] if term.dtype == torch.float32 else [])
    estimate, size = _totals(problem, term, error)
    if term.dtype != torch.float32:
        return in_every_part(problem, [ir.apply("eq", estimate, number(0))])
    sound = in_every_part(problem, [*error.conditions, is_finite(size)])
    sound.append(_at_most(estimate, size, problem.tolerance))
    problem.criteria.budgets.append(Budget(estimate, size))
    if error.is_uneven:
        # Terms of mixed signs add up to far less than their magnitudes, and one term's error does not.
        squares = times(error.outside, error.outside, problem.sum(times(error.inside, error.inside)))
        energy = problem.sum(times(term, term))
        sound.append(
            _at_most(squares, ir.apply("maximum", energy, times(result, result)), problem.tolerance**2)
        )
        problem.criteria.budgets.append(Budget(squares, energy, power=2))
    return sound


def in_every_part(problem: Problem, conditions: list[Expr]) -> list[Expr]:
    problem.criteria.conditions += conditions
    return conditions


def of_weights(problem: Problem, fold: Fold, error: Error) -> list[Expr]:
    """The fold has a shift, and the sums of the exponentials and of their errors."""
    shift, scaled, errors = ir.parts(fold)
    weight = ir.apply("exp", ir.apply("sub", shift, of_whole_row(shift)))
    problem.criteria.budgets.append(Budget(times(error.outside, errors, weight), times(scaled, weight)))
    return [*in_every_part(problem, list(error.conditions)), *against_peaks(problem, scaled, number(1))]


def against_peaks(problem: Problem, total: Expr, largest: Expr) -> list[Expr]:
    """Where one term has nearly all of a softmax's weight, its gradient is what little two sums differ by."""
    matters = problem.context.orders_sums and problem.context.is_intermediate
    conditions = [_at_most(largest, total, MAX_SHARE)] if matters else []
    problem.criteria.tolerant += conditions
    return conditions


def _changes(problem: Problem, values: Sequence[Expr], state: Expr, error: Expr) -> list[tuple[Expr, Expr]]:
    """Each value that is more than a multiple of the state, and how far that relative error moves it."""
    changes = []
    for value in values:
        if ir.is_op(value, "cast") and value.dtype.is_floating_point and value.args[0].dtype == torch.float32:
            value = value.args[0]
        factors = factors_of(value, lambda node: True)
        if problem.columns in value.free or all(x is state or state not in ir.walk([x]) for x in factors):
            continue
        (moved,) = ir.replace([value], {state: times(state, ir.apply("exp", error))})
        if value.dtype == torch.float32:
            changes.append((value, ir.apply("abs", ir.apply("sub", moved, value))))
        else:
            changes.append((number(0), ir.cast(differ(moved, value), torch.float32)))
    return changes


def of_aftermath(problem: Problem, values: Sequence[Expr], state: Expr, error: Expr) -> list[Expr]:
    """What is made of a sum must not magnify its error, as a logarithm near 1 does."""
    # A repaired row has at most the tolerance, but only a move by its present error is sure to show a step.
    reach = ir.apply("maximum", error, number(problem.tolerance))
    problem.criteria.tolerant += _moving_little(problem, values, state, reach, reach)
    conditions = _moving_little(problem, values, state, error, problem.tolerance)
    return [ir.apply("or", ir.apply("le", error, number(ROUNDING)), all_of(conditions))] if conditions else []


def _moving_little(
    problem: Problem, values: Sequence[Expr], state: Expr, error: Expr, fraction: Expr | float
) -> list[Expr]:
    """The promise is in norm, so a value that happens to be near zero is measured against its neighbours."""
    conditions = []
    for value, change in _changes(problem, values, state, error):
        square = times(value, value)
        counts = [ir.apply("lt", axis, ir.length(axis)) for axis in ir.ordered(value.free)]
        typical = ir.apply(
            "tile_mean", ir.apply("where", all_of([is_finite(square), *counts]), square, number(0))
        )
        size = ir.apply("maximum", ir.apply("abs", value), ir.apply("sqrt", typical))
        conditions.append(_at_most(change, size, fraction))
    return conditions


def of_exponentials(problem: Problem, values: Sequence[Expr], scaled: Expr, error: Expr) -> Expr:
    """Their sum may be off by more than its logarithm is, if nothing but that is stored or read again."""
    is_small = ir.apply("le", error, number(problem.tolerance))
    changes = _changes(problem, values, scaled, error)
    if problem.context.is_intermediate or len(changes) < len(values):
        return is_small
    unmoved = (_at_most(change, ir.apply("abs", value), problem.tolerance) for value, change in changes)
    return ir.apply("or", is_small, all_of(unmoved))
