"""Pieces of source: expressions that know when they need parentheses."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

ATOM = 100
UNARY = 8

# Python's own precedences, for the primitives that every target spells as an operator.
OPERATORS = {
    "eq": ("==", 1),
    "ne": ("!=", 1),
    "lt": ("<", 1),
    "le": ("<=", 1),
    "gt": (">", 1),
    "ge": (">=", 1),
    "or": ("|", 2),
    "xor": ("^", 3),
    "and": ("&", 4),
    "shift_left": ("<<", 5),
    "shift_right": (">>", 5),
    "add": ("+", 6),
    "sub": ("-", 6),
    "mul": ("*", 7),
    "div": ("/", 7),
}


class Text(NamedTuple):
    code: str
    precedence: int = ATOM

    def __str__(self) -> str:
        return self.code

    def at(self, precedence: int) -> str:
        return self.code if self.precedence >= precedence else f"({self.code})"


def infix(left: Text, symbol: str, precedence: int, right: Text) -> Text:
    # Comparisons would chain, so they are bracketed on both sides.
    return Text(f"{left.at(max(precedence, 2))} {symbol} {right.at(precedence + 1)}", precedence)


def prefix(symbol: str, operand: Text) -> Text:
    return Text(f"{symbol}{operand.at(UNARY + 1)}", UNARY)


def call(function: str, *args: object) -> Text:
    return Text(f"{function}({listed(args)})")


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def subscript(index: Sequence[object]) -> str:
    return f"[{listed(index)}]" if index else ""


def together(items: Sequence[object]) -> str:
    """One item as it is, and several as a tuple."""
    return str(items[0]) if len(items) == 1 else f"({listed(items)})"


def literal(value: float) -> Text:
    if not math.isfinite(value):
        return Text(f'float("{value}")')
    return Text(repr(value), UNARY if repr(value).startswith("-") else ATOM)


def index_name(count: int) -> str:
    """The name of a kernel's first, second, ... loop variable."""
    letters = "ijklmpqrs"
    return letters[count] if count < len(letters) else f"i{count}"
