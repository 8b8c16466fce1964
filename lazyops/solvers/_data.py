"""An estimator's inputs as tensors. Arrays and memory maps are shared, and are checked a block at a time."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyops._arguments import as_tensor
from lazyops._errors import DeviceError, DTypeError, ShapeError
from lazyops.solvers import _frames

CHECKED_ELEMENTS = 2**24


def numeric(data: Any, name: str) -> Tensor:
    if data is None:
        role = "the target y" if name == "y" else name
        raise ValueError(f"Falkon requires {name} to be passed, but {role} is None")
    if hasattr(data, "toarray") or (isinstance(data, Tensor) and data.layout is not torch.strided):
        raise TypeError(f"Falkon: {name} is sparse, and only dense data is supported")
    if isinstance(data, Tensor):
        if data.is_complex():
            raise ValueError(f"Complex data not supported: {name} is {data.dtype} {tuple(data.shape)}")
        if data.is_meta:
            raise DeviceError(f"Falkon: {name} {tuple(data.shape)} is on the meta device, and has no data")
        return data
    labels = _frames.labels_of(data)
    if not labels or _frames.is_one_array(data):
        return as_tensor(_real(data, name), name)
    # One by one, as a frame's own conversion takes a date beside a number for a number.
    columns = [
        _real(column, name, f"its column {label!r} ")
        for label, column in zip(labels, _frames.columns_of(data), strict=True)
    ]
    kinds = {column.dtype.kind for column in columns}
    dtype = np.float64 if "b" in kinds and len(kinds) > 1 else None  # as without pandas's own dtypes
    return as_tensor(_real(np.stack(columns, 1, dtype=dtype), name), name)


def _real(data: Any, name: str, part: str = "") -> np.ndarray:
    """In a dtype that torch has, with NaN for what is missing. `part` names a column in an error."""
    array = np.ma.filled(data.astype(float), np.nan) if np.ma.is_masked(data) else np.asarray(data)
    if (array.dtype.kind in "bif" or array.dtype == np.uint8) and array.itemsize <= 8:
        return array
    types = set(map(type, array.flat)) if array.dtype == object else {array.dtype.type}
    found = f"{part}is {getattr(data, 'dtype', array.dtype)} {array.shape}"
    if any(issubclass(each, complex | np.complexfloating) for each in types):
        raise ValueError(f"Complex data not supported: {name} must hold real numbers, but {found}")
    if types & {np.datetime64, np.timedelta64}:  # as numbers they depend on the unit, which may change
        raise DTypeError(f"Falkon: {name} must hold numbers, but {found}, with dates or durations")
    try:
        if array.dtype == object and hasattr(data, "isna"):
            array = np.where(data.isna(), np.nan, array)
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        kind = DTypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Falkon: {name} must hold numbers, but {found}: {error}") from None


def points(data: Any, name: str) -> Tensor:
    tensor = numeric(data, name)
    if tensor.ndim != 2:
        raise ShapeError(
            f"Falkon: {name} must have shape (points, features), but has shape {tuple(tensor.shape)}. "
            "Reshape your data with reshape(-1, 1) if it has one feature, or reshape(1, -1) for one point."
        )
    if not tensor.shape[1]:
        raise ShapeError(
            f"Falkon: {name} has 0 feature(s) (shape={tuple(tensor.shape)}) while a minimum of 1 is required."
        )
    return _finite(tensor, name)


def targets(data: Any, rows: Tensor) -> Tensor:
    tensor = numeric(data, "y")
    if tensor.ndim not in (1, 2) or len(tensor) != len(rows) or 0 in tensor.shape[1:]:
        raise ShapeError(
            f"Falkon: y must have a row for each row of X, and shape (n,) or (n, targets), but "
            f"X has shape {tuple(rows.shape)} and y has shape {tuple(tensor.shape)}"
        )
    return _finite(tensor, "y")


def weights(data: Any, rows: int) -> Tensor:
    """In float64 on the CPU. A scalar is the weight of every row."""
    tensor = numeric(data, "sample_weight").detach().cpu().double()
    tensor = tensor if tensor.ndim else tensor.expand(rows)
    if tensor.shape != (rows,):
        raise ShapeError(
            f"Falkon: sample_weight has shape {tuple(tensor.shape)} for {rows} points, and must be a scalar "
            f"or have shape ({rows},)"
        )
    if (is_negative := _finite(tensor, "sample_weight") < 0).any():
        row = int(is_negative.byte().argmax())
        raise ValueError(f"Falkon: sample_weight must not be negative, but is {tensor[row]:g} in row {row}")
    return tensor


def heaviest(weight: float) -> float:
    """The largest weight, to divide all by, so that their sum cannot overflow."""
    if not weight:
        raise ValueError("Falkon: sample_weight is zero for every row, but at least one must be above zero")
    return weight


def _finite(tensor: Tensor, name: str) -> Tensor:
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    step = max(CHECKED_ELEMENTS // tensor[0].numel(), 1)
    for start in range(0, len(tensor), step):
        block = tensor.detach()[start : start + step]
        # A sum allocates nothing, and is finite unless a term is not or it overflows.
        if not block.sum().isfinite() and (flags := ~block.isfinite().reshape(len(block), -1).all(1)).any():
            raise ValueError(
                f"Falkon: {name} of shape {tuple(tensor.shape)} contains NaN or infinity, first in row "
                f"{start + int(flags.byte().argmax())}"
            )
    return tensor


def working_dtype(tensor: Tensor) -> torch.dtype:
    """As in scikit-learn, integers are computed in float64."""
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else torch.float64


def seed_of(random_state: Any) -> int:
    """Without one, it is drawn from torch's generator, so that `torch.manual_seed` decides."""
    if isinstance(random_state, numbers.Integral) and int(random_state) >= 0:
        return int(random_state)
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(8), "little")
    if random_state is None or isinstance(random_state, torch.Generator):
        device = "cpu" if random_state is None else random_state.device
        return int(torch.randint(2**62, (), generator=random_state, device=device))
    raise ValueError(
        f"Falkon: random_state must be None, an integer from 0 or a generator, not {random_state!r}"
    )
