"""Folds a chain of row and column scalings of a pairwise value into one factor for each side.

After k rounds of `P / P.sum(1, keepdim=True)` and `P / P.sum(0)`, P is still its first value times a factor
for each row and each column, so every round is the same formula. So it is with shifts of logarithms.

The factors can drift apart without bound while their product stays put. So each is kept as a whole number,
which adds up exactly, and a rest near 1 or 0: a scale is `rest * 4**whole`, and a shift `rest + whole`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import dtypes
from lazyops._frontends.fuse.inputs import Leaf
from lazyops._gradients.pullback import Pullback
from lazyops._graph import Node, Shape, device_of, leaves, views, walk
from lazyops._graph.elementwise import (
    absolute,
    alias,
    apply,
    chained,
    detached,
    isfinite,
    where,
    widened,
)

# A chain is folded if this many of its factors come from passes over pairs.
MIN_LINKS = 5

_SCALINGS, _SHIFTS = ("mul", "div"), ("add", "sub", "rounded_sub")


class _Link(NamedTuple):
    source: Node
    factor: Node
    scales: bool


class _Factor(NamedTuple):
    whole: Node
    rest: Node


class Folded(NamedTuple):
    base: Node
    scales: bool
    # By shape, with the one that changed last at the end.
    factors: dict[Shape, _Factor]

    def node(self) -> Node:
        whole, rests = chained("add", (x.whole for x in self._in_order())), [x.rest for x in self._in_order()]
        if not self.scales:
            return apply("add", apply("add", widened(self.base), whole), chained("add", rests))
        # Were this infinite, a base of 0 would become NaN.
        largest = leaves.constant(int(math.log2(torch.finfo(whole.dtype).max)) - 1, whole.dtype)
        root = apply("exp2", apply("minimum", whole, largest))
        return chained("mul", [widened(self.base), root, root, *rests])

    def _in_order(self) -> list[_Factor]:
        return [self.factors[shape] for shape in sorted(self.factors)]

    def after(self, op: str, factor: Node) -> Folded:
        shape = next(each for each in reversed(self.factors) if _covers(each, factor.shape))
        whole, rest = self.factors[shape]
        if self.scales:
            # The reciprocal of a tiny divisor would overflow.
            step = _whole(apply("mul", apply("log2", absolute(apply(op, factor, rest))), 0.5))
            root = apply("exp2", apply("neg", step))
            rest = apply(op, rest, chained("mul", [factor, root, root]))
            step = step if op == "mul" else apply("neg", step)
        else:
            total = apply("add" if op == "add" else "sub", rest, factor)
            step = _whole(total)
            rest = apply("sub", total, step)
        others = {key: each for key, each in self.factors.items() if key != shape}
        return self._replace(factors={**others, shape: _Factor(apply("add", whole, step), rest)})


def _whole(value: Node) -> Node:
    return detached(where(isfinite(value), apply("round", value), 0))


def _covers(shape: Shape, other: Shape) -> bool:
    return all(size in (1, own) for own, size in zip(shape, other, strict=True))


def _link(node: Node, elements: int) -> _Link | None:
    if node.op not in (*_SCALINGS, *_SHIFTS) or node.numel <= elements or not node.dtype.is_floating_point:
        return None
    source, factor = node.operands
    if node.op in ("mul", "add") and source.shape != node.shape:
        source, factor = factor, source
    if source.shape != node.shape or factor.numel > elements:
        return None
    return _Link(source, views.with_rank(widened(factor), len(node.shape)), node.op in _SCALINGS)


def chains(
    roots: Sequence[Node], elements: int, kept: Collection[Node], folded: Collection[Node]
) -> list[dict[Node, _Link]]:
    """Those worth folding, each from its start. A value that is `kept` may only be a chain's base or end."""
    by_end: dict[Node, dict[Node, _Link]] = {}
    # What takes a pass over the pairs, or may have taken one.
    late: set[Node] = set()
    for node in walk(roots):
        reduces = node.numel <= elements and any(x.numel > elements for x in node.operands)
        if reduces or (isinstance(node, Leaf) and node.origin is None) or not late.isdisjoint(node.operands):
            late.add(node)
        if link := _link(node, elements):
            chain = by_end.get(link.source)
            goes_on = chain and chain[link.source].scales == link.scales and link.source not in kept
            by_end[node] = by_end.pop(link.source) if goes_on else {}
            by_end[node][node] = link
    return [
        chain
        for chain in by_end.values()
        if next(iter(chain.values())).source in folded
        or sum(x.factor.under("view", "cast") in late for x in chain.values()) >= MIN_LINKS
    ]


def fold(chain: dict[Node, _Link], folded: dict[Node, Folded]) -> set[Node]:
    """In place. `folded` has the latest value of each chain, which a later evaluation may extend.

    It gives the values at which stages must end, or else a pass over the pairs would redo a factor's update.
    """
    links = list(chain.items())
    (start, first), (_, last) = links[0], links[-1]
    if any(each.kind == "amax" for each in _between(last.factor, last.source)):
        links.pop()  # a value that is divided by its own maximum must still reach 1
    if not links:
        return set()
    cuts = {link.factor for link in chain.values() if _between(link.factor, link.source)}
    state = folded.pop(first.source, None)
    is_new = state is None or state.scales != first.scales
    if state is None or is_new:
        state = Folded(first.source, first.scales, {})
    shapes = {link.factor.shape for link in chain.values()} | state.factors.keys()
    for shape in sorted(shapes - state.factors.keys()):
        if not any(_covers(other, shape) for other in shapes - {shape}):
            state.factors[shape] = _neutral(shape, start, first.scales)
    if is_new:  # so that the first round shares the kernels of the rest
        same = alias(state.node(), start.dtype)
        for node in _between(first.factor, first.source):
            node.operands = tuple(same if each is first.source else each for each in node.operands)
    for node, link in links:
        state = state.after(node.op, link.factor)
        node.become_alias(state.node())
    folded[links[-1][0]] = state
    return cuts or {each.rest for each in state.factors.values()}


def _between(factor: Node, source: Node) -> list[Node]:
    """The nodes that make a factor out of the value that it is applied to."""
    readers: list[Node] = []
    found = {source}
    for node in walk([factor], lambda x: () if x is source else x.operands):
        if not found.isdisjoint(node.operands):
            found.add(node)
            readers.append(node)
    return readers


def _neutral(shape: Shape, like: Node, scales: bool) -> _Factor:
    """Just as a stage would have stored it."""
    dtype = dtypes.computed_in(like.dtype)
    zeros = torch.zeros(shape, dtype=dtype, device=device_of(like))
    sources = [x for x in walk([like]) if x.kind == "input" and x.data.requires_grad]
    rest = zeros + scales
    if reached := [x.data for x in Pullback(sources, 0).path([like]) if x.kind == "input"]:
        # Autograd asks for a gradient only if it leads to an input. This adds nothing to that input's.
        rest = rest + reached[0].flatten()[:0].sum().real.to(rest.device)
    return _Factor(*(alias(Leaf(each, is_private=True), dtype) for each in (zeros, rest)))
