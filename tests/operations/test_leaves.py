import numpy as np
import pytest
import torch

import lazyops
from lazyops import LazyTensor
from tests.oracle import assert_same, check


@pytest.mark.parametrize(
    ("strides", "offset"), [((40, 1), 0), ((1, 35), 0), ((1, 1), 0), ((0, 1), 0), ((0, 0), 3), ((83, 2), 1)]
)
def test_any_strides(target, strides, offset):
    x = torch.randn(4000).as_strided((35, 40), strides, offset)
    assert_same(LazyTensor(x), x)
    check(lambda x: x.exp().sum(0), x)
    check(lambda x: x.exp().sum(1), x)


def test_an_expanded_input_is_not_copied(target):
    x = torch.tensor([2.0]).expand(10**6, 10**6)
    assert_same(LazyTensor(x)[:3, -50:].sum(1), torch.full((3,), 100.0))


def test_sixteen_dimensions(target):
    x = torch.randn((2,) * 8 + (1,) * 8)
    check(lambda x, y: (x * y).abs().sum(tuple(range(1, 16))), x, torch.randn((1,) * 12 + (2,) * 4))


def test_inputs_are_read_at_evaluation(target):
    x = torch.zeros(3, 3)
    expression = LazyTensor(x) + 1
    x[0, 1] = 5
    assert_same(expression, x + 1)
    x.t_()
    assert_same(expression, x + 1)


def test_a_result_is_a_new_tensor(target):
    x = torch.zeros(3)
    LazyTensor(x).materialize().add_(1)
    assert not x.any()


def test_a_negated_view_is_resolved():
    x = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert_same(LazyTensor(x), torch.tensor([-2.0, 4.0]))


@pytest.mark.parametrize(
    "variant",
    [
        lambda a: a,
        lambda a: a.T,
        lambda a: a[::-1, ::-2],
        lambda a: a.astype(">f4"),
        lambda a: np.broadcast_to(a[0], (3, 6)),
        lambda a: a > 5,
        lambda a: a[0, 0, ...],
    ],
)
@pytest.mark.parametrize("backend", ["torch", "triton", "c"])
@pytest.mark.filterwarnings("error")
def test_numpy_arrays(backend, variant):
    array = variant(np.arange(24, dtype=np.float32).reshape(4, 6))
    with lazyops.options(backend=backend):
        np.testing.assert_array_equal(LazyTensor(array).materialize().numpy(), array)


def test_a_numpy_array_shares_its_memory():
    array = np.zeros(3)
    backwards = LazyTensor(array[::-1])
    array[0] = 1
    assert backwards.materialize().tolist() == [0, 0, 1]


def test_arange(target):
    i, j = lazyops.arange(40)[:, None], lazyops.arange(50)[5::2]
    assert_same(((i * j) % 7).sum(1), ((torch.arange(40)[:, None] * torch.arange(50)[5::2]) % 7).sum(1))
    assert_same(lazyops.arange(5, dtype=torch.float64) / 2, torch.arange(5, dtype=torch.float64) / 2)
    assert_same(lazyops.arange(0), torch.arange(0))
    assert_same(lazyops.arange(1).expand(40).sum(), torch.tensor(0))
    assert_same(lazyops.arange(2**40)[-3:], torch.arange(2**40 - 3, 2**40))
