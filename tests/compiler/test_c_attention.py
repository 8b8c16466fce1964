"""Attention in one pass in the C backend."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

import lazyops
from lazyops import _options
from lazyops._codegen import pipeline
from lazyops._evaluation import inspection
from tests import thresholds
from tests.oracle import assert_accurate

N, M = 70, 131
PLAIN = (2, N, 24), (2, M, 24), (2, M, 19)


@pytest.fixture(autouse=True)
def _small_attention():
    thresholds.apply(None, "attention")
    with lazyops.options(backend="c"):
        yield


def _offsets(scores):
    rows, terms = scores.shape[-2:]
    return torch.arange(rows)[:, None] - torch.arange(terms)


def _plain(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def _causal(q, k, v):
    scores = q @ k.mT / 4
    return scores.masked_fill(_offsets(scores) < 0, -math.inf).softmax(-1) @ v


def _band(q, k, v):
    scores = q @ k.mT / 4
    return scores.masked_fill(_offsets(scores).abs() > 20, -math.inf).softmax(-1) @ v


def _window(q, k, v, slopes):
    scores = 5 * torch.tanh(q @ k.mT / 20)
    scores = scores - slopes[:, None, None] / 9 * _offsets(scores)
    return scores.masked_fill(_offsets(scores).abs() > 20, -math.inf).softmax(-1) @ v


def _grouped(q, k, v):
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return _causal(q, k.repeat_interleave(3, 0), v.repeat_interleave(3, 0))


def _biased(q, k, v, bias, table):
    scores = q @ k.mT / 4
    return (scores + bias + table[_offsets(scores).clamp(-4, 4) + 4]).softmax(-1) @ v


def _thinned(q, k, v):
    weights = (q @ k.mT / 4).softmax(-1)
    return (weights * (_offsets(weights) % 3 != 0) * 1.5) @ v


FORMULAS = {
    "window": (_window, *PLAIN, (2,)),
    "grouped": (_grouped, (N, 6, 20), (M, 2, 20), (M, 2, 32)),
    "biased": (_biased, *PLAIN, (N, M), (9,)),
    "thinned": (_thinned, *PLAIN),
    "sigmoid": (lambda q, k, v: (q @ k.mT / 4).sigmoid().tril() @ v, *PLAIN),
    "columns first": (lambda q, k, v: v @ (k.mT @ q / 4).softmax(0), (24, N), (24, M), (19, M)),
    "cosine": (lambda q, k, v, t: (F.normalize(q, dim=-1) @ k.mT * t).softmax(-1) @ v.tanh(), *PLAIN, ()),
    "few columns": (_plain, (200, 20), (300, 20), (300, 3)),
    "wide": (_causal, (N, 256), (M, 256), (M, 200)),
}

# These run in parts.
SPLIT = "cosine", "grouped"


def _inputs(shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def _with_gradients(formula, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    value = formula(*leaves)
    cotangent = torch.randn(value.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return value.detach(), *torch.autograd.grad(value, leaves, cotangent.to(value.dtype))


def _kernels(formula, inputs):
    """Those of attention, in both passes. Nothing runs."""
    seen = []

    def note(launch):
        seen.extend(launch.setting.compiler().generate(launch.formula()).program.kernels)

    with _options.changed(runner=inspection.planning_only(note, torch.zeros)):
        _with_gradients(lazyops.fuse(formula), inputs)
    return [kernel for kernel in seen if kernel.name == "attention"]


def _check(formula, inputs):
    assert len(_kernels(formula, inputs)) >= 3
    exact = _with_gradients(formula, [x.double() for x in inputs])
    for found, wanted in zip(_with_gradients(lazyops.fuse(formula), inputs), exact, strict=True):
        assert_accurate(found, wanted, inputs[0].dtype)


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {*SPLIT}))
def test_formulas(sanitized, name):
    formula, *shapes = FORMULAS[name]
    _check(formula, _inputs(shapes))


@pytest.mark.parametrize("name", SPLIT)
def test_parts_and_wide_totals(sanitized, name):
    thresholds.apply(None, "short_attention")
    formula, *shapes = FORMULAS[name]
    kernels = _kernels(formula, inputs := _inputs(shapes))
    assert any(x.split is not None for x in kernels) and any(x.widens for x in kernels)
    _check(formula, inputs)


def test_a_long_band_is_searched_for_its_ends(sanitized):
    thresholds.apply(None, "short_attention", "skipping")
    inputs = _inputs([(M + N, 16), (M + N, 16), (M + N, 16)])
    assert all(kernel.reach for kernel in _kernels(_band, inputs))
    _check(_band, inputs)


def test_a_few_queries_take_the_kernel(sanitized):
    q, k, v = _inputs([(2, 5, 32), (2, 600, 32), (2, 600, 20)])
    assert "  attention ->" in lazyops.fuse(_plain).explain(q, k, v)
    assert_accurate(lazyops.fuse(_plain)(q, k, v), _plain(q.double(), k.double(), v.double()), torch.float32)


def test_wide_heads_with_no_mask_store_their_scores():
    assert not _kernels(_plain, [torch.empty(1024, 256) for _ in range(3)])


def test_float64(sanitized):
    _check(_causal, _inputs(PLAIN, torch.float64))


def test_halves_are_as_accurate_as_dense_torch(sanitized):
    inputs = _inputs(PLAIN, torch.bfloat16)
    assert len(_kernels(_causal, inputs)) == 3
    runs = (_causal, [x.double() for x in inputs]), (_causal, inputs), (lazyops.fuse(_causal), inputs)
    for exact, dense, found in zip(*(_with_gradients(*run) for run in runs), strict=True):
        assert (found - exact).norm() <= 2 * (dense - exact).norm()


def test_narrow_vectors(monkeypatch, empty_cache, generate=pipeline.generate):
    def narrow(formula, target, picks=None):
        return generate(formula, dataclasses.replace(target, vector_bytes=32), picks)

    monkeypatch.setattr(pipeline, "generate", narrow)
    inputs = _inputs(PLAIN)
    assert {x.blocks[x.task.rows] for x in _kernels(_causal, inputs)} == {24}
    _check(_causal, inputs)
    lazyops.cache_clear()


def test_a_causal_mask_skips_tiles_in_all_three_kernels():
    kernels = _kernels(_causal, [torch.empty(8, 2048, 64) for _ in range(3)])
    assert [kernel.skipping is not None for kernel in kernels] == [True] * 3


def test_special_values_give_what_dense_torch_does():
    q, k, v = _inputs(PLAIN)
    q[0, 3, 0], k[0, 100, 1], v[1, 130, 2], k[1, 0, 0] = math.nan, math.nan, math.inf, -math.inf
    q[1, :60, 0] = q[1, :60, 0].abs()
    exact = _causal(q.double(), k.double(), v.double())
    assert 0 < exact.isnan().float().mean() < 0.2
    assert_accurate(lazyops.fuse(_causal)(q, k, v), exact, torch.float32)


def test_a_huge_best_score_cancels_against_its_shift():
    q, k, v = _inputs(PLAIN)
    found = _with_gradients(lazyops.fuse(_causal), [q * 1e9, k, v])
    exact = _with_gradients(_causal, [q.double() * 1e9, k.double(), v.double()])
    for position in (0, 3):
        assert_accurate(found[position], exact[position], torch.float32)


def test_a_long_row_of_rising_scores_stays_accurate_on_any_number_of_threads():
    count, threads = 2**17, torch.get_num_threads()
    q, k, v = (
        torch.ones(16, 16),
        torch.linspace(0, 1, count)[:, None].repeat(1, 16),
        3 + torch.rand(count, 16),
    )

    results = []
    for each in (1, 3, threads):
        torch.set_num_threads(each)
        results.append(lazyops.fuse(_plain)(q, k, v))
    assert "  attention ->" in lazyops.fuse(_plain).explain(q, k, v)
    assert torch.equal(*results[:2])
    assert_accurate(results[0], _plain(q.double(), k.double(), v.double()), torch.float32)


def test_a_remainder_for_each_row():
    def loss(h, w):
        weight = 1 + torch.arange(len(w), dtype=w.dtype) % 3
        return torch.nn.functional.cross_entropy(h @ w.T, labels, weight, label_smoothing=0.1)

    labels, inputs = torch.randint(1024, (1024,)), torch.randn(2, 1024, 32).double().requires_grad_().unbind()
    with lazyops.options(backend="c"):
        found = torch.autograd.grad(lazyops.fuse(loss)(*inputs), inputs)
    torch.testing.assert_close(found, torch.autograd.grad(loss(*inputs), inputs))
