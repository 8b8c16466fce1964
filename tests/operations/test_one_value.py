"""A value has the same bits wherever it is computed, so it equals its own extremes and only winners tie.

The points are random, so no two values of a row are equal unless a point is repeated.
"""

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.lower import staging
from lazyops._expansion import selection
from tests import thresholds
from tests.campaign.random_gradients import lazily
from tests.gradients.test_gradients import check_gradients, distances, gradients
from tests.operations.test_elementwise import BINARY, UNARY
from tests.oracle import assert_accurate, kernels
from tests.sampling import IS_THOROUGH


def summed(terms, dim=-1):
    return terms.sum(dim, **lazily(terms))


def images(x, y):
    return summed((x[:, None] - y).unflatten(-1, (2, -1)) ** 2, (-1, -2))


PAIRS = {
    "distance": lambda x, y: distances(x, y).sqrt(),
    "score": lambda x, y: summed(x[:, None] * y) * 0.3 + y[:, 0],
    "logsumexp": lambda x, y: (x[:, None] + y).logsumexp(-1, **lazily(x)),
    "images": images,
}


def points(rows, terms, width, dtype=torch.float32):
    return torch.randn(rows, width, dtype=dtype), torch.randn(terms, width, dtype=dtype)


def assert_equals_its_extremes(d):
    least, third = d.min(1, True), d.topk(3, 1, largest=False).values[:, -1:]
    assert (d == d.min(1, True, lazy=True)).sum(1).eq(1).all()
    assert (d == least).materialize().sum(1).eq(1).all()
    assert (d <= third).sum(1).eq(3).all()
    assert (d == least).nonzero()[:, 0].tolist() == list(range(len(least)))


@pytest.mark.parametrize("name", PAIRS)
def test_a_long_sum_over_pairs(target, name):
    assert_equals_its_extremes(PAIRS[name](*map(LazyTensor, points(40, 50, 34))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(20, 30, 300), (310, 330, 300)], ids=["stored", "in sequence"])
def test_a_sum_of_two_levels(target, shape, dtype):
    if target in (("triton", "cpu"), ("torch", "cpu")) and shape[0] > 20 and not IS_THOROUGH:
        pytest.skip("is slow; LAZYOPS_TEST_ALL=1 runs it")
    d = distances(*map(LazyTensor, points(*shape, dtype)))
    assert_equals_its_extremes(d)
    assert (d[7] == d.max(1)[7].item()).sum() == 1


def test_on_the_tensor_cores(triton_target, small_matrices):
    d = distances(*map(LazyTensor, points(40, 70, 24)))
    assert "matrix" in kernels((d == d.min(1, True)).sum(1, lazy=True))
    assert_equals_its_extremes(d)


def test_with_many_columns_and_with_a_stored_copy(target):
    d = distances(*map(LazyTensor, points(40, 50, 20)))
    least = d.min(1, True)
    assert ((d == least).float() @ torch.ones(50, 24)).eq(1).all()
    assert (d - least).sign().sum(1).eq(49).all()
    assert (d.materialize() == least).sum(1).eq(1).all()


def test_a_kernel_sum_whose_gradient_shares_its_loop(target, low_thresholds):
    x, y = points(40, 300, 3)
    total = (-distances(LazyTensor(x.requires_grad_()), y)).exp().sum(1, lazy=True)
    assert (total == total.max()).sum() == 1


@pytest.mark.parametrize(
    ("spare_bytes", "dtype"),
    [(0, torch.float32), (0, torch.float64), (staging.Limits.spare_bytes, torch.float64)],
)
def test_a_scan_over_pairs(target, low_thresholds, monkeypatch, spare_bytes, dtype):
    thresholds.force(staging.Limits, spare_bytes=spare_bytes)
    x, y = map(LazyTensor, points(12, 70, 2, dtype))
    steps = distances(x, y).sin().exp() - 1.3
    sums = steps.cumsum(1, lazy=True)
    assert (sums == sums.min(1, True)).nonzero()[:, 0].tolist() == list(range(12))
    assert (sums <= sums.topk(3, 1, largest=False).values[:, -1:]).sum(1).eq(3).all()
    repeating = steps.where(torch.arange(70) % 2 == 0, 0).cumsum(1, lazy=True)
    (shares,) = gradients(lambda b: (repeating + b).amax(1), [torch.zeros(70, dtype=dtype)])
    assert shares.sum() == 12


def test_fused_with_the_minimum_looked_at(target):
    @lazyops.fuse
    def counts(x, y):
        d = torch.cdist(x, y)
        least = d.min(1, keepdim=True).values
        least.tolist()
        return (d == least).sum(1), (d <= d.topk(4, largest=False).values[:, -1:]).sum(1)

    assert [each.unique().tolist() for each in counts(*points(70, 80, 64))] == [[1], [4]]


def test_the_members_of_a_topk_are_ranked_by_their_exact_values(target, monkeypatch, empty_cache):
    thresholds.force(selection.Limits, sorted_elements=0)
    x, y = points(20, 400, 18)
    d = distances(LazyTensor(x), y)
    values, indices = d.topk(3, 1, largest=False)
    assert indices.equal(distances(x.double(), y.double()).topk(3, 1, largest=False).indices)
    assert values[:, 0].equal(d.min(1)) and (d <= values[:, -1:]).sum(1).eq(3).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [4, 40])
def test_a_near_tie_gets_no_gradient(target, length, dtype):
    x = torch.zeros(length, dtype=dtype)
    x[:3] = torch.tensor([1, 1, 1 - 16 * torch.finfo(dtype).eps], dtype=dtype)
    for formula in (lambda x: x.exp().amax(), lambda x: (-x.sinh()).min()):
        for function in (lambda x, f=formula: f(LazyTensor(x)), lazyops.fuse(formula)):
            (actual,) = gradients(function, [x])
            assert_accurate(actual, gradients(formula, [x.double()])[0], dtype)
            assert not actual[2:].any()


@pytest.mark.parametrize("name", PAIRS)
def test_repeated_points_share_the_gradient_and_a_close_value_gets_none(target, name):
    x, y = points(40, 20, 34)
    exact = PAIRS[name](x.double(), y.double())
    # Each point is there three times, the last time a few ulp behind.
    behind = torch.tensor([0, 0, 1e-6 * exact.amin(1).abs().max()]).float().repeat_interleave(20)
    (actual,) = gradients(lambda b: (PAIRS[name](LazyTensor(x), y.repeat(3, 1)) + b).amin(1), [behind])
    wins = exact.argmin(1).bincount(minlength=20) / 2
    assert actual.tolist() == [*wins.tolist(), *wins.tolist(), *[0] * 20]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torchs_functions_have_the_same_bits_wherever_an_element_lies(dtype):
    x, y = (LazyTensor((torch.rand(200, 1, dtype=dtype) * 0.8 + 0.1).repeat(1, 37)) for _ in range(2))
    results = [*(getattr(x, name)() for name in UNARY), *(getattr(x, name)(y) for name in BINARY)]
    with lazyops.options(backend="torch"):
        for result in results:
            assert ((result == result.amax(1, True)) | result.isnan()).all(), result


def test_equal_powers_share_the_gradient(target):
    x = torch.rand(64, 1).repeat(1, 37)
    check_gradients(lambda x: (x**1.3).sinh().amax(1), x, dense=lambda x: (x**1.3).sinh().mean(1))
