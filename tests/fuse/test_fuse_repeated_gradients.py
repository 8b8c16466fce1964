"""A repeated call with gradients goes straight to its plans, and still means what the plain function does."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lazyops import fuse
from lazyops._evaluation import autograd, plans
from tests.fuse.test_fuse_loops import Largest, derivatives, random
from tests.fuse.test_fuse_repeats import plans_run  # noqa: F401


def log_product(a, b):
    """torch saves neither argument, so the fused call copies both."""
    return (a[:, None] + b[None]).logsumexp(2)


def warm(function, inputs):
    fused = fuse(function)
    for _ in range(3):
        assert_close(derivatives(fused, inputs), derivatives(function, inputs))
    return fused


@pytest.fixture
def inputs():
    return random((12, 20), (12, 20))


def test_neither_pass_looks_up_a_plan(target, inputs):
    fused, others = warm(log_product, inputs), random((12, 20), (12, 20))
    before = plans.plan_for.cache_info(), autograd.route_of.cache_info()
    assert_close(derivatives(fused, others), derivatives(log_product, others))
    assert (plans.plan_for.cache_info(), autograd.route_of.cache_info()) == before


def _given(seed, **keywords):
    return lambda f, a, b: torch.autograd.grad(f(a, b), (a, b), seed, **keywords)


def _after_a_write(f, a, b):
    written = a * 1
    result = f(written, b)
    written.detach().zero_()
    return torch.autograd.grad(result.sum(), (a, b))


def _with_a_hook(f, a, b):
    hooked = a * 1
    hooked.register_hook(lambda gradient: 2 * gradient)
    return torch.autograd.grad(f(hooked, b).sum(), (a, b))


def _under_a_mode(f, a, b):
    with Largest() as mode:
        found = derivatives(f, (a, b))
    assert mode.elements
    return found


_SEEDS = torch.linspace(0, 1, 2 * 144 + 1, dtype=torch.float64)
USES = {
    "transposed gradient": _given(_SEEDS[:144].view(12, 12).T),
    "unaligned gradient": _given(_SEEDS[1:145].view(12, 12)),
    "negated gradient": _given(torch._neg_view(_SEEDS[:144].view(12, 12))),
    "batch of gradients": _given(_SEEDS[:288].view(2, 12, 12), is_grads_batched=True),
    "one input": lambda f, a, b: torch.autograd.grad(f(a, b).sin().sum(), b),
    "second order": lambda f, a, b: derivatives(f, (a, b), order=2),
    "transform": lambda f, a, b: torch.func.jacrev(f)(a, b),
    "checkpoint": lambda f, a, b: derivatives(lambda *x: checkpoint(f, *x, use_reentrant=False), (a, b)),
    "write": _after_a_write,
    "hook": _with_a_hook,
    "dispatch mode": _under_a_mode,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_another_use_of_a_repeated_call(use, inputs):
    fused = warm(log_product, inputs)
    for _ in range(2):
        assert_close(use(fused, *inputs), use(log_product, *inputs))
    assert_close(derivatives(fused, inputs), derivatives(log_product, inputs))


def test_a_write_to_what_torch_saves_is_refused(inputs):
    result = warm(lambda a, b: (a[:, None] * b).sum(2), inputs)(*inputs)
    inputs[0].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_independent_results_keep_a_backward_pass_each(inputs):
    fused = fuse(lambda a, b: (a.exp().sum(1), b.argmax(1), b.exp().sum(0)))
    for _ in range(3):
        first, positions, second = fused(*inputs)
        assert torch.equal(positions, inputs[1].argmax(1))
        for result, x in zip((first, second), inputs, strict=True):
            assert_close(torch.autograd.grad(result.sum(), x)[0], x.exp())


def test_the_backward_pass_follows_the_leaves_that_are_asked_for(inputs, plans_run):  # noqa: F811
    fused, (a, b) = warm(lambda a, b: (a * b).sum(1), inputs), inputs
    both, seed = plans_run[-1], torch.ones(12, dtype=torch.float64)
    fused(a, b).backward(seed, inputs=[a])
    assert plans_run[-1] is not both and b.grad is None
    assert_close(a.grad, b)
    fused(a, b).backward(seed)
    assert plans_run[-1] is both
    assert_close(b.grad, a)
