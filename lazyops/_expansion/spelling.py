"""Spells the graph's own kinds of node in the compiler's."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from lazyops._codegen import pipeline
from lazyops._codegen.vocabulary import MAX_STEPS, SHORT_AXIS, Formula, Input, Reduce, Step
from lazyops._errors import ShapeError
from lazyops._expansion import blocks, flattened, scatters, selection
from lazyops._graph import MAX_LENGTH, Amax, FlatGraph, Node, TopK, leaves, rearrangements, reductions, views
from lazyops._graph.complexes.arithmetic import WITH_KNOWN_VALUE
from lazyops._graph.derived import Derived, Graph, Interner, Strides, rewritten
from lazyops._graph.elementwise import alias, cast
from lazyops._graph.softmax_sums import canonical
from lazyops._graph.statistics import is_squared_norm
from lazyops._options import Setting

# A tensor's strides, and whether its address is a multiple of 16.
Layout = tuple[Strides, bool]

# A `nonzero` counts each row. So last axes merge until rows are this long, and not far more than the data.
MIN_ROW = 128
SPARE_ROWS = 2**20


def for_compiler(
    flat: FlatGraph,
    layouts: Sequence[Layout],
    setting: Setting,
    deterministic: bool,
    for_signature: bool = False,
) -> tuple[Formula, Derived]:
    """For a signature, a `topk` and a block mask stay whole, since their spelling follows from sizes."""
    for _, _, shape, _, _ in flat.steps:
        if max(shape, default=0) > MAX_LENGTH:
            raise ShapeError(f"shape {shape} has a dimension beyond the limit of 2**62 elements")
    graph = Graph.of(flat)
    elements = graph.elements([strides for strides, _ in layouts])
    has_masks = any(step[0] == "blocks" for step in flat.steps) and not for_signature
    limits, has_float64 = setting.overrides.of(selection.Limits), setting.device.type != "mps"

    def is_banded(node: Node) -> bool:
        skips = setting.backend != "torch" and not has_masks
        return skips and pipeline.is_banded(_formula(Derived.of([node]), layouts))

    def is_local(node: Node) -> bool:
        return not has_masks and pipeline.is_local(
            _formula(Derived.of([node]), layouts), setting.compiler().target
        )

    skips = selection.Skipping(is_banded, is_local)
    dense_topk = functools.partial(selection.topk, data_elements=elements, limits=limits, skips=skips)
    listing = setting.overrides.of(blocks.Limits) if setting.backend == "triton" else None
    masked_topk = functools.partial(blocks.topk, dense_topk, listing, elements)
    topk = functools.cache(masked_topk if has_masks else dense_topk)

    def spell(node: Node) -> Node:
        match node.kind:
            case "map" if node.op in ("detach", "proxy") or node.op in WITH_KNOWN_VALUE:
                return node.operands[0]
            case "map" if node.op == "detach_unless":
                return views.broadcast_to(node.operands[1], node.shape)
            case "map" if is_squared_norm(node):
                return alias(node.operands[0].operands[0], node.dtype)
            case "reshape" | "cat":
                return rearrangements.spelled(node)
            case "blocks" if for_signature:
                return Node(node.kind, None, node.shape, node.dtype, node.operands)
            case "amax":
                name, axes = node.record(Amax)
                return reductions.nested(name, node.operands[0], axes, node.dtype)
            case "reduce" | "others" if _is_long_product(node) and has_float64:
                wide = cast(node.operands[0], torch.float64)
                return cast(spell(Node(node.kind, node.attr, node.shape, wide.dtype, (wide,))), node.dtype)
            case "topk" if for_signature:
                attr = (node.attr, min(node.shape[node.axis], SHORT_AXIS + 1))
                return Node(node.kind, attr, node.shape, node.dtype, node.operands)
            case "topk":
                axis, largest, part = node.record(TopK)
                return topk(node.operands[0], node.shape[axis], axis, largest)[part == "indices"]
            case "others":
                return reductions.product_of_others(node.operands[0], node.axis)
            case "nonzero":
                return _with_coordinates(node, elements)
            case "scatter":
                return scatters.spelled(node, deterministic, has_float64)
        return node

    outputs = graph.outputs
    if not for_signature and any(step[0] == "reshape" for step in flat.steps):
        outputs = flattened.spelled(outputs, elements, setting.overrides.of(flattened.Limits))
    outputs = rewritten(Interner()(canonical(outputs)), spell, {})
    derived = Derived.of(blocks.spelled(outputs, elements) if has_masks else outputs)
    return _formula(derived, layouts), derived


def _is_long_product(node: Node) -> bool:
    """Near 1, the roundings of a float32 product mostly go one way."""
    is_product = node.kind == "others" or node.record(Reduce).name == "prod"
    return is_product and node.dtype is torch.float32 and node.operands[0].shape[node.axis] > MAX_STEPS


def _formula(derived: Derived, layouts: Sequence[Layout]) -> Formula:
    inputs = (Input(*layouts[slot]) for slot in derived.tensors)
    steps = (Step._make(step) for step in derived.flat.steps)
    placed = tuple(step._replace(attr=next(inputs)) if step.kind == "input" else step for step in steps)
    return Formula(placed, derived.flat.outputs)


def _with_coordinates(nonzero: Node, data_elements: int) -> Node:
    """As rows of flags, with the coordinates of each."""
    flags = nonzero.operands[0]
    shape, kept = flags.shape, len(flags.shape) - 1
    while kept and (
        math.prod(shape[kept:]) < MIN_ROW or math.prod(shape[:kept]) > data_elements + SPARE_ROWS
    ):
        kept -= 1
    coordinates = [leaves.positions(length, axis, kept + 1) for axis, length in enumerate(shape[:kept])]
    merged = [length for length in shape[kept:] if length > 1]
    digits = iter(rearrangements.digits(merged or [1], kept, kept + 1))
    coordinates += [next(digits) if size > 1 else leaves.constant(0, torch.int64) for size in shape[kept:]]
    if kept + 1 < len(shape):
        flags = rearrangements.reshaped(flags, (*shape[:kept], math.prod(shape[kept:])))
    operands = (flags, *(cast(each, torch.int64) for each in coordinates))
    return Node("nonzero", None, nonzero.shape, nonzero.dtype, operands)
