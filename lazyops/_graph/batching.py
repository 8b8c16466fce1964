"""A flat graph over a leading batch axis, for `torch.func.vmap`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from lazyops._codegen.vocabulary import Gather, Reduce, Scan, Scatter
from lazyops._errors import ShapeError
from lazyops._graph import Along, Amax, FlatGraph, Node, TopK, opaque, views, walk
from lazyops._graph.derived import Derived, Graph

MAX_BATCHED_GRAPHS = 256


@functools.lru_cache(maxsize=MAX_BATCHED_GRAPHS)
def batched(flat: FlatGraph, size: int, has_batch: tuple[bool, ...]) -> tuple[Derived, list[bool]]:
    """The flat graph for inputs of which some have the batch axis, and which of its outputs have it."""
    graph = Graph.of(flat)
    done = {
        leaf: Node("input", None, (size, *leaf.shape), leaf.dtype, data=leaf.data)
        for leaf, flag in zip(graph.inputs, has_batch, strict=True)
        if flag
    }
    outputs = over_batch(graph.outputs, done, size)
    return Derived.of(outputs), [new is not old for new, old in zip(outputs, graph.outputs, strict=True)]


def over_batch(roots: Sequence[Node], batches: Mapping[Node, Node], size: int) -> list[Node]:
    """The roots with these leaves replaced. Those that depend on none stay as they are."""
    done = dict(batches)
    for node in walk(roots):
        if any(operand in done for operand in node.operands):
            done[node] = _batched(node, [done.get(x) or views.unsqueeze(x, 0) for x in node.operands], size)
    return [done.get(root, root) for root in roots]


def _batched(node: Node, operands: Sequence[Node], size: int) -> Node:
    """Each operand has a leading axis, of the batch's size or of size 1."""

    def repeated(value: Node) -> Node:
        return views.broadcast_to(value, (size, *value.shape[1:]))

    def aligned(values: Sequence[Node], rank: int) -> list[Node]:
        return [views.with_axes(value, range(1, 2 + rank - len(value.shape))) for value in values]

    attr, rank = node.attr, len(node.shape)
    if isinstance(attr, Reduce | Scan | TopK | Along):
        attr = attr._replace(axis=attr.axis + 1)
    elif isinstance(attr, Amax):
        attr = attr._replace(axes=tuple(axis + 1 for axis in attr.axes))
    elif isinstance(attr, Gather | Scatter):
        attr = attr._replace(follows=(0, *(None if axis is None else axis + 1 for axis in attr.follows)))
    elif isinstance(attr, opaque.Opaque):
        attr = opaque.batched(attr, len(operands))
    match node.kind:
        case "map":
            operands = aligned(operands, rank)
        case "view":
            moved = [(x.offset, tuple((axis + 1, step) for axis, step in x.terms)) for x in node.coordinates]
            return views.view(operands[0], (size, *node.shape), [views.following(0), *moved])
        case "gather":
            operands = [operands[0], *aligned(operands[1:], rank)]
        case "scatter":
            operands = [repeated(operands[0]), *aligned(operands[1:], len(node.operands[0].shape))]
        case "reduce":
            operands = [repeated(operands[0]), *aligned(operands[1:], rank)]
        case "scan" | "cat" | "others" | "opaque":
            operands = list(map(repeated, operands))
        case "nonzero":
            raise ShapeError(
                f"vmap: nonzero of shape {node.operands[0].shape} has no length that a batch could share"
            )
    return Node(node.kind, attr, (size, *node.shape), node.dtype, tuple(operands))
