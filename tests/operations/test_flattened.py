"""Reductions of pairs that were flattened first."""

import math

import pytest
import torch

import lazyops
from lazyops._expansion import flattened
from tests import thresholds
from tests.oracle import assert_same

ENDINGS = {
    "sum": lambda s: [s.flatten().square().sum(0)],
    "softmax": lambda s: [s.flatten(1).softmax(1).view(s.shape).sum(2), s.flatten().logsumexp(0)],
    "max": lambda s: [*s.flatten(1).max(1), *s.flatten().min(0), *s.flatten(0, 1).max(0)],
    "amax": lambda s: [s.flatten(1).amax(1)],
    "sole amax": lambda s: [s.flatten().max(), s.flatten(1).amin(1)],
    "topk": lambda s: [s.flatten(1).topk(5).values],
    "selected": lambda s: [s[s != 3].argmax(), s[s > 1].argmin()],
}


def points(batch, rows, terms, width):
    """Small integers, so that many pairs tie."""
    return [torch.randint(3, (batch, count, width)).double().requires_grad_() for count in (rows, terms)]


@pytest.mark.parametrize("name", ENDINGS)
def test_matches_torch_with_gradients(target, name):
    thresholds.force(flattened.Limits, min_length=0, pairwise=0)

    def function(x, y):
        return ENDINGS[name](x @ y.mT)

    x, y = points(2, 19, 23, 3)
    if name in ("topk", "sole amax"):  # without ties
        x = x + torch.rand_like(x)
        y = y + torch.rand_like(y)
    found = []
    for results in (lazyops.fuse(function)(x, y), function(x, y)):
        total = sum(each.square().sum() for each in results if each.requires_grad) + 0 * (x.sum() + y.sum())
        found.append([*results, *torch.autograd.grad(total, (x, y))])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("largest", [False, True])
def test_the_first_of_equal_pairs_wins_and_nan_is_largest(target, largest):
    thresholds.force(flattened.Limits, min_length=0, pairwise=0)
    x, y = (each.detach() for each in points(2, 19, 23, 2))
    x[1, 7, 0] = math.nan
    lazy, dense = lazyops.LazyTensor(x).matmul(y.mT, lazy=True).flatten(1), (x @ y.mT).flatten(1)
    values, indices = dense.sort(dim=1, descending=largest, stable=True)
    assert_same(lazy.topk(9, largest=largest).values, values[:, :9])
    assert_same(lazy.topk(9, largest=largest).indices, indices[:, :9])
    assert_same(lazy.argmax(1), dense.argmax(1))


def test_a_large_score_cancels_against_its_shift_in_both_passes(target):
    thresholds.force(flattened.Limits, min_length=0)
    x, y = (torch.randn(count, 20, requires_grad=True) for count in (150, 160))
    loss = lazyops.fuse(
        lambda x, y: (x @ y.T * 3000).flatten().softmax(0).view(150, 160).sum(1).square().sum()
    )(x, y)
    assert loss == 1 and not any(each.any() for each in torch.autograd.grad(loss, (x, y)))


@pytest.mark.parametrize("name", [name for name in ENDINGS if name != "selected"])
def test_no_kernel_walks_all_pairs_in_one_loop(programs, name):
    x, y = torch.empty(2, 2, 20_000, 64)
    lazyops.fuse(lambda x, y: ENDINGS[name](x @ y.mT))(x, y)
    lengths = [fold.var.extent for each in programs for task in each.tasks for fold in task.folds()]
    assert max(lengths) <= 200_000
