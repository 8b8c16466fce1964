"""Time, error and peak memory of one implementation."""

import statistics
from dataclasses import dataclass

import torch

from lazyops._measuring import seconds_of, with_peak_memory

WARM_UP_SECONDS = 0.1
TIMED_SECONDS = 0.4
MIN_RUNS = 5
CHECKED_ROWS = 64


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    error: float
    peak_bytes: int | None


def reference(workload, inputs):
    """Evenly spaced rows of the result in float64, or all of it where rows depend on each other."""
    wide = [tensor.double() if k >= workload.row_inputs else tensor for k, tensor in enumerate(inputs)]
    if not workload.row_inputs:
        return slice(None), workload.dense(*wide)
    rows = torch.linspace(0, len(inputs[0]) - 1, CHECKED_ROWS).long().tolist()
    by_row, whole = wide[: workload.row_inputs], wide[workload.row_inputs :]
    return rows, torch.cat(
        [workload.dense(*(x[row : row + 1].double() for x in by_row), *whole) for row in rows]
    )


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
    if exact.is_floating_point():
        error = (result[rows].double() - exact).norm() / exact.norm()
    else:
        error = (result[rows] != exact).double().mean()
    return Measurement(milliseconds, error.item(), peak)
