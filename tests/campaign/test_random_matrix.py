import random

import pytest
import torch

import lazyops
from lazyops._codegen.schedule.config import Forced
from tests import thresholds
from tests.campaign import seeds
from tests.campaign.random_matrix import SMALL, Formula
from tests.oracle import TOLERANCE, widened

SEEDS = seeds(13)


pytestmark = pytest.mark.usefixtures("small_matrices")


def derivatives(function, tensors, orders):
    """The results, then the gradients of each order."""
    leaves = [x.detach().requires_grad_(orders > 0 and x.is_floating_point()) for x in tensors]
    found = [function(*leaves)]
    for order in range(orders):
        values = [x for x in found[-1] if x.requires_grad]
        if not values:
            break
        weights = [(torch.arange(x.numel(), device=x.device) % 7 / 8 + 1).to(x).view(x.shape) for x in values]
        wanted = [x for x in leaves if x.requires_grad]
        options = {"create_graph": order + 1 < orders, "materialize_grads": True}
        found.append(torch.autograd.grad(values, wanted, weights, **options))
    return found


def compare(formula, tensors, slack=1):
    wide = list(map(widened, tensors))
    runs = ((lazyops.fuse(formula.function), tensors), (formula.function, tensors), (formula.function, wide))
    actual, dense, exact = (derivatives(*run, formula.orders) for run in runs)
    if formula.kind == "pick":
        key, (best, _) = formula.key(*wide), exact[0]
        rounding = (formula.key(*tensors) - key).abs().amax(formula.axis, keepdim=True)
        picked = key.gather(formula.axis, actual[0][1])
        assert ((picked - best).abs() <= slack * (4 * rounding + 2e-7 * best.abs())).all(), formula
        if not (actual[0][1].equal(exact[0][1]) and dense[0][1].equal(exact[0][1])):
            actual = actual[:1]  # a tie sends the gradient elsewhere
    for order, results in enumerate(zip(actual, dense, exact, strict=False)):
        # A gradient's terms may cancel altogether, as for a shift under a softmax.
        floor = max(x.norm() for x in results[2]) / 10 if order else 0
        for position, (found, rounded, truth) in enumerate(zip(*results, strict=True)):
            assert (found.shape, found.dtype) == (rounded.shape, rounded.dtype), formula
            if formula.kind == "count":
                assert (found != truth).sum() <= slack, formula
            elif found.is_floating_point():
                finite = truth.isfinite() & rounded.isfinite()
                error, dense_error = ((x - truth)[finite].norm() for x in (found, rounded))
                allowed = max(TOLERANCE[found.dtype] * (truth[finite].norm() + floor), 4 * dense_error)
                assert error <= slack * allowed, (order, position, (error / allowed).item(), formula)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_formulas_match_dense_torch(triton_target, seed):
    formula, is_fast = Formula(seed), seed % 6 == 5
    thresholds.force(Forced, smaller=(seed % 4 == 3) * (1 + seed // 4 % 2))
    with lazyops.options(precision="fast" if is_fast else "accurate"):
        compare(formula, [x.to(triton_target[1]) for x in formula.tensors], 2000 if is_fast else 1)


@pytest.mark.parametrize("seed", seeds(3))
def test_equal_lengths_with_rejected_rows(triton_target, monkeypatch, sanitized, seed):
    """A schedule may take the listed rows for its columns, or one loop for another."""
    choices = random.Random(-seed)
    length = choices.choice([32, 32, 33, 64])
    sizes = {name: (length, length, choices.choice(usual)) for name, usual in SMALL.items()} | {"k": (1, 5)}
    thresholds.apply(monkeypatch, "rejected", *choices.choice([[], ["repaired"], ["low_thresholds"]]))
    formula = Formula(seed, sizes)
    compare(formula, [x.to(triton_target[1]) for x in formula.tensors])
