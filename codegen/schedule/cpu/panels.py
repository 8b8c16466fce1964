"""Products over any semiring, on a tile that stays in registers.

One side is packed into panels that are a few vectors wide, with the reduced axis between them, so the loop
reads one stream. A few values of the other side are written out, and each has its own accumulators.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ... import ir
from ...analysis import access
from ...analysis.loops import Loop
from ...ir import Expr, Var
from ...ir.kernels import CpuKernel
from ...ir.sizes import ceil_div
from ...ir.tasks import Task, size_in_bytes, words_in
from ...transform.tables import elements
from .. import products
from ..config import Refusal
from ..planner import Context
from . import cycles, packing
from .lanes import HELD_COLUMNS

# How long a term takes in a panel of so many vectors.
STEP_TIMES = {2: 2.3, 3: 3.15, 4: 4}
# An axis with so many takes the widest panels, whatever its length.
MANY_VECTORS = 32
# A sum of products needs no registers for its terms.
ROWS, SUMMED_ROWS = 4, 6
MIN_COLUMNS = 4
# Larger panels go to memory and back, which costs more than scattered stores do.
CACHED_BYTES = 2**24
# Where no panel has to be fetched, few rows at a time let the processor see that each is written in order.
WRITTEN_STRIPS = 2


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
    matches = products.matches(task, loop, MIN_COLUMNS, HELD_COLUMNS)
    for widened, outer, inner, rows, columns in sorted(matches, key=lambda each: _drawbacks(task, *each[1:])):
        sides = [(columns, rows)] * (inner is outer) + [(rows, columns)]
        answers = [_tiled(widened, inner, *each, context) for each in sides if each[1].extent >= SUMMED_ROWS]
        if tiled := [answer for answer in answers if isinstance(answer, Tiled)]:
            return sorted(tiled, key=lambda each: each.packed_bytes > CACHED_BYTES)
        refusal = next(answer for answer in answers if isinstance(answer, Refusal))
    return refusal


def _drawbacks(task: Task, outer: Loop, inner: Loop, rows: Var, columns: Var) -> tuple[bool, bool, int, int]:
    """Among several axes, a tile should take those that lie innermost in the largest arrays."""
    across, along = (columns, rows) if inner is outer else (rows, columns)
    places = [(elements(x.free), access.strides_of(x)) for x in access.loads_in(task.nodes())]
    scattered = sum(count for count, strides in places if abs(strides.get(across, 0)) > 1)
    distances = sum(count * abs(strides.get(along, 0)) for count, strides in places)
    return inner is not outer, columns.extent < products.MIN_SIDE, scattered, distances


def _tiled(task: Task, inner: Loop, across: Var, along: Var, context: Context) -> Tiled | Refusal:
    """`across` goes to the lanes, and `along`, an output axis or an outer loop's variable, is written out."""
    if inner.may_be_skipped or ir.scans_in(task.nodes()):
        return Refusal("it has a scan, or most tiles skip the loop")
    operands = products.operands_of(inner, across, along)
    if isinstance(operands, Refusal):
        return operands
    rows = _rows(inner, across, along, context.target.vector_bytes)
    panels = packing.in_panels(across, _width(inner, across, rows, context.target.vector_bytes), task.axes)
    cuts = [panels]
    if along in task.axes:
        strips = _strips(operands, across, along, rows, inner.var.extent, context.limits(Limits))
        cuts.append(packing.in_strips(along, rows, strips, [*task.axes, *panels.groups, panels.member]))

    packed = {x: each for x in operands if (each := packing.packed(x, inner.var, cuts, {across, along}))}
    # Small tables of pairs may be stored although they are larger than the data, and so may their copies.
    tables = min(sum(size for size in map(size_in_bytes, task.reads()) if size <= CACHED_BYTES), CACHED_BYTES)
    roomy = replace(context, data_bytes=max(context.data_bytes, tables * 2 // 3))
    if not roomy.can_pack([slot.buffer for slot, _ in packed.values()], across.dtype):
        packed = {x: each for x, each in packed.items() if not packing.can_be_read(x, panels)}
    buffers = [slot.buffer for slot, _ in packed.values()]
    if not roomy.can_pack(buffers, across.dtype):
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
    kernel = replace(kernel, cycles=cycles.cycles(kernel.task, kernel.in_lanes, kernel.unroll))
    return Tiled(
        kernel, [filling for _, filling in packed.values()], across, sum(map(size_in_bytes, buffers))
    )


def _accumulators(vector_bytes: int) -> int:
    """Three quarters of the registers, which leaves room for the operands."""
    return 24 if vector_bytes >= 64 else 12


def _rows(inner: Loop, across: Var, along: Var, vector_bytes: int) -> int:
    if not products.is_light_step(inner, across, along):
        return 1
    are_sums = all(x.reduction == "sum" and x.dtype.is_floating_point for x in inner.folds)
    if are_sums and all(ir.is_op(term, "mul") for term in inner.operands):
        return min(max(_accumulators(vector_bytes) // 2 // len(inner.folds), 1), SUMMED_ROWS)
    return max(ROWS // words_in(inner.states), 1)


def _width(inner: Loop, across: Var, rows: int, vector_bytes: int) -> int:
    """Of a panel. A wide one takes fewer loads for each term, but its last one may repeat more columns."""
    lanes = vector_bytes // max(state.dtype.itemsize for state in inner.states)
    room = _accumulators(vector_bytes) // (rows * len(inner.states)) if rows > 1 else 0
    counts = [count for count in STEP_TIMES if count <= max(min(room, across.extent // lanes), 2)]
    if across.extent >= MANY_VECTORS * lanes:
        return counts[-1] * lanes
    return min(counts, key=lambda count: ceil_div(across.extent, count * lanes) * STEP_TIMES[count]) * lanes


def _strips(operands: Sequence[Expr], across: Var, along: Var, rows: int, terms: int, limits: Limits) -> int:
    """How many strips of rows meet a panel before the next one does."""
    row_bytes, column_bytes = (
        terms * sum(x.dtype.itemsize for x in operands if side in x.free) for side in (along, across)
    )
    strips = max(limits.rows_bytes // row_bytes // rows, limits.min_strips)
    all_stay_cached = column_bytes * across.extent <= 2 * limits.rows_bytes
    return min(strips, WRITTEN_STRIPS) if all_stay_cached else strips
