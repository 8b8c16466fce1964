"""LAZYOPS_TEST_SEEDS=start:stop runs other seeds than the usual ones."""

import os
from dataclasses import replace

import pytest

import lazyops
from codegen import staging
from codegen.schedule import accuracy, blocked, pairwise, split
from tests.random_expressions import Generator

SEEDS = range(*map(int, os.environ.get("LAZYOPS_TEST_SEEDS", "0:300").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_dense_torch(target, seed):
    Generator(seed).expression().check()


@pytest.fixture
def low_thresholds(monkeypatch, empty_cache):
    """Small formulas then take the paths of large ones: records, splits, two-level sums and many blocks."""
    plan = split.plan
    monkeypatch.setattr(
        split, "plan", lambda choice, *rest: plan(replace(choice, min_steps=1, min_parts=2), *rest)
    )
    monkeypatch.setattr(staging, "SPARE_BYTES", 0)
    monkeypatch.setattr(pairwise, "MANY_ROWS", 32)
    monkeypatch.setattr(accuracy, "MAX_STEPS", 4)
    monkeypatch.setattr(blocked, "CPU_WORKING_BYTES", 100_000)
    yield
    lazyops.cache_clear()


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_matches_dense_torch_on_the_paths_of_large_formulas(target, low_thresholds, seed):
    Generator(seed).expression().check()
