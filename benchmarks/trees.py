"""Neighbour searches by a KD-tree, building included: cupy's on a GPU and SciPy's on a CPU."""

import math

import torch

# Beyond this many dimensions a tree visits most of the points.
MAX_WIDTH = 8
FIRST_CAPACITY = 64


def on_host(points, **options):
    from scipy.spatial import cKDTree

    return cKDTree(points.detach().cpu().numpy(), **options)


def _search_in(y):
    """A function from points, a count and a radius to the distances and indices of their nearest."""
    if y.is_cuda:
        import cupy
        from cupyx.scipy.spatial import KDTree

        tree, array, options = KDTree(cupy.from_dlpack(y)), cupy.from_dlpack, {}
    else:
        tree, array, options = on_host(y), torch.Tensor.numpy, {"workers": torch.get_num_threads()}

    def search(x, k, radius=math.inf):
        found = tree.query(array(x), k=k, distance_upper_bound=radius, **options)
        return [torch.from_dlpack(each).view(len(x), k) for each in found]

    return search


def nearest(x, y, k):
    return _search_in(y)(x, k)[1]


def least_distances(x, y, k):
    """They are squared."""
    return _search_in(y)(x, k)[0].to(x.dtype) ** 2


def pairs_within(x, y, radius):
    """In the order of `nonzero`. cupy's own radius search allocates a table of all pairs.

    So this takes each row's nearest within the radius, and more of them for the rows that were full.
    """
    search, rows, k, keys = _search_in(y), torch.arange(len(x), device=x.device), FIRST_CAPACITY, []
    while len(rows):
        distances, indices = search(x[rows], k, radius)
        is_near = distances < radius
        is_full = is_near.all(1)
        keys.append((rows[:, None] * len(y) + indices)[is_near & ~is_full[:, None]])
        rows, k = rows[is_full], 2 * k
    ordered = torch.cat(keys).sort().values
    return torch.stack([ordered // len(y), ordered % len(y)], 1)


def half_of_pairs(x, radius, **options):
    """Those with i < j, in any order, by SciPy's tree."""
    return torch.from_numpy(on_host(x, **options).query_pairs(radius, output_type="ndarray"))
