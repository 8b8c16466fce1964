"""Where a block mask lets a gradient through. What lies outside was not evaluated, and so cannot give NaN."""

from __future__ import annotations

from lazyops._graph import Node
from lazyops._graph.elementwise import apply, truth

# How many steps from a `where` or a product its mask may be. A longer search would take quadratic time.
_MAX_DEPTH = 8


def around(node: Node, operand: int) -> Node | None:
    """Flags outside which a map's operand counts for nothing, if a block mask alone decides them."""
    if node.op == "where" and operand:
        condition = node.operands[0]
        return _implied(condition if operand == 1 else apply("not", condition))
    if node.op == "mul" and (other := node.operands[1 - operand]).op == "cast":
        return _implied(other.operands[0])
    return None


def _implied(condition: Node) -> Node | None:
    parts = condition.operands if condition.op == "and" else ()
    return next((truth(each) for each in (condition, *parts) if _is_mask(each)), None)


def _is_mask(node: Node) -> bool:
    for _ in range(_MAX_DEPTH):
        others = node.operands[1:] if node.kind == "map" else ()
        if node.kind not in ("map", "view", "gather") or any(each.kind != "constant" for each in others):
            break
        node = node.operands[0]
    return node.kind == "blocks"
