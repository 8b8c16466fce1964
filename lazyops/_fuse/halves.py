"""Where a fused function rounds its float16 and bfloat16 values, so that none changes by being looked at.

A value that could be stored is rounded whenever it is read, as if it had been. Pairs stay in float32 from one
operation to the next, which tensor cores need, but for where they may meet their own stored extremes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lazyops._fuse import routes
from lazyops._fuse.deferred import Deferred, root_of
from lazyops._graph import Node

_SUBTRACTIONS = {"sub", "sub_", "subtract", "subtract_", "rsub", "__sub__", "__rsub__", "__isub__"}


def is_read_rounded(value: Tensor, name: str, args: Sequence[Any], is_small: Callable[[Node], bool]) -> bool:
    """Comparisons round their operands by themselves."""
    root = root_of(value)
    if not (isinstance(value, Deferred) and isinstance(root, Deferred)) or routes.may_view(name, args):
        return False
    takes_gaps = name in _SUBTRACTIONS and all(isinstance(each, Tensor) for each in args[:2])
    return takes_gaps or name in routes.CONVERSIONS or is_small(value.node) or is_small(root.node)
