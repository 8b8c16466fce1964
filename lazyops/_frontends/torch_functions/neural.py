"""The parts of `torch.nn.functional` that people apply to pairs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyops._errors import DTypeError, SettingError, ShapeError, Unsupported
from lazyops._frontends.torch_functions.attention import attention
from lazyops._frontends.torch_functions.general import Lazy, positions
from lazyops._graph import elementwise, gathers, leaves, shaping, views
from lazyops._graph.shapes import axis_of


def _softmax(method: str, x: Lazy, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Lazy:
    if dim is None:
        raise Unsupported("it needs a dim")
    return getattr(x, method)(dim, dtype)


def above(x: Lazy, kink: float = 0) -> Lazy:
    """At a constant, which tells the compiler that the last bits of `x` do not matter."""
    return x > (x._wrap(leaves.constant(kink, x.dtype)) if x.dtype.is_floating_point else kink)


def _softplus(x: Lazy, beta: float = 1, threshold: float = 20) -> Lazy:
    is_linear = above(x * beta, float(threshold))
    return x.where(is_linear, (x * beta).where(~is_linear, 0).logaddexp(0.0) / beta)


def _gelu(x: Lazy, approximate: str = "none") -> Lazy:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (-x * math.sqrt(0.5)).erfc()


def _normalize(x: Lazy, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Lazy:
    return x / x.norm(p, dim, True, lazy=True).clamp_min(eps)


def _cosine_similarity(x1: Lazy, x2: Lazy, dim: int = 1, eps: float = 1e-8) -> Lazy:
    x1, x2 = (each.to(torch.promote_types(x1.dtype, x2.dtype)) for each in (x1, x2))
    shape = (x1 * x2)._node.shape
    axis = axis_of("cosine_similarity", dim, shape)

    def unit(x: Lazy) -> Lazy:
        sizes = [*[1] * (len(shape) - x.ndim), *x.shape]
        sizes[axis : axis + 1] = shape[axis : axis + 1]
        return _normalize(x.expand(sizes), 2, axis, eps)

    return (unit(x1) * unit(x2)).sum(axis, lazy=True)


def _one_hot(labels: Lazy, num_classes: int = -1) -> Lazy:
    if labels.dtype is not torch.int64:
        raise Unsupported("it needs int64 labels")
    count = int(labels.max()) + 1 if num_classes == -1 else num_classes
    # Reading the labels from a range checks them.
    checked = labels._wrap(gathers.pick(leaves.iota(count), labels._node.shape, {0: labels._node}, "strict"))
    return (checked.unsqueeze(-1) == positions(labels, count)).long()


def _embedding(
    labels: Lazy,
    weight: Lazy,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Lazy:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise Unsupported("max_norm, scale_grad_by_freq and sparse are not lazy")
    if weight.ndim != 2 or labels.dtype not in (torch.int32, torch.int64):
        raise Unsupported("it needs a matrix, and labels of int32 or int64")
    rows = labels._wrap(gathers.by_indices(weight._node, {0: labels._node}, "strict"))
    if padding_idx is None:
        return rows
    if not -weight.size(0) <= padding_idx < weight.size(0):
        raise ShapeError(f"embedding: padding_idx {padding_idx} is beyond weights of {tuple(weight.shape)}")
    return rows.where(labels.unsqueeze(-1) != padding_idx % weight.size(0), rows.detach())


def _linear(x: Lazy, weight: Lazy, bias: Lazy = None) -> Lazy:
    product = x.matmul(weight.t(), lazy=True)
    return product if bias is None else product + bias


def pad(x: Lazy, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Lazy:
    if mode != "constant":
        raise Unsupported("only a constant is lazy")
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ShapeError(f"pad: {tuple(pad)} are not pairs for the last dimensions of {tuple(x.shape)}")
    node, zero = x._node, leaves.constant(0, x.dtype)
    filling = elementwise.masked_fill(zero, True, value) if value else zero
    for axis, *ends in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        start, end = (max(-operator.index(each), 0) for each in ends)
        if start or end:
            node = views.narrow(node, axis, start, node.shape[axis] - start - end)
        shapes = [(*node.shape[:axis], width, *node.shape[axis + 1 :]) for width in ends]
        before, after = ([views.expand(filling, shape)] if shape[axis] > 0 else [] for shape in shapes)
        if before or after:
            node = shaping.cat([*before, node, *after], axis)
    return x._wrap(node)


def reduced_loss(losses: Lazy, reduction: str, count: Any = None) -> Lazy:
    if reduction not in ("none", "sum", "mean"):
        raise SettingError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    if reduction == "none":
        return losses
    total = losses.sum(lazy=True)
    return total if reduction == "sum" else total / (losses.numel() if count is None else count)


def _require_defaults(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None and not (isinstance(value, float) and value == 0):
            raise Unsupported(f"{name} is not lazy")


def _weighted(x: Lazy, weight: Lazy) -> Lazy:
    """Each score times the weight of its class."""
    if weight is None:
        return x
    axis = min(x.ndim - 1, 1)
    if weight.shape != (x.shape[axis],):
        raise ShapeError(f"weights of shape {tuple(weight.shape)} do not suit scores {tuple(x.shape)}")
    return x * weight[(slice(None), *[None] * (x.ndim - 1 - axis))]


def _labelled_loss(
    smoothing: float,
    x: Lazy,
    target: Lazy,
    weight: Lazy = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    **options: Any,
) -> Lazy:
    """Of logarithms of probabilities."""
    _require_defaults(options)
    axis = min(x.ndim - 1, 1)
    if target.shape != (*x.shape[:axis], *x.shape[axis + 1 :]):
        raise ShapeError(
            f"targets of shape {tuple(target.shape)} do not label scores of shape {tuple(x.shape)}"
        )
    if weight is not None and weight.dtype is not x.dtype:
        raise DTypeError(f"weights of {weight.dtype} do not suit scores of {x.dtype}")
    x, counts = _weighted(x, weight), target != operator.index(ignore_index)
    labels = target.where(counts, 0)
    losses = -x.gather(axis, labels.unsqueeze(axis)).squeeze(axis)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * x.mean(axis, lazy=True)
    shares = counts if weight is None else weight.take_along_dim(labels).view_as(labels).where(counts, 0)
    return reduced_loss(losses.where(counts, 0), reduction, shares.sum(lazy=True))


def _cross_entropy(
    x: Lazy,
    target: Lazy,
    weight: Lazy = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **options: Any,
) -> Lazy:
    if not isinstance(label_smoothing, int | float):
        raise TypeError(f"label_smoothing must be a number, not {type(label_smoothing).__name__}")
    if label_smoothing > 1:
        raise SettingError(f"label_smoothing must be between 0.0 and 1.0, not {label_smoothing}")
    axis, smoothing = min(x.ndim - 1, 1), max(label_smoothing, 0)
    logarithms = x.log_softmax(axis)
    if not target.dtype.is_floating_point:
        return _labelled_loss(smoothing, logarithms, target, weight, ignore_index, reduction, **options)
    _require_defaults(options)
    if target.shape != x.shape:
        raise ShapeError(f"probabilities of shape {tuple(target.shape)} do not suit scores {tuple(x.shape)}")
    if ignore_index >= 0:
        raise Unsupported("probabilities take no ignore_index")
    if smoothing:
        target = target * (1 - smoothing) + smoothing / max(x.shape[axis], 1)
    return reduced_loss(-_weighted(logarithms * target, weight).sum(axis, lazy=True), reduction)


LAZY: dict[str, Callable[..., Any]] = {
    "nn.softmax": functools.partial(_softmax, "softmax"),
    "nn.log_softmax": functools.partial(_softmax, "log_softmax"),
    "nn.softplus": _softplus,
    "nn.log_sigmoid": lambda x: -(-x).logaddexp(0.0),
    "nn.silu": lambda x: x * x.sigmoid(),
    "nn.gelu": _gelu,
    "nn.leaky_relu": lambda x, negative_slope=0.01: x.where(above(x), x * negative_slope),
    "nn.normalize": _normalize,
    "nn.one_hot": _one_hot,
    "nn.embedding": _embedding,
    "nn.pad": pad,
}
REDUCING: dict[str, Callable[..., Any]] = {
    "cosine_similarity": _cosine_similarity,
    "nn.linear": _linear,
    "nn.scaled_dot_product_attention": attention,
    "nn.nll_loss": functools.partial(_labelled_loss, 0),
    "nn.cross_entropy": _cross_entropy,
}
