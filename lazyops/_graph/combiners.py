"""A combine function in its two forms: a graph on scalar arguments, and the steps that a scan node holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from lazyops._codegen.vocabulary import Combiner, Step
from lazyops._graph import FlatGraph, Node, flatten
from lazyops._graph.derived import Graph, Interner, rewritten
from lazyops._graph.elementwise import mapped

Combine = Callable[[Sequence[Node], Sequence[Node]], Sequence[Node]]


def arguments(dtypes: Sequence[torch.dtype]) -> tuple[list[Node], list[Node]]:
    """The earlier state and the later one."""
    both = [Node("argument", position, (), dtype) for position, dtype in enumerate([*dtypes, *dtypes])]
    return both[: len(dtypes)], both[len(dtypes) :]


def of_graph(outputs: Sequence[Node]) -> Combiner:
    flat, _, _ = flatten(Interner()(outputs))
    return Combiner(tuple(map(Step._make, flat.steps)), flat.outputs)


def applied(combiner: Combiner, earlier: Sequence[Node], later: Sequence[Node]) -> list[Node]:
    """It takes scalar nodes."""
    given, outputs = [*earlier, *later], Graph.of(FlatGraph(combiner.steps, combiner.outputs)).outputs
    return rewritten(outputs, lambda node: given[node.record(int)] if node.kind == "argument" else node, {})


def on_tensors(root: Node, values: Mapping[Node, Node]) -> Node:
    """A scalar graph, applied to each element of the values of its arguments."""

    def spread(node: Node) -> Node:
        if node.kind == "map":
            return mapped(node, node.operands)
        return node.operands[0] if node.kind == "view" else node

    return rewritten([root], spread, dict(values))[0]
