"""Evaluates a long graph, as a loop builds, one stage after another.

The stages of a loop are alike, so they share their kernels however many times it runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import torch

from codegen.formula import SHORT_AXIS
from lazyops._elementwise import widened
from lazyops._evaluate import evaluate
from lazyops._graph import Node, device_of, walk

# A graph is one program up to this many reductions in a row.
MAX_DEPTH = 4
# A stage also ends after a chain of this many operations.
MAX_CHAIN = 256


def on_their_devices(roots: Sequence[Node]) -> dict[Node, torch.Tensor]:
    groups = defaultdict(list)
    for root in dict.fromkeys(roots):
        groups[device_of(root)].append(root)
    return {
        root: tensor for group in groups.values() for root, tensor in zip(group, evaluate(group), strict=True)
    }


def has_data(node: Node) -> bool:
    return any(each.kind == "input" for each in walk([node]))


def _levels(nodes: Sequence[Node], elements: int) -> dict[Node, int]:
    """How many stages must finish before a node has its value."""
    levels: dict[Node, int] = {}
    chains: dict[Node, int] = {}
    for node in nodes:
        level = max((levels[operand] for operand in node.operands), default=0)
        chain = 1 + max((chains[operand] for operand in node.operands if levels[operand] == level), default=0)
        reduces = node.kind in ("reduce", "amax", "topk") and node.operands[0].numel > SHORT_AXIS * node.numel
        if node.numel <= elements and (reduces or chain > MAX_CHAIN):
            level, chain = level + 1, 0
        levels[node], chains[node] = level, chain
    return levels


def _is_long(levels: dict[Node, int]) -> bool:
    return max(levels.values()) > MAX_DEPTH or len(levels) > MAX_DEPTH * MAX_CHAIN


def is_long(roots: Sequence[Node], elements: int) -> bool:
    return _is_long(_levels(walk(roots), elements))


def _under_views(node: Node) -> Node:
    while node.kind == "view" or node.attr in ("alias", "detach"):
        node = node.operands[0]
    return node


def store_stages(
    roots: Sequence[Node],
    elements: int,
    leaf_of: Callable[[torch.Tensor], Node],
    used_later: Collection[Node] | None,
) -> None:
    """Compute the values of at most `elements` that later stages use, and make their nodes read the results.

    `used_later` is None if the roots are the last values to be computed.
    """

    def is_small(node: Node) -> bool:
        return node.numel <= elements

    nodes = walk(roots)
    levels = _levels(nodes, elements)
    if not _is_long(levels):
        if used_later is None:
            return
        kept, levels = set(), dict.fromkeys(nodes, 1)
    else:
        kept = {
            x
            for node in nodes
            for x in node.operands
            if levels[x] and (levels[node] > levels[x] or not is_small(node))
        }
    kept = set(map(_under_views, (*kept, *roots, *(used_later or ()))))
    stages = defaultdict(list)
    with_data: set[Node] = set()
    for node in nodes:
        if node.kind == "input" or not with_data.isdisjoint(node.operands):
            with_data.add(node)
        if node in kept and node.operands and is_small(node) and (node in with_data or levels[node] > 1):
            stages[max(levels[node], 1)].append(node)
    for _, stage in sorted(stages.items()):
        unrounded = list(map(widened, stage))
        tensors = on_their_devices(unrounded)
        for node, wide in zip(stage, unrounded, strict=True):
            node.become_alias(leaf_of(tensors[wide]))
