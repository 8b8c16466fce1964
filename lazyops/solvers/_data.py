"""An estimator's inputs as tensors. Arrays and memory maps are shared, and are checked a block at a time."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyops._arguments import as_tensor
from lazyops._errors import DeviceError, DTypeError, ShapeError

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
    array = np.ma.filled(data.astype(float), np.nan) if np.ma.is_masked(data) else np.asarray(data)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} is {array.dtype} {array.shape}")
    if array.dtype.kind in "mM":  # as numbers they depend on the unit, which may differ in `predict`
        raise DTypeError(f"Falkon: {name} must hold numbers, but is {array.dtype} {array.shape}")
    if (array.dtype.kind not in "bif" and array.dtype != np.uint8) or array.itemsize > 8:
        try:
            is_frame = hasattr(data, "iloc")
            array = data.to_numpy(np.float64, na_value=np.nan) if is_frame else array.astype(np.float64)
        except (TypeError, ValueError) as error:
            kind = DTypeError if isinstance(error, TypeError) else ValueError
            raise kind(
                f"Falkon: {name} must hold numbers, but is {array.dtype} {array.shape}: {error}"
            ) from None
    return as_tensor(array, name)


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


def feature_names(data: Any) -> np.ndarray | None:
    names = list(getattr(data, "columns", ()))
    return np.array(names, dtype=object) if names and all(isinstance(name, str) for name in names) else None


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
