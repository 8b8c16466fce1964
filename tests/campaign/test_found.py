"""Cases that once failed, as the campaign shrank them."""

import pytest

from tests.campaign.cases import Case, Leaf, Step
from tests.campaign.running import check

CASES = {
    "a padded row is read in a larger tile": Case(
        {"x0": Leaf((63, 1, 17)), "x1": Leaf((1, 129, 17))},
        {"t2": Step("(x0 * x1).sum(-1, **L) / 8", "always"), "t3": Step("t2.softmax(-1)", "always")},
        ("t3",),
        settings=("small_matrices",),
    ),
    "fuse copies an input that repeats its elements": Case(
        {"x0": Leaf((2, 1, 1), layout="odd", seed=820), "x1": Leaf((1, 1, 1))},
        {"t2": Step("x0 * x1.sigmoid()", "always"), "t6": Step("t2.nonzero()")},
        ("t2", "t6"),
        fused=True,
        gradient=True,
    ),
    "the rejected rows are columns, as many as the coordinates": Case(
        {"x0": Leaf((33, 1, 40)), "x1": Leaf((33, 40), seed=1), "x2": Leaf((33, 40), seed=2)},
        {
            "t3": Step("(x0 - x1).abs().sum(-1, **L) / -16", "always"),
            "t4": Step("t3.softmax(1).matmul(x2, **L)", "always"),
        },
        ("t4",),
        settings=("small_matrices", "rejected"),
    ),
    "a comparison hides the NaN that the tensor cores make of an infinity": Case(
        {"x0": Leaf((33, 1, 33)), "x1": Leaf((1, 33, 33), data="inf"), "x3": Leaf((1, 33))},
        {
            "t2": Step("(x0 * x1).sum(-1, **L) / 8", "always"),
            "t5": Step("(t2 >= x3).logsumexp(-1, True, **L)", "always"),
        },
        ("t5",),
        settings=("small_matrices",),
    ),
    "the k-th best bound and its slack are both infinite": Case(
        {"x0": Leaf((33, 1, 33), data="normal"), "x1": Leaf((1, 40, 33), data="inf", seed=1)},
        {
            "t2": Step("(x0 * x1).sum(-1, **L) / 8", "always"),
            "t4": Step("topk(t2.nan_to_num(1.0, 9.0, -3.0), 3, -1, True)[0]"),
        },
        ("t4",),
        settings=("small_matrices",),
    ),
    "the rejected rows are columns that fill their tile": Case(
        {"x0": Leaf((32, 1, 32)), "x1": Leaf((32, 32), seed=1), "x4": Leaf((32, 32), layout="repeated")},
        {
            "t2": Step("(x0 * x1).sum(-1, **L) / 8", "always"),
            "t5": Step("t2.softmax(-1).matmul(x4, **L)", "always"),
        },
        ("t5",),
        gradient=True,
        settings=("small_budget", "low_thresholds", "small_matrices", "rejected"),
    ),
    "a scanned axis is as long as the next, and its parts are summed in two levels": Case(
        {"x0": Leaf((129, 129))},
        {"t1": Step("scan(x0, 'cumsum', 0, False)", "off grid")},
        ("t1",),
        settings=("low_thresholds",),
    ),
    "two nested sums hold a loop of the same depth and length": Case(
        {"x0": Leaf((2, 1, 20, 1, 20), data="normal"), "x1": Leaf((2, 1, 20, 20), data="normal", seed=1)},
        {
            "t2": Step("(x0 - x1).norm(2, -1, **L).sigmoid() * (x0 * (x1 - x0)).sum(-1, **L)", "always"),
            "t3": Step("shared(t2, 'amax', (), False)"),
        },
        ("t3",),
        gradient=True,
        settings=("small_matrices",),
    ),
    "the loop that looks for ties is skipped inside another": Case(
        {"x0": Leaf((2, 1, 64, 1, 32), data="normal"), "x1": Leaf((2, 1, 64, 32), data="normal", seed=1)},
        {
            "t2": Step("(x0 * (x1 - x0)).sum(-1, **L)", "always"),
            "t3": Step("shared(t2, 'amax', (), False)"),
        },
        ("t3",),
        gradient=True,
        settings=("small_matrices",),
    ),
    "a batch shares the values of a softmax whose scores are large": Case(
        {
            "x0": Leaf((2, 40, 1, 17), data="offset", seed=621),
            "x1": Leaf((2, 1, 40, 17), data="normal", seed=261),
            "x2": Leaf((40, 33), data="normal", seed=736),
        },
        {
            "t3": Step("(x0 * x1).sum(-1, **L).abs()", "always"),
            "t4": Step("t3.softmax(-1)", "always"),
            "t5": Step("t4.matmul(x2, **L)", "always"),
        },
        ("t5",),
        gradient=True,
        settings=("small_matrices",),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_dense_torch(target, empty_cache, name):
    assert check(CASES[name], target)[1] > 0.5
