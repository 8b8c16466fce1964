"""A combine function in its two forms: a graph on scalar arguments, and the steps that a scan node holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from lazyops._codegen.vocabulary import Combiner, Step
from lazyops._graph import Node, flatten, walk
from lazyops._graph.derived import Interner
from lazyops._graph.elementwise import mapped

Combine = Callable[[Sequence[Node], Sequence[Node]], Sequence[Node]]


def arguments(dtypes: Sequence[torch.dtype]) -> tuple[list[Node], list[Node]]:
    """The earlier state and the later one."""
    both = [Node("argument", position, (), dtype) for position, dtype in enumerate([*dtypes, *dtypes])]
    return both[: len(dtypes)], both[len(dtypes) :]


def of_graph(outputs: Sequence[Node]) -> Combiner:
    flat, _, _ = flatten(Interner()(outputs))
    return Combiner(tuple(map(Step._make, flat.steps)), flat.outputs)


def of_function(combine: Combine, dtypes: Sequence[torch.dtype]) -> Combiner:
    return of_graph(combine(*arguments(dtypes)))


def as_function(combiner: Combiner) -> Combine:
    """It takes scalar nodes."""

    def combine(earlier: Sequence[Node], later: Sequence[Node]) -> Sequence[Node]:
        given = [*earlier, *later]
        nodes: list[Node] = []
        for step in combiner.steps:
            if step.kind == "argument":
                nodes.append(given[step.record(int)])
            else:
                operands = tuple(nodes[k] for k in step.operands)
                nodes.append(Node(step.kind, step.attr, step.shape, step.dtype, operands))
        return [nodes[output] for output in combiner.outputs]

    return combine


def on_tensors(root: Node, values: Mapping[Node, Node]) -> Node:
    """A scalar graph, applied to each element of the values of its arguments."""
    done = dict(values)
    for node in walk([root]):
        operands = tuple(done[operand] for operand in node.operands)
        if node.kind == "map":
            done[node] = mapped(node, operands)
        elif node not in done:
            done[node] = operands[0] if node.kind == "view" else node
    return done[root]
