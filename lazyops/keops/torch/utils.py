"""`pykeops.torch.utils`: the dense references that KeOps's examples compare with."""

from __future__ import annotations

from typing import Any

import torch

from lazyops.keops import _dense
from lazyops.keops._dense import squared_distances

__all__ = ["is_on_device", "squared_distances", "torch_kernel", "torchsolve"]

torchsolve = torch.linalg.solve


def is_on_device(x: torch.Tensor) -> bool:
    """Whether the tensor is on a GPU."""
    return x.is_cuda


def torch_kernel(x: torch.Tensor, y: torch.Tensor, s: Any, kernel: str) -> torch.Tensor:
    """The matrix of a "gaussian", "laplacian", "cauchy" or "inverse_multiquadric" kernel of scale s."""
    return torch.exp(_dense.log_kernel(torch, x, y, s, kernel))
