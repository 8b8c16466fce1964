"""Formulas over pairs of long vectors, with a vector's elements across the lanes.

A row's vector and its accumulators stay in registers, so that a pair's inner reductions are done once for all
the columns of the result, whatever the formula does with them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ... import ir
from ...analysis import access, code_size
from ...analysis.loops import Loop
from ...ir import Expr, Fold, Var
from ...ir.formula import SHORT_AXIS
from ...ir.kernels import LISTED_POSITION, GpuKernel
from ...ir.sizes import next_power_of_two
from ...ir.tasks import Task
from ...lower import rewrites
from ...transform import flushing, temporaries
from .. import inner_sums
from ..config import Candidate, Refusal
from ..drafts import Draft
from ..planner import Answers, Context, loop_of
from . import direct
from .direct import GpuDraft

MAX_WIDTH = 4096
MIN_ROWS = 16
VOLUME = 2048
WARPS = 4
UNROLL = 2
WARPS_PER_PROCESSOR = 128


def where_needed(task: Task, context: Context) -> Answers:
    """Other schedules would repeat the inner reductions for many columns, or sum them in another order."""
    for answer in _answers(task, context) if _is_needed(task, context) else ():
        yield replace(answer, binds=True) if context.orders_sums and isinstance(answer, Candidate) else answer


def schedule(task: Task, context: Context) -> Answers:
    if not _is_needed(task, context):
        yield from _answers(task, context)


def _is_needed(task: Task, context: Context) -> bool:
    loop = loop_of(task)
    is_ordered = context.orders_sums and (bool(inner_sums.inner_folds(loop)) or _is_tree(loop))
    return is_ordered or inner_sums.has_many_columns(task, loop)


def _is_tree(loop: Loop) -> bool:
    return any(fold.reduction == "ordered_sum" for fold in loop.folds)


def _answers(task: Task, context: Context) -> Answers:
    passes = () if context.role else (flushing.where_harmless,)
    if context.orders_sums and inner_sums.has_softmax(task) and not loop_of(task).sparsity:
        # The general schedule would take nested sums, and add up their scores in another order.
        task = rewrites.flatten_nested_loop(task, loop_of(task))
    return direct.reducing("vectors", task, [_draft(task, loop_of(task), context)], context, *passes)


def _draft(task: Task, loop: Loop, context: Context) -> GpuDraft | Refusal:
    if _is_tree(loop):  # a few scores on their own, which need no term
        rows = max(task.axes, key=lambda x: x.extent, default=temporaries.new_axis((), 1, loop.var.dtype))
        if alone := kernel(replace(task, axes=task.axes or (rows,)), rows, None, [loop.var]):
            return Draft(alone)
    is_rare = loop.may_be_skipped and not loop.sparsity
    if not inner_sums.inner_folds(loop) or is_rare or ir.scans_in(task.nodes()):
        return Refusal(f"it needs an inner reduction of more than {SHORT_AXIS} elements for each term")
    found = around(task, loop, context)
    if found is None:
        return Refusal("its inner reductions are nested, or must take their terms in sequence")
    return Draft(found, WARPS_PER_PROCESSOR, min_steps=32)


def around(task: Task, loop: Loop, context: Context) -> GpuKernel | None:
    inner = inner_sums.inner_folds(loop)
    if ir.strictest(inner):
        return None
    if context.orders_sums:
        task = _with_ordered_sums(task, inner)
    candidates = [a for a in task.axes if a.extent >= MIN_ROWS and any(a in fold.free for fold in inner)]
    loads = access.loads_in(ir.dependents(loop.operands, loop.var))
    # Rows that share each term's vector read it once.
    rows = max(
        candidates, key=lambda x: (all(x not in load.free for load in loads), x.extent), default=loop.var
    )
    found = kernel(task, rows, inner_sums.columns_of(task, loop, inner), [fold.var for fold in inner])
    if found is None or rows is loop.var or 128 * code_size.most_copies(task.nodes()) < VOLUME * UNROLL:
        return found
    is_held = {x.var.extent for x in inner} <= {x.extent for x in found.whole}
    return replace(found, unroll={loop.var: UNROLL}) if is_held else found


def kernel(task: Task, rows: Var, columns: Var | None, inner: Iterable[Var]) -> GpuKernel | None:
    """A tile of rows by lanes, which serve the columns and each of the inner variables in turn."""
    lanes = list(dict.fromkeys([*([] if columns is None else [columns]), *inner]))
    if any(len(node.free.intersection(lanes)) > 1 for node in task.nodes()):
        return None
    # A list of rows may be shorter than its extent, and so cannot stand for another variable.
    if columns is not None and columns.extent <= MAX_WIDTH and columns.position != LISTED_POSITION:
        alike = {each for each in lanes if each.extent == columns.extent} - {columns}
        task, lanes = _renamed(task, alike, columns), [each for each in lanes if each not in alike]
    widths = {each: min(next_power_of_two(each.extent), MAX_WIDTH) for each in lanes}
    width = max(widths.values())
    volume = min(VOLUME, 128 * code_size.most_copies(task.nodes()))
    height = min(max(volume // width, 1), next_power_of_two(rows.extent))
    return GpuKernel(
        "vectors",
        task,
        {rows: height, **widths},
        "Vectors: each row's vector stays in registers, across the lanes.",
        warps=max(min(WARPS, height * width // 128), 1) * (2 if width > VOLUME else 1),
        shared=frozenset(lanes),
        whole=tuple(each for each in lanes if each.extent <= MAX_WIDTH),
    )


def _renamed(task: Task, variables: set[Var], columns: Var) -> Task:
    """Fold over the columns' own variable, so that a gap serves both its distance and its gradient."""
    return task.regrouped(lambda x: ir.parts(ir.rebound(x, columns)) if x.var in variables else None)


def _with_ordered_sums(task: Task, inner: list[Fold]) -> Task:
    def order(old: Expr, node: Expr) -> Expr:
        if old in inner and isinstance(node, Fold) and node.reduction == "sum":
            return inner_sums.as_tree(node)
        return node

    return task.transformed(order)
