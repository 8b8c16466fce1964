import random

import pytest
import torch

import lazyops
from tests import thresholds
from tests.campaign import seeds
from tests.campaign.random_attention import Attention
from tests.conftest import TARGETS
from tests.oracle import TOLERANCE

BESIDE = [[], [], ["short_attention"], ["short_attention"], ["wide_offsets"], ["rank_1"], ["rank_2"]]


@pytest.mark.parametrize("seed", seeds(5))
@pytest.mark.parametrize("target", [TARGETS[1], *TARGETS[3:]], indirect=True)
def test_attention_equals_dense_torch(target, monkeypatch, sanitized, seed):
    case = Attention(seed)
    thresholds.apply(monkeypatch, *random.Random(-seed).choice(BESIDE), "attention")
    actual, dense = (case.results(f, target[1]) for f in (lazyops.fuse(case.function), case.function))
    exact = case.results(case.function, target[1], widen=True)
    # A half may overflow or vanish where float64 does not, so dense torch's NaN is right too.
    is_nan = actual[0].isnan()
    assert is_nan.equal(exact[0].isnan()) or is_nan.equal(dense[0].isnan()), case
    # A gradient's terms may cancel altogether, as for a shift under a softmax.
    floor = max(x[x.isfinite()].norm() for x in exact) / 10
    for found, plain, truth in zip(actual, dense, exact, strict=True):
        finite = truth.isfinite() & plain.isfinite()
        error, own = (torch.dist(x[finite].double(), truth[finite]) for x in (found, plain))
        assert error <= max(TOLERANCE[case.dtype] * (truth[finite].norm() + floor), 2 * own), case
        assert not found[~truth.isfinite() & ~plain.isfinite()].isfinite().any(), case
