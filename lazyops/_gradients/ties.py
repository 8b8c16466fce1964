"""The winners of an `amax` or `amin`, who share its gradient. Everything here keeps the reduced axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import dtypes
from lazyops._gradients.cotangent import summed_where
from lazyops._graph import Node, gathers, leaves, reductions, views
from lazyops._graph.elementwise import apply, cast, power, truth


class SoleWinner(NamedTuple):
    """The value and the mask are meaningless where `tied` holds."""

    tied: Node
    value: Node
    mask: Node


def sole_winner(name: str, source: Node, axes: Sequence[int]) -> SoleWinner:
    """Find the best slice along the first axis, then look inside that slice alone."""
    tied, mask = truth(False), truth(True)
    for position, axis in enumerate(axes):
        per_slice = reductions.nested(name, source, axes[position + 1 :], source.dtype)
        here = reductions.reduce(f"sole_arg{name}", per_slice, axis, torch.int64)
        here = views.with_axes(here, axes[position:])
        is_here = apply("eq", leaves.positions(source.shape[axis], axis, len(source.shape)), here)
        tied, mask = apply("or", tied, apply("lt", here, 0)), apply("and", mask, is_here)
        source = gathers.at_positions(source, axis, here)
    return SoleWinner(tied, source, mask)


def shares(source: Node, best: Node, axes: Sequence[int], tied: Node) -> tuple[Node, Node]:
    """Which elements tie for the best, and each winner's part of the gradient."""
    tying = apply("and", apply("eq", source, best), tied)
    count = cast(tying, dtypes.computed_in(source.dtype))
    for axis in reversed(axes):
        count = summed_where(count, axis, tied)
    return tying, power(apply("maximum", count, 1), -1)
