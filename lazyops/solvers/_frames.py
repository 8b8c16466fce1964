"""Data frames of pandas, Polars and Arrow: their columns, and the labels by which those are matched."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

Labels = list[str | int]


def labels_of(data: Any) -> Labels | None:
    """As a saved model can hold them. None for what is no frame."""
    labels = getattr(data, "column_names" if hasattr(data, "num_columns") else "columns", None)
    return None if labels is None else list(map(_plain, labels))


def _plain(label: Any) -> str | int:
    if isinstance(label, numbers.Integral):
        return int(label)
    return str(tuple(map(str, label)) if isinstance(label, tuple) else label)


def columns_of(frame: Any) -> list[Any]:
    if hasattr(frame, "iloc"):
        return [column for _, column in frame.items()]
    return list(frame.columns) if hasattr(frame, "num_columns") else [frame[name] for name in frame.columns]


def is_one_array(frame: Any) -> bool:
    """Whether NumPy's own conversion is right. It may share the frame's memory."""
    return hasattr(frame, "iloc") and all(
        isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes
    )


def disagree(given: Labels | None, known: Labels | None) -> bool:
    """Whether to pair the columns by position would go against their labels.

    Integers alone may be mere positions, so they count only where they are the same ones in another order.
    """
    if given is None or known is None or given == known:
        return False
    are_named = all(any(isinstance(label, str) for label in each) for each in (given, known))
    return are_named or set(given) == set(known)


def order(given: Labels | None, known: Labels | None, name: str, other: str) -> list[int] | slice:
    """The index that takes the given columns to the order of the known ones."""
    if given is None or known is None or not disagree(given, known):
        return slice(None)
    positions = {label: position for position, label in enumerate(given)}
    if not len(positions) == len(given) == len(known) or positions.keys() != set(known):
        raise ValueError(f"Falkon: {name} must have the columns of {other}, {known}, but has {given}")
    return [positions[label] for label in known]
