"""Products over any semiring, on a tile that stays in registers.

One side is packed into panels that are two vectors wide, with the reduced axis between them, so the loop
reads one stream. A few values of the other side are written out, and each has its own accumulators.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ... import ir
from ...analysis import access
from ...analysis.loops import Loop
from ...ir import Expr, Load, Var
from ...ir.kernels import CpuKernel
from ...ir.sizes import ceil_div, next_power_of_two
from ...ir.tasks import Task, dense_buffer, size_in_bytes, words_in
from ...transform import temporaries
from ...transform.split import Parts
from .. import products
from ..config import Refusal
from ..planner import ROLES, Context
from . import cycles
from .lanes import HELD_COLUMNS

VECTORS = 2
# So many rows of two vectors leave room for the operands in sixteen registers. A sum of products needs none
# for its terms.
ROWS, SUMMED_ROWS = 4, 6
MIN_COLUMNS = 4
# Larger panels go to memory and back, which costs more than scattered stores do.
CACHED_BYTES = 2**24
# An operand whose terms lie at most so many elements apart is as quick to read as its panels.
NEAR_STRIDE = 64
# The terms that a program packs: a long run where they are adjacent, and else as many as make few streams.
ADJACENT_TERMS, DISTANT_TERMS = 1024, 8


@dataclass(frozen=True)
class Limits:
    # The rows that meet every panel in turn should stay in the second-level cache.
    rows_bytes: int = 2**18
    # Where they cannot, so many strips of rows pay for fetching a panel from memory.
    min_strips: int = 16


class Tiled(NamedTuple):
    kernel: CpuKernel
    packing: Sequence[Task | CpuKernel]
    # The axis in the lanes.
    across: Var
    packed_bytes: int


def drafts(task: Task, loop: Loop, context: Context) -> Sequence[Tiled] | Refusal:
    """Lanes along the last axis make the stores contiguous, but that side may cost the most to pack."""
    refusal = products.NO_SIDES
    for widened, outer, inner, rows, columns in products.matches(task, loop, MIN_COLUMNS, HELD_COLUMNS):
        sides = [(columns, rows)] * (inner is outer) + [(rows, columns)]
        answers = [_tiled(widened, inner, *each, context) for each in sides if each[1].extent >= SUMMED_ROWS]
        if tiled := [answer for answer in answers if isinstance(answer, Tiled)]:
            return sorted(tiled, key=lambda each: each.packed_bytes > CACHED_BYTES)
        refusal = next(answer for answer in answers if isinstance(answer, Refusal))
    return refusal


def _tiled(task: Task, inner: Loop, across: Var, along: Var, context: Context) -> Tiled | Refusal:
    """`across` goes to the lanes, and `along`, an output axis or an outer loop's variable, is written out."""
    if inner.may_be_skipped or ir.scans_in(task.nodes()):
        return Refusal("it has a scan, or most tiles skip the loop")
    operands = products.operands_of(inner, across, along)
    if isinstance(operands, Refusal):
        return operands
    width = VECTORS * context.target.vector_bytes // max(state.dtype.itemsize for state in inner.states)
    panels = _in_panels(across, width, task.axes)
    rows, cuts = _rows(inner, across, along), [panels]
    if along in task.axes:
        limits = context.limits(Limits)
        row_bytes = inner.var.extent * sum(x.dtype.itemsize for x in operands if along in x.free)
        strips = max(limits.rows_bytes // row_bytes // rows, limits.min_strips)
        cuts.append(_in_strips(along, rows, strips, [*task.axes, *panels.groups, panels.member]))

    packed = {x: each for x in operands if (each := _packed(x, inner.var, cuts))}
    buffers = [slot.buffer for slot, _ in packed.values()]
    # A small table of pairs may be stored although it is larger than the data, and so may a copy.
    tables = (x for x in task.reads() if size_in_bytes(x) <= CACHED_BYTES)
    room = max(context.data_bytes, max(map(size_in_bytes, tables), default=0) * 2 // 3)
    if not replace(context, data_bytes=room).can_pack(buffers, across.dtype):
        return Refusal("its packed operands would be far larger than the inputs")
    task = task.replacing({operand: slot for operand, (slot, _) in packed.items()}).at(
        across, [panels.position]
    )
    axes, lane = [axis for axis in task.axes if axis is not across and axis is not along], panels.member
    if cuts[1:]:
        _, (block, strip), row, position = cuts[1]
        task = task.at(along, [position]).at(row, [ir.const(each, row.dtype) for each in range(rows)])
        axes += [block, *panels.groups, strip]
    else:
        axes += panels.groups
    kernel = CpuKernel(
        "product",
        replace(task, axes=(*axes, lane)),
        {lane: lane.extent},
        "Product: a few rows meet one packed panel, on a tile held in registers.",
        unroll={} if cuts[1:] else {along: rows},
        whole=(lane,),
        in_lanes=frozenset({lane}),
        apart=inner.var if rows > 1 else None,
    )
    kernel = replace(kernel, cycles=cycles.cycles(kernel.task, kernel.in_lanes))
    return Tiled(
        kernel, [packing for _, packing in packed.values()], across, sum(map(size_in_bytes, buffers))
    )


def _rows(inner: Loop, across: Var, along: Var) -> int:
    if not products.is_light_step(inner, across, along):
        return 1
    first, *others = inner.folds
    is_fused = (
        first.reduction == "sum" and first.dtype.is_floating_point and ir.is_op(first.operands[0], "mul")
    )
    return SUMMED_ROWS if is_fused and not others else max(ROWS // words_in(inner.states), 1)


class _Cut(NamedTuple):
    """An axis as groups of a few members. The last groups reach back, so none needs a mask."""

    axis: Var
    groups: tuple[Var, ...]
    member: Var
    position: Expr


def _in_panels(axis: Var, width: int, beside: Sequence[Var]) -> _Cut:
    if axis.extent < width:
        width = min(next_power_of_two(axis.extent), products.MIN_SIDE)
    panel = temporaries.new_axis(beside, ceil_div(axis.extent, width), axis.dtype)
    lane = temporaries.new_axis([*beside, panel], width, axis.dtype)
    if axis.extent < width:  # the spare lanes repeat the last
        position = ir.apply("minimum", lane, ir.size(axis.extent - 1, "last_column", axis.dtype))
    else:
        last = ir.size(axis.extent - width, "last_panel", axis.dtype)
        position = ir.apply("minimum", panel * width, last) + lane
    return _Cut(axis, (panel,), lane, position)


def _in_strips(axis: Var, rows: int, most_strips: int, beside: Sequence[Var]) -> _Cut:
    """Blocks of strips of rows."""
    dtype, strips = axis.dtype, ceil_div(axis.extent, rows)
    block = temporaries.new_axis(beside, ceil_div(strips, most_strips), dtype)
    strip = temporaries.new_axis([*beside, block], ceil_div(strips, block.extent), dtype)
    row = temporaries.new_axis([*beside, strip], rows, dtype)
    last = ir.size(axis.extent - rows, "last_strip", dtype)
    first = ir.apply("minimum", (block * ir.length(strip) + strip) * rows, last)
    return _Cut(axis, (block, strip), row, first + row)


def _packed(operand: Expr, over: Var, cuts: Sequence[_Cut]) -> tuple[Load, Task | CpuKernel] | None:
    """Its place in a new buffer and what fills that, unless it is best read where it lies."""
    cut = next((each for each in cuts if each.axis in operand.free), None)
    source = max(access.loads_in(ir.walk([operand])), key=lambda load: len(load.free))
    strides = access.strides_of(source)
    is_adjacent = abs(strides.get(over, 0)) <= 1
    is_near = operand is source and 0 < strides.get(over, 0) <= NEAR_STRIDE
    if is_near and cut and strides.get(cut.axis) == 1 and cut.member.extent <= cut.axis.extent:
        return None

    def slot_at(*index: Var) -> Load:
        name = f"{source.buffer.name}_packed"
        return ir.load(dense_buffer(name, [each.extent for each in index], operand.dtype), index)

    if cut is None or (cut is not cuts[0] and is_adjacent):
        index = [*ir.ordered(operand.free - {over}), over]
        slot = slot_at(*index)
        return None if _streams(operand, over) else (slot, temporaries.filling(index, [slot], [operand]))
    index = [*ir.ordered(operand.free - {cut.axis, over}), *cut.groups, over, cut.member]
    slot = slot_at(*index)
    task = temporaries.filling(index, [slot], ir.substitute([operand], cut.axis, cut.position))
    return slot, task if task.folds() else _packing(task, len(cut.groups), is_adjacent)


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
