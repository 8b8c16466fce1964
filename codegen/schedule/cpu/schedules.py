"""The schedules of the C backend: give a task lanes or a register tile, and split it if need be.

No choice depends on the number of threads, so neither does any result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ... import ir
from ...analysis import access, loops
from ...ir import Var
from ...ir.formula import Selection
from ...ir.kernels import CpuKernel, Kernel
from ...ir.sizes import ceil_div, round_up
from ...ir.tasks import Task, size_in_bytes
from ...transform import compaction, flushing, groups, ranged_loops, runs, scans, skipping, split
from .. import inner_sums, masked
from ..config import Candidate, Config, Refusal
from ..drafts import Draft
from ..planner import SELECTIONS, Answers, Context, loop_of, one_by_one, only
from . import chains, cycles, extremes, lanes, panels, scatters
from .lanes import HELD_LANES

# A loop is split to get up to so many programs. An interrupt is noticed between them, so none may be long.
PROGRAMS, MAX_PROGRAM_CYCLES = 256, 2**27
MIN_PARTS = 4
# What one part of a split product reads should fit in the second-level cache.
PART_BYTES = 2**18


@dataclass(frozen=True)
class Limits:
    min_program_cycles: int = 2**19


def _in_lanes(
    task: Task,
    context: Context,
    apply: Callable[[CpuKernel], Iterable[CpuKernel]],
    axes: Sequence[Var] | None = None,
) -> Answers:
    for kernel in lanes.kernels(task, context, axes):
        yield Candidate(Config.of("lanes", kernel), cycles.seconds(kernel), partial(apply, kernel))


def template(task: Task, context: Context) -> Answers:
    return only(_row_by_row(task))


def _row_by_row(task: Task) -> CpuKernel:
    (target,), (source,) = task.targets, access.loads_in(task.values)[:1]
    rows, length = math.prod(source.buffer.shape[:-1]), source.buffer.shape[-1]
    if task.action == "expm":
        summary = "Matrix exponential: each program takes one matrix, in float64."
        return CpuKernel("expm", task, {}, summary, cycles=rows * length * (length + 20) * len(task.values))
    if task.sorts:
        start = (*target.args[:-1], ir.const(0, target.args[-1].dtype))
        axes = tuple(at for at in start if isinstance(at, Var))
        selection = Selection(task.action == "sort_descending", target.buffer.shape[-1])
        task = Task(
            axes, (ir.load(target.buffer, start),), (ir.load(source.buffer, start),), "rank", selection
        )
    assert task.selection is not None
    cycles = rows * (3 * length + 200 * task.selection.kept)
    return CpuKernel(task.action, task, {}, SELECTIONS[task.action], cycles=cycles)


def scatter(task: Task, context: Context) -> Answers:
    summary = "Scatter: vector code finds the terms and their places, and they are added in turn."

    def apply(kernel: CpuKernel) -> Iterator[CpuKernel]:
        kernel = replace(kernel, name="scatter", summary=summary, flush_denormals=False)
        kernel = yield from masked.scattering(kernel, context)
        kernel, packing = (kernel, []) if kernel.sweep else lanes.with_adjacent_operands(kernel, context)
        for each in packing:
            yield from context.plan(each, "pack")
        yield from scatters.shared(chains.cut(finished(kernel, context)), context)

    return _in_lanes(task, context, apply)


def scan(task: Task, context: Context) -> Answers:
    def apply(kernel: CpuKernel) -> Iterator[CpuKernel]:
        loop = scans.as_loop(kernel)
        if loop is None or not (parts := _draft(kernel, context).parts(loop, 1, context)):
            yield finished(kernel, context)
            return
        totals, *prefixes, rest = scans.in_parts(kernel, parts, lambda x: next(lanes.kernels(x, context)))
        yield context.in_two_levels(totals, {loop.var: parts.length})
        yield from (*prefixes, context.in_two_levels(rest))

    return _in_lanes(task, context, apply)


def hoisted(task: Task, context: Context) -> Answers:
    """For a loop that is the same for every column, as in the gradient of a sum."""
    is_repeated = any(all(axis not in fold.free for fold in loop_of(task).folds) for axis in task.axes)
    return one_by_one(task, context) if is_repeated else ()


def product(task: Task, context: Context) -> Answers:
    found = () if context.role or loop_of(task).lists_groups else panels.drafts(task, loop_of(task), context)
    yield from [found] if isinstance(found, Refusal) else (_tiled(draft, task, context) for draft in found)


def _tiled(draft: panels.Tiled, task: Task, context: Context) -> Candidate:
    def apply() -> Iterator[Kernel]:
        for each in draft.packing:
            if isinstance(each, Task):
                yield from context.plan(each, "pack")
            else:
                yield from context.planner.best_of({"": only(each)}, "pack", context)
        check = extremes.range_check(loop_of(task))
        for each in check.tasks if check else ():
            yield from context.plan(each, "range")
        yield from _split(flushing.where_harmless(kernel), context, check)

    kernel = draft.kernel
    packing = sum(cycles.cycles(x, ()) if isinstance(x, Task) else x.cycles for x in draft.packing)
    binds = inner_sums.has_softmax(task) and bool(inner_sums.inner_folds(loop_of(task)))
    config = Config.of("product", kernel, packs=True)._replace(along=((0, draft.across.position),))
    return Candidate(config, cycles.seconds(kernel) + packing / cycles.CLOCK, apply, binds=binds)


def reduction(task: Task, context: Context) -> Answers:
    """Also for a task with no loop."""

    def apply(kernel: CpuKernel, packing: Sequence[Task]) -> Iterator[CpuKernel]:
        for each in packing:
            yield from context.plan(each, "pack")
        yield from _split(kernel, context)

    for plain in lanes.kernels(task, context):
        kernel, packing = lanes.with_adjacent_operands(plain, context)
        seconds = cycles.seconds(kernel) + sum(cycles.cycles(each, ()) for each in packing) / cycles.CLOCK
        yield Candidate(Config.of("lanes", kernel, bool(packing)), seconds, partial(apply, kernel, packing))


def _split(
    kernel: CpuKernel, context: Context, check: extremes.RangeCheck | None = None
) -> Iterator[CpuKernel]:
    flushes, merging = kernel.flush_denormals and not context.role, None
    kernel = replace(context.in_role(kernel), flush_denormals=flushes)
    reach = yield from masked.reach(() if check else skipping.folds_of(kernel.task), kernel, context)
    for loop in loops.outer_loops(kernel.task.values):
        can_split = context.role not in ("merge", "range") and not loops.scans_along(loop.var, loop.operands)
        if can_split and (parts := _draft(kernel, context).parts(loop, 1, context)):
            kernel, merging = split.over_grid(kernel, loop, parts)
    kernel = groups.as_loops(reach.narrowed(kernel) if reach else kernel)
    yield finished(extremes.with_quick_loop(kernel, check) if check else kernel, context)
    if merging:
        yield from context.plan(merging, "merge")


def _draft(kernel: CpuKernel, context: Context) -> Draft[CpuKernel]:
    useful = kernel.cycles // context.limits(Limits).min_program_cycles
    programs = max(min(PROGRAMS, useful), kernel.cycles // MAX_PROGRAM_CYCLES)
    if kernel.whole and programs >= MIN_PARTS * kernel.programs:  # its tiles read a part again and again
        operand_bytes = sum(map(size_in_bytes, kernel.task.reads()))
        programs = max(programs, kernel.programs * operand_bytes // PART_BYTES)
    return Draft(kernel, int(programs), 16, MIN_PARTS)


def finished(kernel: CpuKernel, context: Context) -> CpuKernel:
    """An outer float32 sum has two levels at any length, which costs little and saves a class of lengths."""
    unordered = (x for x in loops.outer_loops(kernel.task.values) if not x.var.order)
    outer = {x.var: x.most_terms if x.sparsity else 2**40 for x in unordered}
    kernel = ranged_loops.as_loops(kernel)
    kernel = replace(context.in_two_levels(_with_true_steps(kernel), outer), blocks=kernel.blocks)
    # Beside the largest of a logsumexp's terms, which is 1, a subnormal one counts for nothing.
    nodes = kernel.task.nodes()
    only_in_merges = not any(ir.is_op(node, "exp2") for node in nodes) and not ir.scans_in(nodes)
    flushes = (kernel.flush_denormals or only_in_merges) and not ir.strictest(nodes)  # by another polynomial
    task = kernel.task
    for over, length in kernel.unroll.items():
        task = runs.in_runs(task, [over], length) if length > 1 else task
    return replace(kernel, task=task, flush_denormals=flushes)


def _with_true_steps(kernel: CpuKernel) -> CpuKernel:
    in_sequence = cycles.in_sequence(kernel.task.folds(), kernel.in_lanes)
    return replace(kernel, blocks={each: n for each, n in kernel.blocks.items() if each not in in_sequence})


def compact(task: Task, context: Context) -> Answers:
    over = task.axes[-1]

    def apply(kernel: CpuKernel) -> Iterator[CpuKernel]:
        task = context.in_two_levels(_with_true_steps(kernel)).task
        blocks = kernel.blocks | dict.fromkeys(kernel.in_lanes & {over}, HELD_LANES)
        kernel = replace(
            kernel, task=task, blocks=blocks, unroll={}, sweep=(over, ir.whole(over)), flush_denormals=False
        )
        count = max(_draft(kernel, context).workers // kernel.programs, 1)
        length = round_up(ceil_div(over.extent, count), HELD_LANES)
        can_split = not loops.scans_along(over, task.values)
        counter, scanning, writer = compaction.passes(kernel, length if can_split else None)
        if reach := (yield from masked.reach(skipping.folds_of(task), counter, context)):
            counter, writer = reach.narrowed(counter), reach.narrowed(writer)
        yield from (counter, next(lanes.kernels(scanning, context)), writer)

    return _in_lanes(task, context, apply, [over])


def with_estimate(kernel: CpuKernel, context: Context) -> CpuKernel:
    return replace(kernel, seconds=kernel.seconds or cycles.seconds(kernel))
