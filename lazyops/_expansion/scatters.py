"""Scatter-adds that stay accurate when many terms meet, and that can give the same bits at every run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch

from lazyops._codegen.vocabulary import MAX_STEPS, SHORT_AXIS, Scatter, ceil_div
from lazyops._graph import Node, gathers, leaves, reductions, views
from lazyops._graph.elementwise import apply, cast, isfinite, where

# Makes the exponent of every float64 positive, so that the largest can be found by a scatter onto zeros.
_EXPONENT_BIAS = 1100
_SMALLEST_EXPONENT = -1022
# The second-level cache should hold the copies.
_MAX_COPIES, _COPIED_ELEMENTS = 1024, 2**21


@dataclass(frozen=True)
class Limits:
    # On these, from so many terms for each place on, the places get copies.
    devices: tuple[str, ...] = ("cuda",)
    crowded: int = 2**12


def _in_copies(scatter: Node, crowded: int) -> tuple[Node, int] | None:
    """For a GPU, whose atomic additions to one place take turns. Adjacent terms go to copies of their own.

    With the axis of the copies, which comes last unless the terms' last axis does.
    """
    (terms, *indices), (follows, action, mode) = scatter.operands, scatter.record(Scatter)
    rank = len(terms.shape)
    along = max((axis for axis in range(rank) if axis not in follows and terms.shape[axis] > 1), default=None)
    if terms.numel < crowded * scatter.numel or along is None or not terms.numel:
        return None
    count = min(terms.shape[along], 2 * _COPIED_ELEMENTS // scatter.numel, _MAX_COPIES)
    most_terms = terms.numel // terms.shape[along] * ceil_div(terms.shape[along], max(count, 1))
    if _are_flags(terms) and most_terms < 2**31:
        terms = cast(terms, torch.int32)
    else:
        count = min(count, _COPIED_ELEMENTS // scatter.numel)
    if count < 32:
        return None
    positions = leaves.narrow_positions(terms.shape[along], along, rank)
    copy = apply("fmod", positions, leaves.size(count, torch.int32))
    if rank - 1 in follows:
        attr, operands = Scatter((None, *follows), action, mode), (terms, copy, *indices)
        return Node("scatter", attr, (count, *scatter.shape), terms.dtype, operands), 0
    attr, operands = Scatter((*follows, None), action, mode), (terms, *indices, copy)
    return Node("scatter", attr, (*scatter.shape, count), terms.dtype, operands), len(follows)


def _are_flags(terms: Node) -> bool:
    """Whether the scatter counts, so that the number of its terms bounds every sum."""
    source = terms.under("view")
    if source.op == "where":
        return all(map(_are_flags, source.operands[1:]))
    is_flag = source.op == "cast" and source.operands[0].dtype is torch.bool
    return terms.dtype is torch.int64 and (is_flag or (source.kind == "constant" and source.number in (0, 1)))


def spelled(scatter: Node, deterministic: bool, device_type: str, limits: Limits) -> Node:
    """Adjacent terms go to adjacent places, if an axis that no index changes along can come last."""
    has_float64 = device_type != "mps"
    (terms, *indices), (follows, action, mode) = scatter.operands, scatter.record(Scatter)
    if device_type in limits.devices and (found := _in_copies(scatter, limits.crowded)):
        copies = cast(_accurate(found[0], deterministic, has_float64), scatter.dtype)
        return reductions.reduce("sum" if action == "add" else "max", copies, found[1], scatter.dtype)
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
