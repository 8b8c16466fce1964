"""Drops the tests, wraps and clamps of integers that interval analysis proves needless.

Lanes past the end of an axis are outside the proof. That is safe, as a load is masked by each variable of its
index, with or without a clamp.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from .. import ir
from ..analysis import access, affine
from ..analysis.intervals import AtAnyLength, Interval, Intervals, everything
from ..ir import Apply, Const, Expr
from ..ir.tasks import Task


def without_needless_checks(task: Task) -> Task:
    roots = (*task.targets, *task.values)
    results = tuple(decided(roots, _OfIntegers()))
    if results == roots:
        return task
    targets, values = results[: len(task.targets)], results[len(task.targets) :]
    simpler = replace(task, targets=tuple(access.loads_in(targets)), values=values)
    # A table that is made in strips is scheduled with the tasks that read it.
    return simpler if simpler.reads() == task.reads() else task


class _OfIntegers(AtAnyLength):
    """Floats come from data or from Python numbers, so to look into them would only take time."""

    def _operands(self, node: Expr) -> tuple[Expr, ...]:
        return () if node.dtype.is_floating_point else super()._operands(node)

    def _found(self, node: Expr) -> Interval:
        return everything(node.dtype) if node.dtype.is_floating_point else super()._found(node)


def decided(roots: Sequence[Expr], known: Intervals) -> list[Expr]:
    """The roots, with each choice that the intervals settle replaced by its outcome."""
    nodes = dict.fromkeys(ir.walk(roots))
    outcomes = {node: outcome for node in nodes if (outcome := _outcome(node, known)) is not None}
    for node in list(_kept(nodes, outcomes)):
        outcomes.pop(node, None)

    def settle(old: Expr, node: Expr) -> Expr:
        if old not in outcomes:
            return without_constant_conditions(node)
        is_test = old.dtype == torch.bool
        return ir.const(outcomes[old], torch.bool) if is_test else node.args[0 if outcomes[old] else 1]

    return ir.transform(roots, settle) if outcomes else list(roots)


def _outcome(node: Expr, known: Intervals) -> bool | None:
    """That of a comparison, or whether a minimum or a maximum is its first operand."""
    if not isinstance(node, Apply) or node.args[0].dtype.is_floating_point:
        return None
    if node.op in ir.COMPARISONS:
        return known.decided(node)
    if node.op not in ("minimum", "maximum"):
        return None
    a, b = (known[arg] for arg in node.args)
    if (a.high <= b.low).value is True:
        return node.op == "minimum"
    return node.op == "maximum" if (b.high <= a.low).value is True else None


def _kept(nodes: Collection[Expr], outcomes: dict[Expr, bool]) -> Iterator[Expr]:
    """Schedules know a clamp and a test of a range by their two sides, so one goes only with the other."""
    for node in nodes:
        sides: tuple[Expr, ...] = ()
        if affine.clamped(node)[1] is not None:
            sides = node, node.args[0]
        elif ir.is_op(node, "lt") and not isinstance(node.args[1], Const):
            above = ir.apply("ge", node.args[0], 0)
            sides = (node, above) if above in nodes else ()
        elif ir.is_op(node, "quotient", "fmod") and ir.is_op(node.args[1], "where") and node.args[1].free:
            # In a lane past the end the divisor may still be 0.
            yield ir.apply("eq", node.args[1].args[2], 0)
        if not all(side in outcomes for side in sides):
            yield from sides


def without_constant_conditions(node: Expr) -> Expr:
    if not isinstance(node, Apply) or node.args[0].dtype != torch.bool:
        return node
    first, last = node.args[0], node.args[-1]
    if node.op == "where" and isinstance(first, Const):
        return node.args[1 if first.value else 2]
    if node.op == "not" and isinstance(first, Const):
        return ir.const(not first.value, torch.bool)
    for constant, other in ((first, last), (last, first)) if node.op in ("and", "or", "xor") else ():
        if isinstance(constant, Const) and constant.value == (node.op == "and"):
            return other
        if isinstance(constant, Const) and node.op != "xor":
            return constant
    return node
