"""Keeps all of a kernel's work in whole vectors, where a compiler would fall back on scalar code.

It does so for the lanes that are left over from the vectors, which for a row of 111 take three times as long
as the others, and for a whole loop if one of its reads has no vector instruction.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

from ... import ir
from ...analysis import access, affine
from ...ir import Apply, Expr, Load, Var, ops
from ...ir.kernels import CpuKernel
from . import cycles

# The arrays between two loops should stay in the first-level cache.
STAGED_LANES = 256
# The cycles of work on each lane from which an access is worth a loop of its own.
MIN_WORK = 1.5
# The lanes that such an elementwise row leaves over cost less than the test for its last vector.
LONG_ROW = 4096


def settled(kernel: CpuKernel) -> CpuKernel:
    task, forms = kernel.task, affine.Forms()
    if task.action != "store":
        return kernel
    nodes, blocks = task.nodes(), dict(kernel.blocks)
    staged, vectors = set[Expr](), {}
    for lane in ir.ordered(kernel.in_lanes & blocks.keys() - {*kernel.whole}):
        own = [node for node in nodes if lane in node.free]
        reads = [x for x in access.loads_in(own) if _is_awkward(x, lane, forms)]
        stores = [x for x in task.targets if lane in x.free and _is_awkward(x, lane, forms)]
        widened = [
            x for x in own if ir.is_op(x, "cast") and x.args[0] in reads and x.args[0].dtype.itemsize < 4
        ]
        work = [x for x in own if isinstance(x, Apply) and x not in widened and affine.steps(x) is None]
        awkward = {*reads, *stores}
        if not _is_worth(work, awkward, task.axes) or any(map(_is_narrow_integer, work)):
            continue
        staged |= {*awkward, *widened} - {cast.args[0] for cast in widened}
        if awkward and lane in task.axes:
            blocks[lane] = min(blocks[lane], STAGED_LANES)
        width = cycles.vector_of(lane) if task.folds() or lane.extent < LONG_ROW else None
        if width and not blocks[lane] % width and _may_reach_back(kernel, nodes, lane):
            vectors[lane] = width
    return replace(kernel, blocks=blocks, vectors=vectors, held=frozenset(staged))


def _is_worth(work: Sequence[Expr], awkward: Set[Load], axes: Sequence[Var]) -> bool:
    """What lies outside the loops counts only if nothing lies inside."""
    if looped := [node for node in work if not node.free <= {*axes}]:
        work, awkward = looped, {place for place in awkward if not place.free <= {*axes}}
    return sum(map(cycles.of_one, work)) >= MIN_WORK * len(awkward)


def _is_awkward(load: Load, lane: Var, forms: affine.Forms) -> bool:
    return load.dtype.itemsize < 4 or forms.address(load).step(lane) not in (-1, 0, 1)


def _is_narrow_integer(node: Expr) -> bool:
    """Its vectors have more lanes."""
    return node.dtype in ops.INTEGERS and node.dtype.itemsize < 4


def _may_reach_back(kernel: CpuKernel, nodes: Sequence[Expr], lane: Var) -> bool:
    """Whether every block ends a vector or more into the axis, and to take a position twice is harmless."""
    task, folds = kernel.task, ir.folds_in(nodes)
    if lane in task.axes:
        shares_ranges = any(ir.is_op(node, "tile_min", "tile_max") for node in nodes)
        if shares_ranges or not task.reads().isdisjoint(task.writes()):
            return False
    spans = [fold.span for fold in folds if fold.var is lane]
    spans += [kernel.sweep[1]] if kernel.sweep and kernel.sweep[0] is lane else []
    is_scanned = any(fold.running and fold.var is lane for fold in folds)
    return not is_scanned and all(_ends_with_a_block(span, lane) for span in spans)


def _ends_with_a_block(span: ir.Span, over: Var) -> bool:
    """Whether the loop takes all terms or none, or is a part or a run of such a loop."""
    stop = span[1]
    while ir.is_op(stop, "minimum") and ir.is_op(stop.args[0], "add") and stop.args[0].free:
        stop = stop.args[1]
    stop = stop.args[1] if ir.is_op(stop, "if_any") else stop
    return stop is ir.length(over)
