"""Derivatives inside a formula, from the graph's own gradient rules.

Each pair has its own derivative, so the node of a variable comes here repeated for all the pairs.
"""

from __future__ import annotations

import sys

from lazyops._gradients.pullback import Pullback
from lazyops._graph import MAX_NODES, Node, leaves, views, walk
from lazyops._graph.elementwise import apply, cast, chained
from lazyops.keops._operations.definition import Operation, components, joined, require, zeros
from lazyops.keops._operations.vectors import along_vector


def _require_room(f: Node, gradients: int) -> None:
    """Nested derivatives grow exponentially, so the limit cannot wait for the whole formula."""
    if (count := gradients * len(walk([f]))) > MAX_NODES:
        raise ValueError(f"a derivative takes about {count:,} nodes, and the limit is {MAX_NODES:,} nodes")


def _gradient(f: Node, x: Node, cotangent: Node) -> Node:
    require(cotangent.shape[-1] == f.shape[-1], "a cotangent of the formula's dimension")
    _require_room(f, 1)
    # Nothing counts as too large to visit: the result is pairwise anyway.
    pullback = Pullback([x], data_elements=sys.maxsize)
    if not pullback.is_active(f):
        return zeros(x, x.shape[-1])
    return pullback([(f, views.broadcast_to(cotangent, f.shape))])[x]


def _differential(f: Node, x: Node, tangent: Node) -> Node:
    """The gradient is linear in its cotangent, and the gradient of that is the forward derivative."""
    require(tangent.shape[-1] == x.shape[-1], "a tangent of the variable's dimension")
    unknown = leaves.filled((*x.shape[:-1], f.shape[-1]), 0, f.dtype)
    return _gradient(_gradient(f, x, unknown), unknown, tangent)


def _jacobian_rows(f: Node, x: Node) -> list[Node]:
    dim, rank = f.shape[-1], len(f.shape)
    _require_room(f, dim)
    positions = leaves.positions(dim, rank - 1, rank)
    units = (apply("eq", positions, leaves.constant(k, positions.dtype)) for k in range(dim))
    return [_gradient(f, x, cast(unit, f.dtype)) for unit in units]


def _divergence(f: Node, x: Node) -> Node:
    require(f.shape[-1] == x.shape[-1], "a formula of the variable's dimension")
    return chained("add", (components(row, k, k + 1) for k, row in enumerate(_jacobian_rows(f, x))))


def _gradient_of_sum(f: Node, x: Node) -> Node:
    return _gradient(f, x, leaves.filled(f.shape, 1, f.dtype))


OPERATIONS = {
    # A linear formula is its own differential, so its adjoint is its gradient and its trace its divergence.
    **dict.fromkeys(("Grad", "AdjointOperator"), Operation("ava", _gradient)),
    **dict.fromkeys(("Divergence", "TraceOperator"), Operation("av", _divergence)),
    "Diff": Operation("ava", _differential),
    "GradMatrix": Operation("av", lambda f, x: joined(*_jacobian_rows(f, x))),
    "Laplacian": Operation("sv", lambda f, x: _divergence(_gradient_of_sum(f, x), x)),
    "SumLinOperator": Operation("av", lambda f, x: along_vector("sum", _gradient_of_sum(f, x))),
}
