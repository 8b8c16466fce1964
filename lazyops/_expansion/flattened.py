"""Reduces flattened pairs an axis at a time, so that the schedules find their rows and terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lazyops._graph import Node, TopK, flattening, gathers, leaves, reductions, shaping, statistics, views
from lazyops._graph.derived import Interner, rewritten
from lazyops._graph.elementwise import apply


@dataclass(frozen=True)
class Limits:
    # A shorter sum may lie inside a term, where both passes must give it the same order.
    min_length: int = 2**16
    # A value with no more than so many times the data is read as it lies.
    pairwise: int = 1
    # The most that the rows of a `topk` may keep in all.
    candidates: int = 2**22


def spelled(roots: Sequence[Node], data_elements: int, limits: Limits) -> list[Node]:
    def spell(node: Node) -> Node:
        if node.kind not in ("reduce", "amax", "topk") or not node.numel:
            return node
        source = node.operands[0]
        if source.numel <= limits.pairwise * data_elements:
            return node
        axes = (node.axis,) if node.kind == "topk" else reductions.name_and_axes(node)[1]
        if len(axes) > 1 or source.shape[axes[0]] < limits.min_length:
            return node
        (source,), lengths = flattening.unflattened([source], axes[0])
        if len(lengths) == 1:
            return node
        split = list(range(axes[0], axes[0] + len(lengths)))
        return _topk(node, source, split, limits) if node.kind == "topk" else _reduced(node, source, split)

    return rewritten(Interner()(roots), spell, {})


def _reduced(node: Node, source: Node, axes: list[int]) -> Node:
    name = reductions.name_and_axes(node)[0]
    if name in ("shift", "sumexp"):
        return statistics.shifted_sum_of_exponentials(source, axes)[name == "sumexp"]
    if name.removeprefix("sole_") in ("argmax", "argmin"):
        return reductions.position_of_extreme(name, source, axes)
    if name not in ("sum", "prod", "max", "min"):
        return node
    for axis in reversed(axes):
        needed = (views.with_rank(x, len(node.shape)) for x in node.operands[1:])
        beside = (views.with_axes(x, range(axes[0], axis)) for x in needed)
        source = reductions.reduce(name, source, axis, node.dtype, *beside)
    return source


def _topk(node: Node, source: Node, axes: list[int], limits: Limits) -> Node:
    """The best of all are among the best of their rows, which stay in order, as ties need."""
    (first, largest, part), k, width = node.record(TopK), node.shape[node.axis], source.shape[axes[-1]]
    if 2 * k > width or math.prod(source.shape) // width * k > limits.candidates:
        return node
    values, columns = (
        shaping.flatten(x, first, axes[-1]) for x in reductions.topk(source, k, axes[-1], largest)
    )
    best, places = reductions.topk(values, k, first, largest)
    if part == "values":
        return best
    rows = apply("quotient", places, leaves.size(k, torch.int64))
    return apply("add", apply("mul", rows, leaves.size(width)), gathers.at_positions(columns, first, places))
