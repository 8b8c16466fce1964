"""Formulas in three dimensions to which only near pairs matter. A peer's time includes building its tree.

The references for the Chamfer distance and the Lennard-Jones forces take their pairs from SciPy's tree.
"""

import torch
import torch.nn.functional as F

from benchmarks import trees
from benchmarks.distances import dense_distances, keops_distances
from benchmarks.mistakes import wrong_pairs
from benchmarks.pieces import by_rows, fused, samples

MILLION, NEIGHBOURS = 10**6, 16
BANDWIDTH, RADIUS, CUTOFF, SPACING = 0.01, 0.02, 2.5, 1.1


def least_distances(x, y):
    return dense_distances(x, y).topk(NEIGHBOURS, largest=False).values


def lattice(count):
    """About so many atoms, in no order."""
    side = round(count ** (1 / 3))
    x = torch.cartesian_prod(*[torch.arange(side) * SPACING] * 3) + 0.03 * torch.randn(side**3, 3)
    return x[torch.randperm(len(x))]


def box_of(x):
    return round(len(x) ** (1 / 3)) * SPACING


def energy(r, box):
    """Lennard-Jones, for the differences of atoms in a periodic box."""
    r = r - box * torch.round(r / box)
    r2 = (r * r).sum(-1)
    inverse = 1 / torch.where(r2 > 0, r2, 1) ** 3
    return torch.where((r2 > 0) & (r2 < CUTOFF**2), 4 * (inverse * inverse - inverse), 0).sum()


def _neighbours(count):
    return fused(
        f"{NEIGHBOURS} least squared distances, {count:,}²",
        lambda scaled: (torch.rand(scaled(count), 3), torch.rand(scaled(count), 3)),
        least_distances,
        by_rows(least_distances, samples),
        peers=("tree",),
        tree=lambda x, y: trees.least_distances(x, y, NEIGHBOURS),
    )


def _chamfer():
    def dense(x, y):
        d2 = dense_distances(x, y)
        return d2.amin(0).mean() + d2.amin(1).mean()

    def pieces(*clouds):
        for x, y in (clouds, clouds[::-1]):
            _, nearest = trees.on_host(y, balanced_tree=False).query(x.cpu().numpy(), workers=-1)
            yield ..., (x - y[torch.from_numpy(nearest)]).square().sum(1).mean()

    return fused(
        "Chamfer distance, 1,000,000² points of a sphere",
        lambda scaled: tuple(F.normalize(torch.randn(scaled(MILLION), 3), dim=1) for _ in range(2)),
        dense,
        pieces,
        peers=("tree",),
        tree=lambda x, y: trees.least_distances(x, y, 1).mean() + trees.least_distances(y, x, 1).mean(),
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


def _radius(count, radius, **fields):
    return fused(
        f"pairs within {radius}, {count:,}²",
        lambda scaled: (torch.rand(scaled(count), 3),),
        lambda x: (dense_distances(x, x) < radius**2).nonzero(),
        None,
        peers=("tree",),
        mistakes=lambda x, pairs: wrong_pairs(x, x, radius**2, pairs),
        **fields,
    )


def _all_pairs(x, half):
    pairs = torch.cat([half, half.flip(1), torch.arange(len(x))[:, None].expand(-1, 2)])
    return pairs[(pairs[:, 0] * len(x) + pairs[:, 1]).argsort()]


def _lennard_jones():
    def pieces(x):
        box = box_of(x)
        pairs = trees.half_of_pairs(x.double() % box, 1.01 * CUTOFF, boxsize=box, balanced_tree=False)
        i, j = pairs.to(x.device).T
        yield ..., 2 * energy(x[i] - x[j], box)

    return fused(
        "periodic Lennard-Jones energy and forces, 262,144 atoms",
        lambda scaled: (lattice(scaled(64**3)),),
        lambda x: energy(x[:, None] - x[None], box_of(x)),
        pieces,
        peers=(),
        backward=True,
    )


ON_GPU = {
    "knn3-1m": _neighbours(MILLION),
    "knn3-100k": _neighbours(100_000),
    "chamfer-1m": _chamfer(),
    "gauss-narrow-1m": _narrow_gaussian(),
    "radius-1m": _radius(MILLION, RADIUS, tree=lambda x: trees.pairs_within(x, x, RADIUS)),
    "lennard-jones-grad": _lennard_jones(),
}
ON_CPU = {
    "knn3-100k": _neighbours(100_000),
    "radius-100k": _radius(
        100_000,
        2 * RADIUS,
        tree=lambda x: trees.half_of_pairs(x, 2 * RADIUS),
        conversions={"tree": _all_pairs},
    ),
}
