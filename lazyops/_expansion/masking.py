"""Finds a block mask outside which a value is one constant, and gives the value inside it.

A zero or an infinity that comes from the mask absorbs whatever it meets, since that is not evaluated.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import COMPARISONS, Gather, Reduce, traversal
from lazyops._graph import Node, leaves, views

# For each axis of a node, the axis of the value that it runs along, if it simply does.
Axes = tuple[int | None, ...]
Use = tuple[Node, Axes]

_INFINITIES = (math.inf, -math.inf)
_UNARY: dict[str, Callable[[float], float | None]] = {
    "alias": lambda x: x,
    "neg": lambda x: -x,
    "abs": abs,
    "not": lambda x: int(not x),
    "exp": {-math.inf: 0, 0: 1, math.inf: math.inf}.get,
    **dict.fromkeys(("log", "log_scaled"), {0: -math.inf, 1: 0, math.inf: math.inf}.get),
    **dict.fromkeys(("sqrt", "norm_root"), {0: 0, 1: 1, math.inf: math.inf}.get),
}


class Mask(NamedTuple):
    node: Node
    axes: Axes


def without_mask(value: Node, axis: int, outside: float) -> tuple[Mask, Node] | None:
    """A mask along the axis outside which the value is that constant, and the value where it holds."""
    root = value, tuple(k if size > 1 else None for k, size in enumerate(value.shape))
    operands: dict[Use, list[Use]] = {}
    uses = traversal.post_order([root], lambda use: operands.setdefault(use, _operands(*use)))
    for node, axes in uses:
        is_placed = all(own is not None or size == 1 for own, size in zip(axes, node.shape, strict=True))
        if node.kind == "blocks" and is_placed and axes.count(axis) == 1:
            mask = Mask(node, axes)
            if _constants(uses, operands, mask, holds=False).get(root) == outside:
                return mask, _inside(uses, operands, mask)[root]
    return None


def _operands(node: Node, axes: Axes) -> list[Use]:
    """Those whose elements lie at the node's own places."""

    def along(source: Node, followed: Sequence[int | None]) -> Use:
        sizes = zip(followed, source.shape, strict=True)
        return source, tuple(None if k is None or node.shape[k] != size else axes[k] for k, size in sizes)

    rank = len(node.shape)
    if node.kind == "map":
        return [along(each, range(rank - len(each.shape), rank)) for each in node.operands]
    if node.kind == "view":
        plain = [(offset, *terms) for offset, terms in views.moving_terms(node)]
        followed = [next((k for k in range(rank) if each == (0, (k, 1))), None) for each in plain]
        return [along(node.operands[0], followed)]
    if node.kind == "gather":
        return [along(node.operands[0], node.record(Gather).follows)]
    if isinstance(node.attr, Reduce) and node.operands[0].numel:
        return [along(node.operands[0], [*range(node.axis), None, *range(node.axis, rank)])]
    return []


def literal(node: Node) -> float | None:
    source = node.under("view", "cast", "alias")
    is_literal = source.kind == "constant" and source.dtype.is_floating_point == node.dtype.is_floating_point
    return source.number if is_literal else None


def _constants(uses: list[Use], operands: dict[Use, list[Use]], mask: Mask, holds: bool) -> dict[Use, float]:
    """The nodes that the mask's value makes constant."""
    known: dict[Use, float] = {mask: int(holds)}
    for use in uses:
        given = [known.get(operand) for operand in operands[use]]
        if any(each is not None for each in given):
            value = _folded(use[0], given)
            if value is not None and not math.isnan(value):
                known[use] = value
    return known


def _folded(node: Node, given: list[float | None]) -> float | None:
    values = [literal(x) if own is None else own for x, own in zip(node.operands, given, strict=False)]
    first, last = values[0], values[-1]
    if node.kind == "reduce":
        name = node.record(Reduce).name
        return first if name in ("max", "min") or (name, first) == ("sum", 0) else None
    if node.kind != "map":
        return first
    match node.op:
        case "where":
            return values[1 if first else 2] if first is not None or values[1] == last else None
        case "cast" if node.dtype is torch.bool:
            return int(first != 0)
        case "cast":
            survives = first in (0, 1) or (node.dtype.is_floating_point and first in _INFINITIES)
            return first if survives else None
        case "not" | "neg" if node.dtype is not torch.bool and not node.dtype.is_floating_point:
            return 0 if (node.op, first) == ("neg", 0) else None  # the rest depends on the integer's width
        case op if op in COMPARISONS and first is not None and last is not None:
            return int(getattr(operator, op)(first, last))
        case "mul" | "and" if 0 in given:
            return 0
        case "or" if node.dtype is torch.bool and 1 in given:
            return 1
        case "div" if given[0] == 0:
            return 0
        case "pow" if given[0] == 0 and last is not None and last > 0:
            return 0
        case "mul" if first is not None and last is not None and math.isinf(first * last):
            return first * last
        case "add" | "sub" | "rounded_sub" | "or":
            sign = -1 if node.op.endswith("sub") else 1
            terms = [each and factor * each for each, factor in zip(given, (1, sign), strict=True)]
            infinite = [each for each in terms if each in _INFINITIES]
            return sum(filter(None, infinite)) if infinite else 0 if first == last == 0 else None
    return _UNARY[node.op](first) if node.op in _UNARY and first is not None else None


def _inside(uses: list[Use], operands: dict[Use, list[Use]], mask: Mask) -> dict[Use, Node]:
    known = _constants(uses, operands, mask, holds=True)
    done: dict[Use, Node] = {}
    for use in uses:
        node, given = use[0], [known.get(operand) for operand in operands[use]]
        changed = [done[operand] for operand in operands[use]]
        if use in known:
            done[use] = leaves.filled(node.shape, known[use], node.dtype)
        elif node.op == "where" and given[0] is not None:
            done[use] = views.broadcast_to(changed[1 if given[0] else 2], node.shape)
        elif 1 in given and (node.op == "mul" or (node.op == "and" and node.dtype is torch.bool)):
            done[use] = views.broadcast_to(changed[1 - given.index(1)], node.shape)
        else:
            done[use] = node.over([*changed, *node.operands[len(changed) :]])
    return done
