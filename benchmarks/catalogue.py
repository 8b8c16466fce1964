"""Every workload, by section and name.

Data is float32 from `randn` unless a description says otherwise. Points for kernel sums and logsumexp are
divided by √D, and an n×n matrix for `matrix_exp` by √n. Outside the main tables a kernel sum's weights are
uniform in [0, 1], so that its terms do not cancel.
"""

from dataclasses import replace
from functools import partial

import torch

from benchmarks import (
    attention,
    bins,
    complex_sums,
    data,
    floor,
    local,
    matrices,
    scans,
    selections,
    specialists,
    sweep,
)
from benchmarks import workloads as w
from benchmarks.distances import expanded_distances

PRODUCT = (1000, 2000, 3000)
SQUARE = (100_000, 100_000)
QUERIES = (10_000, 1_000_000)
CENTRES = (1_000_000, 1024, 128)
LARGEST_KEOPS_K = 16
WITHOUT_COMPILE = ("lazyops", "fuse", "keops", "eager")
BESIDE_KEOPS = ("lazyops", "keops")
BESIDE_EAGER = ("lazyops", "eager")
BOTH_BESIDE_EAGER = ("lazyops", "fuse", "eager")
# Sections of many short calls, which a short time is enough to measure.
BRIEFLY_TIMED = ("scans", "cumsum-sizes", "nonzero-sizes", "matmul", "expm", "sweep")
FIRST_CALLS = ("first", "cpu-first")
# The sections of the manual, which a run takes by default and in this order: the most important first.
ON_GPU = ("main", "attention", "floor", "local", "bins", "complex", "hardest", "fast", "first")
ON_CPU = ("cpu", "cpu-floor", "cpu-local", "cpu-bins", "cpu-first")

MAIN = {
    "maxplus": w.product(
        "max-plus",
        PRODUCT,
        w.max_plus,
        keops=w.keops_max_plus,
        plain=lambda a, b: w.first_max_plus(a[:, None], b[None]),
    ),
    "maxplus-4096": w.product("max-plus", (4096,) * 3, w.max_plus),
    "maxplus-grad": w.product("max-plus and gradients", PRODUCT, w.first_max_plus, backward=True),
    "amaxplus-grad": w.product("the same with ties sharing the gradient", PRODUCT, w.max_plus, backward=True),
    "gauss3": w.gaussian(*SQUARE, 3),
    "gauss3-grad": w.gaussian(*SQUARE, 3, backward=True, wanted=("lazyops", "fuse", "keops", "compile")),
    "gauss3-thin": w.gaussian(100, 10_000_000, 3),
    "lse3": w.log_sum_exp(*SQUARE, 3),
    "gauss64": w.gaussian(*SQUARE, 64),
    "gauss64-grad": w.gaussian(*SQUARE, 64, backward=True, wanted=("lazyops", "fuse", "keops")),
    "lse64": w.log_sum_exp(*SQUARE, 64),
    "knn3": w.neighbours(*QUERIES, 3),
    "knn128": w.neighbours(*QUERIES, 128, wanted=WITHOUT_COMPILE),
    "argmin128": w.nearest(*CENTRES),
    "small-call": w.gaussian(1000, 1000, 3),
    "cumsum-rows": scans.scan("cumsum", (1024, 77824), 1),
    "cumsum-cols": scans.scan("cumsum", (77824, 1024), 0),
    "cumsum-1d": scans.scan("cumsum", (2**28,), 0),
    "nonzero": selections.nonzero(77824, torch.bool, wanted=BOTH_BESIDE_EAGER),
    "window-bmm": matrices.windows(1000, 100, 100_000),
    "expm4": matrices.exponential(100_000, 4, wanted=BOTH_BESIDE_EAGER),
    "expm16": matrices.exponential(100_000, 16, wanted=BOTH_BESIDE_EAGER),
    "expm64": matrices.exponential(10_000, 64, wanted=BOTH_BESIDE_EAGER),
}

# Each data set's description, and its points.
HARD_DATA = {
    "far": ("1,000 from the origin in each coordinate", data.moved(offset=1000.0)),
    "tight": ("100 clusters of radius 1e-4", data.clusters(100, 1e-4)),
    "two": ("two clusters of radius 0.01, about 1,400 apart", data.clusters(2, 1e-2, spread=1000.0)),
    "outlier": ("one point in each set at ±1e6", data.with_outlier),
    "large": ("scaled by 1e7", data.moved(scale=1e7)),
    "small": ("scaled by 1e-9", data.moved(scale=1e-9)),
    "self": ("a set against itself, squared bandwidth 0.02", data.against_itself(0.02)),
}


def _variants():
    def variant(description, formula=w.max_plus, **fields):
        return w.product(description, PRODUCT, formula, wanted=("lazyops",), **fields)

    return {
        "maxplus": variant("max-plus"),
        "maxplus-axes": variant("max-plus with extra axes", lazy=w.max_plus_with_batch_axes),
        "maxplus-index": variant("max-plus through `b[k]`", lazy=w.max_plus_by_index),
        "maxplus-sum": variant("max-plus, then a sum of one", lazy=w.max_plus_then_sum),
        "minplus": variant("min-plus", lambda a, b: (a + b).amin(2)),
        "maxtimes": variant("max-times", lambda a, b: (a * b).amax(2)),
        "l1": variant("L1 distances", lambda a, b: (a - b).abs().sum(2)),
    }


def _on_points(*sizes, **fields):
    kinds = {"gauss": w.with_bandwidth, "argmin": w.nearest, "knn": w.neighbours}
    return {name: kind(*sizes, **fields) for name, kind in kinds.items()}


def _hard():
    """On these sets |x|² + |y|² - 2x·y cancels, or leaves float16's range. KeOps subtracts coordinates."""

    def labelled(label, workload):
        return replace(workload, description=f"{workload.description}; {label}", wanted=BESIDE_KEOPS)

    sizes, found = (50_000, 50_000, 64), {}
    for name, (label, points) in HARD_DATA.items():
        kinds = _on_points(*sizes, points=points)
        if name in ("far", "tight"):
            kinds["grad"] = w.with_bandwidth(*sizes, points, backward=True)
        found |= {f"{name}-{kind}": labelled(label, workload) for kind, workload in kinds.items()}
    laplacian = w.with_bandwidth(*sizes, data.against_itself(0.02), laplacian=True)
    centres = w.nearest(*CENTRES, points=data.clusters(32, 1e-4))
    return found | {
        "self-laplace": labelled(HARD_DATA["self"][0], laplacian),
        "tight-argmin128": labelled("32 clusters of radius 1e-4", centres),
    }


def _fast():
    rivals = {
        "argmin128": specialists.flash_kmeans,
        "lse64": specialists.flash_sinkhorn,
        "knn128": specialists.flashlib,
    }
    return {
        name: replace(MAIN[name], specialist=rival, wanted=("lazyops", "fast", "specialist"))
        for name, rival in rivals.items()
    }


def _first_calls():
    found = _only(("fuse", "compile"), {name: MAIN[name] for name in ("maxplus", "gauss64")})
    return found | _only(("fuse", "flex"), {"attn64": attention.WORKLOADS["attn64"]})


def _hardest():
    """Where the tensor cores cannot be trusted, and where a peer is known to be close or ahead."""
    hard = _hard()
    return {
        "tight-gauss": hard["tight-gauss"],
        "tight-knn": hard["tight-knn"],
        "top1024": _top_k()["d64-k1024"],
        "cdist512-grad": floor.WIDE_DISTANCES,
        "cosine-float64": replace(
            sweep.workload(sweep.Point("cosine", 64, storage="float64")), wanted=BESIDE_EAGER
        ),
        "one-query": attention.one_query(),
        "one-row": replace(_few_outputs()["lse-1"], wanted=("lazyops", "fuse", "compile")),
        "short-cumsum": _cumsum_sizes()["1d-65536"],
        "cumprod": replace(_scans()["cumprod-1d"], wanted=BESIDE_EAGER),
        "expm128": _exponentials()["expm128"],
    }


def _top_k():
    found = {}
    for sizes in ((*QUERIES, 3), (*QUERIES, 128), (*SQUARE, 64)):
        found[f"d{sizes[2]}-min"] = w.least_distance(*sizes, wanted=("lazyops", "tree"))
        for k in (1, 10, 16, 128, 1024):
            wanted = ("lazyops", "keops", "eager") if k <= LARGEST_KEOPS_K else ("lazyops", "eager")
            found[f"d{sizes[2]}-k{k}"] = w.neighbours(*sizes, k=k, wanted=(*wanted, "tree"))
    return found


def _few_outputs():
    found, wanted = {}, ("lazyops", "compile", "eager", "tree")
    for rows in (1, 100):
        sizes = (rows, 10_000_000, 3)
        found |= {
            f"sum-{rows}": w.gaussian(*sizes, torch.rand, wanted=wanted),
            f"lse-{rows}": w.log_sum_exp(*sizes, wanted=wanted),
            f"argmin-{rows}": w.nearest(*sizes, wanted=wanted),
            f"top10-{rows}": w.neighbours(*sizes, wanted=wanted),
            f"grad-{rows}": w.gaussian(*sizes, torch.rand, backward=True, wanted=wanted),
        }
    return found


def _scans():
    """torch reverses a `cumsum` with two flips, and takes a recurrence by a log-depth doubling scan."""
    layouts = {"1d": ((2**26,), 0), "rows": ((1024, 77824), 1), "cols": ((77824, 1024), 0)}
    kinds = {name: partial(scans.scan, name) for name in ("cumprod", "cummax", "logcumsumexp")}
    kinds["reversed"] = scans.reversed_cumsum
    found = {
        f"{name}-{label}": kind(*layout) for name, kind in kinds.items() for label, layout in layouts.items()
    } | {
        "count": scans.running_count(2**26),
        "recurrence": scans.recurrence(8, 8192, 1024),
        "recurrence-grad": scans.recurrence(8, 8192, 1024, backward=True),
        "pairwise": scans.pairwise(30_000, 30_000, 3),
    }
    return _only((*BESIDE_EAGER, "copy"), found)


def _cumsum_sizes():
    found = {f"1d-{2**power}": scans.scan("cumsum", (2**power,), 0) for power in range(10, 25, 2)}
    for dtype in (torch.float16, torch.bfloat16):
        for length in (1024, 6144, 20480, 77824):
            found[f"{w.dtype_name(dtype)}-{length}"] = scans.scan("cumsum", (1024, length), 1, dtype)
    return _only(BESIDE_EAGER, found)


def _nonzero_sizes():
    found = {
        f"{w.dtype_name(dtype)}-{length}": selections.nonzero(length, dtype)
        for length in selections.ROW_LENGTHS
        for dtype in selections.DTYPES
    }
    found |= {f"radius{width}": selections.radius_search(*SQUARE, width) for width in (3, 64)}
    return _only((*BESIDE_EAGER, "tree"), found)


def _products():
    found = {f"square{size}": matrices.product((size, size), (size, size)) for size in (256, 1024, 4096)}
    found |= {
        "batched": matrices.product((64, 128, 128), (64, 128, 128)),
        "transposed": matrices.product((1024, 1024), (1024, 1024), transposed=True),
        "vector": matrices.product((4096, 4096), (4096,)),
        "float16": matrices.product((4096, 4096), (4096, 4096), torch.float16),
    }
    return _only(BESIDE_EAGER, found)


def _exponentials():
    batches = {2: 100_000, 3: 100_000, 8: 100_000, 32: 10_000, 128: 1000}
    found = {f"expm{size}": matrices.exponential(batch, size) for size, batch in batches.items()}
    found |= {f"expm{size}-float64": matrices.exponential(100_000, size, torch.float64) for size in (4, 16)}
    found["expm16-grad"] = matrices.exponential(100_000, 16, backward=True)
    return _only(BESIDE_EAGER, found)


def _cpu():
    square, smaller = (20_000, 20_000), (10_000, 10_000)
    return {
        "gauss3": w.gaussian(*square, 3),
        "maxplus": w.product("max-plus", (1000,) * 3, w.max_plus, keops=w.keops_max_plus),
        "knn3": w.neighbours(4000, 100_000, 3),
        "knn128": w.neighbours(2000, 50_000, 128, wanted=("lazyops", "fuse", "compile", "eager")),
        "lse3": w.log_sum_exp(*square, 3),
        "gauss3-grad": w.gaussian(*smaller, 3, backward=True),
        "gauss64": w.gaussian(*smaller, 64),
        "cumsum-1d": scans.scan("cumsum", (2**25,), 0),
        "cumsum-rows": scans.scan("cumsum", (512, 65536), 1),
        "cumsum-cols": scans.scan("cumsum", (512, 65536), 0),
        "expm4": matrices.exponential(100_000, 4),
        "radius3": selections.radius_search(*square, 3),
        # Splitting into chunks and joining them would be a good part of so short a call.
        "small-call": replace(
            w.gaussian(100, 100, 3), eager=lambda x, y, v: (-expanded_distances(x, y)).exp() @ v
        ),
    }


def _cpu_first_calls():
    found = {
        "gauss3": w.gaussian(2000, 2000, 3),
        "maxplus": w.product("max-plus", (256,) * 3, w.max_plus, keops=w.keops_max_plus),
    }
    return _only(("fuse", "keops", "compile"), found)


def _only(columns, workloads):
    return {name: replace(workload, wanted=columns) for name, workload in workloads.items()}


SECTIONS = {
    "main": MAIN,
    "floor": floor.ON_GPU,
    "attention": attention.WORKLOADS,
    "local": local.ON_GPU,
    "complex": complex_sums.WORKLOADS,
    "bins": bins.ON_GPU,
    "hardest": _hardest(),
    "variants": _variants(),
    "fast": _fast(),
    "digits": _on_points(*SQUARE, 64, points=data.digits, wanted=("lazyops", *w.PEERS)),
    "hard": _hard(),
    "topk": _top_k(),
    "few": _few_outputs(),
    "scans": _scans(),
    "cumsum-sizes": _cumsum_sizes(),
    "nonzero-sizes": _nonzero_sizes(),
    "matmul": _products(),
    "expm": _exponentials(),
    "first": _first_calls(),
    "sweep": {point.name: sweep.workload(point) for point in sweep.POINTS},
    "cpu": _cpu(),
    "cpu-floor": floor.ON_CPU,
    "cpu-local": local.ON_CPU,
    "cpu-bins": bins.ON_CPU,
    "cpu-first": _cpu_first_calls(),
}
WORKLOADS = {
    f"{section}/{name}": workload for section, named in SECTIONS.items() for name, workload in named.items()
}
