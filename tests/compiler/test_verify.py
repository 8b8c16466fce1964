from dataclasses import replace

import pytest
import torch

from lazyops._codegen import ir
from lazyops._codegen.ir.attributes import Coordinate, Gather, Input, Reduce, Scatter, Sort
from lazyops._codegen.ir.formula import Formula, Scan, Step
from lazyops._codegen.ir.kernels import Kernel
from lazyops._codegen.ir.program import Program
from lazyops._codegen.ir.tasks import Task, dense_buffer
from lazyops._codegen.ir.verify import InvalidIR, checked
from lazyops._codegen.lower import lowering, sharing

F32, I32, I64 = torch.float32, torch.int32, torch.int64


@pytest.fixture(autouse=True)
def verifying(monkeypatch):
    monkeypatch.setenv("LAZYOPS_VERIFY", "1")


def formula(kind, attr, shape, dtype, *operands, output=2):
    """One step after a float matrix and an integer vector."""
    matrix, vector = Step("input", Input((3, 1), True), (4, 3), F32, ()), Step("iota", None, (3,), I64, ())
    return Formula((matrix, vector, Step(kind, attr, shape, dtype, operands)), (output,))


i, j, stranger = ir.var(0, 0, 4, I32), ir.var(1, 0, 3, I32), ir.var(0, 5, 7, I32)
x, tmp, out = dense_buffer("x", (4, 3), F32), dense_buffer("tmp", (4,), F32), dense_buffer("out", (4,), F32)
term, place = ir.load(x, [i, j]), ir.load(out, [i])
total = ir.part(ir.fold("sum", j, [term]), 0)
summing = Task((i,), (ir.load(tmp, [i]),), (total,))
copying = Task((i,), (place,), summing.targets)
kernel = Kernel("sum", summing, {i: 4, j: 2}, "", unroll={j: 2})
row_sums = formula("reduce", Reduce("sum", 1), (4,), F32, 0)


def program(*tasks, kernels=()):
    return Program((x,), (), (out,), tasks, repeats_scans=False, kernels=kernels)


BROKEN = {
    "comes before an operand": [formula("map", "neg", (4, 3), F32, 2)],
    "lacks the record": [formula("reduce", ("sum", 1), (4,), F32, 0), formula("fold", None, (4,), F32, 0)],
    "number of operands": [formula("sort", Sort(True), (4, 3), I64, 0, 0)],
    "is unknown": [formula("reduce", Reduce("summ", 1), (4,), F32, 0), ir.fold("summ", j, [term])],
    "wrong dtypes": [
        formula("map", "add", (4, 3), F32, 0, 1),
        formula("map", "exp", (3,), I64, 1),
        formula("map", "lt", (4, 3), F32, 0, 0),
        formula("map", "mull", (4, 3), F32, 0, 0),
        formula("gather", Gather((None,), "wrap"), (4, 3), I64, 1, 0),
        formula("sort", Sort(True), (4, 3), F32, 0),
        ir.apply("mul", term, i),
        ir.apply("exp", i),
        ir.apply("where", term, term, term),
        ir.apply("inner_product", term, term),
    ],
    "wrong shape": [
        formula("input", Input((1,), True), (4, 3), F32),
        formula("map", "neg", (3, 4), F32, 0),
        formula("view", (Coordinate(0, ((0, 1),)),), (4,), F32, 0),
        formula("view", (Coordinate(0, ((1, 1),)),), (3,), I64, 1),
        formula("gather", Gather((None, None), "wrap"), (3,), F32, 0, 1),
        formula("scatter", Scatter((2, None), "add"), (4, 9), F32, 0, 1),
        formula("reduce", Reduce("sum", 0), (4,), F32, 0),
        formula("scan", Scan("sum", 2), (4, 3), F32, 0),
        formula("sort", Sort(True), (4, 5), I64, 0),
    ],
    "is not a step": [formula("map", "neg", (4, 3), F32, 0, output=3)],
    "does not index": [ir.load(x, [i])],
    "not an integer": [ir.load(tmp, [term])],
    "span of the wrong": [ir.fold("sum", j, [term], ir.whole(ir.var(1, 0, 3, I64)))],
    "lacks the state": [ir.fold("argmax", j, [term])],
    "only be a scan": [ir.fold("last_argmax", j, [term, j])],
    "changes dtypes": [ir.fold("sumexp", j, [term, ir.cast(term, torch.float64)])],
    "unknown action": [replace(summing, action="stor")],
    "not bound": [summing.computing([term]), replace(kernel, task=replace(summing, axes=()))],
    "unlike its targets": [summing.computing([total, total]), summing.computing([i])],
    "tiled or unrolled": [replace(kernel, blocks={stranger: 2}), replace(kernel, unroll={stranger: 2})],
    "swept or split": [replace(kernel, sweep=(j, ir.whole(j))), replace(kernel, split=stranger)],
    "before that is written": [
        program(copying, summing),
        program(summing, replace(copying, action="add")),
        program(summing, copying, kernels=(Kernel("copy", copying, {}, ""), kernel)),
    ],
    "never written": [program(summing), program(summing, copying, kernels=(kernel,))],
}


@pytest.mark.parametrize("problem", BROKEN)
def test_each_rule_refuses_what_breaks_it(problem):
    for value in BROKEN[problem]:
        with pytest.raises(InvalidIR, match=f"after a pass: .*{problem}"):
            checked(value, "a pass")


def test_what_is_valid_is_returned():
    for value in (row_sums, total, summing, [summing, copying], kernel, program(summing, copying)):
        assert checked(value, "a pass") is value


def test_the_error_names_the_pass_and_the_node(monkeypatch):
    def shared(tasks):
        return [task.computing([ir.apply("add", *task.values, *task.axes)]) for task in tasks]

    monkeypatch.setattr(sharing, "shared", shared)
    with pytest.raises(InvalidIR, match=r"after sharing.shared: add\(float32, int32\) has the wrong dtypes"):
        lowering.lower(row_sums)


def test_nothing_is_checked_unless_the_variable_is_set(monkeypatch):
    monkeypatch.delenv("LAZYOPS_VERIFY")
    checked(ir.load(x, [i]), "a pass")
