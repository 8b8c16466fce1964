"""Undoes the merging of axes, as by `flatten`, so that a batch and its rows are variables again."""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..analysis import access, affine
from ..ir import Const, Expr, Load, Size, Var
from ..ir.tasks import Task
from . import temporaries
from .tables import moved


def unmerged(task: Task) -> Task:
    """An axis whose digits index a load becomes two, which are then those digits."""
    if task.action != "store" or ir.scans_in(task.nodes()):
        return task
    while True:
        task = with_plain_digits(task)
        indices = ir.walk(at for node in task.nodes() if isinstance(node, Load) for at in node.args)
        divisions = (found for node in indices if ir.is_op(node, "quotient") and (found := _division(node)))
        merged = ((x, base) for x, base in divisions if isinstance(x, Var) and x in task.axes)
        axis, base = next(
            ((x, n) for x, n in merged if 1 < n < x.extent < 2**31 and not x.extent % n), (None, 0)
        )
        if axis is None:
            return task
        high = temporaries.new_axis(task.axes, axis.extent // base, axis.dtype)
        low = temporaries.new_axis([high], base, axis.dtype)
        axes = [x for each in task.axes for x in ((high, low) if each is axis else (each,))]
        renamed = {x: ir.var(0, position, x.extent, x.dtype) for position, x in enumerate(axes)}
        places = {**renamed, axis: renamed[high] * ir.size(base, "step", axis.dtype) + renamed[low]}
        targets, values = access.loads_in(moved(task.targets, places)), moved(task.values, places)
        task = replace(task, axes=tuple(renamed.values()), targets=tuple(targets), values=tuple(values))


def _uncast(index: Expr) -> Expr:
    """Its users take only numbers below 2**31, which no such cast changes."""
    while ir.is_op(index, "cast") and index.args[0].dtype in affine.INDEX_DTYPES:
        index = index.args[0]
    return index


def _division(node: Expr) -> tuple[Expr, int] | None:
    number, base = map(_uncast, node.args)
    return (
        (number, int(base.value))
        if isinstance(base, Const | Size) and node.dtype in affine.INDEX_DTYPES
        else None
    )


def with_plain_digits(task: Task) -> Task:
    def rule(_: Expr, node: Expr) -> Expr:
        if not ir.is_op(node, "quotient", "fmod") or not (found := _division(node)):
            return node
        number, base = found
        for high, low in (number.args, number.args[::-1]) if ir.is_op(number, "add") else ():
            if not (
                ir.is_op(high, "mul") and isinstance(first := high.args[0], Var) and isinstance(low, Var)
            ):
                continue
            if affine.steps(high) == {first: base} and low.extent <= base and first.extent * base < 2**31:
                return ir.cast(first if ir.is_op(node, "quotient") else low, node.dtype)
        return node

    return task.transformed(rule)
