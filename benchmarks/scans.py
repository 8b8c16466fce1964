"""Workloads that scan along an axis."""

from functools import partial

import torch

import lazyops
from benchmarks import data, mistakes
from benchmarks.distances import expanded_distances, lazy_distances
from benchmarks.workloads import Workload, row_chunks, shape_text, tensor_text
from lazyops import LazyTensor


def scan(name, shape, dim, dtype=torch.float32):
    """`name` is a method that tensors and LazyTensors share."""

    def inputs(scaled):
        x = torch.randn(*map(scaled, shape), dtype=dtype)
        # Factors this near 1 keep a whole product near 1.
        return ((x / x.shape[dim] ** 0.5).exp() if name == "cumprod" else x,)

    function = getattr(torch, name)

    def dense(x):
        return function(x, dim)

    return Workload(
        f"{name} of {tensor_text(shape, dtype)}, dim {dim}",
        inputs,
        lambda x: getattr(LazyTensor(x), name)(dim),
        dense,
        row_inputs=0,
        eager=dense,
        copy=torch.clone,
        mistakes=partial(mistakes.wrong_running_maxima, dim) if name == "cummax" else None,
    )


def reversed_cumsum(shape, dim):
    def dense(x):
        return x.flip(dim).cumsum(dim).flip(dim)

    return Workload(
        f"reversed cumsum of {tensor_text(shape)}, dim {dim}",
        lambda scaled: (torch.randn(*map(scaled, shape)),),
        lambda x: LazyTensor(x).cumsum(dim, reverse=True),
        dense,
        row_inputs=0,
        eager=dense,
        copy=torch.clone,
    )


def running_count(length):
    def dense(column):
        return column.flatten().cumsum(0)[:, None]

    return Workload(
        f"cumsum of {tensor_text((length, 1), torch.bool)}, dim 0",
        lambda scaled: (torch.rand(scaled(length), 1) < 0.5,),
        lambda column: LazyTensor(column).cumsum(0),
        dense,
        copy=torch.clone,
        mistakes=lambda column, result: mistakes.differences(dense(column), result),
    )


def recurrence(batch, length, width, backward=False):
    def inputs(scaled):
        shape = batch, scaled(length), scaled(width)
        return 1 - torch.rand(shape) / 10, torch.randn(shape)

    return Workload(
        f"h = a·h + b{' and gradients' * backward}, {tensor_text((batch, length, width))}, dim 1",
        inputs,
        lambda a, b: lazyops.associative_scan(_one_step_after_another, (a, b), 1)[1],
        recurrence_by_doubling,
        row_inputs=2,
        row_axis=2,
        eager=recurrence_by_doubling,
        copy=None if backward else lambda a, b: b.clone(),
        backward=backward,
        cotangent_shape=lambda a, b: b.shape,
    )


def pairwise(rows, terms, width):
    return Workload(
        f"`exp(-d²).cumsum(0).amax(1)`, {shape_text(rows, terms, width)}",
        lambda scaled: data.unit(scaled(rows), scaled(terms), width)[:2],
        lambda x, y: (-lazy_distances(x, y)).exp().cumsum(0, lazy=True).amax(1),
        _pairwise_in_chunks,
        row_inputs=0,
        eager=_pairwise_in_chunks,
    )


def _one_step_after_another(earlier, later):
    (a1, b1), (a2, b2) = earlier, later
    return a1 * a2, a2 * b1 + b2


def recurrence_by_doubling(a, b):
    step, length = 1, b.shape[1]
    while step < length:
        b = torch.cat([b[:, :step], torch.addcmul(b[:, step:], a[:, step:], b[:, :-step])], 1)
        if 2 * step < length:
            a = torch.cat([a[:, :step], a[:, step:] * a[:, :-step]], 1)
        step *= 2
    return b


def _pairwise_in_chunks(x, y):
    carry, largest = 0, []
    for chunk in row_chunks(x, len(y)):
        sums = expanded_distances(chunk, y).neg_().exp_()
        sums[0] += carry
        carry = sums.cumsum_(0)[-1].clone()
        largest.append(sums.amax(1))
    return torch.cat(largest)
