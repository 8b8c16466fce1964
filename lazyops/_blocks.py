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

from codegen.formula import Sparsity
from codegen.program import next_power_of_two, round_up
from lazyops import _leaves, _torch_internals, _views
from lazyops._errors import DTypeError, ShapeError
from lazyops._evaluate import evaluate
from lazyops._expression import Expression, Pending, node_of
from lazyops._graph import CPU, Node

# Tables are padded to a power of two, and to at least this, so that similar ones share a plan.
MIN_ENTRIES = 32


class Tables(NamedTuple):
    """A mask row by row. A row's ranges are ascending, and neither touch nor overlap."""

    # For each row: its first entry in `ranges`, the entry after its last, and its number of columns.
    rows: Tensor
    # For each range: its start, its stop, and how many of the row's columns come before it.
    ranges: Tensor
    sparsity: Sparsity


def node(by_row: Tables, by_column: Tables) -> Node:
    leaves = tuple(_leaves.from_tensor(table) for side in (by_row, by_column) for table in side[:2])
    shape = len(by_row.rows), len(by_column.rows)
    return Node("blocks", (by_row.sparsity, by_column.sparsity), shape, torch.bool, leaves)


@contextmanager
def making_tables() -> Iterator[None]:
    """Plain tensors, also under `fuse`, that a later backward pass may save."""
    with _torch_internals.without_torch_functions(), torch.inference_mode(False):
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
    so_far = torch.cat([starts.new_zeros(1), (stops - starts).cumsum(0)])
    widths, heights = so_far[entries].diff(), groups[:, 1] - groups[:, 0]
    columns = [starts - owners * span, stops - owners * span, so_far[:-1] - so_far[entries[owners]]]
    dtype = torch.int32 if max(*shape, len(starts)) < 2**30 else torch.int64
    listed = starts.new_zeros((max(next_power_of_two(len(starts)), MIN_ENTRIES), 3), dtype=dtype)
    listed[: len(starts)] = torch.stack(columns, 1)

    position = torch.arange(shape[0], device=device)
    # For a row between two groups, both are the number of the later one.
    ended, begun = (torch.searchsorted(groups[:, k].contiguous(), position, right=True) for k in (1, 0))
    first, last = entries[ended], entries[begun]
    rows = torch.stack([first, last, so_far[last] - so_far[first]], 1).to(dtype)
    return Tables(rows, listed, _sparsity(heights, widths, entries.diff()))


def _sparsity(heights: Tensor, widths: Tensor, counts: Tensor) -> Sparsity:
    if not len(heights):
        return Sparsity(1, 1, 1, 1)
    figures = [(heights * widths).sum(), widths.sum(), counts.sum(), widths.max(), counts.max()]
    pairs, terms, entries, longest, most = (max(each, 1) for each in torch.stack(figures).tolist())
    height, width = (next_power_of_two(max(int(0.75 * mean), 1)) for mean in (pairs / terms, terms / entries))
    step = max(next_power_of_two(longest) // 8, 1)
    return Sparsity(height, width, round_up(longest, step), next_power_of_two(most))


def integers(name: str, value: Any, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(
        value.astype(value.dtype.name) if isinstance(value, np.ndarray) else value, device=device
    )
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool):
        raise DTypeError(f"{name} must hold integers, but is {tensor.dtype} {tuple(tensor.shape)}")
    return tensor.long()


def _segments(name: str, value: Any, device: torch.device) -> tuple[Tensor, int]:
    offsets = integers(f"block_mask: {name}", value, device)
    if offsets.ndim != 1 or not len(offsets):
        raise ShapeError(
            f"block_mask: {name} must be a vector that starts with 0, not {tuple(offsets.shape)}"
        )
    is_wrong = torch.cat([offsets[:1] != 0, offsets.diff() < 0])
    has_fault, at, length = torch.stack([is_wrong.any(), is_wrong.int().argmax(), offsets[-1]]).tolist()
    if has_fault:
        raise ValueError(
            f"block_mask: {name} must start with 0 and never decrease, but entry {at} of {len(offsets)} is "
            f"{int(offsets[at])}"
        )
    return torch.stack([offsets[:-1], offsets[1:]], 1), length


def _kept_blocks(keep: Any, counts: tuple[int, int], device: torch.device) -> Tensor:
    """The numbers of the row's and of the column's segment."""
    if keep is None:
        if counts[0] != counts[1]:
            raise ShapeError(
                f"block_mask: the rows have {counts[0]} segments and the columns {counts[1]}. "
                "Give `keep` to say which meet."
            )
        return torch.arange(counts[0], device=device).expand(2, -1)
    keep = torch.as_tensor(keep, device=device)
    if keep.dtype is not torch.bool:
        raise DTypeError(f"block_mask: keep must be bool, but is {keep.dtype} {tuple(keep.shape)}")
    if keep.shape != counts:
        raise ShapeError(f"block_mask: keep has shape {tuple(keep.shape)}, but the segments number {counts}")
    if keep.layout is torch.strided:
        return keep.nonzero().T
    keep = keep.to_sparse().coalesce()
    return keep.indices()[:, keep.values()]


def _stored(value: Any) -> Any:
    return evaluate([node_of(value)])[0] if isinstance(value, Expression | Pending) else value


def of_segments(row_offsets: Any, column_offsets: Any, keep: Any) -> Node:
    row_offsets, column_offsets, keep = map(_stored, (row_offsets, column_offsets, keep))
    device = row_offsets.device if isinstance(row_offsets, Tensor) else torch.get_default_device()
    with making_tables():
        rows, height = _segments("row_offsets", row_offsets, device)
        columns, width = (
            (rows, height) if column_offsets is None else _segments("column_offsets", column_offsets, device)
        )
        of_rows, of_columns = _kept_blocks(keep, (len(rows), len(columns)), device)
        mask = node(
            tables((height, width), rows, of_rows, columns[of_columns]),
            tables((width, height), columns, of_columns, rows[of_rows]),
        )
    return _views.on_device(mask, None) if mask.device == CPU else mask  # as indices may stay on the CPU
