"""Attention in the wide sense: dots give scores on pairs, and what is made of those weights further dots.

    out[i, c] = sum_j weight(sum_d a(i, d) * b(j, d), ...) * table(j, c)

One kernel can take a tile of pairs from the first dots to the last, if both are narrow.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .. import ir
from ..ir import Expr, Fold, Part, Var
from ..ir.reductions import DOTS, SOFTMAX_DOTS
from ..ir.tasks import Task
from . import dots

# Of a score's terms and of a product's columns, which a kernel holds whole.
MAX_WIDTH = 256
# On a GPU, wider rows of three pieces would not fit in shared memory beside a step's.
MAX_FLOAT32_WIDTH = 128
MAX_FACTORS = 16


class Product(NamedTuple):
    fold: Fold
    # None stands for 1. In a softmax's sum, exp(score - shift) is a further factor.
    weight: Expr | None
    table: Expr
    columns: Var


class Attention(NamedTuple):
    # For a lone query it has one value, and nothing depends on it.
    rows: Var
    terms: Var
    scores: tuple[Fold, ...]
    # Each has its own columns, which are an axis of the task. A target lacks those of the others.
    products: tuple[Product, ...]
    # Sums along the terms that have no columns.
    others: tuple[Fold, ...]
    # If set, a sum over it lies directly around each of those folds, as over the heads that share a key.
    groups: Var | None

    @property
    def folds(self) -> list[Fold]:
        return [*(each.fold for each in self.products), *self.others]

    @property
    def operands(self) -> list[Expr]:
        return [x for fold in self.folds for x in fold.operands]

    @property
    def narrow_axes(self) -> list[Var]:
        """Those that a kernel holds whole: each score's, and then each product's columns."""
        return [*(each.var for each in self.scores), *(each.columns for each in self.products)]

    @property
    def is_float32(self) -> bool:
        return any("half" not in str(x.reduction) for x in (*self.scores, *(x.fold for x in self.products)))


def of(task: Task) -> Attention:
    """For a task that `transform/attention.py` has made."""
    assert task.rows is not None
    outer = dots.folds_under(task.values)
    folds = [inside(fold) or fold for fold in outer]
    groups = None if folds == outer else outer[0].var
    products = [product_of(fold) for fold in folds]
    others = tuple(fold for fold, product in zip(folds, products, strict=True) if product is None)
    scores = tuple(dots.folds_under(x for fold in folds for x in fold.operands))
    return Attention(task.rows, folds[0].var, scores, tuple(filter(None, products)), others, groups)


def inside(fold: Fold) -> Fold | None:
    """The loop over the terms, if this one sums its results."""
    term = fold.operands[0]
    is_nest = fold.reduction == "sum" and isinstance(term, Part) and dots.folds_under(term.fold.operands)
    return term.fold if is_nest and isinstance(term, Part) else None


def factors_of(term: Expr) -> list[Expr]:
    found, pending = list[Expr](), [term]
    while pending:
        last = pending.pop()
        if ir.is_op(last, "mul") and len(found) + len(pending) < MAX_FACTORS:
            pending += last.args[::-1]
        else:
            found.append(last)
    return found


def product_of(fold: Fold) -> Product | None:
    if fold.reduction not in (*DOTS, *SOFTMAX_DOTS):
        return None
    term = fold.operands[-1]
    factors: Sequence[Expr] = term.args if ir.is_op(term, "mul") else [term]
    paired = [x for x in (*fold.operands[:-1], *factors) if dots.folds_under([x])]
    columns = term.free.difference(*(each.free for each in paired))
    if len(columns) != 1:
        return None
    table, *others = sorted(factors, key=lambda each: not columns <= each.free)
    is_apart = fold.var in table.free and not any(columns <= each.free for each in others)
    return Product(fold, next(iter(others), None), table, *columns) if is_apart else None
