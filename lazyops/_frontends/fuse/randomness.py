"""Which random numbers of a fused function are formulas: those on pairs. The others are torch's own."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyops._frontends.fuse import layers, memory
from lazyops._frontends.fuse.deferred import Deferred, tensors_in
from lazyops._frontends.fuse.pairs import MAX_FEATURES
from lazyops._frontends.fuse.values import SIZE_FLOOR, SIZE_RATIO, Values
from lazyops._frontends.methods.views import integers
from lazyops._frontends.torch_functions import draws
from lazyops._graph import Node, walk

DROPOUTS = {"nn.dropout", "dropout", "dropout_"}
# An empty tensor of the shape of pairs is there to be filled, as by `uniform_`.
_EMPTY = {"empty", "new_empty"}
_OF_A_SIZE = {"rand", "randn", *_EMPTY}
NAMES = {*draws.LAZY, *draws.REDUCING, *draws.FILLS, *DROPOUTS, *_OF_A_SIZE, "empty_like"}

# From this size on, pairs are not worth storing, even where the inputs are large enough to allow it.
MIN_UNSTORED_ELEMENTS = 2**20


def draws_numbers(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if name not in DROPOUTS:
        return name in NAMES
    settings = dict(zip(("p", "training"), args[1:], strict=False)) | dict(kwargs)
    return settings.get("training", settings.get("train")) is not False and settings.get("p") not in (0,)


def is_on_pairs(values: Values, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if name in _EMPTY or name == "empty_like":
        dtype = kwargs.get("dtype") or getattr(args[0] if args else None, "dtype", None)
        if getattr(dtype, "is_complex", False):  # only a formula sees an assignment to its `real`
            return True
    if name in _OF_A_SIZE:
        shape = kwargs["size"] if "size" in kwargs else integers(args[name == "new_empty" :])
        if name in _EMPTY:
            return _declares_pairs(values, shape, ratio=1)
        like = torch.empty(0, dtype=kwargs.get("dtype"), device=kwargs.get("device") or "cpu")
        return _is_bulky(shape, like) and _declares_pairs(values, shape)
    return any(
        isinstance(each, Deferred) and _is_pairwise(values, each) for each in tensors_in((args, kwargs))
    )


def _is_pairwise(values: Values, value: Deferred) -> bool:
    node = value.node
    if node.numel <= values.features:
        return False
    if values.has_pairs(value):
        return True
    if values.is_large_formula(value) and all(each.kind != "input" for each in walk([node])):
        alike = [each for each in values.alive() if each.shape == node.shape]
        return values.has_pairs(alike) or (
            _is_bulky(node.shape, value) and _declares_pairs(values, node.shape)
        )
    if node.numel < MIN_UNSTORED_ELEMENTS:
        return False
    return node.numel > layers.OWN_ORDER * values.largest_input() or _is_softmax_of_product(node)


def _is_softmax_of_product(node: Node) -> bool:
    """As attention's weights are, however short the sequences are beside their features."""
    alike = walk([node], lambda x: [each for each in x.operands if each.numel == node.numel])
    return any(x.op == "exp" for x in alike) and any(x.kind == "reduce" for x in alike)


def _is_bulky(shape: Sequence[int], like: Tensor) -> bool:
    return math.prod(shape) * like.itemsize > memory.spare_bytes(like.device)


def _declares_pairs(values: Values, shape: Sequence[int], ratio: int = SIZE_RATIO) -> bool:
    """Whether a size that the code spells out is large, and pairs two axes of the data."""
    elements = math.prod(shape)
    if elements <= max(SIZE_FLOOR, ratio * values.largest_input()):
        return False
    data = [*tensors_in(values.arguments), *values.alive(), *values.inputs.leaves()]
    lengths = {size for each in data for size in each.shape if size > MAX_FEATURES}
    if sum(size in lengths for size in shape) < 2:
        return False
    values.declare(elements)
    return True
