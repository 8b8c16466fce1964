"""Index by tensor. Every form becomes one kind of node: some source axes are read at computed positions."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from lazyops._codegen.runtime import OutOfRangeError
from lazyops._codegen.vocabulary import Gather, Mode, Scatter
from lazyops._errors import DTypeError, ShapeError
from lazyops._graph import CPU, Node, Shape, shaping, views
from lazyops._graph.shapes import axis_of, broadcast


def require_integer(operation: str, index: Node, source: Node) -> None:
    if index.dtype.is_floating_point or index.dtype.is_complex or index.dtype is torch.bool:
        raise DTypeError(
            f"{operation}: an index must be an integer, but got {index.dtype} {index.shape} "
            f"for a tensor of shape {source.shape}"
        )


def pick(source: Node, shape: Shape, sources: Mapping[int, int | Node], mode: Mode) -> Node:
    """Each source axis follows a result axis, by default its own, or an index that broadcasts to them."""
    targets = [sources.get(axis, axis) for axis in range(len(source.shape))]
    for axis, target in enumerate(targets):
        if isinstance(target, Node) and source.shape[axis] == 0 and 0 not in shape:
            raise OutOfRangeError(
                f"dimension {axis} of shape {source.shape} is empty, so every index is out of range"
            )
    indices = [target for target in targets if isinstance(target, Node)]
    if source.device != CPU:  # as in torch, indices may stay on the CPU
        indices = [views.on_device(index, None) if index.device == CPU else index for index in indices]
    attr = Gather(tuple(None if isinstance(target, Node) else target for target in targets), mode)
    return Node("gather", attr, shape, source.dtype, (source, *indices))


def by_indices(source: Node, indices: Mapping[int, Node], mode: Mode = "wrap") -> Node:
    """torch's advanced indexing: the indices' shape replaces their axes if those are adjacent, or leads."""
    try:
        joint = broadcast("index", [index.shape for index in indices.values()])
    except ShapeError as error:
        raise IndexError(f"{error}, indexing a tensor of shape {source.shape}") from None
    axes, kept = sorted(indices), [axis for axis in range(len(source.shape)) if axis not in indices]
    start = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    sizes = [source.shape[axis] for axis in kept]
    shape = (*sizes[:start], *joint, *sizes[start:])
    sources: dict[int, int | Node] = {axis: k + len(joint) * (k >= start) for k, axis in enumerate(kept)}
    trailing = len(kept) - start
    for axis, index in indices.items():
        rank = len(index.shape)
        sources[axis] = views.place(index, range(rank), rank + trailing) if trailing else index
    return pick(source, shape, sources, mode)


def along_last_axis(source: Node, index: Node) -> Node:
    """What a lone lazy subscript means."""
    require_integer("index", index, source)
    if len(source.shape) == 1:
        return pick(source, index.shape, {0: index}, mode="wrap")
    fits = source.shape and len(index.shape) == len(source.shape) and index.shape[-1] == 1
    if not fits or any(a > 1 and b > 1 for a, b in zip(source.shape, index.shape, strict=True)):
        raise IndexError(
            f"a lone lazy subscript of shape {index.shape} is ambiguous for a tensor of shape "
            f"{source.shape}. It picks along the last axis, and needs a 1-D tensor, or else the tensor's "
            "rank, size 1 on the last axis and no axis on which both are longer than 1. "
            "Write t[k, ...] to pick rows, or use take_along_dim."
        )
    return take_along_dim(source, index, -1)


def _require_same_rank(operation: str, source: Node, index: Node) -> None:
    require_integer(operation, index, source)
    if len(index.shape) != len(source.shape):
        raise ShapeError(
            f"{operation}: the index {index.shape} must have the rank of the input {source.shape}"
        )


def gather(source: Node, dim: int, index: Node) -> Node:
    axis = axis_of("gather", dim, source.shape)
    if len(source.shape) <= 1 and len(index.shape) <= 1:
        require_integer("gather", index, source)
        return pick(shaping.flatten(source), index.shape, {0: index}, mode="strict")
    _require_same_rank("gather", source, index)
    if any(k != axis and size > source.shape[k] for k, size in enumerate(index.shape)):
        raise ShapeError(
            f"gather: the index {index.shape} is larger than the input {source.shape} outside dim {dim}"
        )
    return pick(source, index.shape, {axis: index}, mode="strict")


def take_along_dim(source: Node, index: Node, dim: int | None) -> Node:
    if dim is None:
        return gather(shaping.flatten(source), 0, shaping.flatten(index))
    _require_same_rank("take_along_dim", source, index)
    axis = axis_of("take_along_dim", dim, source.shape)
    if not source.shape:
        return gather(source, 0, index)
    others = (*source.shape[:axis], 1, *source.shape[axis + 1 :])
    try:
        shape = broadcast("take_along_dim", [others, index.shape])
    except ShapeError:
        raise ShapeError(
            f"take_along_dim: the input {source.shape} and the index {index.shape} "
            f"do not broadcast outside dim {dim}"
        ) from None
    return pick(source, shape, {axis: index}, mode="wrap")


def at_positions(source: Node, axis: int, positions: Node) -> Node:
    """`take_along_dim` for positions that the library has computed, which need no check."""
    shape = (*source.shape[:axis], positions.shape[axis], *source.shape[axis + 1 :])
    return pick(source, shape, {axis: positions}, mode="clamp")


def at_targets(source: Node, scatter: Node) -> Node:
    """For each of a scatter's terms, the element at the place that it is sent to."""
    (terms, *indices), (follows, _, mode) = scatter.operands, scatter.record(Scatter)
    attr = Gather(follows, "wrap" if mode == "wrap" else "clamp")
    return Node("gather", attr, terms.shape, source.dtype, (source, *indices))
