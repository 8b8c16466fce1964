"""Gradients of sums with a cutoff, which share the work on a pair between passes and between sides."""

import math

import pytest
import torch

import lazyops
from lazyops import LazyTensor

BOX = 1.3


def energies(r, **lazy):
    r = r - BOX * (r / BOX).round()
    r2 = (r * r).sum(-1, **lazy)
    return ((1 + r2) ** -3).where((r2 > 0) & (r2 < 0.04), 0)


def total(x, y):
    return energies(x[:, None] - y).sum()


def points(count, seed, dtype=torch.float32):
    x = torch.rand(count, 3, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")
    return (BOX * x).to(torch.get_default_device(), dtype).requires_grad_()


def test_the_forward_pass_of_a_total_takes_the_gradient_to_its_rows():
    x, y = points(5000, 0), points(4000, 1).detach()
    forward, backward = lazyops.fuse(total).source(x, y, backward=True, target="c").split("backward pass:")
    assert "round_f32" in forward and "round_f32" not in backward


@pytest.mark.parametrize("scale", [-2.5, math.inf, math.nan])
def test_a_point_with_no_neighbour_gets_no_gradient_at_any_scale(target, scale):
    def gradients(function, dtype):
        leaves = points(60, 0, dtype), points(50, 1, dtype)
        return torch.cat(torch.autograd.grad(function(*leaves) * scale, leaves)).double()

    found = gradients(lambda x, y: energies(LazyTensor(x)[:, None] - y, lazy=True).sum(), torch.float32)
    exact = gradients(total, torch.float64)
    is_finite = exact.isfinite()
    assert (exact == 0).any() and torch.equal(found.isfinite(), is_finite)
    torch.testing.assert_close(found[is_finite], exact[is_finite], rtol=1e-5, atol=1e-5)


def test_second_gradients_of_a_total_with_a_cutoff():
    def squared(x):
        return energies(LazyTensor(x)[:, None] - x, lazy=True).sum() ** 2

    with lazyops.options(backend="torch"):
        assert torch.autograd.gradgradcheck(squared, points(30, 0, torch.float64), fast_mode=True)


def test_a_pair_and_its_mirror_image_share_their_distance(target):
    def sums(x, **lazy):
        return energies(x[:, None] - x, **lazy).sum(1, **lazy)

    x, exact = points(60, 0), points(60, 0, torch.float64)
    lazy, weights = sums(LazyTensor(x), lazy=True), torch.linspace(1, 2, 60)
    backward = lazy.source(backward=True, target="triton").split("backward pass:")[1]
    assert backward.count("libdevice.rint(") == 3
    (found,) = torch.autograd.grad(lazy.materialize(), x, weights)
    (expected,) = torch.autograd.grad(sums(exact), exact, weights.double())
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-5)
