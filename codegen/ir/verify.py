"""Says what valid IR is. With LAZYOPS_VERIFY set, as in the tests, it is checked after every pass."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar, get_args

import torch

from .. import ir
from . import Apply, Expr, Fold, Load, Var, ops
from .attributes import Gather, Input, Scatter
from .dtypes import computed_in, name_of
from .formula import KINDS, Formula, Step
from .kernels import Kernel, MatrixKernel
from .program import Program
from .reductions import REDUCTIONS, result_of
from .tasks import Action, Task

Value = TypeVar("Value")
_INDICES = {torch.int32, torch.int64}
# Nodes never change, and a pass keeps most of them.
_valid: weakref.WeakSet[Expr] = weakref.WeakSet()


class InvalidIR(Exception):
    """A bug in the compiler."""


def checked(value: Value, after: str) -> Value:
    """A formula, expression, task, kernel or program, or a sequence of them, as the named pass left it."""
    if os.environ.get("LAZYOPS_VERIFY"):
        try:
            for each in value if isinstance(value, Sequence) else [value]:
                next(_CHECKS[kind] for kind in type(each).__mro__ if kind in _CHECKS)(each)
        except InvalidIR as error:
            raise InvalidIR(f"after {after}: {error}") from None
    return value


def _require(holds: object, node: object, problem: str) -> None:
    if not holds:
        raise InvalidIR(f"{_described(node)} {problem}")


def _described(node: object) -> object:
    if isinstance(node, Load | Apply | Fold):
        name = node.buffer.name if isinstance(node, Load) else node.op if isinstance(node, Apply) else "fold"
        return f"{getattr(node, 'reduction', name)}({', '.join(name_of(x.dtype) for x in node.args)})"
    return f"the task of {[x.buffer.name for x in node.targets]}" if isinstance(node, Task) else node


def _formula(formula: Formula) -> None:
    for position, step in enumerate(formula.steps):
        _require(all(0 <= each < position for each in step.operands), step, "comes before an operand")
        kind, operands = KINDS.get(step.kind), [formula.steps[each] for each in step.operands]
        _require(kind and isinstance(step.attr, kind.attr), step, "lacks the record of its kind")
        _require(len(operands) in KINDS[step.kind].operands, step, "has the wrong number of operands")
        if step.kind in ("reduce", "scan") and isinstance(name := step.reduction, str):
            _require(result_of(name)[0] in REDUCTIONS, step, "is unknown")
        _require(_has_dtypes(step, [computed_in(x.dtype) for x in operands]), step, "has the wrong dtypes")
        _require(_has_shapes(step, [x.shape for x in operands]), step, "has the wrong shape")
    _require(all(0 <= each < len(formula.steps) for each in formula.outputs), "an output", "is not a step")


def _has_dtypes(step: Step, given: list[torch.dtype]) -> bool:
    own = computed_in(step.dtype)
    if step.kind == "map":
        op = ops.OF_FORMULAS.get(step.op)
        return len(given) == 1 if step.op in ops.CONVERSIONS else op is not None and op.result(given) is own
    if step.kind in ("view", "gather", "scatter"):
        return given[0] is own and ops.INTEGERS.issuperset(given[1:])
    return step.kind not in ("sort", "select", "nonzero") or own in _INDICES or step.has_ranges


def _has_shapes(step: Step, shapes: list[tuple[int, ...]]) -> bool:
    def fit(shapes: Sequence[tuple[int, ...]], whole: tuple[int, ...]) -> bool:
        pairs = (pair for shape in shapes for pair in zip(shape[::-1], whole[::-1], strict=False))
        return all(len(shape) <= len(whole) for shape in shapes) and all(a in (1, b) for a, b in pairs)

    attr, own = step.attr, step.shape
    if isinstance(attr, Gather | Scatter):
        table, domain = (shapes[0], own) if isinstance(attr, Gather) else (own, shapes[0])
        is_complete = len(attr.follows) == len(table) and attr.follows.count(None) == len(shapes) - 1
        return is_complete and {*attr.follows} <= {None, *range(len(domain))} and fit(shapes[1:], domain)
    if step.kind == "view":
        axes = {axis for each in step.coordinates for axis, _ in each.terms}
        return len(step.coordinates) == len(shapes[0]) and axes <= {*range(len(own))}
    if step.kind == "reduce":
        rest = (*shapes[0][: step.axis], *shapes[0][step.axis + 1 :])
        return 0 <= step.axis < len(shapes[0]) and own == rest and fit(shapes[1:3], own)
    if step.kind == "scan":
        return 0 <= step.axis < len(own) and {*shapes} == {own}
    if step.kind in ("sort", "select"):
        return own[:-1] == shapes[0][:-1] and own[-1] <= shapes[0][-1]
    if isinstance(attr, Input):
        return len(attr.strides) == len(own)
    return step.kind != "map" or fit(shapes, own)


def _expressions(*roots: Expr) -> None:
    for node in ir.walk(roots, lambda node: () if node in _valid else node.args):
        given = [arg.dtype for arg in node.args]
        if isinstance(node, Apply) and node.op != "cast":
            _require(ops.OF_EXPRESSIONS[node.op].result(given) is node.dtype, node, "has the wrong dtypes")
        elif isinstance(node, Load):
            _require(len(given) == len(node.buffer.shape), node, f"does not index {node.buffer.shape}")
            _require({*given} <= _INDICES, node, "has an index that is not an integer")
        elif isinstance(node, Fold):
            _require(not isinstance(node.reduction, str) or node.reduction in REDUCTIONS, node, "is unknown")
            record, state = REDUCTIONS[node.reduction], node.operands
            # A loop widens a narrow start by itself.
            is_typed = given[0] in (torch.int32, node.var.dtype) and {*given[1:3]} == {node.var.dtype}
            _require(is_typed, node, "has a span of the wrong dtype")
            _require(len(state) == len(record.fields), node, f"lacks the state {record.fields}")
            _require(node.running or not record.is_ordered, node, "can only be a scan")
            _require([x.dtype for x in record.merge(state, state)] == given[3:], node, "changes dtypes")
        _valid.add(node)


def _task(task: Task, bound: Sequence[Var] = ()) -> None:
    _expressions(*(roots := (*task.values, *task.targets)))
    _require(task.action in get_args(Action), task, f"has the unknown action {task.action!r}")
    _require(all(x.free <= {*task.axes, *bound} for x in roots), task, "has a variable that is not bound")
    if task.action in ("store", "add", "max", "compact"):
        wanted = [x.dtype for x in task.targets] + [torch.bool] * (task.action == "compact")
        _require([x.dtype for x in task.values] == wanted, task, "has values unlike its targets")


def _kernel(kernel: Kernel) -> None:
    """Beside its axes, a kernel binds what one block covers, and on the tensor cores the terms it walks."""
    task, swept = kernel.task, kernel.sweep[:1] if kernel.sweep else ()
    _task(task, bound := (*kernel.whole, *(swept if isinstance(kernel, MatrixKernel) else ())))
    own = {*task.axes, *bound, *(node.var for node in task.nodes() if isinstance(node, Fold))}
    _require({*kernel.blocks, *kernel.unroll} <= own, task, "is tiled or unrolled along no variable")
    _require({*swept, kernel.split} <= {None, *task.axes, *bound}, task, "is swept or split along no axis")


def _program(program: Program) -> None:
    for kernel in program.kernels:
        _kernel(kernel)
    for task in program.tasks:
        _task(task)
    written = {*program.inputs}
    for task in [each.task for each in program.kernels] or program.tasks:
        needed = task.reads() | (task.writes() if task.action in ("add", "max") else set())
        early = [buffer.name for buffer in needed - written if 0 not in buffer.shape]
        _require(not early, task, f"reads {early} before that is written")
        written |= task.writes()
    _require(all(x in written or 0 in x.shape for x in program.outputs), "an output", "is never written")


_CHECKS: Any = {Formula: _formula, Expr: _expressions, Task: _task, Kernel: _kernel, Program: _program}
