import pytest
import torch

from lazyops import LazyTensor
from tests.operations.test_elementwise import DTYPES
from tests.oracle import assert_same, check

NAMES = ["sum", "amax", "amin", "argmax", "argmin"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("dim", "keepdim"), [(0, False), (1, True), (-1, False), (None, False), (None, True)]
)
def test_along_any_axis(target, name, dim, keepdim):
    x = torch.randint(-20, 20, (19, 3, 70)).float()
    expected = getattr(x * 2, name)(() if dim is None and "arg" not in name else dim, keepdim)
    assert_same(getattr(LazyTensor(x) * 2, name)(dim, keepdim), expected)
    assert_same(getattr(LazyTensor(x) * 2, name)(dim, keepdim, lazy=True), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(target, dtype):
    x = torch.randint(-100, 100, (3, 40)).to(dtype)
    comparable = x.int() if dtype == torch.bool else x
    assert_same(LazyTensor(x).sum(1), x.double().sum(1).to(x.sum().dtype))
    assert_same(LazyTensor(x).cumsum(1), x.double().cumsum(1).to(x.sum().dtype))
    assert_same(LazyTensor(x).max(1), x.amax(1))
    assert_same(tuple(LazyTensor(x).min_argmin(1)), (x.amin(1), comparable.argmin(1)))


def test_several_dims_and_a_dtype(target):
    x = torch.rand(5, 20, 30)
    check(lambda x: x.sum((0, 2)), x)
    check(lambda x: x.amin([-1, 1], keepdim=True), x)
    check(lambda x: x.amax(dim=torch.tensor(1)).sum(axis=0, keepdims=True), x)
    assert_same(LazyTensor(x * 9).sum(1, dtype=torch.int32), (x * 9).sum(1, dtype=torch.int32))


def test_the_return_type_follows_lazy_alone():
    x = LazyTensor(torch.rand(2, 3))
    for name in (*NAMES, "max", "min", "cumsum"):
        assert type(getattr(x, name)(1)) is torch.Tensor
        assert type(getattr(x, name)(1, lazy=True)) is LazyTensor
    assert [type(each) for each in x.max_argmax(1, lazy=True)] == [LazyTensor, LazyTensor]
    assert type(x @ x.T) is torch.Tensor
    assert type(x.sqdist(x)) is type(x.matmul(x.T, lazy=True)) is LazyTensor


def test_torch_max_returns_indices_too(target):
    x = torch.randn(4, 50)
    result = torch.max(LazyTensor(x), 1, keepdim=True)
    assert_same((result.values, result.indices), tuple(x.max(1, keepdim=True)))
    assert_same(torch.min(LazyTensor(x)), x.min())


def test_no_dimensions_and_empty_ones(target):
    single, empty = torch.tensor(3, dtype=torch.int32), torch.empty(0, 3)
    for name in (*NAMES, "cumsum"):
        assert_same(getattr(LazyTensor(single), name)(0), getattr(single, name)(0))
    assert_same(LazyTensor(empty).exp().sum(0), torch.zeros(3))
    assert_same(LazyTensor(empty).max(1), torch.empty(0))
    assert_same(LazyTensor(empty).T @ empty, torch.zeros(3, 3))


def test_an_axis_that_the_value_does_not_depend_on(target):
    x = torch.randn(5, 1)
    for name in (*NAMES, "cumsum"):
        check(lambda x, name=name: getattr(x.expand(5, 40), name)(1), x)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((20,), (20,)),
        ((7, 20), (20,)),
        ((20,), (20, 7)),
        ((40, 20), (20, 35)),
        ((2, 1, 5, 20), (3, 20, 4)),
        ((20,), (3, 20, 4)),
        ((3, 4, 1), (1, 2)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_matmul(target, left, right, dtype):
    a, b = torch.randint(-5, 5, left).to(dtype), torch.randint(-5, 5, right).to(dtype)
    expected = (a.double() @ b.double()).to(dtype)
    assert_same(LazyTensor(a) @ b, expected)
    assert_same(a @ LazyTensor(b), expected)


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumsum(target, dim, reverse):
    x = torch.randint(-9, 9, (70, 3, 130)).float()
    expected = (x * 2).flip(dim).cumsum(dim).flip(dim) if reverse else (x * 2).cumsum(dim)
    assert_same((LazyTensor(x) * 2).cumsum(dim, reverse=reverse), expected)


def test_nested_reductions(target):
    x, y = torch.rand(40, 1, 20), torch.rand(1, 50, 20)

    def formula(x, y, **lazy):
        distances = (x - y).abs().sum(2, **lazy)
        weights = (distances.amin(1, keepdim=True, **lazy) - distances).exp()
        weights = weights / weights.sum(1, keepdim=True, **lazy)
        return (weights.amax(0, **lazy).cumsum(0, **lazy) * distances).sum(1)

    check(lambda x, y: formula(x, y, lazy=True), x, y, dense=formula)


def test_an_iteration_stays_lazy_for_many_steps(target):
    def formula(cost, **lazy):
        potential = cost[0]
        for _ in range(30):
            potential = (cost + potential[:, None]).amin(0, **lazy) - potential * 0.5
        return potential

    for states in (3, 20):
        check(lambda cost: formula(cost, lazy=True), torch.rand(states, states), dense=formula)


def test_reductions_of_different_lengths_in_one_formula(target):
    def formula(a, b, c, **lazy):
        return a.sum(1, **lazy) * b.amax(1, **lazy) + b.argmin(1, **lazy) - c.sum(**lazy)

    tensors = torch.rand(9, 30), torch.rand(9, 45), torch.rand(20, 20)
    check(lambda *each: formula(*each, lazy=True), *tensors, dense=formula)


@pytest.mark.parametrize("width", [4, 8, 16])
def test_a_few_comparisons_in_rows_that_fill_no_vector(target, width):
    x = torch.randn(71, width) - 1
    lazy = LazyTensor(x)
    assert_same((lazy > 0).any(1), (x > 0).any(1))
    assert_same((lazy < 0).all(1), (x < 0).all(1))
    assert_same((lazy > 0).int().amax(1), (x > 0).int().amax(1))


def test_a_long_product_of_factors_near_one_does_not_drift(target):
    x = 1 + torch.randn(3, 400_000) / 1e4
    torch.testing.assert_close(LazyTensor(x).prod(1).double(), x.double().prod(1), rtol=1e-6, atol=0)
