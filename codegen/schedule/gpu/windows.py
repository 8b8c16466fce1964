"""Reductions over overlapping windows, where the next output reads what this one reads for a later term.

A thread keeps a strip of adjacent outputs and takes a run of terms in each step. The pairs on a diagonal of
that block read one element, so a load serves many of them, and nothing is packed.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ... import ir
from ...analysis import access, affine
from ...ir import Apply, Expr, Fold, Load, Var
from ...ir.kernels import GpuKernel
from ...ir.reductions import REDUCTIONS, State, fused
from ...ir.sizes import ceil_div, next_power_of_two
from ...ir.tasks import Task
from ...lower import rewrites
from ...transform import addresses, flushing, interior, temporaries
from .. import inner_sums
from ..config import Refusal
from ..drafts import Draft
from ..planner import Answers, Context
from . import direct
from .direct import GpuDraft

WARP = 32
# These bound a block's code and its accumulators' registers.
MAX_OPERATIONS = 1000
MAX_STATE_WORDS = 32
# How often the bound on the code is halved, for blocks to fall back on.
SMALLER_BLOCKS = 3
# Ragged ends waste part of a strip, and the terms after the last run share no loads.
MIN_STRIPS = 3
MIN_RUNS = 4
# Terms in lanes cost about as much as this for their masks, and for the merge across the lanes.
SPREAD_TURNS = 0.15
WARPS_PER_PROCESSOR = 64
# A program at the edge of a mask runs ten times the instructions of the others, so all are kept short.
MASKED_STRIP = 7
MASKED_WARPS_PER_PROCESSOR = 256

Steps = Mapping[Var, int | None]


@dataclass(frozen=True)
class Limits:
    # Outputs by terms. The first has 56 loads for 400 terms. Strips are odd, so that the lanes of adjacent
    # strips read different banks of the cache.
    blocks: tuple[tuple[int, int], ...] = ((25, 16), (25, 8), (15, 16), (15, 8), (7, 16), (7, 8), (7, 4))
    # With fewer terms in all, the general schedule takes no longer than a launch, and compiles sooner.
    min_work: int = 2**23
    # The general schedule takes about this many turns of the cache for each load that a pair needs.
    max_turns: float = 2.0
    min_steps: int = 8


class _Layout(NamedTuple):
    windows: Var
    strip: int
    run: int
    # Adjacent lanes differ in this: the windows' axis, another output axis, or the loop's variable.
    lanes: Var


def schedule(task: Task, context: Context) -> Answers:
    found = _drafts(task, context)
    passes = (_written_out,) if context.role else (_written_out, flushing.where_harmless)
    answers = [found] if isinstance(found, Refusal) else found
    return direct.reducing("windows", task, answers, context, *passes, descending=True)


def _drafts(task: Task, context: Context) -> Sequence[GpuDraft] | Refusal:
    folds, limits = task.folds(), context.limits(Limits)
    strides = [access.strides_of(load, roughly=True) for load in access.loads_in(task.nodes())]
    variables = {fold.var for fold in folds}
    axes = [x for x in task.axes if any(_overlap(each, x, v, limits) for each in strides for v in variables)]
    if not axes:
        return Refusal("no operand is read in overlapping windows")
    if context.is_redo or not all(fold.is_total for fold in folds):
        return Refusal("the reduction is skipped for most rows, or runs over a scan")
    if len({variable.level for variable in variables}) < len(variables):
        return Refusal("its terms have several inner reductions side by side")
    if ir.strictest(folds) is ir.Order.FIXED:
        return Refusal("its sums must take their terms in sequence")
    if (len(variables) > 1 or ir.strictest(folds)) and inner_sums.has_softmax(task):
        return Refusal("a softmax needs its inner sums to have the same bits in every kernel")
    if math.prod(each.extent for each in (*task.axes, *variables)) < limits.min_work:
        return Refusal("it is too small to pay for a long kernel")

    task = rewrites.in_any_order(task)
    over = ir.ordered({fold.var for fold in task.folds()})[-1]
    task = task.computing(interior.with_masks_inside(task.values, over))
    inner = [fold for fold in task.folds() if fold.var is over]
    terms = [operand for fold in inner for operand in interior.operands_inside(fold)]
    steps = list(map(_steps, access.loads_in(ir.dependents(terms, over))))
    is_masked = terms != [operand for fold in inner for operand in fold.operands]
    axes = [axis for axis in axes if all(axis in target.free for target in task.targets)]
    best: dict[_Layout, None] = {}
    for halvings in range(SMALLER_BLOCKS + 1):
        turns = {
            layout: _turns_per_term(layout, over, steps)
            for axis in axes
            for layout in _layouts(task, axis, over, terms, limits, MAX_OPERATIONS >> halvings)
            if layout.strip <= MASKED_STRIP or not is_masked
        }
        layout = min(turns, key=turns.__getitem__, default=None)
        if layout is None or turns[layout] > limits.max_turns * sum(layout.windows in each for each in steps):
            break
        best[layout] = None
    workers = MASKED_WARPS_PER_PROCESSOR if is_masked else WARPS_PER_PROCESSOR
    return [
        Draft(_planned(task, layout, over), workers, limits.min_steps * layout.run if over.level == 1 else 1)
        for layout in best
    ] or Refusal("its windows are too few or share too little, or its terms cost more than their loads")


def _overlap(strides: Mapping[Var, int], axis: Var, over: Var, limits: Limits) -> bool:
    """Whether the largest block reads some element twice."""
    if axis not in strides or over not in strides:
        return False
    unit, (strip, run) = math.gcd(strides[axis], strides[over]), limits.blocks[0]
    outputs_apart, terms_apart = abs(strides[over]) // unit, abs(strides[axis]) // unit
    return outputs_apart < min(strip, axis.extent) and terms_apart < min(run, over.extent)


def _steps(load: Load) -> Steps:
    """Equal indices are equal after a clamp too, so one around a whole index hides no sharing."""
    address = affine.Forms().address(ir.load(load.buffer, (affine.clamped(at)[0] for at in load.args)))
    return {variable: address.step(variable) for variable in load.free}


def _layouts(
    task: Task, windows: Var, over: Var, states: State, limits: Limits, most_operations: int
) -> Iterator[_Layout]:
    terms = ir.walk(states, lambda node: () if isinstance(node, Load) else node.args)
    # Merging a state of several parts takes comparisons too.
    operations = (2 * len(states) - 1) + sum(
        isinstance(node, Apply)
        and node.op != "cast"
        and {windows, over} <= node.free
        and (node.dtype.is_floating_point or node.dtype == states[0].dtype)
        for node in terms
    )
    words = sum(state.dtype.itemsize // 4 for state in states)
    others = [axis for axis in task.axes if all(axis in target.free for target in task.targets)]
    for strip, run in limits.blocks:
        fits = strip * run * operations <= most_operations and strip * words <= MAX_STATE_WORDS
        strips = windows.extent // strip
        if not fits or strips < (1 if strip == limits.blocks[-1][0] else MIN_STRIPS):
            continue
        for axis in others if over.extent >= MIN_RUNS * run else ():
            if strips * (1 if axis is windows else axis.extent) >= WARP:
                yield _Layout(windows, strip, run, axis)
        # Runs in adjacent lanes are odd for the same reason as strips.
        if over.level == 1 and over.extent >= MIN_RUNS * run * WARP:
            yield _Layout(windows, strip, run - 1, over)


def _turns_per_term(layout: _Layout, over: Var, loads: Sequence[Steps]) -> float:
    """How long a warp's loads occupy the first-level cache."""
    windows, strip, run, lanes = layout
    total = 0
    for steps in loads:
        across, along = steps.get(windows, 0), steps[over]
        if across is None or along is None:
            count = run * (strip if windows in steps else 1)
        else:
            count = len({r * across + u * along for r, u in itertools.product(range(strip), range(run))})
        turns = _turns(steps.get(lanes, 0), strip if lanes is windows else run if lanes is over else 1)
        if lanes not in (windows, over) and lanes.extent < WARP:  # a warp then holds several strips
            turns = max(turns, ceil_div(_turns(across, strip), lanes.extent))
        total += count * turns
    return total / (strip * run) + SPREAD_TURNS * (lanes is over)


def _turns(step: int | None, steps_apart: int) -> int:
    """For one load by all lanes. A turn serves each of 32 banks once, from about 256 adjacent elements."""
    if step is None:
        return WARP
    stride = abs(step) * steps_apart
    return min(max(math.gcd(stride, WARP), ceil_div(stride * WARP, 256)), WARP) if stride else 1


def _planned(task: Task, layout: _Layout, over: Var) -> GpuKernel:
    """Its blocks say what a program covers, and it unrolls the strip and the run. See `_written_out`."""
    windows, strip, run, lanes = layout
    width = 1 if lanes is windows else min(next_power_of_two(lanes.extent), WARP)
    blocks = {lanes: width, windows: strip * WARP // width}
    # The parts of a split loop are stored in the order of the axes.
    task = replace(task, axes=tuple(sorted(task.axes, key=lambda axis: axis is lanes)))
    summary = f"Windows: {strip} outputs by {run} terms a step, which share their loads."
    return GpuKernel("windows", task, blocks, summary, warps=1, unroll={windows: strip, over: run})


def _written_out(kernel: GpuKernel) -> GpuKernel:
    """Spell out a planned kernel's strips and runs, once its loop is split and has its two levels."""
    (windows, strip), (over, run) = kernel.unroll.items()
    layout = _Layout(windows, strip, run, lanes=next(iter(kernel.blocks)))
    task = _in_runs(_in_strips(kernel.task, layout, over), over, run)
    lanes, whole = (over, ()) if layout.lanes is over else (task.axes[-1], task.axes[-1:])
    return replace(kernel, task=task, blocks={lanes: WARP}, unroll={}, whole=whole)


def _in_strips(task: Task, layout: _Layout, over: Var) -> Task:
    """New last axes number the strips, together with the other output axis if that has the lanes."""
    windows, dtype = layout.windows, layout.windows.dtype
    beside = [] if layout.lanes in (windows, over) else [layout.lanes]
    count = ceil_div(windows.extent, layout.strip) * math.prod(axis.extent for axis in beside)
    added, thread = _threads(task, count, in_lanes=layout.lanes is not over)
    number = thread
    places: dict[Expr, Expr] = {}
    for axis in beside:
        width = ir.size(axis.extent, "width", dtype, axis)
        number, places[axis] = ir.apply("quotient", thread, width), ir.apply("fmod", thread, width)
    # The last strip reaches back into the one before, and so reads nothing beyond the end.
    own = number * layout.strip
    start = ir.apply("minimum", own, ir.size(windows.extent - layout.strip, "last_strip", dtype))
    targets: list[Load] = []
    values: list[Expr] = []
    later: Sequence[Expr] = ()
    for offset in reversed(range(layout.strip)):
        # Another thread's result may differ in its last bit, so in its place this one repeats its own first.
        position = start + offset
        results = ir.replace(task.values, {**places, windows: position})
        if later:
            is_own = ir.apply("ge", position, own)
            results = ir.selected(is_own, results, later)
        place = {**places, windows: ir.apply("maximum", position, own)}
        targets[:0], values[:0], later = access.loads_in(ir.replace(task.targets, place)), results, results
    axes = [axis for axis in task.axes if axis not in (windows, *beside)]
    return Task((*axes, *added), tuple(targets), tuple(values))


def _threads(task: Task, count: int, in_lanes: bool) -> tuple[list[Var], Expr]:
    """Axes for so many threads, and a thread's number. Spare lanes repeat the last, which saves all masks."""
    dtype = task.axes[0].dtype
    program = temporaries.new_axis(task.axes, ceil_div(count, WARP) if in_lanes else count, dtype)
    if not in_lanes:
        return [program], program
    lane = temporaries.new_axis([program], WARP, dtype)
    number = program * WARP + lane
    return [program, lane], ir.apply("minimum", number, ir.size(count - 1, "last_thread", dtype))


def _in_runs(task: Task, over: Var, run: int) -> Task:
    loops: dict[Hashable, list[Fold]] = defaultdict(list)
    for fold in task.folds():
        if fold.var is over:
            loops[fold.span, fold.free].append(fold)
    states = dict(pair for folds in loops.values() for pair in _regrouped(folds, run))
    return task.computing(addresses.shared(ir.replace(task.values, states)))


def _regrouped(folds: Sequence[Fold], run: int) -> Iterator[tuple[Expr, Expr]]:
    """Each state from a loop of whole runs, and a plain loop for what is left or needs its mask."""
    over, (start, stop, step) = folds[0].var, folds[0].span
    zero, count = ir.const(0, over.dtype), ir.apply("quotient", stop - start, run)
    leaves_range, is_outside = interior.flags(folds)
    if leaves_range is not None:
        count = count - ir.apply("if_any", leaves_range, count)
    if is_outside is not None:
        stop = ir.apply("if_any", ~is_outside, stop)
    positions = [start + over * run + k for k in range(run)]
    for fold in folds:
        operands = interior.operands_inside(fold)
        terms = [ir.substitute(operands, over, position) for position in positions]
        whole_runs = ir.fold(fold.reduction, over, fused(fold.reduction, terms), (zero, count, step))
        rest = ir.fold(fold.reduction, over, fold.operands, (start + count * run, stop, step))
        merged = REDUCTIONS[fold.reduction].extend(ir.parts(whole_runs), ir.parts(rest))
        yield from zip(ir.parts(fold), merged, strict=True)
