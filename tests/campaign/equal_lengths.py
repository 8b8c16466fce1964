"""Seeded random formulas whose axes have equal lengths.

A variable is known by its depth, place and length, so these find passes that take one loop for another.
"""

import torch

from tests.campaign.random_expressions import BINARY, EDGES, SCANS, Generator

LENGTHS = [(2, 17), (2, 2, 20), (3, 9), (3, 17), (5,), (2, 6), (17,), (2, 33), (2, 3, 18)]
MAX_ELEMENTS = 30_000
# D stands for several axes.
REDUCTIONS = {
    "never": [f"shared(X, '{name}', D, K)" for name in ("amax", "amin")],
    "off grid": ["X.sum(D, K, **L)"],
    "always": ["X.mean(D, K, **L)", "X.logsumexp(D, K, **L)", "X.norm(2, D, K, **L)"],
}


def case_of_equal_lengths(seed):
    with torch.device("cpu"):
        return (_Squares if seed % 2 else _Nestings)(seed).case()


class _Squares(Generator):
    """The usual formulas, on the paths of large data."""

    repetition = 0.9

    def case(self):
        self.settings.append("low_thresholds")
        return super().case()

    def long_rows(self):
        shape = self.lengths(*[EDGES[2:]] * self.choice([2, 2, 3]))
        return self.step(SCANS, X=self.step(BINARY, X=self.leaf(shape), Y=self.broadcasting(shape)))


class _Nestings(Generator):
    """Reductions within reductions, over many axes, with little stored."""

    def case(self):
        self.dtypes, self.data = [self.choice(["float32", "float32", "float64"])], ["normal"] * 3 + ["grid"]
        self.sizes = self.choice(LENGTHS)
        self.settings += self.choice([[], ["small_budget"], ["small_matrices"], ["small_matrices"]])
        shape = self.random.choices(self.sizes, k=self.random.randint(3, 5))
        while torch.Size(shape).numel() > MAX_ELEMENTS:
            shape.pop(0)
        text = self.choice(["X + Y", "X * Y", "(X - Y) ** 2"])
        x = self.step(text, "off grid", X=self.broadcasting(shape), Y=self.broadcasting(shape))
        moves = [self.with_own_reduction] * 3 + [self.over_axes, self.binary] * 2
        moves += [self.reduce, self.centre, self.unary, self.swap, self.matmul, self.at_winners, self.scan]
        for move in [*self.random.choices(moves, k=self.random.randint(1, 5)), self.over_axes]:
            x = self.attempt(move, x) or x
        return self.finished((x,), self.chance(0.7), tuple(dict.fromkeys(self.settings)))

    def lengths(self, *kinds):
        return self.random.choices(self.sizes, k=len(kinds))

    def broadcasting(self, shape, dtype=None):
        return self.leaf([1 if self.chance(0.45) else size for size in shape], dtype)

    def partner(self, x):
        return self.broadcasting([self.choice(self.sizes) if n == 1 else n for n in self.shape(x)])

    def over_axes(self, x, **parts):
        rank = len(self.shape(x))
        axes = self.random.sample(range(rank), self.random.randint(min(rank, 1), rank))
        return self.step(REDUCTIONS, X=x, D=tuple(sorted(axes)), **parts)

    def with_own_reduction(self, x):
        inner = self.binary(x) if self.chance(0.5) else x
        return self.step(BINARY, X=x, Y=self.over_axes(inner, K=self.chance(0.8)))

    def swap(self, x):
        swapped = self.step(f"X.transpose(D, {self.axis(x)})", X=x)
        return self.step(BINARY, X=x, Y=swapped) if self.chance(0.5) else swapped

    def at_winners(self, x):
        dim = self.axis(x)
        winners = self.step("X.argmax(D, True, **L)", X=self.binary(x), D=dim)
        return self.step(f"X.take_along_dim(Y % {self.shape(x)[dim]}, D)", X=x, Y=winners, D=dim)
