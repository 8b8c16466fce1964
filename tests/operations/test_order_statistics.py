"""Medians, quantiles and k-th values of all elements, beside dense torch."""

import math
import random

import numpy as np
import pytest
import torch

from lazyops import LazyTensor
from tests.campaign import seeds
from tests.operations.test_bins import gaps, same_with_gradients, sides
from tests.oracle import assert_same

pytestmark = pytest.mark.usefixtures("any_backend")
NAN, INF = math.nan, math.inf
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
WAYS = ("linear", "lower", "higher", "midpoint", "nearest")


def hard_values(choices, dtype, count):
    """Any bits, neighbours, or a few values that many share."""
    bits = torch.randint(256, (count, dtype.itemsize), dtype=torch.uint8)
    if (kind := choices.choice(["any", "neighbours", "ties", "round"])) == "neighbours":
        bits[:, 1:] = bits[0, 1:].clone()
    values = bits.view(dtype)[:, 0]
    if kind == "round":
        values = torch.randint(-3, 4, (count,)).to(dtype)
        odd = [-0.0, NAN, INF, -INF] if dtype.is_floating_point else [torch.iinfo(dtype).min]
        values[:: choices.choice([2, 7])] = choices.choice(odd)
    return values[torch.randint(min(count, 3), (count,))] if kind == "ties" else values


@pytest.mark.parametrize("seed", seeds(45))
def test_any_values_of_any_dtype(seed):
    choices, dtype = random.Random(seed), [*FLOATS, *INTEGERS][seed % 9]
    torch.manual_seed(seed)
    x = hard_values(choices, dtype, choices.choice([1, 2, 51, 200]))
    for name in ("median", "nanmedian"):
        assert_same(getattr(LazyTensor(x), name)(), getattr(x, name)())
        values, index = getattr(torch, name)(LazyTensor(x), 0)
        assert_same(values, getattr(x, name)(0).values)
        assert_same(x[index], values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
def test_the_median_of_pairs(target, dtype):
    x, y = ((torch.randn(size) * 50).to(dtype) for size in (21, 70))
    assert_same((LazyTensor(x)[:, None] * y).median(), (x[:, None] * y).median())


def test_quantiles_of_pairs_have_torchs_gradients(target):
    q = torch.tensor([0.9, 0.25], dtype=torch.float32)
    leaves = [each.requires_grad_() for each in (torch.rand(9), torch.rand(20), q)]
    found = [gaps(wrap(leaves[0]), leaves[1]).quantile(q) for wrap in (LazyTensor, lambda x: x)]
    torch.testing.assert_close(*([x, *torch.autograd.grad(x[0] + 2 * x[1], leaves)] for x in found))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["quantile", "nanquantile"])
def test_each_interpolation(name, way):
    x, y = torch.randn(11), torch.randn(1)
    for q in (0.7, 0.3, 0, 1, torch.tensor(0.25), torch.tensor([0.5, 0.05, 0.5])):
        for values in (x, x.where(x > -0.5, NAN), x * NAN):
            actual = getattr(LazyTensor(values)[:, None] - y, name)(q, interpolation=way)
            expected = getattr(values[:, None] - y, name)(q, interpolation=way)
            torch.testing.assert_close(actual, expected, rtol=2**-22, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_many_quantiles_at_once(dtype):
    x, q = torch.randn(40, dtype=dtype), torch.rand(300, dtype=dtype)
    actual = gaps(LazyTensor(x), x).quantile(q, keepdim=True, interpolation="nearest")
    assert_same(actual, gaps(x, x).quantile(q, keepdim=True, interpolation="nearest"))


def untied(d):
    return d + torch.arange(d.numel()).view(d.shape) / 2**16


GRADIENTS = {
    "ties share": lambda d: d.median() * 3,
    "nan is left out": lambda d: d.where(d > 1, NAN).nanmedian(),
    "one tie takes all": lambda d: d.flatten().median(0).values,
    "a few rows": lambda d: d.view(2, 3, -1).median(-1, keepdim=True).values,
    # Which of several ties torch's quantile takes is not defined.
    "quantiles of columns": lambda d: untied(d)[:, :4].quantile(torch.tensor([0.3, 0.8]).double(), dim=0),
    "nanquantile": lambda d: untied(d).where(d > 1, NAN).nanquantile(0.4),
    "a bandwidth": lambda d: (-d / d.median()).exp().sum(1),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name):
    same_with_gradients(lambda wrap, x, y: GRADIENTS[name](gaps(wrap(x), y)), *sides(torch.float64, 12, 30))


def test_second_and_forward_derivatives():
    x, y = torch.randn(12).double(), torch.randn(30).double()
    same_with_gradients(lambda wrap, x, y: gaps(wrap(x), y).exp().median(), x, y, order=2)
    found = [
        torch.func.jvp(lambda x, wrap=wrap: gaps(wrap(x), y).quantile(0.3), (x,), (x.cos(),))
        for wrap in (LazyTensor, lambda x: x)
    ]
    torch.testing.assert_close(*found)


def test_vmap_gives_each_cloud_its_median():
    x = torch.randn(3, 20)
    found = torch.func.vmap(lambda x: gaps(LazyTensor(x), x).median())(x)
    assert_same(found, torch.stack([gaps(each, each).median() for each in x]))


@pytest.mark.parametrize("k", [1, 9000, 131 * 130])
def test_kthvalue_takes_the_first_of_its_ties(k):
    x, y = sides(n=131, m=130)
    x[5] = NAN
    values, indices = gaps(LazyTensor(x), y).view(-1).kthvalue(k)
    assert_same(values, (d := gaps(x, y).view(-1)).kthvalue(k).values)
    assert_same(indices, d.isclose(values, 0, 0, equal_nan=True).nonzero()[0, 0])


def test_nans_share_the_gradient_of_a_median_that_is_nan():
    x = torch.tensor([1, NAN, 2, NAN], requires_grad=True)
    assert_same(*(torch.autograd.grad(each.median(), x)[0] for each in (LazyTensor(x), x)))


@pytest.mark.parametrize("target", [("c", "cpu")], indirect=True)
def test_more_pairs_than_torchs_quantile_takes(target):
    x = torch.rand(4200)
    expected = np.quantile(gaps(x, x).numpy().astype(np.float64), 0.375, method="lower")
    assert gaps(LazyTensor(x), x).quantile(0.375, interpolation="lower") == expected


def test_the_median_of_nothing():
    for dtype in (torch.float32, torch.int64):
        assert_same(LazyTensor(x := torch.zeros(0, 3, dtype=dtype)).median(), x.median())
    assert_same(LazyTensor(torch.tensor(2.0)).median(), torch.tensor(2.0))


def test_a_median_takes_two_passes_and_no_wait():
    x = LazyTensor(torch.empty(100_000))
    text = gaps(x, x).median(lazy=True).explain(target="triton")
    assert text.count("atomic operation") == 2 and "bounds checks" not in text and "local" not in text


@pytest.mark.parametrize("statistic", [LazyTensor.median, lambda d: d.quantile(0.3)])
def test_the_backward_pass_counts_nothing_again(programs, statistic):
    x = torch.empty(5000, requires_grad=True)
    statistic(gaps(LazyTensor(x), x)).backward()
    counting = [[x for x in each.tasks if x.scatters and len(x.axes) == 2] for each in programs]
    assert list(map(len, counting)) == [2, 0]


MISTAKES = {
    "needs numbers": lambda x: x.bool().median(),
    "is empty": lambda x: x[:0].median(0),
    "float32 or float64": lambda x: x.half().quantile(0.5),
    "no elements": lambda x: x[:0].quantile(0.5),
    "but has 1.5": lambda x: x.quantile(1.5),
    "but has -1": lambda x: x.nanquantile(torch.tensor([0.5, -1])),
    "one dtype": lambda x: x.quantile(torch.tensor(0.5).double()),
    "a number or a vector": lambda x: x.quantile(torch.zeros(1, 1)),
    "interpolation must": lambda x: x.quantile(0.5, interpolation="cubic"),
    "k = 5 is out of range": lambda x: x.kthvalue(5),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_raise_as_in_torch(message):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        MISTAKES[message](torch.arange(4.0))
    with pytest.raises(expected.type, match=message):
        MISTAKES[message](LazyTensor(torch.arange(4.0)))
