"""Dots, tables and strips: their values, and what they store at full size."""

import math

import pytest
import torch
import torch.nn.functional as F

import lazyops
from tests import thresholds
from tests.oracle import assert_accurate

N, M, D = 70, 83, 40


def _labels(x, count):
    return torch.arange(len(x), device=x.device) * 7 % count


def _clip(a, b):
    logits = (9 * F.normalize(a, dim=1) @ F.normalize(b, dim=1).T).float().to(a.dtype)
    labels = torch.arange(len(a), device=a.device)
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)


def _language_model(h, w):
    logits = F.linear(h, w)[:, :-1].reshape(-1, len(w))
    return F.cross_entropy(logits, _labels(logits, len(w)), reduction="none")


def _mixture(x, means, factors):
    return (-0.5 * torch.einsum("nkd,kde->nke", x[:, None] - means, factors).square().sum(-1)).logsumexp(1)


def _info_nce(a, b):
    scores = a @ b.T
    return (scores / 0.5).logsumexp(1) - scores.diagonal() / 0.5


def _squared(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


POINTS = (N, D), (M, D)
FORMULAS = {
    "cross-entropy": (lambda h, w: F.cross_entropy(h @ w.T, _labels(h, M)), (N, 150), (M, 150)),
    "language model": (_language_model, (3, 24, D), (M, D)),
    "clip": (_clip, (N, D), (N, D)),
    "info-nce": (_info_nce, (N, D), (N, D)),
    "attention": (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, (2, N, 32), (2, M, 32), (2, M, 48)),
    "few columns": (lambda x, y, v: (x @ y.T).tanh() @ v, *POINTS, (M, 3)),
    "smoothing": (lambda x, y, v: (w := (x @ y.T).exp()) @ v / w.sum(1, keepdim=True), *POINTS, (M, 150)),
    "gated": (lambda x, y, u, v: ((x @ y.T).sigmoid() * (u @ v.T)).sum(0), *POINTS, (N, 20), (M, 20)),
    "maxsim": (lambda q, p: torch.einsum("qnd,pmd->qpnm", q, p).amax(3).sum(2), (3, 20, D), (4, 33, D)),
    "mlp": (
        lambda a, b, w, u: (((a[:, None] + b).tanh() @ w).tanh() @ u).logsumexp(1),
        *[(9, 32), (35, 32), (32, 40), (40,)],
    ),
    "mixture": (_mixture, (N, 12), (5, 12), (5, 12, 12)),
    "mahalanobis": (
        lambda x, y, a: ((d := x[:, None] - y) @ a * d).sum(-1).cos().sum(1),
        (9, 24),
        (M, 24),
        (24, 24),
    ),
    "gaussian": (lambda x, y, v: (-_squared(x, y)).exp() @ v, *POINTS, (M, 33)),
    "laplacian": (lambda x, y, v: (-torch.cdist(x, y, 1) / 9).exp() @ v, (N, 20), (M, 20), (M, 20)),
    "best": (lambda x, y, w: ((x @ y.T).tanh() @ w).topk(3).values, *POINTS, (M, 90)),
    "scanned": (lambda x, y: (x @ y.T).sum(1).cumsum(0) + (x @ y.T).square().mean(), *POINTS),
}


def _inputs(shapes, dtype):
    return [(torch.randn(shape) / math.sqrt(shape[-1]) * 1.5).to(dtype).requires_grad_() for shape in shapes]


def _with_gradients(function, inputs, order=1):
    found = [function(*inputs)]
    for last in range(order):  # the result, and then its first gradient
        value = found[last]
        slopes = torch.arange(value.numel(), device=value.device).remainder(5).view(value.shape) / 4 - 0.25
        found += torch.autograd.grad(value, inputs, slopes.to(value.dtype), create_graph=order > 1)
    return found


def _exact(formula, inputs, order=1):
    return _with_gradients(formula, [x.detach().double().requires_grad_() for x in inputs], order)


def _check(formula, inputs, order=1):
    found, exact = _with_gradients(lazyops.fuse(formula), inputs, order), _exact(formula, inputs, order)
    if inputs[0].dtype.itemsize > 2:
        for ours, expected in zip(found, exact, strict=True):
            assert_accurate(ours, expected, inputs[0].dtype)
        return
    for ours, dense, expected in zip(found, _with_gradients(formula, inputs, order), exact, strict=True):
        least = torch.finfo(ours.dtype).eps / 2 * expected.norm()
        assert (ours - expected).norm() <= 2 * max((dense - expected).norm(), least)


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_in_strips(target, sanitized, name):
    thresholds.apply(None, "strips")
    formula, *shapes = FORMULAS[name]
    _check(formula, _inputs(shapes, torch.float32))


@pytest.mark.parametrize("name", ["cross-entropy", "clip", "attention", "mlp"])
def test_quick_dots(triton_target, sanitized, name):
    thresholds.apply(None, "tables", "quick_dots")
    formula, *shapes = FORMULAS[name]
    inputs = _inputs(shapes, torch.float32)
    assert "out of range" in lazyops.fuse(formula).explain(*inputs)
    _check(formula, inputs)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("language model", torch.bfloat16),
        ("attention", torch.bfloat16),
        ("maxsim", torch.bfloat16),
        ("gated", torch.float16),
        ("mlp", torch.float16),
        ("gaussian", torch.float64),
        ("mixture", torch.float64),
    ],
    ids=str,
)
def test_other_dtypes(target, sanitized, name, dtype):
    thresholds.apply(None, "strips")
    formula, *shapes = FORMULAS[name]
    _check(formula, _inputs(shapes, dtype))


@pytest.mark.parametrize("name", ["few columns", "mahalanobis"])
def test_second_derivatives(target, name):
    thresholds.apply(None, "strips")
    formula, *shapes = FORMULAS[name]
    _check(formula, _inputs(shapes, torch.float32), order=2)
