"""Workloads that list where a condition holds."""

import torch

from benchmarks import data, mistakes, trees
from benchmarks.distances import dense_distances, expanded_distances, lazy_distances
from benchmarks.workloads import Workload, row_chunks, shape_text, tensor_text
from lazyops import LazyTensor

ROWS = 1024
ROW_LENGTHS = (1024, 2048, 4096, 6144, 10240, 20480, 40960, 77824)
DTYPES = (torch.bool, torch.int32, torch.float16, torch.bfloat16, torch.float32)
NEIGHBOURS = 30
RADIUS_SAMPLE = 1000


def nonzero(length, dtype, **fields):
    def dense(x):
        return x.nonzero()

    return Workload(
        f"nonzero of {tensor_text((ROWS, length), dtype)}, half of it set",
        lambda scaled: ((torch.rand(scaled(ROWS), scaled(length)) < 0.5).to(dtype),),
        lambda x: LazyTensor(x).nonzero(),
        dense,
        eager=dense,
        mistakes=lambda x, result: mistakes.differences(dense(x), result),
        **fields,
    )


def radius_search(rows, terms, width):
    def inputs(scaled):
        x, y, _ = data.normal(scaled(rows), scaled(terms), width)
        distances = expanded_distances(x[:RADIUS_SAMPLE], y)
        return x, y, distances.flatten().topk(NEIGHBOURS * len(distances), largest=False).values[-1].item()

    def through(distances):
        return lambda x, y, squared_radius: (distances(x, y) < squared_radius).nonzero()

    def eager(x, y, squared_radius):
        start, found = 0, []
        for chunk in row_chunks(x, len(y)):
            found.append(through(expanded_distances)(chunk, y, squared_radius))
            found[-1][:, 0] += start
            start += len(chunk)
        return torch.cat(found)

    def tree(x, y, squared_radius):
        return trees.pairs_within(x, y, squared_radius**0.5)

    return Workload(
        f"pairs within a radius, {shape_text(rows, terms, width)}",
        inputs,
        through(lazy_distances),
        through(dense_distances),
        eager=eager,
        tree=tree if width <= trees.MAX_WIDTH else None,
        mistakes=mistakes.wrong_pairs,
    )
