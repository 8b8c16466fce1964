"""The kernels of recurrences: runs of steps, vectors from the end, and states that are summed."""

import pytest
import torch

import lazyops
from lazyops import associative_scan
from lazyops._frontends.associative import tracing
from tests.gradients.test_gradients import gradients
from tests.operations.test_associative_scan import affine, by_loop, check
from tests.oracle import assert_accurate


def test_a_row_is_walked_from_its_end_in_vectors(programs):
    gradients(
        lambda *xs: associative_scan(affine, xs, 1)[1], [torch.empty(900, 4096), torch.empty(900, 4096)]
    )
    (forward,), (backward,) = (program.kernels for program in programs)
    assert not forward.layout.mirrored
    # The gradient that arrives and the two that leave. The gates and states are read a step apart.
    assert len(backward.layout.descending) == 3


@pytest.mark.parametrize("shape", [(3, 48), (1, 1040), (1, 1030)])
def test_rows_in_vectors_and_in_runs(triton_target, shape):
    check(affine, [1 - torch.rand(shape) / 100, torch.randn(shape)], 1)


@pytest.mark.parametrize("start", [1, 4])
def test_only_whole_vectors_are_claimed(programs, start):
    lazyops.LazyTensor(torch.empty(900, 4096))[:, start : start + 1024].cumsum(1, reverse=True)
    (kernel,) = programs[0].kernels
    assert {x.buffer.name for x in kernel.layout.descending} == ({"out"} if start % 4 else {"x", "out"})


def test_few_columns_are_scanned_in_runs(programs):
    for columns in (8192, 2**20):
        associative_scan(
            affine, (torch.empty(64, 1).expand(64, columns), torch.empty(64, columns)), 0, lazy=True
        )[1].materialize()
    (few,), (many,) = (program.kernels for program in programs)
    assert few.runs > 1 == many.runs


def test_operands_are_held_and_not_copied():
    gates, inputs = torch.rand(4, 9, 5, requires_grad=True), torch.randn(4, 9, 5)
    for scan in (associative_scan, lazyops.fuse(associative_scan)):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x), lambda x: x):
            scan(affine, (gates, inputs), 1)
        assert gates.data_ptr() in {x.data_ptr() for x in saved}


def test_a_fused_scan_is_traced_once(monkeypatch):
    traced, calls = tracing.traced, []
    monkeypatch.setattr(tracing, "traced", lambda *rest: calls.append(rest) or traced(*rest))
    recurrence = lazyops.fuse(lambda a, b: lazyops.associative_scan(affine, (a, b), 1)[1])
    for xs in torch.rand(3, 2, 4, 9):
        assert_accurate(recurrence(*xs), by_loop(affine, xs.double().unbind(), 1)[1], torch.float32)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "read",
    [lambda w: w, lambda w: w[0], lambda w: w.item(), lambda w: (w + 0).item(), lambda w: 1 if w > 2 else 0],
)
def test_a_fused_scan_sees_what_its_function_reads_change(read):
    w, x = torch.ones(1), torch.rand(5, 1)
    fused = lazyops.fuse(lambda x: associative_scan(lambda a, b: a + b + read(w), x, 0))
    for _ in range(3):
        w.add_(1)
        assert_accurate(fused(x), x.double().cumsum(0) + torch.arange(5)[:, None] * read(w), torch.float32)


def selective(scan, u, step, a, into, out, reverse=False, reduce=torch.sum):
    pair = (step[..., None] * a).exp(), (step * u)[..., None] * into[:, :, None]
    return reduce(scan(affine, pair, 1, reverse)[1] * out[:, :, None], -1)


def with_time_last(scan, u, step, a, into, out):
    u, step, into, out = (x.mT.contiguous() for x in (u, step, into, out))
    pair = (step[:, :, None] * a[..., None]).exp(), (step * u)[:, :, None] * into[:, None]
    return (scan(affine, pair, 3)[1] * out[:, None]).sum(2).mT


MODELS = {
    "summed": selective,
    "reversed": lambda *xs: selective(*xs, reverse=True),
    "logsumexp": lambda *xs: selective(*xs, reduce=torch.logsumexp),
    "time last": with_time_last,
}


def data(batch, length, width, states):
    u, step = torch.randn(batch, length, width), torch.rand(batch, length, width) / 10
    return [u, step, -torch.rand(width, states), *torch.randn(2, batch, length, states)]


def fused(name):
    return lazyops.fuse(lambda *xs: MODELS[name](associative_scan, *xs))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("states", [16, 100])
def test_states_are_reduced_where_they_are_scanned(programs, name, states):
    fused(name)(*data(2, 1024, 256, states))
    assert all(x.shape == (2, 1024, 256) or x.shape == (2, 256, 1024) for x in programs[-1].temporaries())


@pytest.mark.parametrize("name", MODELS)
def test_reduced_states(triton_target, small_budget, name):
    tensors = data(1, 70, 3, 11)
    assert_accurate(
        fused(name)(*tensors), MODELS[name](by_loop, *(x.double() for x in tensors)), torch.float32
    )


def test_reduced_states_in_parts(triton_target, small_budget, low_thresholds):
    tensors = data(1, 300, 1, 20)
    assert "prefixes" in fused("summed").explain(*tensors)
    assert_accurate(
        fused("summed")(*tensors), selective(by_loop, *(x.double() for x in tensors)), torch.float32
    )


def test_the_gradients_of_reduced_states(target, small_budget):
    tensors, weights = data(2, 19, 5, 4), torch.randn(2, 19, 5)
    exact = gradients(lambda *xs: selective(by_loop, *xs), [x.double() for x in tensors], weights)
    for actual, expected in zip(gradients(fused("summed"), tensors, weights), exact, strict=True):
        assert_accurate(actual, expected, torch.float32)


def test_the_gradients_share_one_strip_of_each_scan(programs):
    gradients(fused("summed"), data(2, 1024, 1024, 16))
    scans = [kernel for kernel in programs[-1].kernels if kernel.sweep]
    assert len(scans) == 2
    assert all(kernel.strips and kernel.task.targets[0].buffer.shape[1] == 16 for kernel in scans)
