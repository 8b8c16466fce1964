"""Proves that results do not depend on a value, as a softmax does not on the maximum that it subtracts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lazyops._codegen.vocabulary import Reduce
from lazyops._graph import Node, views, walk


class _Change(NamedTuple):
    """If the value grows by d, a node is multiplied by exp(scale * d), or else grows by shift * d."""

    scale: float = 0
    shift: float = 0
    # For each of the value's long axes, the node's along which d changes, counted from the last.
    axes: tuple[int, ...] = ()


_NONE = _Change()


def is_cancelled(value: Node, roots: Sequence[Node]) -> bool:
    long = tuple(axis - len(value.shape) for axis, size in enumerate(value.shape) if size > 1)
    changes = {value: _Change(0, 1, long)}
    for node in walk(roots, lambda node: () if node is value else node.operands):
        given = [changes.get(operand, _NONE) for operand in node.operands]
        if node is value or all(each is _NONE for each in given):
            continue
        if (change := _of(node, given)) is None:
            return False
        if change.scale or change.shift:
            changes[node] = change
    return changes.keys().isdisjoint(roots)


def _of(node: Node, given: Sequence[_Change]) -> _Change | None:
    first, last = given[0], given[-1]
    if node.kind != "map":
        axes = _moved(node, first.axes) if len(given) == 1 else None
        is_linear = node.kind == "view" or not first.shift
        return first._replace(axes=axes) if axes is not None and is_linear else None
    axes, *others = {each.axes for each in given if each is not _NONE}
    has_scale, has_shift = (any(each[field] for each in given) for field in range(2))
    if others or (has_scale and has_shift):
        return None
    match node.op:
        case "cast" | "alias" if node.dtype.is_floating_point:
            return first
        case "add" | "sub" | "rounded_sub" if has_shift:
            return _Change(0, first.shift + last.shift * (1 if node.op == "add" else -1), axes)
        case "add" | "sub":
            return first if first == last else None
        case "mul" | "div" if has_scale:
            return _Change(first.scale + last.scale * (1 if node.op == "mul" else -1), 0, axes)
        case "pow" if has_scale and node.operands[1].kind == "constant":
            return _Change(first.scale * node.operands[1].number, 0, axes)
        case "exp" if has_shift:
            return _Change(first.shift, 0, axes)
        case "log" if has_scale:
            return _Change(0, first.scale, axes)
    return None


def _moved(node: Node, axes: tuple[int, ...]) -> tuple[int, ...] | None:
    """Where a view, or a sum along another axis, has them."""
    if node.kind == "view":
        coordinates = [views.moving_terms(node)[axis] for axis in axes]
        if all(not offset and len(terms) == 1 and terms[0][1] == 1 for offset, terms in coordinates):
            return tuple(terms[0][0] - len(node.shape) for _, terms in coordinates)
    elif node.kind == "reduce" and node.record(Reduce).name == "sum":
        summed = node.axis - len(node.shape) - 1
        return None if summed in axes else tuple(axis + (axis < summed) for axis in axes)
    return None
