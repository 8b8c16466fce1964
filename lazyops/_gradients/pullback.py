"""Reverse mode: one rule for each kind of node, and the sweep that applies them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import torch

from lazyops._codegen.vocabulary import SHORT_AXIS, Combiner, Gather, Reduce, Scan, dtypes
from lazyops._gradients import masks, pushdown, scans, ties, transposes
from lazyops._gradients.cotangent import Cotangent
from lazyops._gradients.slopes import Slope, slopes_of
from lazyops._graph import Along, Amax, Node, combiners, gathers, leaves, reductions, shaping, views, walk
from lazyops._graph.elementwise import apply, cast, where, widened
from lazyops._graph.expression import Expression
from lazyops._graph.scans import combined, scan

# Where a node's gradient goes, and what becomes of it on the way. None is a zero.
Edge = tuple[Node, Callable[[Cotangent], Cotangent] | None]

# Finding the windows that hold each element may take this many times the work of a scatter.
MAX_PADDING_COST = 8


def passes_gradient(node: Node) -> bool:
    is_constant = node.op == "detach" or (isinstance(node.attr, Reduce | Scan) and node.attr.name == "shift")
    return node.dtype.is_floating_point and not is_constant


class Pullback:
    def __init__(self, variables: Collection[Node], data_elements: int) -> None:
        self._active = dict.fromkeys(variables, True)
        self._data_elements = data_elements
        self._pushed = pushdown.Pushdown(self._is_pushed_through)
        self._edges = functools.cache(self._active_edges)
        self._variables = set(variables)
        # One node for all the parts of a scan's state, at which their gradients meet.
        self._state = functools.cache(functools.partial(Node, "state"))

    def is_active(self, root: Node) -> bool:
        """Whether a gradient can flow from the node to a variable."""
        active = self._active
        for node in walk([root], lambda node: () if node in active else node.operands):
            if node not in active:
                active[node] = passes_gradient(node) and any(active[operand] for operand in node.operands)
        return active[root]

    def _is_large(self, node: Node) -> bool:
        return node.numel > self._data_elements

    def _is_pushed_through(self, node: Node) -> bool:
        """Whether a view or a gather of it moves down to its operands."""
        return self._is_large(node) and node.kind not in ("input", "scatter") and self.is_active(node)

    def __call__(self, seeds: Sequence[tuple[Node, Node]]) -> Mapping[Node, Node]:
        """From outputs and their gradients, those of the variables that they depend on."""
        arrived: dict[Node, Cotangent] = {}

        def send(node: Node, gradient: Cotangent) -> None:
            assert gradient.shape == node.shape
            arrived[node] = arrived[node].plus(gradient) if node in arrived else gradient

        seeds = [(output, gradient) for output, gradient in seeds if self.is_active(output)]
        for output, gradient in seeds:
            send(output, Cotangent.of(widened(gradient)))
        outputs = [output for output, _ in seeds]
        for node in reversed(walk(outputs, lambda node: [target for target, _ in self._edges(node)])):
            for target, rule in self._edges(node):
                if rule is not None and node in arrived:
                    send(target, rule(arrived[node]))
        reached = walk(outputs, lambda node: node.operands if self.is_active(node) else ())
        return {
            node: cast(arrived[node].dense(), node.dtype)
            if node in arrived
            else leaves.filled(node.shape, 0, node.dtype)
            for node in reached
            if node in self._variables
        }

    def _active_edges(self, node: Node) -> list[Edge]:
        if node in self._variables or not node.numel:
            return []
        return [edge for edge in self._all_edges(node) if edge[0].numel and self.is_active(edge[0])]

    def _all_edges(self, node: Node) -> list[Edge]:
        source = node.operands[0]
        if not source.numel and node.kind != "cat":
            return []
        match node.kind:
            case "map":
                return _of_map(node)
            case "view":
                return self._of_view(node)
            case "gather":
                return self._of_gather(node)
            case "scatter":
                return [(source, functools.partial(transposes.of_scatter, node))]
            case "reduce":
                return self._of_reduction(node)
            case "amax":
                return self._of_shared_extreme(node)
            case "scan":
                return self._of_scan(node)
            case "state":
                return self._of_state(node)
            case "reshape":
                return [(source, functools.partial(_of_reshape, source))]
            case "cat":
                starts = itertools.accumulate((piece.shape[node.axis] for piece in node.operands), initial=0)
                pieces = zip(node.operands, starts, strict=False)
                return [
                    (piece, functools.partial(_of_piece, piece, node.axis, start)) for piece, start in pieces
                ]
        return _as(pushdown.equivalent(node))

    def _of_view(self, view: Node) -> list[Edge]:
        source = view.operands[0]
        if not transposes.covers_source(view):
            if self._is_pushed_through(source) and not pushdown.keeps_rows(view):
                return _as(self._pushed(view))
            if transposes.padding_cost(view) > MAX_PADDING_COST * max(view.numel, source.numel):
                scattering = pushdown.Reindexing.of(source, view.shape, view.coordinates).as_gather()
                return _as(views.broadcast_to(scattering, view.shape))
        return [(source, functools.partial(transposes.of_view, view))]

    def _of_gather(self, gather: Node) -> list[Edge]:
        source, follows = gather.operands[0], gather.record(Gather).follows
        is_pairwise = any(map(self._is_large, gather.operands[1:]))
        if is_pairwise and follows.count(None) == 1 and source.shape[follows.index(None)] <= SHORT_AXIS:
            return _as(_by_comparison(gather))
        if self._is_pushed_through(source):
            return _as(self._pushed(gather))
        return [(source, functools.partial(transposes.of_gather, gather))]

    def _of_reduction(self, node: Node) -> list[Edge]:
        source, (name, axis) = node.operands[0], node.record(Reduce)

        def spread(gradient: Cotangent) -> Cotangent:
            return gradient.spread([axis], source.shape)

        if name == "sum" and node.operands[1:]:
            needed = views.with_rank(node.operands[1], len(node.shape))
            return [(source, lambda gradient: spread(replace(gradient, support=needed)))]
        if name == "sum" or (source.shape[axis] == 1 and name != "sumexp"):
            return [(source, spread)]
        if name == "prod":
            others = Node("others", Along(axis), source.shape, source.dtype, (source,))
            return [(source, lambda gradient: spread(gradient).times(widened(others)))]
        if name == "sumexp":
            shift = views.unsqueeze(reductions.reduce("shift", source, axis, source.dtype), axis)
            weights = widened(apply("exp", apply("rounded_sub", source, shift)))
            return [(source, lambda gradient: spread(gradient).times(weights))]
        winner = views.unsqueeze(reductions.reduce(f"arg{name}", source, axis, torch.int64), axis)
        if self._picks_winners(source, [axis]):
            return _as(views.squeeze(gathers.at_positions(source, axis, winner), axis))
        wins = apply("eq", leaves.positions(source.shape[axis], axis, len(source.shape)), winner)
        return [(source, lambda gradient: spread(gradient).masked(wins))]

    def _of_scan(self, node: Node) -> list[Edge]:
        name, axis = node.record(Scan)
        if name == "sum":
            return [(node.operands[0], functools.partial(scans.of_sum, axis))]
        if name == "sumexp":
            return [
                (x, functools.partial(scans.of_exponentials, node, k)) for k, x in enumerate(node.operands)
            ]
        whole, part = (name._replace(part=0), name.part) if isinstance(name, Combiner) else (name, 0)
        state = self._state(Scan(whole, axis), node.shape, torch.float32, node.operands)
        return [(state, functools.partial(scans.OfState.at, part))]

    def _of_state(self, state: Node) -> list[Edge]:
        (name, axis), operands = state.record(Scan), state.operands
        if isinstance(name, Combiner):
            combine, results = combiners.as_function(name), combined(name, operands, axis)
        else:
            combine, results = scans.COMBINES[name], [scan(name, operands, axis, operands[0].dtype)]

        def differentiate(
            variables: Collection[Node], seeds: Sequence[tuple[Node, Node]]
        ) -> Mapping[Node, Node]:
            return Pullback(variables, self._data_elements)(seeds)

        solved = functools.cache(
            functools.partial(scans.of_state, combine, operands, results, axis, differentiate)
        )
        return [(x, functools.partial(_of_operand, solved, k)) for k, x in enumerate(operands)]

    def _picks_winners(self, source: Node, axes: Sequence[int]) -> bool:
        """Otherwise visiting every element costs little, and needs no scatter."""
        return self._is_large(source) and math.prod(source.shape[axis] for axis in axes) > SHORT_AXIS

    def _of_shared_extreme(self, node: Node) -> list[Edge]:
        """Sole winners are known by position. Only where there is a tie does a loop look for all winners."""
        source, (name, axes) = node.operands[0], node.record(Amax)
        sole = ties.sole_winner(name, source, axes)
        tying, share = ties.shares(source, views.with_axes(node, axes), axes, sole.tied)
        is_sole = apply("not", sole.tied)

        def shared(gradient: Cotangent, wins: Node) -> Cotangent:
            return gradient.spread(axes, source.shape).times(share).masked(wins)

        if not self._picks_winners(source, axes):
            return [(source, lambda gradient: shared(gradient, where(is_sole, sole.mask, tying)))]
        return [
            (
                views.squeeze(sole.value, axes),
                lambda gradient: gradient.masked(views.squeeze(is_sole, axes)),
            ),
            (source, lambda gradient: replace(shared(gradient, tying), support=sole.tied)),
        ]


def _as(stand_in: Node) -> list[Edge]:
    """The gradient is that of another node with the same values."""
    return [(stand_in, lambda gradient: gradient)]


def _of_map(node: Node) -> list[Edge]:
    if node.op in ("cast", "alias"):
        source = node.operands[0]
        dtype = dtypes.computed_in(source.dtype)
        return [(source, lambda g: g if g.dtype is dtype else g.through(lambda value: cast(value, dtype)))]
    pairs = enumerate(zip(node.operands, slopes_of(node), strict=True))
    return [
        (x, None if slope is None else functools.partial(_along, slope, node, k)) for k, (x, slope) in pairs
    ]


def _along(slope: Slope, node: Node, operand: int, gradient: Cotangent) -> Cotangent:
    assert slope is not None
    if (mask := masks.around(node, operand)) is not None:
        gradient = gradient.confined(mask)
    if callable(slope):
        gradient = gradient.through(lambda value: slope(Expression._wrap(value))._node)
    else:
        factors = (
            x._node if isinstance(x, Expression) else leaves.constant(x, gradient.dtype) for x in slope
        )
        gradient = gradient.times(*factors)
    return gradient.reduced_to(node.operands[operand].shape)


def _of_operand(
    solved: Callable[[Cotangent], list[Cotangent]], operand: int, gradient: Cotangent
) -> Cotangent:
    return solved(gradient)[operand]


def _of_reshape(source: Node, gradient: Cotangent) -> Cotangent:
    if gradient.product().numel == 1:
        return Cotangent.of(shaping.reshape(gradient.product(), ()), source.shape)
    return Cotangent.of(shaping.reshape(gradient.dense(), source.shape))


def _of_piece(piece: Node, axis: int, start: int, gradient: Cotangent) -> Cotangent:
    def narrowed(value: Node) -> Node:
        return value if value.shape[axis] == 1 else views.narrow(value, axis, start, piece.shape[axis])

    return gradient.viewed(piece.shape, narrowed)


def _by_comparison(gather: Node) -> Node:
    """A gather from a short axis as a sum over it, whose gradient is a sum too, and not a scatter."""
    source, follows, rank = gather.operands[0], gather.record(Gather).follows, len(gather.shape)
    ((axis, index),) = transposes.indices_in_range(gather).items()
    places = [views.following(rank if each is None else each) for each in follows]
    table = pushdown.Reindexing.of(source, (*gather.shape, source.shape[axis]), places).applied()
    matches = apply("eq", views.unsqueeze(views.with_rank(index, rank), -1), leaves.iota(source.shape[axis]))
    return views.broadcast_to(reductions.total(where(matches, table, 0), [rank]), gather.shape)
