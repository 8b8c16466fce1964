"""Integer division raises where torch's does on a CPU, and never traps."""

import contextlib
import functools
import operator

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from tests.oracle import assert_same, evaluated, kernels

DIVISIONS = {
    "floor": operator.floordiv,
    "remainder": operator.mod,
    "fmod": torch.fmod,
    "trunc": functools.partial(torch.div, rounding_mode="trunc"),
}


def raising(target):
    """torch does not look on a GPU."""
    return (
        pytest.raises(RuntimeError, match="ZeroDivision") if target[1] == "cpu" else contextlib.nullcontext()
    )


@pytest.mark.parametrize("name", DIVISIONS)
def test_a_zero_in_a_tensor_or_a_number(target, name):
    divide, x = DIVISIONS[name], torch.tensor([7, 8, -9])
    for bad, good in ((torch.tensor([2, 0, 0]), torch.tensor([2, -3, 4])), (0, -2)):
        for function in (lambda a, b: divide(LazyTensor(a), b).materialize(), lazyops.fuse(divide)):
            assert_same(function(x, good), divide(x, good))
            with raising(target):
                function(x, bad)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: (100 // (x[:, None] - y)).sum(1),
        lambda x, y: (x[:, None] % (y - 7))[:, :3].amax(0),
        lambda x, y: ((x // (y[7:8] != 7)) > 3).nonzero(),
        lambda x, y: (x.to(torch.uint8) // (y[:30] + 249).to(torch.uint8)).cumsum(0),
        lambda x, y: x.int() // (y == 107).sum().int(),
    ],
    ids=["pairwise", "sliced away", "bool", "wrapped", "count"],
)
def test_a_zero_that_is_computed(target, formula):
    x, y = torch.arange(30), torch.arange(40)
    assert_same(formula(LazyTensor(x), LazyTensor(y + 100)), formula(x, y + 100))
    with raising(target), lazyops.options(check_bounds=False):
        evaluated(formula(LazyTensor(x), LazyTensor(y)))


def test_a_modulus_inside_a_scan(target):
    def products(x, modulus):
        return lazyops.associative_scan(lambda a, b: a * b % modulus, x, 0)

    x = torch.tensor([3, 5, 6, 2])
    assert products(x, 7).tolist() == [3, 1, 6, 5]
    for zero in (0, torch.tensor(0)):
        with raising(target):
            products(x, zero)


def test_nothing_is_divided_in_an_empty_result(target):
    assert_same(
        LazyTensor(torch.ones(0, 2, dtype=torch.int64)) // torch.tensor([0, 1]), torch.ones(0, 2).long()
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_the_least_integer_over_minus_one_wraps(target, dtype):
    least = torch.iinfo(dtype).min
    x, y = LazyTensor(torch.tensor([least, 7], dtype=dtype)), torch.tensor([-1, -1], dtype=dtype)
    results = lazyops.stack([divide(x, by) for by in (y, -1) for divide in DIVISIONS.values()])
    assert results.materialize().tolist() == [[least, -7], [0, 0], [0, 0], [least, -7]] * 2


def test_numbers_and_lengths_take_no_kernel_to_check():
    x = LazyTensor(torch.arange(2000).view(40, 50))
    assert len(kernels(x // 3)) == len(kernels(x.T.reshape(-1) + 1)) == 1 < len(kernels(3 // x))


def test_a_divisor_that_cannot_be_zero_takes_no_kernel_to_check(target):
    x, small = torch.arange(-20, 20), torch.arange(40, dtype=torch.uint8)
    result = LazyTensor(x) // (lazyops.arange(41)[1:] + LazyTensor(small))
    assert_same(result, x // (torch.arange(1, 41) + small))
    assert len(kernels(result)) == 1
