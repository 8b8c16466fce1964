import random
from unittest import mock

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen import ir
from lazyops._codegen.emit.triton import triton_module
from lazyops._codegen.ir.tasks import size_in_bytes
from lazyops._codegen.schedule.gpu import windows
from lazyops._codegen.transform import accuracy
from lazyops._evaluation import overlaps
from tests import thresholds
from tests.oracle import assert_accurate, assert_same, check, kernels


@pytest.fixture
def small_windows(monkeypatch, empty_cache):
    thresholds.apply(monkeypatch, "small_windows")
    monkeypatch.setattr(windows, "_in_runs", in_runs := mock.Mock(wraps=windows._in_runs))
    yield
    lazyops.cache_clear()
    assert in_runs.called


def strided(shape, strides, make=torch.randn):
    return make(1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))).as_strided(shape, strides)


def names(program):
    return [kernel.name for kernel in program.kernels]


FORMULAS = {
    "correlation": lambda w, v: (w * v).sum(-1),
    "convolution": lambda w, v: (w.flip(-1) * v).sum(-1),
    "max-plus": lambda w, v: (w + v).amax(-1),
    "nearest": lambda w, v: (w - v).abs().argmin(-1),
    "distance": lambda w, v: ((w - v) ** 2).sum(-1).sqrt() + 1,
    "logsumexp": lambda w, v: (w * v).logsumexp(-1),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas(triton_target, small_windows, sanitized, name):
    check(lambda s, v: FORMULAS[name](s.unfold(0, 19, 1), v), torch.randn(118), torch.randn(19))


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_take_the_schedule(programs, name):
    FORMULAS[name](LazyTensor(torch.empty(10**5)).unfold(0, 1000, 1), torch.empty(1000))
    assert names(programs[0])[0] == "windows"


@pytest.mark.parametrize("seed", range(8))
def test_random_strides(triton_target, small_windows, sanitized, seed):
    rng = random.Random(seed)
    batch, rows, length, step = (
        rng.randint(16, 20),
        rng.randint(6, 8),
        rng.randint(17, 40),
        rng.choice([1, 2, 20]),
    )
    a = strided((batch, rows, length), (rng.choice([0, 1, 3]), step * rng.randint(1, 2), step))
    b = strided((batch, length, rng.randint(1, 2)), (1, rng.randint(1, 3), 1))
    assert kernels(LazyTensor(a).matmul(b, lazy=True))[0] == "windows"
    check(lambda a, b: a @ b, a, b)


@pytest.mark.parametrize("name", ["correlation", "nearest"])
def test_few_long_windows_spread_their_terms_over_the_lanes(triton_target, small_windows, sanitized, name):
    check(lambda s, v: FORMULAS[name](s.unfold(0, 1100, 1), v), torch.randn(1103), torch.randn(1100))


def test_a_split_sum_in_two_levels(triton_target, small_windows, monkeypatch):
    thresholds.force(accuracy.Limits, steps=9)
    s, v = torch.randn(165), torch.randn(70)
    assert kernels(LazyTensor(s).unfold(0, 70, 1).matmul(v, lazy=True)) == ["windows", "merge"]
    check(lambda s, v: s.unfold(0, 70, 1) @ v, s, v)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int16])
def test_dtypes(triton_target, small_windows, dtype):
    s, v = ((torch.randn(n) * 5).to(dtype) for n in (115, 18))
    expected = (s.double().unfold(0, 18, 1) * v.double()).sum(1)
    expected = expected if dtype.is_floating_point else expected.to(dtype)
    assert_accurate(LazyTensor(s).unfold(0, 18, 1) @ v, expected, dtype)


def test_the_first_of_equal_terms_wins(triton_target, small_windows):
    s = torch.randint(3, (120,))
    assert_same(LazyTensor(s).unfold(0, 22, 1).argmax(1), s.unfold(0, 22, 1).argmax(1))


def test_a_padded_signal(triton_target, small_windows, sanitized):
    def padded(s, v):
        return torch.cat([v[:8], s]).unfold(0, 17, 1) @ v

    check(padded, torch.randn(105), torch.randn(17))


def check_gradients(formula, *tensors):
    def gradients(wrap, leaves):
        leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        result = formula(*map(wrap, leaves))
        weights = torch.arange(result.numel()).view(result.shape).cos()
        return torch.autograd.grad(result, leaves, weights.to(result.dtype))

    expected = gradients(torch.as_tensor, [tensor.double() for tensor in tensors])
    for actual, exact in zip(gradients(LazyTensor, tensors), expected, strict=True):
        assert_accurate(actual, exact, torch.float32)


@pytest.mark.parametrize("flips", [(), (0,), (1,)])
def test_the_gradient_of_windows(triton_target, small_windows, sanitized, flips):
    check_gradients(lambda s, v: s.unfold(0, 18, 1).flip(flips) @ v, torch.randn(300), torch.randn(18))


def test_the_gradient_of_windows_with_columns(triton_target, small_windows, sanitized):
    check_gradients(lambda s, v: s.unfold(0, 17, 1) @ v, torch.randn(120), torch.randn(51).view(17, 3))


@pytest.mark.parametrize("seed", range(10))
def test_the_gradient_of_any_strides_reaches_their_memory(target, monkeypatch, seed):
    monkeypatch.setattr(overlaps, "MIN_ELEMENTS", 0)
    monkeypatch.setattr(overlaps, "MIN_REPEATS", 1.01)
    rng = random.Random(seed)
    shape = [rng.randint(2, 9) for _ in range(rng.randint(2, 3))]
    strides = rng.sample([1, rng.randint(0, 5), rng.randint(2, 5)][: len(shape)], len(shape))
    memory, weights = torch.randn(150, requires_grad=True), torch.randn(shape)
    view = memory.as_strided(shape, strides, rng.randint(0, 9))
    (actual,) = torch.autograd.grad((LazyTensor(view) * weights).sum(), memory)
    torch.testing.assert_close(actual, *torch.autograd.grad(view, memory, weights))


def test_the_gradient_of_windows_far_apart_needs_no_scatter(programs):
    s = torch.empty(10**6, requires_grad=True)
    (LazyTensor(s).unfold(0, 1024, 256) @ torch.empty(1024)).sum().backward()
    assert names(programs[1]) == ["elementwise"]


def test_an_infinite_weight_reaches_only_its_own_windows(triton_target, small_windows):
    s, v = torch.zeros(300, requires_grad=True), torch.ones(18)
    v[5] = torch.inf
    (ours,), (torchs,) = (
        torch.autograd.grad(x.unfold(0, 18, 1) @ v, s, torch.ones(283)) for x in (LazyTensor(s), s)
    )
    assert_same(ours, torchs)


def twice_unfolded(s, t, rows, length):
    return s.unfold(0, length, 1).unfold(0, rows, 1).mT @ t.unfold(0, length, 1)[..., None]


def test_the_gradient_of_windows_of_windows(triton_target, small_windows, sanitized):
    s, t = torch.randn(18 + 17 + 80 - 2), torch.randn(18 + 80 - 1)
    check_gradients(lambda s, t: twice_unfolded(s, t, 17, 80), s, t)


@pytest.mark.parametrize("is_lazy", [True, False])
def test_both_passes_of_huge_windows_store_little(programs, is_lazy):
    s, t = (torch.empty(n, requires_grad=True) for n in (101_098, 100_999))
    if is_lazy:
        result = twice_unfolded(LazyTensor(s), LazyTensor(t), 100, 100_000)
    else:
        result = (
            LazyTensor(s.as_strided((1000, 100, 100_000), (1, 1, 1))) @ t.unfold(0, 100_000, 1)[..., None]
        )
    result.sum().backward()
    assert [names(program).count("windows") for program in programs] == [1, 2]
    assert all(sum(map(size_in_bytes, program.temporaries())) < 60 * 2**20 for program in programs)


def test_a_block_loads_each_diagonal_once(programs):
    LazyTensor(strided((1000, 100, 10**5), (1, 1, 1))) @ strided((1000, 10**5, 1), (1, 1, 1))
    (strip, run), task = windows.Limits.blocks[0], programs[0].kernels[0].task
    loads = [node for node in ir.walk(task.values) if isinstance(node, ir.Load)]
    assert len(loads) == (strip + run - 1) + run + (strip + 1)  # the last are for the terms that are left


def test_new_lengths_keep_the_kernel(programs):
    for batch, rows, length in [(1000, 100, 10**5), (777, 131, 123_457)]:
        LazyTensor(strided((batch, rows, length), (1, 1, 1))) @ strided((batch, length, 1), (1, 1, 1))
    first, second = map(triton_module.emit, programs)
    assert (first.functions, first.definitions) == (second.functions, second.definitions)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("hop", [1, 40])
def test_a_product_of_windows_packs_neither(programs, dtype, hop):
    a = strided((2048, 256), (hop, 1), lambda length: torch.empty(length, dtype=dtype))
    LazyTensor(a) @ a.T
    assert "pack" not in names(programs[0])


def test_what_does_not_overlap_is_left_to_other_schedules(programs):
    s = LazyTensor(torch.empty(2**22))
    s.unfold(0, 2048, 2048) @ torch.empty(2048, 8)
    s.unfold(0, 2048, 512) @ torch.empty(2048)
    s[:1000].unfold(0, 100, 1) @ torch.empty(100)
    assert not any("windows" in names(program) for program in programs)


@pytest.mark.parametrize("length", [40, 10**6])
def test_both_passes_compile_for_a_gpu(programs, monkeypatch, length):
    internals = pytest.importorskip("lazyops._codegen.runtime.cuda.triton_internals")
    thresholds.force(windows.Limits, blocks=windows.Limits.blocks[-1:])
    s = torch.empty(10**6 + 20, requires_grad=True)
    (LazyTensor(s).unfold(0, length, 1) @ torch.empty(length)).square().sum().backward()
    for module in map(triton_module.emit, programs):
        functions = [each for each in module.functions if each.name == "windows"]
        (kernel,) = internals.compile_for_cuda(module.definitions, functions, 90)
        assert "fma.rn.f32" in kernel.asm["ptx"] and "tf32" not in kernel.asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "rows", "length"), [(1000, 100, 10**5), (1, 33, 10**7), (1, 10**5, 1001)])
def test_long_sums_are_accurate_and_repeat_their_bits(batch, rows, length):
    with torch.device("cuda"):
        a, b = (
            strided(shape, (1, 1, 1), torch.rand) for shape in ((batch, rows, length), (batch, length, 1))
        )
    result = LazyTensor(a) @ b
    assert_same(LazyTensor(a) @ b, result)
    assert_accurate(result[-1, -9:], a[-1, -9:].double() @ b[-1].double(), torch.float32)
