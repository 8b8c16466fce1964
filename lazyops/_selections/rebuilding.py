"""Rewrites of a user's graph. Unlike a flat graph's nodes, its nodes have devices, which must be kept."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from lazyops._graph import Node, walk


def over(node: Node, operands: Sequence[Node]) -> Node:
    if all(map(operator.is_, operands, node.operands)):
        return node
    copy = Node(node.kind, node.attr, node.shape, node.dtype, (), node.device)
    copy.operands = tuple(operands)
    return copy


def rebuilt(roots: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Apply a rule to each node, after its operands."""
    done: dict[Node, Node] = {}
    for node in walk(roots):
        done[node] = rule(over(node, [done[each] for each in node.operands]))
    return [done[root] for root in roots]


def has_data(node: Node) -> bool:
    return any(each.kind == "input" for each in walk([node]))
