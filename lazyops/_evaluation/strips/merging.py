"""The ways in which a value can be put together from strips: side by side, or by finishing a reduction."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazyops._codegen.vocabulary import Reduce, Scatter
from lazyops._evaluation.strips.cutting import Cutter, Span
from lazyops._graph import Amax, Node, Shape, TopK, leaves, opaque, reductions, views
from lazyops._graph.elementwise import apply, cast, where, widened
from lazyops._graph.opaque import Opaque

# What has been gathered so far, of which the first is the value.
State = Sequence[Tensor]
# From the state, a strip's tensors and its first position, the next state. At first there is none.
Merge = Callable[[State | None, State, int], State]


class Way(NamedTuple):
    # The length of the axis that is cut.
    total: int
    # The nodes that a strip gives.
    parts: Callable[[Cutter, Span], Sequence[Node]]
    merge: Merge


def _placing(shape: Shape, axis: int) -> Merge:
    def merge(state: State | None, new: State, start: int) -> State:
        (whole,), (part,) = state or [new[0].new_empty(shape)], new
        whole.narrow(axis, start, part.shape[axis]).copy_(part)
        return [whole]

    return merge


def _folding(combine: Callable[..., Tensor]) -> Merge:
    def merge(state: State | None, new: State, start: int) -> State:
        if state is not None:
            return [combine(state[0], new[0], out=state[0])]
        drifts = combine is torch.add and new[0].is_floating_point() and not new[0].is_mps
        return [new[0].to(torch.float64 if drifts else new[0].dtype, copy=True)]

    return merge


_FOLDS = {
    **dict.fromkeys(("sum", "add"), _folding(torch.add)),
    **dict.fromkeys(("max", "shift"), _folding(torch.maximum)),
    "min": _folding(torch.minimum),
    "prod": _folding(torch.mul),
}


def _ranking(node: Node) -> Merge:
    """A stable sort keeps the earlier strip's among equals."""
    axis, largest, part = node.record(TopK)

    def merge(state: State | None, new: State, start: int) -> State:
        order = slice(None, None, -1 if part == "indices" else 1)
        values, indices = new[0], new[1] + start
        if state is not None:
            values, indices = (
                torch.cat(pair, axis) for pair in zip(state[order], (values, indices), strict=True)
            )
        values, ranks = values.sort(stable=True, dim=axis, descending=largest)
        kept = min(node.shape[axis], values.shape[axis])
        return [values.narrow(axis, 0, kept), indices.gather(axis, ranks.narrow(axis, 0, kept))][order]

    return merge


def _listing(state: State | None, new: State, start: int) -> State:
    """The pieces follow the first, which is empty until `finished` joins them."""
    new[0][:, 0] += start
    return [*(state or [new[0][:0]]), new[0]]


def finished(node: Node, state: State) -> Tensor:
    return (
        (torch.cat(list(state)) if node.kind == "nonzero" else state[0]).to(widened(node).dtype).contiguous()
    )


def ways(node: Node) -> Iterator[Way]:
    def side_by_side(axis: int) -> Way:
        parts = lambda cutter, span: [widened(cutter.part(node, axis, span))]  # noqa: E731
        return Way(node.shape[axis], parts, _placing(node.shape, axis))

    def across(axis: int, merge: Merge, of: Callable[[list[Node]], Sequence[Node]]) -> Way:
        """The axis is the first operand's, to which the others broadcast."""
        shape = node.operands[0].shape

        def parts(cutter: Cutter, span: Span) -> Sequence[Node]:
            operands = node.operands[:1] if node.kind == "reduce" else node.operands
            return list(
                map(widened, of([cutter.broadcast_part(x, len(shape), axis, span) for x in operands]))
            )

        return Way(shape[axis], parts, merge)

    def alike(operands: list[Node]) -> Sequence[Node]:
        return [Node(node.kind, node.attr, node.shape, node.dtype, tuple(operands))]

    def best(operands: list[Node]) -> Sequence[Node]:
        (source,), (axis, largest, _) = operands, node.record(TopK)
        return reductions.topk(source, min(node.shape[axis], source.shape[axis]), axis, largest)

    def summing(rows: opaque.Rows) -> Way:
        def parts(cutter: Cutter, span: Span) -> Sequence[Node]:
            pairs = zip(node.operands, rows.operands, strict=True)
            return alike([x if axis is None else cutter.part(x, axis, span) for x, axis in pairs])

        return Way(opaque.length(node, rows), parts, _FOLDS["sum"])

    if node.kind == "nonzero":
        yield across(0, _listing, alike)
        return
    yield from map(side_by_side, range(len(node.shape)))
    if node.kind == "reduce" and (name := node.record(Reduce).name) in _FOLDS:
        yield across(node.axis, _FOLDS[name], alike)
    elif node.kind == "topk":
        yield across(node.axis, _ranking(node), best)
    elif node.kind == "scatter":
        follows, action, _ = node.record(Scatter)
        axes = (axis for axis in range(len(node.operands[0].shape)) if axis not in follows)
        yield from (across(axis, _FOLDS[action], alike) for axis in axes)
    elif node.kind == "opaque":
        _, every, part = node.record(Opaque)
        yield from (summing(rows) for rows in every if rows.results[part] is None)


def respelled(node: Node) -> Node:
    """The same values by reductions that strips can share, if it is not one itself."""
    if node.kind == "others":
        return reductions.product_of_others(node.operands[0], node.axis)
    if node.kind == "amax":
        name, axes = node.record(Amax)
        return reductions.nested(name, node.operands[0], axes, node.dtype)
    if node.kind != "reduce" or node.record(Reduce).name in _FOLDS:
        return node
    source, (name, axis) = node.operands[0], node.record(Reduce)
    if name == "sumexp":
        shift = views.unsqueeze(reductions.reduce("shift", source, axis, source.dtype), axis)
        return reductions.reduce("sum", apply("exp", apply("rounded_sub", source, shift)), axis, node.dtype)
    # NaN wins either search, and is the largest to `topk`.
    is_negated = name.endswith("min") and source.dtype.is_floating_point
    keys = (
        apply("neg", source)
        if is_negated
        else source
        if source.dtype is not torch.bool
        else cast(source, torch.uint8)
    )
    count = min(source.shape[axis], 2 if name.startswith("sole") else 1)
    values, indices = reductions.topk(keys, count, axis, is_negated or name.endswith("max"))
    first = views.narrow(indices, axis, 0, 1)
    if count == 2:
        is_tied = apply("eq", *(views.narrow(values, axis, k, 1) for k in range(2)))
        first = where(is_tied, leaves.constant(-1, torch.int64), first)
    return views.squeeze(first, axis)
