"""Finds the sums that are matrix products: inner ones for each pair, and outer ones over the pairs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ... import ir
from ...ir import Expr, Fold, Part, Var, dtypes
from ...ir.formula import SHORT_AXIS
from .factors import by_dependence, factors_of, number, product

MAX_OUTER_PRODUCTS = 3


@dataclass(frozen=True)
class Inner:
    """The sum over a variable of left * right or, for a distance, of ((left - right) * scale)**2."""

    over: Var
    left: Expr
    right: Expr
    scale: Expr | None = None

    @property
    def is_distance(self) -> bool:
        return self.scale is not None

    @property
    def value(self) -> Expr:
        if self.scale is None:
            return ir.reduced("sum", self.over, self.left * self.right)
        gap = product([self.left - self.right, self.scale])
        return ir.reduced("sum", self.over, gap * gap)

    @property
    def is_plain(self) -> bool:
        return self.scale is None or ir.is_const(self.scale, 1)

    @property
    def half(self) -> torch.dtype | None:
        """The dtype in which both operands go into the product as they are, if there is one."""
        return half_of(self.left) if self.is_plain and half_of(self.left) == half_of(self.right) else None

    @property
    def may_have_negative_weights(self) -> bool:
        """They make the scale NaN, which only the guard repairs."""
        return self.scale is not None and any(ir.is_op(node, "sqrt") for node in ir.walk([self.scale]))


@dataclass(frozen=True)
class Outer:
    """`outside` times the sum over the terms of weight * table."""

    outside: Expr
    weight: Expr
    table: Expr
    # The inner product whose right side the table is. For a distance, left - right stands in its place.
    source: Inner | None
    # Whether the formula has that inner product, or only the differences of a distance.
    has_source: bool = True
    # Of the difference. The gradient to a lengthscale has its square.
    power: int = 1

    @property
    def reuses_pieces(self) -> bool:
        return self.has_source and self.source is not None and self.source.is_plain and not self.source.half


def half_of(value: Expr) -> torch.dtype | None:
    return value.args[0].dtype if ir.is_op(value, "cast") and value.args[0].dtype in dtypes.HALVES else None


def with_inner_products(
    values: Sequence[Expr], rows: Var, terms: Var
) -> tuple[list[Expr], list[Inner]] | None:
    """The values in terms of `Inner.value`. None if a pair needs any other loop."""
    found: dict[Expr, Inner] = {}

    def normalised(_: Expr, node: Expr) -> Expr:
        if isinstance(node, Part) and (match := _inner(node.fold, rows, terms)):
            outside, inner = match
            found[inner.value] = inner
            return product([*outside, inner.value])
        is_slow = isinstance(node, ir.Apply) and node.op in ("sqrt", "div") and node.dtype == torch.float32
        if is_slow and not found.keys().isdisjoint(ir.walk([node])):  # no bit of it is exact anyway
            return ir.apply("fast_sqrt" if ir.is_op(node, "sqrt") else "fast_div", *node.args)
        return node

    values = ir.transform(values, normalised, enters=lambda node: {rows, terms} <= node.free)
    loops = [node for node in ir.walk(values) if isinstance(node, Part) and {rows, terms} <= node.free]
    return (list(values), list(found.values())) if all(loop in found for loop in loops) else None


def _inner(fold: Fold, rows: Var, terms: Var) -> tuple[list[Expr], Inner] | None:
    over, pair = fold.var, {rows, terms}
    is_float32_sum = fold.reduction == "sum" and fold.dtype == torch.float32 and fold.is_total
    if not is_float32_sum or over.extent <= SHORT_AXIS or not pair <= fold.free:
        return None
    factors = factors_of(fold.operands[0], lambda node: {over, *pair} <= node.free)
    outside, factors = by_dependence(factors, over)
    weights, left, right, both = (
        [each for each in factors if each.free & pair == sides] for sides in (set(), {rows}, {terms}, pair)
    )
    if left and right and not both:
        return outside, Inner(over, product([*left, *weights]), product(right))
    if left or right or len(both) != 2 or both[0] is not both[1]:
        return None
    gap = both[0].args[0] if ir.is_op(both[0], "abs") else both[0]
    if not (sides := _sides(gap, rows, terms)) or not all(over in side.free for side in sides):
        return None
    counts = Counter(weights)
    scale = [weight for weight, count in counts.items() for _ in range(count // 2)]
    if unpaired := [weight for weight, count in counts.items() if count % 2]:
        scale.append(ir.apply("sqrt", product(unpaired)))
    return outside, Inner(over, *sides, product(scale))


def _sides(gap: Expr, rows: Var, terms: Var) -> tuple[Expr, Expr] | None:
    """The operands of a difference of a row's value and a term's, the row's first."""
    if not ir.is_op(gap, "sub", "add"):
        return None
    left, right = gap.args if rows in gap.args[0].free else gap.args[::-1]
    if terms in left.free or rows in right.free:
        return None
    return left, -right if ir.is_op(gap, "add") else right


def outer_products(
    term: Expr, rows: Var, terms: Var, columns: Var, inners: Sequence[Inner]
) -> list[Outer] | None:
    """Products that add up to the sum of the term."""

    def has_all(node: Expr) -> bool:
        return {rows, terms, columns} <= node.free

    found: list[Outer] = []
    pending: list[tuple[list[Expr], tuple[Expr, ...]]] = [([term], ())]
    while pending and len(found) + len(pending) <= MAX_OUTER_PRODUCTS:
        unopened, conditions = pending.pop()
        factors = [factor for each in unopened for factor in factors_of(each, has_all)]
        outside, factors = by_dependence(factors, terms)
        weights, wide = by_dependence(factors, columns)
        tables, mixed = by_dependence(wide, rows)
        weight = product(weights)
        for condition in conditions:
            weight = ir.apply("where", condition, weight, 0)
        if tables and not mixed and rows in weight.free:
            table = product(tables)
            alike = (x for x in inners if not x.is_distance and _are_alike(_along(x, columns)[1:], (table,)))
            found.append(Outer(product(outside), weight, table, next(alike, None)))
            continue
        if len(set(mixed)) != 1 or len(mixed) > 2:
            return None
        node, others, power = mixed[0], [*outside, *weights, *tables], len(mixed)
        may_be_gap = not tables and rows in weight.free
        distance = _distance_along(node, rows, terms, columns, inners) if may_be_gap else None
        if distance is not None and (power == 1 or distance in inners):
            sign = number(1 if rows in node.args[0].free or ir.is_op(node, "add") or power == 2 else -1)
            table = _along(distance, columns)[1]
            found.append(Outer(product([sign, *outside]), weight, table, distance, distance in inners, power))
        elif power == 2:
            return None
        elif ir.is_op(node, "add", "sub") and all(map(has_all, node.args)):
            sign = number(1 if ir.is_op(node, "add") else -1)
            pending += [([*others, node.args[0]], conditions), ([*others, sign, node.args[1]], conditions)]
        elif ir.is_op(node, "where") and columns not in node.args[0].free and ir.is_const(node.args[2], 0):
            pending.append(([*others, node.args[1]], (*conditions, node.args[0])))
        else:
            return None
    return None if pending else found


def _distance_along(gap: Expr, rows: Var, terms: Var, columns: Var, inners: Sequence[Inner]) -> Inner | None:
    """The distance of which the gap is one coordinate. If there are inner products, it must be one."""
    sides = _sides(gap, rows, terms)
    if sides and not inners and columns.extent > SHORT_AXIS and all(columns in side.free for side in sides):
        over = ir.var(terms.level + 1, 0, columns.extent, columns.dtype)
        left, right = ir.substitute(sides, columns, over)
        return Inner(over, left, right, number(1))
    return next((x for x in inners if x.is_distance and _are_alike(_along(x, columns), sides or ())), None)


def _are_alike(ours: Sequence[Expr], theirs: Sequence[Expr]) -> bool:
    """Inside a loop, and only there, a division or a root has become the GPU's quick one."""

    def exact(_: Expr, node: Expr) -> Expr:
        if isinstance(node, ir.Apply) and node.op.startswith("fast_"):
            return ir.apply(node.op.removeprefix("fast_"), *node.args)
        return node

    return bool(ours) and ir.transform(ours, exact) == ir.transform(theirs, exact)


def _along(inner: Inner, columns: Var) -> tuple[Expr, ...]:
    """Its sides, with the columns for its own variable."""
    is_alike = inner.over.extent == columns.extent
    return tuple(ir.substitute([inner.left, inner.right], inner.over, columns)) if is_alike else ()
