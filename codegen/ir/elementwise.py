"""Lowers a map step to the primitives that every emitter prints.

Emitters then see no halves, no arithmetic on bools, and none of the ops whose edge cases differ by language.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from .. import ir
from . import Const, Expr, apply, dtypes
from .ops import DIVISIONS

_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_MAX_EXPANDED_POWER = 16


def is_expanded_power(exponent: float) -> bool:
    """Whether a power with this constant exponent is made of products and a square root."""
    return abs(exponent) <= _MAX_EXPANDED_POWER and (2 * exponent) % 1 == 0


def lower_map(op: str, args: Sequence[Expr], dtype: torch.dtype) -> Expr:
    op = _SYNONYMS.get(op, op)
    if op == "cast":
        return _cast(args[0], dtype)
    if op == "pow" and isinstance(args[1], Const) and is_expanded_power(args[1].value):
        return _constant_power(args[0], args[1].value)
    if op in DIVISIONS and not dtype.is_floating_point:
        args = _safe_to_divide(*args)
    if op in _EXPANSIONS:
        return _EXPANSIONS[op](*args)
    if args[0].dtype == torch.bool:
        if op in ir.COMPARISONS:
            args = [ir.cast(arg, torch.int32) for arg in args]
        op = _ON_BOOLS.get(op, op)
    return apply(op, *args)


def finite_or_zero(value: Expr) -> Expr:
    return apply("where", apply("eq", value - value, 0), value, 0)


def least_in_size(values: Iterable[Expr]) -> Expr:
    """NaN only if all are."""

    def lesser(a: Expr, b: Expr) -> Expr:
        return apply("where", apply("lt", apply("abs", b), apply("abs", a)) | apply("ne", a, a), b, a)

    return functools.reduce(lesser, values)


def _cast(value: Expr, dtype: torch.dtype) -> Expr:
    if dtype == torch.bool and value.dtype != torch.bool:
        return apply("ne", value, 0)
    if dtype in dtypes.HALVES:
        return ir.cast(ir.cast(ir.cast(value, torch.float32), dtype), torch.float32)
    if dtype in dtypes.NARROW_INTEGERS and value.dtype.is_floating_point:
        value = ir.cast(value, torch.int64)  # so that values out of range wrap, as in torch
    return ir.cast(value, dtype)


def _constant_power(base: Expr, exponent: float) -> Expr:
    """`exponent` is a small integer or half."""
    one = ir.const(1, base.dtype)
    if exponent == 0:
        return one
    if exponent == -0.5:
        return apply("rsqrt", base)
    if exponent < 0:
        return apply("div", one, _constant_power(base, -exponent))
    if exponent == 0.5:
        return apply("sqrt", base)
    if exponent == 1:
        return base
    if exponent % 1:
        power = apply("abs", _constant_power(base, exponent - 0.5) * apply("sqrt", base))
        return apply("where", apply("eq", base, -float("inf")), float("inf"), power)
    half = _constant_power(base, exponent // 2)
    square = half * half
    return square * base if exponent % 2 else square


def _safe_to_divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Dividing by 0, or the least integer by -1, traps on a CPU and may crash Triton's compiler."""
    known = b.args[0] if ir.is_op(b, "cast") and b.dtype.itemsize >= 4 else b
    if isinstance(known, Const | ir.Size) and 1 <= known.value < 2**31:
        return a, b
    is_unsafe = apply("eq", b, 0)
    if b.dtype.is_signed:
        negates = apply("eq", b, -1)
        a, is_unsafe = apply("where", negates, -a, a), is_unsafe | negates
    return a, apply("where", is_unsafe, 1, b)


def _rounded_up(a: Expr, b: Expr) -> Expr:
    """Whether dividing toward zero lands above the floor."""
    rest = apply("fmod", a, b)
    return apply("ne", rest, 0) & apply("xor", apply("lt", rest, 0), apply("lt", b, 0))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = apply("fmod", a, b)
    return apply("where", _rounded_up(a, b), rest + b, rest)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_floating_point:
        quotient = apply("quotient", a, b)
        return apply("where", _rounded_up(a, b), quotient - 1, quotient)
    # floor(a / b) is wrong when the quotient rounds up to an integer, as in 1 // 0.1.
    exact = apply("div", a - apply("fmod", a, b), b)
    floor = apply("round", apply("where", _rounded_up(a, b), exact - 1, exact))
    plain = apply("div", a, b)
    return apply("where", apply("eq", b, 0), plain, apply("copysign", floor, plain))


def _too_far(a: Expr, distance: Expr) -> Expr:
    return apply("lt", distance, 0) | apply("ge", distance, 8 * a.dtype.itemsize)


def _left_shift(a: Expr, distance: Expr) -> Expr:
    return apply("where", _too_far(a, distance), 0, apply("shift_left", a, distance))


def _right_shift(a: Expr, distance: Expr) -> Expr:
    sign = apply("shift_right", a, 8 * a.dtype.itemsize - 1) if a.dtype.is_signed else 0
    return apply("where", _too_far(a, distance), sign, apply("shift_right", a, distance))


def _mix_bits(a: Expr, b: Expr) -> Expr:
    """Five instructions. A product carries bits upwards, and the shift brings the high ones back down."""
    bits = apply("xor", a, b) * 0x2C1B3C6D
    return apply("xor", bits, apply("and", apply("shift_right", bits, 16), 0xFFFF)) * 0x297A2D39


def _xlogy(x: Expr, y: Expr) -> Expr:
    vanishes = apply("eq", x, 0) & apply("eq", y, y)
    return apply("where", vanishes, 0, x * apply("log", y))


def _logaddexp(x: Expr, y: Expr) -> Expr:
    # Equal infinities have no difference.
    gap = apply("fmin", -apply("abs", x - y), 0)
    log1p = "fast_log1p" if gap.dtype == torch.float32 else "log1p"
    return apply("maximum", x, y) + apply(log1p, apply("exp", gap))


# Ops that differ from a primitive only in their slope at one point.
_SYNONYMS = {"clamp_min": "maximum", "clamp_max": "minimum", "norm_root": "sqrt", "log_scaled": "log"}

_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "bitwise_left_shift": _left_shift,
    "bitwise_right_shift": _right_shift,
    "sigmoid": lambda x: apply("div", 1, apply("exp", -x) + 1),
    "mix_bits": _mix_bits,
    "xlogy": _xlogy,
    "logaddexp": _logaddexp,
    "relu": lambda x: apply("maximum", x, 0),
    "sign": lambda x: apply("sub", *(ir.cast(apply(op, x, 0), x.dtype) for op in ("gt", "lt"))),
    "alias": lambda x: x,
    "candidates": lambda x: x,
}
