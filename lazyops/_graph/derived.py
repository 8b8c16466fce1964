"""Flat graphs that are made from others, as gradients are: back to nodes, and from nodes to a flat graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from lazyops._codegen.vocabulary import range_elements, stored_elements
from lazyops._graph import FlatGraph, Node, elementwise, flatten, leaves, walk

Strides = tuple[int, ...]
T = TypeVar("T")


class Slot(NamedTuple):
    """Stands for a leaf's data: its position among the tensors, or the numbers, of a call."""

    position: int


def placeholder(like: Node, position: int) -> Node:
    return Node("input", None, like.shape, like.dtype, data=Slot(position))


class Graph(NamedTuple):
    inputs: list[Node]
    outputs: list[Node]

    @staticmethod
    def of(flat: FlatGraph) -> Graph:
        nodes: list[Node] = []
        leaves: dict[str, list[Node]] = {"input": [], "scalar": []}
        for kind, attr, shape, dtype, operands in flat.steps:
            slot = Slot(len(leaves[kind])) if kind in leaves else None
            nodes.append(Node(kind, attr, shape, dtype, tuple(nodes[each] for each in operands), data=slot))
            leaves.get(kind, []).append(nodes[-1])
        return Graph(leaves["input"], [nodes[output] for output in flat.outputs])

    def stored_elements(self, strides: Sequence[Strides]) -> list[int]:
        inputs = zip(self.inputs, strides, strict=True)
        return [stored_elements(leaf.shape, each) for leaf, each in inputs]

    def elements(self, strides: Sequence[Strides]) -> int:
        """How much data goes in and out. A value with more elements than this counts as pairwise."""
        nodes = walk(self.outputs)
        ranges = range_elements((x.numel for x in nodes if x.kind == "iota"), (x.shape for x in nodes))
        return sum(self.stored_elements(strides)) + ranges + sum(output.numel for output in self.outputs)


class Interner:
    """Makes equal nodes one node. Sizes stay apart, or kernels would depend on which lengths are equal."""

    def __init__(self) -> None:
        self._by_structure: dict[Hashable, Node] = {}
        self._interned: dict[Node, Node] = {}

    def __call__(self, roots: Sequence[Node]) -> list[Node]:
        return rewritten(roots, self._one, self._interned)

    def _one(self, node: Node) -> Node:
        if node.kind == "scalar" and not isinstance(node.data, Slot):  # a number in a rule
            node = leaves.constant(node.data, node.dtype)
        if node.kind not in ("input", "scalar", "size"):
            key = (node.kind, node.attr, node.shape, node.dtype, node.operands)
            node = self._by_structure.setdefault(key, node)
        self._interned[node] = node
        return node


def rewritten(roots: Sequence[Node], rule: Callable[[Node], Node], done: dict[Node, Node]) -> list[Node]:
    """Apply a rule to each node, after its operands. `done` has the results so far, and gains the rest."""
    for node in walk(roots, lambda node: () if node in done else node.operands):
        if node not in done:
            done[node] = rule(node.over([done[operand] for operand in node.operands]))
    return [done[root] for root in roots]


def replaced(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    return rewritten(roots, lambda node: node, dict(replacements))


class Derived(NamedTuple):
    """A flat graph, and the slots from which it takes its tensors and numbers."""

    flat: FlatGraph
    tensors: tuple[int, ...]
    scalars: tuple[int, ...]

    @staticmethod
    def of(roots: Sequence[Node]) -> Derived:
        outputs: list[Node] = []
        for root in Interner()(roots):
            # Each output is a tensor of its own.
            outputs.append(elementwise.alias(root, root.dtype) if root in outputs else root)
        flat, inputs, scalars = flatten(outputs)
        tensors = tuple(leaf.data.position for leaf in inputs)
        return Derived(flat, tensors, tuple(slot.position for slot in scalars))

    def arguments(self, tensors: Sequence[T], scalars: Sequence[float]) -> tuple[list[T], list[float]]:
        return [tensors[slot] for slot in self.tensors], [scalars[slot] for slot in self.scalars]

    def given(self, tensors: Sequence[T], scalars: Sequence[float]) -> tuple[FlatGraph, list[T], list[float]]:
        """The flat graph and its arguments, to be run."""
        return self.flat, [tensors[slot] for slot in self.tensors], [scalars[slot] for slot in self.scalars]
