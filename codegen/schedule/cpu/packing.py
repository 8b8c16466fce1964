"""Cuts a product's sides into panels and strips, and copies its operands into the order of their reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ... import ir
from ...analysis import access
from ...ir import Expr, Load, Var
from ...ir.kernels import CpuKernel
from ...ir.sizes import ceil_div, next_power_of_two
from ...ir.tasks import Task, dense_buffer
from ...transform import temporaries
from ...transform.split import Parts
from ...transform.tables import elements
from .. import products
from ..planner import ROLES
from . import cycles

# An operand whose terms lie at most so many elements apart is as quick to read as its panels.
NEAR_STRIDE = 64
# So is one that meets few values of the other side, unless its terms fall in few sets of the cache or on
# many pages.
FEW_READERS, CLASHING_BYTES, PAGE_BYTES, FEW_STREAMS = 128, 1024, 4096, 32
# In cycles. A strip has too few rows for vector code, so an operand that costs more is stored as it lies.
COSTLY_OPERAND = 6
# The terms that a program packs: a long run where they are adjacent, and else as many as make few streams.
ADJACENT_TERMS, DISTANT_TERMS = 1024, 8


class Cut(NamedTuple):
    """An axis as groups of a few members. The last groups reach back, so none needs a mask."""

    axis: Var
    groups: tuple[Var, ...]
    member: Var
    position: Expr


def in_panels(axis: Var, width: int, beside: Sequence[Var]) -> Cut:
    if axis.extent < width:
        width = min(next_power_of_two(axis.extent), products.MIN_SIDE)
    panel = temporaries.new_axis(beside, ceil_div(axis.extent, width), axis.dtype)
    lane = temporaries.new_axis([*beside, panel], width, axis.dtype)
    if axis.extent < width:  # the spare lanes repeat the last
        position = ir.apply("minimum", lane, ir.size(axis.extent - 1, "last_column", axis.dtype))
    else:
        last = ir.size(axis.extent - width, "last_panel", axis.dtype)
        position = ir.apply("minimum", panel * width, last) + lane
    return Cut(axis, (panel,), lane, position)


def in_strips(axis: Var, rows: int, most_strips: int, beside: Sequence[Var]) -> Cut:
    """Blocks of strips of rows."""
    dtype, strips = axis.dtype, ceil_div(axis.extent, rows)
    block = temporaries.new_axis(beside, ceil_div(strips, most_strips), dtype)
    strip = temporaries.new_axis([*beside, block], ceil_div(strips, block.extent), dtype)
    row = temporaries.new_axis([*beside, strip], rows, dtype)
    last = ir.size(axis.extent - rows, "last_strip", dtype)
    first = ir.apply("minimum", (block * ir.length(strip) + strip) * rows, last)
    return Cut(axis, (block, strip), row, first + row)


def packed(
    operand: Expr, over: Var, cuts: Sequence[Cut], sides: set[Var]
) -> tuple[Load, Task | CpuKernel] | None:
    """Its place in a new buffer and what fills that, unless it is best read where it lies."""
    cut = next((each for each in cuts if each.axis in operand.free), None)
    source = max(access.loads_in(ir.walk([operand])), key=lambda load: len(load.free))
    strides = access.strides_of(source)
    is_adjacent = abs(strides.get(over, 0)) <= 1
    if cut and operand is source and _lies_across(source, cut):
        step, readers = strides.get(over, 0), elements(frozenset(sides) - source.free)
        step_bytes = step * source.dtype.itemsize
        stays_cached = step_bytes % CLASHING_BYTES and (step_bytes < PAGE_BYTES or over.extent <= FEW_STREAMS)
        if 0 < step <= NEAR_STRIDE or (readers <= FEW_READERS and stays_cached):
            return None

    def slot_at(*index: Var) -> Load:
        name = f"{source.buffer.name}_packed"
        return ir.load(dense_buffer(name, [each.extent for each in index], operand.dtype), index)

    if cut is None or (cut is not cuts[0] and is_adjacent):
        index = [*ir.ordered(operand.free - {over}), over]
        slot = slot_at(*index)
        return None if _streams(operand, over) else (slot, temporaries.filling(index, [slot], [operand]))
    work = sum(cycles.of_one(x) for x in ir.dependents([operand], cut.axis) if isinstance(x, ir.Apply))
    if cut is not cuts[0] and work >= COSTLY_OPERAND:
        index = [*ir.ordered(operand.free - {cut.axis, over}), over, cut.axis]
        slot = slot_at(*index)
        return slot, temporaries.filling(index, [slot], [operand])
    index = [*ir.ordered(operand.free - {cut.axis, over}), *cut.groups, over, cut.member]
    slot = slot_at(*index)
    task = temporaries.filling(index, [slot], ir.substitute([operand], cut.axis, cut.position))
    return slot, task if task.folds() else _packing(task, len(cut.groups), is_adjacent)


def _lies_across(operand: Load, cut: Cut) -> bool:
    """Whether the members of each group are adjacent in memory."""
    return access.strides_of(operand).get(cut.axis) == 1 and cut.member.extent <= cut.axis.extent


def can_be_read(operand: Expr, panels: Cut) -> bool:
    """Where it lies, and with no gather."""
    return isinstance(operand, Load) and (panels.axis not in operand.free or _lies_across(operand, panels))


def _packing(task: Task, groups: int, is_adjacent: bool) -> CpuKernel:
    """Each program walks some terms with a group in its lanes. The next one reads on where it stops."""
    *outer, over, member = task.axes
    parts = Parts.of(
        task.axes, over.extent, ADJACENT_TERMS if is_adjacent else DISTANT_TERMS, ir.length(over)
    )
    outer.insert(len(outer) - groups * (not is_adjacent), parts.axis)
    return CpuKernel(
        "pack",
        replace(task, axes=(*outer, over, member)),
        {member: member.extent},
        ROLES["pack"],
        whole=(member,),
        sweep=(over, parts.span),
        split=parts.axis,
        in_lanes=frozenset({member}),
        cycles=cycles.cycles(task, ()),
    )


def _streams(operand: Expr, over: Var) -> bool:
    """Whether it lies in memory as the loop reads it."""
    return isinstance(operand, Load) and access.strides_of(operand).get(over) == 1
