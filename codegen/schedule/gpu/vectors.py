"""Formulas over pairs of long vectors, with a vector's elements across the lanes.

A row's vector and its accumulators stay in registers, so that a pair's inner reductions are done once for all
the columns of the result, whatever the formula does with them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ... import ir
from ...analysis import access, code_size
from ...analysis.loops import Loop, outer_loops
from ...ir import Expr, Fold, Load, Var
from ...ir.formula import SHORT_AXIS
from ...ir.kernels import LISTED_POSITION, GpuKernel
from ...ir.program import Program
from ...ir.sizes import next_power_of_two
from ...ir.tasks import Task
from ...transform import columns as column_strips
from ..choice import Choice, Refusal, Resources

MAX_WIDTH = 4096
MIN_ROWS = 16
VOLUME = 2048
WARPS = 4
UNROLL = 2
WARPS_PER_PROCESSOR = 128


def is_preferred(task: Task, loop: Loop, resources: Resources) -> bool:
    return bool(_inner_folds(loop)) and (resources.orders_sums or _has_many_columns(task, loop))


def _has_many_columns(task: Task, loop: Loop) -> bool:
    """The product schedule would repeat the inner reductions for them."""
    inner = _inner_folds(loop)
    columns = _columns(task, loop, inner)
    return bool(inner and columns and columns.extent > column_strips.MAX_COLUMNS)


def needs_ordered_sums(program: Program) -> bool:
    """Whether a softmax's exponent could come from here and from a product, which sums in another order.

    A shift that is an output or an input is shared with a gradient, and those have many columns.
    """
    nodes = ir.walk(value for task in program.tasks for value in task.values)
    shifts = {ir.part(x, 0) for x in nodes if isinstance(x, Fold) and x.reduction == "sumexp"}
    subtracted = ir.walk(node.args[1] for node in nodes if ir.is_op(node, "rounded_sub"))
    tasks = (task for task in program.tasks if task.action == "store")
    stores = (store for task in tasks for store in zip(task.targets, task.values, strict=True))
    return (
        any(isinstance(node, Load) and node.buffer in program.inputs for node in subtracted)
        or any(target.buffer in program.outputs and value in shifts for target, value in stores)
        or any(_has_many_columns(x, loop) for x in program.tasks if shifts for loop in outer_loops(x.values))
    )


def choose(task: Task, loop: Loop, resources: Resources) -> Choice | Refusal:
    inner = _inner_folds(loop)
    if not inner or (loop.may_be_skipped and not loop.sparsity) or ir.scans_in(task.nodes()):
        return Refusal(f"it needs an inner reduction of more than {SHORT_AXIS} elements for each term")
    found = around(task, loop, resources)
    if found is None:
        return Refusal("its inner reductions are nested, or must take their terms in sequence")
    return Choice(found, WARPS_PER_PROCESSOR, min_steps=32)


def around(task: Task, loop: Loop, resources: Resources) -> GpuKernel | None:
    inner = _inner_folds(loop)
    if ir.strictest(inner):
        return None
    if resources.orders_sums:
        task = _with_ordered_sums(task, inner)
    candidates = [a for a in task.axes if a.extent >= MIN_ROWS and any(a in fold.free for fold in inner)]
    loads = access.loads_in(ir.dependents(loop.operands, loop.var))
    # Rows that share each term's vector read it once.
    rows = max(
        candidates, key=lambda x: (all(x not in load.free for load in loads), x.extent), default=loop.var
    )
    found = kernel(task, rows, _columns(task, loop, inner), [fold.var for fold in inner])
    if found is None or rows is loop.var or 128 * code_size.most_copies(task.nodes()) < VOLUME * UNROLL:
        return found
    is_held = {x.var.extent for x in inner} <= {x.extent for x in found.whole}
    return replace(found, unroll={loop.var: UNROLL}) if is_held else found


def kernel(task: Task, rows: Var, columns: Var | None, inner: Iterable[Var]) -> GpuKernel | None:
    """A tile of rows by lanes, which serve the columns and each of the inner variables in turn."""
    lanes = list(dict.fromkeys([*([] if columns is None else [columns]), *inner]))
    if any(len(node.free.intersection(lanes)) > 1 for node in task.nodes()):
        return None
    # A list of rows may be shorter than its extent, and so cannot stand for another variable.
    if columns is not None and columns.extent <= MAX_WIDTH and columns.position != LISTED_POSITION:
        alike = {each for each in lanes if each.extent == columns.extent} - {columns}
        task, lanes = _renamed(task, alike, columns), [each for each in lanes if each not in alike]
    widths = {each: min(next_power_of_two(each.extent), MAX_WIDTH) for each in lanes}
    width = max(widths.values())
    volume = min(VOLUME, 128 * code_size.most_copies(task.nodes()))
    height = min(max(volume // width, 1), next_power_of_two(rows.extent))
    return GpuKernel(
        "vectors",
        task,
        {rows: height, **widths},
        "Vectors: each row's vector stays in registers, across the lanes.",
        warps=max(min(WARPS, height * width // 128), 1) * (2 if width > VOLUME else 1),
        shared=frozenset(lanes),
        whole=tuple(each for each in lanes if each.extent <= MAX_WIDTH),
    )


def _inner_folds(loop: Loop) -> list[Fold]:
    body = ir.dependents(loop.operands, loop.var)
    return [node for node in body if isinstance(node, Fold) and node.var.extent > SHORT_AXIS]


def _columns(task: Task, loop: Loop, inner: list[Fold]) -> Var | None:
    used = {axis for fold in loop.folds for axis in fold.free} - {
        axis for fold in inner for axis in fold.free
    }
    return max((axis for axis in task.axes if axis in used), key=lambda axis: axis.extent, default=None)


def _renamed(task: Task, variables: set[Var], columns: Var) -> Task:
    """Fold over the columns' own variable, so that a gap serves both its distance and its gradient."""

    def rename(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Fold) or node.var not in variables:
            return node
        return ir.fold(node.reduction, columns, ir.substitute(node.operands, node.var, columns))

    return task.computing(ir.transform(task.values, rename))


def _with_ordered_sums(task: Task, inner: list[Fold]) -> Task:
    def order(old: Expr, node: Expr) -> Expr:
        if old not in inner or not isinstance(node, Fold) or node.reduction != "sum":
            return node
        term = node.operands[0]
        if ir.is_op(term, "mul") and term.dtype.is_floating_point:
            term = ir.apply("rounded_mul", *term.args)
        return ir.fold("ordered_sum", node.var, [term], node.span)

    return task.computing(ir.transform(task.values, order))
