"""Takes arithmetic on positions in 32 bits, where intervals prove that 64 are not needed.

torch's ranges are int64. A GPU needs several instructions to subtract or compare those, and a slow one to
make a float of them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .. import ir
from ..analysis.intervals import Intervals
from ..ir import Apply, Const, Expr

# A narrow value is within this, so one that is clamped just beyond it compares as it did.
LIMIT = 2**31 - 2
_EXACT = ("add", "sub", "mul", "neg", "abs", "minimum", "maximum", "quotient", "fmod", "where")


def narrowed(roots: Sequence[Expr]) -> list[Expr]:
    """Positions past the end of an axis may wrap. Their lanes are masked, and so are loads by them."""
    known = Intervals()

    def fits(node: Expr) -> bool:
        return known[node].lies_in(-LIMIT, LIMIT).value is True

    def narrow(node: Expr) -> Expr | None:
        if isinstance(node, Const):
            return ir.const(node.value, torch.int32) if abs(node.value) <= LIMIT else None
        return node.args[0] if ir.is_op(node, "cast") and node.args[0].dtype == torch.int32 else None

    def rule(old: Expr, node: Expr) -> Expr:
        if not isinstance(node, Apply) or node.args[-1].dtype != torch.int64 or not node.free:
            return node
        if node.op == "cast":
            return ir.cast(narrow(node.args[0]) or node.args[0], node.dtype)
        is_comparison = node.op in ir.COMPARISONS
        if not is_comparison and not (node.op in _EXACT and fits(old)):
            return node
        args = []
        for before, arg in zip(old.args, node.args, strict=True):
            own = arg if arg.dtype == torch.bool else narrow(arg)
            if own is None and not arg.free and fits(before):
                own = ir.cast(arg, torch.int32)
            elif own is None and not arg.free and is_comparison and any(map(fits, old.args)):
                own = ir.cast(
                    ir.apply("minimum", ir.apply("maximum", arg, -LIMIT - 1), LIMIT + 1), torch.int32
                )
            if own is None:
                return node
            args.append(own)
        return ir.cast(ir.apply(node.op, *args), node.dtype)

    return ir.transform(roots, rule)
