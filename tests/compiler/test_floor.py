"""Dots, tables and strips: their values, and what they store at full size."""

import math

import pytest
import torch
import torch.nn.functional as F

import lazyops
from lazyops import _options
from lazyops._codegen.runtime import stages
from lazyops._codegen.schedule import floor
from lazyops._codegen.schedule.planner import GPU_WORKSPACE
from lazyops._evaluation import inspection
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


def _siglip(a, b):
    scores = a @ b.T
    return F.binary_cross_entropy_with_logits(9 * scores, torch.eye(len(a), device=a.device).to(a.dtype))


def _sparse_attention(q, k, v):
    scores = q @ k.T
    return scores.masked_fill(scores < scores.topk(4).values[:, -1:], -math.inf).softmax(1) @ v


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
    "siglip": (_siglip, (N, D), (N, D)),
    "additive": (
        lambda a, b, u, v: ((a[:, None] + b).tanh() @ u).softmax(1) @ v,
        *[(33, 20), (35, 20), (20,), (35, 24)],
    ),
    "best": (lambda x, y, w: ((x @ y.T).tanh() @ w).topk(3).values, *POINTS, (M, 90)),
    "sparse attention": (_sparse_attention, (N, 20), (M, 20), (M, 20)),
    "normalised": (
        lambda x, y, v: ((w := (x @ y.T).sigmoid()) / w.sum(0) / w.sum(1, keepdim=True)) @ v,
        *[(N, 10), (M, 10), (M, 20)],
    ),
    "dual softmax": (lambda x, y: ((s := x @ y.T).softmax(0) * s.softmax(1)).sum(1), *POINTS),
    "biased": (lambda x, y, b, v: (x @ y.T + b).sigmoid() @ v, *POINTS, (M,), (M, 13)),
    "cdist": (lambda x, y, v: (-(torch.cdist(x, y) ** 2)).softmax(1) @ v, *POINTS, (M, 20)),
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


@pytest.mark.parametrize("name", ["cross-entropy", "clip", "mlp"])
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
        ("cdist", torch.float16),
        ("cdist", torch.bfloat16),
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


def test_close_points_in_float64_keep_their_digits(triton_target):
    thresholds.apply(None, "tables")
    x = 1e4 + 30 * torch.randn(40, 20, dtype=torch.float64)
    y = torch.cat([x[:9] + 1e-7 * torch.randn_like(x[:9]), x.flip(1)[:24]])

    def formula(x, y):
        return (1 / _squared(x, y)).sum(1)

    assert "dot" in lazyops.fuse(formula).explain(x, y)
    torch.testing.assert_close(lazyops.fuse(formula)(x, y), formula(x, y), rtol=1e-12, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("offset", [0, 20])
def test_halves_have_no_distance_from_themselves(target, dtype, offset):
    thresholds.apply(None, "tables")
    x = (offset + torch.randn(N, D)).to(dtype)
    x[5], x[6, 0] = 0, math.nan
    exact = torch.cdist(x.double(), x.double(), compute_mode="donot_use_mm_for_euclid_dist")
    found = lazyops.fuse(lambda x: torch.cdist(x, x))(x)
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps, atol=0, equal_nan=True)


def test_distances_of_halves_take_one_product_unless_told_not_to():
    x = torch.empty(20_000, 64, dtype=torch.float16)
    fused = lazyops.fuse(lambda x, mode: (-torch.cdist(x, x, compute_mode=mode)).exp().sum(1))
    assert "rejected" not in fused.source(x, "use_mm_for_euclid_dist_if_necessary", capability=90)
    assert "rejected" in fused.source(x, "donot_use_mm_for_euclid_dist", capability=90)


def test_a_walk_serves_rows_and_columns_of_any_values(triton_target, sanitized):
    thresholds.apply(None, "strips")
    x, y, bias = torch.randn(N, D), torch.randn(300, D), torch.randn(300)
    x[3, 0], bias[:280], bias[290] = math.nan, -math.inf, math.inf

    def formula(x, y, bias, rows):
        scores = x @ y.T + bias
        return (
            scores[rows].logsumexp(0),
            scores[:, :290].logsumexp(1),
            scores.logsumexp(1),
            scores.logsumexp(0),
        )

    fused = lazyops.fuse(formula)
    assert "Walk:" in fused.explain(x, y, bias, slice(4, None))
    exact = formula(x.double(), y.double(), bias.double(), slice(4, None))
    for found, expected in zip(fused(x, y, bias, slice(4, None)), exact, strict=True):
        torch.testing.assert_close(found, expected.float(), equal_nan=True)


def test_a_walk_that_stores_pairs_fuses_no_product_into_a_sum(programs):
    def formula(x, y, v, w):
        weights = (x @ y.T).tanh()
        return (weights * w + weights) @ v, weights.sum(0), weights.square().sum(1)

    lazyops.fuse(formula)(*(torch.empty(8192, width) for width in (512, 512, 512)), torch.empty(8192))
    walks = [kernel for kernel in programs[0].kernels if kernel.name == "walk" and kernel.task.folds()]
    storing = [x for x in walks if any(target.buffer.name == "table" for target in x.task.targets)]
    assert storing and not any(kernel.fuses for kernel in storing)


@pytest.mark.parametrize("odd", [1e30, 1e-30, math.inf, math.nan])
def test_quick_dots_take_any_range(triton_target, odd):
    """The odd number meets a zero or a like one, so that the rest of its row decides."""
    thresholds.apply(None, "tables", "quick_dots")
    x, y = torch.randn(40, 33), torch.randn(35, 33)
    x[3, 0], y[:, 0] = odd, 0
    if odd < 1:
        x[3] *= odd
        x[3, 0] = 1

    def formula(x, y):
        return (x @ y.T).abs().sum(1)

    exact = formula(x.double(), y.double()).float()
    torch.testing.assert_close(lazyops.fuse(formula)(x, y), exact, rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["cross-entropy", "additive"])
def test_huge_scores_cancel_against_their_shift(target, name):
    thresholds.apply(None, "strips")
    formula, *shapes = FORMULAS[name]
    inputs = _inputs(shapes, torch.float32)
    scaled = 2 if name == "additive" else 0
    inputs[scaled] = (inputs[scaled].detach() * 1e9).requires_grad_()
    found, exact = _with_gradients(lazyops.fuse(formula), inputs), _exact(formula, inputs)
    assert_accurate(found[0], exact[0], torch.float32)
    assert_accurate(found[-1], exact[-1], torch.float32)


def test_a_loss_beside_its_predictions_has_the_same_scores_in_both_passes(triton_target):
    thresholds.apply(None, "tables")
    x, y = (1e4 * torch.randn(200, 20)).requires_grad_(), torch.randn(130, 20).requires_grad_()

    def formula(x, y):
        scores = x @ y.T
        return scores.logsumexp(1) + scores.argmax(1)

    _check(formula, [x, y])
    large = [torch.empty(20_000, D, requires_grad=True)] * 2
    forward, _ = lazyops.fuse(formula).explain(*large, backward=True, capability=90).split("backward pass")
    assert "Dot:" in forward


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tied_tokens_share_their_gradient(target, dtype):
    thresholds.apply(None, "strips")
    formula, *shapes = FORMULAS["maxsim"]
    inputs = [torch.randint(-1, 2, shape).to(dtype).requires_grad_() for shape in shapes]
    _check(formula, inputs)


def test_halves_that_meet_their_own_topk_stay_direct():
    def kept(x, y, threshold):
        scores = x @ y.T
        return (scores >= (scores.topk(5).values[:, -1:] if threshold is None else threshold)).sum(1)

    x, fused = torch.empty(20_000, 64, dtype=torch.bfloat16), lazyops.fuse(kept)
    assert "Dot:" in fused.explain(x, x, 0.5, capability=90)
    assert "Dot:" not in fused.explain(x, x, None, capability=90)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_long_products_go_to_cublas(dtype):
    thresholds.force(floor.Limits, workspace=2**24 * dtype.itemsize)
    with torch.device("cuda"):
        inputs = _inputs([(4096, 1024), (8192, 1024)], dtype)

    def formula(h, w):
        return F.cross_entropy(9 * h @ w.T, _labels(h, len(w)))

    assert "addmm" in lazyops.fuse(formula).source(*inputs, backward=True)
    _check(formula, inputs)


@pytest.mark.parametrize(
    ("name", "dtype", "shapes"),
    [
        ("language model", torch.bfloat16, [(4, 2049, 2304), (128_256, 2304)]),
        ("clip", torch.float32, [(100_000, 64)] * 2),
        ("mlp", torch.float32, [(3000, 128), (3001, 128), (128, 200), (200,)]),
        ("mixture", torch.float64, [(200_000, 40), (300, 40), (300, 40, 40)]),
        ("laplacian", torch.float32, [(50_000, 20), (70_001, 20), (70_001, 300)]),
        ("normalised", torch.float64, [(6400, 10), (6400, 10), (6400, 256)]),
        ("maxsim", torch.float16, [(500, 32, 128), (2000, 200, 128)]),
    ],
    ids=str,
)
def test_full_sizes_keep_the_bound_on_memory(name, dtype, shapes):
    inputs = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    modules, formula = [], FORMULAS[name][0]

    def note(launch):
        modules.append(launch.setting._replace(backend="triton").compiler().generate(launch.formula()))

    with _options.changed(runner=inspection.planning_only(note, torch.empty)):
        result = lazyops.fuse(formula)(*inputs)
        torch.autograd.grad(result, inputs, torch.empty_like(result))
    held = [max(stages.held_bytes(stages.arrange(module, True)[0]), default=0) for module in modules]
    data = 2 * sum(each.nbytes for each in inputs) + result.nbytes
    assert len(held) >= 2 and max(held) <= 3 * data + GPU_WORKSPACE
