"""Operations that the compiler lacks, and that treat the rows of some axes separately.

torch runs them, a strip of rows at a time. Their gradients and their batches are again such operations.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lazyops._codegen.vocabulary import dtypes
from lazyops._compat import torch_internals
from lazyops._graph import Node, Shape, gathers, views
from lazyops._graph.elementwise import narrowed, widened


class Operation(Protocol):
    """Hashable, and equal to another that does the same. It takes and gives real tensors, and no halves."""

    @property
    def name(self) -> str: ...
    def __call__(self, *operands: Tensor) -> Sequence[Tensor]: ...
    def __hash__(self) -> int: ...


class Rows(NamedTuple):
    """Where one axis of separate rows is. An operand without it serves all rows, and a result sums them."""

    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]


class Opaque(NamedTuple):
    operation: Operation
    rows: tuple[Rows, ...]
    # Which of the results the node is.
    part: int


def results(
    operation: Operation,
    operands: Sequence[Node],
    rows: Sequence[Rows],
    kinds: Sequence[tuple[Shape, torch.dtype]],
) -> list[Node]:
    """`kinds` has the shape and the dtype of each result."""
    operands = tuple(map(widened, operands))

    def of(part: int, shape: Shape, dtype: torch.dtype) -> Node:
        attr = Opaque(operation, tuple(rows), part)
        return narrowed(Node("opaque", attr, shape, dtypes.computed_in(dtype), operands), dtype)

    return [of(part, *kind) for part, kind in enumerate(kinds)]


def length(node: Node, rows: Rows) -> int:
    return next(
        x.shape[axis] for x, axis in zip(node.operands, rows.operands, strict=True) if axis is not None
    )


def rows_by_axis(node: Node) -> dict[int, Rows]:
    """The node's own axes whose rows are separate."""
    _, every, part = node.record(Opaque)
    return {axis: rows for rows in every if (axis := rows.results[part]) is not None}


def on_rows(node: Node, rows: Rows, operands: Sequence[Node]) -> Node:
    """The same operation on operands with another number of these rows."""
    own, count = rows.results[node.record(Opaque).part], length(node.over(operands), rows)
    shape = tuple(count if axis == own else size for axis, size in enumerate(node.shape))
    return Node("opaque", node.attr, shape, node.dtype, tuple(operands))


def at_rows(node: Node, rows: Rows, index: Node) -> Node:
    """Its results for the rows that a vector lists."""

    def taken(x: Node, axis: int) -> Node:
        return gathers.at_positions(x, axis, views.place(index, [axis], len(x.shape)))

    pairs = zip(node.operands, rows.operands, strict=True)
    return on_rows(node, rows, [x if axis is None else taken(x, axis) for x, axis in pairs])


def held_bytes(node: Node) -> int:
    """What must be stored to run it."""
    return sum(x.numel * x.dtype.itemsize for x in {node, *node.operands})


def row_elements(node: Node) -> int:
    """The most that an operand or the node has for one row, which no strip can cut."""
    _, every, part = node.record(Opaque)

    def left(x: Node, axes: Iterator[int | None]) -> int:
        cut = set(axes)
        return math.prod(size for axis, size in enumerate(x.shape) if axis not in cut)

    operands = (left(x, (rows.operands[k] for rows in every)) for k, x in enumerate(node.operands))
    return max(left(node, (rows.results[part] for rows in every)), *operands)


class _Gradients(NamedTuple):
    """From an operation's operands and the gradient of one result, those of the wanted operands."""

    forward: Operation
    part: int
    wanted: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"the gradient of {self.forward.name}"

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        *operands, gradient = tensors
        is_nested = torch.is_grad_enabled()
        with torch_internals.recording_gradients(True):
            for k in self.wanted:
                x = operands[k]
                operands[k] = x.view_as(x) if is_nested and x.requires_grad else x.detach().requires_grad_()
            result, wanted = self.forward(*operands)[self.part], [operands[k] for k in self.wanted]
            if not result.requires_grad:
                return list(map(torch.zeros_like, wanted))
            return torch.autograd.grad(
                result, wanted, gradient, create_graph=is_nested, materialize_grads=True
            )


def gradients(node: Node, wanted: Sequence[int], gradient: Node) -> list[Node]:
    """Those of the wanted operands, which are given by their positions."""
    operation, every, part = node.record(Opaque)
    rows = [Rows((*x.operands, x.results[part]), tuple(x.operands[k] for k in wanted)) for x in every]
    kinds = [(node.operands[k].shape, node.operands[k].dtype) for k in wanted]
    return results(_Gradients(operation, part, tuple(wanted)), [*node.operands, gradient], rows, kinds)


def for_results(operation: Operation, slots: dict[int, int]) -> tuple[Operation, dict[int, int]]:
    """Without the gradients that are not among the results, which are given by their positions."""
    if not isinstance(operation, _Gradients):
        return operation, slots
    wanted = tuple(operation.wanted[k] for k in slots)
    return operation._replace(wanted=wanted), dict(enumerate(slots.values()))


class _ForEach(NamedTuple):
    """Along a new first axis of every operand."""

    single: Operation

    @property
    def name(self) -> str:
        return self.single.name

    def __call__(self, *operands: Tensor) -> Sequence[Tensor]:
        each = [self.single(*own) for own in zip(*operands, strict=True)]
        return [torch.stack(parts) for parts in zip(*each, strict=True)]


def batched(attr: Opaque, operands: int) -> Opaque:
    def shifted(axes: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return tuple(None if axis is None else axis + 1 for axis in axes)

    count = max((len(rows.results) for rows in attr.rows), default=attr.part + 1)
    rows = (Rows(shifted(x.operands), shifted(x.results)) for x in attr.rows)
    return Opaque(_ForEach(attr.operation), (Rows((0,) * operands, (0,) * count), *rows), attr.part)


class _OnParts(NamedTuple):
    """Complex operands and results have their two parts along a last axis."""

    whole: Operation
    are_complex: tuple[bool, ...]

    @property
    def name(self) -> str:
        return self.whole.name

    def __call__(self, *operands: Tensor) -> Sequence[Tensor]:
        pairs = zip(operands, self.are_complex, strict=True)
        found = self.whole(*(torch.complex(*x.unbind(-1)) if is_complex else x for x, is_complex in pairs))
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in found]


def on_parts(attr: Opaque, are_complex: tuple[bool, ...]) -> Opaque:
    return attr._replace(operation=_OnParts(attr.operation, are_complex))
