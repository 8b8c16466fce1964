"""Sums over the terms. A row is sound if its terms' errors are small beside their magnitudes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from codegen import ir
from codegen.ir import Const, Expr, Fold, Load
from codegen.reductions import REDUCTIONS
from codegen.schedule.matrix.factors import all_of, is_finite, number, times, total
from codegen.schedule.matrix.matching import Outer, half_of
from codegen.schedule.matrix.operands import PRODUCT_ERRORS
from codegen.schedule.matrix.sensitivity import Error
from codegen.schedule.matrix.site import Pipeline, Site

# A stored distance keeps at least this fraction of accuracy, however small it is beside its row's others.
STORED_DISTANCE_ERROR = 2.0**-12
# One that later kernels compare or exponentiate, out of the guard's sight, must be right to float32 rounding.
INTERMEDIATE_ERROR = 5e-7


def takes(fold: Fold) -> bool:
    if fold.dtype.is_floating_point:
        return fold.dtype == torch.float32 and fold.reduction in ("sum", "sumexp")
    return fold.reduction in ("sum", "max", "min")


def reduced(site: Site, terms: Mapping[Fold, Expr | Sequence[Outer]]) -> Pipeline:
    """`terms` has each fold's operand in terms of inner products, or as outer products."""
    sound: list[Expr] = []
    states: dict[Expr, Expr] = {}
    exponentials: list[tuple[Expr, Expr]] = []
    for fold, term in terms.items():
        if not isinstance(term, Expr):
            results: Sequence[Expr] = [total(_outer_product(site, outer, sound) for outer in term)]
        elif fold.reduction == "sumexp":
            results = _exponentials(site, term, sound, exponentials)
        else:
            results = [_plain(site, fold, term, sound)]
        states.update(zip(ir.parts(fold), results, strict=True))
    values = ir.replace(site.task.values, states)
    for scaled, error in exponentials:
        sound.append(_is_harmless(site, values, scaled, error))
    return site.pipeline(dict(zip(site.task.targets, values, strict=True)), sound)


def stored(site: Site, results: dict[Load, Expr]) -> Pipeline:
    """Values for every pair, whose errors are judged as if they were summed."""
    sound: list[Expr] = []
    for value in [] if site.fast else results.values():
        if value.dtype.is_floating_point:
            value = ir.cast(value.args[0] if ir.is_op(value, "cast") else value, torch.float32)
        term = site.masked(value, 0)
        sound += _soundness(site, term, site.sensitivity.error(term), number(0))
    for inner, each in site.approximations.items():
        if inner.is_distance and not site.fast:
            site.sensitivity.sampled.add(inner.value)
            error = INTERMEDIATE_ERROR if site.resources.is_intermediate else STORED_DISTANCE_ERROR
            lost = ir.apply("lt", inner.value, times(each.unit, 1 / error, each.spread))
            lost = ir.apply("and", lost, ir.apply("ne", inner.value, number(0)))
            sound.append(ir.apply("eq", site.sum(site.masked(ir.cast(lost, torch.float32), 0)), number(0)))
    site.streamed |= results
    return site.pipeline({}, sound)


def _plain(site: Site, fold: Fold, term: Expr, sound: list[Expr]) -> Expr:
    (identity,) = REDUCTIONS[fold.reduction].initial([term])
    assert isinstance(identity, Const)
    term = site.masked(term, identity.value, is_summed=True)
    result = ir.part(ir.fold(fold.reduction, site.terms, [term]), 0)
    if not site.fast:
        sound += _soundness(site, term, site.sensitivity.error(term), result)
    return result


def _soundness(site: Site, term: Expr, error: Error | None, result: Expr) -> list[Expr]:
    if error is None:
        return [is_finite(result)] if term.dtype == torch.float32 else []
    estimate = times(error.outside, site.sum(error.inside))
    if term.dtype != torch.float32:
        return [ir.apply("eq", estimate, number(0))]
    size = site.sum(ir.apply("abs", term))
    sound = [*error.conditions, is_finite(size), ir.apply("le", estimate, times(size, site.tolerance))]
    if error.is_uneven:
        # Terms of mixed signs add up to far less than their magnitudes, and one term's error does not.
        squares = times(error.outside, error.outside, site.sum(times(error.inside, error.inside)))
        expected = ir.apply("maximum", site.sum(times(term, term)), times(result, result))
        sound.append(ir.apply("le", squares, times(expected, site.tolerance**2)))
    return sound


def _exponentials(
    site: Site, exponent: Expr, sound: list[Expr], errors: list[tuple[Expr, Expr]]
) -> list[Expr]:
    state = [site.masked(exponent, -math.inf, is_summed=True), number(1)]
    error = None if site.fast else site.sensitivity.error(exponent, is_exponent=True)
    if error is None:
        shift, scaled = ir.parts(ir.fold("sumexp", site.terms, state))
        sound += [] if site.fast else [is_finite(scaled)]
        return [shift, scaled]
    inside = site.masked(error.inside, 0) if error.is_uneven else error.inside
    shift, scaled, weighted = ir.parts(ir.fold("sumexp_and_error", site.terms, [*state, inside]))
    sound += [*error.conditions, is_finite(scaled)]
    errors.append((scaled, times(error.outside, ir.apply("div", weighted, scaled))))
    return [shift, scaled]


def _is_harmless(site: Site, values: Sequence[Expr], scaled: Expr, error: Expr) -> Expr:
    """A sum of exponentials may be off by more than its logarithm is, if only that is stored."""
    is_small = ir.apply("le", error, number(site.tolerance))
    if site.columns is not None or any(value.dtype != torch.float32 for value in values):
        return is_small
    moved = ir.replace(values, {scaled: times(scaled, ir.apply("exp", error))})
    unmoved = all_of(
        ir.apply(
            "le",
            ir.apply("abs", ir.apply("sub", other, value)),
            times(ir.apply("abs", value), site.tolerance),
        )
        for value, other in zip(values, moved, strict=True)
    )
    return ir.apply("or", is_small, unmoved)


def _outer_product(site: Site, outer: Outer, sound: list[Expr]) -> Expr:
    assert site.columns is not None
    weight, table, own = site.masked(outer.weight, 0), outer.table, None
    distance = outer.source if outer.source is not None and outer.source.is_distance else None
    if distance is not None:
        centre = site.operands.centre(distance)
        centred = [ir.apply("sub", side, centre) for side in (distance.left, distance.right)]
        own, table = ir.substitute(centred, distance.over, site.columns)
    half = half_of(table) if half_of(table) == half_of(outer.weight) else None
    if outer.source is not None and outer.reuses_pieces:
        rows, size, _ = site.approximations[outer.source].right
        pieces = [ir.load(row.buffer, [*row.args[:-1], site.columns]) for row in rows]
        result = site.sum(ir.apply("scaled_product", site.handed_over(times(weight, size)), *pieces))
    else:
        order = 2 if site.fast or site.gives_halves else 3
        pieces, size = site.operands.table(table, site.columns, half or torch.bfloat16, order)
        result = site.sum(
            ir.apply(
                "outer_product",
                ir.const(1 if half else order, torch.int32),
                site.handed_over(weight),
                *pieces,
            )
        )
    if own is not None:
        result = ir.apply("sub", times(own, site.sum(weight)), result)
    if site.fast or half:
        return times(outer.outside, result)

    error = site.sensitivity.error(weight)
    if distance is not None:
        # The two sums cancel as far as the row is further from the centre than from its terms.
        near = site.approximations[distance]
        assert near.norm is not None
        size = ir.apply(
            "fast_sqrt", ir.apply("add_product", ir.apply("abs", near.value), near.unit, near.spread)
        )
        lost = times(
            PRODUCT_ERRORS[64] * site.operands.caution, ir.apply("sqrt", near.norm), ir.apply("abs", weight)
        )
        inside = lost if error is None else ir.apply("add_product", lost, error.value, size)
        error = Error(number(1), inside, True, error.conditions if error else ())
    elif error is not None:
        error = error._replace(inside=times(error.inside, size))
    if error is None:
        site.unchecked.append(result)
    else:
        sound += _soundness(site, times(weight, size), error, number(0))
    return times(outer.outside, result)
