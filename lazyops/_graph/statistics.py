"""Means, variances, norms and the softmax family, made of simpler reductions."""

from __future__ import annotations

import math

import torch

from lazyops._errors import DTypeError, ShapeError
from lazyops._graph import Node, elementwise, leaves, reductions, views
from lazyops._graph.elementwise import absolute, apply, cast, detached, narrowed, power, square, where
from lazyops._graph.reductions import total
from lazyops._graph.shapes import axis_of


def _floats(operation: str, source: Node, dtype: torch.dtype | None = None) -> Node:
    if dtype is not None:
        source = cast(source, leaves.supported(dtype, source.shape))
    if not elementwise.is_inexact(source.dtype):
        raise DTypeError(f"{operation} needs floats, but got {source.dtype} {source.shape}; use float()")
    return source


def _count(source: Node, axes: list[int]) -> Node:
    return leaves.size(math.prod(source.shape[axis] for axis in axes), source.dtype)


def mean(source: Node, axes: list[int], dtype: torch.dtype | None = None) -> Node:
    source = _floats("mean", source, dtype)
    return narrowed(
        apply("div", total(elementwise.widened(source), axes), _count(source, axes)), source.dtype
    )


def variance(source: Node, axes: list[int], correction: float) -> Node:
    """Two passes. The second also sums the deviations, which makes up for the rounding of the mean."""
    if source.dtype.is_complex:
        return apply("add", *(variance(part, axes, correction) for part in elementwise.parts_of(source)))
    values, count = elementwise.widened(_floats("var", source)), _count(source, axes)
    deviations = values
    if source.numel:
        # Measured from the first element, the mean of equal values is exact.
        first = views.subscript(values, [slice(1 if k in axes else None) for k in range(len(values.shape))])
        offset = views.with_axes(mean(apply("sub", values, first), axes), axes)
        deviations = apply("sub", values, detached(apply("add", first, offset)))
    excess = apply("div", square(total(deviations, axes)), count)
    freedom = apply("clamp_min", apply("sub", count, correction), leaves.constant(0, count.dtype))
    squares = apply("sub", total(square(deviations), axes), excess)
    return narrowed(apply("div", squares, freedom), source.dtype)


def standard_deviation(source: Node, axes: list[int], correction: float) -> Node:
    return apply("norm_root", variance(_floats("std", source), axes, correction))


def norm(source: Node, axes: list[int], p: float, dtype: torch.dtype | None = None) -> Node:
    source = _floats("norm", source, dtype)
    source = absolute(source) if source.dtype.is_complex else source
    if isinstance(p, bool) or not isinstance(p, int | float) or math.isnan(p):
        raise TypeError(f"norm: p must be a number, not {p!r} (shape {source.shape})")
    if p == 2:
        return apply("norm_root", total(square(source), axes))
    if p == 1:
        return total(absolute(source), axes)
    if p == 0:  # a count whose slope is zero, and not missing
        return total(where(apply("eq", source, 0), absolute(source), leaves.constant(1, source.dtype)), axes)
    if not 0 < p < math.inf and any(source.shape[axis] == 0 for axis in axes):
        raise ShapeError(f"norm: an empty dimension of shape {source.shape} has no norm of order {p}")
    if math.isinf(p):
        return reductions.shared_extreme("max" if p > 0 else "min", absolute(source), axes)
    powers = power(absolute(source), p) if p > 1 else _flat_at_zero(absolute(source), p)
    return _flat_at_zero(total(powers, axes), 1 / p, is_argument=True)


def is_squared_norm(node: Node) -> bool:
    """As `cdist(x, y) ** 2` is. Its root would cost time, and digits near zero."""
    if node.op != "pow" or node.operands[1].kind != "constant" or node.operands[1].number != 2:
        return False
    root = node.operands[0]  # not of a variance, which may be negative
    return root.op == "norm_root" and (root.operands[0].kind == "reduce" or root.operands[0].op == "where")


def distances_of_halves(x: Node, y: Node) -> Node:
    """Between rows, from |x|² + |y|² - 2x·y, as torch's `cdist` has them. Only the norms are not rounded."""
    x, y = map(elementwise.rounded, (x, y))
    halved = (apply("mul", total(square(elementwise.widened(p)), [len(p.shape) - 1]), 0.5) for p in (x, y))
    norms = apply("add", *(views.unsqueeze(each, axis) for each, axis in zip(halved, (-1, -2), strict=True)))
    products = elementwise.widened(reductions.matmul(x, views.move(y, -1, -2)))
    excess = apply("sub", norms, products)
    # What is within the sums' rounding is zero, so that a point has no distance from itself.
    noise = apply("mul", norms, min(4 + x.shape[-1] / 16, 512) * 2.0**-22)
    is_noise = apply("lt", apply("sub", excess, noise), leaves.constant(0, excess.dtype))
    return apply("norm_root", where(is_noise, 0, narrowed(apply("add", excess, excess), x.dtype)))


def _flat_at_zero(base: Node, exponent: float, is_argument: bool = False) -> Node:
    """A power with slope 0 at 0. `is_argument` keeps an exponent out of the signature."""
    zero, one = (leaves.constant(value, base.dtype) for value in (0, 1))
    vanishes = apply("eq", base, zero)
    safe = where(vanishes, one, base)
    result = apply("pow", safe, exponent) if is_argument else power(safe, exponent)
    return where(vanishes, leaves.constant(0 if exponent > 0 else math.inf, base.dtype), result)


def logsumexp(source: Node, axes: list[int]) -> Node:
    source = elementwise.as_float(source)
    if not axes:
        source, axes = views.unsqueeze(source, -1), [len(source.shape)]
    if not source.numel:
        return apply("log", total(source, axes))
    shift, scaled = shifted_sum_of_exponentials(source, axes)
    return apply("add", shift, apply("log_scaled", scaled))


def shifted_sum_of_exponentials(source: Node, axes: list[int]) -> tuple[Node, Node]:
    """A shift and the sum of exp(source - shift), from one pass. Gradients take the shift as a constant."""
    shift, scaled = (reductions.reduce(name, source, axes[-1], source.dtype) for name in ("shift", "sumexp"))
    if outer := axes[:-1]:
        # Nested logarithms would give a NaN gradient wherever one inner sum is zero.
        largest = elementwise.widened(reductions.nested("max", shift, outer, shift.dtype))
        limit = torch.finfo(largest.dtype).max
        low, high = (leaves.constant(bound, largest.dtype) for bound in (-limit, limit))
        largest = narrowed(apply("minimum", apply("maximum", largest, low), high), shift.dtype)
        weights = apply("exp", apply("sub", shift, views.with_axes(largest, outer)))
        shift, scaled = largest, total(apply("mul", scaled, weights), outer)
    return shift, scaled


def softmax(source: Node, dim: int, dtype: torch.dtype | None, logarithm: bool) -> Node:
    operation = "log_softmax" if logarithm else "softmax"
    source = _floats(operation, source, dtype)
    elementwise.require_real(operation, source)
    axis = axis_of(operation, dim, source.shape)
    if not source.shape:
        return views.squeeze(softmax(views.unsqueeze(source, 0), 0, None, logarithm), 0)
    shift, scaled = (views.unsqueeze(each, axis) for each in shifted_sum_of_exponentials(source, [axis]))
    # As in torch, one infinite value makes its whole row NaN.
    scaled = apply("add", scaled, detached(apply("sub", scaled, scaled)))
    gap = apply("rounded_sub", source, shift)
    if logarithm:
        return apply("sub", gap, apply("log", scaled))
    return apply("mul", apply("exp", gap), power(scaled, -1))


def safe_softmax(source: Node) -> Node:
    """Along the last axis. A row of nothing but -inf has zeros, and takes no pass of its own to be found."""
    axis = len(source.shape) - 1
    shift, scaled = (views.unsqueeze(each, axis) for each in shifted_sum_of_exponentials(source, [axis]))
    zero, one = (leaves.constant(value, scaled.dtype) for value in (0, 1))
    scaled = where(
        apply("eq", scaled, zero), one, apply("add", scaled, detached(apply("sub", scaled, scaled)))
    )
    return apply("mul", apply("exp", apply("rounded_sub", source, shift)), power(scaled, -1))
