"""Sums that are masked outside a range, as the gradient of windows is: where(0 <= i - j < n, x[i - j], 0).

Most stretches of such a loop lie wholly inside the range, and need neither mask nor clamp, or wholly outside.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from .. import ir
from ..analysis import affine
from ..ir import Expr, Fold, Part, Size, Var

_TRUE = ir.const(True, torch.bool)


def _length_in(bound: Expr) -> int | None:
    size = bound.args[0] if ir.is_op(bound, "cast") else bound
    return size.value if isinstance(size, Size) and size.value < torch.iinfo(bound.dtype).max else None


def _ranges(fold: Fold) -> dict[Expr, Expr]:
    """The indices that the mask keeps in range, each with its length, if they move by at most one a term."""
    term, forms = fold.operands[0], affine.Forms()
    if fold.reduction != "sum" or not ir.is_op(term, "where") or not ir.is_const(term.args[2], 0):
        return {}
    facts = ir.outermost(term.args[:1], lambda node: not ir.is_op(node, "and"))
    above = {fact.args[0] for fact in facts if ir.is_op(fact, "ge") and ir.is_const(fact.args[1], 0)}
    return {
        index: length
        for index, length in (fact.args for fact in facts if ir.is_op(fact, "lt"))
        if index in above and index.dtype in affine.INDEX_DTYPES and _length_in(length)
        if forms[index].step(fold.var) in (-1, 0, 1)
    }


def with_masks_inside(roots: Sequence[Expr], over: Var) -> list[Expr]:
    """Give a sum the mask that its result is under."""

    def pass_on(_: Expr, node: Expr) -> Expr:
        if not ir.is_op(node, "where") or ir.folds_in(ir.walk(node.args[:1])):
            return node
        condition, value, otherwise = node.args
        masked: dict[Expr, Expr] = {}
        for total in ir.outermost([value], lambda each: isinstance(each, Part)):
            assert isinstance(total, Part)
            if total.fold.var is over and total.fold.reduction == "sum" and condition.free <= total.free:
                term = ir.apply("where", condition, *total.fold.operands, 0)
                if _ranges(fold := ir.fold("sum", over, [term])):
                    masked[total] = ir.part(fold, 0)
        return ir.apply("where", condition, *ir.replace([value], masked), otherwise) if masked else node

    return ir.transform(roots, pass_on)


def operands_inside(fold: Fold) -> Sequence[Expr]:
    """The operands for a stretch that stays in range."""
    ranges = _ranges(fold)
    facts = {ir.apply("lt", *each) for each in ranges.items()}
    facts |= {ir.apply("ge", index, 0) for index in ranges}

    def simplify(old: Expr, node: Expr) -> Expr:
        if old in facts:
            return _TRUE
        index, last = affine.clamped(old)
        if last is not None and index in ranges and _length_in(ranges[index]) == last.value + 1:
            return affine.clamped(node)[0]
        return node.args[1] if ir.is_op(node, "and", "where") and node.args[0] is _TRUE else node

    return ir.transform(fold.operands, simplify, enters=lambda node: not isinstance(node, Fold))


def flags(folds: Sequence[Fold]) -> list[Expr | None]:
    """For folds that share a loop: whether some term is out of range, and whether all are.

    Either is None if that cannot be.
    """
    over, (start, stop, _), forms = folds[0].var, folds[0].span, affine.Forms()
    ends = start, stop - 1
    # Of indices that are a constant apart, the smallest and the largest speak for all.
    groups: dict[tuple[Hashable, Expr], list[tuple[int, Expr, Fold]]] = defaultdict(list)
    for fold in folds:
        for index, length in _ranges(fold).items():
            groups[forms[index].base, length].append((forms[index].offset, index, fold))
    some: list[Expr] = []
    every: list[Expr] = []
    for (_, length), members in groups.items():
        extremes = [pick(members, key=lambda member: member[0])[1] for pick in (min, max)]
        corners = [corner for end in ends for corner in ir.substitute(extremes, over, end)]
        for op, bound in (("lt", 0), ("ge", length)):
            beyond = [ir.apply(op, corner, bound) for corner in corners]
            some += beyond
            if {fold for _, _, fold in members} == {*folds}:
                every.append(ir.chained("and", dict.fromkeys(beyond)))
    return [ir.chained("or", dict.fromkeys(each)) if each else None for each in (some, every)]
