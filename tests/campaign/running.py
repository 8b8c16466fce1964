"""Runs a case through lazyops, under its settings and then with no tuned schedule, and judges both."""

import math

import pytest
import torch

import lazyops
from lazyops._codegen.schedule.cpu import planner as cpu
from lazyops._codegen.schedule.gpu import planner as gpu
from lazyops._codegen.schedule.torch import blocked
from tests import sanitizer, thresholds
from tests.campaign.judging import Oracle, with_gradients
from tests.oracle import assert_same


def check(case, target, oracle=None, most_accesses=math.inf):
    """Returns the kinds of kernel that ran, and the share of elements that the oracle could decide."""
    oracle = oracle or Oracle(case)
    results, kernels = _run(case, target[1], case.settings, most_accesses)
    decided = oracle.check(results)
    if kernels & ({"matrix", *gpu.TUNED} if target[0] == "triton" else {"product"}):
        oracle.check(_run(case, target[1], (*case.settings, "general"), most_accesses)[0])
    return kernels, decided


def _run(case, device, settings, most_accesses):
    tensors, kernels = case.tensors(device), set()

    def noting(schedule):
        def scheduled(*arguments):
            program = schedule(*arguments)
            kernels.update(kernel.name for kernel in program.kernels)
            return program

        return scheduled

    with pytest.MonkeyPatch.context() as patch, thresholds.restored(), torch.device("cpu"):
        thresholds.apply(patch, *settings)
        sanitizer.install(patch, most_accesses)
        for pipeline in (gpu, cpu, blocked):
            patch.setattr(pipeline, "schedule", noting(pipeline.schedule))
        try:
            results = with_gradients(case, lambda leaves: case.results(leaves, device), tensors)
        finally:
            lazyops.cache_clear()
    for tensor, untouched in zip(tensors, case.tensors(device), strict=True):
        assert_same(tensor, untouched)
    return results, kernels
