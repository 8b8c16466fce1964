"""Warm up one implementation of one workload, then take its time, error and peak memory.

A time is wall-clock, from an idle device to an idle device. A call that takes longer than the whole allowance
runs twice: to warm up, and to be timed.
"""

import statistics
from contextlib import nullcontext
from functools import cache

import torch

from benchmarks.accuracy import beside_dense, error_and_allowance
from benchmarks.catalogue import BRIEFLY_TIMED, WORKLOADS
from benchmarks.inductor import brief_tuning, compiling_only, lift_recompile_limit
from benchmarks.pieces import Fused
from benchmarks.promises import allowed_bytes
from lazyops._codegen.runtime import seconds_of
from lazyops._measuring import with_peak_memory

TIMED_SECONDS = 0.2
BRIEF_SECONDS = 0.04
MIN_RUNS = 5
# A slow call gets fewer runs: none starts after this many times the timed seconds.
PATIENCE = 2
SMALL_SCALE = 0.01


def warm_up(key, column, device, scale):
    """Compile, with as little use of the device as may be, since other processes are doing the same."""
    compiles_once_for_all_sizes = column in ("keops", "eager", "copy", "tree")
    call, _, _ = _prepared(
        key, column, device, min(scale, SMALL_SCALE) if compiles_once_for_all_sizes else scale
    )
    with compiling_only(device) if column == "compile" else nullcontext():
        call()
    return {}


def measure(key, column, device, scale):
    call, inputs, cotangent = _prepared(key, column, device, scale)
    duration = BRIEF_SECONDS if key.split("/")[0] in BRIEFLY_TIMED else TIMED_SECONDS
    workload, times, results = WORKLOADS[key], [], []
    if column == "compile" and device.type == "cuda":
        with brief_tuning():
            call()
    _times(call, device, duration / 4, 1)
    _, peak = with_peak_memory(
        lambda: times.append(seconds_of(lambda: results.append(call()), device)), device
    )
    times = _times(call, device, duration, MIN_RUNS, times)
    timing = {"milliseconds": 1000 * statistics.median(times), "runs": len(times)}
    if column == "copy":
        return timing
    (result,) = results
    if column == "tree" and device.type == "cuda":
        peak = None  # cupy has its own allocator
    tensors = [*filter(torch.is_tensor, inputs), *(result if isinstance(result, tuple) else [result])]
    data_bytes = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    measured = timing | {"peak_bytes": peak, "data_bytes": data_bytes}
    if not isinstance(workload, Fused):
        error, allowance = error_and_allowance(workload, inputs, cotangent, result)
        return measured | {"error": error, "accurate": error <= allowance}
    # This reference takes seconds, so a peer is checked only at a reduced scale. It has dense torch's error.
    if column in ("compile", "eager") or (column != "fuse" and scale == 1):
        return measured
    if column in workload.conversions:
        result = (workload.conversions[column](*inputs, *result),)
    return (
        measured
        | beside_dense(workload, inputs, result)
        | {"allowed_bytes": allowed_bytes(data_bytes, device)}
    )


def median_milliseconds(key, column, device):
    call, _, _ = _prepared(key, column, device, 1)
    call()
    return 1000 * statistics.median(_times(call, device, TIMED_SECONDS, MIN_RUNS))


def _times(call, device, duration, at_least, earlier=()):
    times, total = list(earlier), sum(earlier)
    while total < (duration if len(times) >= at_least else PATIENCE * duration):
        times.append(seconds_of(call, device))
        total += times[-1]
    return times


@cache
def _implementation(key, column):
    if column in ("compile", "flex"):
        lift_recompile_limit()
    return WORKLOADS[key].implementation(column)


def _prepared(key, column, device, scale):
    """The call to time, its inputs, and the cotangent if it returns gradients."""
    workload, function = WORKLOADS[key], _implementation(key, column)
    inputs = workload.make_inputs(device, scale)
    if isinstance(workload, Fused):
        return workload.call(function, inputs), inputs, None
    if not workload.backward:
        return lambda: function(*inputs), inputs, None
    cotangent = torch.randn(workload.cotangent_shape(*inputs), device=device)

    def both_passes():
        leaves = [each.detach().requires_grad_() for each in inputs if torch.is_tensor(each)]
        return torch.autograd.grad(function(*leaves, *inputs[len(leaves) :]), leaves, cotangent)

    return both_passes, inputs, cotangent
