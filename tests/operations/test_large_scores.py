"""Where one bit of a score is several percent of its weight, a softmax's shift must still cancel exactly.

Each row has one winner by far, so the answers are 0 or 1 whatever the scores' rounding.
"""

import re

import pytest
import torch
import torch.nn.functional as F

import lazyops
from lazyops._codegen.lower import staging
from tests import thresholds

ROWS, TERMS, WIDTH = 70, 50, 40
SCORES = {
    "distance": lambda x, y: -((x[:, None] - y) ** 2).sum(2),
    "product": lambda x, y: x @ y.T * 3,
    "image": lambda x, y: -((x.view(-1, 1, 2, 20) - y.view(-1, 2, 20)) ** 2).sum((2, 3)),
    "scanned terms": lambda x, y: (x[:, None] * y).sum(2).cumsum(1),
    "scanned rows": lambda x, y: (x[:, None] * y).sum(2).cumsum(0),
}
USES = {
    "cross-entropy": lambda s, best: F.cross_entropy(s, best),
    "cross-entropy by row": lambda s, best: F.cross_entropy(s, best, reduction="none"),
    "by hand": lambda s, best: s.logsumexp(1) - s.gather(1, best[:, None])[:, 0],
    "few rows": lambda s, best: s.softmax(1)[:3] * 1,
    "few logarithms": lambda s, best: s.log_softmax(1)[:3].exp().sum(1),
    "a column": lambda s, best: s.softmax(1)[:, 7] * 1,
    "one row": lambda s, best: s.softmax(1)[5].sum(),
    "one pair": lambda s, best: s.log_softmax(1)[5, best[5]] * 1,
}
MAIN_USES = ("cross-entropy", "by hand", "few rows")
CASES = [(scores, use) for scores in SCORES for use in USES if scores == "distance" or use in MAIN_USES]


@pytest.mark.parametrize("with_gradient", [False, True], ids=["alone", "gradient"])
@pytest.mark.parametrize(("scores", "use"), CASES)
def test_the_best_score_cancels_against_the_shift(target, scores, use, with_gradient):
    def formula(x, y, best):
        return USES[use](SCORES[scores](x, y), best)

    thresholds.apply(None, "small_budget")
    x, y = (torch.randn(rows, WIDTH).mul(150).requires_grad_(with_gradient) for rows in (ROWS, TERMS))
    exact = [each.detach().double().requires_grad_() for each in (x, y)]
    best = SCORES[scores](*exact).argmax(1)
    found, expected = lazyops.fuse(formula)(x, y, best), formula(*exact, best)
    assert (found - expected).abs().max() < 1e-5
    if with_gradient:
        pairs = zip(
            torch.autograd.grad(found.sum(), (x, y)), torch.autograd.grad(expected.sum(), exact), strict=True
        )
        # A slope is about 300, and a weight that is one bit off would show a hundredth of that.
        assert all((a - b).abs().max() < 0.05 for a, b in pairs)


def _cross_entropy(x, y, best):
    return F.cross_entropy(x @ y.T, best)


def test_the_true_classes_scores_are_read_from_the_table():
    x, best = torch.empty(8192, 768), torch.zeros(8192, dtype=torch.int64)
    text = lazyops.fuse(_cross_entropy).explain(x, x.clone(), best, target="triton", capability=90)
    (programs,) = re.findall(r"^  reduce -> .* (\d+) programs", text, re.MULTILINE)
    assert int(programs) == 1 and "Walk:" in text  # only the mean has a loop of its own


def test_scores_that_are_spread_still_cancel(triton_target):
    thresholds.force(staging.Limits, stored_below=2000)  # each row's shift, but not the scores
    x, y = torch.randn(1100, 100) * 150, torch.randn(TERMS, 100) * 150
    scores, fused = x.double() @ y.double().T, lazyops.fuse(_cross_entropy)
    assert re.search(r"reduce -> .* tile 32, .* parts", fused.explain(x, y, scores.argmax(1)))
    for labels in (scores.argmax(1), scores.argmin(1)):
        expected = F.cross_entropy(scores, labels)
        torch.testing.assert_close(fused(x, y, labels).double(), expected, rtol=1e-5, atol=1e-5)


def test_general_kernels_round_a_scores_products_alike(programs):
    """The interpreter never fuses a product into a sum, so no value shows this without a GPU."""
    thresholds.apply(None, "general", "small_matrices")
    x, y, v = torch.empty(40, 1, 17), torch.empty(40, 17), torch.empty(40, 33)
    (lazyops.LazyTensor(x) * y).sum(2, lazy=True).abs().softmax(1).matmul(v)
    scoring = [kernel for kernel in programs[0].kernels if kernel.task.folds()]
    assert scoring and not any(kernel.fuses for kernel in scoring)
