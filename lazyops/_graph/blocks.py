"""Block masks: a node that is true on some blocks of a matrix, and the tables that list those blocks.

The tables are checked copies, so kernels follow them with no checks of their own.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lazyops._codegen.vocabulary import Sparsity, next_power_of_two, round_up
from lazyops._compat import torch_internals
from lazyops._errors import DTypeError
from lazyops._graph import Blocks, Node, leaves

# Tables are padded to a power of two, and to at least this, so that similar ones share a plan.
MIN_ENTRIES = 32
PANEL_HEIGHTS = (1, *(32 << doublings for doublings in range(10)))
# To fetch a panel's terms costs as much as this many of its rows.
PANEL_COST = 24

# The columns of the table of rows. The first two are a row's first entry in the table of ranges, and the
# entry after its last. Then come its place among the rows of all panels, and the row at which the panel of
# its number starts.
FIRST, LAST, PLACE, PANEL_START = range(4)


class Tables(NamedTuple):
    """A mask row by row. A row's ranges are ascending, and neither touch nor overlap."""

    rows: Tensor
    ranges: Tensor
    sparsity: Sparsity


def node(by_row: Tables, by_column: Tables) -> Node:
    tables = tuple(leaves.from_tensor(table) for side in (by_row, by_column) for table in side[:2])
    shape = len(by_row.rows), len(by_column.rows)
    return Node("blocks", Blocks(by_row.sparsity, by_column.sparsity), shape, torch.bool, tables)


@contextmanager
def making_tables() -> Iterator[None]:
    """Plain tensors, also under `fuse`, that a later backward pass may save."""
    with torch_internals.without_torch_functions(), torch.inference_mode(False):
        yield


def tables(shape: tuple[int, int], groups: Tensor, owners: Tensor, ranges: Tensor) -> Tables:
    """`groups` and `ranges` are int64 intervals of rows and of columns, and `owners` has each range's group.

    All lie within the shape, and the groups are ascending and disjoint.
    """
    device, span = groups.device, shape[1] + 1
    # On one line, with a gap between the groups, all ranges are merged at once.
    line = (ranges + owners[:, None] * span)[ranges[:, 0] < ranges[:, 1]]
    starts, order = line[:, 0].sort()
    reach = line[order, 1].cummax(0).values
    opens = torch.ones_like(starts, dtype=torch.bool)
    opens[1:] = starts[1:] > reach[:-1]
    starts, stops = starts[opens], reach[opens.roll(-1)]
    owners = starts // span

    entries = torch.searchsorted(owners, torch.arange(len(groups) + 1, device=device))
    so_far = _from_zero((stops - starts).cumsum(0))
    widths, heights = so_far[entries].diff(), groups[:, 1] - groups[:, 0]
    columns = [starts - owners * span, stops - owners * span, so_far[:-1] - so_far[entries[owners]]]
    dtype = torch.int32 if max(*shape, len(starts)) < 2**26 else torch.int64
    listed = starts.new_zeros((max(next_power_of_two(len(starts)), MIN_ENTRIES), 3), dtype=dtype)
    listed[: len(starts)] = torch.stack(columns, 1)

    heights = heights * (widths > 0)
    sparsity = _sparsity(heights, widths, entries.diff(), shape[0])
    position, height = torch.arange(shape[0], device=device), sparsity.panel_height
    # For a row between two groups, both are the number of the later one.
    ended, begun = (torch.searchsorted(groups[:, k].contiguous(), position, right=True) for k in (1, 0))
    first, last = entries[ended], entries[begun]
    within = (position - _from_zero(groups[:, 0])[begun]) * (first < last)
    place = _from_zero(_panels(heights, height).cumsum(0))[ended] * height + within
    # Rows without terms have the place of the next row that has some.
    panel_start = torch.searchsorted(place, position * height, right=True) - 1
    rows = torch.stack([first, last, place, panel_start], 1)
    return Tables(rows.to(dtype), listed, sparsity)


def _from_zero(values: Tensor) -> Tensor:
    return torch.cat([values.new_zeros(1), values])


def _panels(heights: Tensor, panel_height: Tensor | int) -> Tensor:
    return (heights + (panel_height - 1)) // panel_height


def _sparsity(heights: Tensor, widths: Tensor, counts: Tensor, rows: int) -> Sparsity:
    """From each group's numbers of rows, of terms and of ranges."""
    if not len(heights):
        return Sparsity(1, 1, 1, 1, 1, 1)
    figures = torch.stack([(heights * widths).sum(), widths.sum(), counts.sum(), widths.max(), counts.max()])
    panels = _panels(heights, heights.new_tensor(PANEL_HEIGHTS)[:, None]).sum(1)
    pairs, terms, entries, longest, most, *numbers = torch.cat([figures, panels]).clamp(min=1).tolist()
    height, width = (next_power_of_two(max(int(0.75 * mean), 1)) for mean in (pairs / terms, terms / entries))
    number, tall = min(zip(numbers, PANEL_HEIGHTS, strict=True), key=lambda x: x[0] * (x[1] + PANEL_COST))
    most_ranges, most_panels = next_power_of_two(most), min(_roughly(number), rows)
    return Sparsity(height, width, _roughly(longest), most_ranges, most_panels, tall)


def _roughly(count: int) -> int:
    return round_up(count, max(next_power_of_two(count) // 16, 1))


def integers(name: str, value: Any, device: torch.device) -> Tensor:
    if value is None:
        raise DTypeError(f"{name} must hold integers, but is None")
    native = value.astype(value.dtype.name) if isinstance(value, np.ndarray) else value
    tensor = torch.as_tensor(native, device=device)
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool):
        raise DTypeError(f"{name} must hold integers, but is {tensor.dtype} {tuple(tensor.shape)}")
    return tensor.long()
