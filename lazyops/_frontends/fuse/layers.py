"""`F.linear`, whose outputs may be pairs, as logits are, or features, which torch computes best.

Only their use tells which. So a large layer is a formula that torch can still be asked to compute.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lazyops._frontends.fuse.tape import twin_of
from lazyops._graph import Node, walk

# Beyond this many outputs, a layer is like any other product.
MAX_ELEMENTS = 2**28
# Outputs are of their input's own order up to this many times its size.
OWN_ORDER = 4
# They may be features up to this many for each row, or this many times the input's.
MAX_WIDTH, MAX_WIDENING = 1024, 16


class Layer(NamedTuple):
    # The input, the weight and any bias, which all have memory.
    leaves: Sequence[Node]
    records: bool


def operands_of(input: Tensor, weight: Tensor, bias: Any = None) -> list[Tensor]:
    return [input, weight] if bias is None else [input, weight, bias]


def count_outputs(x: Tensor, weight: Tensor) -> int:
    return x.shape[:-1].numel() * weight.shape[:-1].numel()


def is_of_own_order(x: Tensor, weight: Tensor, outputs: int) -> bool:
    return outputs <= max(OWN_ORDER * x.numel(), weight.numel())


def is_narrow(weight: Tensor | Node) -> bool:
    return weight.shape[0] <= max(MAX_WIDTH, MAX_WIDENING * weight.shape[-1])


def for_torch(roots: Sequence[Node], ratio: int) -> dict[Node, Layer]:
    """The layers that a root is within `ratio` of in size, and the narrow ones that pairs are made of."""
    # For each node, the elements of the largest root over it, and of the largest value.
    stored = {root: root.numel for root in roots}
    largest: dict[Node, int] = {}
    found = {}
    for node in reversed(walk(roots)):
        above = largest.get(node, 0)
        if (twin := twin_of(node)) and (layer := twin.layer):
            is_features = above > node.numel and is_narrow(layer.leaves[1])
            if is_features or ratio * stored[node] >= node.numel:
                found[node] = layer
        for operand in node.operands:
            stored[operand] = max(stored.get(operand, 0), stored[node])
            largest[operand] = max(largest.get(operand, 0), above, node.numel)
    return found
