"""The PTX that kernels spell out. `runtime/cuda/emulation.py` has each instruction for the interpreter."""

from __future__ import annotations

import math

import torch

from ...ir import dtypes

ROUND_TO_BFLOAT16 = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
MOVE = "mov.b32 $0, $1;"

# The letter of each dtype's registers, and its name in PTX.
_REGISTERS = {
    torch.int32: ("r", "s32"),
    torch.int64: ("l", "s64"),
    torch.float32: ("f", "f32"),
    torch.float64: ("d", "f64"),
}


def _with_effect(code: str, constraints: str, operands: list[str], dtype: torch.dtype = torch.int32) -> str:
    """Triton wants a result even of an instruction that has none."""
    listed, kind = ", ".join(operands), dtypes.name_of(dtype)
    return f'tl.inline_asm_elementwise("{code}", "{constraints}", [{listed}], tl.{kind}, False, 1)'


def shared_table(size: int) -> str:
    return _with_effect(f"{{ .shared .align 16 .b8 table[{size}]; mov.u32 $0, table; }}", "=r", [])


def shared_zero(address: str) -> str:
    return _with_effect("st.shared.s32 [$1], 0;", "=r,r", [address])


def shared_load(dtype: torch.dtype, address: str) -> str:
    letter, kind = _REGISTERS[dtype]
    return _with_effect(f"ld.shared.{kind} $0, [$1];", f"={letter},r", [address], dtype)


def shared_atomic(action: str, dtype: torch.dtype, address: str, wanted: str, *term: str) -> str:
    """To "count" adds a literal 1, which a warp does in one step even if all its lanes meet."""
    letter, kind = _REGISTERS[dtype]
    operation = f"max.{kind}" if action == "max" else f"add.{kind.replace('s', 'u')}"
    code = f"{{ .reg .pred p; setp.ne.s32 p, $2, 0; @p red.shared.{operation} [$1], {'$3' if term else 1}; }}"
    constraints = ",".join(["=r,r,r", *[letter] * len(term)])
    return _with_effect(code, constraints, [address, f"{wanted}.to(tl.int32)", *term])


FAR_ANGLE = 2.0**17
# Doubles that happen to lie close to a multiple of 2 pi, and what each lacks of it.
_PERIODS = {
    float.fromhex("0x1.e0664dbedfec5p85"): 1.9466590442353616e-16,
    float.fromhex("0x1.065c829d6873p41"): 6.004489456758327e-17,
    math.tau: 2.4492935982947064e-16,
}


def _near_angle(angle: str) -> list[str]:
    """A fused multiply-add takes the remainder by each period exactly, and `lack` collects their errors."""
    lines = [f"cvt.f64.f32 rest, {angle}; mov.f64 lack, 0.0;"]
    for period, lack in _PERIODS.items():
        lines.append(f"mul.f64 n, rest, {1 / period}; cvt.rni.f64.f64 n, n;")
        lines.append(f"fma.rn.f64 rest, n, {-period}, rest; fma.rn.f64 lack, n, {-lack}, lack;")
    lines.append(f"add.f64 rest, rest, lack; abs.f32 size, {angle}; setp.gt.f32 far, size, {FAR_ANGLE};")
    return [*lines, f"@far cvt.rn.f32.f64 {angle}, rest;"]


def _within_pi(angle: str, limit: float) -> list[str]:
    """Adding 1.5 * 2**23 rounds to an integer. No angle's bits may depend on those beside it."""
    return [
        f"abs.f32 size, {angle}; setp.gt.f32 far, size, {limit};",
        f"fma.rn.f32 size, {angle}, {1 / math.tau}, 12582912.0; sub.rn.f32 size, size, 12582912.0;",
        *(
            f"@far fma.rn.f32 {angle}, size, {-part}, {angle};"
            for part in (6.2831854820251465, -1.7484556e-07)
        ),
    ]


def near_angles(count: int, limit: float) -> list[str]:
    """In place, for so many that share their branches: each becomes an equal angle within the limit."""
    angles = [f"${k}" for k in range(count)]
    lines = ["{ .reg .f32 size, most; .reg .f64 rest, lack, n; .reg .pred far; abs.f32 most, $0;"]
    lines += [f"abs.f32 size, {angle}; max.f32 most, most, size;" for angle in angles[1:]]
    if limit < FAR_ANGLE:
        lines.append(f"setp.gt.f32 far, most, {limit}; @!far bra DONE;")
    lines.append(f"setp.gt.f32 far, most, {FAR_ANGLE}; @!far bra NEAR;")
    lines += [*(line for angle in angles for line in _near_angle(angle)), "NEAR:"]
    if limit < FAR_ANGLE:
        lines += [line for angle in angles for line in _within_pi(angle, limit)]
    return [*lines, "DONE: }"]
