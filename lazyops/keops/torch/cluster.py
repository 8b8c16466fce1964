"""`pykeops.torch.cluster`: clusters of points, and the `ranges` of a block-sparse reduction."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lazyops._errors import ShapeError
from lazyops.keops._ranges import swap_axes

__all__ = [
    "cluster_centroids",
    "cluster_ranges",
    "cluster_ranges_centroids",
    "from_matrix",
    "grid_cluster",
    "sort_clusters",
    "swap_axes",
]


def grid_cluster(x: Tensor, size: Any) -> Tensor:
    """An int32 label from 0 for each of the points (M, D), equal for those in one cell of a grid.

    `size` is the side of the cells, or has one for each dimension. The grid starts at the least coordinates.
    """
    _require_points(x)
    points = x.detach()
    sides = size if isinstance(size, int | float) else torch.as_tensor(size, device=x.device).detach()
    return labels_of_cells((points - points.amin(0) if len(x) else points) / sides).int()


def labels_of_cells(scaled: Tensor) -> Tensor:
    """The rank of each point's unit cell, among the occupied ones in lexicographic order."""
    _require_points(scaled)
    if not len(scaled):
        return scaled.new_zeros(0, dtype=torch.int64)
    cells = scaled.floor()
    cells = cells - cells.amin(0)
    counts = (cells.amax(0).double() + 1).tolist()
    if not all(count < 2**62 / len(cells) for count in counts):
        raise ValueError(
            f"grid_cluster: the points {tuple(cells.shape)} must be finite, and the size well above 0"
        )
    keys, distinct = cells.new_zeros(len(cells), dtype=torch.int64), 1
    for column, count in zip(cells.long().unbind(1), map(int, counts), strict=True):
        if distinct * count >= 2**62:
            keys, distinct = keys.unique(return_inverse=True)[1], len(cells)
        keys, distinct = keys * count + column, distinct * count
    labels: Tensor = keys.unique(return_inverse=True)[1]
    return labels


def _require_points(x: Tensor, labels: Tensor | None = None) -> None:
    if x.ndim != 2:
        raise ShapeError(f"points must have shape (M, D), not {tuple(x.shape)}")
    if labels is not None:
        _require_one_each(x, labels)


def _require_one_each(x: Tensor, labels: Tensor) -> None:
    if len(x) != labels.numel():
        raise ShapeError(
            f"shape {tuple(labels.shape)} does not have one entry for each row of {tuple(x.shape)}"
        )


def sort_clusters(x: Any, lab: Tensor) -> tuple[Any, Tensor]:
    """The points, or a list or tuple of arrays, and the labels, in the stable order of the labels."""
    labels, order = lab.reshape(-1).sort(stable=True)
    arrays = x if isinstance(x, list | tuple) else [x]
    for each in arrays:
        _require_one_each(each, lab)
    ordered = [each[order] for each in arrays]
    if isinstance(x, tuple):
        return tuple(ordered), labels
    return ordered if isinstance(x, list) else ordered[0], labels


def cluster_ranges(lab: Tensor, Nlab: Tensor | None = None) -> Tensor:
    """The start and the end of each cluster once sorted, as (C, 2). `Nlab` has their sizes, if known."""
    sizes = lab.reshape(-1).bincount() if Nlab is None else Nlab.long()
    ends = sizes.cumsum(0)
    return torch.stack([ends - sizes, ends], dim=1)


def _totals(values: Tensor, labels: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, labels.reshape(-1), values)


def cluster_centroids(
    x: Tensor,
    lab: Tensor,
    Nlab: Tensor | None = None,
    weights: Tensor | None = None,
    weights_c: Tensor | None = None,
) -> Tensor:
    """The weighted mean of each cluster, as (C, D). `Nlab` and `weights_c` are their sizes and weights."""
    _require_points(x, lab)
    sizes = lab.reshape(-1).bincount() if Nlab is None else Nlab
    points = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    if weights is not None:
        _require_one_each(x, weights)
        weights = weights.detach().reshape(-1)
        points = points * weights[:, None]
        sizes = _totals(weights, lab, len(sizes)) if weights_c is None else weights_c.detach()
    return (_totals(points, lab, len(sizes)) / sizes.reshape(-1, 1)).to(x.dtype)


def cluster_ranges_centroids(
    x: Tensor, lab: Tensor, weights: Tensor | None = None, min_weight: float = 1e-9
) -> tuple[Tensor, Tensor, Tensor]:
    """Each cluster's range, centroid and total weight. A total counts as at least `min_weight`."""
    _require_points(x, lab)
    sizes = lab.reshape(-1).bincount()
    ranges = cluster_ranges(lab, sizes)
    if weights is None:
        return ranges, cluster_centroids(x, lab, sizes), sizes.float()
    _require_one_each(x, weights)
    totals = _totals(weights.detach().reshape(-1), lab, len(sizes)).clamp(min=min_weight)
    return ranges, cluster_centroids(x, lab, sizes, weights, totals), totals


def from_matrix(ranges_i: Tensor, ranges_j: Tensor, keep: Tensor) -> tuple[Tensor, ...]:
    """The `ranges` that visit the pairs of clusters for which the matrix `keep` is true."""
    if keep.shape != (len(ranges_i), len(ranges_j)):
        raise ShapeError(
            f"keep must have a row for each range of {tuple(ranges_i.shape)} and a column for each of "
            f"{tuple(ranges_j.shape)}, but has shape {tuple(keep.shape)}"
        )

    def half(own: Tensor, others: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
        return own, kept.count_nonzero(1).cumsum(0), others[kept.nonzero()[:, 1]]

    return *half(ranges_i, ranges_j, keep), *half(ranges_j, ranges_i, keep.T)
