"""Bounds the time to compile a kernel, which grows faster than the long functions that are inlined in it."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from .. import ir
from ..ir import Expr, ops

_LONG_FUNCTIONS = [name for name, op in ops.PRIMITIVES.items() if op.is_long]
MAX_CALLS = 64


def _count_calls(nodes: Iterable[Expr]) -> int:
    return sum(ir.is_op(node, *_LONG_FUNCTIONS) for node in nodes)


def most_copies(nodes: Iterable[Expr]) -> int:
    """A power of two: a GPU's thread has a copy of the formula for each of its elements.

    Beside such long functions, fewer elements cost little speed.
    """
    return 1 << max(MAX_CALLS // max(_count_calls(nodes), 1), 1).bit_length() - 1


def not_inlined(nodes: Iterable[Expr]) -> Collection[str]:
    """The ops that a kernel of these nodes calls as functions."""
    return _LONG_FUNCTIONS if _count_calls(nodes) > MAX_CALLS else ()
