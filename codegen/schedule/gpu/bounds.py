"""Kernels that find what holds throughout each tile of the operands, in one read at full bandwidth."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...analysis import dots
from ...analysis.intervals import Intervals
from ...ir import Expr, Load
from ...ir.kernels import GpuKernel
from ...ir.sizes import next_power_of_two
from ...ir.tasks import Task
from ..config import Candidate, Config
from ..planner import ROLES, Answers, Context, loop_of
from . import direct
from .general import MAX_TILE_RANK

BOUNDED_VOLUME = 4096
# A tile of vectors up to this size is read in one step.
WHOLE_VOLUME = 2**15


def schedule(task: Task, context: Context) -> Answers:
    """Beside a tile of vectors, each thread would read all of a tile's single numbers. So those go apart."""
    if not task.bounds_tiles:
        return
    groups: dict[bool, dict[Load, Expr]] = {}
    for target, value in zip(task.targets, task.values, strict=True):
        groups.setdefault(_is_of_vectors(value), {})[target] = value
    if len(groups) > 1:
        tasks = [replace(task, targets=tuple(x), values=tuple(x.values())) for x in groups.values()]
        yield Candidate(
            Config("one by one"),
            0,
            lambda: [x for each in tasks for x in context.plan(each, "bounds")],
            binds=True,
        )
        return
    for answer in direct.whole("bounds", _whole(task) if True in groups else _in_steps(task), context):
        yield replace(answer, binds=True) if isinstance(answer, Candidate) else answer


def _is_of_vectors(value: Expr) -> bool:
    (outer,) = dots.folds_under([value])
    inner = dots.folds_under(outer.operands)
    volumes = (next_power_of_two(outer.var.extent) * next_power_of_two(x.var.extent) for x in inner)
    is_plain = not any(x.var.order or not x.is_total or dots.folds_under(x.operands) for x in inner)
    return bool(inner) and is_plain and max(volumes) <= WHOLE_VOLUME


def _whole(task: Task) -> GpuKernel:
    blocks = {x: max(next_power_of_two(x.extent), 2) for x in ir.ordered({x.var for x in task.folds()})}
    task = task.transformed(_unclamped)
    return GpuKernel(
        "bounds", task, blocks, ROLES["bounds"], whole=tuple(blocks), shared=frozenset([*blocks][1:])
    )


def _in_steps(task: Task) -> GpuKernel:
    over = loop_of(task).var
    blocks = {over: max(next_power_of_two(min(over.extent, BOUNDED_VOLUME // 16)), 2)}
    inner = ir.ordered({fold.var for fold in task.folds() if fold.var.level == over.level + 1})
    for each in inner[: MAX_TILE_RANK - 1]:
        blocks[each] = min(next_power_of_two(each.extent), BOUNDED_VOLUME // blocks[over])
    return GpuKernel("bounds", task, blocks, ROLES["bounds"], warps=4 if inner else 1)


def _unclamped(_: Expr, node: Expr) -> Expr:
    """A clamp on a contiguous index would keep a mask from being read in vectors."""
    if not isinstance(node, Load):
        return node

    def plain(at: Expr, stride: int) -> Expr:
        is_clamp = stride == 1 and ir.is_op(at, "minimum")
        return at.args[0] if is_clamp and Intervals().decided(ir.apply("le", *at.args)) else at

    return ir.load(node.buffer, map(plain, node.args, node.buffer.strides))
