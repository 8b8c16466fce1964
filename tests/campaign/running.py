"""Runs a case through lazyops, under its settings and then with no tuned schedule, and judges both."""

import math

import pytest
import torch

import lazyops
from lazyops._codegen import pipeline
from tests import sanitizer, thresholds
from tests.campaign.judging import Oracle, with_gradients
from tests.oracle import assert_same


def check(case, target, oracle=None, most_accesses=math.inf):
    """Returns the kinds of kernel that ran, and the share of elements that the oracle could decide."""
    oracle = oracle or Oracle(case)
    results, kernels = _run(case, target[1], case.settings, most_accesses)
    decided = oracle.check(results)
    if kernels & ({"matrix", *thresholds.TUNED} if target[0] == "triton" else {"product"}):
        oracle.check(_run(case, target[1], (*case.settings, "general"), most_accesses)[0])
    return kernels, decided


def _run(case, device, settings, most_accesses):
    tensors, kernels = case.tensors(device), set()

    def noting(*arguments, generate=pipeline.generate):
        generated = generate(*arguments)
        kernels.update(kernel.name for kernel in generated.module.program.kernels)
        return generated

    with pytest.MonkeyPatch.context() as patch, thresholds.restored(), torch.device("cpu"):
        thresholds.apply(patch, *settings)
        sanitizer.install(patch, most_accesses)
        patch.setattr(pipeline, "generate", noting)
        try:
            results = with_gradients(case, lambda leaves: case.results(leaves, device), tensors)
        finally:
            lazyops.cache_clear()
    for tensor, untouched in zip(tensors, case.tensors(device), strict=True):
        assert_same(tensor, untouched)
    return results, kernels
