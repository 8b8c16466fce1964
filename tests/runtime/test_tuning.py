"""The tuner keeps what it measures to be quickest, and changes no answer."""

import itertools
from unittest import mock

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen import pipeline
from lazyops._codegen.runtime import tuning
from lazyops._evaluation import plans
from tests.conftest import TARGETS
from tests.oracle import assert_accurate, assert_same, kernels
from tests.processes import run_python

pytestmark = pytest.mark.usefixtures("empty_cache")
compiled = pytest.mark.parametrize("target", TARGETS[3:], indirect=True)


def max_plus(a, b):
    return (LazyTensor(a)[:, None] + b[None]).amax(2, lazy=True)


@pytest.fixture
def trials(monkeypatch):
    """The first rival is twice as quick, whatever the clock says. This lists the rivals that were timed."""
    timed = []

    def speedup(old, new, device):
        new()
        timed.append(new)
        return 2 if len(timed) == 1 else 1

    monkeypatch.setattr(tuning, "_speedup", speedup)
    return timed


def tuned(expression):
    with lazyops.options(tune=True):
        return expression.materialize()


@compiled
def test_a_tuned_formula_and_its_gradient_are_right(target):
    def formula(x, y, **lazy):
        return (-((x[:, None] - y[None]) ** 2).sum(2, **lazy)).logsumexp(1)

    x, y = torch.randn(300, 3, requires_grad=True), torch.randn(200, 3)
    wide = x.detach().double().requires_grad_()
    with lazyops.options(tune=True):
        result = formula(LazyTensor(x), y, lazy=True)
    exact = formula(wide, y.double())
    assert_accurate(result, exact, torch.float32)
    assert_accurate(
        *(torch.autograd.grad(a.sum(), b)[0] for a, b in ((result, x), (exact, wide))), torch.float32
    )


@compiled
def test_the_winner_runs_and_explain_shows_it(target, trials):
    a, b = torch.randn(64, 50), torch.randn(70, 50)
    untuned = max_plus(a, b).explain()
    with lazyops.options(tune=True):
        assert max_plus(a, b).explain() == untuned and not trials
        assert_same(max_plus(a, b), (a[:, None] + b[None]).amax(2))
        assert trials and max_plus(a, b).explain() != untuned
    assert max_plus(a, b).explain() == untuned


@compiled
def test_a_winner_serves_later_calls_and_similar_lengths(target, trials):
    tuned(max_plus(torch.randn(64, 50), torch.randn(70, 50)))
    count, before = len(trials), lazyops.cache_info()
    tuned(max_plus(torch.randn(64, 50), torch.randn(70, 50)))
    assert lazyops.cache_info() == (before.hits + 1, before.compiles)
    plans.plan_for.cache_clear()
    a, b = torch.randn(80, 50), torch.randn(70, 50)
    assert_same(tuned(max_plus(a, b)), (a[:, None] + b[None]).amax(2))
    assert len(trials) == count
    tuned(max_plus(torch.randn(256, 50), b))
    assert len(trials) > count


def test_a_cold_call_schedules_the_untuned_formula_once(trials, monkeypatch):
    monkeypatch.setattr(pipeline, "generate", generate := mock.Mock(wraps=pipeline.generate))
    tuned(max_plus(torch.randn(64, 50), torch.randn(70, 50)))
    assert trials and sum(not any(call.args[2:]) for call in generate.call_args_list) == 1


TUNE = """
    import torch, lazyops
    from lazyops._codegen.runtime import tuning

    timed = []
    tuning._speedup = lambda *_, device: timed.append(0) or 2
    a = torch.arange(3000.0).view(60, 50)
    formula = (lazyops.LazyTensor(a)[:, None] + a[None]).amax(2, lazy=True)
    assert formula.materialize().equal((a[:, None] + a[None]).amax(2))
    print(bool(timed), "product ->" in formula.explain())
"""


def test_another_process_finds_the_winner_and_a_damaged_one_is_found_again(empty_cache):
    assert run_python(TUNE) == "False True"
    assert run_python(TUNE, LAZYOPS_TUNE="1") == "True False"
    assert run_python(TUNE, LAZYOPS_TUNE="1") == "False False"
    for entry in (
        path for path in empty_cache.rglob("*") if path.is_file() and b'"lanes"' in path.read_bytes()
    ):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert run_python(TUNE, LAZYOPS_TUNE="1") == "True False"


@compiled
def test_an_index_out_of_range_raises_as_without_tuning_and_spoils_no_later_call(target):
    table, rows = torch.randn(40, 50), torch.arange(40)
    with pytest.raises(IndexError, match="index 40 is out of range"):
        tuned(LazyTensor(table)[rows + 1].sum(1, lazy=True))
    assert_accurate(tuned(LazyTensor(table)[rows].sum(1, lazy=True)), table.double().sum(1), torch.float32)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_blocks_of_torch_and_the_interpreter_are_not_tuned(backend, trials):
    a = torch.randn(20, 20)
    with lazyops.options(backend=backend):
        assert_same(tuned(max_plus(a, a)), (a[:, None] + a[None]).amax(2))
        assert kernels(max_plus(a, a)) and not trials


@compiled
@pytest.mark.parametrize("fault", ["does not compile", "is wrong"])
def test_a_rival_with_a_fault_loses(target, trials, monkeypatch, fault):
    def search(trial, speedup, search=tuning.search):
        def faulty(picks):
            generated, call = trial(picks)
            if picks and fault == "does not compile":
                raise RuntimeError("no tile fits")
            return generated, (lambda: [x + 0.01 for x in call()]) if picks else call

        return search(faulty, speedup)

    monkeypatch.setattr(tuning, "search", search)
    a = torch.randn(64, 50)
    untuned = max_plus(a, a).explain()
    with lazyops.options(tune=True):
        assert_same(max_plus(a, a), (a[:, None] + a[None]).amax(2))
        assert max_plus(a, a).explain() == untuned and bool(trials) == (fault == "is wrong")


def test_the_speedup_is_that_of_the_quickest_runs(monkeypatch):
    times = {"old": itertools.cycle([9.0, 6.0]), "new": itertools.cycle([50.0, 2.0])}
    monkeypatch.setattr(tuning, "seconds_of", lambda call, device: next(times[call]))
    assert tuning._speedup("old", "new", torch.device("cpu")) == 3


@pytest.mark.gpu
def test_a_captured_call_is_not_tuned(trials):
    a, graph = torch.randn(64, 50, device="cuda"), torch.cuda.CUDAGraph()
    max_plus(a, a).materialize()
    with torch.cuda.graph(graph):
        result = tuned(max_plus(a, a))
    graph.replay()
    assert result.equal((a[:, None] + a[None]).amax(2)) and not trials
    tuned(max_plus(a, a))
    assert trials
