"""What is remembered from one operation or step to the next spares the work, and changes no result."""

import pytest
import torch
from torch.testing import assert_close

from lazyops import fuse
from lazyops._frontends import torch_functions
from lazyops._frontends.fuse import reshapings, stages

pytestmark = pytest.mark.usefixtures("any_backend")


def _impure(function):
    """Its body runs at each call."""
    calls = []

    def noted(*args):
        calls.append(None)
        return function(*args)

    return fuse(noted)


def _views(x):
    y = (x * 2).transpose(0, 1)
    view, copy = y[1:, None].expand(-1, 2, -1), y.reshape(-1)
    y[1] += 1
    return view, copy, y.unsqueeze(0)


def test_remembered_views_follow_their_operands_layout():
    fused, x = _impure(_views), torch.randn(3, 4, dtype=torch.float64)
    for given in [x, x.T.contiguous().T, x.float(), x.T] * 2:
        for needs_gradient in (False, True):
            given = given.detach().requires_grad_(needs_gradient)
            actual, expected = fused(given), _views(given)
            assert_close(actual, expected, check_stride=True)
            if needs_gradient:
                losses = (sum(each.square().sum() for each in side) for side in (actual, expected))
                assert_close(*(torch.autograd.grad(loss, given) for loss in losses))


@pytest.mark.parametrize("key", [True, 1.0, [1], ((0, 1),), slice(torch.tensor(1)), torch.tensor(1)])
def test_only_integers_are_part_of_a_views_key(key):
    assert reshapings.plain_arguments((torch.ones(2), key)) is None


def test_a_second_step_builds_no_view_and_plans_no_stage(monkeypatch):
    def layer(x):
        weights = (x.sin() @ x.cos().transpose(0, 1)).softmax(-1)
        return torch.linalg.qr(weights @ x).R

    fused, x, names = _impure(layer), torch.randn(200, 3, dtype=torch.float64), []
    fused(x)
    call = torch_functions.call
    monkeypatch.setattr(torch_functions, "call", lambda *a, **k: names.append(a[0]) or call(*a, **k))
    monkeypatch.setattr(stages, "_levels", None)
    assert_close(fused(x), layer(x))
    assert "softmax" in names and "transpose" not in names
