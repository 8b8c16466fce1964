"""Gives a problem the conditions under which a row of sums is sound, and those for each of its parts."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ... import ir
from ...ir import Expr, Fold
from .factors import absolute, differ, factors_of, is_finite, number, times
from .problem import Budget, Problem
from .repairs import ROUNDING
from .sensitivity import Error

MAX_SHARE = 0.8


def _at_most(error: Expr, size: Expr, fraction: Expr | float) -> Expr:
    return ir.apply("le", error, times(size, fraction))


def _totals(problem: Problem, term: Expr, error: Error) -> tuple[Expr, Expr]:
    """The sums of the terms' errors and of their magnitudes."""
    return times(error.outside, problem.sum(error.inside)), problem.sum(absolute(term))


def relative_error(problem: Problem, term: Expr, error: Error) -> Expr:
    estimate, size = _totals(problem, term, error)
    return ir.apply("where", ir.apply("eq", estimate, 0), 0, ir.apply("div", estimate, size))


def of_terms(problem: Problem, term: Expr, error: Error | None, result: Expr) -> None:
    """The terms' errors must be small beside their magnitudes, and integers must have none."""
    if error is None:
        if term.dtype == torch.float32:
            in_every_part(problem, is_finite(result))
        return
    estimate, size = _totals(problem, term, error)
    if term.dtype != torch.float32:
        in_every_part(problem, ir.apply("eq", estimate, 0))
        return
    in_every_part(problem, *error.conditions, is_finite(size))
    problem.sound.append(_at_most(estimate, size, problem.tolerance))
    problem.budgets.append(Budget(estimate, size))
    if error.is_uneven:
        # Terms of mixed signs add up to far less than their magnitudes, and one term's error does not.
        squares = times(error.outside, error.outside, problem.sum(times(error.inside, error.inside)))
        energy = problem.sum(times(term, term))
        larger = ir.apply("maximum", energy, times(result, result))
        problem.sound.append(_at_most(squares, larger, problem.tolerance**2))
        problem.budgets.append(Budget(squares, energy, power=2))


def in_every_part(problem: Problem, *conditions: Expr) -> None:
    problem.sound += conditions
    problem.sound_parts += conditions


def of_weights(problem: Problem, fold: Fold, error: Error) -> None:
    """The fold has a shift, and the sums of the exponentials and of their errors."""
    shift, scaled, errors = ir.parts(fold)
    weight = ir.apply("exp", shift - ir.apply("of_whole_row", shift))
    problem.budgets.append(Budget(times(error.outside, errors, weight), times(scaled, weight)))
    in_every_part(problem, *error.conditions)
    against_peaks(problem, scaled, number(1))


def against_peaks(problem: Problem, total: Expr, largest: Expr) -> None:
    """Where one term has nearly all of a softmax's weight, its gradient is what little two sums differ by."""
    if problem.context.orders_sums and problem.context.is_intermediate:
        is_spread = _at_most(largest, total, MAX_SHARE)
        problem.sound.append(is_spread)
        problem.tolerant.append(is_spread)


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
            changes.append((value, absolute(moved - value)))
        else:
            changes.append((number(0), ir.cast(differ(moved, value), torch.float32)))
    return changes


def of_aftermath(problem: Problem, values: Sequence[Expr], state: Expr, error: Expr) -> None:
    """What is made of a sum must not magnify its error, as a logarithm near 1 does."""
    # A repaired row has at most the tolerance, but only a move by its present error is sure to show a step.
    reach = ir.apply("maximum", error, problem.tolerance)
    problem.tolerant += [_is_small(*each, reach) for each in _changes(problem, values, state, reach)]
    if conditions := [_is_small(*x, problem.tolerance) for x in _changes(problem, values, state, error)]:
        problem.sound.append(ir.apply("le", error, ROUNDING) | ir.chained("and", conditions))


def _is_small(value: Expr, change: Expr, fraction: Expr | float) -> Expr:
    """The promise is in norm, so a value that happens to be near zero is measured against its neighbours."""
    square = times(value, value)
    inside = [ir.apply("lt", axis, ir.length(axis)) for axis in ir.ordered(value.free)]
    counts = ir.chained("and", [is_finite(square), *inside])
    typical = ir.apply("tile_mean", ir.apply("where", counts, square, 0))
    return _at_most(change, ir.apply("maximum", absolute(value), ir.apply("sqrt", typical)), fraction)


def of_exponentials(problem: Problem, values: Sequence[Expr], scaled: Expr, error: Expr) -> None:
    """Their sum may be off by more than its logarithm is, if nothing but that is stored or read again."""
    is_sound = ir.apply("le", error, problem.tolerance)
    changes = _changes(problem, values, scaled, error)
    if not problem.context.is_intermediate and len(changes) == len(values):
        is_sound |= ir.chained("and", (_at_most(by, absolute(x), problem.tolerance) for x, by in changes))
    problem.sound.append(is_sound)
