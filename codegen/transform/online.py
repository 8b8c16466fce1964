"""Joins a softmax's weighted sum to the logsumexp that it needs, so that one pass finds both.

The shift then rises as the terms come, and the sums are rescaled when it does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from .. import ir
from ..analysis import access, affine, dots
from ..analysis.attention import factors_of, product_of
from ..ir import Expr, Fold, Load, Part
from ..ir.dtypes import HALVES
from ..ir.formula import SHORT_AXIS
from ..ir.program import Program
from ..ir.reductions import DOTS, MAX_SOFTMAX_SUMS, softmax_sums
from ..ir.tasks import Task
from . import digits, ordering, tables
from .columns import MAX_COLUMNS


def for_direct_kernels(program: Program) -> Program:
    """Where the columns are few and the scores have no long sum, which other schedules do better."""

    def few_columns(task: Task, shift: Load) -> Task | None:
        columns = [axis for axis in task.axes if axis not in shift.free]
        inner = ir.folds_in(ir.walk(x for fold in dots.folds_under(task.values) for x in fold.operands))
        if tables.elements(columns) > MAX_COLUMNS or any(x.var.extent > SHORT_AXIS for x in inner):
            return None
        for axis in columns:
            task = task.written_out(axis)
        return task

    if program.strip_tables or not any(ir.is_op(x, "rounded_sub") for t in program.tasks for x in t.nodes()):
        return program
    tasks = joined(program.tasks, few_columns)
    for task in [each for each in tasks if each not in program.tasks]:
        tasks = ordering.without_unread(tasks, task, program.outputs)
    return replace(program, tasks=tuple(tasks))


def joined(tasks: Sequence[Task], prepared: Callable[[Task, Load], Task | None]) -> list[Task]:
    """`prepared` gets a task and the shift that it reads, and gives None to leave it alone."""
    tasks = list(tasks)
    for task in list(tasks):
        if task.action != "store" or task not in tasks or ir.scans_in(task.nodes()):
            continue
        shifts = access.loads_in(x.args[1] for x in task.nodes() if ir.is_op(x, "rounded_sub"))
        for shift in shifts:
            source = next((each for each in tasks if shift.buffer in each.writes()), None)
            if source is None or not ordering.can_join(tasks, source, task):
                continue
            if (own := prepared(task, shift)) and (both := _in_one_pass(source, own, shift)):
                tasks = ordering.with_joined(tasks, [source, task], both)
                break
    return tasks


def _in_one_pass(source: Task, task: Task, shift: Load) -> Task | None:
    """The task also takes over the stores of the source, which has the logsumexp."""
    place = next(target for target in source.targets if target.buffer is shift.buffer)
    places = {x: at for x, at in zip(place.args, shift.args, strict=True) if isinstance(x, ir.Var)}
    reads = {x.args for x in access.loads_in(task.nodes()) if x.buffer in source.writes()}
    is_plain = source.action == "store" and source.rows is None and not source.stays_alone
    if not is_plain or reads != {shift.args} or {x.args for x in source.targets} != {place.args}:
        return None
    if len(places) != len(source.axes) or not shift.free <= {*task.axes} or not _covers(shift):
        return None
    stores = tables.moved([*source.targets, *source.values], places)
    targets, values = access.loads_in(stores[: len(source.targets)]), stores[len(source.targets) :]
    known = dict[Expr, Expr](zip(targets, values, strict=True))
    both = replace(task, targets=(*task.targets, *targets), values=(*ir.replace(task.values, known), *values))
    both = digits.with_plain_digits(both.computing(tables.moved(both.values, {})))
    states = dots.folds_under(both.values[len(task.values) :])
    if len(states) != 1 or states[0].reduction != "sumexp" or not ir.is_const(states[0].operands[1], 1):
        return None
    (state,) = states
    sums = [fold for fold in dots.folds_under(both.values) if fold is not state]
    terms = [term for fold in sums if (term := _beside_exponential(fold, state))]
    if len(terms) != len(sums) or not 0 < len(sums) <= (1 if task.rows else MAX_SOFTMAX_SUMS):
        return None
    name = softmax_sums(len(sums))
    if task.rows:
        name = "softmax_half_dot" if sums[0].reduction == "half_dot" else "softmax_sum"
    whole = ir.fold(name, state.var, [*state.operands, *terms], state.span)
    if task.rows and not product_of(whole):  # the kernels keep a shift only beside columns
        return None
    old = [*ir.parts(state), *(ir.part(fold, 0) for fold in sums)]
    return both.replacing(dict(zip(old, ir.parts(whole), strict=True)))


def _covers(load: Load) -> bool:
    """Whether it reaches each element once."""
    for at, length in zip(load.args, load.buffer.shape, strict=True):
        reach = 1
        for variable, step in sorted((affine.steps(at) or {}).items(), key=lambda item: item[1]):
            reach *= variable.extent * (step == reach)
        if reach != length:
            return False
    return sum(len(at.free) for at in load.args) == len(load.free)


def _beside_exponential(fold: Fold, state: Fold) -> Expr | None:
    """The rest of its term, if that is exp(score - shift) times what does not need the state."""
    if fold.reduction not in ("sum", *DOTS) or (fold.var, fold.span) != (state.var, state.span):
        return None
    wanted = ir.apply("exp", ir.apply("rounded_sub", state.operands[0], ir.part(state, 0)))

    def without(node: Expr) -> list[Expr] | None:
        """Its other factors. A rounding to a half is left to the kernel."""
        factors = factors_of(node)
        for position, factor in enumerate(factors):
            is_rounded = ir.is_op(factor, "cast") and ir.is_op(factor.args[0], "cast")
            is_rounded = is_rounded and factor.args[0].dtype in HALVES
            rest = [] if factor is wanted else without(factor.args[0].args[0]) if is_rounded else None
            if rest is not None and factor.dtype == wanted.dtype:
                return [*factors[:position], *rest, *factors[position + 1 :]]
        return None

    rest = without(fold.operands[0])
    if not rest or any(isinstance(x, Part) and x.fold is state for x in ir.walk(rest)):
        return None
    # What has the columns comes last, as one factor.
    own = [x for x in rest if x.free <= wanted.free], [x for x in rest if not x.free <= wanted.free]
    return ir.chained("mul", [ir.chained("mul", each) for each in own if each])
