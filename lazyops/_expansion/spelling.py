"""Spells the graph's own kinds of node in the compiler's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lazyops._codegen.vocabulary import SHORT_AXIS, Formula, Input, Overrides, Step
from lazyops._errors import ShapeError
from lazyops._expansion import blocks, compaction, scatters, selection
from lazyops._graph import MAX_LENGTH, Amax, FlatGraph, Node, TopK, rearrangements, reductions, views
from lazyops._graph.derived import Derived, Graph, Interner, Strides, rewritten
from lazyops._graph.elementwise import apply, cast, where

# A tensor's strides, and whether its address is a multiple of 16.
Layout = tuple[Strides, bool]


class Expanded(NamedTuple):
    formula: Formula
    slots: Derived


def expanded(
    flat: FlatGraph,
    layouts: Sequence[Layout],
    deterministic: bool,
    has_float64: bool,
    overrides: Overrides,
    for_signature: bool = False,
) -> Expanded:
    """For a signature, a `topk` and a block mask stay whole, since their spelling follows from sizes."""
    for _, _, shape, _, _ in flat.steps:
        if max(shape, default=0) > MAX_LENGTH:
            raise ShapeError(f"shape {shape} has a dimension beyond the limit of 2**62 elements")
    graph = Graph.of(flat)
    elements = graph.elements([strides for strides, _ in layouts])
    has_masks = any(step[0] == "blocks" for step in flat.steps) and not for_signature
    limits = overrides.of(selection.Limits)
    dense_topk = functools.partial(selection.topk, data_elements=elements, limits=limits)
    topk = functools.cache(functools.partial(blocks.topk, dense_topk) if has_masks else dense_topk)

    def spell(node: Node) -> Node:
        match node.kind:
            case "map" if node.op == "detach":
                return node.operands[0]
            case "reshape" | "cat":
                return rearrangements.spelled(node)
            case "blocks" if for_signature:
                return Node(node.kind, None, node.shape, node.dtype, node.operands)
            case "amax":
                name, axes = node.record(Amax)
                return reductions.nested(name, node.operands[0], axes, node.dtype)
            case "topk" if for_signature:
                attr = (node.attr, min(node.shape[node.axis], SHORT_AXIS + 1))
                return Node(node.kind, attr, node.shape, node.dtype, node.operands)
            case "topk":
                axis, largest, part = node.record(TopK)
                return topk(node.operands[0], node.shape[axis], axis, largest)[part == "indices"]
            case "others":
                return _product_of_others(node.operands[0], node.axis)
            case "nonzero":
                return compaction.with_coordinates(node, elements)
            case "scatter":
                return scatters.accurate(node, deterministic, has_float64)
        return node

    outputs = rewritten(Interner()(graph.outputs), spell, {})
    derived = Derived.of(blocks.spelled(outputs, elements) if has_masks else outputs)
    inputs = (Input(*layouts[slot]) for slot in derived.tensors)
    steps = (Step._make(step) for step in derived.flat.steps)
    placed = tuple(step._replace(attr=next(inputs)) if step.kind == "input" else step for step in steps)
    return Expanded(Formula(placed, derived.flat.outputs), derived)


def _product_of_others(source: Node, axis: int) -> Node:
    """For each element, in linear time, and right at zeros."""
    is_zero = apply("eq", source, 0)
    factors = where(is_zero, 1, source)
    product = views.unsqueeze(reductions.product(factors, [axis]), axis)
    zeros = views.unsqueeze(reductions.total(is_zero, [axis]), axis)
    return where(apply("eq", zeros, cast(is_zero, zeros.dtype)), apply("div", product, factors), 0)
