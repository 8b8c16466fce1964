"""Products over any semiring, on a tile that stays in registers.

One side is packed into panels that are two vectors wide, with the reduced axis between them, so the loop
reads one stream. A few values of the other side are written out, and each has its own accumulators.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ... import ir
from ...analysis import access
from ...analysis.loops import Loop
from ...ir import Expr, Load, Var
from ...ir.kernels import CpuKernel
from ...ir.sizes import ceil_div
from ...ir.tasks import Task, dense_buffer, words_in
from ...transform import temporaries
from .. import products
from ..config import Refusal
from ..drafts import Draft
from ..planner import Context

VECTORS = 2
# So many rows of two vectors leave room for the operands in sixteen registers.
ROWS = 4


@dataclass(frozen=True)
class Limits:
    # The rows that meet every panel in turn should stay in the second-level cache.
    rows_bytes: int = 2**18


def draft(task: Task, loop: Loop, context: Context) -> Draft[CpuKernel] | Refusal:
    answer: Draft[CpuKernel] | Refusal = products.NO_SIDES
    for widened, outer, inner, rows, columns in products.matches(task, loop):
        # Lanes along the last axis make the stores contiguous, but that side may be too large to pack.
        for across, along in [(columns, rows)] * (inner is outer) + [(rows, columns)]:
            if isinstance(answer := _tiled(widened, inner, across, along, context), Draft):
                return answer
    return answer


def _tiled(task: Task, inner: Loop, across: Var, along: Var, context: Context) -> Draft[CpuKernel] | Refusal:
    """`across` goes to the lanes, and `along`, an output axis or an outer loop's variable, is written out."""
    if inner.may_be_skipped or ir.scans_in(task.nodes()):
        return Refusal("it has a scan, or most tiles skip the loop")
    operands = products.operands_of(inner, across, along)
    if isinstance(operands, Refusal):
        return operands
    width = VECTORS * context.target.vector_bytes // max(state.dtype.itemsize for state in inner.states)
    width = min(width, products.MIN_SIDE if across.extent < width else width)
    panel = temporaries.new_axis(task.axes, ceil_div(across.extent, width), across.dtype)
    lane = temporaries.new_axis([*task.axes, panel], width, across.dtype)
    # The last panel reaches back, so none needs a mask.
    last = ir.size(across.extent - width, "last_panel", panel.dtype)
    position = ir.apply("minimum", panel * width, last) + lane

    slots: dict[Expr, Load] = {}
    for operand in operands:
        batch = ir.ordered(operand.free - {across, inner.var})
        if across in operand.free:
            slots[operand] = _slot(operand, [*batch, panel, inner.var, lane])
        elif not _streams(operand, inner.var):
            slots[operand] = _slot(operand, [*batch, inner.var])
    if not context.can_pack([slot.buffer for slot in slots.values()], across.dtype):
        return Refusal("its packed operands would be far larger than the inputs")
    packing = tuple(
        temporaries.filling(
            [x for x in slot.args if isinstance(x, Var)], [slot], ir.substitute([operand], across, position)
        )
        for operand, slot in slots.items()
    )
    packed = task.replacing(dict(slots.items())).at(across, [position])
    axes = [axis for axis in task.axes if axis is not across and axis is not along]
    rows = max(ROWS // words_in(inner.states), 1) if products.is_light_step(inner, across, along) else 1
    if along in task.axes:
        row_bytes = inner.var.extent * sum(x.dtype.itemsize for x in operands if along in x.free)
        block, strip, places = _in_strips(
            along, rows, context.limits(Limits).rows_bytes // row_bytes, [*task.axes, panel, lane]
        )
        task, unroll = replace(packed.at(along, places), axes=(*axes, block, panel, strip, lane)), {}
    else:
        task, unroll = replace(packed, axes=(*axes, panel, lane)), {along: rows}
    summary = "Product: a few rows meet one packed panel, on a tile held in registers."
    kernel = CpuKernel(
        "product", task, {lane: width}, summary, unroll=unroll, whole=(lane,), in_lanes=frozenset({lane})
    )
    return Draft(kernel, packing=packing)


def _slot(operand: Expr, index: Sequence[Var]) -> Load:
    source = access.loads_in(ir.walk([operand]))[-1].buffer.name
    return ir.load(dense_buffer(f"{source}_packed", [each.extent for each in index], operand.dtype), index)


def _in_strips(axis: Var, rows: int, cached_rows: int, beside: Sequence[Var]) -> tuple[Var, Var, list[Expr]]:
    """Blocks of strips of rows. The last strips reach back."""
    dtype, strips = axis.dtype, ceil_div(axis.extent, rows)
    block = temporaries.new_axis(beside, ceil_div(strips, max(cached_rows // rows, 4)), dtype)
    strip = temporaries.new_axis([*beside, block], ceil_div(strips, block.extent), dtype)
    number = block * ir.length(strip) + strip
    last = ir.size(axis.extent - rows, "last_strip", dtype)
    first = ir.apply("minimum", number * rows, last)
    return block, strip, [first + row for row in range(rows)]


def shared_weights(task: Task, loop: Loop) -> tuple[list[Var], list[Expr]] | None:
    """For a result with many columns, its rows and the values on pairs that every column would repeat."""
    if loop.may_be_skipped or ir.scans_in(task.nodes()):
        return None
    long_axes = [axis for axis in task.axes if axis.extent >= products.MIN_SIDE]
    used = [axis for axis in reversed(long_axes) if any(axis in term.free for term in loop.operands)]

    def weights_for(columns: Var) -> list[Expr]:
        common = ir.outermost(loop.operands, lambda node: columns not in node.free)
        on_pairs = (x for x in common if loop.var in x.free and not x.free.isdisjoint(long_axes))
        return [x for x in on_pairs if x.dtype.is_floating_point and not _streams(x, loop.var)]

    def work(columns: Var) -> int:
        return sum(isinstance(node, ir.Apply | ir.Fold) for node in ir.walk(weights_for(columns)))

    columns = max(used, key=work, default=None)
    weights = weights_for(columns) if columns else []
    return ([axis for axis in task.axes if axis is not columns], weights) if weights else None


def _streams(operand: Expr, over: Var) -> bool:
    """Whether it lies in memory as the loop reads it."""
    return isinstance(operand, Load) and access.strides_of(operand).get(over) == 1
