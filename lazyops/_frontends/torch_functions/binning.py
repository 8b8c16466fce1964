"""torch's functions for bins that no method answers: searches, and scatters in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lazyops._errors import DTypeError, SettingError, ShapeError
from lazyops._frontends.torch_functions.general import Lazy
from lazyops._graph import Node, gathers, histograms, leaves
from lazyops._graph.elementwise import cast, describe, result_dtype
from lazyops._graph.expression import Expression, node_of, operand_of

# Their first operand is the table, and the others may be pairwise.
SCATTERS = ("index_add", "index_reduce", "index_put", "scatter_add", "scatter_reduce")
# Each of these is the plain operation and a copy of its result.
IN_PLACE = {f"{name}_": getattr(torch.Tensor, name) for name in SCATTERS}


def _searchsorted(
    sorted_sequence: Lazy,
    input: Any = None,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Lazy = None,
    self: Any = None,
    name: str = "searchsorted",
) -> Lazy:
    """torch calls the values `self` if they are one number."""
    given = self if input is None else input
    sequence, values = node_of(sorted_sequence), operand_of(given)
    if side not in (None, "left", "right") or (side == "left" and right):
        raise SettingError(
            f"{name}: side must be 'left' or 'right' and agree with right={right}, not {side!r}"
        )
    if sorter is not None:
        order = node_of(sorter)
        if order.dtype is not torch.int64 or order.shape != sequence.shape:
            raise (DTypeError if order.shape == sequence.shape else ShapeError)(
                f"{name}: the sorter must be int64 of shape {sequence.shape}, but is {describe([order])}"
            )
        sequence = gathers.gather(sequence, -1, order)
    if not isinstance(values, Node):
        values = leaves.scalar(values, result_dtype([sequence, values]))
    found = histograms.searched(name, sequence, values, right or side == "right")
    like = next(each for each in (sorted_sequence, given, sorter) if isinstance(each, Expression))
    return like._wrap(cast(found, torch.int32 if out_int32 else torch.int64))


def _bucketize(input: Any, boundaries: Lazy, *, out_int32: bool = False, right: bool = False) -> Lazy:
    if len(shape := node_of(boundaries).shape) != 1:
        raise ShapeError(f"bucketize: the boundaries must be a vector, but have shape {shape}")
    return _searchsorted(boundaries, input, out_int32=out_int32, right=right, name="bucketize")


LAZY: dict[str, Callable[..., Any]] = {"searchsorted": _searchsorted, "bucketize": _bucketize}
