"""Finds the exact float32 divisions whose many dividends share a divisor, and so can share its reciprocal."""

from __future__ import annotations

from collections.abc import Collection

import torch

from .. import ir
from ..ir import Expr
from ..ir.formula import SHORT_AXIS


def by_reciprocal(nodes: Collection[Expr], exact: Collection[Expr]) -> set[Expr]:
    """A remainder has the same bits that way, and so has a quotient above 1e-23.

    A smaller one may differ in its last bit, so all its `exact` users must lose that, as `round` does.
    """
    steady = {x for x in nodes if ir.is_op(x, "div", "fmod") and x.dtype == torch.float32 and _is_steady(x)}
    quotients = {x for x in steady if ir.is_op(x, "div")}
    hidden, shown = set(), set()
    for user in nodes:
        for quotient in quotients.intersection(user.args):
            if _hides_last_bit(user, quotient):
                hidden.add(quotient)
            elif user in exact or not isinstance(user, ir.Apply):
                shown.add(quotient)
    return (steady - quotients) | (hidden - shown).intersection(exact)


def _depth(node: Expr) -> int:
    """That of the innermost long loop that it changes in."""
    return max((x.level for x in node.free if x.extent > SHORT_AXIS), default=-1)


def _is_steady(division: Expr) -> bool:
    return _depth(division.args[1]) < _depth(division)


def _hides_last_bit(user: Expr, quotient: Expr) -> bool:
    """Beside a 0 it shows in a sum or a comparison. With one divisor for all, every kernel still agrees."""
    dividend, divisor = quotient.args
    is_cutoff = ir.is_op(user, *ir.COMPARISONS) and ir.is_op(dividend, "sqrt")  # a root is never subnormal
    if is_cutoff or ir.is_op(user, "add", "sub", "rounded_add", "rounded_sub"):
        return all(_depth(x) < 0 for x in (divisor, *user.args) if x is not quotient)
    return ir.is_op(user, "round", "trunc")
