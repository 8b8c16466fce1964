"""The slope of a product: for each element, the product of the others."""

from __future__ import annotations

from lazyops._graph import Node, reductions, views
from lazyops._graph.elementwise import apply, cast, where


def others(source: Node, axis: int) -> Node:
    """In linear time, and right at zeros."""
    is_zero = apply("eq", source, 0)
    factors = where(is_zero, 1, source)
    product = views.unsqueeze(reductions.product(factors, [axis]), axis)
    zeros = views.unsqueeze(reductions.total(is_zero, [axis]), axis)
    return where(apply("eq", zeros, cast(is_zero, zeros.dtype)), apply("div", product, factors), 0)
