import pytest
import torch

import lazyops
from lazyops import LazyTensor
from tests.campaign import seeds
from tests.campaign.random_gradients import OPERATIONS, Formula
from tests.oracle import evaluated

pytestmark = pytest.mark.usefixtures("any_backend")

USUAL_SEEDS = 2 * len(OPERATIONS)
SEEDS = seeds(USUAL_SEEDS)


def derivatives(function, leaves, seed):
    """The value, its gradients against random weights, and the gradients of those."""
    numbers = torch.Generator("cpu").manual_seed(seed)
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]

    def gradients(values):
        values = [value for value in values if value.requires_grad]
        weights = [torch.randn(x.shape, generator=numbers, device="cpu").to(x) for x in values]
        return torch.autograd.grad(values, leaves, weights, create_graph=True, materialize_grads=True)

    value = function(*leaves)
    # The sums keep every value in the graph, so that each side draws the same weights.
    anchor = 0 * sum(leaf.sum() for leaf in leaves)
    first = gradients([value.sin() + anchor])
    return [[value], first, gradients([each + anchor for each in first])]


def compare(formula, function, seed, dtype=torch.float64):
    exact = derivatives(formula, formula.leaves, seed)
    leaves = [leaf.to(dtype) for leaf in formula.leaves]
    dense = exact if dtype == torch.float64 else derivatives(formula, leaves, seed)
    for orders in zip(derivatives(function, leaves, seed), dense, exact, strict=True):
        assert [(x.shape, x.dtype) for x in orders[0]] == [(x.shape, x.dtype) for x in orders[1]]
        actual, rounded, truth = (torch.cat([x.double().flatten() for x in each]) for each in orders)
        # Terms of the order of 1 may cancel altogether.
        scale = truth.norm() + len(truth) ** 0.5
        allowed = 1e-11 * scale if dtype == torch.float64 else max(1e-5 * scale, 4 * (rounded - truth).norm())
        assert (actual - truth).norm() <= allowed


def through_lazy_tensors(formula):
    return lambda *leaves: evaluated(formula(*map(LazyTensor, leaves)))


@pytest.mark.parametrize("seed", SEEDS)
def test_two_gradients_match_dense_torch(target, seed):
    formula = Formula(seed)
    compare(formula, through_lazy_tensors(formula), seed, torch.float32 if seed % 3 == 0 else torch.float64)


@pytest.mark.parametrize("seed", SEEDS[1::4])
def test_on_the_paths_of_large_formulas(target, low_thresholds, seed):
    formula = Formula(seed)
    compare(formula, through_lazy_tensors(formula), seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_under_fuse(seed):
    formula = Formula(seed)
    compare(formula, lazyops.fuse(formula), seed)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_tangents_and_batches(seed):
    formula = Formula(seed)
    batches = [torch.stack([leaf, leaf]) if k % 2 == 0 else leaf for k, leaf in enumerate(formula.leaves)]
    tangents = tuple(torch.randn_like(batch) for batch in batches)
    dims = tuple(None if k % 2 else 0 for k in range(len(batches)))
    actual = torch.func.jvp(torch.func.vmap(through_lazy_tensors(formula), dims), tuple(batches), tangents)
    for row in range(2):
        own = tuple(x if dim is None else x[row] for x, dim in zip(tangents, dims, strict=True))
        expected = torch.autograd.functional.jvp(formula, tuple(formula.leaves), own)
        torch.testing.assert_close([each[row] for each in actual], list(expected), rtol=1e-9, atol=1e-9)


def test_the_usual_seeds_reach_every_operation():
    assert set().union(*(Formula(seed).used for seed in range(USUAL_SEEDS))) == set(OPERATIONS)
