"""Random numbers as formulas of a seed and a position, so that every kernel that needs one finds the same.

Each row has a key, and so has each column, which is a position on the last axis. Keys are a seeded
permutation of the 32-bit integers, so no two rows share one. An element's bits are a cheap mix of its two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

import torch

from lazyops._capture import draws
from lazyops._codegen.vocabulary import dtypes
from lazyops._compat import torch_internals
from lazyops._graph import Node, Shape, device_of, leaves, views
from lazyops._graph.elementwise import apply, cast, narrowed, where

_INT32 = torch.iinfo(torch.int32)
# Two for the rows and two for the columns.
_SEED_WORDS = 4


class Seed(NamedTuple):
    tensor: torch.Tensor
    # Draws the next one from the same generator.
    draw: Callable[[], torch.Tensor]


# Where it is set, it collects the seeds, so that a fused call can be repeated with new ones.
seeds: ContextVar[list[Seed] | None] = ContextVar("lazyops_seeds", default=None)


class Source(NamedTuple):
    """Where the numbers of one call come from."""

    shape: Shape
    device: torch.device
    generator: torch.Generator | None = None


def _drawn(
    draw: Callable[..., torch.Tensor], given: torch.Generator | None, device: torch.device
) -> torch.Tensor:
    traced = draws.current.get()
    generator = given or (traced and traced.generator(device))
    return draw() if generator is None else draw(generator=generator)


def _seed(source: Source) -> Node:
    """It stays on its device. So the host does not wait, and CUDA graphs and vmap treat it as any draw."""
    draw = functools.partial(
        torch.randint, _INT32.min, _INT32.max, (_SEED_WORDS,), dtype=torch.int32, device=source.device
    )
    draw = functools.partial(_drawn, draw, source.generator, source.device)
    with torch_internals.without_torch_functions():
        seed = Seed(draw(), draw)
        if (drawn := seeds.get()) is not None:
            drawn.append(seed)
        return leaves.from_tensor(seed.tensor)


def _keys(shape: Shape, axes: list[int], first: Node, second: Node) -> Node:
    """One for each position on these axes."""
    dtype = torch.int32 if math.prod(shape[axis] for axis in axes) <= _INT32.max else torch.int64
    places = [cast(leaves.positions(shape[axis], axis, len(shape)), dtype) for axis in axes]
    index = places[0] if axes else leaves.constant(0, dtype)
    for axis, place in zip(axes[1:], places[1:], strict=True):
        index = apply("add", apply("mul", index, cast(leaves.size(shape[axis]), dtype)), place)
    keys = apply("mix_bits", cast(index, torch.int32), first)
    if dtype is torch.int64:
        keys = apply("mix_bits", keys, cast(_shifted(index, 32), torch.int32))
    return apply("mix_bits", apply("mix_bits", keys, second), first)


def _shifted(bits: Node, distance: int) -> Node:
    return apply("bitwise_right_shift", bits, leaves.constant(distance, bits.dtype))


def _sides(source: Source) -> tuple[Node, Node]:
    """The keys of the rows, and of the columns."""
    shape, seed = source.shape, _seed(source)
    words = [views.subscript(seed, [word]) for word in range(_SEED_WORDS)]
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    return _keys(shape, axes[:-1], *words[:2]), _keys(shape, axes[-1:], *words[2:])


def _bits(source: Source) -> Node:
    """Uniform int32."""
    return views.broadcast_to(apply("mix_bits", *_sides(source)), source.shape)


def _ranks(source: Source) -> Node:
    """Uniform int32 in two instructions, by multiplicative hashing with an odd factor for each row.

    Their low bits are poor, so they serve only to be compared.
    """
    rows, columns = _sides(source)
    one = leaves.constant(1, torch.int32)
    factors = apply("or", apply("mix_bits", rows, one), one)
    return views.broadcast_to(apply("mul", apply("xor", rows, columns), factors), source.shape)


def _fraction(source: Source, digits: int, dtype: torch.dtype) -> Node:
    """A multiple of 2**-digits in [0, 1), but for the rounding to `dtype`."""
    taken = min(digits, 31)
    high = apply("and", _shifted(_bits(source), 32 - taken), leaves.constant(2**taken - 1, torch.int32))
    value = cast(high, dtype)
    if digits > taken:
        value = apply("add", value, _fraction(source, digits - taken, dtype))
    return apply("mul", value, leaves.constant(2.0**-taken, dtype))


def _digits(dtype: torch.dtype) -> int:
    return 1 - int(math.log2(torch.finfo(dtype).eps))


def uniform(source: Source, dtype: torch.dtype) -> Node:
    """In [0, 1), and exact in its dtype."""
    return narrowed(_fraction(source, _digits(dtype), dtypes.computed_in(dtype)), dtype)


def exponential(source: Source, dtype: torch.dtype) -> Node:
    """Positive and finite, in float32 at least."""
    dtype = dtypes.computed_in(dtype)
    digits = max(_digits(dtype), 31)  # for the tail
    above_zero = apply("add", _fraction(source, digits, dtype), leaves.constant(2.0 ** -(digits + 1), dtype))
    below_one = apply("minimum", above_zero, leaves.constant(1 - torch.finfo(dtype).eps / 2, dtype))
    return apply("neg", apply("log", below_one))


def normal(source: Source, dtype: torch.dtype) -> Node:
    """By the Box-Muller transform."""
    wide = dtypes.computed_in(dtype)
    radius = apply("sqrt", apply("mul", exponential(source, wide), leaves.constant(2, wide)))
    angle = apply("mul", uniform(source, wide), leaves.constant(2 * math.pi, wide))
    return cast(apply("mul", radius, apply("cos", angle)), dtype)


def bernoulli(source: Source, p: Node | float) -> Node:
    """True with probability `p`."""
    if isinstance(p, Node):
        dtype = dtypes.computed_in(p.dtype)
        return apply("lt", uniform(source, dtype), cast(p, dtype))
    # No threshold is above all ranks, so a certainty is spelled apart.
    threshold = min(round(p * 2**32) + _INT32.min, _INT32.max)
    is_below = apply("lt", _ranks(source), leaves.scalar(threshold, torch.int32))
    return apply("or", is_below, True) if p == 1 else is_below


def dropout(x: Node, p: float) -> Node:
    """A product, so that a NaN stays, as in torch, and `x` stays a factor of any sum that follows."""
    scale = leaves.scalar(1 / (1 - p) if p < 1 else 0, x.dtype)
    is_kept = bernoulli(Source(x.shape, device_of(x)), 1 - p)
    return apply("mul", x, where(is_kept, scale, leaves.constant(0, x.dtype)))
