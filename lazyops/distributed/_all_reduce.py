"""`all_reduce`: each rank reduces its shard to a state, and all merge the states alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from lazyops import _options
from lazyops._codegen.vocabulary import Reduce
from lazyops._errors import ShapeError
from lazyops._evaluation.evaluate import evaluate
from lazyops._frontends.fuse.deferred import rebuilt
from lazyops._frontends.methods.reductions import Reduction, ShortShard
from lazyops._graph import reductions, views
from lazyops._graph.elementwise import cast, require_real
from lazyops._tensor import LazyTensor
from lazyops.distributed._merges import MERGES, Merge, Shards
from lazyops.distributed._ranks import Ranks


@overload
def all_reduce(node: LazyTensor, group: Any = None) -> Tensor: ...
@overload
def all_reduce(node: Any, group: Any = None) -> Any: ...
def all_reduce(node: Any, group: Any = None) -> Any:
    """Finish a lazy reduction whose axis is sharded over the ranks. Each gets the result for the whole axis.

    >>> shard = LazyTensor(torch.tensor([3.0, 1.0, 2.0]))
    >>> lazyops.distributed.all_reduce(shard.min_argmin(0, lazy=True))
    ValuesAndIndices(values=tensor(1.), indices=tensor(1))

    `node` is what a reduction or `matmul` returns with `lazy=True`, or a tuple of those. The whole axis is
    the shards in the order of the ranks, and indices count along it. Shards may be uneven, empty or shorter
    than k: once a process group exists, a lazy `max` or `topk` of too few elements is built without an error,
    for this function alone. Of several reduced axes any may be the sharded one, but for an `argmax` over all
    axes it must be the first.

    A rank sends its sum, which is added in float64, its best values with their indices, a shift and a scaled
    sum for `logsumexp`, its mean and sums of deviations for `var` and `std`, or else its own result. Except
    for sums, each rank holds the states of all, which takes the result's size times the number of ranks.

    If every rank takes the same loss of the result, each gets the gradient of its own shard. For a
    tensor that the ranks share, see `replicated`. There are no second derivatives.
    """
    ranks, items = Ranks("all_reduce", group), node if isinstance(node, tuple | list) else [node]

    def reduce_locally() -> tuple[list[tuple[Reduction, int]], list[_Local]]:
        """Each item's origin, and the state of each reduction, of which several items may be results."""
        origins = list(map(_origin, items))
        distinct = {id(reduction): reduction for reduction, _ in origins}
        return origins, list(map(_local, distinct.values()))

    (origins, states), summaries = ranks.exchange(reduce_locally, lambda done: _summary(done[1]))
    descriptions, counts = zip(*summaries, strict=True)
    ranks.require_equal("reduction", descriptions)
    merged = {
        id(local.reduction): _merged(local, by_rank, ranks)
        for local, *by_rank in zip(states, *counts, strict=True)
    }
    results = [
        _finished(merged[id(reduction)][part], reduction, item)
        for item, (reduction, part) in zip(items, origins, strict=True)
    ]
    return rebuilt(node, results) if items is node else results[0]


def replicated(tensor: Tensor, group: Any = None) -> Tensor:
    """Mark a tensor that is the same on all ranks, where it enters a formula over shards.

    >>> scale = torch.tensor(2.0, requires_grad=True)
    >>> terms = LazyTensor(torch.ones(3)) * lazyops.distributed.replicated(scale)
    >>> lazyops.distributed.all_reduce(terms.sum(0, lazy=True)).backward()
    >>> scale.grad
    tensor(3.)

    Its gradient is then summed over the ranks, so all must run the backward pass. Unmarked, it gets only the
    share of this rank's shard. That goes too for a result of `all_reduce` that enters another such formula.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"replicated takes a tensor, not {type(tensor).__name__}")
    return Ranks("the gradient of a replicated tensor", group).with_summed_gradient(tensor)


class _Local(NamedTuple):
    reduction: Reduction
    merge: Merge
    states: Sequence[Tensor]


def _origin(item: Any) -> tuple[Reduction, int]:
    """The reduction, and which of its results the item is."""
    if not isinstance(item, LazyTensor | ShortShard):
        raise TypeError(
            f"all_reduce takes a lazy reduction, not a {type(item).__name__}; pass lazy=True to it"
        )
    origin: tuple[Reduction, int] | None = getattr(item, "_origin", None)
    if origin is not None and origin[0].axes:
        return origin
    node = item._node
    if node.kind == "reduce" and node.record(Reduce).name == "sum":  # from `matmul`, `dot` or `sqdist`
        return Reduction("sum", node.operands[0], [node.axis], False, ()), 0
    raise ValueError(
        f"all_reduce: the last operation of this formula of shape {node.shape} is not a reduction along an "
        "axis, so its shards cannot be merged. Pass the reduction itself, and apply the rest to the result."
    )


def _summary(states: Sequence[_Local]) -> tuple[list[str], list[int]]:
    return [_described(local.reduction) for local in states], [_count(local.reduction) for local in states]


def _count(reduction: Reduction) -> int:
    return math.prod(reduction.source.shape[axis] for axis in reduction.axes)


def _described(reduction: Reduction) -> str:
    name, source, axes, _, arguments = reduction
    # A position in several axes counts in row-major order, so only the first may be the sharded one.
    sharded = axes[:1] if "arg" in name else axes
    shape = ", ".join("*" if axis in sharded else str(size) for axis, size in enumerate(source.shape))
    details = "".join(f", {each}" for each in arguments if each is not None)
    return f"{name}({source.dtype} ({shape}){details})"


def _local(reduction: Reduction) -> _Local:
    source, axes = reduction.source, reduction.axes
    if reduction.name not in ("sum", "mean", "any", "all"):
        require_real(f"all_reduce: {reduction.name}", source)
    if not _count(reduction):
        # One term, which the merge leaves out. It is a sum so that a backward pass reaches the inputs.
        source = cast(views.with_axes(reductions.total(source, axes), axes), source.dtype)
    merge = MERGES[reduction.name](reduction._replace(source=source))
    states = list(evaluate(merge.states))
    if reduction.name == "topk":
        states = [torch.nn.functional.pad(x, (0, reduction.arguments[0] - x.shape[-1])) for x in states]
    return _Local(reduction, merge, states)


def _merged(local: _Local, counts: list[int], ranks: Ranks) -> Sequence[Tensor]:
    reduction, merge, states = local
    if merge.is_additive:
        return merge.finish(Shards([ranks.summed(each)[None] for each in states], [sum(counts)]))
    if not any(counts):
        return _of_no_terms(reduction)
    present = [rank for rank, count in enumerate(counts) if count]
    shards = Shards([ranks.stacked(each)[present] for each in states], [counts[rank] for rank in present])
    with _options.options(backend="torch"):  # a few terms are not worth a compilation
        return merge.finish(shards)


def _of_no_terms(reduction: Reduction) -> Sequence[Tensor]:
    name, source, axes, _, arguments = reduction
    terms = LazyTensor._wrap(source)
    try:
        if name == "topk":
            return terms.topk(arguments[0], axes[0])
        if name == "norm":
            return [terms.norm(arguments[0], tuple(axes))]
        return [getattr(terms, name)(axes[0] if len(axes) == 1 else None if "arg" in name else tuple(axes))]
    except ShapeError as error:
        raise ShapeError(f"all_reduce: the shard of every rank is empty. {error}") from None


def _finished(result: Tensor, reduction: Reduction, item: Any) -> Tensor:
    if reduction.keepdim:
        for axis in sorted(reduction.axes):
            result = result.unsqueeze(axis)
    if isinstance(item, LazyTensor):
        return result.to(item.dtype)
    if not result.is_floating_point():
        return result
    return result.to((reduction.name == "norm" and reduction.arguments[1]) or reduction.source.dtype)
