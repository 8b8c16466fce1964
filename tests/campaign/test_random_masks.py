import random

import pytest
import torch

import lazyops
from tests import thresholds
from tests.campaign import seeds
from tests.campaign.random_masks import Formula
from tests.conftest import TARGETS
from tests.oracle import TOLERANCE, widened

BESIDE = [[], [], ["low_thresholds"], ["small_matrices"], ["tables"], ["strips"], ["general"], ["rank_1"]]
BESIDE += [["wide_offsets"], ["short_parts"], ["narrow_groups"], ["only_vectors"]]


def results(formula, function, tensors):
    leaves = [x.detach().requires_grad_(formula.has_gradients and x.is_floating_point()) for x in tensors]
    value = function(*leaves)
    if not formula.has_gradients:
        return [value]
    weights = (torch.arange(value.numel(), device=value.device) % 7 / 8 + 1).to(value).view(value.shape)
    return [value, *torch.autograd.grad(value, leaves[:3], weights, materialize_grads=True)]


def check(formula, device):
    tensors = [x.to(device) for x in formula.tensors]
    actual = results(formula, lazyops.fuse(formula.function), tensors)
    exact = results(formula, formula.function, list(map(widened, tensors)))
    if not actual[0].is_floating_point():
        assert actual[0].equal(exact[0]), formula
        return
    assert actual[0].isnan().equal(exact[0].isnan()), formula
    assert actual[0][exact[0].isinf()].equal(exact[0][exact[0].isinf()].float()), formula
    # A gradient's terms may cancel altogether, as for a shift under a softmax.
    floor = max(x[x.isfinite()].norm() for x in exact) / 10
    for found, truth in zip(actual, exact, strict=True):
        finite = truth.isfinite()
        assert (found - truth)[finite].norm() <= TOLERANCE[found.dtype] * (truth[finite].norm() + floor), (
            formula
        )


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("target", [TARGETS[1], *TARGETS[3:]], indirect=True)
def test_skipped_tiles_change_no_result(target, monkeypatch, sanitized, seed):
    thresholds.apply(monkeypatch, *random.Random(-seed).choice(BESIDE), "skipping")
    check(Formula(seed), target[1])


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("target", [TARGETS[1], *TARGETS[3:]], indirect=True)
def test_skipped_tiles_change_no_result_of_attention(target, monkeypatch, sanitized, seed):
    thresholds.apply(monkeypatch, "attention", "short_attention", "skipping")
    check(Formula(seed, is_attention=True), target[1])
