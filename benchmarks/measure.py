"""Time, error and peak memory of one implementation."""

import statistics
from dataclasses import dataclass

import torch

from lazyops._measuring import seconds_of, with_peak_memory

WARM_UP_SECONDS = 0.1
TIMED_SECONDS = 0.4
MIN_RUNS = 5
CHECKED_ROWS = 64
REFERENCE_ELEMENTS = 2**28


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    error: float
    peak_bytes: int | None


def with_gradients(function, cotangent):
    """Both passes of a function, as one that returns the gradients."""

    def both(*inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*inputs), inputs, cotangent)

    return both


def reference_gradients(workload, inputs, cotangent):
    """All of them in float64, from a few rows of the result at a time."""
    first, *others = (tensor.double() for tensor in inputs)
    rows = max(REFERENCE_ELEMENTS // others[0].numel(), 1)
    by_row, totals = [], [torch.zeros_like(other) for other in others]
    for chunk, weights in zip(first.split(rows), cotangent.double().split(rows), strict=True):
        own, *shared = with_gradients(workload.dense, weights)(chunk, *others)
        by_row.append(own)
        totals = [total + part for total, part in zip(totals, shared, strict=True)]
    return slice(None), [torch.cat(by_row), *totals]


def reference(workload, inputs):
    """Evenly spaced rows of the result in float64, or all of it where rows depend on each other."""
    wide = [tensor.double() if k >= workload.row_inputs else tensor for k, tensor in enumerate(inputs)]
    if not workload.row_inputs:
        return slice(None), [workload.dense(*wide)]
    rows = torch.linspace(0, len(inputs[0]) - 1, CHECKED_ROWS).long().tolist()
    by_row, whole = wide[: workload.row_inputs], wide[workload.row_inputs :]
    return rows, [
        torch.cat([workload.dense(*(x[row : row + 1].double() for x in by_row), *whole) for row in rows])
    ]


def error_of(result, exact):
    if exact.is_floating_point():
        return ((result.double() - exact).norm() / exact.norm()).item()
    return (result != exact).double().mean().item()


def measure(function, inputs, rows, exact):
    device = inputs[0].device

    def seconds():
        return seconds_of(lambda: function(*inputs), device)

    def runs(duration, at_least):
        times = []
        while len(times) < at_least or sum(times) < duration:
            times.append(seconds())
        return times

    seconds()  # compiles
    runs(WARM_UP_SECONDS, 1)
    milliseconds = 1000 * statistics.median(runs(TIMED_SECONDS, MIN_RUNS))
    result, peak = with_peak_memory(lambda: function(*inputs), device)
    results = result if isinstance(result, tuple) else (result,)
    error = max(error_of(each[rows], truth) for each, truth in zip(results, exact, strict=True))
    return Measurement(milliseconds, error, peak)
