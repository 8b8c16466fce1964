"""Takes a loop's terms in short runs, where a reduction's merge costs far more than one of its terms."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace

import torch

from .. import ir
from ..analysis.loops import Loop
from ..ir import Expr, Fold, Var
from ..ir.kernels import AnyKernel
from ..ir.reductions import REDUCTIONS, State
from ..ir.tasks import Task
from . import temporaries

MERGED_TERMS = 8
SEARCHED_TERMS = 32


@dataclass(frozen=True)
class Limits:
    # Searching the best run again reads memory for each of its terms, which must be few beside the axis.
    min_searched_runs: int = 16


def merged_together(kernel: AnyKernel) -> AnyKernel:
    """Unroll a few terms and merge them at once: a logsumexp then rescales once a run, not once a term."""
    folds = kernel.task.folds()
    gaining = {fold.var for fold in folds if REDUCTIONS[fold.reduction].merge_many} & kernel.unroll.keys()
    unroll = {over: steps for over, steps in kernel.unroll.items() if over not in gaining}
    return replace(kernel, task=in_runs(kernel.task, gaining, MERGED_TERMS), unroll=unroll)


def in_runs(task: Task, variables: Container[Var], length: int) -> Task:
    """The folds over these variables take so many terms a step, and then those that are left one by one."""

    def regroup(fold: Fold) -> State | None:
        if fold.var not in variables or fold.var.order:
            return None
        reduction, (start, stop, step) = REDUCTIONS[fold.reduction], fold.span
        run = ir.companion(fold.var, "runs", fold.var.extent, torch.int64)
        middle = ir.apply("maximum", stop - ir.apply("fmod", stop - start, length), start)
        terms = [_at(fold, run + k) for k in range(length)]
        span = (start, ir.cast(middle, run.dtype), ir.const(length, run.dtype))
        whole_runs = ir.fold(fold.reduction, run, reduction.joined(terms), span)
        rest = ir.fold(fold.reduction, fold.var, fold.operands, (middle, stop, step))
        return reduction.extend(ir.parts(whole_runs), ir.parts(rest))

    return task.regrouped(regroup)


def _at(fold: Fold, position: Expr) -> list[Expr]:
    """The term at a 64-bit position. Loads take it as it is, which makes their addresses constants apart."""
    narrow = ir.cast(position, fold.var.dtype)

    def widen(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, ir.Load):
            return node
        return ir.load(node.buffer, (position if index is narrow else index for index in node.args))

    return ir.transform(ir.substitute(fold.operands, fold.var, narrow), widen)


def _number_of_run(position: Expr) -> Expr:
    return ir.apply("quotient", position, SEARCHED_TERMS)


def best_run_first(task: Task, loop: Loop, limits: Limits) -> tuple[Task, Task] | None:
    """For an argmax: a task that finds the best run at the cost of a max, and one that searches that run.

    On the max-plus benchmark they take 0.7 ms and 0.3 ms on an H200, beside 0.6 ms for the max alone.
    """
    over = loop.var
    is_long = over.extent >= limits.min_searched_runs * SEARCHED_TERMS and not loop.sparsity
    if not is_long or any(fold.operands[1:] != (over,) for fold in loop.folds):
        return None
    nodes, axes = set(task.nodes()), [axis for axis in task.axes if any(axis in f.free for f in loop.folds)]
    within = ir.var(over.level, over.position, SEARCHED_TERMS, over.dtype)
    stored: dict[ir.Load, Expr] = {}
    changes: dict[Expr, Expr] = {}
    for fold in loop.folds:
        (value, position), term = ir.parts(fold), fold.operands[0]
        best, best_run = ir.parts(ir.fold(fold.reduction, over, (term, _number_of_run(over))))
        (run,) = temporaries.slots_for("best_run", axes, [best_run])
        stored[run] = best_run
        if value in nodes:
            (changes[value],) = (slot,) = temporaries.slots_for("best", axes, [best])
            stored[slot] = best
        # The last run reaches back into the one before, where nothing is as good.
        last = ir.size(over.extent - SEARCHED_TERMS, "last_run", over.dtype)
        start = ir.apply("maximum", run, 0) * SEARCHED_TERMS
        terms = ir.substitute(fold.operands, over, ir.apply("minimum", start, last) + within)
        found = ir.part(ir.fold(fold.reduction, within, terms), 1)
        changes[position] = ir.apply("where", ir.apply("lt", run, 0), run, found)
    return temporaries.storing(axes, stored), task.replacing(changes)


def extremes_of_runs(kernel: AnyKernel) -> AnyKernel:
    """Track the number of the best run once a run, not once a term."""

    def regroup(fold: Fold) -> State | None:
        if fold.operands[1:] != (_number_of_run(fold.var),):
            return None
        extreme, (start, stop, step) = REDUCTIONS[fold.reduction].extreme, fold.span
        assert extreme is not None
        run = ir.companion(fold.var, "runs", fold.var.extent, fold.var.dtype)
        length = ir.const(SEARCHED_TERMS, run.dtype)
        best = ir.reduced(
            extreme, fold.var, fold.operands[0], (run, ir.apply("minimum", run + length, stop), step)
        )
        return ir.parts(ir.fold(fold.reduction, run, (best, _number_of_run(run)), (start, stop, length)))

    return replace(kernel, task=kernel.task.regrouped(regroup))
