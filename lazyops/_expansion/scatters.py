"""Scatter-adds that stay accurate when many terms meet, and that can give the same bits at every run."""

from __future__ import annotations

import math
from typing import Literal

import torch

from lazyops._codegen.vocabulary import MAX_STEPS, SHORT_AXIS, Scatter
from lazyops._graph import Node, gathers, leaves, views
from lazyops._graph.elementwise import apply, cast, isfinite, where

# Makes the exponent of every float64 positive, so that the largest can be found by a scatter onto zeros.
_EXPONENT_BIAS = 1100
_SMALLEST_EXPONENT = -1022


def spelled(scatter: Node, deterministic: bool, has_float64: bool) -> Node:
    """Adjacent terms go to adjacent places, if an axis that no index changes along can come last."""
    (terms, *indices), (follows, action, mode) = scatter.operands, scatter.record(Scatter)
    shapes = [views.with_rank(index, len(terms.shape)).shape for index in indices]
    long = [axis for axis, size in enumerate(scatter.shape) if size > 1]
    steady = [k for k in long if (own := follows[k]) is not None and all(x[own] == 1 for x in shapes)]
    if not steady or scatter.shape[axis := steady[-1]] <= SHORT_AXIS or follows[long[-1]] is not None:
        return _accurate(scatter, deterministic, has_float64)
    order = [*(k for k in range(len(follows)) if k != axis), axis]
    attr, shape = (
        Scatter(tuple(follows[k] for k in order), action, mode),
        tuple(scatter.shape[k] for k in order),
    )
    moved = Node("scatter", attr, shape, scatter.dtype, scatter.operands)
    return views.move(_accurate(moved, deterministic, has_float64), -1, axis)


def _accurate(scatter: Node, deterministic: bool, has_float64: bool) -> Node:
    terms = scatter.operands[0]
    if not has_float64 or not terms.numel or not terms.dtype.is_floating_point:
        return scatter
    followed = {axis for axis in scatter.record(Scatter).follows if axis is not None}
    meeting = math.prod(size for axis, size in enumerate(terms.shape) if axis not in followed)
    if deterministic and meeting > 2:
        return cast(_in_fixed_point(scatter, meeting), scatter.dtype)
    if meeting > MAX_STEPS:
        return cast(_of(scatter, cast(terms, torch.float64)), scatter.dtype)
    return scatter


def _of(scatter: Node, terms: Node, action: Literal["add", "max"] = "add") -> Node:
    """Other terms, sent to the same places."""
    attr = scatter.record(Scatter)._replace(action=action)
    return Node("scatter", attr, scatter.shape, terms.dtype, (terms, *scatter.operands[1:]))


def _in_fixed_point(scatter: Node, meeting: int) -> Node:
    """Integers can be added in any order. Each place counts in units of its own largest term."""
    terms = cast(scatter.operands[0], torch.float64)
    is_finite = isfinite(terms)
    finite = where(is_finite, terms, 0.0)
    exponents = apply("maximum", apply("floor", apply("log2", apply("abs", finite))), _SMALLEST_EXPONENT)
    largest = _of(scatter, cast(apply("add", exponents, _EXPONENT_BIAS), torch.int32), "max")
    # The logarithm of the largest float64 rounds up to 1024.
    exponent = apply("minimum", apply("sub", cast(largest, torch.float64), _EXPONENT_BIAS), 1023)
    unit = apply("exp2", apply("maximum", exponent, _SMALLEST_EXPONENT))
    units = gathers.at_targets(unit, scatter)

    # Each term is below 2 units, and no sum of digits may overflow.
    base = apply("exp2", leaves.size(60 - meeting.bit_length(), torch.float64))
    rest, sums = apply("div", finite, units), []
    for _ in range(3 if scatter.dtype is torch.float64 else 2):
        rest = apply("mul", rest, base)
        digit = apply("round", rest)
        sums.append(cast(_of(scatter, cast(digit, torch.int64)), torch.float64))
        rest = apply("sub", rest, digit)
    total = leaves.constant(0, torch.float64)
    for each in reversed(sums):
        total = apply("div", apply("add", total, each), base)
    # Infinities and NaN add up to the same in any order.
    return apply("add", apply("mul", total, unit), _of(scatter, where(is_finite, 0.0, terms)))
