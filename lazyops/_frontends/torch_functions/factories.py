"""Tensors that are made from nothing, as formulas with no storage."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyops._compat import torch_internals
from lazyops._errors import Unsupported
from lazyops._frontends.methods.views import integers
from lazyops._frontends.torch_functions import draws
from lazyops._graph import Node, leaves, sampling, shaping, views
from lazyops._graph.elementwise import apply, cast, masked_fill, result_dtype
from lazyops._selections import listings, selecting


def _placed(node: Node, dtype: torch.dtype, device: Any = None, **options: Any) -> Node:
    """Without a device, the node joins that of the formula that it enters."""
    if any(value not in (None, False, torch.strided, torch.preserve_format) for value in options.values()):
        raise Unsupported("it needs memory of its own")
    leaves.supported(dtype, node.shape)
    return cast(node, dtype) if device is None else leaves.pinned(cast(node, dtype), device)


def with_default_device(options: dict[str, Any]) -> dict[str, Any]:
    """To be called while torch's function modes are on, as the default device is one of them."""
    device = torch_internals.default_device() if options.get("device") is None else None
    return options if device is None or device.type == "cpu" else {**options, "device": device}


def _number(value: Any) -> Any:
    if not isinstance(value, int | float | complex):
        raise Unsupported("it needs Python numbers")
    return value


def _full(size: Sequence[int], fill_value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Node:
    dtype = dtype or result_dtype([_number(fill_value)])
    leaves.supported(dtype, tuple(size))
    if min(size, default=0) < 0:
        raise Unsupported("a size is negative")
    value = masked_fill(leaves.constant(0, dtype), True, _number(fill_value))
    return _placed(views.expand(value, size), dtype, **options)


def _filled(value: int) -> Callable[..., Node]:
    def filled(*sizes: Any, size: Any = None, dtype: torch.dtype | None = None, **options: Any) -> Node:
        dtype, shape = dtype or torch.get_default_dtype(), integers(sizes) if size is None else size
        return _placed(leaves.filled(shape, value, dtype), dtype, **options)

    return filled


def _like(factory: Callable[..., Node], takes_shape: bool) -> Callable[..., Node]:
    def like(input: Any, *args: Any, dtype: Any = None, device: Any = None, **options: Any) -> Node:
        args = (tuple(input.shape), *args) if takes_shape else args
        device = input._node.device if device is None else device
        return factory(*args, dtype=dtype or input.dtype, device=device, **options)

    return like


def _arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, **options: Any) -> Node:
    start, end, step = map(_number, (0, start, step) if end is None else (start, end, step))
    is_integer = all(isinstance(each, int) for each in (start, end, step))
    dtype = dtype or (torch.int64 if is_integer else torch.get_default_dtype())
    if dtype is torch.bool or dtype.is_complex:
        raise Unsupported("a range needs numbers")
    if not step or not 0 <= (end - start) / step < math.inf or not (is_integer or dtype.is_floating_point):
        raise Unsupported("its bounds do not give a range")
    node = leaves.iota(len(range(start, end, step)) if is_integer else math.ceil((end - start) / step))
    if (start, step) != (0, 1):
        node = apply("add", apply("mul", node if is_integer else cast(node, torch.float64), step), start)
    return _placed(node, dtype, **options)


def _eye(n: int, m: int | None = None, *, dtype: torch.dtype | None = None, **options: Any) -> Node:
    sizes = [operator.index(size) for size in (n, n if m is None else m)]
    if min(sizes) < 0:
        raise Unsupported("a size is negative")
    rows, columns = (leaves.narrow_positions(size, axis, 2) for axis, size in enumerate(sizes))
    return _placed(apply("eq", rows, columns), dtype or torch.get_default_dtype(), **options)


def _triangle(is_upper: bool) -> Callable[..., Node]:
    def indices(row: int, col: int, offset: int = 0, *, dtype: Any = None, **options: Any) -> Node:
        rows, columns, dtype = operator.index(row), operator.index(col), dtype or torch.int64
        if min(rows, columns) < 0 or dtype not in (torch.int32, torch.int64):
            raise Unsupported("it needs sizes, and an integer dtype of 32 bits or more")
        if rows * columns <= listings.limits().small_mask:
            raise Unsupported("torch is quicker")
        device = _placed(leaves.iota(0), dtype, **options).device
        both = selecting.triangle(rows, columns, operator.index(offset), is_upper, device)
        return cast(shaping.stack(both, 0), dtype)

    return indices


def _random(sampler: draws.Sampler) -> Callable[..., Node]:
    def random(*sizes: Any, size: Any = None, **options: Any) -> Node:
        return draws.drawn(sampler, integers(sizes) if size is None else size, **options)

    return random


_FILLING = {"zeros": _filled(0), "empty": _filled(0), "ones": _filled(1), "full": _full}
_RANDOM = {"rand": _random(sampling.uniform), "randn": _random(sampling.normal)}
ON_THE_DEFAULT_DEVICE: dict[str, Callable[..., Node]] = {
    "arange": _arange,
    "eye": _eye,
    "tril_indices": _triangle(is_upper=False),
    "triu_indices": _triangle(is_upper=True),
    **_FILLING,
    **_RANDOM,
}
FACTORIES: dict[str, Callable[..., Node]] = {
    **ON_THE_DEFAULT_DEVICE,
    **{f"{name}_like": _like(factory, takes_shape=True) for name, factory in (_FILLING | _RANDOM).items()},
    **{f"new_{name}": _like(factory, takes_shape=False) for name, factory in _FILLING.items()},
}
