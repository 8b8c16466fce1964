"""Gives one form to the sums that a softmax weights, however they are spelled.

    sum_j(exp(s - shift) * w) * r

The shift is that of a logsumexp of `s`, and `r` has all that belongs to the row alone, such as the
normaliser. So the sum can share the logsumexp's pass, and the normaliser's gradient needs no pass of its own:
it is the result times its gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import MAX_WIDTH, SHORT_AXIS, Reduce
from lazyops._graph import Node, invariance, reductions, shaping, views, walk
from lazyops._graph.derived import Interner, replaced, rewritten
from lazyops._graph.elementwise import apply, cast, chained, detached, isfinite, narrowed, where, widened

_KEEPING = ("cast", "alias")
_SUBTRACTIONS = ("sub", "rounded_sub")
# How far below a sum its exponential may be.
_MAX_DEPTH = 16
_MAX_NORMALISERS = 3


class _Weights(NamedTuple):
    """A value as `inner * factors / divisors`, where only the first changes along the axis."""

    inner: Node
    factors: tuple[Node, ...] = ()
    divisors: tuple[Node, ...] = ()
    is_shifted: bool = True


def canonical(roots: Sequence[Node]) -> list[Node]:
    nodes = walk(roots)
    if not any(node.op == "exp" and node.numel > SHORT_AXIS for node in nodes):
        return list(roots)
    intern, data = Interner(), sum(node.numel for node in nodes if node.kind in ("input", "iota"))
    roots = intern(roots)
    for rule in (_detached_last, _without_maximum, _by_pieces):
        roots = intern(rewritten(roots, rule, {}))
    roots = intern(_with_shifts_for_maxima(roots))
    return intern(rewritten(roots, lambda node: intern([_of_sum(node, data)])[0], {}))


def has_softmax(weights: Node) -> bool:
    """Whether it is a product with exponentials, as the weights of such a sum are."""
    below = walk([weights], lambda x: x.operands if x.kind != "map" or x.op in ("mul", *_KEEPING) else ())
    return any(x.op == "exp" and x.numel == weights.numel for x in below)


def is_normaliser(value: Node) -> bool:
    """Whether it is made from a sum of exponentials along a row."""
    sums = (x for x in _row_level(value) if x.kind == "reduce")
    return any(_is_of_state(x) or has_softmax(x.operands[0]) for x in sums)


def products_under_softmax(nodes: Collection[Node]) -> set[Node]:
    """The matrix products in the scores of such sums. They are found again sooner than they are read."""
    weights = [x for node in nodes if _is_product(node) for x in node.operands[0].operands if has_softmax(x)]
    below = (x for each in weights for x in walk([each], lambda x: () if x.kind == "reduce" else x.operands))
    return {x for x in below if _is_product(x) and x.operands[0].shape[x.axis] <= MAX_WIDTH}


def within_sums(nodes: Collection[Node]) -> set[Node]:
    """The maxima and normalisers of such sums as they are written, and what is made of them for each row."""
    found: set[Node] = set()
    for weights in (x for node in nodes if _is_product(node) for x in node.operands[0].operands):
        size, below = weights.numel, _on_pairs(weights)
        pairs = {_bare(x) for x in below if x.numel >= size}
        if not any(x.op == "exp" for x in pairs):
            continue
        rows = dict.fromkeys(x for each in below if each.numel < size for x in _row_level(each))
        own = {x for x in rows if x.kind in ("reduce", "amax") and _bare(x.operands[0], "detach") in pairs}
        if len(own) <= _MAX_NORMALISERS:  # more are a loop's
            for node in rows:  # which come after their operands
                if not own.isdisjoint(node.operands):
                    own.add(node)
            found |= own
    return found


def _on_pairs(value: Node) -> list[Node]:
    """What it is made of, down to the reductions and the smaller values."""
    return walk([value], lambda x: x.operands if x.kind != "reduce" and x.numel >= value.numel else ())


def _is_product(node: Node) -> bool:
    terms = node.operands[0] if node.kind == "reduce" and node.attr.name == "sum" else node
    is_outer = all(SHORT_AXIS * each.numel <= terms.numel for each in terms.operands)
    return terms is not node and terms.op == "mul" and is_outer


def scores_under(node: Node) -> tuple[Node, int] | None:
    """With their axis, if it is the terms of their scaled sum."""
    if node.op != "exp" or node.operands[0].op != "rounded_sub":
        return None
    scores, shift = node.operands[0].operands
    source = shift.operands[0] if shift.kind == "view" else shift
    if not _is_of_state(source) or source.operands[0] is not scores:
        return None
    return (scores, source.axis) if shift.attr == views.unsqueeze(source, source.axis).attr else None


def _rounds(node: Node) -> bool:
    """Whether a conversion loses more than its operand's own dtype would."""
    dtype, source = node.dtype, node.operands[0].dtype
    is_wider = dtype is source or dtype.itemsize > source.itemsize
    return not (dtype.is_floating_point and source.is_floating_point and (is_wider or node.op == "alias"))


def _bare(node: Node, *passed: str) -> Node:
    """Without the conversions that keep its values, and such kinds or ops."""
    while (node := node.under(*passed)).op in _KEEPING and not _rounds(node):
        node = node.operands[0]
    return node


def _state(scores: Node, axis: int) -> list[Node]:
    """The shift and the scaled sum, with the axis kept."""
    parts = (reductions.reduce(name, scores, axis, scores.dtype) for name in ("shift", "sumexp"))
    return [views.unsqueeze(each, axis) for each in parts]


def _is_of_state(node: Node) -> bool:
    return isinstance(node.attr, Reduce) and node.kind == "reduce" and node.attr.name in ("shift", "sumexp")


def _along(node: Node, scores: Node, *names: str) -> int | None:
    """The axis, if it is such a reduction of the scores along a long one."""
    if node.kind not in ("reduce", "amax") or node.operands[1:]:
        return None
    name, axes = reductions.name_and_axes(node)
    is_alike = name in names and _bare(node.operands[0]) is _bare(scores)
    return axes[0] if is_alike and len(axes) == 1 and scores.shape[axes[0]] > SHORT_AXIS else None


def _row_level(value: Node) -> list[Node]:
    """What it is made of by maps and views."""
    return walk([value], lambda x: x.operands if x.kind in ("map", "view") and x.numel <= value.numel else ())


def _is_steady(value: Node, axis: int, rank: int) -> bool:
    return views.with_rank(value, rank).shape[axis] == 1


def _maximum_in(difference: Node) -> tuple[Node, int] | None:
    """For `s - m`, where `m` is made from each row's maximum: that maximum, and its axis."""
    if difference.op != "sub" or difference.operands[0].shape != difference.shape:
        return None
    scores, row = difference.operands
    for node in _row_level(row) if row.numel < scores.numel else ():
        axis = _along(node, scores, "max")
        if axis is not None and _is_steady(row, axis, len(scores.shape)):
            return node, axis
    return None


def _detached_last(node: Node) -> Node:
    """So that `s.detach().amax()` is a maximum of the scores themselves."""
    is_reduction = node.kind in ("reduce", "amax") and not node.operands[1:]
    if not is_reduction or node.operands[0].op != "detach" or reductions.name_and_axes(node)[0] != "max":
        return node
    return detached(node.over(node.operands[0].operands))


def _without_maximum(node: Node) -> Node:
    """A softmax subtracts the maximum by itself."""
    is_gap = node.op == "rounded_sub"
    if not (is_gap or _is_of_state(node)):
        return node
    source = node.operands[0]
    difference = _bare(source)
    if (found := _maximum_in(difference)) is None:
        return node
    (maximum, axis), (scores, row) = found, difference.operands
    scores, row = (
        narrowed(scores, source.dtype),
        narrowed(views.with_rank(row, len(scores.shape)), source.dtype),
    )
    if _bare(row, "view", "detach") is not maximum or source.dtype is not difference.dtype:
        return node
    if is_gap:
        shift = node.operands[1].under("view")
        is_own = shift.op == "sub" and _along(shift.operands[0], scores, "shift") == axis
        return apply("rounded_sub", scores, _state(scores, axis)[0]) if is_own else node
    if node.axis != axis:
        return node
    own = node.over([scores])
    return own if node.attr.name == "sumexp" else apply("sub", own, views.squeeze(row, axis))


def _by_pieces(node: Node) -> Node:
    """Sinks that are joined to the scores get a state of their own."""
    if not _is_of_state(node):
        return node
    joined, axis = _bare(node.operands[0]), node.axis
    if joined.kind != "cat" or joined.axis != axis or not all(each.numel for each in joined.operands):
        return node
    if sum(piece.shape[axis] > SHORT_AXIS for piece in joined.operands) != 1:
        return node
    states = [_state(_like(piece, node.operands[0]), axis) for piece in joined.operands]
    shift = chained("maximum", [own for own, _ in states])
    terms = [apply("mul", scaled, apply("exp", apply("sub", own, shift))) for own, scaled in states]
    return views.squeeze(shift if node.attr.name == "shift" else chained("add", terms), axis)


def _like(piece: Node, whole: Node) -> Node:
    """Under the conversions that the whole has."""
    if whole.op not in _KEEPING:
        return piece
    return Node("map", whole.op, piece.shape, whole.dtype, (_like(piece, whole.operands[0]),))


def _with_shifts_for_maxima(roots: list[Node]) -> list[Node]:
    """Where no gradient needs a maximum, it is read from the state of the logsumexp."""
    changes: dict[Node, Node] = {}
    for node in walk(roots):
        difference = _bare(node.operands[0]) if node.op == "exp" else node
        if node.op != "exp" or (found := _maximum_in(difference)) is None:
            continue
        (maximum, axis), scores = found, difference.operands[0]
        row = _bare(difference.operands[1], "view")
        if row.op == "detach" or invariance.is_cancelled(row, roots):
            shift, scaled = (views.squeeze(each, axis) for each in _state(scores, axis))
            size = apply("log", widened(scaled))
            exact = narrowed(where(isfinite(size), widened(shift), size), maximum.dtype)
            changes[row] = detached(replaced([row], {maximum: exact})[0])
            # The best score must still cancel, which it would not if its last product were fused in.
            changes[difference] = apply("rounded_sub", *difference.operands)
    return _substituted(roots, changes)


def _substituted(roots: Sequence[Node], changes: dict[Node, Node]) -> list[Node]:
    """Also inside what takes a node's place, as where one layer's scores come from another's."""
    done: dict[Node, Node] = {}
    for node in walk(roots, lambda x: (changes[x],) if x in changes else x.operands):
        done[node] = done[changes[node]] if node in changes else node.over([done[x] for x in node.operands])
    return [done[root] for root in roots]


def _of_sum(node: Node, data_elements: int) -> Node:
    if node.kind != "reduce" or node.attr.name != "sum" or node.operands[1:]:
        return node
    terms, axis = node.operands[0], node.axis
    if not node.dtype.is_floating_point or terms.shape[axis] <= SHORT_AXIS:
        return node
    has_columns = terms.op == "mul" and any(has_softmax(x) for x in terms.operands if x.numel < terms.numel)
    if terms.numel <= data_elements and not has_columns:  # which is a pass over rows in memory
        return node
    found = _weights(terms, axis, slice(0, terms.shape[axis]), terms.dtype, _MAX_DEPTH)
    if found is None or not (found.factors or found.divisors) or found.inner.shape != terms.shape:
        return node
    bare = found.inner.under(*_KEEPING)
    if found.is_shifted and bare.op == "exp":
        total = views.squeeze(_state(bare.operands[0].operands[0], axis)[1], axis)
    else:
        total = node.over([found.inner])
    total = widened(total)
    for op, values in (("mul", found.factors), ("div", found.divisors)):
        if values:
            row = chained("mul", [cast(widened(each), total.dtype) for each in values])
            total = apply(op, total, views.squeeze(views.with_rank(row, len(terms.shape)), axis))
    return narrowed(total, node.dtype)


def _weights(node: Node, axis: int, part: slice, dtype: torch.dtype, depth: int) -> _Weights | None:
    """Of that part of the axis, for a sum of terms of that dtype."""
    if not depth or node.shape[axis] == 1:
        return None
    if node.kind in ("view", "reshape"):
        return _rearranged(node, axis, part, dtype, depth - 1)
    if node.op == "exp":
        return _exponentials(node, axis, part)
    if node.op not in ("mul", "div", *_KEEPING):
        return None
    rank = len(node.shape)
    operands = [views.with_rank(each, rank) for each in node.operands]
    for position, operand in enumerate(operands[: 1 if node.op == "div" else 2]):
        if (found := _weights(operand, axis, part, dtype, depth - 1)) is None:
            continue
        if node.op in _KEEPING:
            may_overflow = not found.is_shifted and node.dtype is torch.float16 is not operand.dtype
            # A rounding that the sum does not need is the formula's own, as in a quantisation.
            if may_overflow or (_rounds(node) and node.dtype is not dtype):
                return None
            return found._replace(inner=Node("map", node.op, found.inner.shape, node.dtype, (found.inner,)))
        other = operands[1 - position]
        is_steady, is_normalised = other.shape[axis] == 1, found.factors or found.divisors
        if is_steady and (is_normalised or any(x.kind == "reduce" for x in _row_level(other))):
            if node.op == "div":
                return found._replace(divisors=(*found.divisors, other))
            return found._replace(factors=(*found.factors, other))
        pair = found.inner, other if is_steady else _part(other, axis, part)
        inner = apply(node.op, *(pair[::-1] if position else pair))
        return found._replace(inner=inner, is_shifted=found.is_shifted and not is_steady)
    return None


def _part(value: Node, axis: int, part: slice) -> Node:
    is_whole = part == slice(0, value.shape[axis])
    return value if is_whole else views.narrow(value, axis, part.start, part.stop - part.start)


def _rearranged(node: Node, axis: int, part: slice, dtype: torch.dtype, depth: int) -> _Weights | None:
    """Through a reshape of the batch, or a view that moves along the axis in order."""
    source, length = node.operands[0], part.stop - part.start
    if node.kind == "reshape":
        own, offset = axis - len(node.shape) + len(source.shape), 0
        if own < 0 or source.shape[own:] != node.shape[axis:]:
            return None
    else:
        moving = [(k, x) for k, x in enumerate(views.moving_terms(node)) if axis in dict(x.terms)]
        if len(moving) != 1 or moving[0][1].terms != ((axis, 1),):
            return None
        own, offset = moving[0][0], moving[0][1].offset
    found = _weights(source, own, slice(part.start + offset, part.stop + offset), dtype, depth)
    if found is None:
        return None

    def moved(value: Node, size: int) -> Node:
        value = views.broadcast_to(value, (*source.shape[:own], size, *source.shape[own + 1 :]))
        shape = (*node.shape[:axis], size, *node.shape[axis + 1 :])
        if node.kind == "reshape":
            return shaping.reshape(value, shape)
        return views.view(
            value, shape, [(0, x.terms) if k == own else x for k, x in enumerate(node.coordinates)]
        )

    factors, divisors = (tuple(moved(x, 1) for x in each) for each in (found.factors, found.divisors))
    return _Weights(moved(found.inner, length), factors, divisors, found.is_shifted)


def _exponentials(node: Node, axis: int, part: slice) -> _Weights:
    scores, rows, rank = node.operands[0], list[Node](), len(node.shape)
    while (difference := _bare(scores)).op in _SUBTRACTIONS:
        if difference.operands[0].shape != node.shape or not _is_steady(difference.operands[1], axis, rank):
            break
        scores = difference.operands[0]
        rows.insert(0, difference.operands[1])
        if (own := _piece(scores, axis, part)) is None:
            continue
        found = [x for x in _row_level(rows[0]) if _along(x, own, "max", "shift") == axis]
        if found:
            own = found[-1].operands[0]  # which may not have been rounded
            shift = _state(own, axis)[0]
            inner = narrowed(apply("exp", apply("rounded_sub", own, shift)), node.dtype)
            if difference.op == "rounded_sub" and _along(rows[0].under("view"), own, "shift") == axis:
                gaps = [apply("neg", widened(x)) for x in rows[1:]]
            else:
                gaps = [chained("sub", map(widened, [shift, *rows]))]
            return _Weights(inner, (apply("exp", chained("add", gaps)),) if gaps else ())
    return _Weights(_part(node, axis, part), is_shifted=False)


def _piece(scores: Node, axis: int, part: slice) -> Node | None:
    """That part, if it is all of the scores or one of the values that they join."""
    if part == slice(0, scores.shape[axis]):
        return scores
    joined = _bare(scores)
    pieces = joined.operands if joined.kind == "cat" and joined.axis == axis else ()
    stops = itertools.accumulate(piece.shape[axis] for piece in pieces)
    found = (x for x, stop in zip(pieces, stops, strict=True) if part == slice(stop - x.shape[axis], stop))
    return next((_like(piece, scores) for piece in found), None)
