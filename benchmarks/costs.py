"""Compare the cost model's estimates with measured times, and its first choices with the tuner's.

The status is 1 if an estimate is off by more than a factor of 2, or the tuner gains more than 15%. The
model's constants were fitted to the `main` section, so expect larger errors elsewhere. It leaves out the time
to build a LazyTensor formula, and assumes that the guard rejects no row.
"""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from unittest import mock

import torch

import lazyops
from benchmarks import measure, results
from benchmarks.catalogue import WORKLOADS
from benchmarks.threads import CORES
from lazyops import _options
from lazyops._codegen.runtime import tuning
from lazyops._evaluation import inspection

MAX_ERROR, MAX_GAIN = 2, 1.15
# The one with the least work on the host, which the model does not estimate.
COLUMN = "lazyops"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def estimated_milliseconds(key, backend, device):
    """Nothing runs, so the inputs' memory is never touched."""
    workload, seconds = WORKLOADS[key], []

    def estimate(launch):
        compiler = launch.setting._replace(backend=backend, device=device).compiler()
        seconds.append(compiler.seconds(compiler.generate(launch.formula())))

    like = workload.make_inputs("meta", 1)
    inputs = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) if torch.is_tensor(x) else x for x in like
    ]
    leaves = [x.requires_grad_() for x in inputs if workload.backward and torch.is_tensor(x)]
    with _options.changed(runner=inspection.planning_only(estimate, torch.empty), backend=backend):
        result = workload.lazy(*inputs)
        if leaves:
            torch.autograd.grad(result, leaves, torch.empty_like(result))
    return 1000 * sum(seconds)


def compile_rivals(key):
    """So that the tuner, which needs the device to itself, finds most of its trials in the cache."""

    def search_only(key, trial, device):
        return tuning.search(trial, lambda old, new: 0)

    with mock.patch.object(tuning, "tuned", search_only), lazyops.options(tune=True):
        measure.warm_up(key, COLUMN, DEVICE, 1)


def timed(key):
    """Untuned and tuned, in turns."""
    times = {False: [], True: []}
    for tune in (False, True) * 3:
        with lazyops.options(tune=tune):
            times[tune].append(measure.median_milliseconds(key, COLUMN, DEVICE))
    return min(times[False]), min(times[True])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="workloads, such as 'main/*' or cpu/maxplus")
    parser.add_argument("--recorded", action="store_true", help="take the H200's times in results.jsonl")
    arguments = parser.parse_args()
    is_gpu = arguments.recorded or DEVICE.type == "cuda"
    patterns = arguments.patterns or (["main/*"] if is_gpu else ["cpu/gauss3", "cpu/maxplus"])
    keys = [key for key in WORKLOADS if any(fnmatch(key, pattern) for pattern in patterns)]
    recorded, errors, gains = results.read(results.STORED), [], []
    if not arguments.recorded:
        with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(compile_rivals, keys))
    print(f"{'workload':<24}{'estimate':>10}{'measured':>10}{'ratio':>7}{'tuned':>10}{'gain':>7}  (ms)")
    for key in keys:
        device = torch.device("cpu") if arguments.recorded else DEVICE
        estimate = estimated_milliseconds(key, "triton" if is_gpu else "c", device)
        measured, tuned = (recorded[key, COLUMN]["milliseconds"], None) if arguments.recorded else timed(key)
        errors.append(max(estimate / measured, measured / estimate))
        gains.append(measured / (tuned or measured))
        tuner = f"{tuned:>10.3g}{gains[-1]:>7.2f}" if tuned else ""
        print(f"{key:<24}{estimate:>10.3g}{measured:>10.3g}{estimate / measured:>7.2f}{tuner}", flush=True)
    print(
        f"Estimates are off by {statistics.median(errors):.2f}x in the median, at most by {max(errors):.2f}x."
    )
    return int(max(errors) > MAX_ERROR or max(gains) > MAX_GAIN)


if __name__ == "__main__":
    sys.exit(main())
