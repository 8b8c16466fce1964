"""What autograd saves of a loop that is left to torch stays within the workspace."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from benchmarks.loops import soft_dtw
from lazyops import fuse
from lazyops._compat import torch_internals
from lazyops._evaluation import strides
from lazyops._frontends.fuse import history, loops, memory
from tests.fuse.test_fuse_loops import derivatives, random

WORKSPACE = 2**18


@pytest.fixture(autouse=True)
def small_workspace(monkeypatch):
    monkeypatch.setattr(memory, "workspace_bytes", lambda device: WORKSPACE)


@pytest.fixture
def recomputed(monkeypatch):
    segments, run = [], history.History._run_up_to
    monkeypatch.setattr(history.History, "_run_up_to", lambda own, k: segments.append(k) or run(own, k))
    return segments


def peak_bytes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


def _recurrent(x, w):
    for _ in range(150):
        x = (x @ w).tanh() + x.sin() / 2
    return x


def _impure(x, w):
    return F.layer_norm(_recurrent(x, w), (8,)) * x.sum().item()


def _of_cells(x, w):
    state = x
    for _ in range(300):
        state = torch.gru_cell(x, state, w, w)
    return state


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (_recurrent, [(64, 8), (8, 8)]),
        (_impure, [(64, 8), (8, 8)]),
        (_of_cells, [(8, 8), (24, 8)]),
        (lambda x, y: soft_dtw(x, y, 20), [(128, 20, 1)] * 2),
    ],
    ids=["pure", "impure", "cells", "slices of pairs"],
)
def test_the_peak_keeps_the_promise(function, shapes, monkeypatch):
    monkeypatch.setattr(loops, "MAX_ON_CPU", 2**14)
    monkeypatch.setattr(strides, "SPREAD_FLOOR", 0)
    fused, inputs = fuse(function), random(*shapes)
    expected = derivatives(function, inputs)
    bound = WORKSPACE + 4 * sum(each.nbytes for each in (*inputs, *expected))
    assert peak_bytes(lambda: derivatives(function, inputs)) > 2 * bound
    for _ in range(2):
        assert peak_bytes(lambda: assert_close(derivatives(fused, inputs), expected)) <= bound


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.zeros_like(x)
        result.numpy()[:] = 2 * x.detach().numpy()
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def _through_a_table(x, table, t):
    table[t % 4] = x.cos()
    return table[(t + 3) % 4].clone() * x.sin() + table.sum(0).tanh()


def _through_numpy(x, table, t):
    scale = x.detach().cos()
    scale.numpy()[0] += t / 40
    return (scale * x).sin()


def _below_the_function_mode(x, table, t):
    scale = x.detach().cos()
    with torch_internals.without_torch_functions():
        scale.add_(1)
    return (scale * x).sin()


STEPS = {
    "in place": lambda x, table, t: (x * 0.5).mul_(x.cos()).add_(1).sigmoid_() + x,
    "views": lambda x, table, t: torch.cat([x[1:], x[:1]]).T.sin().T * x[:, :1].cos() + x,
    "table": _through_a_table,
    "indices": lambda x, table, t: x.gather(1, x.argsort(1)).sin() + x.max(0).values.cos(),
    "dropout": lambda x, table, t: F.dropout(x, 0.2).sin() + torch.rand_like(x) * x.cos(),
    "noise that is saved first": lambda x, table, t: F.rrelu(x - 0.5, training=True).cos() + x.sin(),
    "cell": lambda x, table, t: x + torch.gru_cell(x, x.cos(), *[x[:24].sin()] * 2),
    "statistics": lambda x, table, t: x + F.batch_norm(x.sin(), *table[0, :2], training=True).cos() / 9,
    "custom function": lambda x, table, t: _Doubled.apply(x.sin().exp().sin() / 3).cos() + x,
    "numpy": _through_numpy,
    "below the function mode": _below_the_function_mode,
    "checkpoint": lambda x, table, t: checkpoint(torch.sin, x, use_reentrant=False).cos() + x,
    "inner gradient": lambda x, table, t: (
        x - torch.autograd.grad((x.sin() + 1).cos().sum(), x, create_graph=True)[0] / 9
    ),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_derivatives_of_steps_that_are_computed_again(step, recomputed):
    def function(x):
        table = x.new_zeros(4, *x.shape)
        torch.manual_seed(0)
        for t in range(40):
            x = step(x, table, t).tanh()
        return x

    inputs = random((32, 8))
    assert_close(derivatives(fuse(function), inputs, order=2), derivatives(function, inputs, order=2))
    assert len(set(recomputed)) > 3


def test_the_backward_pass_draws_no_numbers(recomputed):
    result = fuse(lambda x, w: _recurrent(F.dropout(_recurrent(x, w)), w))(*random((32, 8), (8, 8)))
    before = torch.get_rng_state()
    result.sum().backward()
    assert recomputed and torch.equal(torch.get_rng_state(), before)


def test_a_later_write_to_what_torch_does_not_save_changes_nothing(recomputed):
    def function(x, shift):
        for _ in range(100):
            x = (x + shift).sin() + x.mean(0) / 2
        return x

    (x,), shift = random((32, 8)), torch.rand(8, dtype=torch.float64)
    ours, theirs = fuse(function)(x, shift), function(x, shift)
    shift.add_(1)
    assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(theirs.sum(), x))
    assert recomputed


@pytest.mark.parametrize("written", [20, 98])
def test_a_write_to_what_torch_saves_is_refused(written):
    def function(x):
        states = [x]
        for _ in range(100):
            states.append(states[-1].tanh())
        return states[-1], states[written]

    result, state = fuse(function)(*random((32, 8)))
    state.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_batched_gradients_under_autocast(recomputed):
    def gradients(function):
        with torch.autocast("cpu"):
            result = function(*inputs)
        return torch.autograd.grad(result, inputs, seeds, is_grads_batched=True)

    def function(x, w):
        for _ in range(30):  # these become formulas, which round halves otherwise
            x = x + 1
        return _recurrent(x, w)

    inputs, seeds = random((64, 8), (8, 8), dtype=torch.float32), torch.rand(2, 64, 8)
    assert_close(gradients(fuse(function)), gradients(function))
    assert recomputed


def test_the_users_own_hooks_get_every_saved_tensor(recomputed):
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        derivatives(fuse(_recurrent), random((64, 8), (8, 8)))
    assert not recomputed
