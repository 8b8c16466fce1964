"""A `nonzero` as rows of flags, with the coordinates of each."""

from __future__ import annotations

import math

import torch

from lazyops._graph import Node, leaves, rearrangements
from lazyops._graph.elementwise import cast

# Each row has a count. So trailing axes are merged until rows are this long, and not far more than the data.
MIN_ROW = 128
SPARE_ROWS = 2**20


def with_coordinates(nonzero: Node, data_elements: int) -> Node:
    flags = nonzero.operands[0]
    shape, kept = flags.shape, len(flags.shape) - 1
    while kept and (
        math.prod(shape[kept:]) < MIN_ROW or math.prod(shape[:kept]) > data_elements + SPARE_ROWS
    ):
        kept -= 1
    coordinates = [leaves.positions(length, axis, kept + 1) for axis, length in enumerate(shape[:kept])]
    merged = [length for length in shape[kept:] if length > 1]
    digits = iter(rearrangements.digits(merged or [1], kept, kept + 1))
    coordinates += [next(digits) if size > 1 else leaves.constant(0, torch.int64) for size in shape[kept:]]
    if kept + 1 < len(shape):
        flags = rearrangements.reshaped(flags, (*shape[:kept], math.prod(shape[kept:])))
    operands = (flags, *(cast(each, torch.int64) for each in coordinates))
    return Node("nonzero", None, nonzero.shape, nonzero.dtype, operands)
