"""Makes two loops of a fold that visits only some ranges of its terms."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import ir
from ..ir import Expr, Fold, Load, Var
from ..ir.kernels import AnyKernel
from ..ir.ranges import BEFORE, START, STOP, marker_in, sparsity_of
from ..ir.reductions import REDUCTIONS, State


class Visit(NamedTuple):
    """A loop over the ranges of all the rows in a tile, around one over the terms of each."""

    entry: Var
    entries: ir.Span
    terms: ir.Span
    # Whether the range is the row's. None if the tile has one row.
    is_own: Expr | None
    # How many of its row's terms come before the range.
    before: Expr


def visit(over: Var, span: ir.Span, in_tile: Iterable[Var]) -> Visit:
    found, sparsity, dtype = marker_in(span), sparsity_of(span), over.dtype
    assert found is not None and sparsity is not None
    first, last, corner, longest = found.args
    assert isinstance(corner, Load)
    entry = ir.companion(over, "ranges", sparsity.most_ranges, dtype)
    start, stop, before = (
        ir.cast(ir.load(corner.buffer, [entry, ir.const(column, dtype)]), dtype)
        for column in (START, STOP, BEFORE)
    )
    one = ir.const(1, dtype)
    if span[1] is not found:
        length, ends = stop - start, ir.replace(span[:2], {found: longest})
        within = (ir.apply("maximum", end - before, 0) for end in ends)
        start, stop = [start + ir.apply("minimum", each, length) for each in within]
    lanes = [axis for axis in in_tile if axis in found.free]
    if not lanes:
        return Visit(entry, (ir.apply("tile_min", first), last, one), (start, stop, one), None, before)
    # Lanes past the end of an axis hold anything.
    exists = ir.chained("and", [ir.apply("lt", axis, ir.length(axis)) for axis in lanes])
    least = ir.apply("tile_min", ir.apply("where", exists, first, torch.iinfo(dtype).max))
    most = ir.apply("tile_max", ir.apply("where", exists, last, 0))
    is_own = ir.apply("le", first, entry) & ir.apply("lt", entry, last)
    return Visit(entry, (least, most, one), (start, stop, one), is_own, before)


def as_loops(kernel: AnyKernel) -> AnyKernel:
    """All rows of a tile reduce each of its ranges, and keep the results of their own."""

    def nest(fold: Fold) -> State | None:
        if marker_in(fold.span) is None:
            return None
        entry, entries, terms, is_own, _ = visit(fold.var, fold.span, kernel.blocks)
        state: State = ir.parts(ir.fold(fold.reduction, fold.var, fold.operands, terms))
        if is_own is not None:
            state = REDUCTIONS[fold.reduction].masked(is_own, state)
        return ir.parts(ir.fold(fold.reduction, entry, state, entries))

    task = kernel.task.regrouped(nest)
    return kernel if task.values == kernel.task.values else skipping(replace(kernel, task=task))


def skipping(kernel: AnyKernel) -> AnyKernel:
    return replace(kernel, summary=f"{kernel.summary} It skips what a block mask leaves out.")
