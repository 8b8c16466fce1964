"""The kernels of scatters over pairs: copies of the table, threads, strips and skipped tiles."""

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.emit.triton import triton_module
from lazyops._codegen.runtime.cpu import c_threads
from lazyops._codegen.schedule import local
from lazyops._codegen.schedule.gpu import scatter
from lazyops._evaluation import inspection
from tests import thresholds
from tests.compiler.test_compile_for_gpu import compiled_module
from tests.oracle import assert_accurate, assert_same, kernels

in_c = pytest.mark.parametrize("target", [("c", "cpu")], indirect=True)


def distances(x, y):
    return LazyTensor(x)[:, None].dist(y)


def c_kernels(expression):
    setting = inspection.plans.Setting.of(torch.device("cpu"), "c")
    return setting.compiler().generate(inspection.formula_of([expression._node])).program.kernels


@in_c
def test_any_number_of_threads_gives_the_same_bits(target):
    x, before, results = torch.rand(1500, 3).double(), torch.get_num_threads(), []
    d = distances(x, x).flatten()
    sums = LazyTensor(x.new_zeros(7)).index_add(0, (d * 4).long(), (d * 40).sin(), lazy=True)
    try:
        for threads in (1, 2, 5, 5):
            torch.set_num_threads(threads)
            results.append(sums.materialize())
    finally:
        torch.set_num_threads(before)
    assert all(map(results[0].equal, results))
    d = (x[:, None] - x).norm(dim=-1).flatten()
    exact, scale = (
        x.new_zeros(7).index_add(0, (d * 4).long(), t) for t in ((d * 40).sin(), (d * 40).sin().abs())
    )
    assert_accurate(results[0], exact, torch.float64, scale)
    assert max(c_threads._useful_threads(each) for each in c_kernels(sums) if each.task.scatters) >= 8


def test_rows_with_places_of_their_own_need_no_copies():
    d = distances(*torch.empty(2, 5000, 3))
    by_rows = LazyTensor(torch.empty(5000, 8)).scatter_add(1, d.long(), d, lazy=True)
    (kernel,) = (each for each in c_kernels(by_rows) if each.task.scatters)
    assert kernel.programs // kernel.group == 5000 and kernel.task.targets[0].buffer.shape == (5000, 8)


@in_c
def test_copies_are_cleared_for_each_strip(target, monkeypatch):
    thresholds.apply(monkeypatch, "strips", "copies")
    x = torch.randint(4, (300, 40)).float()
    counts = LazyTensor(x).matmul(x.T, lazy=True).histc(9, 50, 140, lazy=True)
    assert "strips" in counts.explain() and "clear" in kernels(counts)
    assert_same(counts, (x @ x.T).histc(9, 50, 140))


@in_c
def test_all_passes_of_a_median_see_the_same_bits(target):
    for width in (3, 40):
        d = distances(*torch.randn(2, 301, width))
        median = d.median()
        assert (d < median).sum() <= 301**2 // 2 < (d <= median).sum()


def radial_histograms(x, y):
    """Two of one set of pairs, which share a kernel, and one of another."""
    r = x[:, None] - x
    d = (r - r.round()).square().sum(-1)
    bins, weights = (d * 512).long().clamp(max=7).flatten(), torch.where(d < 2**-6, d, 0).flatten()
    other = (x[:, None] - y).square().sum(-1).histc(8, 0, 2**-6)
    return d.histc(8, 0, 2**-6), x.new_zeros(8).index_add(0, bins, weights), other


def test_a_bounded_range_skips_far_tiles(target, monkeypatch):
    thresholds.apply(monkeypatch, "local", "copies")
    thresholds.force(local.Limits, leaf_terms=16)
    x, y = torch.randint(64, (2, 140, 2)) / 64
    fused = lazyops.fuse(radial_histograms)
    assert_same(torch.cat(fused(x, y)), torch.cat(radial_histograms(x, y)))
    assert fused.explain(x, y).count("whose terms change nothing") == 2 * (target[0] != "torch")


def zeros(*shape, dtype=torch.float32):
    return LazyTensor(torch.zeros(shape, dtype=dtype))


@pytest.mark.parametrize(
    ("formula", "tables"),
    [
        (lambda d, k: d.histc(100, 0, 1), [(100, torch.int32)]),
        (lambda d, k: d.histc(8192, 0, 1), [(8192, torch.int32)]),
        (lambda d, k: zeros(50).index_add(0, k.flatten(), d.flatten()), [(50, torch.float64)]),
        (lambda d, k: zeros(20_000, 8).scatter_add(1, k, d), [(8, torch.float64)]),
        (lambda d, k: zeros(9).scatter_reduce(0, k.flatten(), d.flatten(), "amax"), [(36, torch.int32)]),
        (lambda d, k: LazyTensor(torch.empty(2**24)).histc(10, 0, 1), [(10, torch.int32)]),
        (lambda d, k: d.histc(8193, 0, 1), []),
    ],
)
def test_a_program_has_a_table_of_its_own_if_that_fits(programs, formula, tables):
    thresholds.apply(None, "never_local")
    d = distances(*torch.empty(2, 20_000, 3))
    formula(d, (d * 8).long())
    (kernel,) = (each for program in programs for each in program.kernels if each.task.scatters)
    assert [(x.places, x.dtype) for x in getattr(kernel, "tables", ())] == tables
    assert tables or kernel.task.targets[0].buffer.name == "copies"
    assert compiled_module(triton_module.emit(programs[-1]))


def test_a_medians_passes_compile_for_a_gpu(programs):
    distances(*torch.empty(2, 100_000, 3)).median()
    assert sum(kernel.task.scatters for kernel in programs[0].kernels) == 2
    assert compiled_module(triton_module.emit(programs[0]))


def test_no_program_has_more_terms_than_its_counts_can_hold(programs):
    thresholds.apply(None, "never_local")
    x = LazyTensor(torch.empty(10**7))
    i = LazyTensor(torch.empty(10**7, dtype=torch.int64))
    zeros(8, dtype=torch.int64).index_add(
        0, (x[:, None] - x).long().flatten(), (i[:, None] == i).long().flatten()
    )
    (kernel,) = (each for program in programs for each in program.kernels if each.task.scatters)
    assert kernel.tables[0].dtype is torch.int32 and 10**14 / kernel.programs < 2**31


@pytest.mark.parametrize("mask", [lambda i, j: i < j, lambda i, j: i // 90 == j // 90])
def test_a_private_table_goes_with_skipped_tiles(triton_target, monkeypatch, mask):
    thresholds.apply(monkeypatch, "binning", "skipping", "never_local")

    def counts(x, i):
        d = (x[:, None] - x).square().sum(2)
        return x.new_zeros(13).index_add(
            0, (d / 8).long().flatten(), d.where(mask(i[:, None], i), 0).flatten()
        )

    x, i = torch.randint(8, (600, 2)).float(), torch.arange(600)
    assert "result. It skips the tiles" in lazyops.fuse(counts).explain(x, i)
    assert_same(lazyops.fuse(counts)(x, i), counts(x, i))


@pytest.mark.gpu
@pytest.mark.parametrize("bins", [1, 7, 100, 5000, 20_000])
def test_many_programs_count_each_pair_once(bins):
    x, y = torch.randint(64, (2, 6001, 2), device="cuda") / 8
    d, exact = LazyTensor(x)[:, None].sqdist(y), (x[:, None] - y).square().sum(2)
    index, places = (d * 64).long() % bins, (exact * 64).long() % bins
    assert_same(index.flatten().bincount(), places.flatten().bincount())
    assert_same(
        index.flatten().bincount(d.flatten().double()), places.flatten().bincount(exact.flatten().double())
    )
    assert_same(d.median(), exact.median())


def test_a_table_in_shared_memory_takes_many_terms_for_each_place(triton_target):
    thresholds.force(scatter.Limits, min_terms=0)
    for count, name in ((1500, "scatter"), (1700, "binning")):
        x = torch.randint(100, (count,)).float()
        counts = LazyTensor(x).histc(100, 0, 100, lazy=True)
        assert name in kernels(counts)
        assert_same(counts, x.histc(100, 0, 100))


@in_c
def test_a_long_function_keeps_each_group_to_its_own_copy(target):
    def gradient(q, table, wrap):
        def attend(q, table):
            i = torch.arange(q.shape[1])
            bias = torch.nn.functional.embedding((i[:, None] - i).clamp(-9, 9) + 9, table)
            return (q @ q.mT + bias.movedim(2, 0)).softmax(2) @ q

        return torch.autograd.grad(wrap(attend)(q, table).sin().sum(), table)

    q, table = torch.randn(4, 512, 16).double() / 2, torch.randn(19, 4).double().requires_grad_()
    torch.testing.assert_close(gradient(q, table, lazyops.fuse), gradient(q, table, lambda f: f))


def test_the_ties_of_a_median_are_not_sought_on_the_tensor_cores(programs):
    """Their approximate scores would equal no key, and the gradient would be zero."""
    x, y = (torch.empty(50_000, 64, requires_grad=True) for _ in "xy")
    lazyops.fuse(lambda x, y: (x @ y.T).median())(x, y).backward()
    names = [kernel.name for kernel in programs[-1].kernels]
    assert len(programs) == 2 and not any(name.startswith("matrix") for name in names)
