"""The winners of an `amax` or `amin`, who share its gradient. Everything here keeps the reduced axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lazyops._codegen import dtypes
from lazyops._codegen.elementwise import is_expanded_power
from lazyops._codegen.formula import SHORT_AXIS
from lazyops._gradients.cotangent import summed_where
from lazyops._graph import Node, gathers, leaves, reductions, views, walk
from lazyops._graph.elementwise import TO_FLOAT, apply, cast, detached, power, truth, widened

# The last bits of a long sum depend on its schedule, and on a CPU those of torch's special functions on an
# element's place in its block. Once a row is known to have a tie, such values tie within this many ulp.
TIE_ULPS = 64
_SPECIAL_FUNCTIONS = (TO_FLOAT | {"pow"}) - {"div", "sqrt", "norm_root", "copysign", "rounded_sub"}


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
    tying = apply("and", _equal(source, best), tied)
    count = cast(tying, dtypes.computed_in(source.dtype))
    for axis in reversed(axes):
        count = summed_where(count, axis, tied)
    return tying, power(apply("maximum", count, 1), -1)


def _equal(values: Node, best: Node) -> Node:
    same = apply("eq", values, best)
    if all(map(_has_fixed_bits, walk([values]))):
        return same
    values, best = widened(detached(values)), widened(detached(best))
    tolerance = apply("mul", apply("abs", best), TIE_ULPS * torch.finfo(best.dtype).eps)
    return apply("or", same, apply("lt", apply("abs", apply("sub", values, best)), tolerance))


def _has_fixed_bits(node: Node) -> bool:
    if not node.dtype.is_floating_point:
        return True
    if node.kind == "map":
        if node.attr == "pow" and node.operands[1].kind == "constant":
            return is_expanded_power(float(node.operands[1].attr))
        return node.attr not in _SPECIAL_FUNCTIONS
    if node.kind == "reduce" and node.attr[0] in ("sum", "prod"):
        return bool(node.operands[0].shape[node.attr[1]] <= SHORT_AXIS)
    if node.kind == "scan":
        return node.attr[0] in ("max", "min")
    return node.kind != "reduce" or node.attr[0] != "sumexp"
