"""Arithmetic on lengths and strides."""

import math
from collections.abc import Sequence


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between a tensor's first and last, inclusive."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def stored_elements(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Overlapping elements count once."""
    return min(math.prod(shape), span(shape, strides))
