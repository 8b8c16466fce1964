"""Passes over the same rows share a kernel, and a handful of rows share one pass over many terms."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.schedule.gpu import general
from tests import thresholds
from tests.oracle import assert_accurate, assert_same


def rms(x, w):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w


def standardised(x, dims):
    return (x - x.mean(dims, keepdim=True)) / (x.var(dims, keepdim=True) + 1e-5).sqrt()


def in_range(x):
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    return (x - low) / (high - low)


def in_groups(x, w):
    return standardised(x.view(len(x), 2, -1), -1).view(x.shape) * w[:, None, None]


# Each has its function and the shapes of its arguments.
FORMULAS = {
    "softmax": (lambda x: (x / 0.7).softmax(-1), [(7, 100)]),
    "softmax of channels": (lambda x: x.log_softmax(1), [(2, 21, 19)]),
    "entropy": (lambda x: (x.softmax(-1) * x.log_softmax(-1)).sum(-1), [(2, 3, 64)]),
    "rms": (rms, [(21, 600), (600,)]),
    "layer": (lambda x, w, b: standardised(x, -1) * w + b, [(2, 150, 33), (33,), (33,)]),
    "instance": (lambda x: standardised(x, (1, 2)), [(3, 12, 18)]),
    "groups": (in_groups, [(2, 6, 4, 5), (6,)]),
    "heads": (lambda x: F.normalize(x.unflatten(1, (3, 20)), dim=-1).flatten(1), [(5, 60)]),
    "flattened": (lambda x, w: rms(x.view(-1, 40), w).view_as(x), [(3, 7, 40), (40,)]),
    "cosine": (lambda x, y: (F.normalize(x, dim=1) * F.normalize(y, dim=1)).sum(1), [(5, 50), (5, 50)]),
    "range": (in_range, [(5, 50)]),
}


def kernels_of(function, *tensors, **request):
    return re.findall(
        r"^  ([a-z]+)[_\d]* ->", lazyops.fuse(function).explain(*tensors, **request), re.MULTILINE
    )


def with_gradients(function, tensors):
    tensors = [each.detach().requires_grad_() for each in tensors]
    result = function(*tensors)
    seed = torch.arange(result.numel()).view(result.shape).sin().to(result.dtype)
    return result.detach(), *torch.autograd.grad(result, tensors, seed)


def check(name, dtype=torch.float32):
    function, shapes = FORMULAS[name]
    tensors = [torch.randn(shape, dtype=dtype) for shape in shapes]
    assert "rows" in kernels_of(function, *tensors)
    exact = with_gradients(function, [each.double() for each in tensors])
    for actual, expected in zip(with_gradients(lazyops.fuse(function), tensors), exact, strict=True):
        assert_accurate(actual, expected, dtype)


@pytest.mark.parametrize("name", FORMULAS)
def test_held_rows(triton_target, low_thresholds, name):
    check(name)


@pytest.mark.parametrize("name", ["softmax", "layer"])
def test_walked_rows(triton_target, low_thresholds, monkeypatch, name):
    thresholds.apply(monkeypatch, "long_rows")
    monkeypatch.setitem(FORMULAS, "layer", (FORMULAS["layer"][0], [(2, 3, 70), (70,), (70,)]))
    check(name, torch.float64)


@pytest.mark.parametrize("name", ["softmax", "layer", "heads"])
def test_rows_in_c(low_thresholds, name):
    with lazyops.options(backend="c"):
        check(name)


def test_special_values_spread_as_in_torch(target, low_thresholds):
    x = torch.randn(5, 37) * 1e4
    x[0, 3], x[1, 4], x[2, 5:], x[3] = math.nan, math.inf, -math.inf, -math.inf
    assert_accurate(LazyTensor(x).softmax(1), x.double().softmax(1), x.dtype)


def test_a_row_that_is_read_elsewhere_waits_for_it(target, low_thresholds):
    def function(x):
        sums = x.exp().sum(1, keepdim=True)
        return x / sums, x / sums.flip(0), x / sums.T

    x = torch.randn(20, 20)
    for actual, expected in zip(lazyops.fuse(function)(x), function(x.double()), strict=True):
        assert_accurate(actual, expected, x.dtype)


@pytest.mark.parametrize("name", ["softmax", "rms", "layer", "range"])
def test_each_pass_of_a_large_formula_reads_its_rows_in_one_kernel(name):
    function, shapes = FORMULAS[name]
    shapes = [(8, 4096, 1000), *[(1000,)] * (len(shapes) - 1)]
    tensors = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    found = kernels_of(function, *tensors, target="triton", capability=90, backward=True)
    # The last elementwise kernel adds the column sums of the eight batches.
    assert [each for each in found if each != "merge"] == [
        "rows",
        "rows",
        *["elementwise"] * (len(shapes) > 1),
    ]


def test_a_quotient_of_zero_keeps_its_bits(triton_target):
    values = torch.tensor([0.0, -0.0, 1e-45, -1e-38, 3.0, 3e38, math.inf, -math.inf, math.nan])
    actual, expected = (LazyTensor(values)[:, None] / values).materialize(), values[:, None] / values
    assert_same(actual, expected)
    assert actual.signbit()[expected == 0].equal(expected.signbit()[expected == 0])


def test_a_handful_of_rows_read_their_terms_once():
    def nearest(x, y):
        return ((x[:, None] - y) ** 2).sum(-1).argmin(1)

    x, y = torch.empty(5, 40, device="meta"), torch.empty(10**7, 40, device="meta")
    source = lazyops.fuse(nearest).source(x, y, target="triton", capability=90)
    assert (source.count("tl.load(x "), source.count("tl.load(y ")) == (5, 1)


@pytest.mark.parametrize(("rows", "width"), [(1, 9), (3, 3), (13, 3), (3, 40)])
def test_a_handful_of_rows_against_many_terms(triton_target, rows, width):
    thresholds.force(general.Limits, many_points=200)
    x, y = torch.randn(rows, width), torch.randn(700, width)
    distances, exact = LazyTensor(x)[:, None].sqdist(y), torch.cdist(x.double(), y.double()) ** 2
    assert_accurate((-distances).logsumexp(1), (-exact).logsumexp(1), x.dtype)
    assert_same(distances.argmin(1), exact.argmin(1))
