"""Long reductions inside a term, whose last bits depend on the schedule.

The vectors schedule, which many columns and gradients need, sums in a tree. If a softmax's scores can reach
it, all of the program's direct kernels take that tree, in an order that no layout changes.
"""

from __future__ import annotations

from collections.abc import Sequence

from .. import ir
from ..analysis.loops import Loop, outer_loops
from ..ir import Expr, Fold, Load, Order, Var
from ..ir.formula import SHORT_AXIS
from ..ir.program import Program
from ..ir.reductions import has_shift
from ..ir.tasks import Task
from ..transform.columns import MAX_COLUMNS


def need_one_order(program: Program) -> bool:
    """Whether a softmax's exponent could come from a product, in sequence, and from the vectors' tree.

    All direct kernels must then take the tree. A shift that is an output or an input is shared with a
    gradient, and those have many columns.
    """
    nodes = ir.walk(value for task in program.tasks for value in task.values)
    shifts = {ir.part(x, 0) for x in nodes if isinstance(x, Fold) and has_shift(x)}
    subtracted = ir.walk(node.args[1] for node in nodes if ir.is_op(node, "rounded_sub"))
    tasks = (task for task in program.tasks if task.action == "store")
    stores = (store for task in tasks for store in zip(task.targets, task.values, strict=True))
    return (
        any(isinstance(node, Load) and node.buffer in program.inputs for node in subtracted)
        or any(target.buffer in program.outputs and value in shifts for target, value in stores)
        or any(has_many_columns(x, loop) for x in program.tasks if shifts for loop in outer_loops(x.values))
    )


def has_many_columns(task: Task, loop: Loop) -> bool:
    """The product schedule would repeat the inner reductions for them."""
    inner = inner_folds(loop)
    columns = columns_of(task, loop, inner)
    return bool(inner and columns and columns.extent > MAX_COLUMNS)


def inner_folds(loop: Loop) -> list[Fold]:
    body = ir.dependents(loop.operands, loop.var)
    return [node for node in body if isinstance(node, Fold) and node.var.extent > SHORT_AXIS]


def columns_of(task: Task, loop: Loop, inner: list[Fold]) -> Var | None:
    used = {axis for fold in loop.folds for axis in fold.free}.difference(*(fold.free for fold in inner))
    return max((axis for axis in task.axes if axis in used), key=lambda axis: axis.extent, default=None)


def has_softmax(task: Task) -> bool:
    """It subtracts a shift that another kernel found, which cancels only if both sum alike."""
    return any(ir.is_op(x, "rounded_sub") or (isinstance(x, Fold) and has_shift(x)) for x in task.nodes())


def in_shared_order(task: Task, backend: str) -> Task:
    """For a program that needs one order, which is a tree in Triton, a sequence in C, and torch's own."""

    def reorder(fold: Fold) -> Sequence[Expr] | None:
        # The schedules give that order to inner sums, but not to a task's own.
        own = backend if fold.var.level == 1 else None
        if fold.var.order is not Order.SCORE or own == "c":
            return None
        free = ir.rebound(fold, fold.var.in_order(Order.FREE))
        return ir.parts(as_tree(free) if own == "triton" else free)

    return task.regrouped(reorder)


def as_tree(fold: Fold) -> Fold:
    (term,) = fold.operands
    if ir.is_op(term, "mul") and term.dtype.is_floating_point:
        term = ir.apply("rounded_mul", *term.args)
    return ir.fold("ordered_sum", fold.var, [term], fold.span)
