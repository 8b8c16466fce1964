"""For each reduction: the state of one shard, and how the states of all shards give the result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazyops._errors import ShapeError
from lazyops._frontends.methods.reductions import Reduction
from lazyops._graph import Node, reductions, statistics, views, walk
from lazyops._graph.elementwise import absolute, apply, as_float, cast, detached, square, widened
from lazyops._graph.leaves import filled
from lazyops._tensor import LazyTensor


class Shards(NamedTuple):
    """Of the ranks that have elements: their states, stacked along a first axis, and their counts."""

    states: Sequence[Tensor]
    counts: Sequence[int]

    def along_ranks(self, numbers: Sequence[int]) -> Tensor:
        like = self.states[0]
        return torch.tensor(numbers, device=like.device).view(-1, *[1] * (like.ndim - 1))

    def starts(self) -> Tensor:
        return self.along_ranks([0, *itertools.accumulate(self.counts[:-1])])


class Merge(NamedTuple):
    states: list[Node]
    finish: Callable[[Shards], Sequence[Tensor]]
    # If so, the ranks add their states up as they send them, and `finish` sees one shard.
    is_additive: bool = False


def _terms(reduction: Reduction, dtype: torch.dtype | None = None) -> Node:
    """Halves stay in float32 until the end, as they do in one process."""
    source = reduction.source if dtype is None else cast(reduction.source, dtype)
    return widened(source) if source.dtype.is_floating_point else source


def _sum(reduction: Reduction) -> Merge:
    total = reductions.total(_terms(reduction, *reduction.arguments), reduction.axes)
    if reduction.name == "mean":
        return Merge([total], lambda shards: [shards.states[0][0] / shards.counts[0]], is_additive=True)
    return Merge([total], lambda shards: [shards.states[0][0]], is_additive=True)


def _product(reduction: Reduction) -> Merge:
    product = reductions.product(_terms(reduction, *reduction.arguments), reduction.axes)
    return Merge([product], lambda shards: [LazyTensor(shards.states[0]).prod(0)])


def _quantified(reduction: Reduction) -> Merge:
    truth = reductions.quantified(reduction.name, reduction.source, reduction.axes)
    return Merge([truth], lambda shards: [getattr(shards.states[0], reduction.name)(0)])


def _needs_gradient(node: Node) -> bool:
    inputs = (each.data for each in walk([node]) if each.kind == "input")
    return torch.is_grad_enabled() and any(each.requires_grad for each in inputs)


def _extreme(reduction: Reduction) -> Merge:
    """Ranks hold the axis in their order, so the first best rank has the first best index."""
    name, source, axes = reduction.name, _terms(reduction), reduction.axes
    side = "max" if "max" in name else "min"
    shares = name in ("amax", "amin") or reduction.arguments == ("shared",)
    best = (reductions.shared_extreme if shares else reductions.extreme)(side, source, axes)
    states = [best]
    if "arg" in name:
        states.append(reductions.position_of_extreme(f"arg{side}", source, axes))
    if shares:
        ties = reductions.total(apply("eq", source, views.with_axes(best, axes)), axes)
        states.append(ties if _needs_gradient(source) else filled(best.shape, 1, torch.int64, best.device))

    def finish(shards: Shards) -> list[Tensor]:
        values = shards.states[0]
        winners, ranks = getattr(LazyTensor(values), f"{side}_arg{side}")(0)
        if shares and values.requires_grad:
            winners = _shared(side, values, shards.states[-1])
        if "arg" not in name:
            return [winners]
        indices = (shards.states[1] + shards.starts()).gather(0, ranks[None])[0]
        return [indices] if name.startswith("arg") else [winners, indices]

    return Merge(states, finish)


def _shared(side: str, values: Tensor, ties: Tensor) -> Tensor:
    """Tied ranks share the gradient as their counts of winners do, and not equally."""
    winners: Tensor = getattr(LazyTensor(values), f"a{side}")(0)
    counts = ties.clamp(min=1) * (values == winners)
    weights = (counts * counts.count_nonzero(0)).to(values.dtype) / counts.sum(0).clamp(min=1)
    values.register_hook(lambda gradient: gradient * weights)
    return winners


def _topk(reduction: Reduction) -> Merge:
    (axis,), (k, largest), source = reduction.axes, reduction.arguments, _terms(reduction)
    kept = min(k, source.shape[axis])
    # All ranks send k candidates, of which a short shard has fewer.
    states = [views.move(each, axis, -1) for each in reductions.topk(source, kept, axis, largest)]

    def finish(shards: Shards) -> list[Tensor]:
        if k > sum(shards.counts):
            raise ShapeError(
                f"topk: k = {k} is out of range for the {sum(shards.counts)} elements that all ranks have "
                f"along dim {axis} (shape {source.shape} here)"
            )
        values, indices = (
            torch.cat([part[..., :count] for part, count in zip(parts, shards.counts, strict=True)], -1)
            for parts in (shards.states[0], shards.states[1] + shards.starts())
        )
        values, picks = LazyTensor(values).topk(k, largest=largest)
        return [values.movedim(-1, axis), indices.gather(-1, picks).movedim(-1, axis)]

    return Merge(states, finish)


def _logsumexp(reduction: Reduction) -> Merge:
    """Merging logarithms instead would give a NaN gradient wherever one rank's sum is zero."""
    source = widened(as_float(reduction.source))
    shift, scaled = statistics.shifted_sum_of_exponentials(source, reduction.axes)

    def finish(shards: Shards) -> list[Tensor]:
        shifts, sums = shards.states[0].detach(), shards.states[1]
        largest = shifts.amax(0)
        total = LazyTensor((sums * (shifts - largest).exp()).sum(0))
        return [largest + LazyTensor._wrap(apply("log_scaled", total._node)).materialize()]

    return Merge([shift, scaled], finish)


def _variance(reduction: Reduction) -> Merge:
    """Each rank sums its deviations from its own rounded mean, which stays accurate far from zero."""
    source, axes, (correction,) = _terms(reduction), reduction.axes, reduction.arguments
    pivot = detached(statistics.mean(source, axes))
    deviations = apply("sub", source, views.with_axes(pivot, axes))
    states = [pivot, reductions.total(deviations, axes), reductions.total(square(deviations), axes)]

    def finish(shards: Shards) -> list[Tensor]:
        pivots, sums, squares = (each.double() for each in shards.states)
        counts, count = shards.along_ranks(shards.counts), sum(shards.counts)
        means = (pivots - pivots[0]).detach() + sums / counts
        between = counts * (means - (counts * means).sum(0) / count) ** 2
        variance = (squares - sums**2 / counts + between).sum(0).clamp(min=0) / max(count - correction, 0)
        if reduction.name == "var":
            return [variance]
        return [LazyTensor._wrap(apply("norm_root", LazyTensor(variance)._node)).materialize()]

    return Merge(states, finish)


def _norm(reduction: Reduction) -> Merge:
    p, dtype = reduction.arguments
    source = _terms(reduction, dtype)
    if math.isinf(p):
        return _extreme(reduction._replace(name="amax" if p > 0 else "amin", source=absolute(source)))
    norm = statistics.norm(source, reduction.axes, p)
    return Merge([norm], lambda shards: [LazyTensor(shards.states[0]).norm(p or 1, 0)])


MERGES: dict[str, Callable[[Reduction], Merge]] = {
    **dict.fromkeys(("sum", "mean"), _sum),
    **dict.fromkeys(("any", "all"), _quantified),
    **dict.fromkeys(("var", "std"), _variance),
    **dict.fromkeys(("max", "amax", "argmax", "max_argmax", "min", "amin", "argmin", "min_argmin"), _extreme),
    "prod": _product,
    "topk": _topk,
    "logsumexp": _logsumexp,
    "norm": _norm,
}
