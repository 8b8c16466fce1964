"""Bounds the time to compile a kernel, which grows faster than the long functions that are inlined in it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import torch

from .. import ir
from ..ir import Expr, ops

_LONG_FUNCTIONS = [name for name, op in ops.PRIMITIVES.items() if op.is_long]
# More copies of these would also overflow the instruction cache.
_SHORT = ("rounded_sub", "floor", "ceil", "round", "trunc", "copysign", *_LONG_FUNCTIONS)
_LONG_IN_FLOAT64 = [
    x for x, op in ops.PRIMITIVES.items() if op.among == ops.FLOATS and op.triton and x not in _SHORT
]
# These take ten or twenty instructions, and some have a branch.
_FUNCTIONS = ("div", *(x for x in _LONG_IN_FLOAT64 if x not in ("exp", "exp2", "rsqrt")))
MAX_CALLS = 64


def _count_calls(nodes: Iterable[Expr]) -> int:
    return sum(ir.is_op(node, *_LONG_FUNCTIONS) for node in nodes)


def has_functions(nodes: Iterable[Expr]) -> bool:
    return any(ir.is_op(node, *_FUNCTIONS, *_LONG_FUNCTIONS) for node in nodes)


def most_copies(nodes: Sequence[Expr]) -> int:
    """A power of two: a GPU's thread has a copy of the formula for each of its elements.

    Beside such long functions, fewer elements cost little speed.
    """
    wide = sum(
        node.dtype == torch.float64 and ir.is_op(node, *_LONG_IN_FLOAT64) for node in nodes if node.free
    )
    return 1 << max(MAX_CALLS // max(_count_calls(nodes) + 2 * wide, 1), 1).bit_length() - 1


def not_inlined(nodes: Iterable[Expr]) -> Collection[str]:
    """The ops that a kernel of these nodes calls as functions."""
    return _LONG_FUNCTIONS if _count_calls(nodes) > MAX_CALLS else ()
