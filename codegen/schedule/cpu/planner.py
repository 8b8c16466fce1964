"""The pipeline of the C backend: rewrite a task, give it lanes or a register tile, and split it if need be.

No choice depends on the number of threads, so neither does any result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ... import ir
from ...analysis import access, loops
from ...analysis.loops import Loop
from ...ir import Expr, Load, Var
from ...ir.formula import Selection
from ...ir.kernels import CpuKernel
from ...ir.program import Program
from ...ir.reductions import REDUCTIONS
from ...ir.sizes import ceil_div, round_up
from ...ir.tasks import Task
from ...lower import rewrites
from ...transform import (
    accuracy,
    columns,
    flushing,
    narrowing,
    ranged_loops,
    runs,
    split,
    strips,
    temporaries,
)
from ..choice import Choice, Refusal, Resources
from ..gpu import compaction, scan, selecting, vectors
from . import costs, extremes, panels

# Lanes that stream through memory, and lanes that stay in the first-level cache through a loop.
STREAMED_LANES, HELD_LANES = 1024, 64
FEWEST_LANES = 16
SCANNED_LANES = 256
# A loop is split to get up to so many programs, of no fewer cycles than this.
PROGRAMS, MIN_PROGRAM_CYCLES = 256, 2**19
# An interrupt is noticed between programs, so a longer one is split too.
MAX_PROGRAM_CYCLES = 2**27
MIN_PARTS = 4
# The weights of a result with many columns are stored for a strip of this size at a time.
WEIGHTS_BYTES = 2**23

_ROLES = {
    "pack": "Store an operand in the layout that a later kernel reads fastest.",
    "range": "Find an operand's extreme, to tell whether any term can be NaN.",
    "merge": "Merge the parts of a split reduction, in a fixed order.",
}


def schedule(program: Program, resources: Resources) -> Program:
    resources = replace(resources, orders_sums=vectors.needs_ordered_sums(program))
    return replace(program, kernels=strips.scheduled(program, partial(_group, resources), has_float64=True))


def _group(resources: Resources, tasks: Sequence[Task]) -> Iterator[CpuKernel]:
    for task in tasks:
        if task.sorts or task.selection is not None or task.action == "expm":
            yield _row_by_row(task)
        else:
            yield from _kernels(rewrites.for_compiled_code(task, resources.fast), resources)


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
    return CpuKernel(task.action, task, {}, selecting.SUMMARIES[task.action], cycles=cycles)


def _kernels(task: Task, resources: Resources, role: str | None = None) -> Iterator[CpuKernel]:
    running, outer = scan.along_output(task), temporaries.movable_loops(task)
    if task.action == "compact":
        yield from _compacting(task, resources)
    elif task.action != "store":
        kernel = _in_lanes(task, resources)
        yield _finished(
            replace(kernel, name="scatter", summary="Scatter: one thread adds each term in turn.")
        )
    elif len(outer) > (running is None) or (outer and _is_repeated(outer[0], task)):
        for each in temporaries.without(outer[0], task):
            yield from _kernels(each, resources, role)
    elif running is not None:
        kernel = _in_lanes(task, resources)
        if parts := scan.parts_for(_wanting_programs(kernel), resources):
            yield from scan.in_parts(kernel, parts, partial(_in_lanes, resources=resources))
        else:
            yield _finished(kernel)
    elif outer and role is None and (shared := panels.shared_weights(task, outer[0])):
        yield from _with_stored_weights(task, outer[0], shared[0], shared[1], resources)
    else:
        yield from _reducing(task, outer[0] if outer else None, resources, role)


def _is_repeated(loop: Loop, task: Task) -> bool:
    """As in the gradient of a sum, which is the same for every column."""
    return any(all(axis not in fold.free for fold in loop.folds) for axis in task.axes)


def _with_stored_weights(
    task: Task, loop: Loop, rows: list[Var], weights: list[Expr], resources: Resources
) -> Iterator[CpuKernel]:
    row_bytes = loop.var.extent * sum(weight.dtype.itemsize for weight in weights)
    room = max(WEIGHTS_BYTES, min(resources.data_bytes, HELD_LANES * row_bytes)) // row_bytes
    if math.prod(axis.extent for axis in rows) > max(room, 1) and not narrowing.is_narrowed(task):
        yield from strips.along(task, rows, max(room, 1), partial(_kernels, resources=resources))
        return
    slots = [temporaries.slots_for("weights", ir.ordered(weight.free), [weight])[0] for weight in weights]
    for slot, weight in zip(slots, weights, strict=True):
        yield from _kernels(temporaries.filling(ir.ordered(weight.free), [slot], [weight]), resources)
    rest = task.computing(ir.replace(task.values, dict(zip(weights, slots, strict=True))))
    yield from _reducing(rest, loops.outer_loops(rest.values)[0], resources, None)


def _reducing(task: Task, loop: Loop | None, resources: Resources, role: str | None) -> Iterator[CpuKernel]:
    tiled = panels.choose(task, loop, resources) if loop and role is None else None
    check = None
    if loop and isinstance(tiled, Choice):
        for packing in tiled.packing:
            yield from _kernels(packing, resources, "pack")
        check = extremes.range_check(loop)
        for each in check.tasks if check else ():
            yield from _kernels(each, resources, "range")
        kernel = replace(tiled.kernel, cycles=costs.cycles(tiled.kernel.task, tiled.kernel.in_lanes))
    else:
        kernel = _in_lanes(task, resources)
        kernel = replace(
            kernel, notes=(f"not product: {tiled.reason}",) if isinstance(tiled, Refusal) else ()
        )
    kernel = kernel if role is None else replace(kernel, name=role, summary=_ROLES[role])
    parts = None
    if loop is not None:
        (loop,) = loops.outer_loops(kernel.task.values)
        if role not in ("merge", "range") and not loops.scans_along(loop.var, loop.operands):
            parts = split.plan(_wanting_programs(kernel), loop, resources)
    states = split.partial_states(kernel, loop, parts) if loop and parts else kernel
    yield _finished(extremes.with_quick_loop(states, check) if check else states)
    if loop and parts:
        yield from _kernels(split.merging(kernel.task, loop, states, parts), resources, "merge")


def _in_lanes(task: Task, resources: Resources, axes: Sequence[Var] | None = None) -> CpuKernel:
    running, outer = scan.along_output(task), loops.outer_loops(task.values)
    axes, sparsity = task.axes if axes is None else axes, outer[0].sparsity if outer else None
    if sparsity and sparsity.is_ragged:
        axes = [each for each in axes if each not in outer[0].span[1].free]
    lanes = costs.best_lanes(task, axes, resources.orders_sums)
    axis = next((each for each in task.axes if each in lanes), None)
    if len(outer) == 1 and task.action == "store" and not ir.scans_in(task.nodes()):
        task, _ = columns.unrolled(task, outer[0], axis or outer[0].var)
    blocks = dict.fromkeys(ir.ordered(lanes), HELD_LANES)
    name, summary = ("reduce", "Reduction.") if outer else ("elementwise", "Elementwise.")
    if axis is not None:
        loads = [x for x in access.loads_in(task.nodes()) if axis in x.free]
        in_loops = [x for x in loads if not x.free <= {*task.axes}]
        if outer and not in_loops:
            name, summary = "pairwise", "Pairwise: each lane keeps a row, and all visit the same term."
        elif running and running.var is axis:
            blocks[axis] = SCANNED_LANES
        elif (other := _reusing_lines(task, loads, axis)) and not running and task.action == "store":
            task = replace(task, axes=(*(each for each in task.axes if each is not other), other))
        else:
            blocks[axis] = STREAMED_LANES
        if sparsity and axis in outer[0].span[1].free:  # its lanes visit the ranges of all their rows
            blocks[axis] = min(max(sparsity.height // 4, FEWEST_LANES), HELD_LANES)
    if running is not None:
        name, summary = "scan", "Scan: each program walks its rows with a carry."
    merges_many = [f.var for loop in outer for f in loop.folds if REDUCTIONS[f.reduction].merge_many]
    unroll = dict.fromkeys(
        merges_many if name == "pairwise" and not ir.scans_in(task.nodes()) else (), runs.MERGED_TERMS
    )
    sweep = None if running is None else (running.var, running.span)
    return CpuKernel(
        name,
        task,
        blocks,
        summary,
        unroll=unroll,
        sweep=sweep,
        in_lanes=lanes,
        cycles=costs.cycles(task, lanes),
    )


def _reusing_lines(task: Task, loads: Sequence[Load], axis: Var) -> Var | None:
    """For a transpose, the axis along which the next program reads the same cache lines."""
    strided = (strides for strides in map(access.strides_of, loads) if abs(strides.get(axis, 0)) > 16)
    return next((each for strides in strided for each in task.axes if strides.get(each) == 1), None)


def _wanting_programs(kernel: CpuKernel) -> Choice:
    wanted = max(min(PROGRAMS, kernel.cycles // MIN_PROGRAM_CYCLES), kernel.cycles // MAX_PROGRAM_CYCLES)
    return Choice(kernel, int(wanted), min_steps=16, min_parts=MIN_PARTS)


def _finished(kernel: CpuKernel) -> CpuKernel:
    """An outer float32 sum has two levels at any length, which costs little and saves a class of lengths."""
    unordered = (x for x in loops.outer_loops(kernel.task.values) if not x.var.order)
    outer = {x.var: x.most_terms if x.sparsity else 2**40 for x in unordered}
    kernel = ranged_loops.as_loops(kernel)
    kernel = replace(accuracy.sum_in_two_levels(_with_true_steps(kernel), outer), blocks=kernel.blocks)
    # Beside the largest of a logsumexp's terms, which is 1, a subnormal one counts for nothing.
    nodes = kernel.task.nodes()
    only_in_merges = not any(ir.is_op(node, "exp2") for node in nodes) and not ir.scans_in(nodes)
    kernel = flushing.where_harmless(kernel) if kernel.name in ("pairwise", "product") else kernel
    flushes = (kernel.flush_denormals or only_in_merges) and not ir.strictest(nodes)  # by another polynomial
    kernel = replace(kernel, flush_denormals=flushes)
    for over, length in kernel.unroll.items():
        kernel = replace(
            kernel, task=runs.in_runs(kernel.task, [over], length) if length > 1 else kernel.task
        )
    return kernel


def _with_true_steps(kernel: CpuKernel) -> CpuKernel:
    """A fold takes one term a step wherever it depends on other lanes."""
    folds = (node for node in kernel.task.nodes() if isinstance(node, ir.Fold) and not node.running)
    in_sequence = {fold.var for fold in folds if fold.free & kernel.in_lanes}
    return replace(kernel, blocks={each: n for each, n in kernel.blocks.items() if each not in in_sequence})


def _compacting(task: Task, resources: Resources) -> Iterator[CpuKernel]:
    over = task.axes[-1]
    kernel = _in_lanes(task, resources, [over])
    kernel = replace(accuracy.sum_in_two_levels(_with_true_steps(kernel), {}), blocks=kernel.blocks)
    blocks = kernel.blocks | dict.fromkeys(kernel.in_lanes & {over}, HELD_LANES)
    kernel = replace(kernel, blocks=blocks, unroll={}, sweep=(over, ir.whole(over)))
    part, span = None, ir.whole(over)
    if not loops.scans_along(over, task.values):
        count = max(_wanting_programs(kernel).warps_per_processor // kernel.programs, 1)
        length = min(round_up(ceil_div(over.extent, count), HELD_LANES), compaction.MAX_PART)
        part = temporaries.new_axis(task.axes, ceil_div(over.extent, length), over.dtype)
        span = split.span_of(part, length, ir.length(over))
    counting, scanning, writing, total = compaction.tasks(kernel.task, part, span)
    yield replace(
        kernel, name="count", task=counting, summary=compaction.COUNT_SUMMARY, sweep=None, split=part
    )
    yield _in_lanes(scanning, resources)
    sweep = over, compaction.unless_empty(span, counting)
    yield replace(
        kernel,
        name="compact",
        task=writing,
        summary=compaction.WRITE_SUMMARY,
        sweep=sweep,
        split=part,
        count=total,
    )
