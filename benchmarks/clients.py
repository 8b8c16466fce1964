"""Time programs that were written for KeOps, on KeOps and after `lazyops.keops.install()`.

It needs PyKeOps, GeomLoss and GPyTorch. A time is the median of the warm calls, in milliseconds. The `cells`
and `blocks` programs pass `ranges` that keep 5% of the blocks. The difference between the two results is
relative and in norm. In `k-means`, rounding settles a near tie either way, and the later rounds amplify that.
"""

import argparse
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch

import lazyops
from benchmarks import cells, pool, results
from lazyops._codegen.runtime import seconds_of
from lazyops._measuring import with_peak_memory

POINTS = 100_000
KEPT = 0.05
TIMED_SECONDS = 0.3
# KeOps compiles once for all sizes.
WARMING_SCALE = 0.05


def _points(count, dimensions):
    return torch.randn(count, dimensions) / dimensions**0.5


def sinkhorn(scale, dimensions, backend="online"):
    from geomloss import SamplesLoss

    loss = SamplesLoss("sinkhorn", p=2, blur=0.05, backend=backend)
    clouds = [_points(int(POINTS * scale), dimensions).requires_grad_() for _ in range(2)]
    return lambda: torch.cat(torch.autograd.grad(loss(*clouds), clouds))


def k_means(scale):
    from pykeops.torch import LazyTensor

    x = torch.randn(int(1_000_000 * scale), 128)

    def lloyd():
        centres = x[:1024].clone()
        for _ in range(10):
            distances = ((LazyTensor(x[:, None]) - LazyTensor(centres[None])) ** 2).sum(-1)
            labels = distances.argmin(dim=1).view(-1)
            counts = torch.bincount(labels, minlength=len(centres)).clamp(min=1)
            centres = torch.zeros_like(centres).index_add_(0, labels, x) / counts[:, None]
        return centres

    return lloyd


def _near_cells(count):
    """Points of the unit cube in the order of their cells, and the ranges of the closest pairs of cells."""
    from pykeops.torch import cluster

    x = torch.rand(count, 3)
    labels = cluster.grid_cluster(x, 0.1)
    ranges, centres, _ = cluster.cluster_ranges_centroids(x, labels)
    gaps = torch.cdist(centres, centres)
    keep = gaps <= gaps.flatten().kthvalue(int(KEPT * gaps.numel())).values
    return 10 * x[labels.argsort(stable=True)], cluster.from_matrix(ranges, ranges, keep)


def _random_blocks(count, dimensions, side):
    from pykeops.torch import cluster

    offsets = torch.arange(0, count + 1, side, dtype=torch.int32)
    ranges = torch.stack([offsets[:-1], offsets[1:]], 1)
    # Every block of rows keeps one on the diagonal.
    keep = torch.rand(len(ranges), len(ranges)).fill_diagonal_(0)
    keep = keep <= keep.flatten().kthvalue(max(int(KEPT * keep.numel()), 1)).values
    return _points(count, dimensions), cluster.from_matrix(ranges, ranges, keep)


def block_sparse(scale, layout, reduction="sum"):
    from pykeops.torch import LazyTensor

    x, ranges = layout(int(POINTS * scale))
    y, v = x.clone(), torch.rand(len(x), 1)

    def call():
        leaf = x.detach().requires_grad_(reduction == "gradient")
        distances = LazyTensor(leaf[:, None]).sqdist(LazyTensor(y[None]))
        distances.ranges = ranges
        if reduction == "neighbours":
            return distances.Kmin(10, dim=1)
        total = (-distances).exp() @ v
        return torch.autograd.grad(total, leaf, v)[0] if leaf.requires_grad else total

    return call


def gaussian_process(scale):
    from gpytorch.kernels.keops import MaternKernel

    kernel, x = MaternKernel(ard_num_dims=8), _points(int(POINTS * scale), 8)
    v = torch.rand(len(x), 11)
    return lambda: torch.autograd.grad((kernel(x) @ v).square().sum(), kernel.raw_lengthscale)[0]


def small_call(scale):
    from pykeops.torch import LazyTensor

    x, y, v = _points(1000, 3), _points(1000, 3), torch.rand(1000, 1)
    return lambda: (-((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1)).exp() @ v


def _blocks(dimensions, side, reduction="sum"):
    return partial(
        block_sparse, layout=partial(_random_blocks, dimensions=dimensions, side=side), reduction=reduction
    )


PROGRAMS = {
    "sinkhorn3": ("GeomLoss `online`, D=3", partial(sinkhorn, dimensions=3)),
    "sinkhorn64": ("GeomLoss `online`, D=64", partial(sinkhorn, dimensions=64)),
    "multiscale": ("GeomLoss `multiscale`, D=3", partial(sinkhorn, dimensions=3, backend="multiscale")),
    "k-means": ("10 rounds, 1,000,000×128, 1,024 centres", k_means),
    "cells": ("Gaussian sum over near cells, D=3", partial(block_sparse, layout=_near_cells)),
    "cells-grad": (
        "The same with a gradient",
        partial(block_sparse, layout=_near_cells, reduction="gradient"),
    ),
    "cells-knn": (
        "10 nearest in those cells",
        partial(block_sparse, layout=_near_cells, reduction="neighbours"),
    ),
    "blocks3": ("Gaussian sum over blocks of 1,000, D=3", _blocks(3, 1000)),
    "blocks64": ("Gaussian sum over blocks of 250, D=64", _blocks(64, 250)),
    "blocks64-knn": ("10 nearest in those blocks", _blocks(64, 250, "neighbours")),
    "gpytorch": ("GPyTorch's Matérn kernel on 11 columns, with a gradient, D=8", gaussian_process),
    "small-call": ("Gaussian sum, 1,000×1,000, D=3", small_call),
}


@cache
def _prepared(name, side, device, scale):
    if side == "lazyops":
        lazyops.keops.install()
    torch.manual_seed(0)
    with device:
        return PROGRAMS[name][1](scale)


def _warm_up(name, side, device, scale):
    _prepared(name, side, device, scale if side == "lazyops" else min(scale, WARMING_SCALE))()
    return {}


def _measure(name, side, device, scale):
    call, found = _prepared(name, side, device, scale), []
    first, peak = with_peak_memory(lambda: seconds_of(lambda: found.append(call()), device), device)
    times = [first]
    while sum(times) < TIMED_SECONDS or (len(times) < 4 and sum(times) < 10 * TIMED_SECONDS):
        times.append(seconds_of(call, device))
    milliseconds = 1000 * statistics.median(times[1:] or times)
    return {"milliseconds": milliseconds, "peak_bytes": peak, "result": found[0].double().cpu().numpy()}


def _row(name, measured):
    ours, theirs = measured["lazyops"], measured["keops"]
    row = {"Workload": f"`{name}`", "Program": PROGRAMS[name][0]}
    row |= {"lazyops": cells.time_text(ours), "KeOps": cells.time_text(theirs)}
    difference = ""
    if cells.is_timed(ours) and cells.is_timed(theirs):
        actual, reference = (torch.from_numpy(each["result"]) for each in (ours, theirs))
        difference = f"{(actual - reference).norm() / reference.norm():.0e}"
    memory = " / ".join(map(cells.memory_text, (ours, theirs)))
    return row | {"Speed-up": cells.ratio(theirs, ours), "Difference": difference, "Peak MiB": memory}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clients", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(PROGRAMS)}; by default all")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor for the number of points")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - PROGRAMS.keys():
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    names, device = arguments.names or PROGRAMS, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # A process can have only one of the two under the name pykeops.
    jobs = [(name, side) for name in names for side in ("lazyops", "keops")]
    workers = {job: pool.Worker(device, arguments.scale, pool.QUIET_KEOPS) for job in jobs}
    keops_build = subprocess.Popen([sys.executable, "-c", "import pykeops"], stdout=subprocess.DEVNULL)

    def warm(job):
        if job[1] == "keops":
            keops_build.wait()
        workers[job].run(_warm_up, *job)

    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(warm, jobs))
    rows = [
        _row(x, {side: workers[x, side].run(_measure, x, side) for side in ("lazyops", "keops")})
        for x in names
    ]
    for worker in workers.values():
        worker.stop()
    print(results.setting(device, arguments.scale, "clients"), cells.table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
