"""Rows that have as many selected elements each, packed without their positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazyops._graph import Node, Shape, gathers, leaves, opaque, reductions, views
from lazyops._graph.elementwise import apply, cast, where
from lazyops._graph.opaque import Rows
from lazyops._selections import forms
from lazyops._selections.forms import Mask


class _Compaction(NamedTuple):
    """Along the last axis, by torch."""

    length: int
    name: str = "the selection"

    def __call__(self, *operands: Tensor) -> Sequence[Tensor]:
        values, flags = operands
        return [values.masked_select(flags).view(*values.shape[:-1], self.length)]


def compacted(dense: Node, flags: Node, mask: Mask, shape: Shape) -> Node:
    """The selection, of this shape. The dense form and the flags have all of the span."""
    if mask.span == ((length := shape[mask.axis]) + 1,):
        before, after = (views.narrow(dense, mask.axis, start, length) for start in (0, 1))
        return where(_is_before_gap(flags, mask.axis, length), before, after)
    dense, flags = (views.move(forms.merged(x, mask.span_axes), mask.axis, -1) for x in (dense, flags))
    *others, _ = dense.shape
    rows = [Rows((k, k if flags.shape[k] > 1 else None), (k,)) for k in range(len(others))]
    kind = (*others, length), dense.dtype
    (packed,) = opaque.results(_Compaction(length), [dense, flags], rows, [kind])
    return views.move(packed, -1, mask.axis)


def _is_before_gap(flags: Node, axis: int, length: int) -> Node:
    """For rows that lack one element each, as without a diagonal."""
    gap = views.unsqueeze(reductions.reduce("argmin", flags, axis, torch.int64), axis)
    places = leaves.narrow_positions(length, axis, len(flags.shape))
    return apply("lt", places, cast(gap, places.dtype))


def expanded_by_one(packed: Node, flags: Node, axis: int) -> Node:
    """The dense form of any value, for such rows. Its gradient needs no scatter of pairs."""
    places = leaves.positions(length := flags.shape[axis], axis, len(flags.shape))
    before, after = (gathers.at_positions(packed, axis, x) for x in (places, apply("sub", places, 1)))
    return where(_is_before_gap(flags, axis, length), before, after)
