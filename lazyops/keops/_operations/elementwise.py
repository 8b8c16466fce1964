"""Constants, and operations on each component, with KeOps's choices at kinks."""

from __future__ import annotations

import functools
import math

from lazyops._graph import Node, leaves
from lazyops._graph.elementwise import apply, cast, power, reciprocal, square, where
from lazyops.keops._operations.definition import Operation, constant, require, zeros

# Below this, the slope of sin(x) / x cancels, and a series that is exact to float64 takes over.
_SERIES_RADIUS = 0.5
_SERIES_TERMS = 8


def inverse_root(x: Node) -> Node:
    """Zero at zero, and so is its slope."""
    is_zero = apply("eq", x, constant(0, x))
    return where(is_zero, constant(0, x), apply("rsqrt", where(is_zero, constant(1, x), x)))


def rounded(x: Node, decimals: int = 0) -> Node:
    """Halves go away from zero."""
    require(abs(decimals) <= 30, "at most 30 decimals")
    if decimals:
        scale = constant(10.0**decimals, x)
        return apply("div", rounded(apply("mul", x, scale)), scale)
    whole = apply("trunc", x)
    goes_up = apply("ge", apply("abs", apply("sub", x, whole)), constant(0.5, x))
    return where(goes_up, apply("add", whole, apply("sign", x)), whole)


def _sin_over_argument(x: Node) -> Node:
    is_near = apply("lt", apply("abs", x), constant(_SERIES_RADIUS, x))
    near, far = square(where(is_near, x, constant(0, x))), where(is_near, constant(1, x), x)
    series = constant(0, x)
    for k in reversed(range(_SERIES_TERMS)):
        series = apply("add", apply("mul", series, near), constant((-1) ** k / math.factorial(2 * k + 1), x))
    return where(is_near, series, apply("div", apply("sin", far), far))


def _clamped(x: Node, low: Node, high: Node) -> Node:
    return where(apply("lt", x, low), low, where(apply("gt", x, high), high, x))


def _modulo(x: Node, modulus: Node, offset: Node) -> Node:
    turns = apply("floor", apply("div", apply("sub", x, offset), modulus))
    return apply("sub", x, apply("mul", modulus, turns))


def _is(comparison: str, a: Node, b: Node) -> Node:
    return cast(apply(comparison, a, b), a.dtype)


def _is_between(x: Node, low: float, high: float) -> Node:
    return apply("mul", _is("ge", x, constant(low, x)), _is("le", x, constant(high, x)))


def _ratio(one: Node, numerator: float, denominator: int = 1) -> Node:
    require(denominator, "a denominator other than zero")
    return leaves.filled(one.shape, numerator / denominator, one.dtype)


_UNARY = {
    "Abs": "abs", "Acos": "acos", "Asin": "asin", "Atan": "atan", "Cos": "cos", "Exp": "exp",
    "Floor": "floor", "Log": "log", "Minus": "neg", "Sign": "sign", "Sin": "sin", "Sqrt": "norm_root",
}  # fmt: skip
_BINARY = {"Add": "add", "Subtract": "sub", "Mult": "mul", "Divide": "div", "Atan2": "atan2", "Powf": "pow"}
_COMPARISONS = {"Equal": "eq", "NotEqual": "ne", "LessThan": "lt", "LessOrEqual": "le"}

OPERATIONS = {
    "IntCst": Operation("n", _ratio),
    "IntInv": Operation("i", lambda one, n: _ratio(one, 1, n)),
    "RatCst": Operation("ii", _ratio),
    "Zero": Operation("d", zeros),
    **{name: Operation("f", functools.partial(apply, op)) for name, op in _UNARY.items()},
    **{name: Operation("ff", functools.partial(apply, op)) for name, op in _BINARY.items()},
    **{name: Operation("ff", functools.partial(_is, op)) for name, op in _COMPARISONS.items()},
    "Inv": Operation("f", reciprocal),
    "Square": Operation("f", square),
    "Pow": Operation("fn", power),
    "Rsqrt": Operation("f", inverse_root),
    "XLogX": Operation("f", lambda x: apply("xlogy", x, x)),
    "SinXDivX": Operation("f", _sin_over_argument),
    "Step": Operation("f", lambda x: _is("ge", x, constant(0, x))),
    "ReLU": Operation(
        "f", lambda x: where(apply("lt", x, constant(0, x)), constant(0, x), x)
    ),  # slope 1 at 0
    "IfElse": Operation("fff", lambda x, a, b: where(apply("ge", x, constant(0, x)), a, b)),
    "Clamp": Operation("fff", _clamped),
    "ClampInt": Operation("fnn", lambda x, low, high: _clamped(x, constant(low, x), constant(high, x))),
    "DiffClampInt": Operation("fnn", _is_between),
    "Mod": Operation("fff", _modulo, (0,)),
    "Round": Operation("fi", rounded, (0,)),
    # Hints for KeOps's code generator. Common parts are always shared here.
    "AutoFactorize": Operation("f", lambda x: x),
    "Factorize": Operation("aa", lambda x, part: x),
}
