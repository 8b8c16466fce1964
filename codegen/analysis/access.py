"""How a task moves through memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from ..ir import Expr, Load, Var
from . import affine


def strides_of(access: Load, roughly: bool = False) -> dict[Var, int]:
    """Elements moved for a step of each variable. Gathered coordinates are left out."""
    strides: Counter[Var] = Counter()
    for index, stride in zip(access.args, access.buffer.strides, strict=True):
        for variable, factor in (affine.steps(index, roughly) or {}).items():
            strides[variable] += factor * stride
    return {variable: stride for variable, stride in strides.items() if stride}


def overlaps(access: Load) -> bool:
    """Whether it reads each element more than twice on average, as one of windows does."""
    strides = strides_of(access, roughly=True)
    reach = 1 + sum(abs(stride) * (variable.extent - 1) for variable, stride in strides.items())
    return math.prod(variable.extent for variable in strides) > 2 * reach


def loads_in(nodes: Iterable[Expr]) -> list[Load]:
    return [node for node in nodes if isinstance(node, Load)]


def reads_pairs(body: Iterable[Expr], rows: Var, over: Var) -> bool:
    """Whether these values of a loop read memory for each pair.

    A table looked up by value does not count: no layout would coalesce it.
    """
    return any(
        rows in load.free and strides_of(load, roughly=True).keys() & {rows, over} for load in loads_in(body)
    )


def traffic(accesses: Iterable[Load], candidates: list[Var]) -> Counter[Var]:
    """How much of the memory traffic would be coalesced by giving each variable to adjacent lanes.

    An access counts by its number of variables, not by their lengths, so that new lengths keep the tile.
    """
    weights: Counter[Var] = Counter()
    for access in accesses:
        strides = strides_of(access, roughly=True)
        moving = [variable for variable in candidates if variable in strides]
        if moving:
            weights[min(moving, key=lambda variable: abs(strides[variable]))] += 16 ** len(access.free)
    return weights
