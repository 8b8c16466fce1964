import math
import operator

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyops
from lazyops import LazyTensor
from tests.oracle import TOLERANCE, assert_same, check, widened

UNARY = [
    "neg", "abs", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sin", "cos",
    "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "sigmoid", "erf",
    "erfc", "erfinv", "lgamma", "floor", "ceil", "round", "trunc", "frac", "sign", "relu", "square",
    "reciprocal", "isnan", "isinf", "isfinite", "logical_not", "nan_to_num",
]  # fmt: skip
BINARY = [
    "add", "sub", "mul", "div", "floor_divide", "remainder", "fmod", "pow", "minimum", "maximum", "atan2",
    "hypot", "copysign", "xlogy", "logaddexp", "eq", "ne", "lt", "le", "gt", "ge", "logical_and",
    "logical_or", "logical_xor",
]  # fmt: skip
INTEGER_BINARY = [
    "add", "sub", "mul", "floor_divide", "remainder", "fmod", "pow", "minimum", "maximum", "eq", "lt", "ge",
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift",
]  # fmt: skip
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]
AWKWARD = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.5,
    -1.5,
    3.0,
    0.1,
    -7.0,
    1e-5,
    60.0,
    math.inf,
    -math.inf,
    math.nan,
]


def assert_each_close(actual, exact, dtype):
    actual = actual.materialize()
    assert actual.dtype == dtype
    torch.testing.assert_close(actual, exact.to(dtype), rtol=TOLERANCE.get(dtype, 0), atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", UNARY)
def test_unary_function(target, name, dtype):
    x, function = torch.tensor(AWKWARD, dtype=dtype), getattr(torch, name)
    exact = function(x) if name == "nan_to_num" else function(x.double())
    assert_each_close(function(LazyTensor(x)), exact, function(x).dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", BINARY)
def test_binary_function(target, name, dtype):
    x, function = torch.tensor(AWKWARD, dtype=dtype), getattr(torch, name)
    lazy = function(LazyTensor(x)[:, None], LazyTensor(x))
    assert_each_close(lazy, function(x.double()[:, None], x.double()), function(x, x).dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("name", INTEGER_BINARY)
def test_integer_function(target, name, dtype):
    a = torch.tensor([0, 1, -1, 7, -7, 100, -100, 127], device="cpu").to(dtype)[:, None]
    b = torch.tensor([1, 2, -2, 3, -3, 7, 8, 33, 70, -1], device="cpu").to(dtype)
    function, device = getattr(torch, name), target[1]
    assert_same(function(LazyTensor(a.to(device)), b.to(device)), function(a, b).to(device))


@pytest.mark.parametrize("name", ["add", "mul", "minimum", "maximum", "lt", "ge", "eq", "bitwise_xor", "div"])
def test_bool_function(target, name):
    flags, function = torch.tensor([False, True]), getattr(torch, name)
    assert_same(function(LazyTensor(flags)[:, None], flags), function(flags[:, None], flags))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, -2.5, 2.0, 0.3, 17, 33.5])
def test_power_of_a_number(target, exponent):
    x = torch.tensor(AWKWARD)
    assert_each_close(LazyTensor(x) ** exponent, x.double() ** exponent, torch.float32)


@pytest.mark.parametrize("source", DTYPES)
def test_conversion(target, source):
    x = torch.tensor([0, 1, 2.75, 100.3, 0.004, 127]).to(source)
    # One formula, since each would be a compile on a GPU.
    pieces = [LazyTensor(x).to(dtype).double() * 3.0**k for k, dtype in enumerate(DTYPES)]
    expected = [x.to(dtype).double() * 3.0**k for k, dtype in enumerate(DTYPES)]
    torch.testing.assert_close(sum(pieces).materialize(), sum(expected), rtol=1e-13, atol=0)
    assert_same(LazyTensor(x.double()).to(source), x)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_halves_are_computed_in_float32(target, dtype):
    x = (torch.rand(50) + 200).to(dtype)
    assert_same((LazyTensor(x) * 1024 + 1) / 1024, ((x.float() * 1024 + 1) / 1024).to(dtype))
    assert_same(LazyTensor(torch.tensor([0.1, 0.2], dtype=dtype)) == 0.1, torch.tensor([True, False]))


OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod]
OPERATORS += [operator.pow, operator.lt, operator.ge, operator.eq]


@pytest.mark.parametrize("op", OPERATORS)
def test_numbers_tensors_and_arrays_mix_in_on_either_side(op):
    x, other = torch.tensor([0.5, 2.0, 3.0]), torch.tensor([2.0, 2.0, 0.25])
    for raw, dense in ((2, 2), (2.5, 2.5), (np.float32(2), 2.0), (other, other), (other.numpy(), other)):
        torch.testing.assert_close(op(LazyTensor(x), raw).materialize(), op(x, dense))
        torch.testing.assert_close(op(raw, LazyTensor(x)).materialize(), op(dense, x))


OPERANDS = st.sampled_from([True, 2, 2.5]) | st.builds(
    lambda dtype, shape: torch.ones(shape, dtype=dtype),
    st.sampled_from(DTYPES),
    st.sampled_from([(), (1,), (3,), (2, 1), (2, 3), (0, 1)]),
)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([*OPERATORS, operator.and_]), OPERANDS.filter(torch.is_tensor), OPERANDS)
def test_shapes_and_promotion_follow_torch(op, a, b):
    try:
        expected = op(a, b)
    except RuntimeError:
        with pytest.raises((lazyops.ShapeError, lazyops.DTypeError)):
            op(LazyTensor(a), b)
    else:
        lazy = op(LazyTensor(a), b)
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: x.clamp(-0.5, 0.5),
        lambda x, y: torch.clamp(x, max=y),
        lambda x, y: x.clamp_min(0.25),
        lambda x, y: torch.where(x > y, x, 0.25),
        lambda x, y: torch.where(x > y, 1, 2) * y,
        lambda x, y: x.where(y < 0, y),
        lambda x, y: x.masked_fill(~(y < 0) & (x < 1), -math.inf),
        lambda x, y: torch.add(x, y, alpha=3),
        lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        lambda x, y: torch.div((9 * x).long(), 2, rounding_mode="trunc"),
        lambda x, y: torch.pow(2, x) + torch.max(x, y),
        lambda x, y: torch.div(300, (y.abs() * 9 + 1).to(torch.uint8)).to(x.dtype, non_blocking=True) * x,
        lambda x, y: torch.round(x, decimals=1) + (y * 100).round(decimals=-1),
        lambda x, y: torch.nn.functional.relu(x) + torch.special.expit(y),
        lambda x, y: (x > 0).sign() + (9 * y).int().abs().floor().sqrt() * x,
    ],
)
def test_ops_with_more_arguments(target, formula):
    check(formula, torch.randn(5, 1), torch.randn(7))


def test_a_raw_tensor_can_be_the_receiver():
    x, mask = torch.randn(4), torch.tensor([True, False, True, False])
    assert_same(x.masked_fill(LazyTensor(mask), 0), x.masked_fill(mask, 0))
    assert_same(lazyops.where(mask, x, 1), torch.where(mask, x, 1))


def test_integer_numbers_wrap_as_in_torch(target):
    x = torch.tensor([1, 200], dtype=torch.uint8)
    assert_same(LazyTensor(x) + 300, torch.tensor([45, 244], dtype=torch.uint8))
    assert_same(LazyTensor(x.long()) + (2**62 + 1), x.long() + (2**62 + 1))


def test_numbers_beyond_float32_become_infinite(target):
    assert_same(LazyTensor(torch.ones(2)) * -1e300, torch.full((2,), -math.inf))


def test_division_and_square_root_are_correctly_rounded(target):
    n = torch.arange(1.0, 4000.0)
    assert_same(LazyTensor(n * 7) / n, torch.full_like(n, 7))
    assert_same(LazyTensor(n * n).sqrt(), n)
    # Inside a loop too, where a comparison would show the last bit.
    assert (LazyTensor(n * 7) / n == 7).sum() == len(n)


def test_subnormal_numbers_survive(target):
    x = torch.tensor([1e-40, 3e-42])
    for function in (torch.log, torch.sqrt, torch.ceil):
        assert_each_close(function(LazyTensor(x)), function(widened(x)), torch.float32)


def test_negation_keeps_the_sign_of_zero(target):
    assert_same(1 / -LazyTensor(torch.tensor([0.0, -0.0])), torch.tensor([-math.inf, math.inf]))


def test_equal_products_cancel(target):
    x = torch.randn(100)
    assert_same(LazyTensor(x) * x - LazyTensor(x.clone()) * x, torch.zeros(100))
