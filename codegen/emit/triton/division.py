"""Exact float32 divisions in Triton. The compiler takes what depends on the divisor alone out of a loop."""

from __future__ import annotations

from ...library.source import Definitions

# A zero would take the division's slow path. Its stand-in overflows for no divisor but zero.
_DIVIDE = """\
    ratio = tl.div_rn(tl.where(x == 0, 1e-9, x), y)
    return tl.where(x == 0, x * ratio, ratio)"""

_BY_RECIPROCAL = """\
    \"\"\"The product with the reciprocal, corrected by its exact error.\"\"\"
    # A power of two keeps that error and the reciprocal normal.
    raising = (0x7E800000 - (y.to(tl.int32, bitcast=True) & 0x7F800000)).to(tl.float32, bitcast=True)
    scale = libdevice.copysign(tl.where(tl.abs(y) > 1e30, 2.0**-64, tl.maximum(raising, 1.0)), y)
    size = y * scale
    inverse = tl.div_rn(1.0, size)
    x *= scale
    ratio = x * inverse
    excess = tl.fma(ratio, tl.where(size < float("inf"), size, 0.0), x * -1.0)
    # The clamp drops the NaN of an infinite ratio. A test would take a flag, of which a thread has few.
    excess = tl.minimum(tl.maximum(excess, -1e38), 1e38)
    return tl.fma(excess, tl.where(size > 0, inverse * -1.0, 0.0), ratio)"""

_LONG_FMOD = """\
@triton.jit(noinline=True)
def $(x, y):
    return libdevice.fmod(x, y)"""

# The interpreter takes the branch for a whole tile, hence the second test.
_SETTLE = """\
    if is_far:
        rest = tl.where(is_far, {long_fmod}(x, y), rest)
    return rest"""

_FMOD = """\
    \"\"\"Exact. Only a quotient beyond 2**21 or an extreme divisor takes the long way.\"\"\"
    size = tl.abs(y)
    limit = tl.where((size > 1e-37) & (size < 1e37), size * 2097152.0, 0.0)
    # Adding 1.5 * 2**23 rounds to an integer.
    quotient = tl.fma(tl.abs(x), tl.div_rn(1.0, size), 12582912.0) - 12582912.0
    rest = tl.fma(quotient, size * -1.0, tl.abs(x))
    rest = libdevice.copysign(tl.where(rest < 0, rest + size, rest), x)
    return tl.map_elementwise({settle}, rest, x, y, ~(tl.abs(x) < limit))"""


def divide(definitions: Definitions) -> str:
    return definitions.add("divide", ["x", "y"], _DIVIDE)


def by_reciprocal(op: str, definitions: Definitions) -> str:
    if op == "div":
        return definitions.add("divide_by_reciprocal", ["x", "y"], _BY_RECIPROCAL)
    body = _SETTLE.format(long_fmod=definitions.add_source("long_fmod", _LONG_FMOD))
    settle = definitions.add("settle_fmod", ["rest", "x", "y", "is_far"], body)
    return definitions.add("fmod_by_reciprocal", ["x", "y"], _FMOD.format(settle=settle))
