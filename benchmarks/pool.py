"""Worker processes that compile side by side, then time one at a time what each has compiled."""

import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import SimpleQueue

import torch

from benchmarks.measure import measure, warm_up
from benchmarks.threads import use_all_cores, wait_until_asleep

# The longest compiles go first. KeOps goes last, as its first import builds a library.
WARMING_ORDER = ("compile", "lazyops", "fast", "fuse", "eager", "copy", "tree", "keops")
WARMING_LIMIT_SECONDS = 120
QUIET_KEOPS = {"KEOPS_VERBOSE": "0", "PYKEOPS_VERBOSE": "0"}
ENVIRONMENT = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **QUIET_KEOPS}


class Worker:
    """A process that is replaced if it dies or overruns, so that one failure costs one measurement."""

    def __init__(self, device, scale, environment):
        self._setting = (device, scale, environment)
        self._start()

    def run(self, task, key, column, limit=WARMING_LIMIT_SECONDS):
        try:
            self._pipe.send((task, key, column))
            if self._pipe.poll(limit):
                return self._pipe.recv()
            failure = "timed out"
        except (EOFError, OSError):
            failure = "crashed"
        self.stop()
        self._start()
        self.wait_until_idle()
        return {"failure": failure}

    @contextmanager
    def paused(self):
        """Its threads would take the cores and the device from a call that is being timed."""
        process = self._process
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGCONT)

    def stop(self):
        self._process.kill()
        self._process.join()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *self._setting), daemon=True)
        self._process.start()
        theirs.close()

    def wait_until_idle(self):
        """A new process spends seconds on imports, which would slow the calls that another is timing."""
        with suppress(EOFError, OSError):
            self._pipe.send((_do_nothing, None, None))
            self._pipe.recv()


def measurements(jobs, device, scale, worker_count, limit):
    """Yield each job, which is a workload's key and a column, with its measurement."""
    workers = [Worker(device, scale, ENVIRONMENT) for _ in range(min(worker_count, len(jobs)))]
    try:
        warmed = _warm_up(jobs, workers, 2 * limit)
        for job in jobs:
            worker, outcome = warmed[job]
            is_hopeless = outcome.get("failure") in ("timed out", "crashed", "not installed")
            yield job, outcome if is_hopeless else worker.run(measure, *job, limit)
    finally:
        for worker in workers:
            worker.stop()


def _warm_up(jobs, workers, limit):
    needs_keops = any(column == "keops" for _, column in jobs) and importlib.util.find_spec("pykeops")
    keops_build = subprocess.Popen([sys.executable, "-c", "import pykeops" if needs_keops else ""])
    idle = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def warm(job):
        if job[1] == "keops":
            keops_build.wait()
        worker = idle.get()
        try:
            return job, (worker, worker.run(warm_up, *job, limit))
        finally:
            idle.put(worker)

    def rank(job):
        return WARMING_ORDER.index(job[1]) if job[1] in WARMING_ORDER else 0

    with ThreadPoolExecutor(max(len(workers), 1)) as threads:
        return dict(threads.map(warm, sorted(jobs, key=rank)))


def _do_nothing(key, column, device, scale):
    return {}


def _serve(pipe, device, scale, environment):
    os.environ.update(environment)
    if device.type == "cpu":
        use_all_cores()
    while True:
        task, key, column = pipe.recv()
        try:
            outcome = task(key, column, device, scale)
        except torch.OutOfMemoryError:
            outcome = {"failure": "out of memory"}
        except ModuleNotFoundError as error:
            outcome = {"failure": "not installed", "missing": error.name}
        except Exception:
            print(f"{key} {column}: {traceback.format_exc(limit=-3)}", file=sys.stderr, flush=True)
            outcome = {"failure": "failed"}
        if device.type == "cuda":
            torch.cuda.synchronize()  # ends a process whose context is broken
            torch.cuda.empty_cache()
        else:
            wait_until_asleep()
        pipe.send(outcome)
