"""`pykeops.numpy.utils`: the dense references that KeOps's examples compare with."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from lazyops._options import require_one_of
from lazyops.keops import _dense, config
from lazyops.keops._dense import squared_distances

__all__ = [
    "WarmUpGpu",
    "chain_rules",
    "differences",
    "grad_np_kernel",
    "log_np_kernel",
    "log_sum_exp",
    "np_kernel",
    "np_kernel_sphere",
    "squared_distances",
]


def differences(x: np.ndarray, y: np.ndarray) -> Any:
    """x[i, d] - y[j, d], with shape (D, M, N)."""
    return x.T[:, :, None] - y.T[:, None, :]


def log_np_kernel(x: np.ndarray, y: np.ndarray, s: Any, kernel: str) -> Any:
    """The logarithm of `np_kernel`."""
    return _dense.log_kernel(np, x, y, s, kernel)


def np_kernel(x: np.ndarray, y: np.ndarray, s: Any, kernel: str) -> Any:
    """The matrix of a "gaussian", "laplacian", "cauchy" or "inverse_multiquadric" kernel of scale s."""
    return np.exp(log_np_kernel(x, y, s, kernel))


def grad_np_kernel(x: np.ndarray, y: np.ndarray, s: Any, kernel: str) -> Any:
    """The slope of `np_kernel` along the squared distance."""
    return np_kernel(x, y, s, kernel) * _dense.RADIAL[kernel][1](squared_distances(x, y) / s**2) / s**2


def np_kernel_sphere(nalpha: np.ndarray, nbeta: np.ndarray, s: Any, kernel: str) -> Any:
    """The matrix of a kernel between unit vectors."""
    require_one_of("kernel", kernel, ("linear", "binet", "gaussian_oriented", "gaussian_unoriented"))
    cosines = nalpha @ nbeta.T
    alignment = cosines**2 if kernel in ("binet", "gaussian_unoriented") else cosines
    return np.exp(2 * (alignment - 1) / s**2) if kernel.startswith("gaussian") else alignment


def chain_rules(q: np.ndarray, ax: np.ndarray, by: np.ndarray, Aa: np.ndarray, p: np.ndarray) -> Any:
    """The gradient to `ax` of sum(q * (K @ p)), where `Aa` is K's slope along the squared distance."""
    return 2 * np.einsum("dij,ij->id", differences(ax, by), Aa * (q @ p.T))


def log_sum_exp(mat: np.ndarray, axis: int = 0) -> Any:
    """log(sum(exp(mat))) along an axis, with no overflow."""
    return np.logaddexp.reduce(mat, axis=axis)


def WarmUpGpu() -> None:
    """Start CUDA, if there is a GPU, so that the next call does not pay for it."""
    if config.gpu_available:
        torch.zeros(1, device="cuda")
