"""A checkpoint inside a fused function frees what its code has saved, and stores no pairs."""

import functools

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lazyops import fuse
from lazyops._compat import torch_internals
from tests import stored
from tests.conftest import TARGETS

pytestmark = pytest.mark.usefixtures("any_backend")
each_kind = pytest.mark.parametrize("is_reentrant", [False, True])
ROWS = 400


def attend(x, mask):
    return (x @ x.T).masked_fill(mask, -torch.inf).softmax(-1) @ x


def outcome_of(function, x, module):
    module.zero_grad()
    x = x.clone().requires_grad_()
    torch.manual_seed(1)
    result = function(x)
    result.square().mean().backward()
    return result, x.grad, [each.grad for each in module.parameters()]


@each_kind
@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[3]], indirect=True)
def test_its_features_are_freed_and_its_pairs_never_stored(target, is_reentrant):
    layers = nn.ModuleList(
        nn.Sequential(nn.Linear(4, 12), nn.Dropout(), nn.Tanh(), nn.Linear(12, 4)) for _ in "ab"
    )
    x, features, alive = torch.randn(ROWS, 4), [], []

    def note(module, given, result):
        with torch_internals.without_torch_functions():  # or the function would seem to hand out memory
            features.append(StorageWeakRef(given[0].untyped_storage()))

    for layer in layers:
        layer[3].register_forward_hook(note)

    def function(x):
        mask = torch.ones(ROWS, ROWS, dtype=torch.bool).triu(1)
        for layer in layers:
            x = checkpoint(
                lambda x, mask, f=layer: x + attend(f(x), mask), x, mask, use_reentrant=is_reentrant
            )
        return x

    def fused(x):
        result = fuse(function)(x)
        alive.extend(not each.expired() for each in features)
        return result

    with stored.watched() as sizes:
        actual = outcome_of(fused, x, layers)
    assert alive == [False, False]
    assert max(sizes.whole) < ROWS**2
    assert_close(actual, outcome_of(function, x, layers))


class Doubled(torch.autograd.Function):
    """It writes where no dispatch mode sees."""

    @staticmethod
    def forward(ctx, x):
        x.detach().numpy()[...] *= 2
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


BODIES = {
    "a write": lambda layer, x, count: layer(x).relu_().sin().sort(0).values,
    "a write to what it has read": lambda layer, x, count: (layer(x + count).sin(), count.add_(1).sub_(1))[0],
    "a custom function": lambda layer, x, count: layer(Doubled.apply(layer(x))),
    "another checkpoint": lambda layer, x, count: checkpoint(
        layer, layer(x).sin(), use_reentrant=False
    ).cos(),
    "autocast": lambda layer, x, count: torch.autocast("cpu")(layer)(layer(x)).float().sin(),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_unusual_code(body):
    layer, x, count = nn.Linear(4, 4), torch.randn(9, 4), torch.ones(4)

    def function(x, run):
        return run(body, layer, run(body, layer, x * 2, count), count)

    fused = functools.partial(fuse(function), run=functools.partial(checkpoint, use_reentrant=False))
    plain = functools.partial(function, run=lambda body, *args: body(*args))
    assert_close(outcome_of(fused, x, layer), outcome_of(plain, x, layer))


def test_only_what_it_reads_must_stay_unchanged():
    layer, x, shift = nn.Linear(4, 4), torch.randn(9, 4, requires_grad=True), torch.ones(4)

    def function(x):
        return checkpoint(lambda x: layer(layer(x).sin()), x + shift, use_reentrant=False).sum()

    expected, first, second = torch.autograd.grad(function(x), x), fuse(function)(x), fuse(function)(x)
    shift.add_(1)
    assert_close(torch.autograd.grad(first, x), expected)
    with torch.no_grad():
        layer.bias.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_a_reentrant_one_has_no_gradient_unless_an_argument_has():
    layer = nn.Linear(4, 4)
    with pytest.warns(UserWarning, match="None of the inputs have requires_grad"):
        result = fuse(lambda x: checkpoint(layer, x + 1, use_reentrant=True))(torch.ones(4))
    assert not result.requires_grad
