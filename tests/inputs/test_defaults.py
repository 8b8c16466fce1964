"""torch's default dtype and device count as they are at each call, whatever was cached before."""

from contextlib import contextmanager

import pytest
import sympy
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._evaluation import plans
from tests.inputs.entry_points import DATA, ENTRY_POINTS, squares
from tests.inputs.test_data import assert_close
from tests.oracle import evaluated

COUNTS = torch.tensor([[1, 2, 3], [6, 5, 4]])
N = sympy.Symbol("n")


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def halved(x):
    return x / 2 + torch.ones(3) + torch.arange(3.0) + torch.eye(2, 3) + torch.full((3,), 0.5)


def later_if_larger(a, b):
    return torch.where(b / 1 > a / 1, b, a)


FUSED = lazyops.fuse(halved)
FOLLOWING_THE_DTYPE = {
    "division": (lambda x: LazyTensor(x) / 2, lambda x: x / 2),
    "a float": (lambda x: (LazyTensor(x) * 0.5).cumsum(1), lambda x: (x * 0.5).cumsum(1)),
    "logsumexp": (lambda x: LazyTensor(x).logsumexp(1), lambda x: x.logsumexp(1)),
    "where": (lambda x: lazyops.where(x > 2, 1.5, 0), lambda x: torch.where(x > 2, 1.5, 0)),
    "arange": (lambda x: lazyops.arange(4).sqrt(), lambda x: torch.arange(4).sqrt()),
    "fuse": (FUSED, halved),
    "from_sympy": (lambda x: lazyops.from_sympy(N / 4, n=x), lambda x: x / 4),
    "kernel": (lambda x: lazyops.kernels.Linear()(x, x), lambda x: x @ x.T / 1),
    "keops": (lambda x: lazyops.keops.torch.Pm([1.0, 2.0]).sum(0), lambda x: torch.tensor([[1.0, 2.0]])),
}


@pytest.mark.parametrize("name", FOLLOWING_THE_DTYPE)
def test_results_follow_the_default_dtype_from_call_to_call(name):
    ours, dense = FOLLOWING_THE_DTYPE[name]
    for dtype in (torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float32):
        with default_dtype(dtype):
            torch.testing.assert_close(evaluated(ours(COUNTS)), dense(COUNTS))


def test_a_combine_function_follows_the_default_dtype():
    """In float32 the two are equal."""
    x = torch.tensor([2**24, 2**24 + 1])
    for dtype in (torch.float32, torch.float64, torch.float32):
        with default_dtype(dtype):
            assert lazyops.associative_scan(later_if_larger, x, 0)[1] == later_if_larger(*x)


@pytest.mark.parametrize(
    "setting",
    [lambda: default_dtype(torch.float16), lambda: torch.device("meta"), torch.inference_mode],
    ids=["float16", "meta", "inference"],
)
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_defaults_do_not_reach_data_that_has_a_dtype_and_a_device(name, setting):
    plans.plan_for.cache_clear()
    entry = ENTRY_POINTS[name]
    arguments, expected = entry.arguments(), entry.dense(*entry.arguments())
    with setting():
        actual = evaluated(entry.ours(*arguments))
    assert_close(actual, expected)
    assert_close(entry.ours(*arguments), expected)


@pytest.mark.parametrize(
    ("default", "dtype"), [(torch.float16, torch.float64), (torch.float64, torch.float32)]
)
def test_gradients_do_not_depend_on_the_default_dtype(default, dtype):
    def loss(pairs):
        return (
            pairs.amax(1).sum()
            + pairs.var(0).sum()
            + (pairs > 1).where(pairs < 9, False).sum() * pairs.mean()
        )

    x, y = DATA["x"].to(dtype, copy=True).requires_grad_(), DATA["y"].to(dtype).repeat(3, 1)
    expected = torch.autograd.grad(loss(squares(x, y)), x)
    with default_dtype(default):
        actual = torch.autograd.grad(loss(LazyTensor(x)[:, None].sqdist(y)), x)
    torch.testing.assert_close(actual, expected)


def test_a_formula_without_data_follows_the_default_device():
    total, ones = lazyops.arange(4), lazyops.fuse(lambda: torch.ones(3).cumsum(0))
    for _ in range(2):
        assert (total.sum().item(), ones().tolist()) == (6, [1, 2, 3])
        with torch.device("meta"):
            for evaluate in (total.sum, ones):
                with pytest.raises(lazyops.DeviceError, match="meta"):
                    evaluate()


@pytest.mark.gpu
def test_fused_factories_take_a_default_gpu():
    ones = lazyops.fuse(lambda: (torch.ones(3) + torch.arange(3)).cumsum(0))
    with lazyops.options(backend="triton"), torch.device("cuda"):
        torch.testing.assert_close(ones(), torch.tensor([1.0, 3.0, 6.0]))
