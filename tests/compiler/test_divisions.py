"""Divisions by a shared divisor take shortcuts, and must still have the bits of the plain ones."""

import math

import numpy as np
import pytest
import torch

from lazyops import LazyTensor

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan]


def operands(dtype):
    """Each divisor has a row of dividends: of any size, and within three ulp of its multiples and halves."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)

    def of_any_size(*shape):
        exponents = rng.integers(info.minexp - info.nmant, info.maxexp, shape)
        return np.ldexp(rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape), exponents).astype(dtype)

    edges = [
        *SPECIAL,
        info.max,
        info.tiny,
        info.smallest_subnormal,
        1,
        1 + info.eps,
        2 - info.eps,
        0.1,
        -70.4,
    ]
    with np.errstate(all="ignore"):
        divisors = np.concatenate([np.array(edges, dtype), of_any_size(27)])[:, None]
        halves = np.round(2.0 ** rng.uniform(0, info.nmant + 2, (40, 371))) * rng.choice([-0.5, 0.5], 371)
        near = (divisors * halves * (1 + info.eps * rng.integers(-6, 7, halves.shape) / 2)).astype(dtype)
    return np.concatenate([near, of_any_size(40, 128), np.tile(np.array(edges, dtype), (40, 1))], 1), divisors


def assert_same_bits(formula, helper, plain, x, y, backend="triton"):
    lazy = [
        formula(LazyTensor(torch.tensor(row)), torch.tensor(each))
        for row, each in zip(x, y[:, 0], strict=True)
    ]
    assert helper in lazy[0].source(target=backend)
    found = torch.stack([each.materialize() for each in lazy]).cpu().numpy()
    with np.errstate(all="ignore"):
        expected = plain(x, y)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_remainder_is_exact(target, dtype):
    if target[0] == "torch":
        pytest.skip("torch's own is NaN where the quotient overflows")
    x, y = operands(dtype)
    if target == ("triton", "cpu"):  # where the long way is torch's
        with np.errstate(all="ignore"):
            x = np.where(np.isinf(x / y) & (y != 0), y, x)
    helper = "near_fmod" if target[0] == "c" else "fmod_by_reciprocal" if dtype is np.float32 else "fmod"
    assert_same_bits(LazyTensor.fmod, helper, np.fmod, x, y, target[0])
    # In C one far lane sends its neighbours the long way too.
    with np.errstate(all="ignore"):
        x = np.where(abs(x / y) < 1 / np.finfo(dtype).eps / 8, x, 0)
    assert_same_bits(LazyTensor.fmod, helper, np.fmod, x, y, target[0])


@pytest.mark.parametrize("rounding", ["round", "trunc"])
def test_a_rounded_quotient_is_exact(triton_target, rounding):
    lazy, plain = getattr(LazyTensor, rounding), getattr(np, rounding)
    assert_same_bits(
        lambda a, b: lazy(a / b), "divide_by_reciprocal", lambda a, b: plain(a / b), *operands(np.float32)
    )


@pytest.mark.parametrize(
    ("formula", "helper"),
    [
        (lambda r: r - 0.7 * (r / 0.7).round(), "divide_by_reciprocal"),
        (lambda r: r - 0.7 * (r / 0.7 + 0.5).floor(), "divide_by_reciprocal"),
        (lambda r: (r + 0.35) % 0.7 - 0.35, "fmod_by_reciprocal"),
        (lambda r: r * (r.abs().sqrt() / 0.7 < 1), "divide_by_reciprocal"),
        # A tiny quotient's last bit would show.
        (lambda r: r / 0.7, "divide"),
        (lambda r: (r / 0.7).ceil(), "divide"),
    ],
)
def test_which_divisions_share_a_reciprocal(formula, helper):
    x = torch.empty(3000)
    least = formula(LazyTensor(x)[:, None] - x).amin(1, lazy=True)
    assert f"def {helper}(" in least.source(target="triton")


def test_inverse_powers_of_one_base_share_a_division(target):
    def potential(r2):
        return r2**-6 + r2**-3

    x = torch.rand(70, generator=torch.Generator(target[1]).manual_seed(0)) + 0.5
    total = potential(LazyTensor(x)[:, None] + x).sum(1, lazy=True)
    assert total.source(target="c").count("1.0f /") == 1
    exact = potential(x.double()[:, None] + x).sum(1)
    torch.testing.assert_close(total.materialize().double(), exact, rtol=2e-6, atol=0)
