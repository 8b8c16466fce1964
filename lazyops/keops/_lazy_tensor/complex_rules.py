"""What an operation means when one of its operands is complex."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazyops.keops._operations import term
from lazyops.keops._terms import Term

MAKING_COMPLEX = frozenset({"Real2Complex", "Imag2Complex", "ComplexExp1j"})

_WITH_COMPLEX_RESULT = {
    "Add": "ComplexAdd", "Subtract": "ComplexSubtract", "Mult": "ComplexMult", "Divide": "ComplexDivide",
    "Exp": "ComplexExp", "Sum": "ComplexSum", "Conj": "Conj", "Concat": "Concat", "Normalize": "Normalize",
}  # fmt: skip
_WITH_REAL_RESULT = {
    "Abs": "ComplexAbs",
    **{name: name for name in ("ComplexReal", "ComplexImag", "ComplexAngle", "SqNorm2", "Norm2")},
}


def applied(
    name: str, operands: Sequence[Term], are_complex: Sequence[bool], parameters: Sequence[Any]
) -> tuple[Term, bool]:
    """The result, and whether it is complex."""
    if name == "Mult" and not all(are_complex):
        return term("ComplexRealScal", *(operands if are_complex[1] else operands[::-1])), True
    if name == "Divide" and not are_complex[1]:
        return term("ComplexRealScal", term("Inv", operands[1]), operands[0]), True
    z, *others = (
        x if flag else term("Real2Complex", x) for x, flag in zip(operands, are_complex, strict=True)
    )
    if name in _WITH_COMPLEX_RESULT:
        return term(_WITH_COMPLEX_RESULT[name], z, *others), True
    if name in _WITH_REAL_RESULT:
        return term(_WITH_REAL_RESULT[name], z), False
    match name:
        case "Minus":
            return term("ComplexRealScal", -1, z), True
        case "Square":
            return term("ComplexPow", z, 2), True
        case "Pow" if isinstance(parameters[0], int):
            return term("ComplexPow", z, parameters[0]), True
        case "Elem" | "Extract":
            start, length = (*parameters, 1)[:2]
            return term("Extract", z, 2 * start, 2 * length), True
        case "SqDist":
            return term("SqNorm2", term("ComplexSubtract", z, *others)), False
    raise TypeError(f"{name} is not defined for complex LazyTensors. Apply it to .real and .imag.")
