"""What a step says beside its shape, dtype and operands. `formula.KINDS` has the record of each kind.

They are tuples, since every call hashes them. So those of two kinds may be equal, and a key needs the kind.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch

Record = TypeVar("Record")
# For an index out of range. "wrap" takes a negative one from the end and reports the rest, "strict" reports
# all, and "clamp" moves them into range.
Mode = Literal["wrap", "strict", "clamp"]


class Input(NamedTuple):
    strides: tuple[int, ...]
    # Whether the address is a multiple of 16.
    aligned: bool


class Coordinate(NamedTuple):
    """Where a view reads along one axis of its source: an offset, and its own axes with their steps."""

    offset: int
    terms: tuple[tuple[int, int], ...]


class Gather(NamedTuple):
    """Each axis of its source follows one of its own, or for None the next of the index operands."""

    follows: tuple[int | None, ...]
    mode: Mode


class Scatter(NamedTuple):
    """Each of its axes follows one of its terms', or the next index. It starts at zero."""

    follows: tuple[int | None, ...]
    action: Literal["add", "max"]
    mode: Mode = "clamp"


class Reduce(NamedTuple):
    """It drops the axis. Where a second operand is false, its value is unspecified and its loop skipped."""

    name: str
    axis: int


class RangedReduce(NamedTuple):
    """After the source come `first`, `last` and an input table. It takes the ranges in those rows of it."""

    name: str
    axis: int
    sparsity: Sparsity


class Sort(NamedTuple):
    """It gives the first positions in the stable order of its keys' last axis."""

    descending: bool


class Selection(NamedTuple):
    """It gives the same positions as a sort, but ascending."""

    descending: bool
    kept: int
    # So many of the positions may be any others. The keys can then be approximate.
    spare: int = 0
    # If each key is the best of a group of adjacent terms, the number of all terms.
    grouped: int | None = None
    # If set, the keys are not stored, and it gives the numbers of the best groups of so many.
    # With a width of 1 it gives the best positions, best first.
    width: int | None = None
    # If set beside a width of 1, the keys are the worst infinity outside some ranges, which follow them as
    # those of a `RangedReduce` do. In the keys' dtype it then gives the best keys.
    sparsity: Sparsity | None = None


class Sparsity(NamedTuple):
    """Figures of a table of ranges. They are rounded, so that similar tables share a plan."""

    # Typical numbers of adjacent rows that have the same ranges, and of terms in one range.
    height: int
    width: int
    # No row has more terms, or more ranges.
    longest: int
    most_ranges: int
    # The rows that have terms fit in so many panels of this height, each of rows with the same ranges.
    panels: int
    panel_height: int

    @property
    def is_ragged(self) -> bool:
        """Whether so few rows share their ranges that lanes are better spent on a row's terms."""
        return self.height < 8 and self.width >= 4 * self.height


class HasAttr:
    """Typed access to the `attr` of a step, or of a node of the graph."""

    __slots__ = ()
    kind: str
    attr: Any
    dtype: torch.dtype

    def record(self, expected: type[Record]) -> Record:
        assert isinstance(self.attr, expected), f"a {self.kind} has {self.attr!r}, not a {expected.__name__}"
        return self.attr

    @property
    def op(self) -> str:
        """Empty unless it is a map."""
        return self.record(str) if self.kind == "map" else ""

    @property
    def number(self) -> float:
        """Of a constant or a size."""
        assert isinstance(self.attr, str | int)
        return float(self.attr) if self.dtype.is_floating_point else int(self.attr)

    @property
    def coordinates(self) -> tuple[Coordinate, ...]:
        return self.record(tuple)

    @property
    def axis(self) -> int:
        """Of any kind that works along one."""
        return cast(Reduce, self.attr).axis
