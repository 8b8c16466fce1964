"""The kernels of a problem. Programs walk their part of the terms, and later kernels merge and judge."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ... import ir
from ...ir import Expr, Fold, Load, Var
from ...ir.kernels import GpuKernel, MatrixKernel
from ...ir.reductions import drifts
from ...ir.sizes import ceil_div, round_up
from ...ir.tasks import Task
from ...transform import accuracy, ranged_loops, temporaries
from ...transform.split import Partials, Parts
from . import redo, repairs
from .factors import absolute, is_finite, times
from .problem import Problem, Split
from .tiles import Tile

# Enough programs to even out the last wave.
PROGRAMS_PER_PROCESSOR = 24
# For the parts of a sum with both an inner and an outer product, which has no registers to spare.
SPARE_PARTIAL_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Limits:
    # Enough to pay for a program's start.
    min_steps: int = 4


@dataclass(frozen=True)
class Pipeline:
    packing: Sequence[Task | GpuKernel]
    kernels: Sequence[GpuKernel]
    finishing: Sequence[Task | GpuKernel]
    redo: Sequence[redo.Work]
    # Other tiles that its first kernel could have.
    smaller: Sequence[Tile]


def pipeline(
    problem: Problem,
    results: dict[Load, Expr],
    judge: GpuKernel | None = None,
    granule: int = 1,
    states: Mapping[Expr, Expr] | None = None,
) -> Pipeline:
    """`results` are made of folds over the terms, as are the `states` of the task's own.

    A judge rejects rows in place of the problem's conditions. A part has a multiple of `granule` terms.
    """
    wide_sums = problem.wide_sums
    nodes = ir.walk([*results.values(), *problem.sound, *wide_sums, *filter(None, wide_sums.values())])
    kernels, split = _kernels(problem, [x for x in ir.folds_in(nodes) if x.var is problem.terms], granule)
    again = _redo(problem, states, split) if problem.sound or judge or wide_sums else []
    kernels[0] = _emptying(kernels[0], redo.counters(again))

    values = dict(zip(results, ir.replace(list(results.values()), split.merged), strict=True))
    sound = [*ir.replace(problem.sound, split.merged), *_of_wide_sums(problem, split.merged)]
    verdict = {problem.rejected: ir.cast(~ir.chained("and", sound), torch.int8)} if sound else {}
    finishing: list[Task | GpuKernel] = []
    for stores in filter(None, (values, verdict) if wide_sums else (values | verdict,)):
        axes = (axis for axis in problem.task.axes if any(axis in target.free for target in stores))
        finishing.append(temporaries.storing(axes, stores))
    if judge:
        finishing.append(judge)
    return Pipeline(problem.operands.steps(), kernels, finishing, again, problem.smaller)


def _redo(problem: Problem, states: Mapping[Expr, Expr] | None, split: Split) -> list[redo.Work]:
    repaired = None
    if states and problem.repaired_parts and problem.budgets and not problem.wide_sums:
        repaired = repairs.Repair(problem, states, split).steps()
    return repaired or redo.whole_rows(problem.task, problem.axes, problem.rejected)


def _emptying(kernel: GpuKernel, slots: Sequence[Load]) -> GpuKernel:
    task, zeros = kernel.task, (ir.const(0, slot.dtype) for slot in slots)
    return replace(kernel, task=Task(task.axes, (*task.targets, *slots), (*task.values, *zeros)))


def _of_wide_sums(problem: Problem, merged: dict[Expr, Expr]) -> Iterator[Expr]:
    def largest(value: Expr) -> Expr:
        assert problem.columns is not None
        over = ir.var(2, 1, problem.columns.extent, problem.columns.dtype)
        (term,) = ir.substitute(ir.replace([absolute(value)], merged), problem.columns, over)
        return ir.reduced("max", over, term)

    for value, error in problem.wide_sums.items():
        yield is_finite(largest(value))  # an infinity's pieces are NaN
        if error is not None:
            yield ir.apply("le", largest(error), times(largest(value), problem.tolerance))


def from_tensor_cores(problem: Problem, values: list[Expr]) -> list[Expr]:
    if problem.fast:
        distances = (x for x in problem.approximations.values() if x.inner.is_distance)
        values = ir.replace(values, {x.inner.value: ir.apply("maximum", x.value, 0) for x in distances})
    return problem.operands.with_packed_terms(problem.sensitivity.approximated(values))


def _kernels(problem: Problem, folds: list[Fold], granule: int) -> tuple[list[GpuKernel], Split]:
    exact = [*(x for fold in folds for x in fold.operands), *problem.streamed.values()]
    values = iter(from_tensor_cores(problem, exact))
    operands = {fold: [next(values) for _ in fold.operands] for fold in folds}
    stores = dict(zip(problem.streamed, values, strict=True))
    summary = "Matrix: products of halves on the tensor cores"
    guarded = f"{summary}, with {'no guard' if problem.fast else 'an estimate of the error of each row'}."
    if len(problem.shapes) == 1:
        kernel, split = _sweep(
            problem, problem.shapes[0], problem.columns, operands, stores, granule, guarded
        )
        return [kernel], split
    wide = {fold: operands.pop(fold) for fold in folds if problem.columns in fold.free}
    first, split = _sweep(problem, problem.shapes[0], None, operands, stores, granule, guarded)
    summary += ", of the stored weights."
    second, products = _sweep(problem, problem.shapes[1], problem.columns, wide, {}, granule, summary)
    return [first, second], split._replace(merged=split.merged | products.merged)


def _sweep(
    problem: Problem,
    tile: Tile,
    columns: Var | None,
    folds: Mapping[Fold, Sequence[Expr]],
    stores: Mapping[Load, Expr],
    granule: int,
    summary: str,
) -> tuple[GpuKernel, Split]:
    """`folds` has each one's operands."""
    terms, ranged = problem.terms, problem.ranged
    axes, blocks = problem.axes, {problem.rows: tile.rows, terms: tile.terms}
    if columns is not None:
        axes += (columns,)
        blocks[columns] = tile.columns
    most_terms, end = (ranged.most_terms, ranged.span[1]) if ranged else (terms.extent, ir.length(terms))
    programs = math.prod(ceil_div(axis.extent, blocks.get(axis, 1)) for axis in axes)
    count = _parts_wanted(problem, list(folds), programs, steps=ceil_div(most_terms, tile.terms))
    length = round_up(ceil_div(most_terms, count), max(tile.terms, granule))
    parts = Parts.of(axes, most_terms, length, end)
    partials = Partials.apart(
        (fold, parts.state(fold, operands), [parts.axis, *(axes if columns in fold.free else problem.axes)])
        for fold, operands in folds.items()
    )
    kernel = MatrixKernel(
        "matrix",
        temporaries.storing((parts.axis, *axes), {**partials.stores, **stores}),
        blocks,
        summary,
        warps=tile.warps,
        stages=tile.stages,
        registers=tile.registers,
        sweep=(terms, parts.span),
        split=parts.axis,
        fuses=True,
        chains=problem.chains,
        shared=frozenset(blocks) - {problem.rows},
    )
    kernel = ranged_loops.skipping(kernel) if ranged else kernel
    split = Split(parts, partials.slots, partials.merged(parts))
    return problem.context.in_two_levels(kernel, {terms: length}), split


def _parts_wanted(problem: Problem, folds: Sequence[Fold], programs: int, steps: int) -> int:
    context, columns = problem.context, problem.columns
    wanted = ceil_div(PROGRAMS_PER_PROCESSOR * context.architecture.processors, programs)
    if any(map(drifts, folds)):  # a second level of sums would take registers
        wanted = max(wanted, ceil_div(steps, context.limits(accuracy.Limits).steps))
    has_both = columns and problem.approximations and len(problem.shapes) == 1
    room = context.partial_bytes + SPARE_PARTIAL_BYTES * bool(has_both and not problem.repaired_parts)
    part_bytes = math.prod(axis.extent for axis in problem.axes) * sum(
        state.dtype.itemsize * (columns.extent if columns and columns in fold.free else 1)
        for fold in folds
        for state in fold.operands
    )
    count = min(wanted, steps // context.limits(Limits).min_steps, room // max(part_bytes, 1))
    return max(count, problem.repaired_parts, 1)
