"""Histograms and medians of all distances in three dimensions, beside torch on chunks of rows."""

import torch

from benchmarks import trees
from benchmarks.pieces import fused
from benchmarks.workloads import row_chunks

BINS, DIAMETER, CUTOFF = 100, 1.75, 0.05
# Each pass of the chunked median narrows its range to one of so many bins, until the rest can be sorted.
NARROWING, SORTED = 4096, 2**24


def distances(x, y):
    return (x[:, None] - y).norm(dim=-1)


def periodic_distances(x, y):
    r = x[:, None] - y
    return (r - r.round()).norm(dim=-1)


def _chunks(x, between):
    return (between(rows, x) for rows in row_chunks(x, x.numel()))


def chunked_median(x):
    """Exact, although a bin's edges round: the last pass counts and gathers by comparisons alone."""
    low, high, rank = 0.0, DIAMETER, (len(x) ** 2 - 1) // 2
    while True:
        below, counts = 0, 0
        for d in _chunks(x, torch.cdist):
            below, counts = below + (d < low).sum(), counts + d.histc(NARROWING, low, high).long()
        found, width = int((below + counts.cumsum(0) <= rank).sum()), (high - low) / NARROWING
        low, high = low + (found - 1) * width, low + (found + 2) * width
        if counts[found] * 3 <= SORTED or width < 1e-6:
            break
    below, inside = 0, []
    for d in _chunks(x, torch.cdist):
        below += (d < low).sum()
        inside.append(d[(d >= low) & (d <= high)])
    return torch.cat(inside).kthvalue(rank - int(below) + 1).values


def radial_by_tree(x):
    i, j = trees.half_of_pairs(x, CUTOFF, boxsize=1).T
    r = x[i] - x[j]
    counts = 2 * (r - r.round()).norm(dim=-1).histc(BINS, 0, CUTOFF)
    counts[0] += len(x)
    return counts


def _points(count):
    return lambda scaled: (torch.rand(scaled(count), 3),)


def _histogram(description, count, high, between, quickest, tree=None):
    def counts(x, between):
        return (d.histc(BINS, 0, high) for d in _chunks(x, between))

    return fused(
        f"{description}, {count:,}²",
        _points(count),
        lambda x: between(x, x).histc(BINS, 0, high),
        lambda x: ((..., each) for each in counts(x, between)),
        peers=("eager", "tree"),
        eager=lambda x: sum(counts(x, quickest)),
        tree=tree,
    )


def _workloads(count, tree=None):
    return {
        "gauss": fused(
            f"Gaussian sum, as a yardstick, {count:,}²",
            _points(count),
            lambda x: (-distances(x, x).square()).exp().sum(),
            lambda x: ((..., (-d.square()).exp().sum()) for d in _chunks(x, torch.cdist)),
            peers=(),
        ),
        "histogram": _histogram(f"{BINS} bins of all distances", count, DIAMETER, distances, torch.cdist),
        "median": fused(
            f"exact median of all distances, {count:,}²",
            _points(count),
            lambda x: distances(x, x).median(),
            lambda x: [(..., chunked_median(x))],
            peers=("eager",),
            eager=chunked_median,
        ),
        "radial": _histogram(
            f"periodic radial distribution up to {CUTOFF}", count, CUTOFF, *[periodic_distances] * 2, tree
        ),
    }


ON_GPU, ON_CPU = _workloads(100_000), _workloads(10_000, radial_by_tree)
