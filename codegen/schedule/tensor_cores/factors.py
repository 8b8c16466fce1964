"""An expression as a list of factors, so that those which a loop does not vary can leave it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import torch

from ... import ir
from ...ir import Expr, Var

# Repeated squaring doubles the count with every node.
MAX_FACTORS = 32


def number(value: float) -> Expr:
    return ir.const(value, torch.float32)


def factors_of(expr: Expr, opens: Callable[[Expr], bool]) -> list[Expr]:
    found: list[Expr] = []
    stack = [expr]
    while stack:
        node = stack.pop()
        if not opens(node) or len(found) + len(stack) >= MAX_FACTORS:
            found.append(node)
        elif ir.is_op(node, "mul"):
            stack += reversed(node.args)
        elif ir.is_op(node, "neg", "div", "fast_div"):
            found.append(number(-1) if ir.is_op(node, "neg") else reciprocal(node.args[1]))
            stack.append(node.args[0])
        else:
            found.append(node)
    return found


def reciprocal(value: Expr) -> Expr:
    return ir.apply("fast_div", 1, value)


def product(factors: Iterable[Expr]) -> Expr:
    """The factors with the fewest variables first, so that loops hoist their product."""
    ordered = sorted((each for each in factors if not ir.is_const(each, 1)), key=lambda each: len(each.free))
    return ir.chained("mul", ordered) if ordered else number(1)


def times(*factors: Expr | float) -> Expr:
    return product(each if isinstance(each, Expr) else number(each) for each in factors)


def by_dependence(factors: Sequence[Expr], on: Var) -> tuple[list[Expr], list[Expr]]:
    """Those without the variable, and those with it."""
    return [each for each in factors if on not in each.free], [each for each in factors if on in each.free]


def absolute(value: Expr) -> Expr:
    return ir.apply("abs", value)


def is_finite(value: Expr) -> Expr:
    return ir.apply("lt", absolute(value), math.inf)


def differ(a: Expr, b: Expr) -> Expr:
    return ir.apply("xor" if a.dtype == torch.bool else "ne", a, b)
