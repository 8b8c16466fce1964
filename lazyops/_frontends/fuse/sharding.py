"""FSDP watches the gradients of a layer's inputs and outputs, only to learn when to gather and to free.

Pairs among them, such as attention's weights or a bias that goes from layer to layer, need not be stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lazyops._compat import torch_internals
from lazyops._frontends.fuse.deferred import Deferred, Function
from lazyops._frontends.fuse.inputs import Leaf
from lazyops._frontends.fuse.values import Values
from lazyops._graph import walk


def watches_pairs(values: Values, function: Any, args: Sequence[Any]) -> bool:
    """Whether the hook or the custom function is one of those, and is given pairs."""
    return torch_internals.is_of_fsdp(function) and values.has_pairs(args)


def around_pairs(values: Values, apply: Function, args: Sequence[Any]) -> tuple[Any, ...]:
    """The function gives back the tensors that follow its first argument. The pairs among them skip it."""
    group, *tensors = args
    skips = [values.has_pairs(each) for each in tensors]
    others = [each for each, flag in zip(tensors, skips, strict=True) if not flag]
    results = iter(apply(group, *others) if others else ())
    for each, flag in zip(tensors, skips, strict=True):
        if flag:
            each.has_entered_a_shard = True
    return tuple(each if flag else next(results) for each, flag in zip(tensors, skips, strict=True))


def hook_beneath(values: Values, value: Deferred, hook: Function) -> None:
    """A formula has its own copies of freed parameters. So the hook is first due at what it reads."""
    if value.has_entered_a_shard:  # an earlier layer has made it
        return
    with torch_internals.without_torch_functions():
        leaves = [x for x in walk([values.node_of(value)]) if isinstance(x, Leaf) and x.data.requires_grad]
        if all(leaf.data.is_leaf for leaf in leaves):  # where a hook would outlast the step
            for leaf in leaves:
                leaf.take_copy()
        for tensor in (leaf.data for leaf in leaves if not leaf.data.is_leaf):
            Tensor.register_hook(tensor, hook)
