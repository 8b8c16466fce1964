"""From a formula to a module: the passes of each backend, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .analysis import dots
from .emit import notation
from .emit.c import c_module
from .emit.module import Module
from .emit.torch import torch_module
from .emit.triton import triton_module
from .ir import verify
from .ir.formula import Formula
from .ir.kernels import Kernel, MatrixKernel, Origin
from .ir.program import Program
from .ir.reductions import DOTS
from .ir.tasks import Task
from .lower import mirrors, rewrites, rows, scan_cuts
from .lower.lowering import lower
from .schedule import blas, costs, floor, inner_sums, local
from .schedule.config import Candidate, Config, Decision, Picks, Refusal
from .schedule.cpu import attention as cpu_attention
from .schedule.cpu import bounds, chains, prefetching, vector_code
from .schedule.cpu import local as cpu_local
from .schedule.cpu import rows as cpu_rows
from .schedule.cpu import schedules as cpu
from .schedule.gpu import (
    attention,
    compaction,
    dot,
    exponential,
    finishing,
    general,
    layouts,
    pairwise,
    product,
    ranking,
    scan,
    scatter,
    selecting,
    vectors,
    walks,
    windows,
)
from .schedule.gpu import bounds as gpu_bounds
from .schedule.gpu import local as gpu_local
from .schedule.gpu import rows as gpu_rows
from .schedule.planner import KINDS, Answers, Context, Planner, Schedule, Target, kind_of, one_by_one
from .schedule.tensor_cores import matrix, searches
from .schedule.torch import blocked
from .transform import narrowing, online, scanning_readers, simplify, skipping, strips

Value = TypeVar("Value")

# A smaller difference is not worth compiling a guard and its fallback for each pass over the pairs.
GUARD_SECONDS = 400e-6


class Passes(NamedTuple):
    # From a task to a cheaper one.
    rewrites: Sequence[Callable[[Task], Task]]
    # By the kind of task, and by name. Their order is that of preference.
    schedules: Mapping[str, Mapping[str, Schedule]]
    # For each kernel: as it is chosen, and when all are.
    finishing: Sequence[Callable[[Any, Context], Kernel]]
    last: Sequence[Callable[[Any], Kernel]]
    emit: Callable[[Program], Module]
    # Whether it has a kernel for several passes over the same rows.
    fits_rows: Callable[..., bool] = lambda task, context: False
    # For a program whose pairs are not stored, before its tasks are scheduled.
    first: Sequence[Callable[[Program], Program]] = ()


def _rewrites_for_compiled_code(target: Target) -> list[Callable[[Task], Task]]:
    return [
        rewrites.share_winners,
        rewrites.flatten_inner_sums,
        partial(rewrites.unroll_short_folds, fuse=True),
        mirrors.shared,
        rewrites.pin_exponents,
        rewrites.relax_loop_math,
        rewrites.settle_scanned_exponents,
        partial(rewrites.widen_compounding_scans, fast=target.fast),
    ]


def _triton(target: Target) -> Passes:
    return Passes(
        _rewrites_for_compiled_code(target),
        schedules={
            "reduction": {
                "bounds": gpu_bounds.schedule,
                "local": gpu_local.schedule,
                "matrix": matrix.schedule,
                "vectors first": vectors.where_needed,
                "windows": windows.schedule,
                "product": product.schedule,
                "pairwise": pairwise.schedule,
                "vectors": vectors.schedule,
                "reduce": general.reduction,
            },
            "attention": {"attention": attention.schedule},
            "dot": {"blas": blas.on_gpu, "dot": dot.schedule},
            "map": {"elementwise": general.elementwise},
            "ranking": {"ranking": ranking.schedule},
            "rows": {"rows": gpu_rows.schedule},
            "walk": {"walk": walks.schedule},
            "scan": {"scan": scan.schedule},
            "loops": {"one by one": one_by_one},
            "scatter": {"local": gpu_local.schedule, "scatter": scatter.schedule},
            "compact": {
                "local": gpu_local.schedule,
                "matrix": searches.schedule,
                "compact": compaction.schedule,
            },
            "selection": {"select": selecting.schedule},
            "expm": {"expm": exponential.schedule},
        },
        finishing=[finishing.with_fusing, finishing.with_registers, finishing.with_estimate],
        last=[layouts.decided],
        emit=triton_module.emit,
        fits_rows=gpu_rows.fits,
        first=[scanning_readers.without_tables, scan_cuts.with_short_axes_first, online.for_direct_kernels],
    )


def _c(target: Target) -> Passes:
    return Passes(
        _rewrites_for_compiled_code(target),
        schedules={
            "reduction": {
                "bounds": bounds.schedule,
                "local": cpu_local.schedule,
                "one by one": cpu.hoisted,
                "product": cpu.product,
                "lanes": cpu.reduction,
            },
            "attention": {"attention": cpu_attention.schedule},
            "map": {"lanes": cpu.reduction},
            "rows": {"rows": cpu_rows.schedule},
            "scan": {"lanes": cpu.scan},
            "loops": {"bounds": bounds.schedule, "one by one": one_by_one},
            "scatter": {"local": cpu_local.schedule, "lanes": cpu.scatter},
            "compact": {"local": cpu_local.schedule, "lanes": cpu.compact},
            "selection": {"select": cpu.template},
            "expm": {"expm": cpu.template},
        },
        finishing=[cpu.with_estimate, prefetching.planned],
        last=[vector_code.settled, chains.cut],
        emit=c_module.emit,
        fits_rows=cpu_rows.fits,
        first=[online.for_direct_kernels],
    )


def _torch(target: Target) -> Passes:
    return Passes(
        [
            rewrites.share_winners,
            rewrites.unroll_short_folds,
            rewrites.settle_scanned_exponents,
            *[rewrites.widen_compounding_scans] * target.has_float64,
        ],
        schedules={kind: {"blocked": blocked.schedule} for kind in KINDS} | {"dot": {"blas": blas.in_torch}},
        finishing=[],
        last=[],
        emit=torch_module.emit,
    )


PASSES = {"triton": _triton, "c": _c, "torch": _torch}


class Generated(NamedTuple):
    module: Module
    decisions: Mapping[Origin, Decision]


def generate(formula: Formula, target: Target, picks: Picks | None = None) -> Generated:
    passes = PASSES[target.backend](target)
    planner = Planner(passes.schedules, passes.finishing, picks or {}, set())
    context = Context(target, planner, formula.input_bytes + formula.output_bytes, orders_sums=False)
    with_dots = floor.with_dots(formula, target)
    if with_dots is None:
        program = _fused(formula, passes, context)
    else:
        program = _cheaper(formula, with_dots, passes, context)
    program = replace(program, kernels=tuple(_after(passes.last, kernel) for kernel in program.kernels))
    return Generated(passes.emit(verify.checked(program, "scheduling")), planner.decisions)


def _lowered(formula: Formula, context: Context, joins: bool) -> tuple[Program, Context]:
    program = _after([_simplified], lower(formula, context.target.overrides, joins))
    context.planner.results |= set(program.outputs).difference(*(task.reads() for task in program.tasks))
    return program, replace(context, orders_sums=inner_sums.need_one_order(program))


def _fused(formula: Formula, passes: Passes, context: Context) -> Program:
    """No pairwise value is stored, but for scans and the candidates of a selection."""
    program, context = _lowered(formula, context, joins=True)
    program = _after(passes.first, program)
    schedule, limits = partial(_kernels, passes, context), context.limits(strips.Limits)
    joined = rows.joined(program, partial(passes.fits_rows, context=context), context.limits(rows.Limits))
    return replace(program, kernels=strips.scheduled(joined, schedule, context.target.has_float64, limits))


def _cheaper(formula: Formula, with_dots: Formula, passes: Passes, context: Context) -> Program:
    """That program or the floor's, by their estimated times."""
    lowered, own = _lowered(with_dots, context, joins=False)
    tabled = floor.planned(lowered, own, partial(_kernels, passes))
    if isinstance(tabled, Refusal):
        return replace(_fused(formula, passes, context), notes=(f"no tables: {tabled.reason}",))
    if floor.needs_dots(with_dots) or context.target.backend == "torch":
        return tabled
    if any(_is_local(task, passes, own) for task in lowered.tasks):
        fused = _fused(formula, passes, context)
        return fused if local.is_worth_risking(fused.kernels, tabled.kernels) else tabled
    # A table of pairs is filled whatever a mask leaves out.
    band = context.limits(skipping.Limits).band
    may_skip = not any(x.rows for x in tabled.tasks) and any(
        skipping.is_banded(x, band) for x in lowered.tasks
    )
    if floor.has_only_dots(with_dots) and not may_skip:
        return tabled
    programs = {"fused": _fused(formula, passes, context), "tables": tabled}
    if _prefers_tables(programs["fused"], tabled, with_dots):
        programs = dict(reversed(programs.items()))
    answers: dict[str, Answers] = {
        name: [Candidate(Config(name), costs.of_call(program.kernels), tuple)]
        for name, program in programs.items()
    }
    chosen, _, notes = context.planner.choice(answers, "program", context)
    return replace(programs[chosen.config.schedule], notes=tuple(notes))


def _prefers_tables(fused: Program, tabled: Program, with_dots: Formula) -> bool:
    """The other must then win by the planner's margin."""
    kinds = {step.reduction for step in with_dots.steps if step.kind == "reduce"}
    slowest = max(fused.kernels, key=lambda kernel: costs.of_call([kernel]), default=None)
    if isinstance(slowest, MatrixKernel):
        extra = costs.of_call(tabled.kernels) - costs.of_call(fused.kernels)
        return extra < 0 if "half_dot" in kinds else abs(extra) < GUARD_SECONDS
    return not kinds.isdisjoint(DOTS)


def _simplified(program: Program) -> Program:
    return replace(program, tasks=tuple(map(simplify.without_needless_checks, program.tasks)))


def _after(passes: Sequence[Callable[[Value], Value]], value: Value) -> Value:
    for each in passes:
        value = verify.checked(each(value), getattr(each, "func", each).__name__)
    return value


def _kernels(passes: Passes, context: Context, tasks: Sequence[Task]) -> Iterator[Kernel]:
    """If there are several tasks, the first makes a table and the others select from it."""
    for position, task in enumerate(tasks):
        is_template = kind_of(task) in ("selection", "expm")
        task = task if is_template else _after(passes.rewrites, task)
        if context.orders_sums and not dots.dots_in(task.nodes()):
            task = inner_sums.in_shared_order(task, context.target.backend)
        context = replace(context, in_strip=context.in_strip or narrowing.is_narrowed(task))
        own = replace(context, may_fuse=not is_template and finishing.may_fuse(task))
        yield from context.planner.task(task, tasks[position + 1 :], own)


def is_banded(formula: Formula) -> bool:
    """Whether a mask may leave few terms in each row of its last task."""
    return skipping.is_banded(lower(formula, joins=False).tasks[-1])


def is_local(formula: Formula, target: Target) -> bool:
    """Whether its last task may skip far tiles."""
    passes = PASSES[target.backend](target)
    planner = Planner(passes.schedules, passes.finishing, {}, set())
    context = Context(target, planner, formula.input_bytes + formula.output_bytes, orders_sums=False)
    return _is_local(_lowered(formula, context, joins=False)[0].tasks[-1], passes, context)


def _is_local(task: Task, passes: Passes, context: Context) -> bool:
    schedule = passes.schedules["reduction"].get("local")
    if schedule is None or task.action != "store":
        return False
    answers = schedule(_after(passes.rewrites, dots.as_sums(task)), context)
    return isinstance(next(iter(answers), None), Candidate)


def in_notation(formula: Formula, most_lines: int) -> list[str]:
    return notation.formulas(lower(formula), most_lines)
