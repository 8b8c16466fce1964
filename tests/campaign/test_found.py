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
    "the doubtful rows are columns, as many as the coordinates": Case(
        {"x0": Leaf((33, 1, 40)), "x1": Leaf((33, 40), seed=1), "x2": Leaf((33, 40), seed=2)},
        {
            "t3": Step("(x0 - x1).abs().sum(-1, **L) / -16", "always"),
            "t4": Step("t3.softmax(1).matmul(x2, **L)", "always"),
        },
        ("t4",),
        settings=("small_matrices", "doubted"),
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
}


@pytest.mark.parametrize("name", CASES)
def test_matches_dense_torch(target, empty_cache, name):
    assert check(CASES[name], target)[1] > 0.5
