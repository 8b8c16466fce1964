"""Lets torch.compile build its kernels while the device is busy, and tune them when it is idle."""

from contextlib import contextmanager, nullcontext, suppress
from itertools import pairwise
from unittest import mock

import torch

COMPILING_MEMORY_FRACTION = 0.05
TUNING_RUNS = 3


def lift_recompile_limit():
    """Workloads share their functions' code."""
    from torch._dynamo import config

    config.recompile_limit = config.accumulated_recompile_limit


def brief_tuning(device):
    """Inductor gives each candidate tens of milliseconds. A few runs rank kernels of this size."""
    if device.type != "cuda":
        return nullcontext()
    from torch._inductor.runtime.benchmarking import benchmarker

    return mock.patch.object(benchmarker, "benchmark_gpu", _least_milliseconds)


def _least_milliseconds(launch, *arguments, **options):
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TUNING_RUNS + 1)]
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
