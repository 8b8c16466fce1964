"""Spells float64 distances and their gradients as matrix products, for which there are tensor cores.

|x|² + |y|² - 2x·y cancels for points that are close, so those pairs take the direct sum, in a loop that other
tiles skip. The rest lose at most ten of their 53 bits.
"""

from __future__ import annotations

import math

import torch

from ..ir.attributes import Coordinate, Reduce
from ..ir.formula import SHORT_AXIS, Formula, Step
from .contractions import MIN_QUICK_SIDE, Rewriter, elements, fixed_sums

CLOSE = 2.0**-10


def as_products(formula: Formula, min_work: int) -> Formula:
    is_wide = any(step.dtype == torch.float64 and step.numel >= min_work for step in formula.steps)
    return _Distances(formula, min_work).rewritten() if is_wide else formula


class _Distances(Rewriter):
    def __init__(self, formula: Formula, min_work: int) -> None:
        super().__init__(formula)
        self._min_work, self._fixed = min_work, fixed_sums(formula)

    def of_sum(self, position: int, step: Step) -> Step | None:
        terms = self.steps[step.operands[0]]
        is_large = step.dtype == torch.float64 and terms.numel >= self._min_work
        if not is_large or step.operands[1:] or position in self._fixed:
            return None
        over, factors = step.axis - len(terms.shape), self.factors(step.operands[0])
        if terms.op == "pow" and self.steps[terms.operands[1]][:2] == ("constant", "2.0"):
            factors = [terms.operands[0]] * 2
        gap = max(factors, key=lambda each: len(self.varying[each]))
        if not self._is_gap(gap) or self.steps[gap].shape != terms.shape or terms.shape[over] <= SHORT_AXIS:
            return None
        left, right = (self.varying[each] for each in self.steps[gap].operands)
        if over in left & right:
            return self._squared(step, gap) if factors == [gap] * 2 else None
        factors.remove(gap)
        weights = frozenset().union(*(self.varying[each] for each in factors))
        is_wide = elements(terms.shape, (left & right) - weights) > SHORT_AXIS
        return self._weighted(step, gap, self.product(factors)) if is_wide and over in weights else None

    def _is_gap(self, position: int) -> bool:
        if (step := self.steps[position]).op != "sub":
            return False
        left, right = (self.varying[each] for each in step.operands)
        return min(elements(step.shape, left - right), elements(step.shape, right - left)) >= MIN_QUICK_SIDE

    def _number(self, value: float) -> int:
        return self.add(Step("constant", repr(value), (), torch.float64, ()))

    def _centred(self, gap: int) -> list[int]:
        """Its operands, less the median of three points, which no outlier moves."""
        left, right = self.steps[gap].operands
        points, own = self.steps[right], self.varying[right] - self.varying[left]
        axes = list(enumerate(points.shape, -len(points.shape)))
        shape = tuple(1 if axis in own else size for axis, size in axes)

        def point(share: float) -> int:
            coordinates = tuple(
                Coordinate(int(share * size), ()) if axis in own else Coordinate(0, ((axis + len(shape), 1),))
                for axis, size in axes
            )
            return self.add(Step("view", coordinates, shape, points.dtype, (right,)))

        a, b, c = map(point, (0.25, 0.5, 0.75))
        low, high = self.apply("minimum", a, b), self.apply("maximum", a, b)
        median = self.apply("maximum", low, self.apply("minimum", high, c))
        is_finite = self.apply("lt", self.apply("abs", median), self._number(math.inf), dtype=torch.bool)
        centre = self.apply("where", is_finite, median, self._number(0.0))
        return [self.apply("sub", each, centre) for each in (left, right)]

    def _sum(self, like: Step, terms: int) -> int:
        """Along the same axis as that sum, counted from the last."""
        shape, whole = self.steps[terms].shape, self.steps[like.operands[0]].shape
        axis = like.axis + len(shape) - len(whole)
        return self.add(
            Step("reduce", Reduce("sum", axis), shape[:axis] + shape[axis + 1 :], like.dtype, (terms,))
        )

    def _squared(self, step: Step, gap: int) -> Step:
        x, y = self._centred(gap)
        norms = self.apply("add", *(self._sum(step, self.apply("mul", each, each)) for each in (x, y)))
        twice = self.apply("mul", self._sum(step, self.apply("mul", x, y)), self._number(2.0))
        expanded = self.apply("sub", norms, twice)
        # Against a constant, it is a kink, which asks no order of the product.
        margin = self.apply("sub", expanded, self.apply("mul", norms, self._number(CLOSE)))
        is_far = self.apply("gt", margin, self._number(0.0), dtype=torch.bool)
        is_close = self.apply("not", is_far)
        direct = self.add(step._replace(operands=(*step.operands, is_close)))
        return self.mapped("where", is_close, direct, expanded)

    def _weighted(self, step: Step, gap: int, weights: int) -> Step:
        over, points = step.axis - len(self.steps[gap].shape), self._centred(gap)

        def total(side: int) -> int:
            if over in self.varying[side]:
                return self._sum(step, self.apply("mul", weights, side))
            return self.apply("mul", self.viewed(side, step.shape, over), self._sum(step, weights))

        return self.mapped("sub", *map(total, points))
