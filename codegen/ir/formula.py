"""The compiler's input: a tensor graph as a list of steps. It holds shapes and strides, but no data."""

from __future__ import annotations

import hashlib
import math
import sys
from collections.abc import Container
from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple

import torch

from .attributes import Gather, HasAttr, Input, RangedReduce, Reduce, Scatter, Selection, Sort
from .sizes import stored_elements

# Reductions over at most this many elements are unrolled, so their length is part of the code.
SHORT_AXIS = 16


class Combiner(NamedTuple):
    """A user's combine function: maps, constants, and arguments that number the parts of two states."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    # The part of the state that a scan step stands for.
    part: int = 0

    def __str__(self) -> str:
        return "combine"


class BestGroups(NamedTuple):
    """A reduction whose state lists the best groups of adjacent floats. See `transform/groups.py`.

    With a width of 1 it lists the best terms, and no term may be left out for being infinite.
    """

    kept: int
    width: int
    descending: bool
    # If set, its terms are infinite outside the ranges of its span, and its state has the keys as they are.
    in_ranges: bool = False

    def __str__(self) -> str:
        return "best_groups" if self.width > 1 else "best_terms"


# A key of `reductions.REDUCTIONS`.
ReductionName = str | Combiner | BestGroups


class Scan(NamedTuple):
    """Its operands are a source, or the parts of a whole state."""

    name: ReductionName
    axis: int


class Kind(NamedTuple):
    attr: type | tuple[type, ...]
    # How many it may have.
    operands: Container[int] = (0,)


_SOME = range(1, sys.maxsize)
KINDS = {
    "input": Kind(Input),
    "scalar": Kind(NoneType),  # its value arrives with each call
    "constant": Kind(str),  # the value's repr, so that 0.0 and -0.0 differ
    "size": Kind(int),  # it follows from the shapes
    "iota": Kind(NoneType),
    "map": Kind(str, _SOME),  # the op, whose operands broadcast
    "view": Kind(tuple, (1,)),  # a `Coordinate` for each axis of its source
    "gather": Kind(Gather, _SOME),
    "scatter": Kind(Scatter, _SOME),
    "reduce": Kind((Reduce, RangedReduce), (1, 2, 4)),
    "scan": Kind(Scan, _SOME),
    "sort": Kind(Sort, (1,)),
    "select": Kind(Selection, (1, 4)),
    # The only output. From flags and their coordinates, a row for each true flag. Its shape says 0 rows.
    "nonzero": Kind(NoneType, _SOME),
    # From an input of shape (batch, n, n), the exponentials. With a second, their derivative along that.
    "expm": Kind(NoneType, (1, 2)),
}


class _Fields(NamedTuple):
    kind: str
    attr: Any
    shape: tuple[int, ...]
    dtype: torch.dtype
    operands: tuple[int, ...]


class Step(_Fields, HasAttr):
    __slots__ = ()

    @property
    def reduction(self) -> ReductionName:
        assert isinstance(self.attr, Reduce | RangedReduce | Scan)
        return self.attr.name

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def has_ranges(self) -> bool:
        return isinstance(self.attr, RangedReduce | Selection) and self.attr.sparsity is not None

    @property
    def is_streamed(self) -> bool:
        """Whether it selects from keys that are not stored."""
        return isinstance(self.attr, Selection) and self.attr.width is not None

    @property
    def stored_elements(self) -> int:
        """How much data a leaf stands for."""
        return stored_elements(self.shape, self.attr.strides) if isinstance(self.attr, Input) else self.numel


@dataclass(frozen=True)
class Formula:
    """Steps in dependency order. Operands and outputs are positions in `steps`."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def extent(self, step: Step) -> int:
        """The length of the axis that a reduce or scan step runs along."""
        return self.steps[step.operands[0]].shape[step.axis]

    @property
    def input_elements(self) -> int:
        return sum(step.stored_elements for step in self.steps if step.kind == "input")

    @property
    def input_bytes(self) -> int:
        inputs = (step for step in self.steps if step.kind == "input")
        return sum(step.stored_elements * step.dtype.itemsize for step in inputs)

    @property
    def output_bytes(self) -> int:
        return sum(self.steps[output].numel * self.steps[output].dtype.itemsize for output in self.outputs)

    def signature(self) -> str:
        """A digest of the structure, without strides, offsets and the lengths of long axes."""
        outline = [self._outline(step) for step in self.steps], self.outputs
        return hashlib.sha256(repr(outline).encode()).hexdigest()[:32]

    def _outline(self, step: Step) -> Step:
        attr = step.attr
        if step.kind in ("input", "size"):
            attr = None
        elif step.kind == "view":
            attr = tuple(each.terms for each in step.coordinates)
        elif step.kind == "reduce":
            attr = (attr, min(self.extent(step), SHORT_AXIS + 1))
        return step._replace(attr=attr, shape=tuple(min(size, 2) for size in step.shape))
