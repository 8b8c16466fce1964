"""torch's functions that select by a mask, or take each pair of points once."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from lazyops._errors import DTypeError, SettingError, ShapeError, Unsupported
from lazyops._frontends.torch_functions import general
from lazyops._frontends.torch_functions.general import Lazy, broadcast_tensors
from lazyops._graph import Node, gathers, shaping
from lazyops._graph.elementwise import describe
from lazyops._selections import selecting


def masked_select(x: Lazy, mask: Lazy) -> Lazy:
    if mask.dtype is not torch.bool:
        raise DTypeError(f"masked_select: the mask must be bool, but is {describe([mask._node])}")
    x, mask = broadcast_tensors(x, mask)
    return x[mask, ...]


def _each_pair(points: Node, offset: int) -> list[Node]:
    return selecting.triangle(points.shape[0], points.shape[0], offset, True, points.device)


def _pdist(x: Lazy, p: float = 2.0) -> Lazy:
    if x.ndim != 2:
        raise ShapeError(f"pdist: it needs a matrix of points, but got shape {tuple(x.shape)}")
    if not x.dtype.is_floating_point:
        raise DTypeError(f"pdist needs floats, but got {describe([x._node])}")
    if p < 0:
        raise SettingError(f"pdist: p must not be negative, but is {p}")
    distances = general.LAZY["cdist"](x, x, p, "donot_use_mm_for_euclid_dist")._node
    return x._wrap(gathers.by_indices(distances, dict(enumerate(_each_pair(x._node, 1))), "clamp"))


def _combinations(x: Lazy, r: int = 2, with_replacement: bool = False) -> Lazy:
    if x.ndim != 1:
        raise ShapeError(f"combinations: it needs a vector, but got shape {tuple(x.shape)}")
    if operator.index(r) != 2:
        raise Unsupported("only pairs are lazy")
    indices = _each_pair(x._node, 0 if with_replacement else 1)
    return x._wrap(shaping.stack([gathers.by_indices(x._node, {0: each}, "clamp") for each in indices], 1))


LAZY: dict[str, Callable[..., Any]] = {
    "masked_select": masked_select,
    "pdist": _pdist,
    "combinations": _combinations,
}
