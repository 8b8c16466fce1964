"""Each point's place on a Hilbert curve, as an integer that needs no pass for the cloud's extent.

Space is cut into shells around one of the terms, each a cube 16 times as wide as the last, with its own
curve. So the cells are small beside a point's distance from the centre, whatever the units and the outliers.
Morton's curve is simpler, but its jumps make the boxes several times as large.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import ir
from ..analysis.coordinates import Points
from ..analysis.linear import at_samples
from ..ir import Expr, Load, Var
from ..ir.elementwise import finite_or_zero, least_in_size
from ..ir.tasks import Task
from . import temporaries

# A key has a label's lowest bits, the shell, and then the cell. One more than any key is still positive.
KEY_BITS, LABEL_BITS, SHELL_BITS = 62, 20, 6
SHELL_OCTAVES = 4
# Those of a cell along one axis, which float32 must count exactly.
MAX_CELL_BITS = 22


class Order(NamedTuple):
    """One side's keys, and the positions that they came from. Both are read at its batch and its variable."""

    keys: Load
    positions: Load

    @property
    def axes(self) -> list[Var]:
        return [axis for axis in self.keys.args if isinstance(axis, Var)]

    def at(self, place: Expr) -> Order:
        return Order(*(ir.load(x.buffer, (*x.args[:-1], place)) for x in self))

    def spare(self) -> Order:
        return Order(*(temporaries.slots_for(x.buffer.name, self.axes, [x])[0] for x in self))


def unsorted(points: Points, side: Var) -> tuple[Task, Order]:
    """The task that stores the keys of the rows or of the terms."""
    own = 1 if side is points.over else 0
    # Outliers and padding are large.
    centre = [finite_or_zero(least_in_size(at_samples(x.of_term, points.over))) for x in points.coordinates]
    offsets = [
        ir.cast(each[own] - at, torch.float32) for each, at in zip(points.coordinates, centre, strict=True)
    ]
    key = _key(offsets, points.label[own] if points.label else None)
    axes, noun = [*ir.ordered(key.free - {side}), side], ("row", "term")[own]
    values = {f"{noun}_keys": key, f"{noun}_order": side}
    order = Order(*(temporaries.slots_for(name, axes, [value])[0] for name, value in values.items()))
    return temporaries.filling(axes, order, [*values.values()]), order


def _key(offsets: Sequence[Expr], label: Expr | None) -> Expr:
    """NaN and infinities come last."""
    bits = min((KEY_BITS - SHELL_BITS - LABEL_BITS * bool(label)) // len(offsets), MAX_CELL_BITS)
    middle, radius = 2 ** (SHELL_BITS - 1) - 1, ir.chained("maximum", [ir.apply("abs", x) for x in offsets])
    octaves = ir.apply("ceil", ir.apply("log2", radius) * (1 / SHELL_OCTAVES))
    shell = ir.apply("maximum", ir.apply("fmin", octaves, middle + 1), -middle)
    scale = ir.apply("exp2", shell * -SHELL_OCTAVES)

    def cell(offset: Expr) -> Expr:
        place = ir.apply("fmin", (offset * scale + 1) * math.ldexp(1, bits - 1), 2**bits - 1)
        return ir.cast(ir.apply("maximum", place, 0), torch.int32)

    key = ir.cast(ir.cast(shell + middle, torch.int32), torch.int64)
    if label is not None:
        key |= ir.apply("shift_left", ir.cast(label, torch.int64) & (2**LABEL_BITS - 1), SHELL_BITS)
    place = ir.apply("hilbert", ir.const(bits, torch.int32), *map(cell, offsets))
    return ir.apply("shift_left", key, bits * len(offsets)) | place
