"""Folds that visit only some ranges of their terms, which a table gives for each row.

Until its kernel is decided, such a fold is one loop, whose stop is a marker that holds the tables. Its span
counts the visited terms alone, so a part of a split loop has its share of the work. It is always one of its
task's outer loops.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

import torch

from codegen import ir
from codegen.formula import Sparsity
from codegen.ir import Buffer, Expr, Fold, Load, Part, Var
from codegen.program import Kernel
from codegen.reductions import REDUCTIONS

# The columns of the table of ranges. The last has how many of its row's terms come before a range.
START, STOP, BEFORE = range(3)


def marker(first: Expr, last: Expr, table: Buffer, sparsity: Sparsity) -> Expr:
    """A row takes the table's ranges from `first` up to `last`."""
    corner = ir.load(table, [ir.const(0, first.dtype)] * 2)
    return ir.apply(
        "ranges", first, last, corner, ir.size(sparsity.longest, "longest", first.dtype, sparsity)
    )


def _marker_in(span: ir.Span) -> Expr | None:
    return next((node for node in ir.walk([span[1]]) if ir.is_op(node, "ranges")), None)


def sparsity_of(span: ir.Span) -> Sparsity | None:
    found = _marker_in(span)
    size = found.args[-1] if found else None
    return size.owner if isinstance(size, ir.Size) and isinstance(size.owner, Sparsity) else None


def as_loops(kernel: Kernel) -> Kernel:
    """A loop over the ranges of all the tile's rows, in which a row keeps the results of its own."""

    def nest(_: Expr, node: Expr) -> Expr:
        found = _marker_in(node.fold.span) if isinstance(node, Part) else None
        if not isinstance(node, Part) or found is None:
            return node
        return ir.part(_nested(node.fold, found, kernel.blocks), node.position)

    task = kernel.task.computing(ir.transform(kernel.task.values, nest))
    if task.values == kernel.task.values:
        return kernel
    return replace(kernel, task=task, summary=f"{kernel.summary} It skips what a block mask leaves out.")


def _nested(fold: Fold, found: Expr, in_tile: Iterable[Var]) -> Fold:
    (first, last, corner, longest), over, sparsity = found.args, fold.var, sparsity_of(fold.span)
    assert isinstance(corner, Load) and sparsity is not None
    # Its position is beyond those of the variables that later passes make of the inner one.
    entry, dtype = ir.var(over.level, over.position + 3, sparsity.most_ranges, over.dtype), over.dtype
    start, stop, before = (
        ir.cast(ir.load(corner.buffer, [entry, ir.const(column, dtype)]), dtype)
        for column in (START, STOP, BEFORE)
    )
    zero, one = ir.const(0, dtype), ir.const(1, dtype)
    if fold.span[1] is not found:
        length, ends = ir.apply("sub", stop, start), ir.replace(fold.span[:2], {found: longest})
        within = (ir.apply("maximum", ir.apply("sub", end, before), zero) for end in ends)
        start, stop = [ir.apply("add", start, ir.apply("minimum", each, length)) for each in within]
    inner = ir.parts(ir.fold(fold.reduction, over, fold.operands, (start, stop, one)))
    lanes = [axis for axis in in_tile if axis in found.free]
    if not lanes:
        return ir.fold(fold.reduction, entry, inner, (ir.apply("tile_min", first), last, one))
    is_own = ir.apply("and", ir.apply("le", first, entry), ir.apply("lt", entry, last))
    nothing = REDUCTIONS[fold.reduction].initial(inner)
    kept = [ir.apply("where", is_own, *pair) for pair in zip(inner, nothing, strict=True)]
    # Lanes past the end of an axis hold anything.
    exists = functools.reduce(
        functools.partial(ir.apply, "and"), [ir.apply("lt", axis, ir.length(axis)) for axis in lanes]
    )
    least = ir.apply("tile_min", ir.apply("where", exists, first, ir.const(torch.iinfo(dtype).max, dtype)))
    most = ir.apply("tile_max", ir.apply("where", exists, last, zero))
    return ir.fold(fold.reduction, entry, kept, (least, most, one))


def takes_ranges(fold: Fold) -> bool:
    """Whether it is the outer of the two loops that `as_loops` makes."""
    return ir.is_op(fold.span[0], "tile_min")
