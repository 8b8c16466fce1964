"""What a lazy reduction remembers of itself, so that `distributed.all_reduce` can finish it across ranks."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from lazyops._errors import ShapeError
from lazyops._graph import Node


class Reduction(NamedTuple):
    """`name` is the method's, except that a `max` or `min` whose winners share the gradient is an `amax`."""

    name: str
    source: Node
    axes: list[int]
    keepdim: bool
    arguments: tuple[Any, ...]

    def may_be_a_short_shard(self) -> bool:
        """Whether the other ranks may have the elements that it lacks."""
        least = self.arguments[0] if self.name == "topk" else 1
        is_short = any(self.source.shape[axis] < least for axis in self.axes)
        return is_short and torch.distributed.is_available() and torch.distributed.is_initialized()


class ShortShard:
    """Stands for a lazy reduction over too few elements. It is of use to `all_reduce` alone."""

    def __init__(self, origin: tuple[Reduction, int], error: ShapeError) -> None:
        self._origin, self._message = origin, f"{error}. Only lazyops.distributed.all_reduce can finish it."

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else ShapeError(self._message)
