"""The schedule of the torch backend: every variable advances in blocks, which bounds memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ... import ir
from ...analysis import loops
from ...ir import Apply, Expr, Fold, Load, Part, Var, ranges
from ...ir.kernels import TorchKernel
from ...ir.tasks import Task
from ...lower import rewrites
from ...transform import accuracy, compaction, ranged_loops, scans
from ..planner import SELECTIONS, Answers, Context, only

SORTED_ELEMENTS = 2**18
# Under a block mask, a block of rows visits the ranges of them all.
MIN_RANGED_ROWS = 64
COMPARED_SCAN_BLOCK, SCORE_BLOCK = 512, 128
# On a CPU torch has a vector and a scalar routine for these, and an element's place in its block picks one.
UNSTEADY = frozenset({"exp2", "sinh", "cosh", "atanh", "hypot", "pow", "atan2"})


@dataclass(frozen=True)
class Limits:
    # What all the live blocks of a kernel may take. On a GPU each op is a launch, so blocks are large. On a
    # CPU larger ones leave the cache, and malloc hands them back to the system after every op.
    working_bytes: int = 48 * 2**20
    cpu_working_bytes: int = 7 * 2**20


def schedule(task: Task, context: Context) -> Answers:
    kernel = _kernel(task, context)
    if task.action != "compact":
        return only(kernel)
    # The blocks of both passes are equal, and so are their flags.
    counter, scanning, writer = compaction.passes(kernel, None, skips=False)
    return only(counter, _kernel(scanning, context), writer)


def _kernel(task: Task, context: Context) -> TorchKernel:
    if task.sorts:
        return TorchKernel(task.action, task, {}, SELECTIONS[task.action])
    if task.selection is not None:
        length = next(iter(task.reads())).shape[-1]
        blocks = _blocks(list(task.axes), {frozenset(task.axes)}, max(SORTED_ELEMENTS // length, 1), {})
        return TorchKernel("select", task, blocks, SELECTIONS["select"])
    limits, has_float64 = context.limits(Limits), context.target.has_float64
    on_cpu = context.target.device_type == "cpu"
    nodes = task.nodes()
    # A value keeps its block until the next round of its loop replaces it; inlined ones go sooner.
    live = sum(node.dtype.itemsize for node in nodes if isinstance(node, Apply | Load | Part)) + 8
    volume = max((limits.cpu_working_bytes if on_cpu else limits.working_bytes) // live, 256)
    variables = ir.ordered({*task.axes, *(fold.var for fold in task.folds())})
    shapes = {node.free | {node.var} if isinstance(node, Fold) else node.free for node in nodes}
    # The order of these folds' terms must not depend on the other variables.
    fixed = {each: min(each.extent, SCORE_BLOCK) for each in _of_scores(task)}
    fixed |= {each: 1 for each in variables if each.order}
    fixed |= {x.var: min(x.var.extent, COMPARED_SCAN_BLOCK) for x in ir.scans_in(nodes) if x.in_sequence}
    blocks = _blocks(variables, shapes, volume, fixed)
    for loop in loops.outer_loops(task.values):
        if loop.sparsity:
            height = max(loop.sparsity.height, MIN_RANGED_ROWS)
            blocks |= {axis: min(blocks[axis], height) for axis in loop.span[1].free}
    kernel = ranged_loops.as_loops(TorchKernel("evaluate", task, blocks, "Torch ops on one block at a time."))
    task = kernel.task
    blocks |= {fold.var: 1 for fold in task.folds() if ranges.takes_ranges(fold)}

    def widen(fold: Fold) -> Sequence[Expr] | None:
        is_long = (
            not fold.running and fold.var.extent / blocks[fold.var] > context.limits(accuracy.Limits).steps
        )
        return accuracy.in_float64(fold) if is_long and has_float64 else None

    task = task.regrouped(widen)
    running = scans.along_output(task)
    sweep = None if running is None else (running.var, running.span)
    unsteady = _unsteady(task) if on_cpu else frozenset()
    return replace(kernel, task=task, blocks=blocks, sweep=sweep, has_float64=has_float64, unsteady=unsteady)


def _of_scores(task: Task) -> list[Var]:
    """The variables of each pair's sums under a softmax, which must cancel against another kernel's."""
    sums = (x for x in ir.folds_in(ir.walk(rewrites.exponents_in(task))) if x.reduction == "sum")
    return [each.var for each in sums if len(each.free) > 1 and each.is_total]


def _unsteady(task: Task) -> frozenset[str]:
    """A value may be compared after it is stored, so only those inside a sum are known not to be."""
    outside = ir.walk(task.values, lambda x: () if isinstance(x, Fold) and x.reduction == "sum" else x.args)
    ops = {node.op for node in rewrites.exact_values(task).union(outside) if isinstance(node, Apply)}
    return UNSTEADY & (ops | {"exp2"} if ir.strictest(task.values) else ops)


def _blocks(
    variables: list[Var], shapes: set[frozenset[Var]], volume: int, fixed: dict[Var, int]
) -> dict[Var, int]:
    """Double the blocks in turn, inner ones first, while no value's block exceeds the volume."""
    blocks = dict.fromkeys(variables, 1) | fixed
    growing = [each for each in reversed(variables) if each not in fixed]
    while growing:
        for variable in list(growing):
            grown = blocks | {variable: min(2 * blocks[variable], variable.extent)}
            sizes = (math.prod(grown[each] for each in shape) for shape in shapes if variable in shape)
            if grown != blocks and max(sizes, default=1) <= volume:
                blocks = grown
            else:
                growing.remove(variable)
    return blocks
