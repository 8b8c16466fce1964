"""Integers in the order of any values, which can be cut into digits or compared atomically."""

from __future__ import annotations

from typing import NamedTuple

import torch

from lazyops._graph import Node, leaves
from lazyops._graph.elementwise import apply, cast, isnan, rounded, where, widened


class Bits(NamedTuple):
    """A key fits in a signed integer of `high` bits, of which the `low` last are zeros."""

    high: int
    low: int = 0
    # So many leading bits tell NaN from every number.
    of_nan: int = 0


_OF_FLOATS = {
    torch.float64: Bits(64, 0, 13),
    torch.float32: Bits(32, 0, 10),
    torch.float16: Bits(32, 13, 10),
    torch.bfloat16: Bits(32, 16, 10),
}


def bits_of(dtype: torch.dtype) -> Bits:
    return _OF_FLOATS.get(dtype) or Bits(8 * dtype.itemsize + (dtype is torch.uint8))


def with_number(op: str, key: Node, number: int) -> Node:
    return apply(op, key, leaves.constant(number, key.dtype))


def of(values: Node) -> Node:
    """Both zeros have one key, and every NaN has the largest."""
    high, low, _ = bits_of(values.dtype)
    dtype = torch.int64 if high > 32 else torch.int32
    if not values.dtype.is_floating_point:
        return cast(values, dtype)
    values, largest = widened(rounded(values)), torch.iinfo(dtype).max
    bits = Node("map", f"f{high}_to_bits", values.shape, dtype, (values,))
    key = where(with_number("lt", bits, 0), apply("neg", with_number("and", bits, largest)), bits)
    return where(isnan(values), leaves.constant(largest >> low << low, dtype), key)


def value_of(key: Node, dtype: torch.dtype) -> Node:
    if not dtype.is_floating_point:
        return cast(key, dtype)
    own = torch.float64 if dtype is torch.float64 else torch.float32
    size = Node("map", f"bits_to_f{8 * own.itemsize}", key.shape, own, (apply("abs", key),))
    return cast(where(with_number("lt", key, 0), apply("neg", size), size), dtype)
