"""Reverse mode: one rule for each kind of node, and the sweep that applies them.

A logsumexp is a shift and a scaled sum, and the shift has no gradient. For `amax`, sole winners are gathered
and only tied rows are summed. Halves tie too often for that, and take a mask.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import torch

from lazyops._codegen.vocabulary import SHORT_AXIS, Combiner, Gather, Reduce, Scan, dtypes
from lazyops._gradients import masks, pushdown, scans, transposes
from lazyops._gradients.cotangent import Cotangent, summed_where
from lazyops._gradients.slopes import Slope, slopes_of
from lazyops._graph import (
    Along,
    Amax,
    Node,
    gathers,
    leaves,
    opaque,
    reductions,
    shaping,
    statistics,
    views,
    walk,
)
from lazyops._graph.elementwise import (
    apply,
    cast,
    chained,
    is_inexact,
    narrowed,
    power,
    truth,
    where,
    widened,
)
from lazyops._graph.expression import Expression
from lazyops._graph.scans import cumulative
from lazyops._graph.shapes import broadcast
from lazyops._graph.softmax_sums import has_softmax, is_normaliser, scores_under

# Where a node's gradient goes, and what becomes of it on the way.
Edge = tuple[Node, Callable[[Cotangent], Cotangent]]

# Finding the windows that hold each element may take this many times the work of a scatter.
MAX_PADDING_COST = 8
# Where each pair has a winner among products, multiplying so many is quicker than a scatter of one.
MAX_PRODUCT_RIVALS = 1024
_MASKING = ("where", "relu", "clamp_min", "clamp_max", "maximum", "minimum")


def passes_gradient(node: Node) -> bool:
    is_constant = node.op == "detach" or (isinstance(node.attr, Reduce | Scan) and node.attr.name == "shift")
    return is_inexact(node.dtype) and not is_constant


class Pullback:
    def __init__(self, variables: Collection[Node], data_elements: int) -> None:
        self._active = dict.fromkeys(variables, True)
        self._data_elements = data_elements
        self._pushed = pushdown.Pushdown(self._is_pushed_through)
        # What a softmax is taken of. Every element of these gets a gradient anyway.
        self._scores: set[Node] = set()
        # By its scores and axis, a softmax's exponentials. Their sum sends its gradient through them.
        self._exponentials: dict[tuple[Node, int], Node] = {}
        self._pushed_to_scores = pushdown.Pushdown(
            lambda x: self._is_pushed_through(x) and x not in self._scores
        )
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

    def path(self, roots: Sequence[Node]) -> list[Node]:
        """The nodes that a gradient passes on its way to the variables."""
        reached = walk(roots, lambda node: node.operands if self.is_active(node) else ())
        return list(filter(self.is_active, reached))

    def _is_large(self, node: Node) -> bool:
        return node.numel > self._data_elements

    def _is_pushed_through(self, node: Node) -> bool:
        """Whether a view or a gather of it moves down to its operands."""
        return self._is_large(node) and node.kind not in ("input", "scatter") and self.is_active(node)

    def _rearranged(self, node: Node) -> list[Node]:
        """The operands whose elements are its own, one for one."""
        is_plain = node.kind in ("map", "view", "reshape") and self._is_large(node)
        return [each for each in node.operands if is_plain and each.numel == node.numel]

    def _is_of_scores(self, node: Node) -> bool:
        return self._is_pushed_through(node) and not self._scores.isdisjoint(walk([node], self._rearranged))

    def __call__(self, seeds: Sequence[tuple[Node, Node]]) -> Mapping[Node, Node]:
        """From outputs and their gradients, those of the variables that they depend on."""
        arrived: dict[Node, Cotangent] = {}

        def send(node: Node, gradient: Cotangent) -> None:
            assert gradient.shape == node.shape
            arrived[node] = arrived[node].plus(gradient) if node in arrived else gradient

        seeds = [(output, gradient) for output, gradient in seeds if self.is_active(output)]
        outputs = [output for output, _ in seeds]
        path = self.path(outputs)
        scale = None
        if len(seeds) == 1 and outputs[0].numel == 1 and self._hides_factors(path):
            ((output, gradient),) = seeds
            scale = shaping.reshape(gradient, ())
            seeds = [(output, leaves.filled(output.shape, 1, output.dtype))]
        for output, gradient in seeds:
            send(output, Cotangent.of(widened(gradient)))
        self._exponentials |= {key: node for node in path if (key := scores_under(node))}
        sums = (x for x in path if x.kind == "reduce" and x.attr.name == "sumexp")
        self._scores.update(filter(self._is_large, walk([x.operands[0] for x in sums], self._rearranged)))
        for node in reversed(walk(outputs, lambda node: [target for target, _ in self._edges(node)])):
            for target, rule in self._edges(node):
                send(target, rule(arrived[node]))
        found = {x: leaves.filled(x.shape, 0, x.dtype) for x in path if x in self._variables}
        return found | {x: cast(_scaled(arrived[x].dense(), scale), x.dtype) for x in found if x in arrived}

    def _hides_factors(self, path: Sequence[Node]) -> bool:
        """Whether a mask on pairs, such as a cutoff, would take the result's gradient into the sums.

        If that multiplies them afterwards, the forward pass can take the sums along its rows in its own loop.
        Halves need it inside, as it may be a loss's scale, and wide products have kernels of their own.
        """
        large = list(filter(self._is_large, path))
        is_wide = any(sum(size > SHORT_AXIS for size in node.shape) > 2 for node in large)
        if is_wide or any(node.dtype in dtypes.HALVES for node in path):
            return False
        return any(node.op in _MASKING for node in large)

    def _active_edges(self, node: Node) -> list[Edge]:
        if node in self._variables or not node.numel:
            return []
        return [edge for edge in self._all_edges(node) if edge[0].numel and self.is_active(edge[0])]

    def _all_edges(self, node: Node) -> list[Edge]:
        source = node.operands[0]
        if not source.numel and node.kind != "cat":
            return []
        match node.kind:
            case "map" if statistics.is_squared_norm(node) and self._is_large(node):
                squares = source.operands[0]
                has_slope = apply("ne", widened(squares), leaves.constant(0, dtypes.computed_in(node.dtype)))
                return [(squares, lambda gradient: gradient.times(cast(has_slope, gradient.dtype)))]
            case "map":
                return _of_map(node)
            case "view":
                return self._of_view(node)
            case "gather":
                return self._of_gather(node)
            case "scatter":
                return [(source, lambda gradient: Cotangent.of(gathers.at_targets(gradient.dense(), node)))]
            case "reduce":
                return self._of_reduction(node)
            case "amax":
                return self._of_shared_extreme(node)
            case "scan":
                return self._of_scan(node)
            case "state":
                differentiate = functools.partial(Pullback, data_elements=self._data_elements)
                solved = functools.cache(functools.partial(scans.of_state, node, differentiate))
                return _to_each(node, lambda operand, gradient: solved(gradient)[operand])
            case "reshape":
                return [(source, functools.partial(_of_reshape, source))]
            case "cat":
                return _of_cat(node)
            case "opaque":
                return self._of_opaque(node)
        return _as(pushdown.equivalent(node))

    def _of_opaque(self, node: Node) -> list[Edge]:
        wanted = [k for k, operand in enumerate(node.operands) if self.is_active(operand)]
        found = functools.cache(lambda gradient: opaque.gradients(node, wanted, gradient.dense()))
        return _to_each(node, lambda k, gradient: Cotangent.of(found(gradient)[wanted.index(k)]))

    def _of_view(self, view: Node) -> list[Edge]:
        source = view.operands[0]
        if transposes.is_diagonal(view) and self._is_of_scores(source):
            if source not in self._scores:
                return _as(self._pushed_to_scores(view))
        elif not transposes.covers_source(view):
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
        # A true class joins the gradient of its row, where a scatter would need a table of its own.
        if (pick := transposes.pick_in_each_row(gather)) and self._is_of_scores(source):
            if source in self._scores:
                return [(source, functools.partial(transposes.of_pick, gather, *pick))]
            return _as(self._pushed_to_scores(gather))
        if self._is_pushed_through(source) and not pushdown.keeps_rows(gather):
            return _as(self._pushed(gather))
        return [(source, functools.partial(transposes.of_gather, gather))]

    def _of_reduction(self, node: Node) -> list[Edge]:
        source, (name, axis) = node.operands[0], node.record(Reduce)

        def spread(gradient: Cotangent) -> Cotangent:
            return gradient.spread([axis], source.shape)

        if name == "sum" and node.operands[1:]:
            needed = views.with_rank(node.operands[1], len(node.shape))
            return [(source, lambda gradient: spread(replace(gradient, support=needed)))]
        if name == "sum" and _is_product_of_halves(source, axis):
            if any(map(has_softmax, source.operands)):
                return _of_weighted_halves(source, spread)
            # As torch's, its gradient is a half, which both of its own products can then take.
            return [(source, lambda g: spread(g.through(functools.partial(_as_half, source.dtype))))]
        if name == "sum" or (source.shape[axis] == 1 and name != "sumexp"):
            return [(source, spread)]
        if name == "prod":
            others = Node("others", Along(axis), source.shape, source.dtype, (source,))
            return [(source, lambda gradient: spread(gradient).times(widened(others)))]
        if name == "sumexp" and (source, axis) in self._exponentials:
            return [(self._exponentials[source, axis], spread)]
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
            return [
                (node.operands[0], lambda g: Cotangent.of(cumulative(g.dense(), "sum", axis, reverse=True)))
            ]
        if name == "sumexp":
            return _to_each(node, functools.partial(scans.of_exponentials, node))
        whole, part = (name._replace(part=0), name.part) if isinstance(name, Combiner) else (name, 0)
        state = self._state(Scan(whole, axis), node.shape, torch.float32, node.operands)
        return [(state, functools.partial(scans.OfState.at, part))]

    def _picks_winners(self, source: Node, axes: Sequence[int]) -> bool:
        """Otherwise visiting every element costs little, and needs no scatter."""
        rivals, below = math.prod(source.shape[axis] for axis in axes), source.under("view")
        is_product = below.kind == "reduce" and below.operands[0].op == "mul"
        if is_product and source.numel > rivals * self._data_elements:
            return rivals > MAX_PRODUCT_RIVALS
        return self._is_large(source) and rivals > SHORT_AXIS

    def _has_many_ties(self, source: Node) -> bool:
        return any(each.dtype in dtypes.HALVES for each in walk([source], self._rearranged))

    def _of_shared_extreme(self, node: Node) -> list[Edge]:
        """Sole winners are known by position. Only where there is a tie does a loop look for all winners."""
        source, (name, axes) = node.operands[0], node.record(Amax)
        tying, picks = apply("eq", source, views.with_axes(node, axes)), self._picks_winners(source, axes)
        if self._is_large(node) and not picks:  # so this pass finds the extreme too
            count = reductions.total(cast(tying, dtypes.computed_in(source.dtype)), axes)
            share = power(apply("maximum", count, 1), -1)
            return [(source, lambda gradient: gradient.times(share).spread(axes, source.shape).masked(tying))]
        tied, winner, is_winner = _sole_winner(name, source, axes)
        is_sole, tying = apply("not", tied), apply("and", tying, tied)
        count = cast(tying, dtypes.computed_in(source.dtype))
        for axis in reversed(axes):
            count = summed_where(count, axis, tied)
        share = power(apply("maximum", count, 1), -1)

        def shared(gradient: Cotangent, wins: Node) -> Cotangent:
            return gradient.spread(axes, source.shape).times(share).masked(wins)

        if not picks or self._has_many_ties(source):
            return [(source, lambda gradient: shared(gradient, where(is_sole, is_winner, tying)))]
        return [
            (views.squeeze(winner, axes), lambda gradient: gradient.masked(views.squeeze(is_sole, axes))),
            (source, lambda gradient: replace(shared(gradient, tying), support=tied)),
        ]


def _scaled(gradient: Node, scale: Node | None) -> Node:
    """What masks have left at zero stays so, even under an infinite scale."""
    if scale is None:
        return gradient
    scale = cast(scale, gradient.dtype)
    is_kept = apply("or", apply("ne", gradient, 0), apply("lt", apply("abs", scale), math.inf))
    return apply("mul", where(is_kept, scale, 0), gradient)


def _as(stand_in: Node) -> list[Edge]:
    """The gradient is that of another node with the same values."""
    return [(stand_in, lambda gradient: gradient)]


def _is_product_of_halves(terms: Node, axis: int) -> bool:
    is_outer = terms.op == "mul" and all(
        each.numel * SHORT_AXIS // 2 <= terms.numel for each in terms.operands
    )
    return is_outer and terms.dtype in dtypes.HALVES and terms.shape[axis] >= SHORT_AXIS // 2


def _as_half(dtype: torch.dtype, value: Node) -> Node:
    return widened(narrowed(value, dtype))


def _factors(value: Node) -> list[Node]:
    if value.kind == "view":
        (source,) = value.operands
        return [value.over([views.broadcast_to(x, source.shape)]) for x in _factors(source)]
    return [x for each in value.operands for x in _factors(each)] if value.op == "mul" else [value]


def _of_weighted_halves(terms: Node, spread: Callable[[Cotangent], Cotangent]) -> list[Edge]:
    """The normaliser stays with the weights. Times the result's gradient, it could underflow a half."""
    weights, values = terms.operands if has_softmax(terms.operands[0]) else terms.operands[::-1]
    as_half = functools.partial(_as_half, terms.dtype)

    def apart(gradient: Cotangent) -> tuple[Cotangent, list[Node]]:
        gradient = spread(gradient)
        rows = [x for x in gradient.factors if broadcast("mul", [x.shape, weights.shape]) == weights.shape]
        others = [x for x in gradient.factors if x not in rows]
        if terms.dtype is torch.float16:  # in whose range the weights would not stay under a loss's scale
            own = [x for each in rows for x in _factors(each)]
            rows, others = (
                [*filter(is_normaliser, own)],
                [*others, *itertools.filterfalse(is_normaliser, own)],
            )
        if not others:
            return gradient, []
        return replace(gradient, factors=()).times(*others).through(as_half), rows

    def to_weights(gradient: Cotangent) -> Cotangent:
        gradient, rows = apart(gradient)
        return gradient.times(*rows, widened(values)).reduced_to(weights.shape)

    def to_values(gradient: Cotangent) -> Cotangent:
        gradient, rows = apart(gradient)
        return gradient.times(as_half(chained("mul", [widened(weights), *rows]))).reduced_to(values.shape)

    return [(weights, to_weights), (values, to_values)]


def _to_each(node: Node, rule: Callable[[int, Cotangent], Cotangent]) -> list[Edge]:
    """The rule takes an operand's position."""
    return [(x, functools.partial(rule, k)) for k, x in enumerate(node.operands)]


def _of_map(node: Node) -> list[Edge]:
    if node.op == "proxy":
        return _as(node.operands[1])
    if node.op in ("cast", "alias"):
        source = node.operands[0]
        dtype = dtypes.computed_in(source.dtype)
        return [(source, lambda g: g if g.dtype is dtype else g.through(lambda value: cast(value, dtype)))]
    pairs = enumerate(zip(node.operands, slopes_of(node), strict=True))
    return [(x, functools.partial(_along, slope, node, k)) for k, (x, slope) in pairs if slope is not None]


def _along(slope: Slope, node: Node, operand: int, gradient: Cotangent) -> Cotangent:
    if (mask := masks.around(node, operand)) is not None:
        gradient = gradient.confined(mask)
    if callable(slope):
        gradient = gradient.through(lambda value: slope(Expression._wrap(value))._node)
    else:
        dtype = gradient.dtype
        factors = (x._node if isinstance(x, Expression) else leaves.constant(x, dtype) for x in slope)
        gradient = gradient.times(*factors)
    return gradient.reduced_to(node.operands[operand].shape)


def _of_reshape(source: Node, gradient: Cotangent) -> Cotangent:
    if gradient.product().numel == 1:
        return Cotangent.of(shaping.reshape(gradient.product(), ()), source.shape)
    return Cotangent.of(shaping.reshape(gradient.dense(), source.shape))


def _of_cat(cat: Node) -> list[Edge]:
    axis = cat.axis
    starts = [0, *itertools.accumulate(piece.shape[axis] for piece in cat.operands)]

    def of_piece(k: int, gradient: Cotangent) -> Cotangent:
        shape, own = cat.operands[k].shape, [*[slice(None)] * axis, slice(starts[k], starts[k + 1])]
        return gradient.viewed(shape, lambda x: x if x.shape[axis] == 1 else views.subscript(x, own))

    return _to_each(cat, of_piece)


def _sole_winner(name: str, source: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """Whether there is a tie, and if not the winner and a mask of its place. All keep the reduced axes."""
    tied, mask = truth(False), truth(True)
    # Find the best slice along the first axis, then look inside that slice alone.
    for position, axis in enumerate(axes):
        per_slice = reductions.nested(name, source, axes[position + 1 :], source.dtype)
        here = reductions.reduce(f"sole_arg{name}", per_slice, axis, torch.int64)
        here = views.with_axes(here, axes[position:])
        is_here = apply("eq", leaves.positions(source.shape[axis], axis, len(source.shape)), here)
        tied, mask = apply("or", tied, apply("lt", here, 0)), apply("and", mask, is_here)
        source = gathers.at_positions(source, axis, here)
    return tied, source, mask


def _by_comparison(gather: Node) -> Node:
    """A gather from a short axis as a sum over it, whose gradient is a sum too, and not a scatter."""
    source, follows, rank = gather.operands[0], gather.record(Gather).follows, len(gather.shape)
    ((axis, index),) = transposes.indices_in_range(gather).items()
    places = [views.following(rank if each is None else each) for each in follows]
    table = pushdown.Reindexing.of(source, (*gather.shape, source.shape[axis]), places).applied()
    matches = apply("eq", views.unsqueeze(views.with_rank(index, rank), -1), leaves.iota(source.shape[axis]))
    return views.broadcast_to(reductions.total(where(matches, table, 0), [rank]), gather.shape)
