"""Attention in one pass: how it is found, and its kernel on the tensor cores."""

import math

import pytest
import torch
import torch.nn.functional as F

import lazyops
from lazyops import LazyTensor
from lazyops._codegen import ir
from lazyops._codegen.analysis.intervals import Intervals
from lazyops._codegen.transform import integers
from tests import thresholds
from tests.campaign.random_attention import CHANGES, WEIGHTS
from tests.oracle import assert_accurate, check, kernels, widened

HALF = torch.bfloat16
ONE_PASS = sorted(WEIGHTS.keys() - {"twice", "with_epsilon"})


def _positions(scores):
    rows, terms = (torch.arange(length, device=scores.device) for length in scores.shape[-2:])
    return rows[:, None], terms


def plain(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def causal(q, k, v):
    i, j = _positions(scores := q @ k.mT / math.sqrt(q.shape[-1]))
    return scores.masked_fill(j > i, -math.inf).softmax(-1) @ v


def grouped(q, k, v):
    return plain(q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)))


def _large(*shapes, dtype=HALF):
    return [torch.empty(shape, dtype=dtype).requires_grad_() for shape in shapes]


def _passes(programs, function, inputs):
    """For each program, the kernels that go over all pairs."""
    result = lazyops.fuse(function)(*inputs)
    result.backward(torch.empty_like(result))
    pairs = inputs[0].shape[-2] * inputs[1].shape[-2]

    def work(kernel):
        loops = [fold.var.extent for fold in kernel.task.folds()]
        return max(x.extent for x in kernel.task.axes) * max(loops, default=1) if kernel.task.axes else 0

    return [[x.name for x in program.kernels if work(x) >= pairs] for program in programs]


@pytest.mark.parametrize("name", ONE_PASS)
def test_each_spelling_takes_one_pass_forward_and_two_backward(programs, name):
    inputs = _large(*[(2, 8, 2048, 64)] * 3, (8, 1, 1))
    passes = _passes(programs, lambda q, k, v, sink: WEIGHTS[name](q @ k.mT / 8, v, sink), inputs)
    assert passes == [["attention"], ["attention"] * 2]


@pytest.mark.parametrize("name", ["cap", "slopes", "temperature", "keys"])
def test_gradients_to_what_the_scores_read_take_no_pass_of_their_own(programs, name):
    def function(q, k, v, heads, points):
        scores = q @ k.mT / 8
        scores = CHANGES[name](scores, *_positions(scores), {"heads": heads, "points": points})
        return scores.softmax(-1).to(v.dtype) @ v

    inputs = _large(*[(2, 8, 2048, 64)] * 3) + _large((8, 1, 1), (2048, 3), dtype=torch.float32)
    assert _passes(programs, function, inputs) == [["attention"], ["attention"] * 2]


def _filled_twice(s, i, j, padding):
    return s.masked_fill(padding, -1e9).masked_fill(torch.ones_like(j > i).triu(1), -1e9)


def _masked_triangle(s, i, j, padding):
    return s + torch.full((len(i), len(j)), torch.finfo(s.dtype).min, dtype=s.dtype).triu(1) * (j > i)


@pytest.mark.parametrize("masked", [_filled_twice, _masked_triangle])
def test_finite_fillings_skip_tiles(triton_target, masked):
    def function(q, k, v):
        i, j = _positions(scores := q @ k.mT / 4)
        return masked(scores, i, j, j >= 130).softmax(-1) @ v

    tensors = [torch.randn(150, 16, dtype=HALF) for _ in range(3)]
    _compare(function, *tensors)
    assert lazyops.fuse(function).explain(*tensors, backward=True).count("It skips the tiles") == 3


def test_grouped_heads_copy_no_keys(programs):
    inputs = _large((2, 16, 2048, 64), *[(2, 2, 2048, 64)] * 2)
    assert _passes(programs, grouped, inputs) == [["attention"], ["attention"] * 2]
    assert all(math.prod(x.shape) < inputs[0].numel() for program in programs for x in program.temporaries())


def test_what_belongs_to_a_term_is_read_four_at_a_time():
    def near(q, p):
        return (q @ q.mT - torch.cdist(p, p).to(HALF)).softmax(-1) @ q

    q, p = torch.empty(4, 16, 4096, 64, dtype=HALF), torch.empty(4096, 3)
    assert "= load_records(" in lazyops.fuse(near).source(q, p, capability=90)


def test_the_forward_kernel_fits_on_a_page():
    q = torch.empty(4, 16, 4096, 64, dtype=HALF)
    source = lazyops.fuse(plain).source(q, q, q, capability=90)
    assert source.count("@triton.jit") == 1
    assert len(source.partition("@triton.jit")[2].partition("def run")[0].splitlines()) <= 60


@pytest.mark.parametrize("shared", [32, 8])
def test_one_query_reads_the_cache_once(programs, shared):
    q, k = torch.empty(1, 32, 1, 128, dtype=HALF), torch.empty(1, shared, 16_384, 128, dtype=HALF)
    lazyops.fuse(grouped)(q, k, k)
    (program,) = programs
    assert [kernel.name for kernel in program.kernels] == ["attention", "merge"]
    assert program.kernels[0].task.rows.extent == 32 // shared


def _results(function, tensors, cotangent):
    leaves = [x.detach().requires_grad_() for x in tensors]
    value = function(*leaves)
    return [value, *torch.autograd.grad(value, leaves, cotangent.to(value))]


def _compare(function, *tensors):
    """Halves may have twice the error of dense torch."""
    thresholds.apply(None, "attention")
    cotangent = torch.randn_like(function(*tensors))
    assert "attention ->" in lazyops.fuse(function).explain(*tensors)
    actual, dense = (_results(each, tensors, cotangent) for each in (lazyops.fuse(function), function))
    for found, own, exact in zip(
        actual, dense, _results(function, map(widened, tensors), cotangent), strict=True
    ):
        if found.dtype == torch.float32:
            assert_accurate(found, exact, found.dtype)
        else:
            assert torch.dist(found.double(), exact) <= 2 * torch.dist(own.double(), exact)


@pytest.mark.parametrize(
    ("width", "columns", "dtype"),
    [(80, 96, HALF), (256, 24, torch.float16), (16, 256, HALF), (128, 72, torch.float32)],
)
def test_head_sizes(triton_target, width, columns, dtype):
    q, k, v = (torch.randn(shape, dtype=dtype) for shape in ((70, width), (130, width), (130, columns)))
    _compare(causal, q, k, v)


@pytest.mark.parametrize("shared", [1, 4])
def test_one_query(triton_target, shared):
    thresholds.apply(None, "attention", "short_attention")
    q, k, v = torch.randn(2, 4, 1, 32), torch.randn(2, shared, 2100, 32), torch.randn(2, shared, 2100, 48)
    tensors = [x.to(HALF) for x in (q, k, v)]
    thresholds.force(thresholds.attention.Limits, tile=None, min_part=512)
    assert "attention -> partial" in lazyops.fuse(grouped).explain(*tensors)
    assert_accurate(lazyops.fuse(grouped)(*tensors), grouped(*map(widened, tensors)), HALF)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_a_huge_best_score_takes_all_the_weight(triton_target, dtype):
    thresholds.apply(None, "attention")
    keys, values = F.normalize(torch.randn(100, 32), dim=1).to(dtype), torch.randn(100, 32).to(dtype)
    cotangent = torch.randn_like(values)
    result, _, _, to_values = _results(lazyops.fuse(plain), [keys * 2.0**70, keys, values], cotangent)
    assert result.equal(values)
    assert to_values.equal(cotangent)


def test_a_small_gradient_survives_the_normaliser_in_float16(triton_target):
    thresholds.apply(None, "attention")
    tensors = [torch.randn(shape).half() / 4 for shape in ((600, 16), (600, 16), (600, 16))]
    cotangent = (torch.rand(600, 16) * 1e-3).half()
    exact = _results(plain, map(widened, tensors), cotangent)[3]
    assert_accurate(_results(lazyops.fuse(plain), tensors, cotangent)[3], exact, torch.float16)


def test_a_maximum_that_does_not_cancel_keeps_its_gradient(any_backend):
    def function(x, y):
        scores = x @ y.T
        top = scores.amax(1, keepdim=True)
        return (scores - top).exp() @ y / (1 + top.exp())

    tensors, cotangent = [torch.randn(40, 3, dtype=torch.float64) for _ in range(2)], torch.randn(40, 3)
    found, exact = (_results(each, tensors, cotangent) for each in (lazyops.fuse(function), function))
    torch.testing.assert_close(found, exact)


@pytest.mark.parametrize("name", ["softmax", "subtracted", "joined_sink", "unshifted"])
def test_second_gradients(any_backend, name):
    function = lazyops.fuse(lambda x, y, sink: WEIGHTS[name](x @ y.T, y, sink))
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((18, 2), (19, 2), (1,))
    ]
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_mean_shift_takes_one_pass(target):
    def shifted(x, y):
        squares = ((x[:, None] - y[None]) ** 2).sum(2, **{"lazy": True} if isinstance(x, LazyTensor) else {})
        return (-squares).softmax(1) @ y

    x, y = torch.randn(300, 3) * 9, torch.randn(700, 3)
    check(shifted, x, y)
    if target[0] != "torch":
        weights = (-LazyTensor(x)[:, None].sqdist(y)).softmax(1)
        assert len([x for x in kernels(weights.matmul(y, lazy=True)) if x not in ("merge", "pack")]) == 1


@pytest.mark.parametrize("extent", [1000, 2**31 - 2**27])
def test_positions_are_narrowed_only_where_they_fit(extent):
    i, j = (ir.cast(ir.var(0, axis, extent, torch.int32), torch.int64) for axis in range(2))
    (total,) = integers.narrowed([ir.cast(i + j, torch.float32)])
    assert total.args[0].dtype == (torch.int32 if extent == 1000 else torch.int64)
    assert Intervals()[total.args[0]].high.value == 2 * (extent - 1)


CONVERTED = {
    "weights": lambda s: (s.softmax(-1) * 127).to(torch.int8).double(),
    "halves": lambda s: s.softmax(-1).bfloat16().double(),
    "gaps": lambda s: (s - s.amax(-1, keepdim=True)).long().double().exp(),
    "scores": lambda s: (s - s.amax(-1, keepdim=True)).long().double().softmax(-1),
    "maximum": lambda s: (s - s.long().amax(-1, keepdim=True)).exp(),
    "half_maximum": lambda s: (s - s.bfloat16().amax(-1, keepdim=True)).exp(),
}


@pytest.mark.parametrize("name", CONVERTED)
def test_a_formula_keeps_its_own_roundings(any_backend, name):
    def function(x, y):
        return CONVERTED[name](x @ y.T) @ y

    x, y = torch.randn(2, 40, 3, dtype=torch.float64)
    torch.testing.assert_close(lazyops.fuse(function)(x, y), function(x, y))


@pytest.mark.parametrize(("scale", "size"), [(2.0**-24, 2.0**12), (2.0**18, 2.0**-12)])
def test_a_scaled_loss_stays_out_of_float16_weights(triton_target, scale, size):
    target = torch.randn(40, 16) * size
    tensors = [torch.randn(length, 16).half() for length in (40, 70, 70)]
    thresholds.apply(None, "attention")

    def loss(*tensors):
        return (plain(*tensors) * target).sum() * scale

    found = _results(lazyops.fuse(loss), tensors, torch.ones(()))[3]
    assert_accurate(found, _results(loss, map(widened, tensors), torch.ones(()))[3], torch.float16)


def test_one_query_with_no_batch(triton_target):
    q, k, v = (torch.randn(shape, dtype=HALF) for shape in ((32,), (100, 32), (100, 32)))
    _compare(lambda q, k, v: (k @ q / 4).softmax(0) @ v, q, k, v)


def test_so_few_keys_that_their_sums_are_unrolled(triton_target):
    thresholds.apply(None, "attention")
    tensors, cotangent = torch.randn(3, 3, 16, 16).to(HALF), torch.randn(3, 16, 16).to(HALF)
    exact = _results(causal, map(widened, tensors), cotangent)
    for found, truth in zip(_results(lazyops.fuse(causal), tensors, cotangent), exact, strict=True):
        assert_accurate(found, truth, HALF)


def test_a_mask_within_a_table(target):
    thresholds.apply(None, "attention")

    def function(q, k, v):
        return (q.where(q > 0, 0) @ k.tril().T).tril() @ v

    tensors, cotangent = [torch.randn(length, 32) for length in (40, 72, 72)], torch.randn(40, 32)
    exact = _results(function, map(widened, tensors), cotangent)
    for found, truth in zip(_results(lazyops.fuse(function), tensors, cotangent), exact, strict=True):
        assert_accurate(found, truth, torch.float32)


def test_linear_attention_with_a_choice_in_its_table(triton_target):
    def function(q, k, v):
        scores = ((F.elu(q) + 1) @ (F.elu(k) + 1).T).tril()
        return scores @ v / scores.sum(-1, keepdim=True)

    _compare(function, *(torch.randn(length, 32) for length in (40, 72, 72)))


def test_a_huge_best_score_cancels_against_a_written_maximum(triton_target):
    thresholds.apply(None, "attention")
    function = lazyops.fuse(lambda q, k, v: WEIGHTS["subtracted"](q @ k.T * 1e12, v, None))
    tensors = [torch.randn(length, 32) for length in (40, 72, 72)]
    assert all(x.isfinite().all() for x in _results(function, tensors, torch.ones(40, 32)))


@pytest.mark.parametrize("name", ["softmax", "subtracted"])
def test_each_layer_of_a_deep_stack_takes_one_pass(programs, name):
    def stack(x, w):
        for _ in range(6):
            x = x + WEIGHTS[name](x @ w @ x.mT / 8, x, None)
        return x

    result = lazyops.fuse(stack)(*_large((4, 2048, 64), (64, 64)))
    result.backward(torch.empty_like(result))
    assert sum(kernel.name == "attention" for program in programs for kernel in program.kernels) == 6 * 3


@pytest.mark.parametrize("width", [20, 80])
def test_huge_scores_cancel_against_the_shift_of_another_kind_of_kernel(target, width):
    thresholds.apply(None, "attention", "quick_dots")

    def function(x, y):
        return (x @ y.T).logsumexp(1)

    tensors, cotangent = [1e6 * torch.randn(200, width), torch.randn(190, width)], torch.randn(200)
    leaves = [x.clone().requires_grad_() for x in tensors]
    forward, backward = lazyops.fuse(function).explain(*leaves, backward=True).split("backward pass")
    assert target[0] == "torch" or ("Attention:" in backward and "Attention:" not in forward)
    exact = _results(function, map(widened, tensors), cotangent)
    for found, truth in zip(_results(lazyops.fuse(function), tensors, cotangent), exact, strict=True):
        assert_accurate(found, truth, torch.float32)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_large_factor_stays_out_of_float16_weights(any_backend, is_first):
    def function(scores, v):
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        total = weights.sum(-1, keepdim=True)
        return (weights * 1e5 / total if is_first else weights / total * 1e5).to(v.dtype) @ v

    q, k, v = torch.randn(40, 16) / 8, torch.randn(70, 16), torch.randn(70, 16).half() / 64
    found = lazyops.fuse(lambda q, k, v: function(q @ k.T, v))(q, k, v)
    assert_accurate(found, function((q @ k.T).double(), v.double()), v.dtype)


def test_rotated_queries_and_keys_are_stored_first(triton_target):
    def function(q, k, v, cos, sin):
        q, k = (x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin for x in (q, k))
        return causal(q, k, v)

    angles = torch.randn(150, 16)
    tensors = [x.to(HALF) for x in (*torch.randn(3, 150, 16), angles.cos(), angles.sin())]
    _compare(function, *tensors)
    assert lazyops.fuse(function).explain(*tensors).count("Store an operand") == 2
