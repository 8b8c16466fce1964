"""Finds the float32 sines and cosines that are only factors of a sum's terms, and so may lose a few ulp."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from .. import ir
from ..ir import Expr, Fold


def in_sums(roots: Sequence[Expr], exact: Collection[Expr]) -> dict[Expr, bool]:
    """With whether each has a partner, which is the other function of its angle."""
    nodes = ir.walk(roots)
    waves = [x for x in nodes if ir.is_op(x, "sin", "cos") and x.dtype == torch.float32]
    if not waves:
        return {}
    carriers = set(waves)
    for node in nodes:
        if _factors(node, carriers):
            carriers.add(node)
    strict = {*roots, *exact}
    for node in reversed(nodes):
        if isinstance(node, Fold) and node.reduction == "sum" and not (node.running or node in exact):
            loose: Sequence[Expr] = node.operands
        else:
            loose = () if node in strict else _factors(node, carriers)
        strict.update(arg for arg in node.args if arg not in loose)
    found = [wave for wave in waves if wave not in strict]
    return {x: sum(other.args == x.args for other in found) > 1 for x in found}


def _factors(node: Expr, carriers: Collection[Expr]) -> Sequence[Expr]:
    """The operands whose waves scale all of it. In 1 - cos(x) they do not, and a small error would show."""
    if ir.is_op(node, "add", "sub", "add_product"):
        addends = node.args[:1], node.args[1:]
        return node.args if all(any(x in carriers for x in each) for each in addends) else ()
    if ir.is_op(node, "mul", "neg", "div", "fast_div", "where"):
        linear = node.args[:1] if ir.is_op(node, "div", "fast_div") else node.args
        return [arg for arg in linear if arg in carriers]
    return ()
