"""A float on pairs as a sum of products, each of a factor that lacks the term and a value of the term alone.

    (x[i] - y[j]) / c        x[i] / c  +  (-1 / c) * y[j]
    s[j] - 2 * x[i] * y[j]   1 * s[j]  +  (-2 * x[i]) * y[j]

The sum is equal up to rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .. import ir
from ..ir import Apply, Expr, Var
from ..ir.elementwise import finite_or_zero

MAX_SUMMANDS = 64
_SIGNS = {
    **dict.fromkeys(("add", "rounded_add"), (1, 1)),
    **dict.fromkeys(("sub", "rounded_sub"), (1, -1)),
    "neg": (-1,),
}
PRODUCTS = ("mul", "rounded_mul")
QUOTIENTS = ("div", "fast_div")


class Summand(NamedTuple):
    factor: Expr
    # None stands for 1.
    operand: Expr | None

    @property
    def value(self) -> Expr:
        return self.factor if self.operand is None else _times(self.factor, self.operand)


class Linear(dict[Expr, Sequence[Summand] | None]):
    """Finds each expression's summands when they are first asked for, or None if it has no such form."""

    def __init__(self, rows: Var, over: Var) -> None:
        self.rows, self.over = rows, over

    def is_on_pairs(self, node: Expr) -> bool:
        return self.rows in node.free and self.over in node.free

    def on_pairs(self, roots: Sequence[Expr]) -> list[Expr]:
        return [x for x in ir.dependents(roots, self.over) if self.is_on_pairs(x)]

    def __missing__(self, root: Expr) -> Sequence[Summand] | None:
        for node in ir.walk([root], lambda x: x.args if self._is_opened(x) and x not in self else ()):
            if node not in self:
                found = self._found(node)
                self[node] = found if found and len(found) <= MAX_SUMMANDS else None
        return self[root]

    def _is_opened(self, node: Expr) -> bool:
        """A shift of one side, as by half a periodic box, is a summand too."""
        is_shift = ir.is_op(node, *_SIGNS) and any(
            {self.rows, self.over}.isdisjoint(x.free) for x in node.args
        )
        return isinstance(node, Apply) and (self.is_on_pairs(node) or is_shift)

    def _found(self, node: Expr) -> Sequence[Summand] | None:
        if not self._is_opened(node):
            if self.is_on_pairs(node):
                return None
            return [Summand(ir.const(1, node.dtype), node) if self.over in node.free else Summand(node, None)]
        assert isinstance(node, Apply)
        parts: list[Sequence[Summand] | None]
        if node.op in _SIGNS:
            signs = zip(node.args, _SIGNS[node.op], strict=True)
            parts = [self._product(arg, ir.const(sign, node.dtype)) for arg, sign in signs]
        elif node.op == "add_product":
            parts = [self[node.args[0]], self._product(*node.args[1:])]
        elif node.op in QUOTIENTS and self.over not in node.args[1].free and node.dtype.is_floating_point:
            parts = [self._product(node.args[0], ir.apply("div", 1, node.args[1]))]
        else:
            parts = [self._product(*node.args) if node.op in PRODUCTS else None]
        return None if None in parts else [each for part in parts for each in part or ()]

    def _product(self, a: Expr, b: Expr) -> Sequence[Summand] | None:
        a, b = (b, a) if self.over in b.free else (a, b)
        summands = None if self.over in b.free else self[a]
        return summands and [Summand(_times(each.factor, b), each.operand) for each in summands]

    def products_in(self, node: Expr) -> dict[Expr, Expr]:
        """The values of the term that a value of the row multiplies, with that."""
        products: dict[Expr, Expr] = {}
        for factor, operand in self[node] or ():
            if operand is not None and self.rows in factor.free:
                products[operand] = products[operand] + factor if operand in products else factor
        return products

    def of_terms(self, node: Expr) -> list[Expr]:
        """Its summands that lack the row."""
        return [x.value for x in self[node] or () if x.operand is not None and self.rows not in x.factor.free]

    def without_terms(self, node: Expr) -> list[Expr]:
        return [x.factor for x in self[node] or () if x.operand is None]

    def is_inner_product(self, node: Expr) -> bool:
        """With anything of either side added, as in |x|² + |y|² - 2 x·y. Not a scaled difference."""
        if not node.dtype.is_floating_point or not self.is_on_pairs(node):
            return False
        products = self.products_in(node)
        return len({*products.values()}) > 1 or bool(products and self.of_terms(node))

    def curvature(self, node: Expr) -> Expr:
        """For an inner product x·y, the c with which c |y|² best fits a few of its other summands."""
        square = ir.chained("add", [each * each for each in self.products_in(node)])
        rest = ir.chained("add", self.of_terms(node) or [ir.const(0, node.dtype)])
        fit = ir.apply("div", *(ir.chained("add", at_samples(x * square, self.over)) for x in (rest, square)))
        return finite_or_zero(fit)


def at_samples(value: Expr, over: Var) -> list[Expr]:
    """For three terms. None is the last, where padding would be."""
    third = ir.size(over.extent // 3, "third", over.dtype)
    return [ir.substitute([value], over, third * k)[0] for k in range(3)]


def _times(a: Expr, b: Expr) -> Expr:
    for sign, other in ((a, b), (b, a)):
        if ir.is_const(sign, 1):
            return other
        if ir.is_const(sign, -1):
            return ir.const(-other.value, other.dtype) if isinstance(other, ir.Const) else -other
    return a * b
