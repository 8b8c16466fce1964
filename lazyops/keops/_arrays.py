"""What differs between the torch and the NumPy interface: the arrays that go in and come out."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from lazyops._compat import numpy_inputs

REAL_DTYPES = ("float16", "bfloat16", "float32", "float64")
PARTS_OF_COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_NAMES: dict[Any, str] = {getattr(torch, name): name for name in (*REAL_DTYPES, *PARTS_OF_COMPLEX)}
_NAMES |= {np.dtype(name): name for name in ("float16", "float32", "float64", "complex64", "complex128")}


def dtype_name(array: Any) -> str:
    name = _NAMES.get(array.dtype.newbyteorder("=") if isinstance(array, np.ndarray) else array.dtype)
    if name is None:
        raise ValueError(f"variables must be floats, but one of shape {tuple(array.shape)} is {array.dtype}")
    return name


def tensor_of(array: Any) -> torch.Tensor:
    """Complex numbers become pairs along a new last axis. Memory is shared where torch can."""
    if isinstance(array, np.ndarray):
        array = numpy_inputs.tensor_of(array)
    elif array.layout is not torch.strided:
        raise TypeError(f"variables must be dense, but one of shape {tuple(array.shape)} is {array.layout}")
    return torch.view_as_real(array.resolve_conj()) if array.is_complex() else array


class Arrays:
    """One of the two libraries."""

    def __init__(self, name: str, array_type: type) -> None:
        self.name, self.array_type = name, array_type

    def __reduce__(self) -> str:
        return self.name.upper()

    def require(self, array: Any, what: str) -> None:
        if not isinstance(array, self.array_type):
            expected = f"{self.name}.{self.array_type.__name__}"
            raise TypeError(f"{what} must be a {expected} in keops.{self.name}, not {type(array).__name__}")

    def result(self, tensor: torch.Tensor) -> Any:
        return tensor if self is TORCH else tensor.numpy()


TORCH, NUMPY = Arrays("torch", torch.Tensor), Arrays("numpy", np.ndarray)
