"""Times variants of bfloat16 attention on a GPU, each beside what it should cost about as much as.

The two calls of a pair take turns, and each time is a median.
"""

import math
import statistics
from functools import partial

import torch
import torch.nn.functional as F

import lazyops
from benchmarks.attention import DOCUMENT_LENGTH, HEADS, WINDOW
from lazyops._codegen.runtime import seconds_of

RUNS = 40


def _scores(q, k):
    s = q @ k.mT / math.sqrt(q.shape[-1])
    return s, torch.arange(s.shape[-2], device=q.device)[:, None], torch.arange(s.shape[-1], device=q.device)


def causal(q, k, v, dropout=0.0):
    s, i, j = _scores(q, k)
    return F.dropout(s.masked_fill(j > i, -torch.inf).softmax(-1), dropout) @ v


def with_dropout(q, k, v):
    return causal(q, k, v, 0.1)


def sigmoid(q, k, v):
    s, i, j = _scores(q, k)
    return (s - 8).sigmoid().masked_fill(j > i, 0) @ v


def relu(q, k, v):
    return _scores(q, k)[0].relu().tril() @ v


def window(q, k, v):
    s, i, j = _scores(q, k)
    return s.masked_fill((j > i) | (i - j >= WINDOW), -torch.inf).softmax(-1) @ v


def documents(q, k, v, ids):
    s, i, j = _scores(q, k)
    return s.masked_fill((j > i) | (ids[i] != ids[j]), -torch.inf).softmax(-1) @ v


def grouped(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return _scores(q, k)[0].softmax(-1) @ v


def _normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def training(function, batch, length, *others):
    """A call that takes both passes."""
    *leaves, cotangent = (_normal(batch, HEADS, length, 64).requires_grad_() for _ in range(4))
    fused = lazyops.fuse(function)
    return lambda: torch.autograd.grad(fused(*leaves, *others), leaves, cotangent)


def _of_documents(length):
    return training(documents, 1, length, torch.arange(length, device="cuda") // DOCUMENT_LENGTH)


def comparisons():
    """A name, a call and the call to compare it with."""
    for function in (with_dropout, sigmoid, relu):
        yield f"{function.__name__} / softmax", training(function, 4, 4096), training(causal, 4, 4096)
    yield "window, 163,840 / 16,384 tokens", training(window, 1, 163_840), training(window, 1, 16_384)
    yield "documents, 163,840 / 16,384 tokens", _of_documents(163_840), _of_documents(16_384)
    for batch, shared in ((1, 32), (8, 32), (8, 8)):
        inputs = _normal(batch, 32, 1, 128), *(_normal(batch, shared, 16_384, 128) for _ in range(2))
        torchs = partial(F.scaled_dot_product_attention, *inputs, enable_gqa=True)
        name = f"one query, {batch}×32 heads on {shared}×16,384×128 / torch's kernel"
        yield name, partial(lazyops.fuse(grouped), *inputs), torchs


def main():
    device = torch.device("cuda")
    for name, *calls in comparisons():
        times = [[seconds_of(call, device) for call in calls] for _ in range(RUNS)]
        own, other = (1000 * statistics.median(each) for each in zip(*times, strict=True))
        print(f"{name}: {own:.3g} / {other:.3g} ms = {own / other:.2f}", flush=True)


if __name__ == "__main__":
    main()
