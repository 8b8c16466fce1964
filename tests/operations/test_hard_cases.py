"""Inputs that break systems of this kind."""

import gc
import math
import sys
import tracemalloc

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops.solvers import ConvergenceWarning, cg
from tests.oracle import assert_same, check
from tests.sampling import IS_THOROUGH

NAN, INF = math.nan, math.inf


def lazy(values, **keywords):
    return LazyTensor(torch.tensor(values, **keywords))


@pytest.mark.parametrize("length", [3, 100, 70_000])
def test_nan_wins(target, length):
    x = torch.arange(float(length))
    x[1], x[-1] = NAN, 3 if length == 3 else NAN
    x = LazyTensor(x)
    assert x.max(0).isnan() and x.min(0).isnan()
    assert x.argmax(0) == x.argmin(0) == 1


@pytest.mark.parametrize("length", [4, 3000, 300_000])
def test_the_lowest_index_wins_ties(target, length):
    x = torch.ones(length)
    x[[length // 3, length // 3 + 1, length - 2]] = 3
    assert LazyTensor(x).argmax(0) == (-LazyTensor(x)).argmin(0) == length // 3


@pytest.mark.parametrize("length", [3, 100, 70_000])
def test_padding_never_wins(target, length):
    worst = LazyTensor(torch.full((length,), -INF))
    assert tuple(worst.max_argmax(0)) == (-INF, 0)
    assert tuple((-worst).min_argmin(0)) == (INF, 0)
    assert LazyTensor(torch.full((length,), -(2**63))).argmax(0) == 0
    assert LazyTensor(torch.zeros(length)).exp().sum() == length


def test_infinity_pads_no_topk(target):
    assert lazy([1, INF, INF]).topk(2, largest=False).indices.tolist() == [0, 1]
    assert lazy([-INF, -INF, 1]).topk(2).indices.tolist() == [2, 0]
    with pytest.raises(lazyops.ShapeError, match=r"\(3,\)"):
        lazy([1.0, 2.0, 3.0]).topk(5)


@pytest.mark.parametrize("name", ["cummax", "cummin"])
def test_nan_in_a_scan(target, name):
    values, indices = getattr(lazy([1, NAN, 3]), name)(0)
    assert_same(values, torch.tensor([1, NAN, NAN]))
    assert indices.tolist() == [0, 1, 1]


def test_infinity_in_a_logsumexp(target):
    rows = lazy([[-INF, 0, 0], [-INF, -INF, -INF], [INF, INF, 3], [INF, -INF, NAN]])
    torch.testing.assert_close(rows.logsumexp(1), torch.tensor([math.log(2), -INF, INF, NAN]), equal_nan=True)
    assert rows[:, :0].logsumexp(1).tolist() == [-INF] * 4


def test_infinity_in_a_scan(target):
    torch.testing.assert_close(lazy([-INF, 0, 0]).logcumsumexp(0), torch.tensor([-INF, 0, math.log(2)]))
    assert_same(LazyTensor(torch.full((5000,), INF)).cumsum(0), torch.full((5000,), INF))


def test_no_unsafe_algebra(target):
    y = lazy([INF, NAN])
    assert_same(y - y, torch.tensor([NAN, NAN]))
    assert_same(0 * y, torch.tensor([NAN, NAN]))


def test_a_huge_or_tiny_factor_in_an_exponent(target):
    mask = torch.zeros(2, 17)
    mask[:, 0] = 1
    for formula in (
        lambda m: (m * torch.finfo(torch.float32).min).exp().sum(1),
        lambda m: (-m * 1e20 * 1e20).exp().sum(1),
        lambda m: (m.log() * 1e-30 * 1e-30).exp().sum(1),
        lambda m: (m * -INF).exp().sum(1),
        lambda m: (-(m + 1) / 0.0).exp().sum(1),
    ):
        check(formula, mask)


@pytest.mark.parametrize("lazily", [False, True])
def test_a_value_equals_its_own_extreme(target, lazily):
    x, y = LazyTensor(torch.randn(40, 1, 3)), torch.randn(50, 3)
    distances = x.sqdist(y)
    for value in (distances, distances.sqrt(), (-distances / 0.7).exp(), distances * 0.3 + y[:, 0]):
        for extreme in (value.min(1, True, lazy=lazily), value.max_argmax(1, True, lazy=lazily).values):
            assert (value == extreme).sum(1).eq(1).all()
            assert (value == extreme).materialize().sum(1).eq(1).all()


def test_a_flat_index_is_in_logical_order(target):
    assert (LazyTensor(torch.tensor([[1, 2], [0, 3]]).T) + 0.5).argmin() == 1
    assert (lazy([[1, 2], [0, 3]]).T + 0.5).argmin() == 1
    assert lazy([[1, 2, NAN], [NAN, 9, 9]]).argmax() == 2


def test_empty(target):
    assert_same(LazyTensor(torch.empty(0, dtype=torch.int32)).cumsum(0), torch.empty(0, dtype=torch.int64))
    assert LazyTensor(torch.empty(0, 3)).nonzero().shape == (0, 2)
    with pytest.raises(lazyops.ShapeError, match=r"\(0, 3\) is empty"):
        LazyTensor(torch.empty(0, 3)).max(0)


def test_a_reduced_axis_of_one(target):
    pairs = LazyTensor(torch.ones(3, 1, 1, 4)) + LazyTensor(torch.ones(1, 2, 1, 4))
    assert_same(pairs.max(3, lazy=True).sum(2), torch.full((3, 2), 2.0))


def test_a_batch_on_one_operand(target):
    p, x, y = lazy([[[1]], [[2]], [[3]]]), lazy([[[1], [2]]]), lazy([1, 2, 3])
    assert (p * (x + y)).sum(-1).tolist() == [[9, 12], [18, 24], [27, 36]]


def test_the_gradient_of_a_broadcast(target):
    u = torch.ones(2, 1, 2, requires_grad=True)
    (LazyTensor(u) * lazy([[[1], [2], [3]]])).sum().backward()
    assert_same(u.grad, torch.full((2, 1, 2), 6.0))


def test_a_distance_has_no_slope_at_zero(target):
    x = torch.tensor([[0.0, 0.0], [3.0, 4.0]], requires_grad=True)
    LazyTensor(x)[:, None].dist(x.detach()).sum().backward()
    torch.testing.assert_close(x.grad, torch.tensor([[-0.6, -0.8], [0.6, 0.8]]))


def test_one_tensor_twice_and_then_two(target):
    u, w, ones = lazy([[1.0], [2.0]]), lazy([[5.0], [7.0]]), torch.ones(2)
    assert ((u - u.T) @ ones).tolist() == [-1, 1]
    assert ((u - w.T) @ ones).tolist() == [-10, -8]


def test_strides_and_offsets(target):
    assert LazyTensor(torch.arange(16).view(4, 4)[::2, ::2]).max() == 10
    storage = torch.rand(1 + 32 * 64)
    for start in (0, 1):  # the aligned one first, so that its kernel is there to be wrongly reused
        check(lambda x: x.sum(1), storage[start : start + 32 * 64].view(32, 64))
        check(lambda x, start=start: x[start : start + 1024].exp(), storage)


def test_bools_accumulate_in_int64(target):
    assert_same(lazy([True] * 4).cumsum(0), torch.tensor([1, 2, 3, 4]))
    assert lazy([True] * 256).sum() == 256
    assert_same(lazy([True] * 256).any(), torch.tensor(True))


def test_many_bools_accumulate_exactly(target):
    # The interpreter takes a minute for the whole count, and float32 cannot hold the smaller one either.
    count = 2**24 + 1 if target == ("triton", "cpu") and not IS_THOROUGH else 2**26
    assert LazyTensor(torch.ones(count, dtype=torch.bool)).cumsum(0)[-1].item() == count


def test_long_sums(target):
    x = LazyTensor(torch.full((10**7,), 0.1))
    for total in (x.sum(), x.cumsum(0)[-1], x @ torch.ones(10**7)):
        assert total.item() == pytest.approx(1e6, rel=1e-5)


def test_a_float64_number_is_not_rounded(target):
    assert (LazyTensor(torch.ones(1, dtype=torch.float64)) * 0.1).materialize().item() == 0.1


def test_integer_division_floors(target):
    assert_same(lazy([-7, 7]) // 2, torch.tensor([-4, 3]))
    assert_same(lazy([-7, 7]) % 2, torch.tensor([1, 1]))


@pytest.mark.parametrize("width", [1, 64])
def test_distances_do_not_cancel(target, width):
    x, y = torch.zeros(40, 1, width), torch.zeros(40, width)
    x[..., 0], y[..., 0] = 100000, 100003
    assert_same(LazyTensor(x).sqdist(y).sqrt().min(1), torch.full((40,), 3.0))


@pytest.mark.large
def test_offsets_beyond_32_bits(target):
    x = torch.zeros(2**31 + 8, dtype=torch.uint8)
    x[-1] = 1
    assert LazyTensor(x).argmax() == 2147483655
    assert (LazyTensor(x) + 1).materialize()[-2:].tolist() == [1, 2]
    assert LazyTensor(x.view(8, -1)).sum(1).tolist() == [0] * 7 + [1]


def test_a_stride_beyond_32_bits(target):
    storage = torch.empty(2**31 + 64, dtype=torch.uint8)  # only the pages that are written take memory
    rows = storage.as_strided((3, 40), (2**30, 1))
    rows.copy_(torch.randint(0, 255, (3, 40)))
    assert_same(LazyTensor(rows).argmax(1), rows.argmax(1))
    assert_same(LazyTensor(rows)[torch.tensor([2, -3])].cumsum(1), rows[[2, 0]].cumsum(1))


@pytest.mark.parametrize("shape", [(2, 70000), (70000, 2), (2, 70000, 2)])
def test_axes_longer_than_a_grid_dimension(target, shape):
    x = torch.ones(shape)
    assert_same(LazyTensor(x).cumsum(0), x.cumsum(0))


def test_a_solver_warns_of_nan_and_of_a_singular_system(target):
    ones = LazyTensor(torch.ones(30, 1)) * torch.ones(30)
    with pytest.warns(ConvergenceWarning, match="NaN"):
        assert cg(ones, torch.full((30,), NAN))[1].iterations == 0
    with pytest.warns(ConvergenceWarning, match="singular"):
        assert cg(ones, torch.randn(30))[1].iterations < 30


def test_a_deep_graph(target):
    def formula(x):
        for _ in range(500):
            x = x.sin()
        return x

    check(formula, torch.rand(20))


@pytest.mark.parametrize(
    "step",
    [
        lambda e: e.sin() + e.cos(),
        lambda e: (e[1:] + e[:-1]) / 2,
        lambda e: (e[torch.arange(40).flip(0)] + e[torch.arange(40).roll(1)]) / 2,
    ],
    ids=["elementwise", "shifted", "gathered"],
)
def test_a_shared_graph_takes_linear_time(target, step):
    def formula(e):
        for _ in range(25):
            e = step(e)
        return e

    x = torch.rand(40)
    check(formula, x)
    assert len(repr(formula(LazyTensor(x)))) < 2000


def test_many_inputs_and_numbers(target):
    tensors = list(torch.rand(300, 20))
    check(lambda *xs: sum(x * (k + 0.5) for k, x in enumerate(xs)).sum(), *tensors)


def test_repeated_calls_compile_once_and_keep_nothing(target, empty_cache):
    x = torch.rand(8)

    def run(calls):
        for step in range(calls):
            (LazyTensor(x.clone()) * (0.5 + step)).sum()
        gc.collect()
        # Python's attribute cache holds on to a few thousand of the names that torch looks up.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return tracemalloc.get_traced_memory()[0]

    run(10)
    tracemalloc.start()
    try:
        before, after = run(10), run(100 if target == ("triton", "cpu") else 10_000)
    finally:
        tracemalloc.stop()
    assert lazyops.cache_info().compiles == 1
    assert after - before < 50_000
