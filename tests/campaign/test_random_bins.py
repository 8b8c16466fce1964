"""Seeded scatters over pairs of points, with copies of the table and skipping forced, beside dense torch."""

import math
import random

import pytest
import torch

import lazyops
from lazyops._codegen.schedule.config import Forced
from tests import sanitizer, thresholds
from tests.campaign import seeds
from tests.oracle import assert_same

DISTANCES = [
    "(p - q).square().sum(-1)",
    "(p - q).abs().sum(-1)",
    "((p - q) - 4 * ((p - q) / 4).round()).square().sum(-1)",
    "(p - q).square().sum(-1).where(i != j, inf)",
    "(p[..., 0, :].repeat_interleave(8, -1) @ q.repeat(1, 8).T / 128).nan_to_num(9, 9)",
]
# `K` is a bin below 9, and `W` a weight that is zero for far pairs.
ENDINGS = [
    "D.histc(16, 0, 0.5)",
    "D.histc(1000, 0.25, 64)",
    "D.histc(1, 0, 0.125)",
    "K.flatten().bincount()",
    "K.flatten().bincount(W.flatten(), 12)",
    "torch.bucketize(D, w[:5].abs().sort().values).view(-1).bincount()",
    "w[:9].index_add(0, K.flatten(), W.flatten())",
    "w[:9].index_add(0, K.flatten(), W.flatten()) + D.histc(9, 0, 0.25)",
    "w.new_zeros(9, 2).index_add_(0, K.flatten(), torch.stack([W, -W * W], -1).view(-1, 2))",
    "w.new_zeros(*D.shape[:-1], 9).scatter_add(-1, K, W)",
    "w.new_zeros(*D.shape[:-2], 9, D.shape[-1]).scatter_add(-2, K, W)",
    "w.new_zeros(*D.shape[:-2], 9).scatter_add(-1, K.flatten(-2), W.flatten(-2))",
    "w.new_zeros(3, 9).index_put_((j % 3, K), W, accumulate=True)",
    "w[:9].scatter_reduce(0, K.flatten(), (W - w).flatten(), 'amin', include_self=False)",
    "w[:9].long().scatter_reduce(0, K.flatten(), (W * 64).long().flatten(), 'amax')",
    "D.nanmedian()",
    "(D * 64).clamp(max=1000).nan_to_num().int().median()",
    "D.nanquantile(torch.tensor([0.125, 0.75], dtype=w.dtype), interpolation='lower')",
]


def random_case(seed):
    """Coordinates and weights are multiples of 1/8, so that every sum is exact in any order."""
    choices = random.Random(seed)
    torch.manual_seed(seed)
    lines = [
        "i, j = torch.arange(p.shape[-3])[:, None], torch.arange(len(w))",
        f"D = {choices.choice(DISTANCES)}",
        "K = (D * 8).nan_to_num(8).clamp(max=8).long()",
        "W = torch.where(D < 0.5, w, 0)",
        f"return {ENDINGS[seed * 7 % len(ENDINGS)]}",
    ]
    n, m = choices.choice([(129, 257), (300, 190), (63, 1100), (513, 256)])
    batch, width = choices.choice([(), (), (2,)]), choices.choice([1, 2, 3])
    dtype = choices.choice([torch.float32, torch.float32, torch.float64])
    x, y, w = ((torch.randint(32, x) / 8).to(dtype) for x in ((*batch, n, 1, width), (m, width), (m,)))
    if choices.random() < 0.3:
        y[choices.randrange(m), 0] = choices.choice([math.nan, math.inf, 24])
    exec(text := f"def function(p, q, w): {'; '.join(lines)}", namespace := {"torch": torch, "inf": math.inf})
    return namespace["function"], (x, y, w - 2), text


@pytest.mark.parametrize("seed", seeds(8))
def test_every_term_reaches_its_place_once(target, monkeypatch, seed):
    sanitizer.install(monkeypatch, most_accesses=10_000)
    choices = random.Random(-seed)
    settings = [[], ["local"], ["local"], ["skipping"], ["strips"], ["wide_offsets"], ["low_thresholds"]]
    tables = ["copies", "atomic_copies", *["binning"] * (seed % 3 != 1)]
    thresholds.apply(monkeypatch, *tables, *choices.choice(settings))
    thresholds.force(Forced, rank=choices.choice([0, 0, 1]))
    function, tensors, text = random_case(seed)
    try:
        assert_same(lazyops.fuse(function)(*tensors), function(*tensors))
    except AssertionError as error:
        raise AssertionError(text) from error
