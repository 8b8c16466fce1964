"""Finds the points that a reduction's rows and terms stand for, by which to sort them.

Any order gives the right result, so this only guesses at one under which few tiles matter.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .. import ir
from ..ir import Expr, Fold, Load, Var
from ..ir.formula import BestGroups
from ..ir.reductions import REDUCTIONS, has_shift
from .linear import PRODUCTS, Linear, at_samples

# What can make a term vanish.
_FADING = ("exp", "exp2", "maximum", "minimum", "tanh", "erf", "erfc", "lt", "le", "gt", "ge", "eq")
_ORDERS = ("lt", "le", "gt", "ge")
# Of one term. Over more, as with an attention head's, a box's bounds are loose and take long to compile.
MAX_DECIDING = 16


class Coordinate(NamedTuple):
    of_row: Expr
    of_term: Expr


class Points(NamedTuple):
    rows: Var
    over: Var
    coordinates: Sequence[Coordinate]
    # Integers that the formula tests for equality, as those of a batch vector.
    label: Coordinate | None


def points_of(folds: Sequence[Fold], rows: Var) -> Points | None:
    """None also where an inner loop, or many features, have a say in which terms matter."""
    forms = Linear(rows, folds[0].var)
    nodes = forms.on_pairs([operand for fold in folds for operand in fold.operands])
    keys = [fold.operands[0] for fold in folds if is_ranking(fold) or has_shift(fold)]
    deciding = forms.on_pairs([*keys, *(x for x in nodes if ir.is_op(x, *_FADING))])
    features = [x for x in ir.dependents(deciding, forms.over) if isinstance(x, Load)]
    if ir.folds_in(deciding) or len(features) > MAX_DECIDING:
        return None
    sizes = [each for node in deciding for each in measured_by(node)]
    # The first kind that the formula has. Others are then likely to be velocities, areas and the like.
    kinds = (
        _differences(sizes, forms),
        _of_inner_product(deciding, forms, folds),
        _meetings(deciding, forms, "minimum", "maximum"),
        _meetings(deciding, forms, *_ORDERS),
        _differences([x for x in deciding if x.dtype.is_floating_point][::-1], forms),
    )
    coordinates = next(filter(None, (list(dict.fromkeys(kind)) for kind in kinds)), None)
    labels = (x for x in _meetings(nodes, forms, "eq", "ne") if x.of_term.dtype in ir.ops.INTEGERS)
    return Points(rows, forms.over, coordinates, next(labels, None)) if coordinates else None


def is_ranking(fold: Fold) -> bool:
    return isinstance(fold.reduction, BestGroups) or REDUCTIONS[fold.reduction].extreme is not None


def measured_by(node: Expr) -> Sequence[Expr]:
    """The operands that it takes the size or the square of."""
    if ir.is_op(node, "abs", "hypot"):
        return node.args
    is_square = ir.is_op(node, *PRODUCTS, "add_product") and node.args[-1] is node.args[-2]
    return node.args[-1:] if is_square else ()


def _is_data(value: Expr) -> bool:
    """Masks by position need no other order."""
    return value.dtype.is_floating_point or any(isinstance(x, Load) for x in ir.walk([value]))


def _differences(roots: Sequence[Expr], forms: Linear) -> Iterator[Coordinate]:
    """The largest sums of a row's value and a term's. Those of n operands give at most n coordinates."""

    def is_difference(node: Expr) -> bool:
        is_number = node.dtype != torch.bool and forms.is_on_pairs(node)
        return is_number and bool(forms[node]) and not forms.products_in(node)

    counts, count = Counter[frozenset[Expr]](), 0
    for node in ir.outermost(roots, is_difference):
        of_rows = [each for each in forms.without_terms(node) if forms.rows in each.free]
        of_term = -ir.chained("add", forms.of_terms(node))
        reads = frozenset(x for x in ir.dependents([of_term], forms.over) if isinstance(x, Load))
        counts[reads] += 1
        is_new = counts[reads] <= max(len(reads), 1) and count < max(len(frozenset().union(*counts)), 1)
        if is_new and _is_data(of_term):
            count += 1
            yield Coordinate(ir.chained("add", of_rows), _plain(of_term))


def _plain(value: Expr) -> Expr:
    return value.args[0].args[0] if ir.is_op(value, "neg") and ir.is_op(value.args[0], "neg") else value


def _meetings(nodes: Sequence[Expr], forms: Linear, *ops: str) -> Iterator[Coordinate]:
    for node in nodes:
        if ir.is_op(node, *ops) and not any(map(forms.is_on_pairs, node.args)):
            found = Coordinate(*sorted(node.args, key=lambda arg: forms.over in arg.free))
            if found.of_term.dtype != torch.bool and _is_data(found.of_term):
                yield found


def _of_inner_product(nodes: Sequence[Expr], forms: Linear, folds: Sequence[Fold]) -> Iterator[Coordinate]:
    """A row lies where its parabola turns. With no parabola, the terms are taken to lie on a sphere."""
    for node in ir.outermost(nodes[::-1], forms.is_inner_product)[:1]:
        products = forms.products_in(node)
        if forms.of_terms(node):
            scale = ir.apply("div", -0.5, forms.curvature(node))
        else:
            squares = [ir.chained("add", [x * x for x in side]) for side in (products, products.values())]
            scale = ir.apply("sqrt", ir.apply("div", at_samples(squares[0], forms.over)[0], squares[1]))
            scale = -scale if any(map(seeks_least, folds)) else scale
        yield from (Coordinate(factor * scale, operand) for operand, factor in products.items())


def seeks_least(fold: Fold) -> bool:
    if isinstance(fold.reduction, BestGroups):
        return not fold.reduction.descending
    return "min" in (REDUCTIONS[fold.reduction].extreme or "")
