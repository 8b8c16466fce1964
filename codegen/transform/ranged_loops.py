"""Makes two loops of a fold that visits only some ranges of its terms."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import ir
from ..ir import Expr, Load, Part, Var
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
    zero, one = ir.const(0, dtype), ir.const(1, dtype)
    if span[1] is not found:
        length, ends = ir.apply("sub", stop, start), ir.replace(span[:2], {found: longest})
        within = (ir.apply("maximum", ir.apply("sub", end, before), zero) for end in ends)
        start, stop = [ir.apply("add", start, ir.apply("minimum", each, length)) for each in within]
    lanes = [axis for axis in in_tile if axis in found.free]
    if not lanes:
        return Visit(entry, (ir.apply("tile_min", first), last, one), (start, stop, one), None)
    # Lanes past the end of an axis hold anything.
    exists = functools.reduce(
        functools.partial(ir.apply, "and"), [ir.apply("lt", axis, ir.length(axis)) for axis in lanes]
    )
    least = ir.apply("tile_min", ir.apply("where", exists, first, ir.const(torch.iinfo(dtype).max, dtype)))
    most = ir.apply("tile_max", ir.apply("where", exists, last, zero))
    is_own = ir.apply("and", ir.apply("le", first, entry), ir.apply("lt", entry, last))
    return Visit(entry, (least, most, one), (start, stop, one), is_own)


def as_loops(kernel: AnyKernel) -> AnyKernel:
    """All rows of a tile reduce each of its ranges, and keep the results of their own."""

    def nest(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Part) or marker_in(node.fold.span) is None:
            return node
        name, over = node.fold.reduction, node.fold.var
        entry, entries, terms, is_own = visit(over, node.fold.span, kernel.blocks)
        state: State = ir.parts(ir.fold(name, over, node.fold.operands, terms))
        if is_own is not None:
            nothing = REDUCTIONS[name].initial(state)
            state = [ir.apply("where", is_own, *pair) for pair in zip(state, nothing, strict=True)]
        return ir.part(ir.fold(name, entry, state, entries), node.position)

    task = kernel.task.computing(ir.transform(kernel.task.values, nest))
    return kernel if task.values == kernel.task.values else skipping(replace(kernel, task=task))


def skipping(kernel: AnyKernel) -> AnyKernel:
    return replace(kernel, summary=f"{kernel.summary} It skips what a block mask leaves out.")
