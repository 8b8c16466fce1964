"""The passes, in order."""

from __future__ import annotations

from .emit import notation
from .ir.formula import Formula
from .lower.lowering import lower


def in_notation(formula: Formula, most_lines: int) -> list[str]:
    return notation.formulas(lower(formula), most_lines)
