"""Gives a task vector loops: which variables are in lanes, and how many values of each a program takes."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ... import ir
from ...analysis import access, affine, loops
from ...analysis.loops import Loop
from ...ir import Expr, Load, Var
from ...ir.formula import SHORT_AXIS
from ...ir.kernels import CpuKernel
from ...ir.reductions import REDUCTIONS
from ...ir.sizes import next_power_of_two
from ...ir.tasks import Task, dense_buffer, words_in
from ...transform import columns, flushing, runs, scans, temporaries
from .. import inner_sums
from ..planner import Context
from . import cycles

# Lanes that stream through memory, and lanes that stay in the first-level cache through a loop.
STREAMED_LANES, HELD_LANES = 1024, 64
# The states of all lanes take at most half of that cache.
HELD_WORDS = 4096
FEWEST_LANES = 16
SCANNED_LANES = 256
LISTED = 2
MIN_READERS = 16
# Their accumulators are in the cache, so they need not be few.
HELD_COLUMNS = 16


def kernels(task: Task, context: Context, axes: Sequence[Var] | None = None) -> Iterator[CpuKernel]:
    """The best few. `axes` are the output axes that may be in lanes."""
    outer = loops.outer_loops(task.values)
    axes = task.axes if axes is None else axes
    if outer and outer[0].sparsity and outer[0].sparsity.is_ragged:
        axes = [each for each in axes if each not in outer[0].span[1].free]
    # Other lanes could add up a softmax's inner sums in another order.
    listed = 1 if inner_sums.has_softmax(task) and any(map(inner_sums.inner_folds, outer)) else LISTED

    @functools.cache
    def written_out(axis: Var | None) -> dict[Var, int]:
        if short := _short_columns(task, axis):
            return {short: short.extent}
        found = _can_unroll(task, outer) and columns.shared(
            task, outer[0], axis or outer[0].var, HELD_COLUMNS
        )
        return dict([found] if found else [])

    ranked = cycles.ranked_lanes(task, axes, context.orders_sums, written_out)
    return (_in_lanes(task, outer, lanes) for lanes in ranked[:listed])


def _can_unroll(task: Task, outer: Sequence[Loop]) -> bool:
    return len(outer) == 1 and task.action == "store" and not ir.scans_in(task.nodes())


def _short_columns(task: Task, lane: Var | None) -> Var | None:
    """Without a loop, a short axis that most of the work on a lane does not depend on."""
    if task.folds() or task.action != "store":
        return None
    work = [node for node in task.nodes() if lane in node.free]
    for axis in reversed(task.axes):
        own = sum(axis in node.free for node in work)
        if (
            axis.extent <= SHORT_AXIS
            and 0 < 2 * own <= len(work)
            and own * axis.extent <= columns.MAX_COPIED_NODES
        ):
            return axis
    return None


def _in_lanes(task: Task, outer: Sequence[Loop], lanes: frozenset[Var]) -> CpuKernel:
    running, sparsity = scans.along_output(task), outer[0].sparsity if outer else None
    axis = next((each for each in task.axes if each in lanes), None)
    if _can_unroll(task, outer):
        task, _ = columns.unrolled(task, outer[0], axis or outer[0].var, HELD_COLUMNS)
    elif short := _short_columns(task, axis):
        task = task.written_out(short)
    blocks = dict.fromkeys(ir.ordered(lanes), HELD_LANES)
    name, summary = ("reduce", "Reduction.") if outer else ("elementwise", "Elementwise.")
    is_pairwise = False
    if axis is not None:
        loads = [x for x in access.loads_in(task.nodes()) if axis in x.free]
        in_loops = [x for x in loads if not x.free <= {*task.axes}]
        if outer and not in_loops:
            name, summary = "pairwise", "Pairwise: each lane keeps a row, and all visit the same term."
            is_pairwise = running is None
        elif running and running.var is axis:
            blocks[axis] = SCANNED_LANES
        elif (other := _reusing_lines(task, loads, axis)) and not running and task.action == "store":
            task = replace(task, axes=(*(each for each in task.axes if each is not other), other))
        else:
            words = next_power_of_two(
                words_in([x for loop in loops.outer_loops(task.values) for x in loop.states])
            )
            blocks[axis] = max(min(STREAMED_LANES, HELD_WORDS // words), HELD_LANES)
        if sparsity and axis in outer[0].span[1].free:  # its lanes visit the ranges of all their rows
            blocks[axis] = min(max(sparsity.height // 4, FEWEST_LANES), HELD_LANES)
    if running is not None:
        name, summary = "scan", "Scan: each program walks its rows with a carry."
    sweep = None if running is None else (running.var, running.span)
    cost = cycles.cycles(task, lanes)
    kernel = CpuKernel(name, task, blocks, summary, sweep=sweep, in_lanes=lanes, cycles=cost)
    if is_pairwise and not ir.scans_in(task.nodes()):
        merges_many = [f.var for loop in outer for f in loop.folds if REDUCTIONS[f.reduction].merge_many]
        kernel = replace(kernel, unroll=dict.fromkeys(merges_many, runs.MERGED_TERMS))
    return flushing.where_harmless(kernel) if is_pairwise else kernel


def with_adjacent_operands(kernel: CpuKernel, context: Context) -> tuple[CpuKernel, list[Task]]:
    """And the tasks that pack what many rows would gather into their lanes, such as coordinates."""
    task = kernel.task
    lane = next((axis for axis in task.axes if axis in kernel.in_lanes and axis.extent > SHORT_AXIS), None)
    if lane is None or context.role or not all(fold.is_total for fold in task.folds()):
        return kernel, []
    forms, groups = affine.Forms(), defaultdict(list)
    for load in access.loads_in(ir.outermost(task.computed, lambda node: isinstance(node, Load))):
        readers = math.prod(axis.extent for axis in task.axes if axis not in load.free)
        is_scattered = forms.address(load).step(lane) not in (-1, 0, 1) and not access.overlaps(load)
        if is_scattered and readers >= MIN_READERS and not ir.folds_in(ir.walk([load])):
            groups[load.buffer, load.free].append(load)
    slots: dict[Expr, Load] = {}
    packing = []
    for (source, free), loads in groups.items():
        index = [*ir.ordered(free - {lane}), lane]
        buffer = dense_buffer(f"{source.name}_packed", [len(loads), *(x.extent for x in index)], source.dtype)
        slots |= {x: ir.load(buffer, [ir.const(field, lane.dtype), *index]) for field, x in enumerate(loads)}
        packing.append(temporaries.filling(index, [slots[load] for load in loads], loads))
    if not slots or not context.can_pack([x for each in packing for x in each.writes()], lane.dtype):
        return kernel, []
    task = task.replacing(dict(slots.items()))
    return replace(kernel, task=task, cycles=cycles.cycles(task, kernel.in_lanes)), packing


def _reusing_lines(task: Task, loads: Sequence[Load], axis: Var) -> Var | None:
    """For a transpose, the axis along which the next program reads the same cache lines."""
    strided = (strides for strides in map(access.strides_of, loads) if abs(strides.get(axis, 0)) > 16)
    return next((each for strides in strided for each in task.axes if strides.get(each) == 1), None)
