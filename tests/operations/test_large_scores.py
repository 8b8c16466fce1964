"""Where one bit of a score is several percent of its weight, a softmax's shift must still cancel exactly.

Each row has one winner by far, so the answers are 0 or 1 whatever the scores' rounding.
"""

import pytest
import torch
import torch.nn.functional as F

import lazyops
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
