"""Complex arithmetic on pairs of real nodes. A part that is known to be zero costs nothing.

A formula that avoids overflow has a poor derivative. So it is computed without a gradient, and becomes the
first operand of a map in `WITH_KNOWN_VALUE`, whose slopes are those of the function itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from lazyops._graph import Node, leaves, views
from lazyops._graph.elementwise import apply, detached, narrowed, reciprocal, square, where, widened
from lazyops._graph.shapes import broadcast

# After the value come the parts of z. An exponential has its other part between them.
WITH_KNOWN_VALUE = frozenset({"modulus", "log_real", "log_imag", "exp_real", "exp_imag"})


class Parts(NamedTuple):
    """They have one shape and one dtype."""

    real: Node
    imag: Node

    @staticmethod
    def of(real: Node, imag: Node) -> Parts:
        shape = broadcast("complex", [real.shape, imag.shape])
        return Parts(views.broadcast_to(real, shape), views.broadcast_to(imag, shape))

    def each(self, function: Callable[[Node], Node]) -> Parts:
        return Parts(function(self.real), function(self.imag))


# Real nodes that may be known


def _source(x: Node) -> Node:
    return x.under("view", "cast", "alias", "detach")


def _equals(x: Node, number: float) -> bool:
    return (source := _source(x)).kind == "constant" and source.number == number


def is_zero(x: Node) -> bool:
    return _equals(x, 0)


def zeros_like(x: Node) -> Node:
    return leaves.filled(x.shape, 0, x.dtype)


def _constant(value: float, like: Node) -> Node:
    return leaves.constant(value, like.dtype)


def _beside(x: Node, other: Node) -> Node:
    return views.broadcast_to(x, broadcast("complex", [x.shape, other.shape]))


def _negated(x: Node) -> Node:
    return x if is_zero(x) else apply("neg", x)


def plus(a: Node, b: Node) -> Node:
    return _beside(a, b) if is_zero(b) else _beside(b, a) if is_zero(a) else apply("add", a, b)


def minus(a: Node, b: Node) -> Node:
    return _beside(a, b) if is_zero(b) else _beside(_negated(b), a) if is_zero(a) else apply("sub", a, b)


def times(a: Node, b: Node) -> Node:
    if is_zero(a) or _equals(b, 1):
        return _beside(a, b)
    return _beside(b, a) if is_zero(b) or _equals(a, 1) else apply("mul", a, b)


# Tests. All are inequalities: the compiler takes any other comparison of a difference for a cutoff, and would
# add the kernels that sort points.


def _is_not(x: Node, number: float) -> Node:
    return apply("ne", x, _constant(number, x))


def _is_above(size: Node, limit: float) -> Node:
    """For a power of two. A smaller size is lost in a sum whose last place is twice the limit."""
    large = 2 * limit / torch.finfo(size.dtype).eps
    return _is_not(apply("add", size, _constant(large, size)), large)


def _is_below(size: Node, limit: float) -> Node:
    """Within a factor of two. A larger size overflows."""
    return _is_not(apply("mul", size, _constant(torch.finfo(size.dtype).max / limit, size)), math.inf)


def _is_nonzero(z: Parts) -> Node:
    return apply("or", _is_not(z.real, 0), _is_not(z.imag, 0))


# Values with slopes of their own


def _known(op: str, value: Node, *operands: Node) -> Node:
    return Node("map", op, value.shape, value.dtype, (value, *operands))


def _exp_of(value: Parts, z: Parts) -> Parts:
    """For a value that is known to be exp(z)."""
    return Parts(_known("exp_real", *value, *z), _known("exp_imag", value.imag, value.real, *z))


def exp_beside(node: Node) -> Parts:
    """Both parts of the exponential of which the node is one."""
    own, other, *z = node.operands
    return _exp_of(Parts(own, other) if node.op == "exp_real" else Parts(other, own), Parts(*z))


def _in_full_precision(function: Callable[..., Parts]) -> Callable[..., Parts]:
    """The KeOps layer has pairs of halves."""

    @functools.wraps(function)
    def widening(z: Parts, *settings: complex) -> Parts:
        return function(z.each(widened), *settings).each(lambda part: narrowed(part, z.real.dtype))

    return widening


# Sums and products


def of_real(x: Node) -> Parts:
    return Parts(x, zeros_like(x))


def of_imaginary(x: Node) -> Parts:
    return Parts(zeros_like(x), x)


def conj(z: Parts) -> Parts:
    """Even a known zero changes its sign, which picks the side of a branch cut."""
    if not is_zero(z.imag):
        return Parts(z.real, apply("neg", z.imag))
    return Parts(z.real, leaves.filled(z.imag.shape, -float(_source(z.imag).number), z.imag.dtype))


def neg(z: Parts) -> Parts:
    return z.each(_negated)


def add(a: Parts, b: Parts) -> Parts:
    return Parts(*map(plus, a, b))


def sub(a: Parts, b: Parts) -> Parts:
    return Parts(*map(minus, a, b))


def scaled(factor: Node, z: Parts) -> Parts:
    return z.each(functools.partial(times, factor))


def mul(a: Parts, b: Parts, product: Callable[[Node, Node], Node] = times) -> Parts:
    """`product` may be any that is linear in both of its operands, such as a sum of products."""
    return Parts(
        minus(product(a.real, b.real), product(a.imag, b.imag)),
        plus(product(a.real, b.imag), product(a.imag, b.real)),
    )


def squared_modulus(z: Parts) -> Node:
    return plus(*z.each(lambda part: part if is_zero(part) else square(part)))


# Quotients

# What 1 / 0 may be taken for. A product with the last divides each part of the other factor by 0.
_UNDEFINED = complex(math.nan, math.nan)
_REAL_INFINITE = complex(math.inf, math.nan)
_INFINITE = complex(math.inf, 0)


def _size(z: Parts) -> Node:
    return apply("add", *z.each(functools.partial(apply, "abs")))


def _inverse_power(size: Node) -> Node:
    """The power of two that brings it between 2 and 4, by flipping its exponent's bits. 0 and inf swap."""
    width = 8 * size.dtype.itemsize
    integer, exponent = (torch.int32, 0xFF << 23) if width == 32 else (torch.int64, 0x7FF << 52)
    bits = Node("map", f"f{width}_to_bits", size.shape, integer, (size,))
    flipped = apply("and", apply("not", bits), leaves.constant(exponent, integer))
    return Node("map", f"bits_to_f{width}", size.shape, size.dtype, (flipped,))


def _by_size(z: Parts, small: float, large: float) -> Node:
    """A factor for a z whose square would leave the range, and 1 for any other."""
    size = _size(z)
    limit = 2.0 ** (40 if size.dtype is torch.float32 else 400)
    factor = where(_is_above(size, 1 / limit), _constant(1, size), _constant(small, size))
    return where(_is_below(size, limit), factor, _constant(large, size))


@_in_full_precision
def inverse(z: Parts, of_zero: complex = _UNDEFINED) -> Parts:
    """s conj(s z) / |s z|², for a power of two s that keeps the divisor in range. 1 / inf is 0."""
    if is_zero(z.imag):
        return of_real(reciprocal(z.real))
    if is_zero(z.real):
        return of_imaginary(apply("neg", reciprocal(z.imag)))
    given = z.each(detached)
    size = _size(given)
    scale = _inverse_power(size)
    near_one = scaled(scale, given)
    real, imag = scaled(apply("div", scale, squared_modulus(near_one)), conj(near_one))
    is_finite, is_regular = _is_not(size, math.inf), apply("ne", apply("add", size, size), size)
    real = where(is_finite, real, 0) if math.isnan(of_zero.real) else where(is_regular, real, scale)
    imag = where(is_finite if math.isnan(of_zero.imag) else is_regular, imag, 0)
    return _exp_of(Parts(real, imag), neg(log(z)))


def div(a: Parts, b: Parts, product: Callable[[Node, Node], Node] = times) -> Parts:
    """As in torch, each part of a tensor is divided by a zero b, but a number over it is NaN."""
    is_number = all(_source(part).kind in ("constant", "scalar") for part in a)
    of_zero = _UNDEFINED if is_number else _REAL_INFINITE if is_zero(a.imag) else _INFINITE
    return mul(a, inverse(b, of_zero), product)


# The polar form


def modulus(z: Parts) -> Node:
    """Its slope at 0 is 0."""
    if any(map(is_zero, z)):
        return apply("abs", plus(*z))
    return _known("modulus", apply("hypot", *z.each(detached)), *z)


def angle(z: Parts) -> Node:
    """Its slope at 0 is 0."""
    is_nonzero, given = _is_nonzero(z), z.each(detached)
    unit = apply("copysign", _constant(1, z.real), given.real)
    return log(Parts(where(is_nonzero, z.real, unit), where(is_nonzero, z.imag, given.imag))).imag


def sign(z: Parts) -> Parts:
    size = modulus(z)
    divisor = where(_is_not(size, 0), size, math.inf)
    return z.each(lambda part: part if is_zero(part) else apply("div", part, divisor))


def on_circle(angle: Node) -> Parts:
    if is_zero(angle):
        return of_real(leaves.filled(angle.shape, 1, angle.dtype))
    return Parts(apply("cos", angle), apply("sin", angle))


def polar(modulus: Node, angle: Node) -> Parts:
    return scaled(modulus, on_circle(angle))


# Exponentials and powers


def exp(z: Parts) -> Parts:
    return on_circle(z.imag) if is_zero(z.real) else polar(apply("exp", z.real), z.imag)


def expm1(z: Parts) -> Parts:
    """cos(b) - 1 is -2 sin(b / 2)², which does not cancel."""
    half = apply("sin", times(z.imag, _constant(0.5, z.imag)))
    drop = times(square(half), _constant(2, half))
    grown = times(apply("expm1", z.real), apply("cos", z.imag))
    return Parts(minus(grown, drop), exp(z).imag)


@_in_full_precision
def log(z: Parts) -> Parts:
    a, b = given = z.each(detached)
    size = apply("hypot", *given)
    # Near 1, the rounding of the size would be all of its logarithm. This is what was rounded away.
    lost = apply("add", apply("mul", apply("sub", a, size), apply("add", a, size)), square(b))
    is_far = _is_above(apply("abs", apply("sub", size, _constant(1, size))), 0.125)
    real = apply("add", apply("log", size), where(is_far, 0, times(lost, _constant(0.5, lost))))
    return Parts(_known("log_real", real, *z), _known("log_imag", apply("atan2", b, a), *z))


@_in_full_precision
def sqrt(z: Parts) -> Parts:
    """The larger part is sqrt((|a| + |z|) / 2), in which nothing cancels, and the other follows from it."""
    given = z.each(detached)
    a, b = scaled(_by_size(given, 2.0**60, 2.0**-4), given)
    root = apply("sqrt", times(apply("add", apply("abs", a), apply("hypot", a, b)), _constant(0.5, a)))
    height = apply("abs", given.imag)
    is_finite = _is_not(height, math.inf)
    larger = where(is_finite, times(root, _by_size(given, 2.0**-30, 2.0**2)), height)
    smaller = apply("div", height, where(_is_not(larger, 0), apply("add", larger, larger), 1))
    smaller, is_left = where(is_finite, smaller, height), apply("ne", given.real, apply("abs", given.real))
    imag = apply("copysign", where(is_left, larger, smaller), given.imag)
    return _exp_of(Parts(where(is_left, smaller, larger), imag), scaled(_constant(0.5, a), log(z)))


def constant_power(z: Parts, exponent: float) -> Parts:
    """For an integer or a half. The inverse comes first, as a power that overflows would have none."""
    if exponent % 1:
        return constant_power(sqrt(z), 2 * exponent)
    if exponent < 0:
        return constant_power(inverse(z, _REAL_INFINITE), -exponent)
    if exponent < 2:
        return z if exponent else of_real(leaves.filled(z.real.shape, 1, z.real.dtype))
    a, b = constant_power(z, exponent // 2)
    squared = Parts(minus(times(a, a), times(b, b)), times(plus(a, a), b))
    return mul(squared, z) if exponent % 2 else squared


def power(z: Parts, exponent: Parts) -> Parts:
    is_nonzero = _is_nonzero(z)
    result = exp(mul(exponent, log(Parts(where(is_nonzero, z.real, 1), z.imag))))
    # So far, every power of 0 is 1.
    of_zero = where(apply("gt", exponent.real, _constant(0, z.real)), 0, _constant(math.nan, z.real))
    return scaled(where(is_nonzero, 1, where(_is_nonzero(exponent), of_zero, 1)), result)


# Hyperbolic and circular functions


def _turned(z: Parts) -> Parts:
    """Times i."""
    return Parts(_negated(z.imag), z.real)


def sinh(z: Parts) -> Parts:
    return Parts(*map(times, (apply("sinh", z.real), apply("cosh", z.real)), on_circle(z.imag)))


def cosh(z: Parts) -> Parts:
    return Parts(*map(times, (apply("cosh", z.real), apply("sinh", z.real)), on_circle(z.imag)))


def tanh(z: Parts) -> Parts:
    """sinh over cosh, with both divided by the cosh of the real part, which could overflow."""
    slope, (cos, sin) = apply("tanh", z.real), on_circle(z.imag)
    return div(Parts(times(slope, cos), sin), Parts(cos, times(slope, sin)))


def sin(z: Parts) -> Parts:
    return neg(_turned(sinh(_turned(z))))


def cos(z: Parts) -> Parts:
    return cosh(_turned(z))


def tan(z: Parts) -> Parts:
    return neg(_turned(tanh(_turned(z))))
