"""Seeded random formulas around matrix products, which take dots, tables and strips."""

import torch

from tests.campaign.random_expressions import BINARY, EDGES, REDUCTIONS, SHORT, Generator

LENGTHS, WIDTHS = [17, 20, 32, 33, 40, 65], [8, 12, 16, 17, 20, 32, 33]
DTYPES = ["float32"] * 4 + ["float64", "bfloat16", "float16"]


def case_of_products(seed):
    with torch.device("cpu"):
        return _Products(seed).case()


class _Products(Generator):
    def case(self):
        self.dtypes, x = [self.choice(DTYPES)], None
        self.settings += [self.choice(["tables", "strips", "strips"]), *["quick_dots"] * self.chance(0.4)]
        opening = self.choice([self.scores] * 3 + [self.layer, self.tokens, self.distances])
        while x is None:
            x = self.attempt(opening)
        moves = [self.unary, self.binary, self.matmul] * 3 + [self.softmax, self.centre, self.pick] * 2
        moves += [self.select, self.view, self.slice, self.gather, self.reshape, self.convert, self.reduce]
        ending = self.choice([self.reduce] * 3 + [self.matmul, self.matmul, self.topk])
        for move in [*self.random.choices(moves, k=self.random.randint(0, 4)), ending]:
            x = self.attempt(move, x) or self.attempt(move, x) or x
        outputs = (self.choice([*self.steps, x]), x) if self.fused and self.chance(0.4) else (x,)
        return self.finished(outputs, self.chance(0.6), tuple(dict.fromkeys(self.settings)))

    def scores(self):
        points = self.pairs(*self.lengths(LENGTHS, LENGTHS + EDGES, WIDTHS + EDGES[9:11]))
        return self.step("(X * Y).sum(-1, **L) / 8", "off grid", **points)

    def distances(self):
        text = self.choice(["((X - Y) ** 2)", "((X - Y) ** 2)", "(X - Y).abs()"]) + ".sum(-1, **L) / 32"
        return self.matmul(self.step(text, "always", **self.pairs(*self.lengths(LENGTHS, LENGTHS, WIDTHS))))

    def layer(self):
        """A product for each pair."""
        x = self.step(BINARY, **self.pairs(*self.lengths(SHORT[3:], LENGTHS, WIDTHS)))
        return self.step(REDUCTIONS, X=self.unary(self.matmul(x)), D=-1)

    def tokens(self):
        """A product with two axes on each side."""
        rows, terms, own, other, width = self.lengths(SHORT[1:5], SHORT[1:7], SHORT[3:], LENGTHS[:3], WIDTHS)
        left, right = self.leaf([rows, 1, own, 1, width]), self.leaf([1, terms, 1, other, width])
        return self.step(REDUCTIONS, X=self.step("(X * Y).sum(-1, **L)", "off grid", X=left, Y=right), D=-1)

    def softmax(self, x):
        return self.step(self.choice(["X.softmax(D)", "X.log_softmax(D)"]), "always", X=x)

    def pick(self, x):
        """One element in each row, as of a true class."""
        dim, shape = self.axis(x), self.shape(x)
        size, shape[dim] = shape[dim], 1
        picked = self.step(
            f"X.take_along_dim(Y % {size}, D)", X=x, Y=self.leaf(shape, "int64", "wide"), D=dim
        )
        return self.step("X.logsumexp(D, True, **L) - Y", "always", X=x, Y=picked, D=dim)
