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
from .factors import is_finite, number, times, total
from .matching import Outer, half_of
from .operands import PRODUCT_ERRORS, WORST_CASE
from .sensitivity import Error
from .site import Pipeline, Site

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


def reduced(site: Site, terms: Mapping[Fold, Expr | Sequence[Outer]]) -> Pipeline:
    """`terms` has each fold's operand in terms of inner products, or as outer products."""
    sound: list[Expr] = []
    states: dict[Expr, Expr] = {}
    errors: dict[Part, Expr] = {}
    for fold, term in terms.items():
        if not isinstance(term, Expr):
            results: Sequence[Expr] = [total(_outer_product(site, outer, sound) for outer in term)]
        elif fold.reduction == "sumexp":
            results = _exponentials(site, term, sound, errors)
        else:
            results = [_plain(site, fold, term, sound, errors)]
        states.update(zip(ir.parts(fold), results, strict=True))
    values = ir.replace(site.task.values, states)
    for state, error in errors.items():
        sound += guard.of_aftermath(site, values, state, error)
        if state.fold.reduction != "sum":
            sound.append(guard.of_exponentials(site, values, state, error))
    return site.pipeline(dict(zip(site.task.targets, values, strict=True)), sound, states=states)


def stored(site: Site, results: dict[Load, Expr]) -> Pipeline:
    """Values for every pair, whose errors are judged as if they were summed."""
    sound: list[Expr] = []
    for value in [] if site.fast else results.values():
        if value.dtype.is_floating_point:
            value = ir.cast(value.args[0] if ir.is_op(value, "cast") else value, torch.float32)
        term = site.masked(value, 0)
        sound += guard.of_terms(site, term, site.sensitivity.error(term), number(0))
    for inner, each in site.approximations.items():
        if inner.is_distance and not site.fast:
            site.sensitivity.sampled.add(inner.value)
            error = (
                site.context.limits(Limits).intermediate_error
                if site.context.is_intermediate
                else STORED_DISTANCE_ERROR
            )
            lost = ir.apply("lt", inner.value, times(each.unit, 1 / error, each.spread))
            lost = ir.apply("and", lost, ir.apply("ne", inner.value, number(0)))
            sound.append(ir.apply("eq", site.sum(site.masked(ir.cast(lost, torch.float32), 0)), number(0)))
    site.streamed |= results
    return site.pipeline({}, sound)


def _plain(site: Site, fold: Fold, term: Expr, sound: list[Expr], errors: dict[Part, Expr]) -> Expr:
    (identity,) = REDUCTIONS[fold.reduction].initial([term])
    assert isinstance(identity, Const)
    term = site.masked(term, identity.value, is_summed=True)
    result = ir.part(ir.fold(fold.reduction, site.terms, [term]), 0)
    if not site.fast:
        error = site.sensitivity.error(term)
        sound += guard.of_terms(site, term, error, result)
        if error is not None and term.dtype == torch.float32:
            errors[result] = guard.relative_error(site, term, error)
            largest = ir.apply("sqrt", site.sum(times(term, term)))
            sound += guard.against_peaks(site, site.sum(ir.apply("abs", term)), largest)
    return result


def _exponentials(site: Site, exponent: Expr, sound: list[Expr], errors: dict[Part, Expr]) -> Sequence[Expr]:
    state = [site.masked(exponent, -math.inf, is_summed=True), number(1)]
    error = None if site.fast else site.sensitivity.error(exponent, is_exponent=True)
    if error is None:
        fold = ir.fold("sumexp", site.terms, state)
    else:
        inside = site.masked(error.inside, 0) if error.is_uneven else error.inside
        fold = ir.fold("sumexp_and_error", site.terms, [*state, inside])
        errors[ir.part(fold, 1)] = times(error.outside, ir.apply("div", ir.part(fold, 2), ir.part(fold, 1)))
        sound += guard.of_weights(site, fold, error)
    sound += [] if site.fast else guard.in_every_part(site, [is_finite(ir.part(fold, 1))])
    return ir.parts(fold)[:2]


def _outer_product(site: Site, outer: Outer, sound: list[Expr]) -> Expr:
    assert site.columns is not None
    weight, table, own = site.masked(outer.weight, 0), outer.table, None
    distance = outer.source if outer.source is not None and outer.source.is_distance else None
    if distance is not None:
        centre = site.operands.centre(distance)
        centred = [ir.apply("sub", side, centre) for side in (distance.left, distance.right)]
        own, table = ir.substitute(centred, distance.over, site.columns)
    half = half_of(table) if half_of(table) == half_of(outer.weight) else None
    result, size = _multiplied(site, outer, weight, table, half)
    if own is not None:
        crossed, result = result, ir.apply("sub", times(own, site.sum(weight)), result)
        if outer.power == 2:
            squares, _ = _multiplied(site, replace(outer, source=None), weight, times(table, table), None)
            result = total([times(own, ir.apply("sub", result, crossed)), squares])
    if site.fast:
        return times(outer.outside, result)

    # The two sums of a difference cancel as far as the row is further from the centre than from its terms.
    error, bias = site.sensitivity.error(weight), PRODUCT_ERRORS[64] * site.operands.caution
    if distance is not None and outer.has_source:
        near = site.approximations[distance]
        assert near.norm is not None
        # The least that it may be, so that a point on the row does not seem to add to the row's size.
        squared = ir.apply("add_product", near.value, times(near.unit, -WORST_CASE), near.spread)
        squared = ir.apply("maximum", squared, number(0))
        size, far = (ir.apply("fast_sqrt", x) if outer.power == 1 else x for x in (squared, near.norm))
        lost = times(bias * outer.power, far, ir.apply("abs", weight))
        inside = lost if error is None else ir.apply("add_product", lost, error.value, size)
        error = Error(number(1), inside, True, error.conditions if error else ())
    elif error is not None:
        error = error._replace(inside=times(error.inside, size))
    if error is not None:
        sound += guard.of_terms(site, times(weight, size), error, number(0))
    elif own is not None:
        net, scatter = ir.apply("abs", site.sum(weight)), ir.apply("sqrt", site.sum(times(weight, weight)))
        site.wide_sums[result] = times(own, bias, total([net, scatter]))
    elif not half:
        site.wide_sums[result] = None
    return times(outer.outside, result)


def _multiplied(
    site: Site, outer: Outer, weight: Expr, table: Expr, half: torch.dtype | None
) -> tuple[Expr, Expr]:
    """The sum of weight * table, and a measure of the size of each of the table's rows."""
    assert site.columns is not None
    if outer.source is not None and outer.reuses_pieces:
        rows, scale, _ = site.approximations[outer.source].right
        pieces = [ir.load(row.buffer, [*row.args[:-1], site.columns]) for row in rows]
        return site.sum(ir.apply("scaled_product", site.handed_over(times(weight, scale)), *pieces)), scale
    order = 1 if half else 2 if site.fast or site.gives_halves else 3
    pieces, size = site.operands.table(table, site.columns, half or torch.bfloat16, order)
    return site.sum(
        ir.apply("outer_product", ir.const(order, torch.int32), site.handed_over(weight), *pieces)
    ), size
