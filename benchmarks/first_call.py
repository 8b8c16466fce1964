"""The time of a first call, in a fresh process with empty caches.

On a CPU, Inductor keeps its precompiled header, which lies outside its cache.
"""

import importlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.catalogue import WORKLOADS
from benchmarks.pool import QUIET_KEOPS, Worker
from lazyops._codegen.runtime import seconds_of

CACHE_VARIABLES = (
    "LAZYOPS_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "KEOPS_CACHE_FOLDER",
)
GPU_MODULES = ("torch._inductor.compile_fx", "triton")
CPU_MODULES = {
    "fuse": (),
    "keops": ("pykeops.torch",),
    "compile": ("torch._inductor.compile_fx",),
}


def measurements(jobs, device, scale, limit):
    """Yield each job with its measurement. The processes start side by side and are timed one at a time."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        workers = [
            Worker(device, scale, QUIET_KEOPS | {name: f"{root}/{number}/{name}" for name in CACHE_VARIABLES})
            for number in range(len(jobs))
        ]
        with ThreadPoolExecutor(max(len(jobs), 1)) as threads:
            list(threads.map(lambda worker, job: worker.run(_get_ready, *job), workers, jobs))
        for worker, job in zip(workers, jobs, strict=True):
            yield job, worker.run(_first_call, *job, limit)
            worker.stop()


def _get_ready(key, column, device, scale):
    """Imports and the CUDA context are not what is compared."""
    WORKLOADS[key].make_inputs(device, scale)
    for module in GPU_MODULES if device.type == "cuda" else CPU_MODULES[column]:
        importlib.import_module(module)
    return {}


def _first_call(key, column, device, scale):
    workload = WORKLOADS[key]
    inputs = workload.make_inputs(device, scale)
    return {"milliseconds": 1000 * seconds_of(lambda: workload.implementation(column)(*inputs), device)}
