"""What is particular to the C backend: its schedules, its source, its threads and its compiler."""

import ctypes
import itertools
import math
import os
import re
import shutil
import signal
import subprocess
import threading

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.runtime.cpu import c_compiler, c_threads
from lazyops._codegen.schedule.cpu import panels
from lazyops._evaluation import plans
from tests import thresholds
from tests.campaign.random_expressions import random_case
from tests.gradients.test_gradients import check_gradients, distances
from tests.oracle import assert_accurate, assert_same, check, evaluated, kernels
from tests.processes import output_of, run_python, start_python


def gaussian(x, y, v):
    return (-distances(x, y) / x.shape[-1]).exp() @ v


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("rows", "columns", "length"), [(16, 16, 17), (17, 33, 300), (47, 18, 20), (130, 65, 70)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.half, torch.int32])
def test_products_at_the_edges_of_panels(monkeypatch, empty_cache, rows, columns, length, dtype):
    thresholds.force(panels.Limits, rows_bytes=0, min_strips=4)
    a, b = (
        torch.randint(-9, 9, (length, rows)).to(dtype).T[:, None],
        torch.randint(-9, 9, (columns, length)).to(dtype),
    )
    product = (LazyTensor(a) + b).max(2, lazy=True)
    assert "product" in kernels(product)
    assert_same(product, (a + b).amax(2))


@pytest.mark.parametrize(
    ("rows", "columns", "length", "dtype"),
    [(70, 100, 300, torch.float32), (101, 11, 1100, torch.bfloat16), (67, 5, 23, torch.float64)],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_sums_of_products_in_every_orientation(rows, columns, length, dtype, rank):
    thresholds.force(thresholds.Forced, schedules=("product",), rank=rank)
    thresholds.force(panels.Limits, rows_bytes=0, min_strips=4)
    a, b = (torch.randint(-3, 4, shape).to(dtype) for shape in ((2, rows, length), (length, columns)))
    for left, right in ((a, b), (a.mT.contiguous().mT, b.T.contiguous().T)):
        wide = torch.promote_types(dtype, torch.float32)
        product = (LazyTensor(left).to(wide)[..., None] * LazyTensor(right).to(wide)).sum(2, lazy=True)
        assert "product" in kernels(product)
        assert_same(product, (a.double() @ b.double()).to(wide))


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize("columns", [31, 48, 49, 64, 131, 513])
def test_panels_of_every_width(monkeypatch, empty_cache, capability, columns):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    a, b, c, d = (torch.randint(-3, 4, shape).float() for shape in [(23, 1, 40), (columns, 40)] * 2)
    for formula in (
        lambda a, b, c, d: (a * b).sum(2),
        lambda a, b, c, d: (a + b).amin(2),
        lambda a, b, c, d: (a * b).sum(2) * (c * d).sum(2),
    ):
        assert_same(lazyops.fuse(formula)(a, b, c, d), formula(a, b, c, d))


def test_a_product_takes_the_axes_that_lie_innermost():
    x, w = torch.randn(20, 70, 70), torch.randn(20, 18, 1, 1)
    product = (LazyTensor(x)[:, None] * w).sum(0, lazy=True)
    assert kernels(product)[-1] == "product" and "x_packed" not in product.source("c")
    assert_accurate(product, torch.einsum("kij,kh->hij", x.double(), w[..., 0, 0].double()), torch.float32)


def test_a_costly_operand_of_transposed_rows():
    check(lambda x, y: (x.exp()[:, :, None] * y[:, None]).sum(0), torch.randn(90, 50), torch.randn(90, 40))


@pytest.mark.parametrize("length", [8, 9, 15, 17, 31, 65, 263])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_lanes_that_reach_back_count_each_term_once(low_thresholds, length, dtype):
    def formula(x, kept):
        s = torch.where(kept & (x < 3), (x * x - x).abs() - 2 * x, -1)
        return s, s.sum(0), s.sum(1), s.argmax(0), s.argmax(1), (s > 0).sum(1), (s > 11).any(1)

    x, kept = torch.randint(-3, 4, (length, length + 2)).to(dtype), torch.rand(length + 2) < 0.7
    for position, expected in enumerate(formula(x.double(), kept)):
        actual = formula(LazyTensor(x), LazyTensor(kept))[position]
        assert_same(actual, expected.to(dtype) if expected.is_floating_point() else expected)


def test_a_short_axis_shares_the_work_on_a_pair():
    def formula(w, x, y):
        return w * ((x - y).tanh() + 1).log1p()

    tensors = torch.randn(5, 1, 1), torch.randn(40, 1), torch.randn(70)
    kernel = formula(*map(LazyTensor, tensors)).source("c").partition("static void")[2]
    assert kernel.count("tanh_f32(") == 1 and len(re.findall(r"^ +out\[", kernel, re.MULTILINE)) == 5
    check(formula, *tensors)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_float64_angles_of_any_size_in_lanes(name):
    sizes = torch.logspace(-5, 25, 203, dtype=torch.float64)
    x = torch.cat(
        [sizes, -sizes, torch.arange(99).double() * (torch.pi / 2), torch.tensor([0, torch.inf, torch.nan])]
    )
    expected = torch.tensor(
        [getattr(math, name)(2 * x) if math.isfinite(x) else math.nan for x in x.tolist()], dtype=x.dtype
    )
    actual = getattr(2 * LazyTensor(x), name)()
    assert f"= near_{name}_f64(" in actual.source("c")
    torch.testing.assert_close(evaluated(actual), expected, rtol=2**-51, atol=0, equal_nan=True)


def test_stored_pairs_with_a_short_last_axis():
    def formula(x, y, w):
        s = (x[:, None, :, None] * y[None, :, None]).sum(-1).tanh()
        return s.amax(-1).softmax(1) @ w, s.square().sum((0, 2, 3))

    thresholds.force(thresholds.contractions.Limits, min_cpu_work=0)
    thresholds.force(thresholds.Forced, schedules=("tables",))
    x, y, w = torch.randn(40, 3, 20) / 4, torch.randn(33, 2, 20), torch.randn(3, 4)
    for actual, exact in zip(
        lazyops.fuse(formula)(x, y, w), formula(x.double(), y.double(), w.double()), strict=True
    ):
        assert_accurate(actual, exact, torch.float32)


def test_distant_rows_are_asked_for_early():
    x = torch.randn(1500, 600)[:, :400]
    assert "prefetch" in LazyTensor(x).sum(0, lazy=True).source("c")
    check(lambda x: x.sum(0), x)


def test_operands_that_every_row_would_gather_are_packed():
    x, y, order = torch.randn(2, 40, 5), torch.randn(2, 50, 5), torch.randperm(50)
    assert kernels(LazyTensor(x)[:, :, None].sqdist(y[:, None])) == ["pack", "elementwise"]
    check(lambda x, y: (x[:, :, None, 0] - y[:, None, order, 1]) * y[:, None, :, 4], x, y)


@pytest.mark.parametrize("width", [3, 24])
@pytest.mark.parametrize("columns", [8, 11, 15])
def test_a_few_columns_share_each_weight(monkeypatch, width, columns):
    thresholds.apply(monkeypatch, "never_local")
    x, v = torch.empty(6000, width), torch.empty(6000, columns)
    source = (-distances(LazyTensor(x), LazyTensor(x))).exp().matmul(v, lazy=True).source(target="c")
    assert len(re.findall(r"^ +out\[", source, re.MULTILINE)) == columns and "last_column" not in source


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: (a + b).amax(2),
        lambda a, b: (a + b).amin(2),
        lambda a, b: (a * b - a * a).amax(2),
        lambda a, b: (a - b).abs().amin(2),
    ],
)
def test_a_product_finds_every_nan_whatever_its_operands_hold(formula):
    specials = [0.0, torch.nan, torch.inf, -torch.inf, 3e38, -3e38]
    for first, second in itertools.product(specials, repeat=2):
        a, b = torch.randn(20, 1, 30), torch.randn(17, 30)
        a[3, 0, 7], b[5, 7] = first, second
        assert_same(formula(LazyTensor(a), b), formula(a, b))


@pytest.mark.parametrize("terms", [16, 19, 301])
def test_reductions_over_long_vectors_take_a_register_tile(small_budget, terms):
    x, y, v = torch.randn(37, 24), torch.randn(terms, 24), torch.rand(terms)
    assert kernels(distances(LazyTensor(x), LazyTensor(y)).logsumexp(1, lazy=True)) == ["pack", "product"]
    check(gaussian, x, y, v)
    check(lambda x, y: distances(x, y).argmin(1), x, y)
    check(lambda x, y: (-distances(x, y)).logsumexp(1), x, y)


def test_many_columns_share_weights_that_are_stored_in_strips():
    thresholds.apply(None, "strips")
    x, y, v = torch.randn(300, 20), torch.randn(200, 20), torch.rand(200, 18)
    result = (-distances(LazyTensor(x), LazyTensor(y))).exp().matmul(v, lazy=True)
    assert "table" in result.explain() and "strips" in result.explain()
    check(gaussian, x, y, v)
    check_gradients(gaussian, x, y, v)


def test_few_outputs_are_split_and_no_bit_depends_on_the_threads(threads):
    x, y, v = torch.randn(2, 3), torch.randn(500_000, 3), torch.rand(500_000)
    assert kernels((-distances(LazyTensor(x), LazyTensor(y))).exp().matmul(v, lazy=True)) == [
        "reduce",
        "merge",
    ]
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append((gaussian(LazyTensor(x), LazyTensor(y), v), LazyTensor(y).flatten().cumsum(0)))
        assert_same(results[-1], results[0])
    assert_accurate(results[0][0], gaussian(x.double(), y.double(), v.double()), torch.float32)


def test_threads_of_our_own_give_the_same(threads, monkeypatch):
    threads(3)
    x = LazyTensor(torch.rand(1000, 2000))
    pooled = x.exp().sum(1)
    monkeypatch.setattr(c_threads, "_IMPORTED_IN", None)
    assert_same(x.exp().sum(1), pooled)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_it_starts_no_threads_beside_those_of_torch_and_none_for_small_calls():
    run_python("""
        import os, torch, lazyops
        torch.set_num_threads(3)
        count = lambda: len(os.listdir("/proc/self/task"))
        small, large = (lazyops.LazyTensor(torch.empty(n, n)).exp() for n in (30, 2000))
        small.sum(1)
        alone = count()
        small.sum(1)
        assert count() == alone
        large.sum(1)
        assert count() == alone + 2
        torch.empty(2000, 2000).exp().sum(1)
        assert count() == alone + 2
    """)


def test_forked_workers_do_not_hang():
    run_python("""
        import signal, torch, lazyops
        signal.alarm(60)
        torch.set_num_threads(2)
        x = torch.rand(1000, 2000)
        total = lambda *_: lazyops.LazyTensor(x).exp().sum(1)
        expected = total()
        for start in (None, lambda worker: torch.set_num_threads(2)):
            loader = torch.utils.data.DataLoader(
                [0, 1], num_workers=1, collate_fn=total, worker_init_fn=start, multiprocessing_context="fork"
            )
            assert all(torch.equal(each, expected) for each in loader)
    """)


def test_a_long_call_lets_other_threads_run_and_can_be_interrupted():
    """Its 10^13 pairs would take hours, and only another thread can say that they have begun."""
    process = start_python("""
        import signal, threading, torch, lazyops
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
        def total(rows, terms):
            return (torch.rand(rows, 1) * lazyops.arange(terms)).sin().sum(1)
        total(100, 10**5)
        threading.Timer(1.5, lambda: print("running", flush=True)).start()
        try:
            total(10**4, 10**9)
        except KeyboardInterrupt:
            print(len(total(3, 5)))
    """)
    try:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert output_of(process) == "3"
    finally:
        process.kill()


def test_calls_from_several_threads_overlap_safely():
    xs, results = [torch.full((300, 3000), float(k)) for k in range(4)], {}

    def work(k):
        results[k] = [LazyTensor(xs[k]).sum() for _ in range(20)]

    workers = [threading.Thread(target=work, args=[k]) for k in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, workers))
    assert all(total == 900_000 * k for k in range(4) for total in results[k])


@pytest.mark.parametrize(
    ("name", "reason"), [("no-such-compiler", "no C compiler was found"), ("false", "failed"), ("'", "CC is")]
)
def test_without_a_working_compiler_one_warning_says_why(name, reason):
    script = f"""
        import warnings, torch, lazyops
        x = lazyops.LazyTensor(torch.ones(50))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert x.sum() == 50 and x.max() == 1 and x.explain().startswith("backend: torch")
            assert "#pragma omp simd" in x.sum(lazy=True).source("c")
        assert len(caught) == 1 and {reason!r} in str(caught[0].message), caught
    """
    run_python(script, CC=name)


def forget():
    c_compiler._found.cache_clear()
    plans.plan_for.cache_clear()


def test_the_cache_tells_compilers_and_processors_apart(monkeypatch, empty_cache, tmp_path):
    def compiles():
        forget()
        assert LazyTensor(torch.ones(50)).sum() == 50
        return lazyops.cache_info().compiles

    # No shell sees this name.
    wrapper = tmp_path / "a compiler; $(false)"
    wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("cc")} "$@"\n')
    wrapper.chmod(0o700)
    with monkeypatch.context() as patch:
        assert compiles() == compiles() == 1
        patch.setenv("CC", f"'{wrapper}' -g0")
        assert compiles() == compiles() == 2
        patch.setattr(c_compiler, "cpu_features", lambda: "another processor")
        assert compiles() == 3
    assert compiles() == 3


def test_it_refuses_other_devices():
    with lazyops.options(backend="c"), pytest.raises(lazyops.DeviceError, match="runs on the CPU"):
        LazyTensor(torch.ones(3, device="meta")).explain()


def pasted(source):
    return c_compiler.Library(c_compiler.find().build(source))


def pointers(*tensors):
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


@pytest.mark.parametrize(("width", "radius"), [(20, 150), (2, 3)])
def test_the_source_runs_when_pasted_into_a_file(monkeypatch, width, radius):
    thresholds.apply(monkeypatch, *["local"] * (width == 2))
    x, y = torch.randint(0, 9, (40, width)).float(), torch.randint(0, 9, (900, width)).float()
    d2, exact = distances(LazyTensor(x), LazyTensor(y)), distances(x, y)
    library, out = pasted((d2 * 2.0).topk(3, 1, lazy=True).values.source("c")), torch.empty(40, 3)
    library.symbols.run(*pointers(x, y), ctypes.c_float(0.5), *pointers(out))
    assert_same(out, (exact / 2).topk(3, 1).values)

    library, found, rows = (
        pasted((d2 < 1.0).source("c", nonzero=True)),
        ctypes.POINTER(ctypes.c_int64)(),
        ctypes.c_int64(),
    )
    library.symbols.run(*pointers(x, y), ctypes.c_float(radius), ctypes.byref(found), ctypes.byref(rows))
    assert_same(torch.tensor(found[: 2 * rows.value]).view(2, -1).T, (exact < radius).nonzero())


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_source_compiles_without_warnings(compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    for seed in range(25):
        command = [
            compiler,
            "-std=c11",
            "-fopenmp-simd",
            "-Wall",
            "-Werror",
            "-Wno-unused-function",
            "-fsyntax-only",
            "-x",
            "c",
            "-",
        ]
        subprocess.run(command, input=random_case(seed).expression().source("c"), text=True, check=True)


@pytest.mark.skipif("avx2" not in c_compiler.cpu_features(), reason="reads x86 assembly")
def test_the_inner_loops_are_vector_code():
    def instructions(expression):
        command = [*c_compiler.find().command, "-S", "-x", "c", "-", "-o", "-"]
        code = subprocess.run(command, input=expression.source("c"), text=True, capture_output=True).stdout
        assert not re.search(r"call\w*\s+(exp|log)", code)
        return set(re.findall(r"(v\w+ps)\s.*%[yz]mm", code))

    x, wide = LazyTensor(torch.empty(500, 3)), LazyTensor(torch.empty(500, 50))
    assert any(
        name.startswith("vfmadd") for name in instructions(distances(x, x).log1p().logsumexp(1, lazy=True))
    )
    assert "vmaxps" in instructions((wide[:, None] + wide).max(2, lazy=True))
    groups, halves = LazyTensor(torch.empty(500, dtype=torch.int64)), x.bfloat16()
    d2 = distances(halves, halves).float()
    masked = torch.where((groups[:, None] != groups) & (d2 < 2) & (x[:, :1] > 0), d2.sqrt(), 0)
    assert "vsqrtps" in instructions(masked.sum(1, lazy=True))
