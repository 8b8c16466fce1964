"""Folds that visit only some ranges of their terms, which a table gives for each row.

Until its kernel is decided, such a fold is one loop, whose stop is a marker that holds the tables. Its span
counts the visited terms alone, so a part of a split loop has its share of the work. It is always one of its
task's outer loops.

Tiles of rows are not aligned to the blocks of a mask, so no schedule needs a grid that depends on the data.
"""

from __future__ import annotations

from .. import ir
from . import Buffer, Expr, Fold
from .attributes import Sparsity

# The columns of the table of ranges. The last has how many of its row's terms come before a range.
START, STOP, BEFORE = range(3)


def marker(first: Expr, last: Expr, table: Buffer, sparsity: Sparsity) -> Expr:
    """A row takes the table's ranges from `first` up to `last`."""
    corner = ir.load(table, [ir.const(0, first.dtype)] * 2)
    return ir.apply("ranges", first, last, corner, ir.most_terms(sparsity, first.dtype))


def marker_in(span: ir.Span) -> Expr | None:
    return next((node for node in ir.walk([span[1]]) if ir.is_op(node, "ranges")), None)


def sparsity_of(span: ir.Span) -> Sparsity | None:
    found = marker_in(span)
    size = found.args[-1] if found else None
    return size.sparsity if isinstance(size, ir.MostTerms) else None


def takes_ranges(fold: Fold) -> bool:
    """Whether it is the outer of the two loops that `as_loops` makes."""
    return ir.is_op(fold.span[0], "tile_min")
