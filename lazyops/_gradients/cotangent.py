"""The gradient that arrives at a node, kept as a product so that sums leave out what they do not vary."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from lazyops._codegen.vocabulary import SHORT_AXIS
from lazyops._graph import Node, Shape, leaves, reductions, views
from lazyops._graph.elementwise import apply, chained, where


@dataclass(frozen=True)
class Cotangent:
    shape: Shape
    dtype: torch.dtype
    # Each has the cotangent's rank or none, broadcasts to its shape, and has a shape of its own.
    factors: tuple[Node, ...]
    # If set, the cotangent is zero wherever this is false, which is expected nearly everywhere.
    support: Node | None = None
    # If set, flags from a block mask. The cotangent is zero where they are false, even if a factor is NaN.
    within: Node | None = None

    @staticmethod
    def of(value: Node, shape: Shape | None = None) -> Cotangent:
        return Cotangent(value.shape if shape is None else shape, value.dtype, ()).times(value)

    def times(self, *factors: Node) -> Cotangent:
        by_shape = {factor.shape: factor for factor in self.factors}
        for factor in factors:
            factor = views.with_rank(factor, len(self.shape)) if factor.shape else factor
            known = by_shape.get(factor.shape)
            by_shape[factor.shape] = factor if known is None else apply("mul", known, factor)
        return replace(self, factors=tuple(by_shape.values()))

    def product(self) -> Node:
        """It broadcasts to the shape."""
        return _inside(self.within, _product(self.factors))

    def dense(self) -> Node:
        return views.broadcast_to(self.product(), self.shape)

    def through(self, function: Callable[[Node], Node]) -> Cotangent:
        """`function` is elementwise, and keeps zeros."""
        result = Cotangent.of(function(_product(self.factors)), self.shape)
        return replace(result, support=self.support, within=self.within)

    def confined(self, mask: Node) -> Cotangent:
        mask = views.with_rank(mask, len(self.shape))
        return replace(self, within=mask if self.within is None else apply("and", self.within, mask))

    def _unconfined(self) -> Cotangent:
        if self.within is None:
            return self
        return replace(Cotangent.of(self.product(), self.shape), support=self.support)

    def masked(self, condition: Node) -> Cotangent:
        return self.through(lambda value: where(condition, value, 0))

    def plus(self, other: Cotangent) -> Cotangent:
        if self.within is not other.within:
            return self._unconfined().plus(other._unconfined())
        ours, theirs = set(self.factors), set(other.factors)
        if ours == theirs:  # as from x * x
            return replace(self.times(leaves.constant(2, self.dtype)), support=None)
        one = (leaves.constant(1, self.dtype),)
        rests = ([x for x in side.factors if x not in ours & theirs] or one for side in (self, other))
        common = replace(self, factors=tuple(each for each in self.factors if each in theirs), support=None)
        total = common.times(apply("add", *map(_product, rests)))
        if self.support is None or other.support is None:
            return total
        return replace(total, support=apply("or", self.support, other.support))

    def viewed(self, shape: Sequence[int], view: Callable[[Node], Node]) -> Cotangent:
        """`view` rearranges anything that broadcasts to the old shape into what broadcasts to the new one."""

        def moved(value: Node) -> Node:
            return view(value) if value.shape else value

        support = self.support and _of_either(moved, self.support)
        within = self.within and moved(self.within)
        return Cotangent(tuple(shape), self.dtype, (), support, within).times(*map(moved, self.factors))

    def spread(self, axes: Sequence[int], shape: Shape) -> Cotangent:
        """Repeated along new axes."""
        return self.viewed(shape, lambda value: views.with_axes(value, axes))

    def summed(self, axes: Sequence[int]) -> Cotangent:
        """The axes are kept, with size 1."""
        result = self
        for axis in sorted(axes, key=lambda axis: (self._is_contracted(axis, axes), axis), reverse=True):
            if self.shape[axis] != 1:
                result = result._summed(axis)
        return result

    def _is_contracted(self, axis: int, summed: Sequence[int]) -> bool:
        """Whether its sum is a long matrix product, which it would not be after that of a short axis."""
        shapes = (each.shape for each in self.factors if each.shape and each.shape[axis] > 4 * SHORT_AXIS)
        sides = [
            {k for k, size in enumerate(x) if 2 * size >= SHORT_AXIS and k not in summed} for x in shapes
        ]
        return any(left - right and right - left for left, right in itertools.combinations(sides, 2))

    def reduced_to(self, shape: Shape) -> Cotangent:
        """Undo broadcasting."""
        added = len(self.shape) - len(shape)
        total = self.summed([axis for axis, size in enumerate((1,) * added + shape) if size == 1])
        return total.viewed(shape, lambda value: views.subscript(value, [0] * added)) if added else total

    def _summed(self, axis: int) -> Cotangent:
        def varies(value: Node) -> bool:
            return bool(value.shape) and value.shape[axis] > 1

        def anywhere(flags: Node) -> Node:
            return (
                views.unsqueeze(reductions.quantified("any", flags, [axis]), axis) if varies(flags) else flags
            )

        needed = self.support and _of_either(anywhere, self.support)
        within = self.within and anywhere(self.within)
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        steady = tuple(factor for factor in self.factors if not varies(factor))
        outside = Cotangent(shape, self.dtype, steady, needed, within)
        if steady == self.factors and within is self.within:
            return outside.times(leaves.size(self.shape[axis], self.dtype))
        terms = _product(list(filter(varies, self.factors)) or [leaves.constant(1, self.dtype)])
        terms = terms if within is self.within else _inside(self.within, terms)
        return outside.times(summed_where(terms, axis, needed))


def _of_either(function: Callable[[Node], Node], flags: Node) -> Node:
    """Apart, the flags of some rows and those of some columns take no pass over the pairs."""
    if flags.op != "or":
        return function(flags)
    return apply("or", *(_of_either(function, each) for each in flags.operands))


def _inside(mask: Node | None, value: Node) -> Node:
    return value if mask is None else where(mask, value, leaves.constant(0, value.dtype))


def summed_where(terms: Node, axis: int, needed: Node | None) -> Node:
    """A sum that keeps its axis, and is zero without running its loop where it is not needed."""
    if needed is None:
        return views.unsqueeze(reductions.reduce("sum", terms, axis, terms.dtype), axis)
    needed = views.with_rank(needed, len(terms.shape))
    terms = views.broadcast_to(terms, tuple(map(max, terms.shape, needed.shape)))
    total = reductions.reduce("sum", terms, axis, terms.dtype, views.squeeze(needed, axis))
    return where(needed, views.unsqueeze(total, axis), 0)


def _product(factors: Sequence[Node]) -> Node:
    """The smallest factors first, so that their product is computed outside the loops over the others."""
    return chained("mul", sorted(factors, key=lambda factor: sum(size > 1 for size in factor.shape)))
