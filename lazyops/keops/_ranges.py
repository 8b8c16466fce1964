"""KeOps's `ranges` as a block mask."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lazyops._compat import torch_internals
from lazyops._errors import ShapeError
from lazyops._graph import Node, blocks, views
from lazyops._graph.blocks import Tables

_NAMES = (("ranges_i", "slices_i", "redranges_j"), ("ranges_j", "slices_j", "redranges_i"))

# Checking ranges takes longer than a small reduction, and a solver passes the same ones at every step.
_checked = WeakIdKeyDictionary()


def mask(ranges: Any, shape: tuple[int, int], device: torch.device, axis: int) -> Node:
    """As in KeOps, the first three arrays decide a reduction over j, and the last three one over i."""
    if not isinstance(ranges, Sequence) or len(ranges) != 6:
        given = f"{len(ranges)} items" if isinstance(ranges, Sequence) else f"a {type(ranges).__name__}"
        raise ValueError(f"ranges must be the six arrays {', '.join(sum(_NAMES, ()))}, but got {given}")
    by_row = _tables(ranges[:3], _NAMES[0], shape, device)
    by_column = _tables(ranges[3:], _NAMES[1], (shape[1], shape[0]), device)
    if axis == 1:
        return blocks.node(by_row, by_column)
    return views.transpose(blocks.node(by_column, by_row), 0, 1)


def swap_axes(ranges: Sequence[Any] | None) -> tuple[Any, ...] | None:
    """The `ranges` of the transposed matrix."""
    return None if ranges is None else (*ranges[3:], *ranges[:3])


class _Stamp:
    """Tells whether an array still has the values that it had."""

    def __init__(self, array: Tensor | np.ndarray) -> None:
        self._array = weakref.ref(array)
        # Only on a GPU does every write show in a tensor's version. Elsewhere it is cheap to compare.
        if isinstance(array, Tensor) and array.is_cuda and not array.is_inference():
            self._state: Any = torch_internals.version_of(array)
        else:
            self._state = array.clone() if isinstance(array, Tensor) else array.copy()

    def matches(self, array: Any) -> bool:
        if id(self._array()) != id(array):
            return False
        if isinstance(self._state, int):
            return self._state == torch_internals.version_of(array)
        return bool((torch.equal if isinstance(array, Tensor) else np.array_equal)(self._state, array))


def _tables(
    arrays: Sequence[Any], names: Sequence[str], shape: tuple[int, int], device: torch.device
) -> Tables:
    if torch_internals.in_transform() or not all(type(each) in (Tensor, np.ndarray) for each in arrays):
        return _built(arrays, names, shape, device)
    setting, stamps, tables = _checked.get(arrays[2], (None, (), None))
    if setting != (shape, device) or not all(map(_Stamp.matches, stamps, arrays)):
        tables = _built(arrays, names, shape, device)
        _checked[arrays[2]] = (shape, device), list(map(_Stamp, arrays)), tables
    return tables


def _built(
    arrays: Sequence[Any], names: Sequence[str], shape: tuple[int, int], device: torch.device
) -> Tables:
    with blocks.making_tables():
        groups, ends, ranges = (blocks.integers(*each, device) for each in zip(names, arrays, strict=True))
        groups, ranges = _intervals(names[0], groups), _intervals(names[2], ranges)
        if ends.shape != (len(groups),):
            raise ShapeError(
                f"{names[1]} must have one entry for each of the {len(groups)} rows of {names[0]}, "
                f"but has shape {tuple(ends.shape)}"
            )
        # A group without rows has no place among the others, and goes to the end.
        ordered = torch.where(groups[:, :1] < groups[:, 1:], groups, shape[0])
        order = ordered[:, 0].argsort()
        ordered = ordered[order]
        overlaps = torch.zeros_like(order, dtype=torch.bool)
        overlaps[order[1:]] = ordered[1:, 0] < ordered[:-1, 1]
        unordered = (ends.diff(prepend=ends.new_zeros(1)) < 0) | (ends > len(ranges))
        _refuse_any([
            (names[0], groups, _leave(groups, shape[0]), f"is no range within the {shape[0]} points"),
            (names[2], ranges, _leave(ranges, shape[1]), f"is no range within the {shape[1]} points"),
            (names[1], ends, unordered, f"decreases, or points past the {len(ranges)} rows of {names[2]}"),
            (names[0], groups, overlaps, "overlaps another of its rows"),
        ])  # fmt: skip
        # Ranges after the last slice belong to no group.
        owners = torch.searchsorted(ends.contiguous(), torch.arange(len(ranges), device=device), right=True)
        places = torch.cat([order.argsort(), order.new_zeros(1)])
        return blocks.tables(shape, ordered, places[owners], ranges * (owners < len(groups))[:, None])


def _intervals(name: str, table: Tensor) -> Tensor:
    if table.numel() and (table.ndim != 2 or table.shape[1] != 2):
        raise ShapeError(
            f"{name} must have a start and an end in each row, but has shape {tuple(table.shape)}"
        )
    return table.reshape(-1, 2)


def _leave(intervals: Tensor, length: int) -> Tensor:
    starts, stops = intervals.unbind(1)
    return (starts < 0) | (starts > stops) | (stops > length)


def _refuse_any(checks: Sequence[tuple[str, Tensor, Tensor, str]]) -> None:
    """Each check has an array's name and values, which of its rows are wrong, and why. All take one wait."""
    if not torch.cat([is_wrong for _, _, is_wrong, _ in checks]).any():
        return
    name, values, is_wrong, reason = next(check for check in checks if check[2].any())
    row = int(is_wrong.nonzero()[0])
    raise ValueError(f"{name}[{row}] = {values[row].tolist()} {reason}")
