"""In the log semiring a term of -inf has a gradient of 0. The oracle puts a very low number in its place."""

import math

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from tests.oracle import evaluated

INF = math.inf

FORMULAS = {
    "logsumexp": lambda x: x.logsumexp(1),
    "two axes": lambda x: x.view(2, 2, -1).logsumexp((1, 2)),
    "logaddexp": lambda x: x[:, 1:].logaddexp(x[:, :-1]),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "one term": lambda x: x[:, :1].logcumsumexp(1),
    "pairs": lambda x: (x[:, None] + x[None] / 3).logsumexp(2),
}


def scores(length):
    x = torch.randn(4, length, dtype=torch.float64)
    x[:2], x[2, :2], x[3, 1::2] = -INF, -INF, -INF
    return x


def derivatives(function, x, is_possible):
    """The gradient, and the second derivative along one direction."""
    x = x.clone().requires_grad_()
    value = function(x)
    weights = torch.linspace(1, 2, value.numel(), dtype=x.dtype).view(value.shape) * is_possible
    (first,) = torch.autograd.grad(value, x, weights, create_graph=True)
    direction = torch.linspace(-1, 2, x.numel(), dtype=x.dtype).view(x.shape)
    return first.detach(), torch.autograd.grad(first, x, direction)[0] if first.requires_grad else 0 * weights


def expected(formula, x):
    low = x.clamp(min=-200)
    first, second = derivatives(formula, low, formula(x) > -INF)
    return first, second.expand_as(first)


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("name", FORMULAS)
def test_two_orders(target, name, length):
    formula, x = FORMULAS[name], scores(length)
    actual = derivatives(lambda x: evaluated(formula(LazyTensor(x))), x, True)
    torch.testing.assert_close(actual, expected(formula, x))
    assert not actual[0][x == -INF].any()


@pytest.mark.parametrize("name", FORMULAS)
def test_fused_and_forward_mode(any_backend, name):
    formula, x = FORMULAS[name], scores(20)
    torch.testing.assert_close(derivatives(lazyops.fuse(formula), x, True), expected(formula, x))
    direction = torch.randn_like(x)
    _, actual = torch.func.jvp(lambda x: evaluated(formula(LazyTensor(x))), (x,), (direction,))
    _, exact = torch.func.jvp(formula, (x.clamp(min=-200),), (direction,))
    torch.testing.assert_close(actual, exact * (formula(x) > -INF))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_last_of_a_scan(target, dtype):
    x = torch.tensor([-INF, -INF, 2], dtype=dtype, requires_grad=True)
    LazyTensor(x).logcumsumexp(0)[-1].backward()
    assert x.grad.tolist() == [0, 0, 1]


@pytest.mark.parametrize("name", ["logsumexp", "logaddexp", "logcumsumexp"])
def test_nan_still_spreads(target, name):
    x = torch.tensor([[-INF, math.nan], [0, 0]], requires_grad=True)
    evaluated(FORMULAS[name](LazyTensor(x))).sum().backward()
    assert x.grad[0].isnan().all() and x.grad[1].isfinite().all()


@pytest.mark.parametrize("states", [4, 20])
def test_a_left_to_right_model(target, states):
    def likelihood(start, moves, emissions):
        for emitted in emissions:
            start = (start[:, None] + moves).logsumexp(0) + emitted
        return start.logsumexp(0)

    def gradients(function, tensors):
        leaves = [each.clone().requires_grad_() for each in tensors]
        return torch.autograd.grad(function(*leaves), leaves)

    moves = torch.rand(states, states).triu().tril(1).log()
    tensors = torch.eye(states)[0].log(), moves, torch.randn(3, states)
    exact = gradients(likelihood, [each.clamp(min=-200).double() for each in tensors])
    torch.testing.assert_close(
        gradients(lazyops.fuse(likelihood), tensors), exact, check_dtype=False, atol=1e-6, rtol=1e-5
    )
