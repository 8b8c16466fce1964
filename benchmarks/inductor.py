"""Lets torch.compile build its kernels while the device is busy, and tune them when it is idle."""

from contextlib import contextmanager, suppress
from itertools import pairwise
from unittest import mock

import torch

COMPILING_MEMORY_FRACTION = 0.05
TUNING_RUNS = 3
SHORT_MILLISECONDS, LONG_MILLISECONDS = 0.1, 50


def lift_recompile_limit():
    """Workloads share their functions' code."""
    from torch._dynamo import config

    config.recompile_limit = config.accumulated_recompile_limit


def brief_tuning():
    """Inductor gives each candidate many runs. Only the shortest kernels need that to be ranked."""
    from torch._inductor.runtime.benchmarking import benchmarker

    thorough = benchmarker.benchmark_gpu

    def milliseconds(launch, *arguments, **options):
        first = _least_milliseconds(launch, 1)
        if first > LONG_MILLISECONDS:
            return first
        least = _least_milliseconds(launch, TUNING_RUNS)
        return least if least > SHORT_MILLISECONDS else thorough(launch, *arguments, **options)

    return mock.patch.object(benchmarker, "benchmark_gpu", milliseconds)


def _least_milliseconds(launch, runs):
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    for event in events:
        launch()
        event.record()
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events))


class _Launched(Exception):
    pass


def _refuse_launch(*arguments, **keywords):
    raise _Launched


@contextmanager
def compiling_only(device):
    """Stop torch.compile at its first launch. That launch tunes the kernel, which needs an idle device."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_per_process_memory_fraction(COMPILING_MEMORY_FRACTION)
    try:
        with (
            mock.patch("torch._inductor.runtime.triton_heuristics.CachingAutotuner.run", _refuse_launch),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            suppress(_Launched, torch.OutOfMemoryError),
        ):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
