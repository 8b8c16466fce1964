"""Seeded random formulas that pass over their rows several times, as normalisations do."""

import torch

from tests.campaign.equal_lengths import REDUCTIONS as OVER_AXES
from tests.campaign.random_expressions import BINARY, REDUCTIONS, Generator

LENGTHS = [2, 3, 6, 17, 17, 18, 32, 33, 70, 150]


def case_of_rows(seed):
    with torch.device("cpu"):
        return _Rows(seed).case()


class _Rows(Generator):
    def case(self):
        self.settings = ["low_thresholds", *(x for x in ("long_rows", "wide_offsets") if self.chance(0.2))]
        x = None
        while x is None or self.values[x].numel() > 12_000:
            x = self.attempt(lambda: self.leaf(self.random.choices(LENGTHS, k=self.choice([2, 2, 3, 4]))))
        self.dim = self.choice([-1, -1, -1, 0, 1])
        moves = [self.normalise] * 4 + [self.binary] * 2 + [self.unary, self.select, self.reshape, self.view]
        for move in [self.normalise, *self.random.choices(moves, k=self.random.randint(0, 4))]:
            x = self.attempt(move, x) or x
        outputs = (x, self.attempt(self.reduce, x) or x) if self.fused else (x,)
        return self.finished(tuple(dict.fromkeys(outputs)), self.chance(0.7), tuple(self.settings))

    def normalise(self, x):
        if self.chance(0.25):
            return self.step(self.choice(["X.softmax(D)", "X.log_softmax(D)"]), "always", X=x, D=self.dim)
        table, dim = (OVER_AXES, (-2, -1)) if self.chance(0.2) else (REDUCTIONS, self.dim)
        return self.step(BINARY, X=x, Y=self.step(table, X=x, D=dim, K=True))
