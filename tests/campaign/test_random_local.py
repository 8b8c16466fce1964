import random

import pytest
import torch

import lazyops
from lazyops._codegen.schedule import local
from lazyops._codegen.schedule.config import Forced
from tests import thresholds
from tests.campaign import seeds
from tests.campaign.random_local import Formula
from tests.conftest import TARGETS
from tests.oracle import TOLERANCE, widened


def lazy_best(keys, k, largest):
    return keys.topk(k, largest=largest).indices


def stable_best(keys, k, largest):
    return keys.sort(stable=True, descending=largest).indices[..., :k]


def results(formula, function, tensors):
    leaves = [x.detach().requires_grad_(formula.has_gradients and k < 3) for k, x in enumerate(tensors)]
    value = function(*leaves)
    if not formula.has_gradients:
        return [value.cpu()]
    weights = (torch.arange(value.numel(), device=value.device) % 7 / 8 + 1).to(value).view(value.shape)
    gradients = torch.autograd.grad(value, leaves[:3], weights, materialize_grads=True)
    return [each.detach().cpu() for each in (value, *gradients)]


def magnitudes(formula, tensors, exact):
    """For each element, that of its terms. Each pair gets a copy of the operands, and so a gradient."""
    p, q, w, r, v, *rest = tensors
    function = formula.function(stable_best)
    value = formula.function(stable_best, with_sizes=True)(p, q, w.abs(), r, v.abs(), *rest).abs()
    if not formula.has_gradients:
        return [value + exact[0].abs()]
    points = [each.clone() for each in torch.broadcast_tensors(p, q)]
    terms = results(formula, function, [*points, w.expand(points[0].shape[:-1]).clone(), r, v, *rest])[1:]
    return [
        value + exact[0].abs(),
        *(x.abs().sum_to_size(y.shape) for x, y in zip(terms, exact[1:], strict=True)),
    ]


def check(formula, device):
    tensors, wide = [x.to(device) for x in formula.tensors], list(map(widened, formula.tensors))
    actual = results(formula, lazyops.fuse(formula.function(lazy_best)), tensors)
    with thresholds.restored(), lazyops.options(backend="torch" if device == "cpu" else None):
        thresholds.apply(None, "never_local")
        dense = results(formula, lazyops.fuse(formula.function(lazy_best)), tensors)
    with torch.device("cpu"):
        exact = results(formula, formula.function(stable_best), wide)
        if not actual[0].is_floating_point():
            assert actual[0].equal(dense[0]), formula
            # Beside a huge weight float32 has ties that float64 lacks.
            assert actual[0].equal(exact[0]) or wide[2].abs().max() > 2, formula
            return
        sizes = magnitudes(formula, wide, exact)
    for found, own, truth, size in zip(actual, dense, exact, sizes, strict=True):
        finite = own.isfinite()
        if "softmax" in formula.text:  # where the order decides whether an infinity meets a weight of 0
            found, own = (x.where(~x.isinf(), torch.nan) for x in (found, own))
        torch.testing.assert_close(found[~finite], own[~finite], equal_nan=True, msg=repr(formula))
        # Row by row. What is subnormal may be flushed, and both paths round a term alike.
        floor = torch.finfo(found.dtype).tiny * 2**12 * max(x[x.isfinite()].abs().max() for x in wide[2:5])
        allowed = TOLERANCE[found.dtype] * size + 4 * (own - truth).abs() + floor
        assert found[finite].isfinite().all() and not ((found - truth).abs() > allowed)[finite].any(), formula
    assert actual[0].isnan().equal(exact[0].isnan()) or not all(x.isfinite().all() for x in wide[2:5]), (
        formula
    )


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize("target", TARGETS[3:], indirect=True)
def test_skipped_tiles_change_no_result(target, monkeypatch, sanitized, seed):
    choices = random.Random(-seed)
    thresholds.apply(monkeypatch, "local", *choices.choice([[], [], ["wide_offsets"], ["low_thresholds"]]))
    # Now and then the probe decides.
    thresholds.force(
        local.Limits, leaf_terms=choices.choice([2, 4, 16]), share=choices.choice([1, 1, 1, 0.5])
    )
    thresholds.force(Forced, rank=choices.choice([0, 0, 1]))
    check(Formula(seed), target[1])
