"""Results with given strides. Kernels write contiguous buffers, so they get the axes in memory order."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import dense_strides, span
from lazyops._evaluation import plans
from lazyops._graph import FlatGraph, Node, Shape, views
from lazyops._graph.derived import Derived, Graph, Strides

# The gaps of a slice are kept if it then spans at most this many times its elements, or the floor.
MAX_SPREAD, SPREAD_FLOOR = 16, 2**18

# Those of each result, where None is contiguous.
Wanted = tuple[Strides | None, ...]


def dense_like(shape: Shape, strides: Strides) -> Strides:
    """With the axes in the same order, and neither gaps nor repeats."""
    if 0 in shape or 0 in strides:
        return dense_strides(shape)
    dense, extent = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis] > 1, -axis)):
        dense[axis], extent = extent, extent * shape[axis]
    return tuple(own if size == 1 else new for size, own, new in zip(shape, strides, dense, strict=True))


def overlaps_itself(shape: Shape, strides: Strides) -> bool:
    """Whether elements may share memory."""
    extent = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < extent:
            return 0 not in shape
        extent += (size - 1) * stride
    return False


class Placement(NamedTuple):
    """How a buffer becomes a result."""

    shape: Shape
    strides: Strides
    with_gaps: Strides | None

    def applied(self, buffer: torch.Tensor) -> torch.Tensor:
        buffer.as_strided_(self.shape, self.strides)
        if self.with_gaps is None:
            return buffer
        memory = buffer.new_zeros(span(self.shape, self.with_gaps))
        return memory.as_strided_(self.shape, self.with_gaps).copy_(buffer)


def _repeats(node: Node, axis: int) -> bool:
    while node.kind == "map" and len(node.operands) == 1:
        node = node.operands[0]
    if node.kind != "view":
        return False
    sources = [source for source, each in enumerate(node.coordinates) if axis in dict(each.terms)]
    return all(node.operands[0].shape[each] == 1 or _repeats(node.operands[0], each) for each in sources)


def in_memory_order(node: Node, strides: Strides | None) -> tuple[Node, Placement | None]:
    """What to compute, and how it is placed."""
    shape = node.shape
    if strides is None or strides == dense_strides(shape):
        return node, None
    if not node.numel:
        return node, Placement(shape, strides, None)
    for axis, size in enumerate(shape):
        if size > 1 and not strides[axis] and _repeats(node, axis):
            node = views.narrow(node, axis, 0, 1)
    long = [axis for axis, size in enumerate(node.shape) if size > 1]
    ordered = iter(sorted(long, key=lambda axis: -(strides[axis] or math.inf)))
    order = [next(ordered) if axis in long else axis for axis in range(len(shape))]
    node = node if order == sorted(order) else views.permute(node, order)
    steps = dense_strides(node.shape)
    dense = tuple(steps[order.index(axis)] if axis in long else strides[axis] for axis in range(len(shape)))
    fits = span(shape, strides) <= max(MAX_SPREAD * node.numel, SPREAD_FLOOR)
    keeps_gaps = dense != strides and fits and not overlaps_itself(shape, strides)
    return node, Placement(shape, dense, strides if keeps_gaps else None)


@functools.lru_cache(maxsize=plans.MAX_PLANS)
def arranged(flat: FlatGraph, wanted: Wanted) -> tuple[Derived, Sequence[Placement | None]] | None:
    """None if every result is contiguous."""
    outputs = Graph.of(flat).outputs
    padded = (*wanted, *[None] * (len(outputs) - len(wanted)))
    nodes, placements = zip(*map(in_memory_order, outputs, padded), strict=True)
    return (Derived.of(nodes), placements) if any(placements) else None


def placed(buffers: Sequence[torch.Tensor], placements: Sequence[Placement | None]) -> list[torch.Tensor]:
    pairs = zip(buffers, placements, strict=True)
    return [buffer if placement is None else placement.applied(buffer) for buffer, placement in pairs]


def launch(
    flat: FlatGraph,
    tensors: Sequence[torch.Tensor],
    scalars: Sequence[float],
    setting: plans.Setting,
    wanted: Wanted,
) -> list[torch.Tensor]:
    if not wanted or (found := arranged(flat, wanted)) is None:
        return plans.launch(flat, tensors, scalars, setting)
    derived, placements = found
    return placed(plans.launch(*derived.given(tensors, scalars), setting), placements)
