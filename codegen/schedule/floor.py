"""The floor: any formula, with its products as dots and its other loops apart, on strips of stored pairs.

It takes about as long as dense torch at worst, where one kernel for all would multiply the work by a width.

A formula whose only long sums on pairs are dots always takes this program, so that they have the same bits in
both passes. For any other, `pipeline.py` compares the two estimates. On a CPU a dot is a plain sum again, for
the product schedule. The torch backend multiplies in float64, where no setting of torch's costs accuracy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from .. import ir
from ..analysis import dots, loops
from ..ir import Buffer, Expr, Fold, Order
from ..ir.attributes import Reduce
from ..ir.formula import SHORT_AXIS, Formula
from ..ir.kernels import Kernel
from ..ir.program import Program
from ..ir.reductions import DOTS
from ..ir.sizes import stored_elements
from ..ir.tasks import Task, size_in_bytes
from ..lower import comparisons, contractions, distances, rewrites, scan_cuts, sharing
from ..transform import attention, digits, strip_loops, tables, temporaries, walks
from ..transform.columns import MAX_COLUMNS
from . import storing
from .config import Candidate, Refusal
from .cpu import panels
from .planner import Context, Planner, Target

# What one more kernel costs, in the instructions of `storing.py`, on a GPU and on a CPU.
LAUNCH, CPU_LAUNCH = 10**8, 10**5

Plan = Callable[[Context, Sequence[Task]], Iterable[Kernel]]


@dataclass(frozen=True)
class Limits:
    # If set, it takes the place of the target's, and the data adds nothing to it.
    workspace: int | None = None


def _has_tensor_cores(target: Target) -> bool:
    return target.backend == "triton" and target.architecture.multiplies_halves


def with_dots(formula: Formula, target: Target) -> Formula | None:
    """None if no kernel of the formula would be slow for lack of tables."""
    limits, on_gpu = target.overrides.of(contractions.Limits), target.backend == "triton"
    least = limits.min_work if on_gpu else limits.min_cpu_work
    sums = [x for x in formula.steps if x.kind == "reduce" and formula.steps[x.operands[0]].numel >= least]
    has_three_axes = any(sum(size > 1 for size in formula.steps[x.operands[0]].shape) > 2 for x in sums)
    has_cores = _has_tensor_cores(target)
    is_attention = has_cores and contractions.small_attention(formula, least // contractions.ATTENTION_GAIN)
    if not (has_three_axes or is_attention) or any(x.has_ranges or x.is_streamed for x in formula.steps):
        return None
    if on_gpu and target.architecture.multiplies_float64:
        formula = distances.as_products(formula, least)
    if target.backend == "c" and (thin := contractions.with_thin_attention(formula, least)):
        return thin
    formula = contractions.with_dots(
        formula, least, limits.min_quick_work if has_cores else math.inf, has_cores
    )
    if target.backend == "torch":  # whose blocks share each value among the columns anyway
        return formula if any(x.kind == "reduce" and x.reduction in DOTS for x in formula.steps) else None
    shapes = (formula.steps[x.operands[0]].shape for x in formula.steps if x.kind == "reduce")
    widths = (math.prod(sorted(shape)[:-2]) for shape in shapes if math.prod(shape) >= least)
    return formula if is_attention or max(widths, default=0) >= MAX_COLUMNS // 2 else None


def needs_dots(formula: Formula) -> bool:
    """Whether its dots must have the same bits in another pass."""
    scores = (formula.steps[position] for position in comparisons.scores_of_both_passes(formula))
    return any(step.kind == "reduce" and step.reduction in DOTS for step in scores)


def has_only_dots(formula: Formula) -> bool:
    """Whether they are its only long sums for each pair."""
    data = formula.input_elements
    after_dots: set[int] = set()
    for position, step in enumerate(formula.steps):
        is_reduction = isinstance(step.attr, Reduce)
        if step.kind in ("select", "sort"):
            return False
        if (is_reduction and step.reduction in DOTS) or not after_dots.isdisjoint(step.operands):
            after_dots.add(position)
        elif is_reduction and step.numel > data and formula.extent(step) > SHORT_AXIS:
            return False
    return bool(after_dots)


def planned(program: Program, context: Context, plan: Plan) -> Program | Refusal:
    """With its tasks and kernels. The tasks that it comes with are not yet joined."""
    target, chosen = context.target, context.limits(Limits).workspace
    if program.strip_tables:
        return Refusal("it has a scan over pairs")
    if "attention" in context.planner.schedules:
        program = attention.joined(program, functools.partial(_is_taken, context))
    if target.backend == "c":
        program = scan_cuts.with_short_axes_first(program, _ending_short(program))
    workspace, data = (target.workspace, context.data_bytes) if chosen is None else (chosen, 0)
    tasks = [_prepared(task, target) for task in program.tasks]
    tasks, stored = tables.taken_apart(_with_scores_in_order(tasks) if context.orders_sums else tasks)
    tasks = [_for_target(task, target) for task in tasks]
    launch, small = LAUNCH if target.backend == "triton" else CPU_LAUNCH, workspace // 8
    seconds = functools.cache(functools.partial(_seconds, context, plan))
    tasks = storing.worth_storing(
        tasks, stored, small, launch * (chosen is None), target.backend == "triton", seconds
    )
    stored &= {buffer for task in tasks for buffer in task.writes()}
    if not any(dots.dots_in(task.nodes()) for task in (*tasks, *program.tasks)) and not stored:
        return Refusal("no value is worth storing")
    room = strip_loops.Room(
        workspace * 5 // 8 + data // 16, workspace * 7 // 8 + data // 16, target.has_float64
    )
    largest = panels.CACHED_BYTES if target.backend == "c" else math.inf  # or it could not be packed
    large = _too_large(tasks, stored | scan_cuts.candidates_in(program), program, room.wanted, data, largest)
    aligned = temporaries.aligning("table", "so_far", "partial")
    has_room = sum(map(size_in_bytes, stored - large)) <= room.wanted

    def schedule(own: Sequence[Task], strip_bytes: int) -> Iterable[Kernel]:
        inside = replace(context, data_bytes=context.data_bytes + strip_bytes, in_strip=strip_bytes > 0)
        own = [replace(x, stays_alone=True) if _has_outer_dot(x) else x for x in own]
        own = sharing.shared(list(map(tables.with_picks_loaded, own)), stored - large if has_room else set())
        if target.backend == "triton":
            own = walks.joined(own, has_room, context.limits(walks.Limits))
            own = list(map(aligned, own))
        return (kernel for task in own for kernel in plan(inside, [task]))

    try:
        kernels = strip_loops.scheduled(tasks, large, room, schedule)
    except strip_loops.NoCut:
        return Refusal("one row of its tables would not fit in the workspace")
    return replace(program, tasks=tuple(tasks), kernels=tuple(kernels))


def _is_taken(context: Context, task: Task) -> bool:
    """Whether a schedule of attention has a kernel for it."""
    answers = (next(iter(x(task, context)), None) for x in context.planner.schedules["attention"].values())
    return any(isinstance(each, Candidate) for each in answers)


def _ending_short(program: Program) -> set[Buffer]:
    """The temporaries on pairs whose short last axis would make every read in lanes a gather."""
    plain = [x for x in program.tasks if x.action == "store" and x.rows is None]
    fixed = (x.reads() | x.writes() for x in program.tasks if x not in plain)
    free = {x for task in plain for x in task.writes()}.difference(program.outputs, *fixed)
    lengths = {x: [size for size in x.shape if size > 1] for x in free}
    return {
        x
        for x, own in lengths.items()
        if sum(n >= tables.LONG_AXIS for n in own) > 1 and own[-1] <= SHORT_AXIS
    }


def _has_outer_dot(task: Task) -> bool:
    """Joined with another loop for a pair's sake, it would fit no tile."""
    return any(dots.dots_in(loop.folds) for loop in loops.outer_loops(task.values))


def _seconds(context: Context, plan: Plan, task: Task) -> float:
    """If its tables were stored whole."""
    planner = Planner(context.planner.schedules, context.planner.passes, {}, set())
    data_bytes = context.data_bytes + sum(map(size_in_bytes, task.reads() | task.writes()))
    kernels = plan(replace(context, planner=planner, data_bytes=data_bytes, in_strip=True), [task])
    return sum(kernel.seconds for kernel in kernels)


def _with_scores_in_order(tasks: Sequence[Task]) -> list[Task]:
    """A float32 softmax's sums that are no dots then have the same bits in a table as inside another loop."""
    nodes = ir.walk(value for task in tasks if task.rows is None for value in task.values)
    exponents = [x.args[0] for x in nodes if ir.is_op(x, "rounded_sub")]
    exponents += [x.operands[0] for x in ir.folds_in(nodes) if x.reduction == "sumexp"]
    sums = (x for x in dots.folds_under(exponents) if x.reduction == "sum" and x.dtype == torch.float32)
    direct = {x for x in sums if len(x.free) > 1 and not x.var.order and not dots.dots_in(ir.walk([x]))}

    def in_order(fold: Fold) -> Sequence[Expr] | None:
        return ir.parts(ir.rebound(fold, fold.var.in_order(Order.SCORE))) if fold in direct else None

    return [task if task.rows else task.regrouped(in_order) for task in tasks]


def _prepared(task: Task, target: Target) -> Task:
    """The rewrites that no table may change the outcome of."""
    if task.action not in ("store", "add", "max"):
        return task
    is_compiled = target.backend != "torch"
    task = task if task.rows else digits.unmerged(task)
    task = rewrites.unroll_short_folds(rewrites.share_winners(task), fuse=is_compiled)
    return rewrites.pin_operands(task) if is_compiled else task


def _for_target(task: Task, target: Target) -> Task:
    """Without tensor cores a dot takes its terms in sequence, and so has the same bits in every kernel."""

    def in_sequence(fold: Fold) -> Sequence[Expr] | None:
        has_cores = target.architecture.multiplies_float64 or fold.dtype != torch.float64
        if (
            fold.reduction not in DOTS
            or target.backend == "torch"
            or (_has_tensor_cores(target) and has_cores)
        ):
            return None
        is_score = fold.is_total and all(
            tables.elements(x.free) <= tables.elements(fold.free) for x in dots.operands_of(fold)
        )
        total = dots.as_sum(fold)
        return ir.parts(ir.rebound(total, fold.var.in_order(Order.KEPT)) if is_score else total)

    return task if task.rows else task.regrouped(in_sequence)


def _too_large(
    tasks: Sequence[Task], stored: set[Buffer], program: Program, room: int, data: int, largest: float
) -> set[Buffer]:
    """The tables to cut: those beyond the order of the data, unless all fit while they are in use."""
    linear = max(stored_elements(x.shape, x.strides) for x in (*program.inputs, *program.outputs))
    filled = sorted(
        (x.writes() for x in tasks if x.writes() & stored), key=lambda x: sum(map(size_in_bytes, x))
    )
    large, held = set[Buffer](), 0
    for own in filled:
        size, count = sum(map(size_in_bytes, own)), max(math.prod(each.shape) for each in own)
        held += size
        if held > 2 * data + room // 4 or (
            count > min(linear, strip_loops.MAX_ELEMENTS) and size > room // 4
        ):
            large |= own
    last = {buffer: position for position, task in enumerate(tasks) for buffer in task.reads() & large}
    held = 0
    for position, task in enumerate(tasks):
        held += sum(map(size_in_bytes, task.writes() & large))
        if held > room or any(size_in_bytes(each) > largest for each in task.writes() & large):
            return large
        held -= sum(size_in_bytes(buffer) for buffer in task.reads() & large if last[buffer] == position)
    return set()
