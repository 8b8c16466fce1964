"""Formulas in three dimensions to which only near pairs matter. A peer's time includes building its tree."""

import torch
import torch.nn.functional as F

from benchmarks.distances import dense_distances, keops_distances
from benchmarks.mistakes import wrong_pairs
from benchmarks.pieces import by_rows, fused, samples

MILLION = 10**6
BANDWIDTH, RADIUS, CUTOFF, SPACING = 0.01, 0.02, 2.5, 1.1


def _tree_distances(x, y, k):
    import cupy
    from cupyx.scipy.spatial import KDTree

    distances, _ = KDTree(cupy.from_dlpack(y)).query(cupy.from_dlpack(x), k=k)
    return torch.from_dlpack(distances).float() ** 2


def _host_tree(points, **options):
    """Finds the pairs that matter, where a reference over all pairs would take too long."""
    from scipy.spatial import cKDTree

    return cKDTree(points.detach().cpu().numpy(), balanced_tree=False, **options)


def _neighbours(count, k=16):
    def dense(x, y):
        return dense_distances(x, y).topk(k, largest=False).values

    return fused(
        f"{k} least squared distances, {count:,}²",
        lambda scaled: (torch.rand(scaled(count), 3), torch.rand(scaled(count), 3)),
        dense,
        by_rows(dense, samples),
        peers=(),
        rivals={"tree": lambda x, y: _tree_distances(x, y, k)},
    )


def _chamfer():
    def dense(x, y):
        d2 = dense_distances(x, y)
        return d2.amin(0).mean() + d2.amin(1).mean()

    def pieces(*clouds):
        for x, y in (clouds, clouds[::-1]):
            _, nearest = _host_tree(y).query(x.cpu().numpy(), workers=-1)
            yield ..., (x - y[torch.from_numpy(nearest)]).square().sum(1).mean()

    return fused(
        "Chamfer distance, 1,000,000² points of a sphere",
        lambda scaled: tuple(F.normalize(torch.randn(scaled(MILLION), 3), dim=1) for _ in range(2)),
        dense,
        pieces,
        peers=(),
        rivals={"tree": lambda x, y: _tree_distances(x, y, 1).mean() + _tree_distances(y, x, 1).mean()},
    )


def _narrow_gaussian():
    def kernel(d2):
        return (-d2 / BANDWIDTH**2).exp()

    return fused(
        f"Gaussian sum of bandwidth {BANDWIDTH}, 1,000,000²",
        lambda scaled: (torch.rand(scaled(MILLION), 3), torch.rand(scaled(MILLION), 1)),
        lambda x, v: kernel(dense_distances(x, x)) @ v,
        lambda x, v: ((rows, kernel(dense_distances(x[rows], x)) @ v) for rows in samples(x)),
        peers=("keops",),
        keops=lambda x, v: kernel(keops_distances(x, x)) @ v,
    )


def _radius():
    return fused(
        f"pairs within {RADIUS}, 1,000,000²",
        lambda scaled: (torch.rand(scaled(MILLION), 3),),
        lambda x: (dense_distances(x, x) < RADIUS**2).nonzero(),
        None,
        peers=(),
        mistakes=lambda x, pairs: wrong_pairs(x, x, RADIUS**2, pairs),
    )


def _lennard_jones():
    def inputs(scaled):
        side = round(scaled(64**3) ** (1 / 3))
        x = torch.cartesian_prod(*[torch.arange(side) * SPACING] * 3) + 0.03 * torch.randn(side**3, 3)
        return (x[torch.randperm(len(x))],)

    def box_of(x):
        return round(len(x) ** (1 / 3)) * SPACING

    def energy(r, box):
        r = r - box * torch.round(r / box)
        r2 = (r * r).sum(-1)
        inverse = 1 / torch.where(r2 > 0, r2, 1) ** 3
        return torch.where((r2 > 0) & (r2 < CUTOFF**2), 4 * (inverse * inverse - inverse), 0).sum()

    def pieces(x):
        box = box_of(x)
        pairs = _host_tree(x.double() % box, boxsize=box).query_pairs(1.01 * CUTOFF, output_type="ndarray")
        i, j = torch.from_numpy(pairs).to(x.device).T
        yield ..., 2 * energy(x[i] - x[j], box)

    return fused(
        "periodic Lennard-Jones energy and forces, 262,144 atoms",
        inputs,
        lambda x: energy(x[:, None] - x[None], box_of(x)),
        pieces,
        peers=(),
        backward=True,
    )


WORKLOADS = {
    "knn3-1m": _neighbours(MILLION),
    "knn3-100k": _neighbours(100_000),
    "chamfer-1m": _chamfer(),
    "gauss-narrow-1m": _narrow_gaussian(),
    "radius-1m": _radius(),
    "lennard-jones-grad": _lennard_jones(),
}
