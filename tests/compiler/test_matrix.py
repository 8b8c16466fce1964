"""Tensor cores are found from a formula's structure, and the guard keeps float32 accuracy on any data."""

import math

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen import ir
from lazyops._codegen.lower import staging
from lazyops._codegen.schedule.tensor_cores import finding, redo, sums, sweeps
from lazyops._codegen.transform import accuracy, strips
from tests import cards, thresholds
from tests.operations import test_blocks
from tests.oracle import assert_accurate, assert_same, kernels

pytestmark = pytest.mark.usefixtures("small_matrices")


@pytest.fixture
def unrepaired(monkeypatch):
    """Rejected rows come out as NaN or -1, so a right result is the tensor cores' own."""
    repairing = redo.whole_rows

    def spoiling(task, *args):
        marks = [ir.const(math.nan if x.dtype.is_floating_point else -1, x.dtype) for x in task.values]
        return repairing(task.computing(marks), *args)

    monkeypatch.setattr(redo, "whole_rows", spoiling)


@pytest.fixture
def repaired(monkeypatch):
    thresholds.apply(monkeypatch, "repaired")


def squared(x, y):
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1)


def dots(x, y):
    return (x[..., :, None, :] * y[..., None, :, :]).sum(-1)


def distances(x, y):
    return torch.linalg.vector_norm(x[..., :, None, :] - y[..., None, :, :], dim=-1)


def gaussian(x, y, v, bandwidth=1.0):
    return (-squared(x, y) / bandwidth).exp() @ v


def matern(x, y, v):
    r = 3**0.5 * distances(x, y)
    return ((1 + r) * (-r).exp()) @ v


def scaled_gaussian(x, y, v):
    return (-(((x[:, None] - y[None]) / (1 + y[0].abs().detach())) ** 2).sum(-1)).exp() @ v


SUMS = {
    "gaussian": gaussian,
    "matern": matern,
    "laplacian": lambda x, y, v: (-distances(x, y)).exp() @ v,
    "lengthscales": scaled_gaussian,
    "weighted": lambda x, y, v: (-((x[:, None] + y[None]) ** 2 * y[0].abs().detach()).sum(-1)).exp() @ v,
    "cosine": lambda x, y, v: (dots(x, y) / (x.norm(dim=1)[:, None] * y.norm(dim=1))).exp() @ v,
    "polynomial": lambda x, y, v: (dots(x, y) + 1) ** 3 @ v,
    "logsumexp": lambda x, y, v: (v[:, 0] - 3 * squared(x, y)).logsumexp(1),
    "attention": lambda x, y, v: dots(x, y).softmax(1) @ (v - 0.5),
    "masked": lambda x, y, v: torch.where(v[:, 0] > x[:, :1], (-squared(x, y)).exp(), 0) @ v,
}


def points(rows=130, terms=300, width=33, columns=1, batch=()):
    x, y = (torch.randn(*batch, count, width) / width**0.5 for count in (rows, terms))
    return x, y, torch.rand(*batch, terms, columns)


def kinds(formula, *tensors):
    text = lazyops.fuse(formula).explain(*tensors)
    return kernels(type("Explained", (), {"explain": lambda: text}))


def check(formula, *tensors, gradients=False):
    """The promise: 1e-5, or four times the error of dense float32."""

    def run(function, dtype):
        leaves = [x.to(dtype or x.dtype).detach().requires_grad_(gradients) for x in tensors]
        result = function(*leaves)
        if not gradients:
            return [result]
        weights = torch.linspace(1, 2, result.numel(), dtype=result.dtype).view(result.shape)
        return [result, *torch.autograd.grad(result, leaves, weights, materialize_grads=True)]

    assert "matrix" in kinds(formula, *tensors)
    outcomes = run(lazyops.fuse(formula), None), run(formula, None), run(formula, torch.float64)
    for actual, dense, exact in zip(*outcomes, strict=True):
        finite = dense.isfinite() & exact.isfinite()
        assert_same(actual[~finite], dense[~finite])
        error, dense_error = ((each - exact)[finite].norm() for each in (actual, dense))
        assert error <= max(1e-5 * exact[finite].norm(), 4 * dense_error)


@pytest.mark.parametrize("name", SUMS)
def test_any_formula_and_its_gradients_on_ordinary_data(triton_target, unrepaired, name):
    check(SUMS[name], *points(80, 220, columns=20 if name in ("attention", "masked") else 1), gradients=True)


@pytest.mark.parametrize(
    ("rows", "terms", "width", "columns"),
    [
        (32, 17, 17, 1),
        (129, 257, 64, 2),
        (64, 64, 100, 1),
        (192, 450, 100, 1),
        (65, 70, 129, 130),
        (33, 40, 4100, 1),
        (70, 90, 3, 11),
    ],
)
def test_any_lengths(triton_target, unrepaired, monkeypatch, rows, terms, width, columns):
    thresholds.force(sums.Limits, intermediate_error=2e-6)  # few points save their distances for the gradient
    check(gaussian, *points(rows, terms, width, columns), gradients=width < 200)


def test_very_wide_gradients_store_their_weights_in_strips(triton_target, monkeypatch):
    thresholds.force(finding.Limits, max_repeated_columns=16)
    thresholds.force(finding.Limits, weight_bytes=40_000)
    x, y, v = points(150, 200, 20, 24)
    assert "strips" in lazyops.fuse(gaussian).explain(x, y, v)
    x[100:110] = y[:10] = y[:10] + 50
    check(gaussian, x, y, v, gradients=True)


def test_batches_and_strides(triton_target):
    x, y, v = points(40, 70, 20, 3, batch=(3,))
    x[1, :9] = y[1, :9] = y[1, :9] + 50
    check(gaussian, x.mT.contiguous().mT, y, v, gradients=True)
    check(gaussian, x, y[1], v[:, :, :1])
    check(gaussian, x[:2, None], y, v[:, :, :1])


def test_long_sums_in_two_levels(triton_target, unrepaired, monkeypatch):
    thresholds.force(accuracy.Limits, steps=2)
    thresholds.force(sweeps.Limits, min_steps=5)
    for name in ("gaussian", "logsumexp", "attention"):
        check(SUMS[name], *points(40, 700, 20, 1 if name != "attention" else 12))


def test_products_and_tables_of_distances(triton_target, unrepaired):
    x, y, _ = points(70, 140, 40)
    x[:, 0], y[:, 0], x[:, 1], y[:, 1] = x[:, 0] * 1e15, y[:, 0] / 1e15, x[:, 1] / 1e15, y[:, 1] * 1e15
    check(dots, x, y, gradients=True)
    check(distances, *points(70, 140, 40)[:2])


def test_infinity_in_a_product(triton_target):
    x, y, _ = points(40, 50, 40)
    x[3, 5] = math.inf
    check(dots, x, y)


def test_a_point_is_at_no_distance_from_itself(triton_target, unrepaired):
    x, _, v = points(70, 70)
    assert "matrix" in kinds(distances, x, x)
    assert not lazyops.fuse(distances)(x, x).diagonal().any()
    check(SUMS["laplacian"], x, x, v, gradients=True)


def test_a_stored_distance_is_right_whatever_is_done_with_it(triton_target, monkeypatch):
    thresholds.force(staging.Limits, stored_below=2**62)
    x, y, v = points(70, 70)
    x, y = clusters(7, 0.05)(x, y)
    check(lambda x, y, v: gaussian(x, y, v, 1e-3), x, y, v)


def clusters(count, spread, gap=1.0):
    def made(x, y):
        centres = gap * y[:count]
        return [centres[torch.arange(len(each)) % count] + spread * each for each in (x, y)]

    return made


def with_value(value):
    def made(x, y):
        x, y = x.clone(), y.clone()
        x[5, 3] = y[149, 4] = value
        return x, y

    return made


# The points, and the square of a length at which something happens between them.
HARD = {
    "far": (lambda x, y: (x + 1e4, y + 1e4), 1.0),
    "tight": (clusters(7, 1e-3), 1e-6),
    "two clusters": (clusters(2, 1, gap=300), 1.0),
    "outlier": (with_value(1e12), 1.0),
    "huge": (lambda x, y: (x * 1e9, y * 1e9), 1e18),
    "tiny": (lambda x, y: (x * 1e-9, y * 1e-9), 1e-18),
    "itself": (lambda x, y: (y[: len(x)], y), 1.0),
    "narrow": (lambda x, y: (y[: len(x)], y), 1e-3),
    "narrowest": (lambda x, y: (y[: len(x)], y), 1e-11),
    "duplicates": (lambda x, y: ((x * 4).round(), (y[:150].repeat(2, 1) * 4).round()), 10.0),
}
ON_HARD_DATA = {
    "gaussian": lambda d, v: (-d).exp() @ v,
    "mixture": lambda d, v: ((-d).exp() + 0.01) @ v,
    "laplacian": lambda d, v: (-d.sqrt()).exp() @ (v - 0.5),
    "logsumexp": lambda d, v: (v[:, 0] - d).logsumexp(1),
}


@pytest.mark.parametrize("data", HARD)
@pytest.mark.parametrize("name", ON_HARD_DATA)
def test_sums_on_hard_data(triton_target, name, data):
    (x, y, v), (change, scale) = points(40), HARD[data]

    def formula(x, y, v):
        return ON_HARD_DATA[name](squared(x, y) / scale, v)

    check(formula, *change(x, y), v, gradients=name in ("gaussian", "logsumexp") and data != "outlier")


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["gaussian", "logsumexp"])
def test_nan_and_infinity(triton_target, name, value):
    x, y, v = points(40)
    check(SUMS[name], *with_value(value)(x, y), v)


def test_negative_weights_in_a_distance(triton_target):
    def formula(x, y, v):
        return ((x[:, None] - y[None]) ** 2 * y[0]).sum(-1).exp() @ v

    for precision in ("accurate", "fast"):
        with lazyops.options(precision=precision):
            check(formula, *points(40))


@pytest.mark.parametrize("data", ["two clusters", "itself", "duplicates"])
def test_comparisons_are_those_of_the_direct_formula(triton_target, data):
    x, y = HARD[data][0](*points(40)[:2])
    for formula in (lambda x, y: (squared(x, y) <= 2).sum(1), lambda x, y: (squared(x, y) == 0).any(1)):
        assert "matrix" in kinds(formula, x, y)
        assert_same(lazyops.fuse(formula)(x, y), formula(x.double(), y.double()))


def check_picks(x, y, k, largest=False, key=squared):
    def formula(x, y):
        if k is None:
            return tuple(each[..., None] for each in (torch.max if largest else torch.min)(key(x, y), -1))
        return key(x, y).topk(k, largest=largest)

    assert "matrix" in kinds(formula, x, y)
    values, indices = lazyops.fuse(formula)(x, y)
    exact = key(x.double(), y.double())
    best, order = (each[..., : k or 1] for each in exact.sort(dim=-1, descending=largest, stable=True))
    picked = exact.gather(-1, indices)
    torch.testing.assert_close(picked, best, rtol=5e-7, atol=0, equal_nan=True)
    assert_same(indices[picked == best], order[picked == best])
    assert_accurate(values, best, torch.float32)


@pytest.mark.parametrize("k", [None, 1, 6])
@pytest.mark.parametrize("largest", [False, True])
def test_picks_on_ordinary_data(triton_target, unrepaired, k, largest):
    for terms, key in ((70, squared), (1500, distances), (700, dots)):
        check_picks(*points(40, terms, 20)[:2], k, largest, key if largest or key is not dots else squared)


@pytest.mark.parametrize("data", sorted(HARD.keys() - {"narrow", "narrowest"}))
@pytest.mark.parametrize("k", [None, 4])
def test_picks_on_hard_data(triton_target, data, k):
    check_picks(*HARD[data][0](*points(40)[:2]), k)


@pytest.mark.parametrize("largest", [False, True])
def test_nan_among_the_picks(triton_target, largest):
    x, y = with_value(math.nan)(*points(40)[:2])
    check_picks(x, y, 3, largest)
    assert_same(LazyTensor(x)[:, None].sqdist(y).argmin(1), squared(x, y).argmin(1))


def test_neighbours_in_strips_and_batches(triton_target, monkeypatch):
    thresholds.force(strips.Limits, table_bytes=0)
    x, y, _ = points(200, 400, 17, batch=(2,))
    x[1, 150:160] = y[1, :10] = y[1, 200:210] = 9
    assert "strips" in lazyops.fuse(lambda x, y: squared(x, y).topk(9)).explain(x, y)
    check_picks(x, y, 9)


@pytest.mark.parametrize("name", ["amin", "logsumexp"])
def test_gradients_where_one_term_has_all_the_weight(triton_target, name):
    x, y, _ = points(40)
    y[7] = y[3] = x[0] + 0.01
    check(
        lambda x, y: getattr(squared(x, y) * (1 if name == "amin" else -1e5), name)(1), x, y, gradients=True
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_go_in_as_they_are(triton_target, unrepaired, dtype):
    x, y, v = (each.to(dtype) for each in points(columns=16))
    for formula, tensors, products in (
        (dots, (x, y), 1),
        (gaussian, (x, y, v[:, :1]), 1),
        (gaussian, (x, y, v), 2),
    ):
        assert 1 <= lazyops.fuse(formula).source(*tensors).count("tl.dot(") <= products
        assert_accurate(lazyops.fuse(formula)(*tensors), formula(*(x.double() for x in tensors)), dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_read_where_they_lie_and_err_no_more_than_dense_ones(triton_target, unrepaired, dtype):
    x, y, v = (each.to(dtype) for each in points(70, 100, width=32, columns=16))
    x, shifted = x[3:], y.new_empty(101 * 32)[4:-28].view(100, 32).copy_(y)
    fused = lazyops.fuse(gaussian)
    assert "x_half" not in (source := fused.source(x, y, v)) and "y_half" not in source
    assert "y_half" in fused.source(x, shifted, v)

    def run(function, dtype):
        leaf = x.to(dtype).detach().requires_grad_()
        result = function(leaf, y.to(dtype), v.to(dtype))
        return result, *torch.autograd.grad(result, leaf, v[3:70].to(dtype))

    for ours, dense, exact in zip(
        run(fused, dtype), run(gaussian, dtype), run(gaussian, torch.float64), strict=True
    ):
        assert (ours - exact).norm() <= 2 * (dense - exact).norm()


def test_a_sum_of_dots_of_halves_has_no_guard(triton_target):
    x, y, v = (each.bfloat16() for each in points(70, 100, columns=16))
    v[-1, 0] = math.inf

    def formula(x, y, v):
        return dots(x, y).exp() @ v

    fused = lazyops.fuse(formula)
    assert "with no guard" in fused.source(x, y, v)
    assert_accurate(fused(x, y, v), formula(x.double(), y.double(), v.double()), torch.bfloat16)


def test_float64_and_old_devices_take_a_direct_schedule(triton_target, monkeypatch, tmp_path):
    tensors = points(40, columns=12)
    wide = [each.double() for each in tensors]
    assert "matrix" not in kinds(gaussian, *wide)
    assert_accurate(lazyops.fuse(gaussian)(*wide), gaussian(*wide), torch.float64)
    cards.pretend(monkeypatch, 75, tmp_path)
    assert "compute capability" in lazyops.fuse(gaussian).explain(*tensors)
    assert_accurate(lazyops.fuse(gaussian)(*tensors), gaussian(*wide), torch.float32)


def test_fast_precision_has_no_guard(triton_target):
    x, y, v = points(columns=12)
    x[:9] = y[:9]
    with lazyops.options(precision="fast"):
        for formula in (matern, SUMS["logsumexp"], lambda x, y, v: squared(x, y).amin(1)):
            assert "rejected" not in lazyops.fuse(formula).explain(x, y, v)
            exact = formula(x.double(), y.double(), v.double())
            assert 0 < (lazyops.fuse(formula)(x, y, v) - exact).norm() <= 1e-3 * exact.norm()
        nearest = LazyTensor(x)[:, None].sqdist(y).topk(3, 1, largest=False).indices
    assert_same(nearest, squared(x, y).topk(3, largest=False).indices)


AFTERMATHS = {
    "logarithm": lambda x, v: (-6 * squared(x, x)).exp().sum(1).log(),
    "logsumexp": lambda x, v: (-6 * squared(x, x)).logsumexp(1),
    "by hand": lambda x, v: (100 * dots(x, x) - (100 * dots(x, x)).logsumexp(1, keepdim=True)).exp() @ v,
    "shifted": lambda x, v: (
        ((squared(x, x.flip(1)).amin(1, keepdim=True) - squared(x, x.flip(1))) * 1e4).exp() @ v
    ),
}


@pytest.mark.parametrize("name", AFTERMATHS)
def test_what_is_made_of_a_sum_is_guarded_too(triton_target, name):
    x, _, v = points(70, 70, 64)
    check(AFTERMATHS[name], x, v)


def test_a_bump_at_a_distance_too_small_to_resolve(triton_target):
    x, y, v = points(40)
    check(lambda x, y, v: (-100 * (distances(x, y) / 1e-4 - 1.4) ** 2).exp() @ v, *clusters(7, 1e-4)(x, y), v)


def test_weights_that_are_rounded_to_halves_are_guarded(triton_target):
    x, y, v = points(40, columns=16)
    x, y = clusters(7, 1e-3)(x, y)
    result = lazyops.fuse(lambda x, y, v: (-squared(x, y) / 1e-6).exp().half() @ v)(x, y, v.half())
    assert_accurate(result, gaussian(x.double(), y.double(), v.half().double(), 1e-6), torch.float16)


@pytest.mark.parametrize("terms", [300, 301])
def test_operands_that_are_read_for_each_pair(triton_target, unrepaired, terms):
    (x, y, _), bias = points(70, terms, 64), torch.randn(70, terms)
    for stored in (bias, bias.T.contiguous().T):
        check(lambda x, y, b: (b - squared(x, y)).logsumexp(1), x, y, stored)
        check(lambda x, y, b: (b[..., None] * (x[:, None] - y[None])).sum(1), x, y, stored)
        check_picks(x, y, 3, key=lambda x, y, b=stored: squared(x, y) + b.abs())


SPELLINGS = {
    "scaled points": lambda x, y, w: (-squared(x / w, y / w)).exp().sum(1),
    "scaled gaps": lambda x, y, w: (-(((x[:, None] - y[None]) / w) ** 2).sum(-1)).exp().sum(1),
    "images": lambda x, y, w: (
        (-((x.view(-1, 1, 4, 3, 3) - y.view(-1, 4, 3, 3)) ** 2).sum((2, 3, 4))).exp().sum(1)
    ),
    "forces": lambda x, y, w: ((1 / (1 + squared(x, y)))[..., None] * (x[:, None] - y[None])).sum(1),
    "gap twice": lambda x, y, w: (-((x[:, None] - y[None]) * (x[:, None] - y[None])).sum(-1)).exp().sum(1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(triton_target, unrepaired, name):
    x, y, _ = points(100, 150, 36)
    check(SPELLINGS[name], x, y, 1 + torch.rand(36), gradients=name.startswith("scaled"))


@pytest.mark.parametrize("name", ["scaled points", "scaled gaps"])
def test_gradients_to_lengthscales_take_the_tensor_cores(programs, monkeypatch, name):
    thresholds.force(staging.Limits, stored_below=10**6)
    leaves = [torch.empty(shape, requires_grad=True) for shape in ((5000, 64), (6000, 64), (64,))]
    lazyops.fuse(SPELLINGS[name])(*leaves).sum().backward()
    direct = [x for x in programs[-1].kernels if x.name in ("vectors", "product") and x.limit is None]
    assert not direct and "matrix" in [kernel.name for kernel in programs[-1].kernels]


def test_64_bit_offsets(triton_target, monkeypatch):
    thresholds.force(staging.Limits, int32_below=0)
    x, y, v = points(40, 200, 20, batch=(2,))
    x[1, :5] = y[1, :5] = y[1, 100:105] = 9
    check(matern, x, y, v, gradients=True)
    check_picks(x, y, 3)
    check_picks(x, y, None)


def sharp_logsumexp(x, y, v):
    return (v[:, 0] - 300 * squared(x, y)).logsumexp(1)


SHARP = {
    "gaussian": lambda x, y, v: gaussian(x, y, v, 0.02),
    "logsumexp": sharp_logsumexp,
    "laplacian": lambda x, y, v: (-30 * distances(x, y)).exp() @ v,
}


def near_some_terms(columns=1, batch=()):
    x, y, v = points(40, 1000, 20, columns, batch)
    return y[..., ::25, :] + x * (torch.arange(40) % 2 / 50)[:, None], y, v


@pytest.mark.parametrize("name", SHARP)
def test_a_few_heavy_terms_are_repaired_in_their_parts(triton_target, repaired, unrepaired, name):
    tensors = near_some_terms()
    assert "repair" in kinds(SHARP[name], *tensors)
    check(SHARP[name], *tensors)


def test_repaired_gradients_in_strips(triton_target, repaired, monkeypatch):
    thresholds.force(finding.Limits, min_strip=1)
    thresholds.force(finding.Limits, row_bytes=40_000)
    x, y, v = near_some_terms()
    x = torch.cat([x, -x])

    def formula(x):
        return sharp_logsumexp(x, y.to(x.dtype), v.to(x.dtype))

    assert "repair" in kinds(formula, x) and "strips" in lazyops.fuse(formula).explain(x)
    check(formula, x, gradients=True)


def test_repaired_batches_and_columns(triton_target, repaired, unrepaired):
    check(SHARP["gaussian"], *near_some_terms(columns=3, batch=(2,)))


@pytest.mark.parametrize("spoil", ["cluster", "nan"])
def test_rows_with_errors_in_many_parts_or_special_terms(triton_target, repaired, spoil):
    x, y, v = near_some_terms()
    if spoil == "nan":
        v[700] = x[3, 0] = math.nan
    else:
        y[::3] = x[0] + y[::3] / 1000
    check(SHARP["gaussian"], x, y, v)


UNDER_A_MASK = ["sum", "logsumexp", "softmax", "min"]


def with_mask(name):
    """Ranges that start anywhere, two to a row, and one row that has none."""
    keep = [[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 1]]
    formula, masks = (
        test_blocks.FORMULAS[name],
        test_blocks.masks([0, 70, 71, 130], [0, 37, 150, 201, 300], keep),
    )
    return formula, *masks, *points(width=20, columns=12)


@pytest.mark.parametrize("name", UNDER_A_MASK)
def test_block_masks(triton_target, name):
    test_blocks.compare(*with_mask(name))


@pytest.mark.parametrize("name", UNDER_A_MASK)
def test_block_masks_take_the_tensor_cores(programs, name):
    formula, mask, _, *tensors = with_mask(name)
    formula(mask, *(LazyTensor(each.requires_grad_()) for each in tensors)).sum().backward()
    for program in programs[: 1 if name == "min" else 2]:
        assert any(each.name == "matrix" and "block mask" in each.summary for each in program.kernels)


def test_a_block_mask_leaves_ordinary_rows_sound(triton_target, unrepaired):
    test_blocks.compare(*with_mask("sum"))


def test_a_half_that_may_round_the_other_way_puts_no_row_in_doubt(triton_target, unrepaired):
    """The comparison makes the guard evaluate the formula twice, at nearly the same scores."""

    def formula(scores, rounded):
        return (rounded(scores).exp() + (scores > 99)).sum(1)

    x, y = ((torch.randn(count, 32) / 2).bfloat16().float() for count in (2000, 100))
    scores = LazyTensor(x).matmul(y.T, lazy=True) * 0.37
    sums = formula(scores, lambda each: each.bfloat16().float())
    exact = formula(x.double() @ y.double().T * 0.37, lambda each: each.bfloat16().double())
    assert ((sums - exact).abs() <= 2**-9 * exact).all()


SEARCHES = {
    "radius": lambda square, dot, first: square <= 22,
    "ring": lambda square, dot, first: (square.sqrt() > 4) & (square.sqrt() < 5) & (first > 0),
    "dots": lambda square, dot, first: dot >= 56,
    "not monotonic": lambda square, dot, first: (square - 20).abs() == 2,
    "both": lambda square, dot, first: dot > 3 * square,
}


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_settles_ties_and_special_values_directly(triton_target, name):
    thresholds.force(sweeps.Limits, min_steps=2)
    x, y = torch.randint(4, (2, 40, 17)).float(), torch.randint(4, (150, 17)).float()
    y[5], y[140, 3], y[7, 0] = x[1, 39], math.nan, math.inf
    rows = LazyTensor(x)[:, :, None]
    flags = SEARCHES[name](rows.sqdist(y), rows.dot(y), LazyTensor(x[..., :1]) - y[:, 0])
    assert "as_bits" in flags.source(nonzero=True)
    assert_same(flags.nonzero(), SEARCHES[name](squared(x, y), dots(x, y), x[..., :1] - y[:, 0]).nonzero())


def test_a_search_adds_up_long_dots_of_halves_on_the_tensor_cores(triton_target):
    x, y = (torch.randint(-2, 3, (count, 192)).bfloat16() for count in (200, 210))
    flags = LazyTensor(x)[:, None].dot(y) > 90
    assert "inner += " in flags.source(nonzero=True)
    assert_same(flags.nonzero(), (x.double() @ y.double().T > 90).nonzero())
