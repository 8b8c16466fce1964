"""The shape of a matrix kernel's tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...program import CHUNK, HELD_WIDTH, next_power_of_two, round_up

MAX_COLUMNS = 128
# A formula with more operations on each pair than this needs the registers that a large tile would take.
LIGHT_FORMULA = 8
HEAVY_FORMULA = 16


class Tile(NamedTuple):
    rows: int
    terms: int
    warps: int
    stages: int
    registers: int | None = None


class Demand(NamedTuple):
    rows: int
    max_terms: int
    # The lengths of the inner products, and the columns of the outer ones that have tables of their own.
    widths: Sequence[int]
    tables: Sequence[int]
    columns: int
    operations: int
    # How many values are read or stored for each pair. They pass through shared memory.
    transfers: int
    # How many pairs a thread should take at most.
    copies: int


# Each list starts with the fastest on an H200, and goes on to those that need less shared memory.
NARROW = [Tile(128, 64, 4, 2, registers=168)]
STREAMED = [Tile(128, 128, 8, 3), Tile(128, 64, 8, 3)]
WITH_WIDE_COLUMNS = [Tile(128, 64, 8, 2), Tile(128, 32, 8, 2)]
SMALL = [Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 1)]


def padded_width(width: int) -> int:
    return max(next_power_of_two(width), 16) if width <= HELD_WIDTH else round_up(width, CHUNK)


def column_block(columns: int) -> int:
    return min(padded_width(columns), MAX_COLUMNS)


def choose(demand: Demand, shared_bytes: int) -> Tile | None:
    padded = list(map(padded_width, demand.widths))
    held = sum(width for width in padded if width <= HELD_WIDTH)
    streamed, columns = sum(width > HELD_WIDTH for width in padded), sum(map(column_block, demand.tables))
    is_light = demand.operations <= LIGHT_FORMULA and len(padded) == 1
    if demand.columns:
        is_crowded = demand.operations > HEAVY_FORMULA or columns > 64
        preferred = WITH_WIDE_COLUMNS if held > 128 or streamed else []
        preferred = SMALL[1:] if is_crowded and not preferred else preferred
    elif streamed:
        preferred = STREAMED[not is_light :]
    else:
        preferred = NARROW if is_light and held <= 64 and not demand.transfers else []
    for tile in (*preferred, *SMALL) if demand.copies >= 32 else SMALL[1:]:
        rows = min(tile.rows, max(next_power_of_two(demand.rows), 64))
        warps = min(tile.warps, rows // 16)
        # With a term for each thread, Triton would move the products out of the tensor cores' layout.
        tile = tile._replace(rows=rows, warps=warps, terms=min(tile.terms, 16 * warps))
        # Two halves for each element of an inner product, and three for a table's.
        step = tile.terms * (4 * held + 6 * columns) + 4 * CHUNK * streamed * (rows + tile.terms)
        needed = 4 * held * rows + step * tile.stages + 4 * rows * tile.terms * demand.transfers
        if needed <= shared_bytes and tile.terms <= demand.max_terms:
            return tile
    return None
