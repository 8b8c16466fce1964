"""The derivative of every elementwise op, with torch's choice wherever it has a kink.

A rule takes the operands and the result, and gives a slope for each operand. A slope is the factors that
multiply the gradient, or a function of the gradient where a product would turn a masked entry into NaN, or
None if it is zero. The rules of plain functions stand beside their methods, in `_graph/expression.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lazyops._compat.torch_kinks import CLAMP_AT_A_NUMBER, CLAMP_AT_A_TENSOR
from lazyops._graph import Node
from lazyops._graph.complexes import arithmetic
from lazyops._graph.elementwise import widened
from lazyops._graph.expression import SLOPES_OF_METHODS, Expression

Slope = Sequence[Expression | float] | Callable[[Expression], Expression]
Slopes = Sequence[Slope | None]

# B(2n) / 2n, for the asymptotic series of the digamma function.
_BERNOULLI_TERMS = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_DIGAMMA_SHIFT = 10


def _only(condition: Expression, slope: Expression | None = None) -> Slope:
    return lambda gradient: (gradient if slope is None else gradient * slope).where(condition, 0)


def _inverse_or_zero(x: Expression) -> Expression:
    """Its own slope at 0 is zero too."""
    return x.where(x != 0, 1).reciprocal().where(x != 0, 0)


def _winning(a: Expression, b: Expression, loses: Expression) -> Slope:
    return lambda gradient: (gradient * 0.5).where(a == b, gradient).where(~loses, 0)


def _clamping(x: Expression, bound: Expression, inside: Expression, outside: Expression) -> Slopes:
    given = bound._node.under("cast")
    share = CLAMP_AT_A_NUMBER if given.kind in ("scalar", "constant") else CLAMP_AT_A_TENSOR
    if share == 0.5:
        return _winning(x, bound, loses=outside), _winning(x, bound, loses=inside)
    return _only(inside | (x == bound) if share else inside), _only(outside)


def _power(base: Expression, exponent: Expression, out: Expression) -> Slopes:
    of_base = _only(exponent != 0, exponent * base ** (exponent - 1))
    is_flat = (base == 0) & (exponent >= 0)
    return of_base, [(out * base.log()).where(~is_flat, 0)]


def _constant_power(base: Expression, exponent: float) -> Slope | None:
    if exponent in (0, 1):
        return [] if exponent else None
    return [exponent, base if exponent == 2 else base ** (exponent - 1)]


def _weight(own: Expression, other: Expression) -> Expression:
    """A term of -inf has none in a `logaddexp`, even beside another."""
    return (own - other.where((own != -math.inf) | (other != -math.inf), 0)).sigmoid()


def _digamma(x: Expression) -> Expression:
    is_reflected = x < 0.5
    z = (1 - x).where(is_reflected, x)
    inverse = (z + _DIGAMMA_SHIFT).reciprocal()
    series: Any = 0.0
    for term in reversed(_BERNOULLI_TERMS):
        series = (series + term) * inverse**2
    steps = sum((z + step).reciprocal() for step in reversed(range(_DIGAMMA_SHIFT)))
    angle = (x - x.round()).where(is_reflected, 0.5) * math.pi
    reflection = (math.pi * angle.cos() / angle.sin()).where(is_reflected, 0)
    return -inverse.log() - 0.5 * inverse - series - steps - reflection


def _of_logarithm(part: int) -> Callable[..., Slopes]:
    """The slope of log(z) is 1 / z."""

    def slopes(_: Expression, a: Expression, b: Expression, out: Expression) -> Slopes:
        real, imag = map(Expression._wrap, arithmetic.inverse(arithmetic.Parts(a._node, b._node)))
        return (None, [imag], [real]) if part else (None, [real], [-1, imag])

    return slopes


def _of_exponential(*values: Expression) -> Slopes:
    node = values[-1]._node
    real, imag = map(Expression._wrap, arithmetic.exp_beside(node))
    return (None, None, [real], [-1, imag]) if node.op == "exp_real" else (None, None, [imag], [real])


def _of_modulus(_: Expression, a: Expression, b: Expression, out: Expression) -> Slopes:
    divisor = out.where(out != 0, math.inf)
    return None, [a / divisor], [b / divisor]


SLOPES: dict[str, Callable[..., Slopes]] = SLOPES_OF_METHODS | {
    "add": lambda a, b, out: ([], []),
    "sub": lambda a, b, out: ([], [-1]),
    "rounded_sub": lambda a, b, out: ([], [-1]),
    "pow": _power,
    "atan2": lambda a, b, out: ([b, _inverse_or_zero(a**2 + b**2)], [-1, a, _inverse_or_zero(a**2 + b**2)]),
    "xlogy": lambda a, b, out: (
        lambda g: g.xlogy(b).where((a != 0) | ~(b <= 0), 0),
        [a / b.where((a != 0) | (b != 0), 1)],
    ),
    "logaddexp": lambda a, b, out: ([_weight(a, b)], [_weight(b, a)]),
    "maximum": lambda a, b, out: (_winning(a, b, loses=a < b), _winning(a, b, loses=a > b)),
    "minimum": lambda a, b, out: (_winning(a, b, loses=a > b), _winning(a, b, loses=a < b)),
    "clamp_min": lambda x, bound, out: _clamping(x, bound, inside=x > bound, outside=x < bound),
    "clamp_max": lambda x, bound, out: _clamping(x, bound, inside=x < bound, outside=x > bound),
    "where": lambda condition, a, b, out: (None, _only(condition), _only(~condition)),
    "detach_unless": lambda condition, x, out: (None, _only(condition)),
    "relu": lambda x, out: (_only(~(x <= 0)),),
    # Not `sign`, which would fix the order of the sums in x.
    "abs": lambda x, out: ([(x > 0).to(x.dtype) - (x < 0).to(x.dtype)],),
    # A scaled sum is at least 1, unless all its terms are -inf. Their weights of 0 must not meet 1 / 0.
    "log_scaled": lambda x, out: (lambda g: g / (x + (0.5 - x).relu().detach()),),
    "norm_root": lambda x, out: ([0.5, _inverse_or_zero(out)],),
    "modulus": _of_modulus,
    "log_real": _of_logarithm(0),
    "log_imag": _of_logarithm(1),
    **dict.fromkeys(("exp_real", "exp_imag"), _of_exponential),
    "lgamma": lambda x, out: ([_digamma(x)],),
    **dict.fromkeys(("floor", "ceil", "round", "trunc", "sign"), lambda x, out: (None,)),
}


def slopes_of(node: Node) -> Slopes:
    """Halves are differentiated in float32."""
    values = [Expression._wrap(widened(each)) for each in (*node.operands, node)]
    if node.op == "pow" and node.operands[1].kind == "constant":
        return _constant_power(values[0], node.operands[1].number), None
    return SLOPES[node.op](*values)
