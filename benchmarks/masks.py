"""Times formulas over many clouds with a batch vector, and ten times as many, on the GPU if there is one.

The last column times one cloud, where the mask can skip nothing, against the same formula with no mask.
"""

import argparse
import math
import statistics
from functools import partial

import torch

from benchmarks import trees
from lazyops import LazyTensor
from lazyops._codegen.runtime import seconds_of

POINTS, NEIGHBOURS, RADIUS = 1000, 16, 0.15
CHECKED_CLOUDS = 3


def _where(value, mask, filling):
    return value if mask is None else value.where(mask, filling)


def knn(distances, mask):
    return _where(distances, mask, torch.inf).topk(NEIGHBOURS, dim=1, largest=False).values


def radius_search(distances, mask):
    is_near = distances < RADIUS**2
    return (is_near if mask is None else is_near & mask).nonzero()


def kernel_sum(distances, mask):
    return _where((-distances / RADIUS**2).exp(), mask, 0).sum(dim=1)


def lazily(formula, x, batch):
    mask = None if batch is None else LazyTensor(batch)[:, None] == batch
    return formula(LazyTensor(x)[:, None].sqdist(x), mask)


def by_tree(formula, x, batch):
    """One tree for all clouds, which are set far apart on a grid, in float64 to keep their digits."""
    side = math.ceil((int(batch[-1]) + 1) ** (1 / 3))
    x = x.double() + 3 * torch.stack(torch.unravel_index(batch, (side,) * 3), 1)
    return trees.least_distances(x, x, NEIGHBOURS) if formula is knn else trees.pairs_within(x, x, RADIUS)


def clouds(count, device):
    """Their sizes differ, and no boundary is that of a tile."""
    batch = torch.randint(count, (count * POINTS,), device=device).sort().values
    return torch.rand(len(batch), 3, device=device), batch


def is_right(formula, result, x, batch):
    """For a few clouds, against dense float64. A pair at the radius may go either way."""
    for cloud in torch.linspace(0, int(batch[-1]), CHECKED_CLOUDS).long().tolist():
        (own,) = (batch == cloud).nonzero(as_tuple=True)
        distances = (
            torch.cdist(x[own].double(), x[own].double(), compute_mode="donot_use_mm_for_euclid_dist") ** 2
        )
        if formula is radius_search:
            pairs = result[(result[:, 0] >= own[0]) & (result[:, 0] <= own[-1])] - own[0]
            if pairs.min() < 0 or pairs.max() >= len(own):
                return False
            found = torch.zeros_like(distances, dtype=torch.bool).index_put_(
                tuple(pairs.T), x.new_ones(()).bool()
            )
            if ((found != (distances < RADIUS**2)) & ((distances - RADIUS**2).abs() > 1e-8)).any():
                return False
        elif not torch.allclose(result[own].double(), formula(distances, None), rtol=1e-5, atol=1e-9):
            return False
    return True


def milliseconds(formula, x, batch, way=lazily):
    call = partial(way, formula, x, batch)
    call()
    return 1000 * statistics.median(seconds_of(call, x.device) for _ in range(3))


def verdict(formula, x, batch, way=lazily):
    return "" if is_right(formula, way(formula, x, batch), x, batch) else " WRONG"


def tree_text(formula, x, batch, is_checked=True):
    if formula is kernel_sum:
        return ""
    try:
        time = milliseconds(formula, x, batch, by_tree)
    except ModuleNotFoundError as error:
        return f" [no {error.name}]"
    return f" [KD-tree {time:.3g} ms{verdict(formula, x, batch, by_tree) if is_checked else ''}]"


def main():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.masks", description=__doc__)
    usual = [100, 1000, 10_000] if device.type == "cuda" else [20, 200]
    parser.add_argument("--clouds", type=int, nargs="+", default=usual, help=f"of about {POINTS} points")
    parser.add_argument("--no-trees", action="store_true", help="leave out the KD-trees, which take longer")
    arguments = parser.parse_args()
    counts, beside = arguments.clouds, (lambda *_, **__: "") if arguments.no_trees else tree_text
    torch.manual_seed(0)
    for formula in (knn, radius_search, kernel_sum):
        cells, before = [], None
        for count in counts:
            x, batch = clouds(count, device)
            time = milliseconds(formula, x, batch)
            notes = verdict(formula, x, batch) + beside(formula, x, batch)
            cells.append(f"{count} clouds {time:.3g} ms{f' ({time / before:.1f}x)' if before else ''}{notes}")
            before = time
        x, batch = clouds(counts[0], device)
        x *= counts[0] ** (1 / 3)  # the same density
        batch = torch.zeros_like(batch)
        masked, plain = (milliseconds(formula, x, each) for each in (batch, None))
        print(
            f"{formula.__name__}: {', '.join(cells)}; one cloud {masked:.3g} ms, with no mask {plain:.3g} ms"
            + beside(formula, x, batch, is_checked=False),
            flush=True,
        )


if __name__ == "__main__":
    main()
