"""Arithmetic on lengths and strides."""

import math
from collections.abc import Iterable, Sequence

# A range takes no memory, so one that is longer than this says nothing of how much there is.
MAX_COUNTED_RANGE = 2**28
# Axes with more than so many times the elements of their longest are a table of pairs.
MAX_ROW_WIDTH = 64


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


def range_elements(lengths: Iterable[int], shapes: Iterable[Sequence[int]]) -> int:
    """Ranges stand for data, but for those that number the elements of several axes, as in a reshape."""
    merged = {
        math.prod(shape[start:stop])
        for shape in {tuple(size for size in each if size > 1) for each in shapes}
        for start in range(len(shape))
        for stop in range(start + 2, len(shape) + 1)
        if math.prod(shape[start:stop]) > MAX_ROW_WIDTH * max(shape[start:stop])
    }
    return sum(length for length in lengths if length not in merged and length <= MAX_COUNTED_RANGE)
