"""Ways to read a scan that is too large to store, none of which may repeat it or store it whole."""

import math

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from tests.gradients.test_gradients import check_gradients, gradients, lazily
from tests.operations.test_scans import NAMES, scanned
from tests.oracle import assert_accurate, assert_same


def exclusive(scan):
    return torch.cat([torch.ones(scan.shape[0], 1, dtype=scan.dtype), scan[:, :-1]], 1)


# Each takes a scan along axis 1, the pairs that were scanned, and three numbers for each column.
READERS = {
    "compositing": lambda s, pairs, v: (exclusive(s) * pairs) @ v,
    "rolled": lambda s, pairs, v: (torch.roll(s, 1, 1) * pairs) @ v,
    "a column's amax": lambda s, pairs, v: s.amax(0),
    "transposed": lambda s, pairs, v: s.T @ v[: s.shape[0]],
    "the max of all": lambda s, pairs, v: s.max(),
    "one row": lambda s, pairs, v: s[-1].softmax(0) @ v,
    "a row's topk": lambda s, pairs, v: s.topk(3, 1).values,
    "by the last column": lambda s, pairs, v: (s * s[:, -1:]).sum(0),
    "by the first row": lambda s, pairs, v: (s * s[:1]).sum(1),
}
CASES = [(reader, NAMES[k % len(NAMES)], k % 2 == 0) for k, reader in enumerate(READERS)]


def formula_of(reader, name, reverse):
    def formula(x, y, v):
        pairs = 1 + (x * y).sum(-1, **lazily(x)) / 20
        return READERS[reader](scanned(name, pairs, 1, reverse), pairs, v)

    return formula


def assert_linear(programs):
    for program in programs:
        assert not program.repeats_scans
        assert all(math.prod(each.shape) < 2**24 for each in program.temporaries())


@pytest.mark.parametrize(("reader", "name", "reverse"), [*CASES, ("compositing", "cumprod", False)])
def test_values_and_gradients_are_planned_in_strips(programs, reader, name, reverse):
    formula = formula_of(reader, name, reverse)
    tensors = [torch.empty(100_000, 1, 3), torch.empty(100_007, 3), torch.empty(100_007, 3)]
    gradients(lambda *leaves: formula(*map(LazyTensor, leaves)), tensors)
    assert len(programs) == 2
    assert_linear(programs)


@pytest.mark.parametrize(("reader", "name", "reverse"), CASES)
def test_values_and_gradients_in_strips(small_budget, reader, name, reverse):
    formula = formula_of(reader, name, reverse)
    tensors = [torch.randn(31, 1, 3), torch.randn(37, 3), torch.randn(37, 3)]
    with lazyops.options(backend="torch"):
        exact = formula(*(tensor.double() for tensor in tensors))
        assert_accurate(formula(*map(LazyTensor, tensors)), exact, torch.float32)
        check_gradients(formula, *tensors)


def test_candidates_are_selected_from_strip_by_strip(target, small_budget):
    x, y = torch.randint(1, 9, (13, 1)), torch.randint(-9, 9, (700,))
    scan = (LazyTensor(x) * y).cumsum(1, lazy=True)
    values = scan.topk(2, 1, lazy=True).values
    assert "strips" in values.explain()
    assert_same(values, (x * y).cumsum(1).topk(2, 1).values)


def batched_amax(x, y):
    return scanned("cumprod", 1 + x * y / 20, 2, reverse=True).amax((1, 2))


def test_a_different_row_of_each_batch_is_planned_in_strips(programs):
    tensors = [torch.empty(8, 20_000, 1), torch.empty(8, 1, 30_000)]
    gradients(lambda x, y: batched_amax(LazyTensor(x), y), tensors)
    assert_linear(programs)


def test_a_different_row_of_each_batch(small_budget):
    with lazyops.options(backend="torch"):
        check_gradients(batched_amax, torch.randn(3, 19, 1), torch.randn(3, 1, 23))


def test_a_rolled_scan_under_fuse(programs):
    def compositing(x, y, v):
        alpha = (x * y).sigmoid()
        return ((1 - alpha).cumprod(1).roll(1, 1) * alpha) @ v

    gradients(
        lazyops.fuse(compositing), [torch.empty(20_000, 1), torch.empty(30_000), torch.empty(30_000, 3)]
    )
    assert_linear(programs)


@pytest.mark.parametrize("length", [10_000, 100_000])
def test_a_reshaped_scan_is_not_stored_and_is_marked_as_slow(programs, length):
    pairs = LazyTensor(torch.empty(length, 1)) * torch.empty(length + 7)
    pairs.cumsum(1, lazy=True).reshape(length + 7, length).sum(1)
    pairs.cumsum(1, lazy=True).flatten().sum()
    assert [each.repeats_scans for each in programs] == [True, False]
    assert all(math.prod(each.shape) < 2**24 for each in programs[0].temporaries())


def test_the_last_of_a_long_product_has_many_programs(programs):
    LazyTensor(torch.empty(10**7)).cumprod(0, lazy=True)[-1].materialize()
    assert max(kernel.programs for kernel in programs[0].kernels) > 100
