"""A task's configurations are listed, ranked by cost, and all give the right answer."""

import re
from dataclasses import replace

import pytest
import torch

import lazyops
from benchmarks import costs as benchmark
from benchmarks import results
from benchmarks.catalogue import MAIN
from lazyops import LazyTensor
from lazyops._codegen import pipeline
from lazyops._codegen.schedule import architectures, costs, planner
from lazyops._codegen.schedule.config import Candidate, Config, Forced, Refusal
from lazyops._evaluation.inspection import formula_of
from lazyops._evaluation.plans import Setting
from tests import thresholds
from tests.oracle import assert_accurate, kernels, widened

CPU = torch.device("cpu")


def gaps(x, y, **lazy):
    return (x[:, None] - y[None]).abs().sum(2, **lazy)


FORMULAS = {
    "max-plus": (lambda a, b, **lazy: (a[:, None] + b[None]).amax(2, **lazy), [(40, 33), (35, 33)]),
    "logsumexp": (lambda x, y, **lazy: (-gaps(x, y, **lazy)).logsumexp(1, **lazy), [(40, 2), (130, 2)]),
    "long vectors": (lambda x, y, **lazy: gaps(x, y, **lazy).cos().sum(1, **lazy), [(33, 20), (18, 20)]),
    "columns": (lambda x, **lazy: x.sum(0, **lazy), [(70, 40)]),
    "scan": (lambda x, **lazy: x.cumsum(1, **lazy), [(3, 700)]),
}


def generated(expression, backend="triton", capability=None):
    target = Setting.of(CPU, backend).compiler(capability).target
    return pipeline.generate(formula_of([expression._node]), target)


def decision_of(expression, backend="triton"):
    """That of the program's last task."""
    decisions = generated(expression, backend).decisions
    return decisions[next(origin for origin in decisions if origin[0] == max(decisions)[0])]


@pytest.mark.parametrize("name", FORMULAS)
def test_every_listed_configuration_is_right(target, name):
    formula, shapes = FORMULAS[name]
    tensors = [torch.rand(shape) for shape in shapes]
    thresholds.apply(None, "small_budget")
    expression = formula(*map(LazyTensor, tensors), lazy=True)
    ranked = decision_of(expression, target[0]).ranked
    assert len(ranked) > 1 or target[0] == "torch"
    # The interpreter takes each schedule's first and last.
    by_schedule = {
        x.config.schedule: [y for y in ranked if y.config.schedule == x.config.schedule] for x in ranked
    }
    sample = [x for own in by_schedule.values() for x in dict.fromkeys([own[0], own[-1]])]
    for candidate in sample if target == ("triton", "cpu") else ranked:
        thresholds.force(Forced, config=candidate.config)
        assert decision_of(expression, target[0]).chosen.config == candidate.config
        assert_accurate(expression, formula(*map(widened, tensors)), torch.float32)


def test_a_softmax_over_inner_sums_has_one_direct_schedule():
    """Its shift would not cancel if another kernel summed in another order."""
    x, y = LazyTensor(torch.empty(9000, 40)), torch.empty(9000, 40)

    def schedules(reduce):
        return {each.config.schedule for each in decision_of(reduce(gaps(x, y, lazy=True))).ranked}

    assert schedules(lambda d: d.cos().sum(1, lazy=True)) == {"product", "vectors", "reduce"}
    assert schedules(lambda d: d.logsumexp(1, lazy=True)) == {"product"}


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [(10e-3, 1e-3, "second"), (10e-3, 9e-3, "first"), (1e-3, 10e-3, "first"), (50e-6, 5e-6, "first")],
)
def test_a_later_schedule_wins_by_a_clear_saving_only(first, second, winner):
    applied = []

    def candidate(name, seconds):
        return [Candidate(Config(name), seconds, lambda: applied.append(name) or ())]

    chooser = planner.Planner({}, [], {}, set())
    answers = {
        "none": [Refusal("")],
        "first": candidate("first", first),
        "second": candidate("second", second),
    }
    list(chooser.best_of(answers, "test", planner.Context(planner.Target("triton"), chooser, 0, False)))
    assert applied == [winner]


def max_plus(n):
    return FORMULAS["max-plus"][0](LazyTensor(torch.empty(n, n)), torch.empty(n, n), lazy=True)


def test_the_cost_model_overrules_the_order_of_the_list(monkeypatch):
    def backwards(target, passes=pipeline.PASSES["triton"]):
        usual = passes(target)
        reductions = dict(reversed(usual.schedules["reduction"].items()))
        return usual._replace(schedules={**usual.schedules, "reduction": reductions})

    monkeypatch.setitem(pipeline.PASSES, "triton", backwards)
    assert decision_of(max_plus(2000)).chosen.config.schedule == "product"
    assert decision_of(max_plus(20)).chosen.config.schedule == "reduce"


def test_a_schedule_is_forced_where_it_is_legal(triton_target):
    assert "product" in kernels(max_plus(100))
    thresholds.force(Forced, schedules=("pairwise", "reduce"))
    assert kernels(max_plus(100)) == ["reduce"]


def test_a_pick_that_is_not_legal_is_ignored():
    formula, target = formula_of([max_plus(100)._node]), planner.Target("triton", "cuda")
    usual = pipeline.generate(formula, target)
    picks = {origin: each.chosen.config._replace(tile=(3, 5)) for origin, each in usual.decisions.items()}
    assert pipeline.generate(formula, target, picks).module.definitions == usual.module.definitions


def seconds(expression, capability=90):
    return costs.of_call(generated(expression, capability=capability).module.program.kernels)


def test_estimates_follow_the_work_and_the_card():
    assert 7 < seconds(max_plus(8000)) / seconds(max_plus(4000)) < 9
    assert seconds(max_plus(4000), 75) > 4 * seconds(max_plus(4000))
    copy = LazyTensor(torch.empty(2**28)) + 1
    assert seconds(copy, 80) / seconds(copy) == pytest.approx(4.8 / 2, rel=0.1)


def test_each_unit_and_the_size_of_the_code_can_bound_a_kernel():
    card = replace(architectures.HOPPER, launch_seconds=0)
    nothing = dict.fromkeys(["plain", "special", "float64", "tensor"], 0)
    plain, special, float64, tensor = (costs.Work(nothing | {unit: 1e12}).seconds(card) for unit in nothing)
    assert tensor < plain < float64 < special
    assert costs.Work(nothing | {"plain": 1e12}, code=10**5).seconds(card) > plain


@pytest.mark.parametrize("name", MAIN)
def test_an_estimate_is_near_the_recorded_time(name):
    key = f"main/{name}"
    recorded = results.read(results.STORED)[key, benchmark.COLUMN]
    assert recorded["setting"].startswith("NVIDIA H200")
    assert 0.5 < benchmark.estimated_milliseconds(key, "triton", CPU) / recorded["milliseconds"] < 2


@pytest.mark.parametrize("backend", ["triton", "c"])
def test_explain_gives_the_time_and_the_runner_up(backend):
    with lazyops.options(backend=backend):
        small, large = (max_plus(n).explain() for n in (1000, 4000))
    scales = {"µs": 1e-6, "ms": 1e-3, "s": 1}
    times = [re.search(r"estimated time: ([\d.]+) (\w+)", text).groups() for text in (small, large)]
    before, after = (float(figure) * scales[unit] for figure, unit in times)
    assert after > 30 * before
    assert re.search(r"product -> .*, about .*\n.*\n +runner-up: \w+, .* \(about .* against .*\)", large)


@pytest.mark.parametrize("rows", [slice(3), slice(20), slice(None)])
def test_no_configuration_changes_the_last_bits_of_a_softmaxs_scores(target, rows):
    """They are near 10^6, where one bit is 6%, and the shift comes from another kernel than the weights."""
    x, y = torch.randn(60, 24) * 150, torch.randn(40, 24) * 150
    thresholds.apply(None, "small_budget")
    scores = -((LazyTensor(x)[:, None] - y) ** 2).sum(2, lazy=True)
    weights = scores.softmax(1)[rows]
    weights = weights if rows.stop else (weights * torch.ones(40)).sum(1, keepdim=True, lazy=True)
    decisions = generated(weights, target[0]).decisions.values()
    for config in dict.fromkeys(x.config for each in decisions for x in each.ranked[:3]):
        thresholds.force(Forced, config=config)
        assert (weights.materialize().sum(1) - 1).abs().max() < 1e-5, config
