"""Rows that have as many selected elements each, without their positions: torch packs a strip at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lazyops._graph import Node, Shape, opaque, views
from lazyops._graph.opaque import Rows
from lazyops._selections import forms
from lazyops._selections.forms import Mask


class _Compaction(NamedTuple):
    """Along the last axis."""

    length: int
    name: str = "the selection"

    def __call__(self, *operands: Tensor) -> Sequence[Tensor]:
        values, flags = operands
        return [values.masked_select(flags).view(*values.shape[:-1], self.length)]


def compacted(dense: Node, flags: Node, mask: Mask, shape: Shape) -> Node:
    """The selection, of this shape. The dense form and the flags have all of the span."""
    dense, flags = (views.move(forms.merged(x, mask.span_axes), mask.axis, -1) for x in (dense, flags))
    *others, _ = dense.shape
    rows = [Rows((k, k if flags.shape[k] > 1 else None), (k,)) for k in range(len(others))]
    kind = (*others, shape[mask.axis]), dense.dtype
    (packed,) = opaque.results(_Compaction(shape[mask.axis]), [dense, flags], rows, [kind])
    return views.move(packed, -1, mask.axis)
