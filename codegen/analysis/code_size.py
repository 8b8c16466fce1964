"""Bounds the time to compile a GPU kernel, whose threads have a copy of the formula for each element."""

from __future__ import annotations

from collections.abc import Iterable

from .. import ir
from ..ir import Expr, ops

_LONG_FUNCTIONS = [name for name, op in ops.PRIMITIVES.items() if op.is_long]
MAX_CALLS = 64


def most_copies(nodes: Iterable[Expr]) -> int:
    """A power of two. Beside such long functions, fewer elements for a thread cost little speed."""
    calls = sum(ir.is_op(node, *_LONG_FUNCTIONS) for node in nodes)
    return 1 << max(MAX_CALLS // max(calls, 1), 1).bit_length() - 1
