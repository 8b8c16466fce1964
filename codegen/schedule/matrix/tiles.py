"""The shape of a matrix kernel's tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from codegen.program import CHUNK, HELD_WIDTH, next_power_of_two, round_up

MAX_COLUMNS = 128
# What a program may use, by compute capability.
SHARED_BYTES = {80: 160 * 1024, 90: 224 * 1024}
LEAST_SHARED_BYTES = 96 * 1024


class Tile(NamedTuple):
    rows: int
    terms: int
    warps: int
    stages: int
    registers: int | None = None


# Each list starts with the fastest on an H200, and goes on to those that need less shared memory.
NARROW = [Tile(128, 64, 4, 2)]
HELD = [Tile(256, 64, 8, 2), Tile(128, 64, 4, 2)]
STREAMED = [Tile(128, 128, 8, 3), Tile(128, 64, 4, 3)]
WITH_COLUMNS = [Tile(64, 64, 4, 2)]
WITH_WIDE_COLUMNS = [Tile(128, 64, 8, 2), Tile(128, 32, 8, 2)]
SMALL = [Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 1)]


def padded_width(width: int) -> int:
    return max(next_power_of_two(width), 16) if width <= HELD_WIDTH else round_up(width, CHUNK)


def column_block(columns: int) -> int:
    return min(padded_width(columns), MAX_COLUMNS)


def choose(
    rows: int, widths: Sequence[int], tables: Sequence[int], min_terms: int, capability: int
) -> Tile | None:
    """`widths` are the lengths of the inner products, and `tables` the columns of the outer ones."""
    padded = list(map(padded_width, widths))
    held = sum(width for width in padded if width <= HELD_WIDTH)
    streamed, columns = sum(width > HELD_WIDTH for width in padded), sum(map(column_block, tables))
    if columns:
        preferred = WITH_COLUMNS if columns <= 64 and held <= 64 and not streamed else WITH_WIDE_COLUMNS
    elif len(widths) > 1:
        preferred = []
    else:
        preferred = STREAMED if streamed else NARROW if held <= 64 else HELD
    for tile in (*preferred, *SMALL):
        block = min(tile.rows, max(next_power_of_two(rows), 64))
        # Two halves for each element of an inner product, three for a table's, and room to change layouts.
        step = 4 * held * tile.terms + 4 * CHUNK * streamed * (block + tile.terms) + 6 * columns * tile.terms
        needed = 4 * held * block + step * tile.stages + 4 * block * min(tile.terms, 64) * (not held)
        if needed <= SHARED_BYTES.get(capability, LEAST_SHARED_BYTES) and tile.terms >= min_terms:
            return tile._replace(rows=block, warps=min(tile.warps, block // 16))
    return None
