"""Means, products, variances, norms, quantifiers and the softmax family."""

import math
from math import inf, nan

import pytest
import torch

from lazyops import LazyTensor
from tests.operations.test_elementwise import DTYPES, FLOATS
from tests.oracle import assert_accurate, assert_same, check

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

NAMES = ["mean", "prod", "var", "std", "norm", "any", "all", "logsumexp"]
ORDERS = [2, 1, 0, inf, -inf, 3, 0.5, 2.5, -1, -0.7]
SPECIAL = [[1, nan, 3], [inf, inf, 3], [-inf, 0, 0], [-inf, -inf, -inf], [inf, -inf, 1], [0, 0, 0], [2, 0, 1]]


def near_one(*shape):
    return 1 + 0.2 * torch.randn(shape)


def check_reduction(name, x, dim, keepdim=False):
    def dense(x):
        if name == "prod" and not isinstance(dim, int):  # torch's takes one dim
            for axis in range(x.ndim) if dim is None else dim:
                x = x.prod(axis, True)
            return x.reshape(x.sum(dim, keepdim).shape)
        every = tuple(range(x.ndim)) if name == "logsumexp" and dim is None else dim
        return getattr(x, name)(dim=every, keepdim=keepdim)

    check(lambda x: getattr(x, name)(dim=dim, keepdim=keepdim), x, dense=dense)


@pytest.mark.parametrize("name", NAMES)
def test_along_any_axes(target, name):
    x = near_one(3, 2, 19)
    x = x > (1.3 if name == "any" else 0.7) if name in ("any", "all") else x
    for dim, keepdim in [(0, False), (-1, True), ((2, 0), False), (None, True)]:
        check_reduction(name, x, dim, keepdim)


def test_the_return_type_follows_lazy_alone():
    x = LazyTensor(torch.rand(2, 3))
    for name in NAMES:
        assert type(getattr(x, name)(axis=1, keepdims=True)) is torch.Tensor
        assert type(getattr(x, name)(lazy=True)) is LazyTensor
    assert {type(each) for each in (x.softmax(0), x.log_softmax(0), x.dist(x), x.dot(x))} == {LazyTensor}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(target, dtype):
    x = (torch.rand(3, 9) * 3.5).to(dtype)
    for name in NAMES:
        if dtype.is_floating_point or name in ("prod", "any", "all"):
            check_reduction(name, x, 1)
        elif name == "logsumexp":
            assert_accurate(LazyTensor(x).logsumexp(1), x.double().logsumexp(1), torch.float32)
        else:
            with pytest.raises(TypeError, match=rf"{name} needs floats.*\(3, 9\)"):
                getattr(LazyTensor(x), name)(dim=1)


@pytest.mark.parametrize("length", [7, 8, 9, 15, 16, 17, 31, 32, 33, 255, 256, 257])
def test_lengths_around_the_tiles(target, length):
    def formula(x, **lazy):
        results = [x.mean(1, **lazy), x.prod(1, **lazy), x.var(1, **lazy), x.norm(-1, 1, **lazy)]
        return torch.stack([*results, (x - 50).logsumexp(1, **lazy), x.softmax(1)[:, -1]])

    x = near_one(2, length)
    results = formula(LazyTensor(x), lazy=True).materialize()
    for actual, exact in zip(results, formula(x.double()), strict=True):
        assert_accurate(actual, exact, torch.float32)


@pytest.mark.parametrize("name", NAMES)
def test_nan_and_infinities(target, name):
    check_reduction(name, torch.tensor(SPECIAL), 1)


@pytest.mark.parametrize("name", NAMES)
def test_no_dimensions_empty_ones_and_single_elements(target, name):
    for x, dim in [
        (torch.tensor(-2.0), 0),
        (torch.empty(0, 3), 0),
        (torch.empty(0, 3), 1),
        (near_one(3, 1), 1),
    ]:
        check_reduction(name, x, dim, keepdim=True)


@pytest.mark.parametrize("name", NAMES)
def test_an_axis_that_the_value_does_not_depend_on(target, name):
    check(lambda x: getattr(x.expand(3, 20), name)(dim=1), near_one(3, 1))


def test_a_dtype_converts_first(target):
    n, x = torch.randint(1, 9, (2, 9)), near_one(2, 9).half()
    assert_accurate(LazyTensor(n).mean(1, dtype=torch.float64), n.double().mean(1), torch.float64)
    assert_same(LazyTensor(n).prod(1, dtype=torch.int16), n.prod(1).short())
    assert_accurate(LazyTensor(x).norm(3, 1, dtype=torch.float32), x.double().norm(3, 1), torch.float32)
    assert_accurate(LazyTensor(n).softmax(1, dtype=torch.float32), n.double().softmax(1), torch.float32)


def test_halves_overflow_only_if_the_result_does(target):
    x = (near_one(2, 40) * 20000).half()
    for formula in (
        lambda x: x.mean(1),
        lambda x: x.std(1),
        lambda x: x[:, :4].norm(2, 1),
        lambda x: x[:, :4].norm(3, 1),
        lambda x: x[:, :4].norm(-1.5, 1),
        lambda x: x.logsumexp((0, 1)),
    ):
        check(formula, x)


def test_many_trues(target):
    x = torch.ones(256, dtype=torch.bool)
    assert LazyTensor(x).any().item() is LazyTensor(x).all().item() is True
    assert LazyTensor(x * 0.25).all().item() is LazyTensor(x * 2**32).any().item() is True
    assert_same(LazyTensor(x * 2).any(()), x)


@pytest.mark.parametrize("dim", [1, (0, 1)])
def test_variance_far_from_zero(target, dim):
    x = 1e4 + 0.01 * torch.randn(3, 300)
    check(lambda x: x.var(dim), x)
    x[:, 0] = 0
    check(lambda x: x.std(dim), x)


def test_equal_values_have_no_variance(target):
    x = torch.tensor([[0.1], [1e4 / 3], [-3e38]]).repeat(1, 37)
    assert_same(LazyTensor(x).var(1), torch.zeros(3))
    assert_same(LazyTensor(x).std(1), torch.zeros(3))


def test_corrections(target):
    x = torch.randn(2, 5)
    for correction in (0, 1.5, -1, 5, 7):
        check(lambda x, correction=correction: x.var(1, correction=correction), x)
    check(lambda x: x.std(1, False, True), x)
    check(lambda x: x.var(False), x)
    with pytest.raises(TypeError, match="not both"):
        LazyTensor(x).var(unbiased=True, correction=0)


@pytest.mark.parametrize("p", ORDERS)
def test_norms_and_distances_of_every_order(target, p):
    x, y = torch.randn(3, 1, 5), torch.randn(4, 5)
    check(lambda x, y: x.dist(y, p), x, y, dense=lambda x, y: (x - y).norm(p, -1))
    check(lambda x: x.norm(p, 1), torch.tensor(SPECIAL))
    check(lambda x: x.norm(p, (0, 2), True), x)


def test_norms_of_nothing(target):
    empty = LazyTensor(torch.empty(2, 0))
    for p in (0, 0.5, 1, 3):
        assert_same(empty.norm(p, 1), torch.zeros(2))
    for p in (inf, -inf, -1):
        with pytest.raises(RuntimeError, match=r"norm: .*\(2, 0\)"):
            empty.norm(p, 1)


@pytest.mark.parametrize("width", [1, 64])
@pytest.mark.parametrize("p", [1, 2, 3])
def test_distances_do_not_cancel(target, width, p):
    x = torch.full((1, 1, width), 100000.0)
    y = x[0].clone()
    y[0, -1] += 3
    assert_accurate(LazyTensor(x).dist(y, p), torch.full((1, 1), 3.0).double(), torch.float32)


def test_distances_and_dots_of_integers(target):
    a, b = torch.tensor([[0, 200]], dtype=torch.uint8), torch.tensor([[3, 196]], dtype=torch.uint8)
    assert_same(LazyTensor(a).dist(b), torch.tensor([5.0]))
    assert_same(LazyTensor(a.long() + 2**40).dist(b.long() + 2**40, 1), torch.tensor([7.0]))
    assert_same(LazyTensor(a > 0).dist(b > 0, 0), torch.tensor([1.0]))
    assert_same(LazyTensor(a).int().dot(b), torch.tensor([39200]))
    assert_same(LazyTensor(a > 0).dot(b > 0), torch.tensor([1]))


def test_dot_broadcasts(target):
    check(lambda x, y: x.dot(y), near_one(3, 1, 20), near_one(4, 20), dense=lambda x, y: (x * y).sum(-1))
    for name in ("dot", "dist"):
        with pytest.raises(RuntimeError, match=rf"{name}: shapes \(2, 3\) and \(2,\)"):
            getattr(LazyTensor(torch.ones(2, 3)), name)(torch.ones(2))


def test_logsumexp_at_infinity(target):
    x = torch.tensor([[-inf, 0, 0], [-inf, -inf, -inf], [inf, inf, 3]])
    assert_accurate(LazyTensor(x).logsumexp(1), torch.tensor([math.log(2), -inf, inf]).double(), x.dtype)
    assert_same(LazyTensor(x[:, :0]).logsumexp(1), torch.full((3,), -inf))
    for rows in ([0, 1], [1, 1], [0, 2], [1, 2]):
        check(lambda x: x.logsumexp((0, 1)), x[rows])


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
class TestSoftmax:
    @pytest.mark.parametrize("dtype", FLOATS)
    def test_every_float(self, target, name, dtype):
        check(lambda x: getattr(x, name)(dim=0), (torch.randn(20, 3) * 3).to(dtype))

    def test_huge_and_masked_scores(self, target, name):
        x = torch.randn(6, 40)
        x[0] *= 1e30
        x[1] += 1e6
        x[2], x[3, 1:], x[4, :35] = -1e9, -1e9, -inf
        for actual, row in zip(getattr(LazyTensor(x), name)(1).materialize(), x, strict=True):
            assert_accurate(actual, getattr(row.double(), name)(0), x.dtype)

    def test_edges(self, target, name):
        for x in (torch.tensor(SPECIAL), torch.tensor(3.0), torch.empty(2, 0), torch.empty(0, 2)):
            check(lambda x: getattr(x, name)(-1), x)

    def test_of_pairs_that_are_reduced(self, target, name):
        x, y, v = torch.randn(5, 1, 3), torch.randn(40, 3), torch.rand(40, 2)
        exact = getattr((x.double() * y).sum(-1), name)(1) @ v.double()
        assert_accurate(getattr(LazyTensor(x).dot(y), name)(1) @ v, exact, x.dtype)
