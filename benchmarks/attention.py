"""Attention as dense code, with each mask or bias written out, beside torch's own kernels for it."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.pieces import fused, strips
from benchmarks.workloads import dtype_name

HEADS, WINDOW, CAP, DOCUMENT_LENGTH = 16, 1024, 20, 1000


def _causal(i, j, documents):
    return i >= j


MASKS = {
    "causal": _causal,
    "alibi": _causal,
    "softcap": _causal,
    "window": lambda i, j, documents: (i >= j) & (i - j < WINDOW),
    "document": lambda i, j, documents: (i >= j) & (documents[i] == documents[j]),
}


def attention(kind, length=4096, width=64, batch=4, dtype=torch.bfloat16, backward=True):
    mask = MASKS.get(kind)

    def inputs(scaled):
        n = scaled(length)
        q, k, v = (torch.randn(batch, HEADS, n, width).to(dtype) for _ in range(3))
        slopes = 2.0 ** (-8 * (torch.arange(HEADS) + 1) / HEADS)
        return q, k, v, slopes, torch.randn(n, 3), (torch.rand(n) < 1 / DOCUMENT_LENGTH).cumsum(0)

    def dense(q, k, v, slopes, places, documents):
        s, n = q @ k.mT / math.sqrt(width), q.shape[2]
        i, j = torch.arange(n, device=q.device)[:, None], torch.arange(n, device=q.device)
        if kind == "alibi":
            s = s + slopes[:, None, None] * (j - i)
        if kind == "softcap":
            s = CAP * torch.tanh(s / CAP)
        if kind == "distance":
            s = s - torch.cdist(places, places)
        if mask:
            s = s.masked_fill(~mask(i, j, documents), -torch.inf)
        return s.softmax(-1).to(v.dtype) @ v

    def pieces(q, k, v, slopes, *others):
        for h in strips(HEADS, HEADS):
            yield (slice(None), h), dense(q[:, h], k[:, h], v[:, h], slopes[h], *others)

    rivals = {}
    if kind in ("plain", "causal"):
        halves = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash2": SDPBackend.FLASH_ATTENTION}
        backends = {"efficient": SDPBackend.EFFICIENT_ATTENTION} if dtype == torch.float32 else halves
        rivals = {column: partial(_sdpa, backend, kind == "causal") for column, backend in backends.items()}
    if dtype != torch.float32:
        rivals["flex"] = _flex(kind)
    sizes = f"{batch}×{HEADS}×{length:,}×{width}, {dtype_name(dtype)}"
    description = f"{kind} attention{' and gradients' * backward}, {sizes}"
    return fused(description, inputs, dense, pieces, (), rivals, backward=backward, constants=3)


def one_query(batch=8, heads=32, length=16384, width=128):
    def inputs(scaled):
        counts = 1, scaled(length), scaled(length)
        return tuple(torch.randn(batch, heads, count, width, dtype=torch.bfloat16) for count in counts)

    def dense(q, k, v):
        return (q @ k.mT / math.sqrt(width)).softmax(-1) @ v

    def pieces(*tensors):
        return ((rows, dense(*(each[rows] for each in tensors))) for rows in strips(batch))

    description = f"attention of one query, {batch}×{heads}×{length:,}×{width}, bfloat16"
    return fused(description, inputs, dense, pieces, (), {"sdpa": F.scaled_dot_product_attention})


def _sdpa(backend, is_causal, q, k, v, *others):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def _flex(kind):
    """Its block mask is made at the first call, and so is no part of its time."""
    prepared = {}

    def prepare(slopes, places, documents):
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        n, (px, py, pz), blocks = len(places), places.T.contiguous(), None
        changes = {
            "alibi": lambda s, b, h, i, j: s + slopes[h] * (j - i),
            "softcap": lambda s, b, h, i, j: CAP * torch.tanh(s / CAP),
            "distance": lambda s, b, h, i, j: (
                s - ((px[i] - px[j]) ** 2 + (py[i] - py[j]) ** 2 + (pz[i] - pz[j]) ** 2).sqrt()
            ),
        }
        change, mask = changes.get(kind), MASKS.get(kind)
        if mask:
            blocks = create_block_mask(lambda b, h, i, j: mask(i, j, documents), None, None, n, n, px.device)
        return torch.compile(
            lambda q, k, v: flex_attention(q, k, v, score_mod=change, block_mask=blocks), dynamic=False
        )

    def run(q, k, v, *others):
        if q.shape not in prepared:
            prepared[q.shape] = prepare(*others)
        return prepared[q.shape](q, k, v)

    return run


WORKLOADS = {
    "attn64": attention("plain", backward=False),
    "attn128-causal": attention("causal", width=128, backward=False),
    "attn64-causal-grad": attention("causal"),
    "attn128-causal-grad": attention("causal", width=128),
    "attn-window-grad": attention("window", 16384, batch=1),
    "attn-document-grad": attention("document", 16384, batch=1),
    "attn-alibi-grad": attention("alibi"),
    "attn-softcap-grad": attention("softcap"),
    "attn-distance-grad": attention("distance"),
    "attn-float32-grad": attention("causal", dtype=torch.float32),
}
