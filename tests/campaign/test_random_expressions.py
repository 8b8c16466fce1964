import os

import pytest

from tests.campaign import seeds
from tests.campaign.equal_lengths import case_of_equal_lengths
from tests.campaign.judging import Oracle
from tests.campaign.random_expressions import random_case
from tests.campaign.random_products import case_of_products
from tests.campaign.random_rows import case_of_rows
from tests.campaign.running import check
from tests.campaign.shrinking import shrunk

pytestmark = [
    pytest.mark.usefixtures("empty_cache"),
    pytest.mark.filterwarnings("ignore:.*degrees of freedom"),
]

MOST_INTERPRETED_ACCESSES = 4000
SHRINKING_SECONDS = float(os.environ.get("LAZYOPS_TEST_SHRINKING", 30))


def failure(case, target):
    oracle = Oracle(case)
    try:
        check(case, target, oracle, MOST_INTERPRETED_ACCESSES)
    except (Exception, pytest.skip.Exception) as error:
        return error
    return None


def judge(case, target, record_property):
    oracle = Oracle(case)
    try:
        kernels, decided = check(case, target, oracle, MOST_INTERPRETED_ACCESSES)
    except Exception as error:
        kind = type(error)
        case = shrunk(case, lambda smaller: type(failure(smaller, target)) is kind, SHRINKING_SECONDS)
        raise AssertionError(f"{failure(case, target)!r} in {case}") from error
    record_property("campaign", (target, sorted(kernels), case.gradient, decided))


@pytest.mark.parametrize("seed", seeds(200))
def test_matches_dense_torch(target, seed, record_property):
    judge(random_case(seed), target, record_property)


@pytest.mark.parametrize("seed", seeds(40))
def test_axes_of_equal_lengths(target, seed, record_property):
    judge(case_of_equal_lengths(seed), target, record_property)


@pytest.mark.parametrize("seed", seeds(40))
def test_products_in_tables(target, seed, record_property):
    judge(case_of_products(seed), target, record_property)


@pytest.mark.parametrize("seed", seeds(12))
def test_several_passes_over_rows(target, seed, record_property):
    judge(case_of_rows(seed), target, record_property)
