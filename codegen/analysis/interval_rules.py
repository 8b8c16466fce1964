"""For each op, an interval that holds its result, given intervals that hold its operands.

A rule may not branch on an end, which may be an expression. It evaluates both sides of a `select`, so
neither may trap. What a float interval promises:

- Its ends are never NaN, and say nothing of the sign of a zero. `nan` says whether the value may be NaN.
- If it holds a subnormal number it holds 0, since a kernel may flush it.
- That of a product also holds the product before rounding, since a sum may be fused with it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from ..ir import dtypes
from .ends import NO, YES, End, dtype_of_ends

# Covers the error of an approximate instruction or a library's function, and that of the ends' own.
ULPS = 16


class Interval(NamedTuple):
    """For a condition, `low` is whether it must hold and `high` whether it may."""

    low: End
    high: End
    nan: End = NO

    @property
    def is_float(self) -> bool:
        return self.low.dtype.is_floating_point

    @property
    def is_known(self) -> bool:
        return self.low.is_known and self.high.is_known

    def lies_in(self, low: float, high: float) -> End:
        return (self.low >= low) & (self.high <= high)

    def holds(self, value: float) -> End:
        return (self.low <= value) & (self.high >= value)

    def magnitude(self) -> End:
        return (-self.low).max(self.high)

    def is_unbounded(self) -> End:
        return self.magnitude().equals(math.inf)

    def negated(self) -> Interval:
        return Interval(-self.high, -self.low, self.nan)

    def clipped(self, low: End | float, high: End | float) -> Interval:
        return Interval(self.low.max(low).min(high), self.high.max(low).min(high), self.nan)

    def provided(self, condition: End, otherwise: Interval) -> Interval:
        return Interval(*map(condition.select, self, otherwise))

    def union(self, other: Interval) -> Interval:
        return Interval(self.low.min(other.low), self.high.max(other.high), self.nan | other.nan)


Rule = Callable[..., Interval]


@functools.cache
def everything(dtype: torch.dtype) -> Interval:
    if dtype == torch.bool:
        return Interval(NO, YES)
    low, high = (End(limit(dtype), dtype_of_ends(dtype)) for limit in (dtypes.lowest, dtypes.highest))
    return Interval(low, high, YES if dtype.is_floating_point else NO)


def settled(low: End, high: End, nan: End = NO) -> Interval:
    """From ends that may be subnormal, or NaN. Such an end bounds nothing."""
    if not low.dtype.is_floating_point:
        return Interval(low, high)
    tiny = torch.finfo(low.dtype).tiny
    return Interval(
        low.unless(low < tiny, low.min(0)).unless(low.is_nan(), -math.inf),
        high.unless(high > -tiny, high.max(0)).unless(high.is_nan(), math.inf),
        nan | low.is_nan() | high.is_nan(),
    )


def fitted(exact: Interval, dtype: torch.dtype) -> Interval:
    """An integer that may have wrapped around may be anything."""
    if dtype == torch.int64 and not (exact.low.is_known or exact.high.is_known):
        return exact
    return exact.provided(exact.lies_in(dtypes.lowest(dtype), dtypes.highest(dtype)), everything(dtype))


def _small(limit: int, *operands: Interval) -> End:
    """Whether 64 bits are sure to do for arithmetic on the ends. Known ends have any number of bits."""
    if all(each.is_known for each in operands):
        return YES
    return functools.reduce(End.__and__, (each.lies_in(-limit, limit) for each in operands))


def _hull(corners: Iterable[End]) -> Interval:
    corners = list(corners)
    return Interval(functools.reduce(End.min, corners), functools.reduce(End.max, corners))


def _corners(op: str, a: Interval, b: Interval) -> list[End]:
    return [x.apply(op, y) for x in a[:2] for y in b[:2]]


def _widened(low: End, high: End, nan: End, error: End | None = None) -> Interval:
    """By a relative error, or in the subnormal range by an absolute one."""
    info = torch.finfo(low.dtype)
    error = End(ULPS * info.eps, low.dtype) if error is None else error

    def lowered(end: End) -> End:
        # What has overflowed here may be finite there.
        return (end < 0).select(end * (error + 1), end.min(info.max) * (-error + 1).max(0)) - info.tiny

    return settled(lowered(low), -lowered(-high), nan)


def _signed(x: Interval, may_be_negative: End, may_be_positive: End) -> Interval:
    """No error changes a sign."""
    return Interval(
        x.low.unless(~may_be_negative, x.low.max(0)), x.high.unless(~may_be_positive, x.high.min(0)), x.nan
    )


def _signed_as_product(x: Interval, a: Interval, b: Interval) -> Interval:
    negative = ((a.low < 0) & (b.high > 0)) | ((a.high > 0) & (b.low < 0))
    return _signed(x, negative, ((a.high > 0) & (b.high > 0)) | ((a.low < 0) & (b.low < 0)))


# Conditions


def _not(a: Interval) -> Interval:
    return Interval(~a.high, ~a.low)


def _and(a: Interval, b: Interval) -> Interval:
    return Interval(a.low & b.low, a.high & b.high)


def _or(a: Interval, b: Interval) -> Interval:
    return Interval(a.low | b.low, a.high | b.high)


def _below(op: str, a: Interval, b: Interval) -> Interval:
    return Interval(a.high.apply(op, b.low) & ~(a.nan | b.nan), a.low.apply(op, b.high))


def _equal(a: Interval, b: Interval) -> Interval:
    return _and(_below("le", a, b), _below("le", b, a))


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    return a.provided(condition.low, a.union(b).provided(condition.high, b))


def _extreme(pick: Callable[[End, End], End], a: Interval, b: Interval) -> Interval:
    return Interval(pick(a.low, b.low), pick(a.high, b.high), a.nan | b.nan)


def _abs(a: Interval) -> Interval:
    return Interval(a.low.max(-a.high).max(0), a.magnitude(), a.nan)


# Integers. These rules give the result before it wraps around.


def _integer(limit: int, rule: Rule) -> Rule:
    """For a rule whose ends fit in 64 bits if its operands are within the limit."""
    return lambda *args: rule(*args).provided(_small(limit, *args), everything(torch.int64))


def _positive(b: Interval) -> Interval:
    return Interval(b.low.max(1), b.high.max(1))


def _quotient(a: Interval, b: Interval) -> Interval:
    by_any = Interval(-a.magnitude(), a.magnitude())
    return _hull(_corners("quotient", a, _positive(b))).provided(b.low > 0, by_any)


def _floor_quotient(a: Interval, b: Interval) -> Interval:
    ends = zip(_corners("quotient", a, _positive(b)), _corners("fmod", a, _positive(b)), strict=True)
    floors = (quotient.unless(rest < 0, quotient - 1) for quotient, rest in ends)
    return _hull(floors).provided(b.low > 0, Interval(-a.magnitude(), a.magnitude()))


def _largest_rest(b: Interval) -> End:
    return (-(b.low.min(-1) + 1)).max(b.high.max(1) - 1)


def _in_one_period(rule: Rule, a: Interval, b: Interval, otherwise: Interval) -> Interval:
    """While the quotient stands still, the rest moves with the dividend."""
    quotient, period = rule(a, b), b.low.max(1)
    stands_still = quotient.low.equals(quotient.high) & b.high.equals(period) & b.low.equals(period)
    start = quotient.low * period
    return Interval(a.low - start, a.high - start).provided(stands_still, otherwise)


def _integer_fmod(a: Interval, b: Interval) -> Interval:
    most = _largest_rest(b)
    by_sign = Interval(a.low.min(0).max(-most), a.high.max(0).min(most))
    return _in_one_period(_INTEGER_RULES["quotient"], a, b, by_sign)


def _integer_remainder(a: Interval, b: Interval) -> Interval:
    by_sign = Interval(b.low.min(-1) + 1, b.high.max(1) - 1)
    return _in_one_period(_INTEGER_RULES["floor_divide"], a, b, by_sign)


def _bitwise_and(a: Interval, b: Interval) -> Interval:
    """It has no bit that an operand lacks."""
    whole = everything(torch.int64)
    first, second = (Interval(End(0, torch.int64), x.high).provided(x.low >= 0, whole) for x in (a, b))
    return Interval(first.low.max(second.low), first.high.min(second.high))


def _bitwise_or(a: Interval, b: Interval) -> Interval:
    at_most_the_sum = Interval(End(0, torch.int64), a.high + b.high)
    return at_most_the_sum.provided((a.low >= 0) & (b.low >= 0), everything(torch.int64))


def _shift(op: str, dtype: torch.dtype, a: Interval, distance: Interval) -> Interval:
    # Further to the left, the ends could pass 64 bits.
    most = min(8 * dtype.itemsize - 1, 31 if op == "shift_left" else 63)
    is_safe = distance.lies_in(0, most) & (_small(2**31, a, distance) if op == "shift_left" else YES)
    return _hull(_corners(op, a, distance.clipped(0, most))).provided(is_safe, everything(dtype))


_INTEGER_RULES: dict[str, Rule] = {
    "add": _integer(2**61, lambda a, b: Interval(a.low + b.low, a.high + b.high)),
    "sub": _integer(2**61, lambda a, b: Interval(a.low - b.high, a.high - b.low)),
    "mul": _integer(2**31, lambda a, b: _hull(_corners("mul", a, b))),
    "square": _integer(2**31, lambda a: _hull(end * end for end in _abs(a)[:2])),
    "neg": _integer(2**62, Interval.negated),
    "abs": _integer(2**62, _abs),
    "quotient": _integer(2**62, _quotient),
    "floor_divide": _integer(2**62, _floor_quotient),
    "fmod": _integer_fmod,
    "remainder": _integer_remainder,
    "and": _bitwise_and,
    "or": _integer(2**61, _bitwise_or),
    "xor": _integer(2**61, _bitwise_or),
}


# Floats


def _add(a: Interval, b: Interval) -> Interval:
    """Rounding keeps order, so the ends need no room for it."""
    cancels = (a.high + b.low).is_nan() | (a.low + b.high).is_nan()
    return settled(a.low + b.low, a.high + b.high, a.nan | b.nan | cancels)


def _sub(a: Interval, b: Interval) -> Interval:
    return _add(a, b.negated())


def _mul(a: Interval, b: Interval) -> Interval:
    nan = a.nan | b.nan | (a.holds(0) & b.is_unbounded()) | (b.holds(0) & a.is_unbounded())
    low, high, _ = _hull(corner.unless(corner.is_nan(), 0) for corner in _corners("mul", a, b))
    return _signed_as_product(_widened(low, high, nan), a, b)


def _square(a: Interval) -> Interval:
    low, high, nan = _abs(a)
    return _signed(_widened(low * low, high * high, nan), NO, high > 0)


def _div(a: Interval, b: Interval) -> Interval:
    low, high, _ = _hull(corner.unless(corner.is_nan(), 0) for corner in _corners("div", a, b))
    ratio = _widened(low, high, a.nan | b.nan | (a.is_unbounded() & b.is_unbounded()))
    return _signed_as_product(ratio, a, b).provided(~b.holds(0), everything(low.dtype))


def _float_fmod(a: Interval, b: Interval) -> Interval:
    # On a CPU, torch's is NaN also where the quotient overflows.
    most, is_defined = b.magnitude(), a.magnitude() < _abs(b).low * 1e37
    return Interval(a.low.min(0).max(-most), a.high.max(0).min(most), a.nan | b.nan | ~is_defined)


def _float_remainder(a: Interval, b: Interval) -> Interval:
    return Interval(b.low.min(0), b.high.max(0), _float_fmod(a, b).nan)


def _monotonic(op: str, a: Interval, least: float = -math.inf, most: float = math.inf) -> Interval:
    """For a function that only rises or only falls from `least` to `most`, and is NaN elsewhere."""
    is_total = least == -math.inf
    low, high, _ = _hull(end.apply(op) for end in (a if is_total else a.clipped(least, most))[:2])
    return _widened(low, high, a.nan if is_total else a.nan | ~a.lies_in(least, most))


def _exponential(op: str, a: Interval) -> Interval:
    """A kernel scales the exponent to base 2, with an error that the function magnifies."""
    return _signed(_monotonic(op, _widened(*a)), NO, YES)


def _sqrt(a: Interval) -> Interval:
    return _signed(_monotonic("sqrt", a, 0), NO, a.high > 0)


def _rsqrt(a: Interval) -> Interval:
    """That of -0.0 is -inf."""
    return _monotonic("rsqrt", a, 0).provided(
        a.low > 0, everything(a.low.dtype)._replace(nan=a.nan | (a.low < 0))
    )


def _pow(a: Interval, b: Interval) -> Interval:
    low, high, _ = _hull(_corners("pow", a, b))
    is_regular = (a.low > 0) | ((a.low >= 0) & (b.low > 0))
    return _signed(_widened(low, high, a.nan | b.nan), NO, YES).provided(is_regular, everything(low.dtype))


def _fmin(a: Interval, b: Interval) -> Interval:
    """It takes the other operand where one is NaN."""
    first, second = (x.high.unless(x.nan, math.inf) for x in (a, b))
    return Interval(a.low.min(b.low), first.min(second), a.nan & b.nan)


def _hypot(a: Interval, b: Interval) -> Interval:
    low, high = (x.apply("hypot", y) for x, y in zip(_abs(a)[:2], _abs(b)[:2], strict=True))
    return _signed(_widened(low, high, a.nan | b.nan), NO, YES)


def _copysign(a: Interval, b: Interval) -> Interval:
    return _where(Interval((b.low > 0) & ~b.nan, (b.high >= 0) | b.nan), _abs(a), _abs(a).negated())


def _within(limit: float, like: Interval, nan: End) -> Interval:
    return _widened(End(-limit, like.low.dtype), End(limit, like.low.dtype), nan)


def _rounding(op: str, a: Interval) -> Interval:
    return Interval(a.low.apply(op), a.high.apply(op), a.nan)


def _within_float32(a: Interval) -> Interval:
    """It moves finite numbers other than 0 into the normal range of float32."""

    def moved(end: End) -> End:
        size = end.apply("abs")
        return end.unless(
            (size > 0) & (size < math.inf), size.max(1.2e-38).min(3.4e38).apply("copysign", end)
        )

    return Interval(moved(a.low), moved(a.high), a.nan)


_DOMAINS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("expm1", "atan", "sinh", "tanh", "asinh", "erf", "erfc"), ()),
    **dict.fromkeys(("log", "log2", "log10"), (0,)),
    **dict.fromkeys(("asin", "acos", "atanh", "erfinv"), (-1, 1)),
    "log1p": (-1,),
    "acosh": (1,),
}


def _on_domain(op: str, a: Interval) -> Interval:
    return _monotonic(op, a, *_DOMAINS[op])


_FLOAT_RULES: dict[str, Rule] = {
    **dict.fromkeys(("add", "rounded_add"), _add),
    **dict.fromkeys(("sub", "rounded_sub"), _sub),
    **dict.fromkeys(("mul", "rounded_mul"), _mul),
    **dict.fromkeys(("div", "fast_div"), _div),
    **dict.fromkeys(("sqrt", "fast_sqrt"), _sqrt),
    **dict.fromkeys(("sin", "cos"), lambda a: _within(1, a, a.nan | a.is_unbounded())),
    **dict.fromkeys(("larger", "smaller"), Interval.union),
    **{op: functools.partial(_exponential, op) for op in ("exp", "exp2")},
    **{op: functools.partial(_rounding, op) for op in ("floor", "ceil", "round", "trunc")},
    **{op: functools.partial(_on_domain, op) for op in _DOMAINS},
    "fast_log1p": functools.partial(_on_domain, "log1p"),
    "fmin": _fmin,
    "square": _square,
    "neg": Interval.negated,
    "abs": _abs,
    "fmod": _float_fmod,
    "remainder": _float_remainder,
    "rsqrt": _rsqrt,
    "pow": _pow,
    "hypot": _hypot,
    "copysign": _copysign,
    "cosh": lambda a: _monotonic("cosh", _abs(a)),
    "atan2": lambda a, b: _within(math.pi, a, a.nan | b.nan),
    "within_float32": _within_float32,
}

_CONDITION_RULES: dict[str, Rule] = {
    "not": _not,
    "and": _and,
    "or": _or,
    "xor": lambda a, b: _and(_or(a, b), _not(_and(a, b))),
}

_COMMON_RULES: dict[str, Rule] = {
    "lt": lambda a, b: _below("lt", a, b),
    "le": lambda a, b: _below("le", a, b),
    "gt": lambda a, b: _below("lt", b, a),
    "ge": lambda a, b: _below("le", b, a),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "where": _where,
    "minimum": functools.partial(_extreme, End.min),
    "maximum": functools.partial(_extreme, End.max),
}


def _cast(a: Interval, dtype: torch.dtype) -> Interval:
    if dtype == torch.bool:
        return everything(dtype) if a.is_float else Interval(~a.holds(0), ~a.lies_in(0, 0))
    if dtype.is_floating_point:
        return settled(a.low.cast(dtype), a.high.cast(dtype), a.nan)
    if not a.is_float:
        return fitted(Interval(a.low.cast(torch.int64), a.high.cast(torch.int64)), dtype)
    low, high = (end.cast(torch.int64) for end in a.clipped(-(2.0**62), 2.0**62)[:2])
    is_defined = a.lies_in(-(2.0**62), 2.0**62) & ~a.nan
    return fitted(Interval(low, high), dtype).provided(is_defined, everything(dtype))


def of_op(op: str, dtype: torch.dtype, args: Sequence[Interval]) -> Interval:
    """An op with no rule may give anything. Beside the IR's, it knows "square" and the floored divisions."""
    if op == "cast":
        return _cast(args[0], dtype)
    if op in _COMMON_RULES:
        return _COMMON_RULES[op](*args)
    if dtype.is_floating_point or dtype == torch.bool:
        rule = (_CONDITION_RULES if dtype == torch.bool else _FLOAT_RULES).get(op)
        return rule(*args) if rule else everything(dtype)
    if op in ("shift_left", "shift_right"):
        return fitted(_shift(op, dtype, *args), dtype)
    if op == "not":
        ones = End(-1 if dtype.is_signed else dtypes.highest(dtype), torch.int64)
        return Interval(ones - args[0].high, ones - args[0].low)
    return fitted(_INTEGER_RULES[op](*args), dtype) if op in _INTEGER_RULES else everything(dtype)


def of_float_sum(terms: Interval, count: End, total: Callable[[End], End]) -> Interval:
    """Of up to `count` terms, added in any order. `total` adds up an end of them all.

    The two signs are summed apart, since the error is relative to each and either may overflow by itself.
    """
    dtype = terms.low.dtype
    error = (count.cast(dtype) + ULPS) * (2 * torch.finfo(dtype).eps)

    def of_positive(x: Interval) -> Interval:
        low, high = total(x.low.max(0)), total(x.high.max(0))
        # Beyond this the errors compound.
        rough = _widened(low, high, NO, error).provided(error < 1, everything(dtype)._replace(nan=NO))
        return _signed(rough, NO, high > 0)

    result = _sub(of_positive(terms), of_positive(terms.negated()))
    return result._replace(nan=result.nan | terms.nan)
