"""The arguments of `block_mask`: offsets of segments, and which pairs of them are kept."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyops._compat.numpy_inputs import tensor_of
from lazyops._errors import DTypeError, ShapeError
from lazyops._evaluation.evaluate import evaluate
from lazyops._graph import CPU, Node, blocks, views
from lazyops._graph.expression import Expression, Pending, node_of


def _segments(name: str, value: Any, device: torch.device) -> tuple[Tensor, int]:
    offsets = blocks.integers(f"block_mask: {name}", value, device)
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
    keep = torch.as_tensor(tensor_of(keep) if isinstance(keep, np.ndarray) else keep, device=device)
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


def mask(row_offsets: Any, column_offsets: Any, keep: Any) -> Node:
    row_offsets, column_offsets, keep = map(_stored, (row_offsets, column_offsets, keep))
    device = row_offsets.device if isinstance(row_offsets, Tensor) else torch.get_default_device()
    with blocks.making_tables():
        rows, height = _segments("row_offsets", row_offsets, device)
        columns, width = (
            (rows, height) if column_offsets is None else _segments("column_offsets", column_offsets, device)
        )
        of_rows, of_columns = _kept_blocks(keep, (len(rows), len(columns)), device)
        node = blocks.node(
            blocks.tables((height, width), rows, of_rows, columns[of_columns]),
            blocks.tables((width, height), columns, of_columns, rows[of_rows]),
        )
    return views.on_device(node, None) if node.device == CPU else node  # as indices may stay on the CPU
