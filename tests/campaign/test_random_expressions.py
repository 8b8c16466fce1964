"""LAZYOPS_TEST_SEEDS=start:stop runs other seeds than the usual ones."""

import os

import pytest

from tests.campaign.random_expressions import Generator

SEEDS = range(*map(int, os.environ.get("LAZYOPS_TEST_SEEDS", "0:300").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_dense_torch(target, seed):
    Generator(seed).expression().check()


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_matches_dense_torch_on_the_paths_of_large_formulas(target, low_thresholds, seed):
    Generator(seed).expression().check()
