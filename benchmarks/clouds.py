"""Times local formulas at growing sizes, on uneven data, and where nothing can be skipped.

The density is the same at every size. A cell has the milliseconds, then the error on sampled rows against
float64, and the peak MiB.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import lazyops
from benchmarks import cells, local, results, trees
from benchmarks.distances import dense_distances
from benchmarks.mistakes import wrong_pairs
from benchmarks.promises import allowed_error, relative_error
from benchmarks.sampling import spaced
from lazyops import _options
from lazyops._codegen.runtime import seconds_of
from lazyops._codegen.schedule.local import Limits
from lazyops._measuring import with_peak_memory

SIZES = {"cuda": (10**5, 10**6, 10**7), "cpu": (10**4, 10**5, 10**6)}
# Where every pair is visited.
DENSE_SIZE = {"cuda": 100_000, "cpu": 20_000}
TIMED_SECONDS, MOST_RUNS = 0.2, 9
REFERENCE_PAIRS = 2**25
CLUSTERS, COPIES = 200, 20


class Formula(NamedTuple):
    ours: Callable
    # Takes the inputs and a result, and gives its error and the most that is allowed.
    check: Callable
    tree: Callable | None = None


def _on_sampled_rows(dense, error, x, others, result):
    """`dense` takes some rows of x, and all of the others."""
    rows = spaced(x)

    def reference(dtype):
        whole, chunks = [each.to(dtype) for each in others], rows.split(max(REFERENCE_PAIRS // len(x), 1))
        return torch.cat([dense(x[chunk].to(dtype), *whole) for chunk in chunks])

    exact = reference(torch.float64)
    return error(result[rows], exact), allowed_error(x.dtype, error(reference(x.dtype), exact), exact.numel())


def _worst_error(result, truth):
    """In a norm, an outlier's row would hide the others."""
    return torch.where(result == truth, 0, (result - truth) / truth).abs().nan_to_num(math.inf).max().item()


def _by_rows(dense, tree=None):
    def check(x, *others_and_result):
        *others, result = others_and_result
        return _on_sampled_rows(dense, _worst_error, x, others, result)

    return Formula(lazyops.fuse(dense), check, tree)


def _gaussian(bandwidth):
    return _by_rows(lambda x, y, v: (-dense_distances(x, y) / bandwidth**2).exp() @ v)


def _forces():
    energy = lazyops.fuse(lambda x: local.energy(x[:, None] - x[None], local.box_of(x)))

    def gradient(function, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x)[0]

    def of_rows(rows, x):
        return gradient(lambda own: 2 * local.energy(own[:, None] - x, local.box_of(x)), rows)

    return Formula(
        partial(gradient, energy), lambda x, result: _on_sampled_rows(of_rows, relative_error, x, [x], result)
    )


NEIGHBOURS = _by_rows(local.least_distances, partial(trees.least_distances, k=local.NEIGHBOURS))
NEAREST = _by_rows(
    lambda x, y: dense_distances(x, y).amin(1), lambda x, y: trees.least_distances(x, y, 1).flatten()
)
RADIUS = Formula(
    lazyops.fuse(lambda x, y: (dense_distances(x, y) < local.RADIUS**2).nonzero()),
    lambda x, y, pairs: (wrong_pairs(x, y, local.RADIUS**2, pairs), 0),
    partial(trees.pairs_within, radius=local.RADIUS),
)


def cube(count):
    """Two clouds with a million points to the unit of volume."""
    return tuple(torch.rand(count, 3) * (count / local.MILLION) ** (1 / 3) for _ in range(2))


def clusters(count):
    """Their populations and their widths each span two orders of magnitude."""
    centres, widths = torch.rand(CLUSTERS, 3), 10 ** (-4 + 2 * torch.rand(CLUSTERS, 1))
    populations = 10 ** (2 * torch.rand(CLUSTERS))
    labels = (torch.multinomial(populations, count, replacement=True) for _ in range(2))
    return tuple(centres[each] + widths[each] * torch.randn(count, 3) for each in labels)


def sphere(count):
    return tuple(F.normalize(torch.randn(count, 3), dim=1) for _ in range(2))


def duplicates(count):
    distinct = torch.rand(count // COPIES, 3)
    return tuple(distinct[torch.randint(len(distinct), (count,))] for _ in range(2))


def with_outlier(count):
    x, y = cube(count)
    x[0], y[0] = 1e6, -1e6
    return x, y


def equal(count):
    return tuple(torch.full((count, 3), 0.5) for _ in range(2))


def weighted(points):
    return lambda count: (*points(count), torch.rand(count, 1))


KNN = f"{local.NEIGHBOURS} nearest neighbours"
GROWING = {
    KNN: (NEIGHBOURS, cube),
    "Nearest distance": (NEAREST, cube),
    "Narrow Gaussian sum": (_gaussian(local.BANDWIDTH), weighted(cube)),
    "Pairs within a radius": (RADIUS, cube),
    "Periodic Lennard-Jones with forces": (_forces(), lambda count: (local.lattice(count),)),
}
UNEVEN = {
    "A cube": cube,
    f"{CLUSTERS} tight clusters of unequal sizes": clusters,
    "A sphere's surface": sphere,
    f"About {COPIES} copies of each point": duplicates,
    "A cube and one far outlier": with_outlier,
}
NOT_LOCAL = {
    f"{KNN}, all points equal": (NEIGHBOURS, equal),
    "Wide Gaussian sum": (_gaussian(1.0), weighted(cube)),
}


def dense_path():
    overrides = _options.current.get().overrides.changed(Limits, min_pairs=math.inf, min_cpu_pairs=math.inf)
    return _options.changed(overrides=overrides)


def _inputs(points, count, device):
    torch.manual_seed(0)
    with device:
        return points(count)


def _measured(function, check, inputs):
    device, call = inputs[0].device, partial(function, *inputs)
    error, allowed = check(*inputs, call())
    first, peak = with_peak_memory(lambda: seconds_of(call, device), device)
    times = [first]
    while sum(times) < TIMED_SECONDS and len(times) < MOST_RUNS:
        times.append(seconds_of(call, device))
    milliseconds = 1000 * statistics.median(times)
    return {"milliseconds": milliseconds, "error": error, "accurate": error <= allowed, "peak_bytes": peak}


def _ours(formula, inputs):
    return _measured(formula.ours, formula.check, inputs)


def _text(record):
    return f"{cells.time_text(record)} ({cells.error_text(record)}, {cells.memory_text(record)} MiB)"


def _tree_text(formula, inputs):
    try:
        record = _measured(formula.tree, formula.check, inputs)
    except ModuleNotFoundError:
        return "not installed"
    return f"{cells.time_text(record)} ({cells.error_text(record)})"


def growth(device, with_trees):
    titles = [f"{count:,} points" for count in SIZES[device.type]]
    for name, (formula, points) in GROWING.items():
        inputs = [_inputs(points, count, device) for count in SIZES[device.type]]
        records = [_ours(formula, each) for each in inputs]
        steps = " / ".join(map(cells.ratio, records[1:], records))
        yield {"Formula": name, **dict(zip(titles, map(_text, records), strict=True)), "Steps": steps}
        if with_trees and formula.tree:
            texts = [_tree_text(formula, each) for each in inputs]
            yield {"Formula": "The same by a KD-tree", **dict(zip(titles, texts, strict=True)), "Steps": ""}


def uneven(device, with_trees):
    count, in_cube = SIZES[device.type][1], None
    for name, points in UNEVEN.items():
        inputs = _inputs(points, count, device)
        record = _ours(NEIGHBOURS, inputs)
        in_cube = in_cube or record
        row = {f"{KNN} of {count:,} points": name, "lazyops": _text(record)}
        row["Time over the cube's"] = cells.ratio(record, in_cube)
        yield row | ({cells.TITLES["tree"]: _tree_text(NEIGHBOURS, inputs)} if with_trees else {})


def dense(device, with_trees):
    """A tree is left out: it has no sums, and visits every pair of equal points."""
    count = DENSE_SIZE[device.type]
    for name, (formula, points) in NOT_LOCAL.items():
        inputs = _inputs(points, count, device)
        record = _ours(formula, inputs)
        with dense_path():
            plain = _ours(formula, inputs)
        row = {f"{count:,} points": name, "lazyops": _text(record), "Dense path": _text(plain)}
        yield row | {"Time over the dense path's": cells.ratio(record, plain)}


TABLES = {table.__name__: table for table in (growth, uneven, dense)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clouds", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES, help="print only these tables")
    parser.add_argument("--no-trees", action="store_true", help="leave out the KD-trees, which take longer")
    arguments, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(results.setting(device, 1, "clouds"))
    for name in arguments.only:
        print(flush=True)
        for number, row in enumerate(TABLES[name](device, not arguments.no_trees)):
            print(cells.line(row.values()) if number else cells.table([row]), flush=True)


if __name__ == "__main__":
    main()
