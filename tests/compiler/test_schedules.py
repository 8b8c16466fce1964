"""Each schedule is found from a formula's structure, and is right at the edges of its tiles."""

import functools
import math
import re

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.lower import staging
from lazyops._codegen.schedule import drafts
from lazyops._codegen.schedule.gpu import pairwise
from tests import thresholds
from tests.oracle import assert_accurate, assert_same, check, kernels, widened

PRODUCTS = {
    "max-plus": lambda a, b, **lazy: (a + b).amax(-1, **lazy),
    "min-plus": lambda a, b, **lazy: (a + b).amin(-1, **lazy),
    "max-times": lambda a, b, **lazy: (a * b).amax(-1, **lazy),
    "min-max": lambda a, b, **lazy: torch.maximum(a, b).amin(-1, **lazy),
    "l1": lambda a, b, **lazy: (a - b).abs().sum(-1, **lazy),
    "hamming": lambda a, b, **lazy: ((a > 0) != (b > 0)).sum(-1, **lazy),
    "canberra": lambda a, b, **lazy: ((a - b).abs() / (a.abs() + b.abs())).sum(-1, **lazy).sqrt(),
    "argmax": lambda a, b, **lazy: (a.round() + b.round()).argmax(-1, **lazy),
}


def squared(x, y, **lazy):
    return ((x - y) ** 2).sum(-1, **lazy)


def matern(x, y, v, **lazy):
    r = (3 * squared(x, y, **lazy)).sqrt()
    return ((1 + r) * (-r).exp()).matmul(v, **lazy)


PAIRWISE = {
    "gaussian": lambda x, y, v, **lazy: (-squared(x, y, **lazy) / 0.5).exp().matmul(v, **lazy),
    "matern": matern,
    "cauchy": lambda x, y, v, **lazy: (1 / (1 + squared(x, y.tanh(), **lazy))).matmul(v.exp(), **lazy),
    "nearest": lambda x, y, v, **lazy: squared(x, y, **lazy).argmin(-1, **lazy),
    "count": lambda x, y, v, **lazy: ((x.round() - y.round()).abs().amax(-1, **lazy) < 1).sum(-1, **lazy),
}


def check_schedule(schedule, formula, *tensors):
    expression = formula(*map(LazyTensor, tensors), lazy=True)
    assert schedule in kernels(expression), expression.explain()
    assert_accurate(expression, formula(*map(widened, tensors)), formula(*tensors).dtype)
    return kernels(expression)


@pytest.mark.parametrize("name", PRODUCTS)
def test_any_semiring_is_a_product(triton_target, name):
    check_schedule("product", PRODUCTS[name], torch.randn(37, 1, 23), torch.randn(1, 70, 23))


@pytest.mark.parametrize(
    ("rows", "columns", "terms"),
    [(16, 16, 17), (17, 33, 19), (31, 63, 20), (32, 64, 255), (33, 65, 256), (32, 64, 257), (16, 17, 700)],
)
@pytest.mark.parametrize("name", ["max-plus", "l1", "argmax"])
def test_products_at_tile_edges(triton_target, name, rows, columns, terms):
    check_schedule("product", PRODUCTS[name], torch.randn(rows, 1, terms), torch.randn(columns, terms))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int8])
def test_products_with_batches_strides_and_dtypes(triton_target, dtype):
    a, b = (
        (torch.randn(2, 30, 1, 33) * 9).to(dtype).transpose(1, 3),
        (torch.randn(40, 60) * 9).to(dtype)[:, ::2],
    )
    check_schedule("product", PRODUCTS["max-plus"], a, b)


def test_a_product_inside_another_reduction(triton_target):
    def formula(a, b, **lazy):
        return (-(a - b).abs().sum(-1, **lazy) / 20).exp().sum(1, **lazy)

    assert "elementwise" not in check_schedule(
        "product", formula, torch.randn(200, 1, 17), torch.randn(270, 17)
    )


@pytest.mark.parametrize("columns", [3, 19])
def test_columns_share_an_inner_product(triton_target, monkeypatch, empty_cache, columns):
    def formula(a, b, v, **lazy):
        return a.matmul(b, **lazy).relu().matmul(v, **lazy)

    thresholds.force(staging.Limits, spare_bytes=0)
    tensors = torch.rand(200, 17), torch.rand(17, 200), torch.rand(200, columns)
    check_schedule("product" if columns == 3 else "vectors", formula, *tensors)
    source = formula(*map(LazyTensor, tensors), lazy=True).source()
    assert len(re.findall(r"x_\w+ \* y_\w+", source)) == 1


def max_plus_spellings(a, b):
    (i, k), j = a.shape, len(b)
    k_ = LazyTensor(torch.arange(k, device="cpu").view(1, 1, k, 1))
    return [
        (LazyTensor(a.view(i, 1, 1, k, 1)) + LazyTensor(b.view(1, j, 1, k, 1))).max(dim=3, lazy=True),
        (LazyTensor(a.view(i, 1, k, 1)) + LazyTensor(b.view(1, j, 1, k))[k_]).max(dim=2, lazy=True),
        (LazyTensor(a.view(i, 1, 1, k)) + LazyTensor(b.view(1, j, 1, k)))
        .max(dim=3, lazy=True)
        .sum(2, lazy=True),
    ]


def test_three_spellings_of_max_plus(target):
    a, b = torch.randn(33, 20), torch.randn(18, 20)
    for spelling, trailing in zip(max_plus_spellings(a, b), [(1, 1), (1,), ()], strict=True):
        assert_same(spelling, (a[:, None] + b[None]).amax(2).view(33, 18, *trailing))
        assert target[0] == "torch" or "product" in kernels(spelling)


@pytest.fixture
def rows_in_lanes(monkeypatch, empty_cache):
    """Small problems then get the layout of large ones."""
    thresholds.force(pairwise.Limits, min_spread_terms=math.inf)
    yield
    lazyops.cache_clear()


@pytest.fixture(params=["direct", "records"])
def packing(request, monkeypatch, rows_in_lanes):
    if request.param == "records":
        thresholds.force(pairwise.Limits, many_rows=32)
    return request.param


@pytest.mark.parametrize("name", PAIRWISE)
def test_any_formula_over_pairs_is_pairwise(triton_target, packing, name):
    tensors = torch.randn(130, 1, 3), torch.randn(150, 3), torch.rand(150)
    assert ("pack" in check_schedule("pairwise", PAIRWISE[name], *tensors)) == (packing == "records")


@pytest.mark.parametrize(("width", "columns"), [(1, 2), (2, 10), (2, 11), (5, 16), (3, 17), (16, 3), (3, 40)])
def test_pairwise_with_many_columns(triton_target, packing, width, columns):
    tensors = torch.rand(100, 1, width), torch.rand(50, width), torch.rand(50, columns)
    check_schedule("pairwise", PAIRWISE["gaussian"], *tensors)


def test_pairwise_with_batches(triton_target, packing):
    tensors = torch.rand(3, 40, 1, 2), torch.rand(3, 1, 35, 2), torch.rand(3, 35, 2)
    check_schedule("pairwise", PAIRWISE["gaussian"], *tensors)


@pytest.mark.parametrize(
    ("rows", "terms"), [(32, 17), (127, 127), (128, 128), (129, 129), (4095, 18), (4096, 19), (4097, 21)]
)
def test_pairwise_at_tile_edges(triton_target, rows_in_lanes, rows, terms):
    check_schedule(
        "pairwise", PAIRWISE["gaussian"], torch.randn(rows, 1, 2), torch.randn(terms, 2), torch.rand(terms)
    )


@pytest.mark.parametrize("name", PAIRWISE)
@pytest.mark.parametrize(("rows", "terms"), [(17, 128), (40, 257), (33, 700)])
def test_a_small_problem_is_one_kernel(triton_target, name, rows, terms):
    x, y, v = torch.randn(rows, 1, 3), torch.randn(terms, 3), torch.rand(terms)
    x[3, 0, 1], x[4, 0, 0], y[-1] = math.nan, math.inf, y[5]
    assert check_schedule("pairwise", PAIRWISE[name], x, y, v) == ["pairwise"]


def test_a_small_problem_with_batches_columns_and_gradients(triton_target):
    def formula(x, y, v, **lazy):
        return (-squared(x, y, **lazy)).softmax(-1).matmul(v, **lazy)

    tensors = [
        torch.rand(shape, requires_grad=True) for shape in ((2, 130, 1, 2), (2, 1, 150, 2), (2, 150, 3))
    ]
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    result, exact = formula(*map(LazyTensor, tensors), lazy=True).materialize(), formula(*wide)
    assert_accurate(result, exact, torch.float32)
    weights = torch.randn_like(result)
    expected = torch.autograd.grad(exact, wide, weights.double())
    for pair in zip(torch.autograd.grad(result, tensors, weights), expected, strict=True):
        assert_accurate(*pair, torch.float32)


@pytest.mark.parametrize("name", ["sum", "amax", "argmin", "logsumexp"])
def test_few_rows_share_a_long_axis(triton_target, name):
    def formula(x, y, **lazy):
        return getattr(squared(x, y, **lazy), name)(-1, **lazy)

    assert "merge" in check_schedule("pairwise", formula, torch.randn(19, 1, 2), torch.randn(8200, 2))
    for rows, shares_terms in ((31, True), (64, True), (100, False), (1000, False)):
        large = formula(LazyTensor(torch.empty(rows, 1, 3)), torch.empty(10**6, 3), lazy=True)
        assert ("share the terms" in large.explain()) == shares_terms


def test_a_bandwidth_per_row_and_a_mask(target):
    def formula(x, y, width, lengths):
        return torch.where(torch.arange(50) < lengths, (-((x - y) ** 2) / width * 3).exp(), 0).sum(1)

    check(formula, torch.randn(40, 1), torch.randn(50), torch.rand(40, 1) + 1, torch.randint(1, 50, (40, 1)))


@pytest.mark.parametrize("length", [15, 16, 17, 63, 64, 65, 1023, 1024, 1025, 2049, 8191, 16385, 49153])
def test_rows_and_columns_at_tile_edges(target, length):
    x = torch.randint(-50, 50, (3, length)).float()
    for tensor, dim in ((x, 1), (x.T.contiguous(), 0)):
        assert_same((LazyTensor(tensor) + 1).sum(dim), (tensor + 1).sum(dim))
        assert_same(tuple(LazyTensor(tensor).max_argmax(dim)), (tensor.amax(dim), tensor.argmax(dim)))
        assert_same(LazyTensor(tensor).cumsum(dim), tensor.cumsum(dim))


def test_many_outputs_take_one_term_a_step(triton_target):
    x = torch.rand(18, 140_000)
    assert "outputs in lanes" in LazyTensor(x).sum(0, lazy=True).explain()
    check(lambda x: x.sum(0), x)


def test_few_outputs_are_split_and_agree_from_run_to_run(triton_target):
    x = torch.rand(2, 200_000)
    total = LazyTensor(x).sum(1, lazy=True)
    assert kernels(total) == ["reduce", "merge"]
    assert_accurate(total, x.double().sum(1), torch.float32)
    assert all(torch.equal(total.materialize(), total.materialize()) for _ in range(3))


@pytest.mark.parametrize("second", [0, 1])
def test_scans_inside_a_result_that_is_narrower_than_they_are(target, monkeypatch, empty_cache, second):
    def formula(x, y, **lazy):
        return (x * y).cumsum(1, **lazy) > (x + y).cumsum(second, **lazy)

    thresholds.force(staging.Limits, spare_bytes=0)
    x, y = torch.randint(-9, 9, (150, 1)), torch.randint(-9, 9, (130,))
    expression = formula(LazyTensor(x), LazyTensor(y), lazy=True)
    assert "slow" not in expression.explain()
    assert_same(expression, formula(x, y))


@pytest.mark.parametrize("name", ["max-plus", "l1", "argmax"])
def test_nan_and_infinity_in_a_product(triton_target, name):
    a, b = torch.randn(20, 1, 300), torch.randn(20, 300)
    a[3, 0, 200], a[3, 0, 290], a[5], b[7, 299] = math.nan, math.nan, -math.inf, math.inf
    assert "merge" in check_schedule("product", PRODUCTS[name], a, b)


def test_nan_and_infinity_over_pairs(triton_target, packing):
    x, y, v = torch.randn(40, 1, 2), torch.randn(200, 2), torch.rand(200)
    x[3, 0, 1], x[4, 0, 0] = math.nan, math.inf
    for name in ("gaussian", "nearest"):
        assert "merge" in check_schedule("pairwise", PAIRWISE[name], x, y, v)


@pytest.mark.parametrize(
    ("formula", "rows"),
    [(PRODUCTS["l1"], 16), (lambda a, b, **lazy: (a[:, 0, :1] - b[0]).abs().sum(-1, **lazy), 32)],
    ids=["product", "pairwise"],
)
def test_tuned_sums_accumulate_in_two_levels(triton_target, monkeypatch, rows_in_lanes, formula, rows):
    thresholds.force(drafts.Limits, most_parts=1)
    terms = 4000 if triton_target[1] == "cpu" else 200_000
    a, b = torch.full((rows, 1, terms), 0.1), torch.zeros(rows, terms)
    check(lambda a, b: formula(a, b, lazy=True), a, b, dense=formula)


@pytest.mark.parametrize("terms", [511, 512, 513, 600])
@pytest.mark.parametrize("name", ["max", "min"])
def test_a_search_by_runs_finds_the_first_winner(triton_target, rows_in_lanes, name, terms):
    rows, values = torch.arange(32.0), torch.randint(1, 5, (terms,)).float()
    # Row r is best at the value r: one that repeats, one in the last run alone, or none.
    values[[31, 32, terms - 33, terms - 1]] = torch.tensor([7.0, 7, 8, 9])
    for last in (9, torch.nan):
        values[-1] = last
        sign = 1 if name == "min" else -1
        gaps = (LazyTensor(rows)[:, None] - values).abs() * sign
        assert ("reduce" in kernels(getattr(gaps, f"arg{name}")(1, lazy=True))) == (terms >= 512)
        expected = getattr((rows[:, None] - values).abs() * sign, name)(1)
        assert_same(list(getattr(gaps, f"{name}_arg{name}")(1)), list(expected))


@pytest.mark.parametrize("terms", [17, 24, 255, 257, 700])
def test_a_logsumexp_in_runs(triton_target, rows_in_lanes, terms):
    x, y = torch.randn(33, 1) * 30, torch.randn(terms)
    x[:3, 0], y[3] = torch.tensor([-torch.inf, torch.inf, 1e30]), 4
    assert "pairwise" in kernels((LazyTensor(x) * y).logsumexp(1, lazy=True))
    for rows in (x[:3], x[3:]):
        check(lambda x, y: (x * y.abs()).logsumexp(1), rows.repeat(11, 1), y)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", ["amin", "logsumexp", "sum"])
def test_a_few_long_vectors_against_many(triton_target, monkeypatch, empty_cache, name, rows):
    def gradients(wrap, *tensors, **lazy):
        x, y, v = leaves = [each.detach().requires_grad_() for each in tensors]
        result = getattr((-squared(wrap(x), y, **lazy)).exp() * v, name)(-1)
        return result, *torch.autograd.grad(result.sum(), leaves)

    thresholds.force(staging.Limits, stores_for_speed=False)
    tensors = torch.randn(rows, 1, 20) / 4, torch.randn(70, 20) / 4, torch.rand(70)
    for pair in zip(
        gradients(LazyTensor, *tensors, lazy=True),
        gradients(torch.clone, *map(widened, tensors)),
        strict=True,
    ):
        assert_accurate(*pair, torch.float32)
    x, y, _ = tensors
    alone = getattr(squared(LazyTensor(x), y, lazy=True), name)(-1, lazy=True)
    assert ("vectors" in kernels(alone)) == (name != "amin")  # whose few distances are stored
    assert_accurate(alone, getattr(squared(x.double(), y.double()), name)(-1), torch.float32)


def waves(x, count):
    return sum((x * (0.1 * k + 0.1)).sin() + 1 for k in range(count))


# By schedule: a formula of so many waves, and the shapes of its inputs.
WITH_WAVES = {
    "pairwise": (
        lambda n, x, y, **lazy: waves(squared(x, y, **lazy), n).sum(1, **lazy),
        [(70, 1, 3), (45, 3)],
    ),
    "product": (lambda n, x, y, **lazy: waves(x - y, n).sum(2, **lazy), [(37, 1, 19), (35, 19)]),
    "nested product": (
        lambda n, x, y, **lazy: waves((x - y).abs().sum(2, **lazy), n).sum(1, **lazy),
        [(200, 1, 17), (270, 17)],
    ),
    "scan": (lambda n, x, **lazy: waves(x, n).cumsum(0, **lazy), [(21, 130)]),
}


@pytest.mark.parametrize("name", WITH_WAVES)
def test_long_functions_get_small_tiles(triton_target, name):
    formula, shapes = WITH_WAVES[name]
    check_schedule(name.split()[-1], functools.partial(formula, 9), *map(torch.rand, shapes))
