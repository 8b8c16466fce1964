"""How many threads a call on the CPU gets, and keeping others off the cores while it is timed."""

import os
import time

import torch

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
GLANCE_SECONDS = 0.02
MOST_GLANCES = 50
IDLE_SHARE = 0.1


def use_all_cores():
    os.environ["OMP_NUM_THREADS"] = str(CORES)  # KeOps may load an OpenMP runtime of its own
    torch.set_num_threads(CORES)


def wait_until_asleep():
    """A pool's threads spin for a while after their work, on cores that the next timed call needs."""
    for _ in range(MOST_GLANCES):
        before = time.process_time()
        time.sleep(GLANCE_SECONDS)
        if time.process_time() - before < IDLE_SHARE * GLANCE_SECONDS:
            return
