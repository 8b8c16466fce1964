"""Sines and cosines of float32 for the terms of sums. A library's take 30 instructions and a branch each."""

from __future__ import annotations

from ...library.source import Definitions
from . import assembly

MAX_PACK = 8

_NEAR_ANGLE = """\
    \"\"\"An equal angle within {limit:g}. Only the threads that have a larger one take its remainder.\"\"\"
    return tl.inline_asm_elementwise(
        \"\"\"{code}\"\"\",
        "{constraints}", [x], tl.float32, True, {pack},
    )"""

# Adding 1.5 * 2**23 rounds to an integer, whose last bit is then that of the float.
_BY_POLYNOMIAL = """\
    \"\"\"A minimax fit around the nearest zero, good to 3 ulp.\"\"\"
    x = {near}(x)
    rounded = {rounded}
    turns = {turns}
    rest = tl.fma(turns, -3.1415927410125732, x)
    rest = tl.fma(turns, 3.4302490200117637e-15, tl.fma(turns, 8.742277657347586e-08, rest))
    square = rest * rest
    fit = tl.fma(tl.fma(square, 2.604977e-06, -0.00019809259), square, 0.008333062)
    fit = tl.fma(tl.fma(fit, square, -0.1666666), square, 1.0) * rest
    sign = rounded.to(tl.int32, bitcast=True) << 31
    return (fit.to(tl.int32, bitcast=True) + sign).to(tl.float32, bitcast=True)"""
_ZEROS = {
    "sin": {"rounded": "tl.fma(x, 0.31830987, 12582912.0)", "turns": "rounded - 12582912.0"},
    "cos": {"rounded": "tl.fma(x, 0.31830987, 0.5) + 12582912.0", "turns": "rounded - 12582912.0 - 0.5"},
}

# The hardware's own remainder is off by 1e-7 of the angle.
HARDWARE_ANGLE = 20.0
_IN_HARDWARE = {
    "cos": "    return libdevice.fast_cosf({near}(x))",
    "sin": """\
    \"\"\"The instruction's error is absolute, so a small angle takes a fit in its cosine.\"\"\"
    x = {near}(x)
    small = tl.fma(libdevice.fast_cosf(x), 0.3336, 0.6664) * x
    return tl.where(tl.abs(x) < 0.17, small, libdevice.fast_sinf(x))""",
}


def function(op: str, has_partner: bool, per_thread: int, definitions: Definitions) -> str:
    """A sine and a cosine of one angle take the hardware's instructions, which are good to about 5e-7."""
    limit, results = HARDWARE_ANGLE if has_partner else assembly.FAR_ANGLE, range(min(per_thread, MAX_PACK))
    body = _NEAR_ANGLE.format(
        limit=limit,
        code=f"\n{' ' * 8}".join(assembly.near_angles(len(results), limit)),
        constraints=",".join([*("=f" for _ in results), *map(str, results)]),
        pack=len(results),
    )
    near = definitions.add("near_angle", ["x"], body)
    if has_partner:
        return definitions.add(f"paired_{op}", ["x"], _IN_HARDWARE[op].format(near=near))
    return definitions.add(f"quick_{op}", ["x"], _BY_POLYNOMIAL.format(near=near, **_ZEROS[op]))
