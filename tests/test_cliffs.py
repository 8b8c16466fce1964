import pytest
import torch

import lazyops
from benchmarks import accuracy, catalogue
from benchmarks.cliffs import judging, search, summary
from benchmarks.cliffs.formulas import draw

CPU, TOY = torch.device("cpu"), 1e-9
# Small formulas: float16 with gradients, float64 to second order, float32 with gradients, and bfloat16.
SEEDS = (0, 2, 3, 9)


def test_the_search_times_and_judges_each_seed_and_keeps_a_known_peer(monkeypatch):
    monkeypatch.setenv("LAZYOPS_BACKEND", "torch")
    known = {
        "seed": 3,
        "formula": draw(3, "cpu", TOY).description,
        "peer": "eager",
        "peer_milliseconds": 1e-9,
    }
    records = list(search.records(SEEDS, CPU, TOY, 1, 1, 120, [known]))
    assert sorted(record["seed"] for record in records) == list(SEEDS)
    assert all(record["accurate"] and summary.ratio(record) > 0 for record in records)
    _, worst, *_, verdict = summary.summary(records)
    assert worst.split()[0] == "3"
    assert verdict == "Broken promises: none"


@pytest.mark.parametrize("seed", SEEDS)
def test_each_wrong_result_of_a_formula_is_caught(seed, monkeypatch):
    monkeypatch.setitem(judging.STRIP_ELEMENTS, "cpu", 2**12)
    formula = draw(seed, "cpu", TOY)
    inputs = formula.inputs(CPU)
    results = judging.passes(formula, formula.function(), inputs)()
    assert judging.accuracy(formula, inputs, results)["accurate"]
    for place, result in enumerate(results):
        for factor in (1 + max(30 * torch.finfo(formula.dtype).eps, 1e-3), torch.nan):
            wrong = [*results[:place], factor * result, *results[place + 1 :]]
            assert not judging.accuracy(formula, inputs, wrong)["accurate"]


def test_a_reference_in_strips_is_the_whole_formula(monkeypatch):
    formula = draw(1, "cpu", TOY)
    inputs = formula.inputs(CPU)
    results = judging.passes(formula, formula.function(), [each.double() for each in inputs])()
    monkeypatch.setitem(judging.STRIP_ELEMENTS, "cpu", 2**17)
    assert judging.accuracy(formula, inputs, results)["error"] < 1e-12


def test_the_summary_lists_every_broken_promise():
    timed = {"formula": "", "milliseconds": 1.0, "peer_milliseconds": 2.0, "accurate": True}
    records = [
        timed | {"seed": 1, "peak_bytes": 2**21, "allowed_bytes": 2**20},
        timed | {"seed": 2, "accurate": False, "worst": "dx", "error": 1.0, "allowed_error": 0.1},
        {"seed": 3, "formula": "", "failure": "timed out"},
        timed | {"seed": 4},
    ]
    lines = list(summary.summary(records))
    assert lines[1].split()[0] == "3"
    assert [line.split()[:2] for line in lines[-3:]] == [["1", "memory"], ["2", "error"], ["3", "no"]]


@pytest.mark.parametrize(
    "key", ["floor/clip-float32-grad", "floor/iou", "local/lennard-jones-grad", "complex/cauchy-grad"]
)
def test_a_workload_in_pieces_accepts_its_result_and_no_other(key):
    workload = catalogue.WORKLOADS[key]
    inputs = workload.make_inputs(CPU, TOY)
    with lazyops.options(backend="torch"):
        *others, last = workload.call(workload.implementation("fuse"), inputs)()
    assert accuracy.beside_dense(workload, inputs, [*others, last])["accurate"]
    assert not accuracy.beside_dense(workload, inputs, [*others, 1.001 * last])["accurate"]
