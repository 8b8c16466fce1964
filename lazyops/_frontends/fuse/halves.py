"""Where a fused function rounds its float16 and bfloat16 values, so that none changes by being looked at.

A value that could be stored is rounded whenever it is read, as if it had been. Pairs stay in float32 from one
operation to the next, which tensor cores need, but for where they may meet their own rounded elements: in a
subtraction or a conversion, and in all that is made of them once an extreme or a slice has been taken.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lazyops._frontends import torch_functions
from lazyops._frontends.fuse import routes
from lazyops._frontends.fuse.deferred import Deferred, root_of, tensors_in
from lazyops._graph import Node

_SUBTRACTIONS = {"sub", "sub_", "subtract", "subtract_", "rsub", "__sub__", "__rsub__", "__isub__"}
_SELECTIONS = {
    "amax", "amin", "max", "min", "topk", "kthvalue", "gather", "take_along_dim", "index_select", "diag",
    "__getitem__",
}  # fmt: skip


def is_read_rounded(value: Tensor, name: str, args: Sequence[Any], is_small: Callable[[Node], bool]) -> bool:
    """Comparisons round their operands by themselves."""
    root = root_of(value)
    if not (isinstance(value, Deferred) and isinstance(root, Deferred)) or routes.may_view(name, args):
        return False
    if is_small(value.node) or is_small(root.node) or name in routes.CONVERSIONS:
        return True
    takes_gaps = name in _SUBTRACTIONS and all(isinstance(each, Tensor) for each in args[:2])
    return takes_gaps or (root.is_exact and not torch_functions.reduces(name, args, {}))


def pass_on(
    name: str, args: Sequence[Any], results: Sequence[Tensor], is_small: Callable[[Node], bool]
) -> None:
    """Mark the pairs that an operation has selected from, or has made of such pairs."""
    pairs = [x for x in map(root_of, tensors_in(args)) if isinstance(x, Deferred) and not is_small(x.node)]
    for result in results:
        if not isinstance(result, Deferred):
            continue
        if not is_small(result.node):
            result.is_exact |= any(each.is_exact for each in pairs)
        elif pairs and (name in _SELECTIONS or name in routes.VIEWS):
            pairs[0].is_exact = True
