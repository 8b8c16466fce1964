"""Undoes a reshape that has merged axes, so that kernels see rows and terms, and divide no position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from lazyops._codegen.vocabulary import Coordinate, Gather, Reduce, traversal
from lazyops._graph import MAX_RANK, Along, Amax, Node, Shape, rearrangements, reductions, shaping, views
from lazyops._graph.elementwise import mapped

T = TypeVar("T")
# An axis of a node.
Place = tuple[Node, int]


def unflattened(nodes: Sequence[Node], axis: int) -> tuple[list[Node], Shape]:
    """The nodes with the axis split as it was before any reshape, and the lengths that it has become.

    They have one rank, and broadcast to each other.
    """
    nodes, stop = list(nodes), axis + 1
    lengths = [next((each.shape[axis] for each in nodes if each.shape[axis] != 1), 1)]
    here = axis
    while here < stop:
        places = traversal.post_order([(x, here) for x in nodes if x.shape[here] > 1], _below)
        found = max(map(_merged_lengths, places), key=len, default=())
        if not found or max(len(x.shape) for x, _ in places) + len(found) > MAX_RANK - 2:
            here += 1
            continue
        done: dict[Place, Node] = {}
        for place in places:
            done[place] = _split(*place, found, done)
        nodes = [done.get((x, here)) or _with_ones(x, here, len(found)) for x in nodes]
        lengths[here - axis : here - axis + 1], stop = found, stop + len(found) - 1
    return nodes, tuple(lengths)


def all_unflattened(nodes: Sequence[Node]) -> list[Node]:
    """For an operation that takes the elements of all axes alike."""
    for axis in reversed(range(len(nodes[0].shape))):
        nodes = unflattened(nodes, axis)[0]
    return list(nodes)


def _made_of(reshape: Node, axis: int) -> list[int]:
    """The axes of its source that this one stands for, if it shares them with no other."""
    groups = rearrangements.groups(reshape.operands[0].shape, reshape.shape) if reshape.numel else ()
    return next((olds for olds, news in groups if news == [axis]), [])


def _merged_lengths(place: Place) -> Shape:
    node, axis = place
    olds = _made_of(node, axis) if node.kind == "reshape" else []
    return tuple(node.operands[0].shape[each] for each in olds) if olds[1:] else ()


def _carriers(node: Node, axis: int) -> dict[int, int] | None:
    """By operand, its axis that runs along this one. None if the node does more with the positions."""

    def aligned(first: int) -> dict[int, int]:
        own = {k: axis - len(node.shape) + len(x.shape) for k, x in enumerate(node.operands) if k >= first}
        return {k: at for k, at in own.items() if at >= 0 and node.operands[k].shape[at] > 1}

    def whole(own: list[int]) -> dict[int, int] | None:
        own = [each for each in own if node.operands[0].shape[each] > 1]
        is_whole = [node.operands[0].shape[each] for each in own] in ([], [node.shape[axis]])
        return dict(enumerate(own)) if is_whole else None

    match node.kind:
        case "map":
            return aligned(0)
        case "cat" if node.axis != axis:
            return aligned(0)
        case "view":
            moving = {k: x for k, x in enumerate(views.moving_terms(node)) if axis in dict(x.terms)}
            return whole(list(moving)) if {*moving.values()} <= {views.following(axis)} else None
        case "gather":
            found = whole([k for k, each in enumerate(node.record(Gather).follows) if each == axis])
            return None if found is None else found | aligned(1)
        case "reduce" | "amax" if len(node.operands) == 1:
            reduced = reductions.name_and_axes(node)[1]
            return {0: [k for k in range(len(node.operands[0].shape)) if k not in reduced][axis]}
        case "reshape" if len(olds := _made_of(node, axis)) == 1:
            return {0: olds[0]}
    return None


def _below(place: Place) -> list[Place]:
    return [(place[0].operands[k], own) for k, own in (_carriers(*place) or {}).items()]


def _with_ones(node: Node, axis: int, count: int) -> Node:
    """For an axis of size 1, or one that broadcasting would add."""
    return views.with_axes(node, range(axis + 1, axis + count)) if axis >= 0 else node


def _split(node: Node, axis: int, lengths: Shape, done: dict[Place, Node]) -> Node:
    """`done` has the same for the places below."""
    shape, count = (*node.shape[:axis], *lengths, *node.shape[axis + 1 :]), len(lengths)
    if (carriers := _carriers(node, axis)) is None:
        return shaping.reshape(node.under("reshape"), shape)
    operands = [done[x, carriers[k]] if k in carriers else x for k, x in enumerate(node.operands)]
    new = range(axis, axis + count)

    def moved(each: int, split: int = axis) -> int:
        return each + (count - 1) * (each > split)

    def aligned(first: int) -> list[Node]:
        return [
            x if k in carriers or k < first else _with_ones(x, axis - len(node.shape) + len(x.shape), count)
            for k, x in enumerate(operands)
        ]

    attr = node.attr
    match node.kind:
        case "map":
            return mapped(node, aligned(0))
        case "reshape":
            return shaping.reshape(operands[0], shape)
        case "cat":
            attr = Along(moved(node.axis))
        case "view":
            attr = [Coordinate(x.offset, tuple((moved(k), step) for k, step in x.terms)) for x in attr]
            attr = _spliced(attr, carriers, list(map(views.following, new)))
        case "gather":
            follows = [None if each is None else moved(each) for each in attr.follows]
            attr, operands = attr._replace(follows=_spliced(follows, carriers, list(new))), aligned(1)
        case "reduce":
            attr = Reduce(attr.name, moved(node.axis, carriers[0]))
        case "amax":
            attr = Amax(attr.name, tuple(moved(each, carriers[0]) for each in attr.axes))
    result = Node(node.kind, attr, shape, node.dtype, tuple(operands))
    result.device = node.device
    return result


def _spliced(by_source_axis: list[T], carriers: dict[int, int], new: Sequence[T]) -> tuple[T, ...]:
    if 0 in carriers:
        by_source_axis[carriers[0] : carriers[0] + 1] = new
    return tuple(by_source_axis)
