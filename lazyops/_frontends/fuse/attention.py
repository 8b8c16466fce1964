"""torch's own attention. Its module is seen through, and its fused kernels keep calls that lose nothing."""

from __future__ import annotations

import functools
import itertools
import math
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops import _options
from lazyops._codegen.vocabulary import HALVES
from lazyops._compat import torch_internals
from lazyops._frontends.fuse import layers, randomness
from lazyops._frontends.fuse.deferred import Function, needs_gradient
from lazyops._frontends.fuse.values import SIZE_FLOOR, SIZE_RATIO, Values

SCALED_DOT_PRODUCT = "nn.scaled_dot_product_attention"
MULTI_HEAD = "nn.multi_head_attention_forward"

# Where torch's kernel for halves is quicker. With fewer scores, it saves less than running the body costs.
MIN_SCORES = {"cuda": 2**29}


@functools.cache
def body_of(function: Function) -> Function:
    """One of torch's Python functions, without its first step, which hands the whole call to a mode."""
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    return types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)


def has_many_scores(query: Tensor, key: Tensor, value: Tensor, features: int, heads: int, *rest: Any) -> bool:
    """Of `multi_head_attention_forward`. Scores of the order of its features are quickest in torch."""
    with torch_internals.without_torch_functions():
        scores = query.shape[:-1].numel() * key.shape[:1].numel() * heads
        return scores > max(SIZE_FLOOR, layers.OWN_ORDER * max(query.numel(), key.numel()))


def allows_torchs_kernels() -> bool:
    """A user who has chosen a backend gets it."""
    return not _options.chosen_backend() and _options.current.get().runner is None


class Call(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self[:4] if each is not None]

    @property
    def scores(self) -> int:
        batch = itertools.zip_longest(self.query.shape[-3::-1], self.key.shape[-3::-1], fillvalue=1)
        return math.prod((*map(max, batch), *self.query.shape[-2:-1], *self.key.shape[-2:-1]))

    def has_causal_bias(self) -> bool:
        """One from `torch.nn.attention.bias`, which is slow to import."""
        return type(self.attn_mask).__module__ == "torch.nn.attention.bias" and not self.is_causal

    def with_plain_mask(self) -> Call:
        bias = self.attn_mask
        rows, columns = bias.seq_len_q, bias.seq_len_kv
        if bias.variant.name == "UPPER_LEFT" or rows == columns:
            return self._replace(attn_mask=None, is_causal=True)
        mask = torch.ones(rows, columns, dtype=torch.bool, device=self.query.device).tril(columns - rows)
        return self._replace(attn_mask=mask)

    def run(self) -> Tensor:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*self[:6], scale=self.scale, enable_gqa=self.enable_gqa)


def drops_few_weights(values: Values, call: Call) -> bool:
    """Whether it has dropout, on scores that are not pairwise. Those keep torch's own random numbers."""
    if not call.dropout_p or values.has_pairs(call.tensors):
        return False
    is_small = call.scores <= max(SIZE_FLOOR, SIZE_RATIO * values.largest_input())
    return is_small and call.scores < randomness.MIN_UNSTORED_ELEMENTS


def suits_torchs_kernel(values: Values, call: Call, is_in_module: bool) -> bool:
    """That kernel has no forward mode, no second gradient, and on a GPU no gradient that repeats its bits.

    So a direct call goes there only without gradients. A module is left with the kernel that it has unfused.
    """
    query, mask = call.query, call.attn_mask
    if torch_internals.in_transform() or torch_internals.in_forward_mode():
        return False
    if (mask is not None and mask.shape[-2:-1] != (1,)) or values.has_pairs(call.tensors):
        return False
    records = torch.is_grad_enabled()
    if not is_in_module:
        # A checkpoint's two passes must draw the same numbers, though only one of them may record.
        if call.dropout_p or (records and any(map(needs_gradient, call.tensors))):
            return False
        if query.dtype not in HALVES or call.scores < MIN_SCORES.get(query.device.type, math.inf):
            return False

    def stand_in(x: Tensor) -> Tensor:
        blank = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        return blank.requires_grad_(records and needs_gradient(x))

    operands = [None if each is None else stand_in(each) for each in call[:4]]
    return torch_internals.fuses_attention(*operands, *call[4:6], enable_gqa=call.enable_gqa)
