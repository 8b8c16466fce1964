"""The GPU pipeline: rewrite a task, pick its schedule, and schedule the tasks that this gives rise to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ... import ir
from ...analysis import loops
from ...analysis.loops import Loop
from ...ir import Apply, Buffer, Fold
from ...ir.formula import Selection
from ...ir.kernels import GpuKernel
from ...ir.program import Program
from ...ir.tasks import Task
from ...lower import rewrites
from ...transform import accuracy, flushing, narrowing, ranged_loops, runs, split, strips, temporaries
from ..architectures import Architecture
from ..choice import Choice, Refusal, Resources
from ..tensor_cores import planner as matrix
from . import (
    compaction,
    exponential,
    general,
    layouts,
    pairwise,
    product,
    scan,
    selecting,
    shrinking,
    vectors,
    windows,
)

TUNED = {
    "windows": windows.choose,
    "product": product.choose,
    "pairwise": pairwise.choose,
    "vectors": vectors.choose,
}
ROLES = {
    "pack": "Store an operand in the layout that a later kernel reads fastest.",
    "merge": "Merge the parts of a split reduction, in a fixed order.",
    "finish": "Finish the results of the tensor cores, and judge their errors.",
    "judge_parts": "Find the parts of the terms that hold the errors.",
}
# Splits a loop as finely as if only one row in so many were computed.
REDO_SPREAD = 32

_UNAFFECTED_BY_FUSING = {"add", "sub", "neg", "abs", "minimum", "maximum", "where", "cast", "sqrt", "div"}


def schedule(program: Program, resources: Resources) -> Program:
    resources = replace(resources, orders_sums=vectors.needs_ordered_sums(program))
    final = set(program.outputs).difference(*(task.reads() for task in program.tasks))
    group = partial(_group, final, resources, itertools.count())
    kernels: Sequence[GpuKernel] = strips.scheduled(program, group, has_float64=True)
    return replace(
        program, kernels=tuple(layouts.decided(_with_registers(x, resources.architecture)) for x in kernels)
    )


def _with_registers(kernel: GpuKernel, architecture: Architecture) -> GpuKernel:
    """A low cap pays only where it was timed. With none, ptxas may take 32 registers and spill the rest."""
    if architecture.is_measured or not (kernel.registers or kernel.name in ("matrix", "expm")):
        return kernel
    most = min(architecture.thread_registers, architecture.registers // (32 * kernel.warps))
    return replace(kernel, registers=most)


def _group(
    final: set[Buffer], resources: Resources, numbers: Iterator[int], tasks: Sequence[Task]
) -> Iterator[GpuKernel]:
    """If there are several tasks, the first makes a table and the second selects from it."""
    for position, task in enumerate(tasks):
        if task.sorts or task.selection is not None:
            yield selecting.kernel(task)
            continue
        if task.action == "expm":
            yield exponential.kernel(task, resources)
            continue
        task = rewrites.for_compiled_code(task, resources.fast)
        fuses, uses = _may_fuse(task), [later.selection for later in tasks[position + 1 :] if later.selection]
        selection = uses[0]._replace(spare=uses[0].spare * (len(uses) == 1)) if uses else None
        own = replace(resources, is_intermediate=not task.writes() <= final, task_number=next(numbers))
        for kernel in _kernels(task, own, selection=selection):
            yield replace(kernel, fuses=kernel.name == "matrix" or (fuses and kernel.name != "pack"))


def _may_fuse(task: Task) -> bool:
    """Fusing makes a * a - b * b nonzero for equal a and b, and gains nothing outside a loop."""
    exact = (node for node in rewrites.exact_values(task) if node.dtype.is_floating_point)
    ops = {node.op for node in exact if isinstance(node, Apply)}
    has_loop = any(isinstance(node, Fold) for node in task.nodes())
    return has_loop and ops <= _UNAFFECTED_BY_FUSING and not ir.strictest(task.values)


def _kernels(
    task: Task, resources: Resources, role: str | None = None, selection: Selection | None = None
) -> Iterator[GpuKernel]:
    running = scan.along_output(task)
    if task.action == "compact":
        yield from compaction.kernels(task, resources, partial(_kernels, resources=resources, role="pack"))
        return
    if task.action != "store":
        yield _scattering(task, running, resources)
        return
    outer = temporaries.movable_loops(task)
    if len(outer) > (running is None):
        for each in temporaries.without(outer[0], task):
            yield from _kernels(each, replace(resources, is_intermediate=True), role)
        return
    if running is not None:
        yield from scan.kernels(task, running, resources, partial(_kernels, resources=resources))
        return

    notes = []
    if outer and role is None and not resources.is_redo:
        pipeline = matrix.choose(task, outer[0], selection, resources)
        if isinstance(pipeline, matrix.Pipeline):
            yield from _matrix_kernels(pipeline, resources)
            return
        if isinstance(pipeline, Refusal):
            notes.append(f"not matrix: {pipeline.reason}")
        elif not narrowing.is_narrowed(task):
            yield from strips.along(task, *pipeline, partial(_kernels, resources=resources))
            return
    choice = _choose(task, outer[0] if outer else None, resources, role in (None, "pack"), notes)
    takes_one_term_a_step = (
        choice.kernel.name in ("product", "pairwise") and outer[0].var not in choice.kernel.blocks
    )
    if takes_one_term_a_step and (steps := runs.best_run_first(task, outer[0])):
        for each in steps:
            yield from _kernels(each, resources)
        return
    for packing in choice.packing:
        yield from _kernels(packing, resources, "pack")
    kernel = choice.kernel if role is None else replace(choice.kernel, name=role, summary=ROLES[role])
    kernel = shrinking.as_needed(kernel, resources)
    choice = replace(choice, kernel=kernel)
    parts = None
    if outer:
        (loop,) = loops.outer_loops(kernel.task.values)
        if resources.is_redo:
            choice = replace(choice, warps_per_processor=choice.warps_per_processor * REDO_SPREAD)
        if not loops.scans_along(loop.var, loop.operands):
            parts = split.plan(choice, loop, resources)
    if parts is None:
        yield _finished(kernel, {loop.var: loop.most_terms} if outer else {})
        return
    states = split.partial_states(kernel, loop, parts)
    yield _finished(states, {loop.var: parts.length})
    yield from _kernels(split.merging(kernel.task, loop, states, parts), resources, "merge")


def _matrix_kernels(pipeline: matrix.Pipeline, resources: Resources) -> Iterator[GpuKernel]:
    def scheduled(steps: Sequence[Task | GpuKernel], role: str) -> Iterator[GpuKernel]:
        for step in steps:
            yield from [step] if isinstance(step, GpuKernel) else _kernels(step, resources, role)

    yield from scheduled(pipeline.packing, "pack")
    for kernel in pipeline.kernels:
        yield replace(flushing.where_harmless(kernel), origin=(resources.task_number, "matrix"))
    yield from scheduled(pipeline.finishing, "finish")
    for work, limit, role in pipeline.redo:
        own = replace(resources, is_redo=role is None)
        for kernel in [work] if isinstance(work, GpuKernel) else _kernels(work, own, role):
            yield replace(
                kernel, limit=limit, summary=kernel.summary + " Only for doubtful rows." * bool(limit)
            )


def _scattering(task: Task, running: Fold | None, resources: Resources) -> GpuKernel:
    """Never tuned or split, since those schedules may visit an output twice."""
    choice = scan.choose(task, running) if running else general.choose(task, None, resources)
    summary = "Scatter: each term goes to its place by an atomic operation."
    kernel = replace(choice.kernel, name="scatter", summary=summary)
    return _finished(shrinking.as_needed(kernel, resources), {})


def _choose(task: Task, loop: Loop | None, resources: Resources, tuned: bool, notes: list[str]) -> Choice:
    if loop is not None and tuned:
        first = ["vectors"] if vectors.is_preferred(task, loop, resources) else []
        for name in dict.fromkeys([*first, *TUNED]):
            answer = TUNED[name](task, loop, resources)
            if isinstance(answer, Choice) and ir.in_sequence(answer.kernel.task.values) & {
                *answer.kernel.blocks
            }:
                answer = Refusal("its sums must take their terms in sequence")
            if isinstance(answer, Choice):
                return _noting(answer, notes)
            notes.append(f"not {name}: {answer.reason}")
    return _noting(general.choose(task, loop, resources), notes)


def _noting(choice: Choice, notes: list[str]) -> Choice:
    return replace(choice, kernel=replace(choice.kernel, notes=tuple(notes)))


def _finished(kernel: GpuKernel, lengths: dict[ir.Var, int]) -> GpuKernel:
    kernel = accuracy.sum_in_two_levels(ranged_loops.as_loops(kernel), lengths)
    if kernel.name in ("product", "pairwise"):
        kernel = runs.extremes_of_runs(runs.merged_together(kernel))
    kernel = windows.written_out(kernel)
    return flushing.where_harmless(kernel) if kernel.name in TUNED else kernel
