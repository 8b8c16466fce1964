"""`scaled_dot_product_attention`, as a softmax of scores times the values."""

from __future__ import annotations

import math

import torch

from lazyops._errors import DTypeError, ShapeError
from lazyops._frontends.torch_functions import draws, general
from lazyops._frontends.torch_functions.general import Lazy, positions
from lazyops._graph import leaves, statistics
from lazyops._graph.elementwise import describe, narrowed, where

_NAME = "scaled_dot_product_attention"


def _for_each_query_head(x: Lazy, query: Lazy) -> Lazy:
    heads, groups = query.size(-3), x.size(-3)
    if groups in (1, heads):
        return x
    if not groups or heads % groups:
        raise ShapeError(f"{_NAME}: {groups} heads of keys or values do not divide {heads} of queries")
    return general.LAZY["repeat_interleave"](x, heads // groups, -3)


def _biased(scores: Lazy, mask: Lazy) -> Lazy:
    """As in torch, a mask of bools is added too, and so hides no NaN."""
    if mask.dtype is torch.bool:
        bias = where(mask._node, *(leaves.constant(value, scores.dtype) for value in (0, -math.inf)))
    elif mask.dtype in (torch.float32, scores.dtype):
        bias = (
            narrowed(mask._node, scores.dtype) if scores.dtype.itemsize < 4 else mask.to(scores.dtype)._node
        )
    else:
        raise DTypeError(f"{_NAME}: a mask of {mask.dtype} does not suit queries of {scores.dtype}")
    biased = scores + scores._wrap(bias)
    if biased.shape != scores.shape:
        raise ShapeError(f"{_NAME}: the mask, {describe([mask._node])}, exceeds scores {tuple(scores.shape)}")
    return biased


def attention(
    query: Lazy,
    key: Lazy,
    value: Lazy,
    attn_mask: Lazy = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Lazy:
    if min(query.ndim, key.ndim, value.ndim) < 2:
        shapes = describe([query._node, key._node, value._node])
        raise ShapeError(f"{_NAME}: queries, keys and values need two dimensions, but got {shapes}")
    if enable_gqa:
        key, value = (_for_each_query_head(each, query) for each in (key, value))
    scores = query.matmul(key.mT, lazy=True) * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = _biased(scores, attn_mask)
    if is_causal:
        is_past = positions(key, key.shape[-2]) <= positions(query, query.shape[-2])[:, None]
        scores = scores.where(is_past, scores._wrap(leaves.constant(-math.inf, scores.dtype)))
    weights = scores.softmax(-1) if attn_mask is None else scores._wrap(statistics.safe_softmax(scores._node))
    return draws.dropout(weights, dropout_p).matmul(value, lazy=True)
