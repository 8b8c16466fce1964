"""The last choices for a GPU kernel, which follow from its tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from ... import ir
from ...analysis import loops
from ...analysis.access import loads_in, strides_of
from ...analysis.affine import Affine, Forms, address_terms
from ...analysis.intervals import Interval, Intervals, between, everything
from ...ir import Buffer, Expr, Fold, Load, Size
from ...ir.formula import SHORT_AXIS
from ...ir.kernels import (
    PACKED_FLAGS,
    VECTOR,
    DotKernel,
    GpuKernel,
    Layout,
    RankingKernel,
    Strips,
    padded_width,
    tile_width,
)
from ...ir.reductions import REDUCTIONS
from ...ir.sizes import round_up


def decided(kernel: GpuKernel) -> GpuKernel:
    nodes, axes, whole = kernel.nodes(), {*kernel.task.axes}, {*kernel.whole}
    loads, scans = [x for x in loads_in(nodes) if x not in kernel.task.targets], ir.scans_in(nodes)
    lanes = {padded: _in_lanes(kernel, padded) for padded in {0, *(x.buffer.padded for x in loads)}}
    descending = _descending(kernel, nodes)
    mirrored = frozenset([*kernel.blocks][-1:] if descending else ())
    layout = Layout(
        full=frozenset(each for each in whole if lanes[0].decided(ir.apply("lt", each, ir.length(each)))),
        unmasked=frozenset(x for x in loads if _is_in_bounds(x, kernel, lanes[x.buffer.padded])),
        aligned=frozenset(_aligned(kernel, nodes) | set(map(ir.length, mirrored))),
        # Triton 3.6 crashes on a scan of less than a whole tile. A dot has its rows, whatever it reads.
        spanned=frozenset(kernel.grid_axes if scans else [*kernel.blocks][: isinstance(kernel, DotKernel)]),
        # With a 64-bit counter, the addresses of unrolled steps are one register plus constants. A 32-bit
        # one raised a product above 128 registers, and cost 25%.
        widened=frozenset(x for x, steps in kernel.unroll.items() if steps > 1 and x.dtype != torch.int64),
        # A row's vectors are loaded once, though the folds over them lie inside a loop.
        held=tuple(x for x in loads if x.free & whole and x.free <= axes | whole),
        # Triton gives the lanes to the operand that is loaded last.
        leading=frozenset(x for x in loads if kernel.eager in x.free and x.buffer.padded),
        kept_trees=frozenset(x for x in nodes if isinstance(x, Fold) and _keeps_tree(x, kernel)),
        packed_counts=frozenset(x for x in scans if _counts_in_bytes(x, kernel)),
        picked_totals=frozenset(x for x in scans if _picks_total(x, kernel)),
        mirrored=mirrored,
        descending=frozenset(descending),
        by_columns=frozenset(x for x in loads_in(nodes) if _is_by_columns(x, kernel)),
    )
    return replace(kernel, layout=layout)


def _in_lanes(kernel: GpuKernel, padded: int) -> Intervals:
    """Intervals that hold in all lanes, also those past the end of an axis, for a buffer with this padding.

    A plain axis may reach anywhere, or lengths that are multiples of its block would be compiled apart.
    """
    offsets = kernel.strips.offsets if kernel.strips else ()
    given: dict[Expr, Interval] = {each: everything(each.dtype) for each in offsets}
    for each, block in kernel.blocks.items():
        is_bounded = each in kernel.whole or block <= padded
        last = round_up(each.extent, block) - 1 if is_bounded else torch.iinfo(each.dtype).max
        given[each] = between(ir.const(0, each.dtype), ir.const(last, each.dtype))
    return Intervals(given)


def _is_in_bounds(load: Load, kernel: GpuKernel, lanes: Intervals) -> bool:
    """As one through a clamp is, or one from padded rows, whose other indices are the same in every lane."""
    places = zip(load.args, load.buffer.shape, strict=True)
    in_doubt = ((at, length) for at, length in places if at.free & {*kernel.blocks} or not load.buffer.padded)
    return all(lanes[at].lies_in(0, length - 1).value is True for at, length in in_doubt)


def _aligned(kernel: GpuKernel, nodes: Sequence[Expr]) -> set[Buffer | Size]:
    """Triton vectorises an access only if its pointer, strides and length are declared multiples of 16.

    Packed operands always are. The others are declared all together or not at all, to keep the variants few.
    """
    spans = ir.walk(kernel.sweep[1]) if kernel.sweep else ()
    always: set[Buffer | Size] = {
        x for x in (*nodes, *spans) if isinstance(x, Size) and x.role == "chunk" and not x.value % 16
    }
    wanted: set[Buffer | Size] = set()
    for access in loads_in(nodes):
        strides = strides_of(access)
        contiguous = [each for each in kernel.blocks if strides.get(each) == 1 and each.extent > SHORT_AXIS]
        if tile_width(access):
            always.add(padded_width(access))
        is_record = access.buffer.fields and access.buffer not in kernel.task.writes()
        if isinstance(kernel, DotKernel) and not access.buffer.rounded:
            own = _address_parts(access) | {ir.length(x) for x in kernel.blocks if strides.get(x) == 1}
            always |= own if _are_aligned(own) else set()
        elif access.buffer.rounded or (
            (access.buffer.padded or is_record or tile_width(access)) and access not in kernel.task.targets
        ):
            always |= {x for x in _address_parts(access) if not isinstance(x, Size) or not x.value % 16}
        elif contiguous:
            wanted |= _address_parts(access) | set(map(ir.length, contiguous))
    if kernel.vectorises and _are_aligned(wanted):
        always |= wanted
    # The last strip reaches back, and so may start anywhere.
    strips = kernel.strips or Strips((), ())
    starts = zip(strips.offsets, *strips.values, strict=True)
    return always - {offset for offset, *values in starts if any(value % 16 for value in values)}


def _are_aligned(parts: set[Buffer | Size]) -> bool:
    return all(each.aligned if isinstance(each, Buffer) else each.value % 16 == 0 for each in parts)


def _descending(kernel: GpuKernel, nodes: Sequence[Expr]) -> list[Load]:
    """The accesses of a scan from the end that are whole vectors, if each vector's lanes are reversed.

    Without vectors, Triton gives each thread one step, and a scan takes four times the shuffles.
    """
    over = next(reversed(kernel.blocks), None)
    if (
        over not in kernel.task.axes
        or not kernel.vectorises
        or not loops.scans_along(over, kernel.task.values)
    ):
        return []
    if over.extent % 16 or kernel.blocks[over] < VECTOR or kernel.task.action != "store":
        return []
    forms = {x: Forms().address(x) for x in loads_in(nodes) if over in x.free}
    if any(form.step(over) == 1 for form in forms.values()):
        return []

    def is_vector(form: Affine) -> bool:
        offsets = {x: x.value * step for x, step in form.terms if isinstance(x, Size) and x.role == "offset"}
        first = form.offset + 1 + sum(offsets.values())
        others = (step for x, step in form.terms if x is not over and x not in offsets)
        return form.step(over) == -1 and all(each % VECTOR == 0 for each in (first, *others))

    return [x for x, form in forms.items() if x.buffer.aligned and is_vector(form)]


def _is_by_columns(access: Load, kernel: GpuKernel) -> bool:
    """Triton gives a layout to each shape and order in memory, and may scan in any, at thrice the cost.

    A whole tile that lies along the scan, and the results of a reduction, are still best read as they lie.
    """
    if isinstance(kernel, RankingKernel):  # with its terms in lanes, each thread would hold all rows' lists
        return kernel.eager in access.free and not access.buffer.padded
    if not kernel.runs:
        return False
    along, tile = next(iter(kernel.blocks)), {*kernel.blocks}
    is_across = tile <= access.free and abs(strides_of(access, roughly=True).get(along, 0)) == 1
    is_reduced = access in kernel.task.targets and not access.free.issuperset(kernel.whole)
    return bool(tile & access.free) and not (is_across or is_reduced)


def _address_parts(access: Load) -> set[Buffer | Size]:
    """The pointer, strides and offsets of an access."""
    terms = ir.walk(address_terms(access), lambda n: n.args if ir.is_op(n, "add", "mul") else ())
    return {access.buffer, *(node for node in terms if isinstance(node, Size))}


def _keeps_tree(fold: Fold, kernel: GpuKernel) -> bool:
    """Columns would take the tree's layout, in which one thread has them all. That takes minutes to compile.

    They do not in a distance's gradient, where the gap under each term also gives the columns their layout.
    """
    task, term, lanes = kernel.task, fold.operands[0], fold.var
    if fold.reduction != "ordered_sum":
        return False
    if kernel.shared.isdisjoint(task.axes):
        return True
    if lanes not in task.axes or len(set(term.args)) != 1:
        return False
    others = ir.walk(task.values, lambda node: () if node is term.args[0] else node.args)
    return not any(lanes in x.free and not x.free <= {*task.axes} for x in loads_in(others))


def _counts_in_bytes(scan: Fold, kernel: GpuKernel) -> bool:
    """It needs adjacent flags in adjacent threads."""
    term = scan.operands[0]
    is_flag = ir.is_op(term, "cast") and (term.args[0].dtype, term.dtype) == (torch.bool, torch.int32)
    fits = kernel.blocks == {scan.var: PACKED_FLAGS} and not kernel.vectorises
    return scan.reduction == "sum" and is_flag and fits


def _picks_total(scan: Fold, kernel: GpuKernel) -> bool:
    """To merge several parts again costs more, but a look-back sends its total before it scans."""
    return REDUCTIONS[scan.reduction].is_ordered or (len(scan.operands) > 1 and kernel.relay is None)
