"""`pykeops.numpy.cluster`: clusters of points, and the `ranges` of a block-sparse reduction."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lazyops._compat.numpy_inputs import tensor_of
from lazyops.keops.torch import cluster as _torch_cluster

__all__ = _torch_cluster.__all__


def _to_torch(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        # Some results are their arguments, and must not be a way to write to a read-only one.
        return tensor_of(np.require(value, requirements=["C", "W"]))
    return type(value)(map(_to_torch, value)) if isinstance(value, list | tuple) else value


def _to_numpy(value: Any) -> Any:
    return value.numpy() if isinstance(value, torch.Tensor) else type(value)(map(_to_numpy, value))


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def converting(*arguments: Any, **keywords: Any) -> Any:
        return _to_numpy(function(*_to_torch(arguments), **{k: _to_torch(x) for k, x in keywords.items()}))

    return converting


sort_clusters = _on_arrays(_torch_cluster.sort_clusters)
cluster_ranges = _on_arrays(_torch_cluster.cluster_ranges)
cluster_centroids = _on_arrays(_torch_cluster.cluster_centroids)
from_matrix = _on_arrays(_torch_cluster.from_matrix)
swap_axes = _torch_cluster.swap_axes


def grid_cluster(x: np.ndarray, size: Any) -> np.ndarray:
    """An int64 label from 0 for each of the points (M, D), equal for those in one cell of a grid.

    `size` is the side of the cells, or has one for each dimension. The grid starts at the origin.
    """
    labels: np.ndarray = _on_arrays(_torch_cluster.labels_of_cells)(x / size)
    return labels


def cluster_ranges_centroids(
    x: np.ndarray, lab: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cluster's range, centroid and total weight."""
    centroids = cluster_centroids(x, lab, weights=weights)
    totals = np.bincount(
        lab.ravel().astype(np.intp, casting="same_kind"), None if weights is None else weights.ravel()
    )
    return cluster_ranges(lab), centroids, totals.astype(np.float64)
