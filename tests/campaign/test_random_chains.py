"""Seeded chains of torch's long tail on pairs beyond the workspace, beside dense torch.

Decomposed functions, strips, selections, complex numbers and bins meet here in any order.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import lazyops
from lazyops._frontends.fuse import loops
from lazyops._graph import order_statistics
from tests import stored, thresholds
from tests.campaign import seeds

PAIRS = [
    "x @ y.T",
    "torch.cdist(x, y + 0.1)",
    "(x[:, None] - y).square().sum(-1).neg().exp() * w",
    "(y @ x.T + w[:, None]).T",
    "torch.linalg.cross(x[:, None], y[None])[..., 1]",
    "torch.tensordot(x, y, ([1], [1])).softmax(1) * 50",
    "torch.linalg.det(x[:, None, :, None] * y[:, None] + torch.eye(3))",
]
# Each keeps the shape, and mixes only the elements of one row.
ALONG_ROWS = [
    "s.sort(1).values",
    "s.sort(descending=True).values.cumsum(1) / 9",
    "s.gather(1, (s * w).argsort(1))",
    "s - s.median(1, keepdim=True).values",
    "s / (1 + s.quantile(0.3, 1)[:, None].abs())",
    "torch.fft.fft(s, norm='ortho').abs()",
    "torch.fft.irfft(torch.fft.rfft(s) * torch.fft.rfft(w), len(w)) / 9",
    "F.conv1d(s[:, None], w[None, None, :3], padding=1)[:, 0]",
    "F.max_pool1d(s[:, None], 3, 1, 1)[:, 0]",
    "F.layer_norm(s, [len(w)], w)",
    "F.pad(s[None], (2, 0), 'circular')[0, :, :-2]",
    "F.pad(s, (0, 3), 'reflect')[:, 3:]",
    "s.scatter_add(1, (s.detach() * 7).abs().long() % len(w), s.cos())",
    "s.scatter(1, s.topk(2).indices, 0.5)",
    "s.masked_fill(s > s.kthvalue(40, 1, True).values, 0.25)",
]
ELEMENTWISE = [
    "torch.special.i0e(s)",
    "torch.special.ndtr(s)",
    "torch.digamma(1 + s.square())",
    "F.mish(s)",
    "F.hardswish(s)",
    "F.smooth_l1_loss(s, w.expand_as(s), reduction='none')",
    "torch.lerp(s, s.sin(), w)",
    "(torch.exp(1j * s) / (w + 2j)).imag",
    "torch.atan(torch.complex(s, w / 2)).real",
    "torch.polar(w.abs(), s).cumsum(1).real / 9",
    "s.where(s > 0.2, s * w)",
]
ENDINGS = [
    "s.sum(1)",
    "s.mean(0)",
    "s @ y",
    "s.softmax(1).T @ x",
    "s.logsumexp((0, 1))",
    "s.logsumexp(0)",
    "s.var(0)",
    "(s * w).amax(1)",
    "(s + x[:, :1]).argmin(0)",
    "(s + x[:, :1]).topk(3, 0).values",
    "(s + w).sort().values[:, -4:]",
    "s[torch.arange(len(x)), torch.arange(len(x)) * 5 % len(w)]",
    "s[3:9:2]",
    "s.diagonal()",
    "F.cross_entropy(s, torch.arange(len(x)) % len(w), label_smoothing=0.1)",
    "s[x[:, :1] > y[:, 1]].square().mean()",
    "s[s > 0.1].log().sum()",
    "s[torch.triu_indices(*s.shape, 1).unbind()].exp().mean()",
    "s.detach().histc(9, -1.01, 2.01)",
    "w[:7].index_add(0, (s.detach() * 5.1).abs().long().flatten() % 7, s.flatten())",
    "(s + x[:, :1] * w).median()",
    "(s + x[:, :1] * w).quantile(0.8)",
    "(s + w).median(1).values",
]


def lower_thresholds(monkeypatch):
    thresholds.apply(monkeypatch, "lazy_selections", "small_workspace")
    monkeypatch.setattr(loops, "MIN_OPERATIONS", math.inf)  # or pairs this few would be left to torch
    monkeypatch.setattr(order_statistics, "MAX_BITS", 9)  # or a median's counters would outnumber them


def random_case(seed, dtype=torch.float64):
    choices = random.Random(seed)
    torch.manual_seed(seed)
    steps = [choices.choice(ALONG_ROWS), *choices.sample(ALONG_ROWS + 2 * ELEMENTWISE, choices.randrange(3))]
    choices.shuffle(steps)
    lines = [f"s = {each}" for each in (choices.choice(PAIRS), *steps)]
    text = f"def function(x, y, w): {'; '.join(lines)}; return {ENDINGS[seed % len(ENDINGS)]}"
    exec(text, namespace := {"torch": torch, "F": F})
    n, m = choices.choice([(150, 130), (131, 190), (257, 128)])
    tensors = [torch.rand(shape, dtype=dtype, requires_grad=True) for shape in ((n, 3), (m, 3), (m,))]
    return namespace["function"], tensors, text


def both_passes(function, tensors):
    result = function(*tensors)
    if not result.requires_grad:
        return [result]
    weights = torch.arange(result.numel()).to(result.dtype).cos().view(result.shape)
    return [result, *torch.autograd.grad(result, tensors, weights, materialize_grads=True)]


@pytest.mark.filterwarnings("error::lazyops.LargeResultWarning")
@pytest.mark.parametrize("seed", seeds(len(ENDINGS)))
def test_matches_dense_torch_and_stores_no_pairs(target, monkeypatch, seed):
    lower_thresholds(monkeypatch)
    function, tensors, text = random_case(seed)
    try:
        with stored.watched() as sizes:
            found = both_passes(lazyops.fuse(function), tensors)
        for ours, exact in zip(found, both_passes(function, tensors), strict=True):
            scale = max(float(exact.detach().abs().nan_to_num(0, 0).max()), 1)
            torch.testing.assert_close(ours, exact, rtol=1e-7, atol=1e-9 * scale, equal_nan=True)
        assert max(sizes.whole + sizes.strips) < math.prod(map(len, tensors[:2]))
    except Exception as error:
        raise AssertionError(text) from error
