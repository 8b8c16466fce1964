"""The quick sines and cosines of Triton's sums, beside float64."""

import math

import pytest
import torch

import lazyops
from lazyops import LazyTensor

ULP = 2.0**-23


def angles():
    """Of every size, and the floats nearest to zeros of both functions."""
    sizes = torch.cat([torch.linspace(-40, 127, 1500).exp2(), 20 * torch.rand(1500), 2**17 * torch.rand(500)])
    zeros = (torch.cat([torch.arange(200), torch.randint(80_000, (300,))]).double() * math.pi / 2).float()
    values = torch.cat([sizes, zeros])
    return (values * (torch.randint(2, values.shape) * 2 - 1))[torch.randperm(len(values))]


def terms(x):
    """Each angle in a row of its own, and a weight for which the row's sum is one term."""
    return LazyTensor(x)[:, None] * torch.ones(32), torch.eye(32)[5]


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_lone_wave_keeps_its_digits_near_its_zeros(triton_target, name):
    angle, weight = terms(x := angles())
    total = (getattr(angle, name)() * weight).sum(1, lazy=True)
    assert f"quick_{name}" in total.source()
    exact = getattr(x.double(), name)()
    scale = torch.where(x.abs() > 2**17, 1, exact.abs())
    assert ((total.materialize() - exact).abs() <= 3 * ULP * scale).all()


def test_a_phasor_is_right_for_any_angle_and_a_small_sine_keeps_its_digits(triton_target):
    angle, weight = terms(x := angles())
    total = ((1j * angle).exp() * weight).sum(1, lazy=True)
    assert "paired_sin" in total.source()
    error = total.materialize() - (1j * x.double()).exp()
    assert (error.abs() <= (6 + x.abs().clamp(max=20) * 1.5) * ULP).all()
    assert (error.imag.abs() <= 4e-6 * x.abs()).all()


def test_infinities_and_nan_give_nan(triton_target):
    angle, weight = terms(torch.tensor([math.inf, 1, math.nan, -math.inf]).repeat(64))
    for wave in (angle.sin(), angle.cos(), angle.sin() + angle.cos()):
        assert (wave * weight).sum(1).isnan().tolist() == [True, False, True, True] * 64


@pytest.mark.parametrize(
    "formula",
    [
        lambda a: (1 - a.cos()).sum(1),
        lambda a: a.cos().amax(1),
        lambda a: (a.sin() * (a.sin() > 0.5)).sum(1),
        lambda a: (a / a.cos()).sum(1),
        lambda a: (100 * a.cos()).logsumexp(1),
        lambda a: a.double().cos().sum(1),
    ],
)
def test_a_wave_whose_last_bits_show_is_the_librarys(formula):
    fused = lazyops.fuse(lambda x, y: formula(x[:, None] - y))
    source = fused.source(*torch.empty(2, 5000), target="triton")
    assert "near_angle" not in source and ("tl.cos" in source or "tl.sin" in source)


@pytest.mark.parametrize(("rows", "width"), [(3, 2), (300, 2), (300, 64)])
def test_sums_of_waves_with_their_gradients_on_any_tile(triton_target, small_matrices, rows, width):
    def both(x, y, c):
        return torch.view_as_real((9j * (x @ y.T)).exp() @ c)[:, 1] + (x @ y.T).cos().mean(1)

    x, y, c = (
        torch.randn(rows, width),
        torch.randn(500, width) / width**0.5,
        torch.randn(500, dtype=torch.cfloat),
    )
    found = []
    for function, *leaves in ((lazyops.fuse(both), x, y, c), (both, x.double(), y.double(), c.cdouble())):
        result = function(*(each.requires_grad_() for each in leaves))
        found.append([result, *torch.autograd.grad(result.sum(), leaves)])
    for own, exact in zip(*found, strict=True):
        assert (own - exact).norm() <= 1e-5 * exact.norm()
