"""The named scans on every path: rows, columns, parts, looking back and strips."""

import itertools
import math
import operator
import random
from fractions import Fraction

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from tests.gradients.test_gradients import check_gradients, gradients
from tests.oracle import assert_accurate, assert_same, evaluated, kernels

INF, NAN = math.inf, math.nan
NAMES = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]
# With `short_scans`, a shape and a dimension for each kind of kernel.
PATHS = {
    "rows": ((5, 70), 1),
    "columns": ((7, 40), 0),
    "runs": ((50, 9), 0),
    "parts": ((70, 33), 0),
    "narrow parts": ((2100, 2), 0),
    "looking back": ((2, 1300), 1),
}


def scanned(name, x, dim, reverse=False, **keywords):
    """The values, of a lazy tensor or by torch."""
    if isinstance(x, LazyTensor):
        result = getattr(x, name)(dim, reverse=reverse, lazy=True, **keywords)
        return result.values if isinstance(result, tuple) else result
    result = getattr(x.flip(dim) if reverse else x, name)(dim, **keywords)
    result = result.values if isinstance(result, tuple) else result
    return result.flip(dim) if reverse else result


def data_for(name, shape):
    """Products stay in range, and extremes keep changing and have ties."""
    if name == "cumprod":
        return (1 + torch.randn(shape) / 100) * torch.randn(shape).sign()
    return torch.randint(-300, 300, shape).float() / 16


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients_on_each_path(target, short_scans, name, path):
    (shape, dim), reverse = PATHS[path], (NAMES.index(name) + len(path)) % 2 == 0
    x = data_for(name, shape)
    assert_accurate(
        scanned(name, LazyTensor(x), dim, reverse), scanned(name, x.double(), dim, reverse), x.dtype
    )
    check_gradients(lambda x: scanned(name, x, dim, reverse), x)


def test_each_path_is_the_one_that_its_name_says(triton_target, short_scans):
    found = {
        path: kernels(LazyTensor(torch.empty(shape)).cumsum(dim, lazy=True))
        for path, (shape, dim) in PATHS.items()
    }
    in_parts = ["totals", "prefixes", "scan"]
    assert list(found.values()) == [["scan"], ["scan"], ["scan"], in_parts, in_parts, ["clear", "scan"]]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["cummax", "cummin"])
def test_the_latest_index_wins_and_so_does_nan(target, short_scans, name, path):
    shape, dim = PATHS[path]
    x = torch.randint(0, 9, shape).float().masked_fill(torch.rand(shape) < 1 / shape[dim], NAN)
    assert_same(tuple(getattr(LazyTensor(x), name)(dim)), tuple(getattr(x, name)(dim)))
    values, indices = (each.flip(dim) for each in getattr(x.flip(dim), name)(dim))
    assert_same(tuple(getattr(LazyTensor(x), name)(dim, reverse=True)), (values, shape[dim] - 1 - indices))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "row",
    [
        [1, NAN, 3],
        [-INF, 0, 0],
        [-INF, -INF, 1],
        [INF, INF, 3],
        [0, INF, 1],
        [2, -INF, INF],
        [-1e30, 1e3, 1e30],
    ],
)
def test_special_values(target, name, row):
    x = torch.tensor(row)
    assert_accurate(scanned(name, LazyTensor(x), 0), scanned(name, x.double(), 0), x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_product_stays_zero_though_what_follows_overflows(target, dtype):
    x = torch.full((3000,), 10.0, dtype=dtype)
    x[2] = 0
    assert_same(LazyTensor(x).cumprod(0), torch.tensor([10, 100] + [0] * 2998, dtype=dtype))


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.double],
)
def test_dtypes(target, dtype):
    x = torch.randint(0, 3, (3, 40)).to(dtype)
    x[0] = 1
    for name in NAMES if dtype.is_floating_point else NAMES[:-1]:
        exact = scanned(name, x.double() if dtype.is_floating_point else x, 1)
        assert_accurate(scanned(name, LazyTensor(x), 1), exact, scanned(name, x, 1).dtype)
    assert LazyTensor(x).cumprod(1, dtype=torch.float32).dtype == torch.float32


def test_halves_accumulate_in_float32(target):
    x = torch.ones(5000, dtype=torch.bfloat16)
    assert_same(LazyTensor(x).cumsum(0), torch.arange(1, 5001).bfloat16())


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0), (0, 3), (3, 1)])
def test_small_and_empty_shapes(target, shape):
    x = torch.randn(shape)
    for name in NAMES:
        assert_accurate(
            scanned(name, LazyTensor(x), -1, reverse=True), scanned(name, x.double(), -1, True), x.dtype
        )
    assert_same(tuple(torch.cummax(LazyTensor(x), -1)), tuple(x.cummax(-1)))


def test_long_scans_stay_accurate(target):
    length = 10**7 if target[1] == "cuda" else 100_000
    factors, ramp = torch.full((length,), 1 + 2**-20), torch.linspace(0, 1, length)
    assert_accurate(LazyTensor(factors).cumprod(0), factors.double().cumprod(0), torch.float32)
    assert_accurate(LazyTensor(ramp).logcumsumexp(0), ramp.double().exp().cumsum(0).log(), torch.float32)
    check_gradients(lambda x: x.logcumsumexp(0), ramp, dense=lambda x: x.exp().cumsum(0).log())


@pytest.mark.parametrize("zeros", [[0], [3], [5], [1, 2], [0, 4]])
def test_two_orders_of_a_product_at_zeros(target, zeros):
    x = torch.tensor([1.5, -2, 0.5, 3, 1.25, 2], dtype=torch.float64)
    x[zeros] = 0

    def by_hand(x):
        return torch.stack([math.prod(x[: i + 1]) for i in range(len(x))])

    def hessian(product):
        return torch.autograd.functional.hessian(lambda x: (product(x) + 1).square().sum(), x)

    check_gradients(lambda x: x.cumprod(0), x, dense=by_hand)
    torch.testing.assert_close(hessian(lambda x: LazyTensor(x).cumprod(0)), hessian(by_hand))


@pytest.mark.parametrize("special", [INF, NAN])
@pytest.mark.parametrize("name", ["cummax", "cummin"])
def test_a_special_gradient_reaches_only_its_winner(target, name, special):
    x, weights = data_for(name, (2, 70)), torch.ones(2, 70)
    weights[:, [30, -1]] = special
    (ours,) = gradients(lambda x: evaluated(scanned(name, LazyTensor(x), 1)), [x], weights)
    assert_same(ours, gradients(lambda x: scanned(name, x, 1), [x], weights)[0])


@pytest.mark.parametrize(
    "row",
    [
        [0, 0] + [2] * 200,
        [3, 0] + [2] * 200,
        [3, 0, 5, 0] + [2] * 1100,
        [0.5] * 200 + [2] * 200,
        [1e-30, 1e-30, 1e30, 1e30],
        [1e-10, 1e-37, 2],
    ],
    ids=["two zeros", "one zero", "beyond float64", "a dip", "a steep dip", "a tiny factor"],
)
def test_the_gradient_of_a_product_that_leaves_the_range(target, row):
    x = torch.tensor(row, dtype=torch.float32)
    (ours,) = gradients(lambda x: LazyTensor(x).cumprod(0), [x])
    factors = [Fraction(each) for each in x.tolist()]
    before = itertools.accumulate(factors[:-1], operator.mul, initial=Fraction(1))
    after = list(itertools.accumulate(factors[:0:-1], lambda total, each: 1 + each * total, initial=1))
    exact = torch.tensor([float(a * b) for a, b in zip(before, after[::-1], strict=True)])
    torch.testing.assert_close(ours, exact, rtol=1e-6, atol=0)


def test_the_gradient_of_a_product_that_comes_back_into_range(target):
    x = torch.tensor([2.0] * 200 + [0.5] * 200)
    assert_same(gradients(lambda x: LazyTensor(x).cumprod(0)[-1], [x])[0], 1 / x)


@pytest.mark.parametrize("name", NAMES)
def test_second_forward_and_batched_derivatives(name):
    x = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)

    def function(x):
        return scanned(name, LazyTensor(x).sin(), 1, reverse=True).materialize()

    assert torch.autograd.gradcheck(function, [x], check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, [x])


def test_a_formula_around_a_scan_is_one_pass(triton_target):
    x = LazyTensor(torch.empty(50, 60))
    for name in NAMES:
        for reverse in (False, True):
            assert kernels(scanned(name, x.exp(), 1, reverse) * x + 1) == ["scan"]


def test_a_long_inner_sum_gets_a_kernel_of_its_own(triton_target):
    x, y = torch.randn(40, 1, 20), torch.randn(50, 20)
    running = LazyTensor(x).sqdist(y).cumsum(1, lazy=True)
    assert kernels(running)[-2:] == ["product", "scan"]
    assert_accurate(running, (x.double() - y).square().sum(-1).cumsum(1), torch.float32)


def test_a_repeated_scan_of_a_tensor_follows_every_change():
    x = torch.arange(40.0)
    lazy = LazyTensor(x)
    for tensor in (x, x, x[1:], x[1:], x[::2], x.double(), x.view(4, 10)):
        assert_same(LazyTensor(tensor).cumsum(0), tensor.cumsum(0))
    x += 1
    assert_same(lazy.cumsum(0, reverse=True), x.flip(0).cumsum(0).flip(0))
    assert LazyTensor(x.clone().requires_grad_()).cumsum(0).requires_grad
    x.unsqueeze_(0)
    with pytest.raises(lazyops.ShapeError, match="Build the expression again"):
        lazy.cumsum(0)


def test_a_new_length_compiles_nothing(target, empty_cache):
    for length in (20_000, 50_016):
        x = LazyTensor(torch.ones(length))
        x.cumsum(0), x.cumprod(0, reverse=True), x.cummax(0), x.logcumsumexp(0), (x > 0).nonzero()
        assert lazyops.cache_info().compiles == 5


READERS = {
    "a row's sum": lambda s: s.abs().sum(1),
    "a column's argmax": lambda s: s.argmax(0),
    "a row's logsumexp": lambda s: s.logsumexp(1),
    "neighbours": lambda s: (s[1:] - s[:-1] / 2).square().sum(0),
    "the last row": lambda s: s[-1],
    "a row's max": lambda s: torch.max(s, 1).values,
    "picked rows": lambda s: s[torch.tensor([3, 27, 3])].square().sum(1),
}


@pytest.mark.parametrize("seed", range(2 * len(READERS)))
def test_pairs_that_are_too_many_to_store(target, small_budget, seed):
    choose = random.Random(seed).choice
    name, dim, reverse = NAMES[seed % len(NAMES)], seed // len(READERS), choose([False, True])
    reader = list(READERS.values())[seed % len(READERS)]
    x, y = torch.randn(37, 1), torch.randn(31)

    def formula(x, y):
        return reader(scanned(name, 1 + x * y / 20, dim, reverse))

    exact = formula(x.double(), y.double())
    assert_accurate(
        formula(LazyTensor(x), LazyTensor(y)), exact, x.dtype if exact.is_floating_point() else exact.dtype
    )
    if exact.is_floating_point():
        check_gradients(formula, x, y)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("dim", "reverse"), [(0, False), (1, False), (1, True)])
def test_pairs_take_linear_memory_and_no_repeated_scans(programs, name, dim, reverse):
    x, y = torch.empty(20_000, 1, 3, requires_grad=True), torch.empty(30_000, 3, requires_grad=True)
    gradients(lambda x, y: scanned(name, LazyTensor(x).sqdist(y), dim, reverse).sin().sum(1), [x, y])
    assert len(programs) == 2
    for program in programs:
        assert not program.repeats_scans
        assert max((math.prod(each.shape) for each in program.temporaries()), default=0) < 2**24


@pytest.mark.parametrize("reverse", [False, True])
def test_scans_along_both_axes_of_pairs_are_right_but_marked_as_slow(target, small_budget, reverse):
    def formula(pairs):
        return scanned("cumsum", pairs, 0, reverse) * scanned("cummax", pairs, 1, reverse)

    x, y = torch.randint(-9, 9, (37, 1)), torch.randint(-9, 9, (31,))
    expression = formula(LazyTensor(x) * y).max(1, lazy=True)
    assert "slow" in expression.explain()
    assert_same(expression, formula(x * y).amax(1))


def test_scans_under_fuse(target):
    def dense(x):
        return torch.cumprod(x, 1), *x.cummin(0), x.logcumsumexp(-1), torch.cummax(x, dim=1).indices

    x = torch.randn(6, 9)
    assert "ran in torch" not in lazyops.fuse(dense).explain(x)
    for ours, exact in zip(lazyops.fuse(dense)(x), dense(x.double()), strict=True):
        assert_accurate(ours, exact, x.dtype if exact.is_floating_point() else exact.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((5_000_003,), 0), ((3, 2**21), 1), ((2000, 3001), 1), ((9001, 300), 0), ((700_001, 3), 0)],
)
def test_large_scans_agree_from_run_to_run(name, shape, dim):
    with torch.device("cuda"):
        x = 1 + torch.randn(shape) / 1000
    for reverse in (False, True):
        running = scanned(name, LazyTensor(x), dim, reverse)
        exact = (
            scanned("cumsum", x.double().exp(), dim, reverse).log()
            if name == "logcumsumexp"
            else scanned(name, x.double(), dim, reverse)
        )
        assert_accurate(running, exact, x.dtype)
        assert all(torch.equal(evaluated(running), evaluated(running)) for _ in range(3))


@pytest.mark.gpu
def test_a_column_of_bools_is_exact():
    flags = torch.rand(2**26, 1, device="cuda") < 0.9
    assert_same(LazyTensor(flags).cumsum(0), flags.view(-1).cumsum(0)[:, None])
