"""What is beyond a limit is refused before any work, and what is at the limit runs."""

import pytest
import torch

import lazyops
from lazyops import LazyTensor, ShapeError
from lazyops._evaluation import plans
from lazyops.keops import FormulaError
from lazyops.keops.torch import Genred
from tests.oracle import assert_accurate, assert_same, evaluated


def negated(x, times):
    for _ in range(times):
        x = -x
    return x


def test_a_graph_at_the_limit_needs_no_recursion():
    x = torch.rand(3, dtype=torch.float64)
    assert_accurate(negated(LazyTensor(x), 19_999), -x, torch.float64)


def test_one_more_node_is_refused_before_the_compiler_sees_it(monkeypatch):
    monkeypatch.setattr(plans, "for_compiler", None)
    expression = negated(LazyTensor(torch.rand(3, requires_grad=True)), 20_000)
    for name in ("materialize", "sum", "argmax", "nonzero", "source", "explain", "signature"):
        with pytest.raises(ValueError, match="the limit is 20,000 nodes"):
            getattr(expression, name)()
    assert "the limit is 20,000 nodes" in repr(expression)


@pytest.mark.parametrize(
    "grow",
    [
        lambda x: LazyTensor(torch.zeros([1] * 17)),
        lambda x: x + torch.zeros([1] * 17),
        lambda x: x[None],
        lambda x: x.unsqueeze(-1),
        lambda x: x.unfold(-1, 2, 1),
        lambda x: x.unflatten(-1, (2, 2)),
        lambda x: x.expand([1] * 16 + [4]),
        lambda x: x[..., torch.zeros(2, 2, dtype=torch.int64)],
        lambda x: torch.stack([x, x]),
    ],
)
def test_a_17th_dimension_is_refused_when_it_is_built(grow):
    with pytest.raises(ShapeError, match="17 dimensions, and the limit is 16"):
        grow(LazyTensor(torch.zeros([1] * 15 + [4])))


def test_16_dimensions_with_their_gradient(target):
    def formula(x):
        return torch.topk(x.softmax(-1) * x.flip(9), 2).values + x.amax((8, -1), keepdim=True)

    x = torch.rand([1] * 8 + [2] * 7 + [5], dtype=torch.float64, requires_grad=True)
    results = evaluated(formula(LazyTensor(x))), formula(x)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in results))


def test_a_length_that_int64_cannot_index_is_refused(target):
    rows = lazyops.arange(2**40)
    with pytest.raises(ShapeError, match=r"limit of 2\*\*62"):
        (rows[:, None] + rows).flatten()[-3:].sum()
    with pytest.raises(ShapeError, match=r"limit of 2\*\*62"):
        LazyTensor(torch.ones(1)).expand(2**64).sum()
    assert_same((rows[:, None] - rows)[-2:, :2], 2**40 - torch.tensor([[2, 3], [1, 2]]))
    assert_same(lazyops.arange(2**62)[-2:], 2**62 - torch.tensor([2, 1]))


@pytest.mark.parametrize("formula", [f"Sum(OneHot(a, {2**63}))", f"BSpline(SumT(a, {10**9}), a, {10**8})"])
def test_a_short_string_cannot_ask_for_an_endless_graph(formula):
    with pytest.raises(FormulaError, match="at most"):
        Genred(formula, ["a = Vi(1)"])
