"""Takes a sum out through the linear operations above it, so that each term can have strips of its own."""

from __future__ import annotations

from collections.abc import Collection

from lazyops._codegen.vocabulary import Reduce, Scatter
from lazyops._graph import Node, views, walk
from lazyops._graph.derived import replaced
from lazyops._graph.elementwise import apply


def distributed(root: Node, total: Node) -> Node | None:
    """None unless the root is linear in `total`, which adds or subtracts floats."""
    moving = {total}
    for node in walk([root]):
        if not moving.isdisjoint(node.operands):
            if not node.dtype.is_floating_point or not _is_linear(node, moving):
                return None
            moving.add(node)
    terms = (views.broadcast_to(term, total.shape) for term in total.operands)
    return apply(total.attr, *(replaced([root], {total: term})[0] for term in terms))


def _is_linear(node: Node, moving: Collection[Node]) -> bool:
    moves = [x in moving for x in node.operands]
    if node.op in ("add", "sub", "where"):
        others = (x.under("view", "cast") for x in node.operands[-2:] if x not in moving)
        return all(x.kind == "constant" and not x.number for x in others)
    if node.op in ("mul", "div"):
        return not moves[1] or (node.op == "mul" and not moves[0])
    if isinstance(node.attr, Reduce | Scatter):
        return (node.attr.name if isinstance(node.attr, Reduce) else node.attr.action) in ("sum", "add")
    return node.kind in ("view", "reshape", "gather") or node.op in ("neg", "cast", "alias")
