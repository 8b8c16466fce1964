"""The compiler's input: a tensor graph as a list of steps. It holds shapes and strides, but no data.

| kind     | attr                                                   | operands                 |
|----------|--------------------------------------------------------|--------------------------|
| input    | (strides, whether the address is a multiple of 16)     |                          |
| scalar   | None: the value arrives with each call                 |                          |
| constant | the value's repr, so that 0.0 and -0.0 differ          |                          |
| size     | an integer that follows from the shapes                |                          |
| iota     | None                                                   |                          |
| map      | the op's name                                          | broadcast, of one dtype  |
| view     | for each source axis, (offset, ((axis, step), ...))    | source                   |
| gather   | (for each source axis, an axis or None; mode)          | source, an index a None  |
| scatter  | (for each own axis, an axis or None; "add" or "max")   | terms, an index a None   |
| reduce   | (reduction's name, axis); the axis is dropped          | source, maybe `needed`   |
| reduce   | (reduction's name, axis, a `Sparsity`)                 | source, first, last, ... |
| scan     | (reduction's name or a `Combiner`, axis)               | source, or a whole state |
| nonzero  | None                                                   | flags, then coordinates  |
| sort     | whether descending                                     | keys                     |
| select   | a `Selection`                                          | keys                     |
| expm     | None                                                   | matrices, maybe a change |

A gather's mode says what an index out of range does: "wrap" takes negative ones from the end and reports the
rest, "strict" reports all, and "clamp" moves them into range. A scatter starts from zeros, and clamps.
Where a reduction's `needed` is false its result is unspecified, so that its loop can be skipped.
With a `Sparsity`, a result takes only the ranges of terms in rows `first` to `last` of the final
operand, an input table.
A nonzero is the only output. It has a row for each true flag, and its shape says 0 for their number.
A sort gives the first positions in the stable order of its keys' last axis. A select gives them ascending.
An expm takes inputs of shape (batch, n, n). It gives their exponentials, or the derivative along the change.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .sizes import stored_elements

# Reductions over at most this many elements are unrolled, so their length is part of the code.
SHORT_AXIS = 16


class Selection(NamedTuple):
    descending: bool
    kept: int
    # So many of the positions may be any others. The keys can then be approximate.
    spare: int = 0
    # If each key is the best of a group of adjacent terms, the number of all terms.
    grouped: int | None = None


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


class Step(NamedTuple):
    kind: str
    attr: Any
    shape: tuple[int, ...]
    dtype: torch.dtype
    operands: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def has_ranges(self) -> bool:
        return self.kind == "reduce" and isinstance(self.attr[-1], Sparsity)

    @property
    def stored_elements(self) -> int:
        """How much data a leaf stands for."""
        return stored_elements(self.shape, self.attr[0]) if self.kind == "input" else self.numel


@dataclass(frozen=True)
class Formula:
    """Steps in dependency order. Operands and outputs are positions in `steps`."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def extent(self, step: Step) -> int:
        """The length of the axis that a reduce or scan step runs along."""
        return int(self.steps[step.operands[0]].shape[step.attr[1]])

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
            attr = tuple(terms for _, terms in attr)
        elif step.kind == "reduce":
            attr = (*attr, min(self.extent(step), SHORT_AXIS + 1))
        return step._replace(attr=attr, shape=tuple(min(size, 2) for size in step.shape))
