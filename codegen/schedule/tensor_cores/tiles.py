"""The shape of a matrix kernel's tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir.kernels import CHUNK, HELD_WIDTH
from ...ir.sizes import next_power_of_two, round_up
from ..architectures import Architecture

MAX_COLUMNS = 128
# A formula with more operations on each pair than this needs the registers that a large tile would take.
LIGHT_FORMULA = 8
HEAVY_FORMULA = 16
# What may stay in registers for the whole loop, where the operands of a step need the rest.
MAX_KEPT_REGISTERS = 192
# Triton gives each of an outer sum's six products tensor memory of its own, beside the inner ones.
TENSOR_MEMORY_PER_COLUMN = 8


class Tile(NamedTuple):
    rows: int
    terms: int
    warps: int
    stages: int
    registers: int | None = None
    columns: int = MAX_COLUMNS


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


class Tiles(NamedTuple):
    """Each list starts with the preferred tile, and goes on to those that need less."""

    narrow: Sequence[Tile]
    streamed: Sequence[Tile]
    with_columns: Sequence[Tile]
    with_wide_columns: Sequence[Tile]
    small: Sequence[Tile]


_SQUARE = Tile(64, 64, 4, 2)
_SMALL = [Tile(64, 32, 4, 2), Tile(64, 32, 4, 1)]
_SMALLEST = [Tile(64, 16, 4, 2), Tile(64, 16, 4, 1, columns=64)]
# The fastest on an H200. The cap of 168 registers lets three programs share a processor, and saves 9%.
HOPPER = Tiles(
    narrow=[Tile(128, 64, 4, 2, registers=168)],
    streamed=[Tile(128, 128, 8, 3), Tile(128, 64, 8, 3)],
    with_columns=[_SQUARE],
    with_wide_columns=[Tile(128, 64, 8, 2), Tile(128, 32, 8, 2)],
    small=_SMALL,
)
# The others are the largest that compile with little or no spill.
OPERANDS_IN_REGISTERS = Tiles([Tile(128, 32, 4, 2)], [Tile(128, 64, 8, 3)], [], [], _SMALL + _SMALLEST)
TENSOR_MEMORY = OPERANDS_IN_REGISTERS._replace(narrow=[Tile(128, 64, 4, 2)])


def padded_width(width: int) -> int:
    return max(next_power_of_two(width), 16) if width <= HELD_WIDTH else round_up(width, CHUNK)


def column_block(columns: int) -> int:
    return min(padded_width(columns), MAX_COLUMNS)


def _preferred(demand: Demand, tiles: Tiles, held: int, streamed: int) -> Sequence[Tile]:
    is_light = demand.operations <= LIGHT_FORMULA and len(demand.widths) == 1
    if demand.copies < 32:
        return []
    if demand.columns and (held > 128 or streamed):
        return [*tiles.with_wide_columns, *tiles.with_columns]
    if demand.columns:
        is_crowded = demand.operations > HEAVY_FORMULA or sum(map(column_block, demand.tables)) > 64
        return [] if is_crowded else tiles.with_columns
    if streamed:
        return [*(each for each in tiles.streamed if is_light or each.terms <= 64), _SQUARE]
    return [*(tiles.narrow if is_light and held <= 64 and not demand.transfers else []), _SQUARE]


def _most_columns(architecture: Architecture, held: int) -> int:
    if architecture.tensor_memory_columns:
        return architecture.tensor_memory_columns // TENSOR_MEMORY_PER_COLUMN
    # A thread has a register for each column's sum and product, and one for two held coordinates.
    is_roomy = architecture.reads_shared_operands or held // 2 + MAX_COLUMNS <= MAX_KEPT_REGISTERS
    return MAX_COLUMNS if is_roomy else MAX_COLUMNS // 2


def fitting(demand: Demand, architecture: Architecture) -> Iterator[Tile]:
    """First the preferred one, and then those that need less. One may come twice."""
    padded = list(map(padded_width, demand.widths))
    held = sum(width for width in padded if width <= HELD_WIDTH)
    streamed = sum(width > HELD_WIDTH for width in padded)
    tiles = HOPPER if architecture.reads_shared_operands else OPERANDS_IN_REGISTERS
    tiles = TENSOR_MEMORY if architecture.tensor_memory_columns else tiles
    for tile in (*_preferred(demand, tiles, held, streamed), *tiles.small):
        rows = min(tile.rows, max(next_power_of_two(demand.rows), 64))
        warps = min(tile.warps, rows // 16)
        block = min(tile.columns, _most_columns(architecture, held), column_block(demand.columns))
        # With a term for each thread, Triton would move the products out of the tensor cores' layout,
        # and take 15 times as long.
        tile = tile._replace(rows=rows, warps=warps, terms=min(tile.terms, 16 * warps), columns=block)
        # Two pieces for each element of an inner product, and three for a table's.
        step = tile.terms * (4 * held + 6 * block * len(demand.tables))
        step += 4 * CHUNK * streamed * (rows + tile.terms)
        needed = 4 * held * rows + step * tile.stages + 4 * rows * tile.terms * demand.transfers
        if needed <= architecture.shared_bytes and tile.terms <= demand.max_terms:
            yield tile
