"""Derivatives inside a formula, from the graph's own gradient rules.

Each pair has its own derivative, so the node of a variable comes here repeated for all the pairs.
"""

from __future__ import annotations

import functools
import sys

from lazyops._gradients.pullback import Pullback
from lazyops._graph import MAX_NODES, Node, leaves, views, walk
from lazyops._graph.elementwise import apply, cast
from lazyops.keops._operations.definition import Operation, components, joined, require, zeros
from lazyops.keops._operations.vectors import along_vector


def _require_room(f: Node, gradients: int) -> None:
    """Nested derivatives grow exponentially, so the limit cannot wait for the whole formula."""
    if (count := gradients * len(walk([f]))) > MAX_NODES:
        raise ValueError(f"a derivative takes about {count:,} nodes, and the limit is {MAX_NODES:,} nodes")


def _gradient(f: Node, x: Node, cotangent: Node) -> Node:
    _require_room(f, 1)
    # Nothing counts as too large to visit: the result is pairwise anyway.
    pullback = Pullback([x], data_elements=sys.maxsize)
    if not pullback.is_active(f):
        return zeros(x, x.shape[-1])
    return pullback([(f, views.broadcast_to(cotangent, f.shape))])[x]


def _differential(f: Node, x: Node, tangent: Node) -> Node:
    """The gradient is linear in its cotangent, and the gradient of that is the forward derivative."""
    unknown = leaves.filled((*x.shape[:-1], f.shape[-1]), 0, f.dtype)
    return _gradient(_gradient(f, x, unknown), unknown, tangent)


def _jacobian_rows(f: Node, x: Node) -> list[Node]:
    dim, rank = f.shape[-1], len(f.shape)
    _require_room(f, dim)
    positions = leaves.positions(dim, rank - 1, rank)
    units = (apply("eq", positions, leaves.constant(k, positions.dtype)) for k in range(dim))
    return [_gradient(f, x, cast(unit, f.dtype)) for unit in units]


def _divergence(f: Node, x: Node) -> Node:
    diagonal = (components(row, k, k + 1) for k, row in enumerate(_jacobian_rows(f, x)))
    return functools.reduce(functools.partial(apply, "add"), diagonal)


def _gradient_of_sum(f: Node, x: Node) -> Node:
    return _gradient(f, x, leaves.constant(1, f.dtype))


def _dimension_of_gradient(f: int, x: int, cotangent: int) -> int:
    require(cotangent == f, "a cotangent of the formula's dimension")
    return x


def _dimension_of_differential(f: int, x: int, tangent: int) -> int:
    require(tangent == x, "a tangent of the variable's dimension")
    return f


def _dimension_of_trace(f: int, x: int) -> int:
    require(f == x, "a formula of the variable's dimension")
    return 1


def _dimension_of_laplacian(f: int, x: int) -> int:
    require(f == 1, "a formula of dimension 1")
    return 1


_GRADIENT = Operation("fvf", _dimension_of_gradient, _gradient)
_DIVERGENCE = Operation("fv", _dimension_of_trace, _divergence)

OPERATIONS = {
    "Grad": _GRADIENT,
    "Diff": Operation("fvf", _dimension_of_differential, _differential),
    "GradMatrix": Operation("fv", lambda f, x: f * x, lambda f, x: joined(*_jacobian_rows(f, x))),
    "Divergence": _DIVERGENCE,
    "Laplacian": Operation(
        "fv", _dimension_of_laplacian, lambda f, x: _divergence(_gradient_of_sum(f, x), x)
    ),
    # A linear formula is its own differential.
    "AdjointOperator": _GRADIENT,
    "TraceOperator": _DIVERGENCE,
    "SumLinOperator": Operation(
        "fv", lambda f, x: 1, lambda f, x: along_vector("sum", _gradient_of_sum(f, x))
    ),
}
