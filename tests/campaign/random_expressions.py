"""Seeded random formulas, with special values, odd strides and lengths at the edges of tiles.

A formula starts with an opening that suits one schedule, and goes on with random moves. Dense torch decides
which moves are valid.
"""

import math
import random

import torch

from lazyops._codegen.runtime.tuning import MAX_RIVALS
from tests.campaign.cases import SPECIAL, Case, Dense, Leaf, Step
from tests.campaign.judging import with_gradients

DTYPES = ["float32"] * 8 + [
    "float64",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
]
DATA = ["grid"] * 4 + ["normal"] * 3 + ["offset", "wide", "constant", "sorted"]
LAYOUTS = ["dense"] * 5 + ["permuted", "gaps", "offset", "repeated", "odd", "odd"]
SHORT = [1, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16]
EDGES = [15, 16, 17, 18, 31, 32, 33, 40, 63, 64, 65, 127, 128, 129]
LONG = [255, 256, 257, 511, 512, 513, 1023, 1024, 1025, 2049, 4095, 4096, 4097, 16383, 16385]
MAX_ELEMENTS = 200_000
SETTINGS = [
    "short_scans",
    "small_budget",
    "short_parts",
    "narrow_groups",
    "gradients_to_bases",
    "wide_offsets",
]

# X, Y and Z stand for values, D for an axis of X, and K for a bool.
FUNCTIONS = "sin cos tanh sigmoid atan erf erfc asinh exp expm1 log log1p sqrt rsqrt reciprocal cosh acos"
UNARY = {
    "never": [
        *("-X", "X.abs()", "X.relu()", "X.clamp(-1, 2)", "X.floor()", "X.round()", "X.sign()", "X.trunc()"),
        *("X.logical_not()", "X.isnan()", "X.isfinite()", "X > 0.5", "X.nan_to_num(1.0, 2.0, -3.0)"),
        *("X.detach()", "~X", "X << 2", "X >> 1"),
    ],
    "off grid": ["X ** 2", "X ** 3", "2 - X", "X * 0.5", "X * 0", "X.detach() // 2", "X % 3", "X.fmod(2)"],
    "always": [
        *(f"X.{name}()" for name in FUNCTIONS.split()),
        *("(-X.abs() / 0.7).exp()", "(X.abs() + 1).sqrt()", "1 / (1.5 + X.abs())", "X.abs() ** 1.5", "X / 3"),
        *("F.softplus(X)", "F.gelu(X)", "(-X).exp()"),
    ],
}
BINARY = {
    "never": [
        *("torch.minimum(X, Y)", "torch.maximum(X, Y)") * 2,
        *("X < Y", "X >= Y", "X == Y", "X & Y", "X ^ Y", "X.logical_or(Y)"),
    ],
    "off grid": ["X + Y", "X + Y", "X - Y", "X * Y", "X * Y", "(X - Y).abs()", "(X - Y) ** 2"],
    "always": ["X / Y", "X / (Y.abs() + 1)", "X.hypot(Y)", "X.logaddexp(Y)", "X.xlogy(Y)", "X * Y.sigmoid()"],
}
REDUCTIONS = {
    "never": [
        *(f"X.{name}(D, K, **L)" for name in ("argmax", "argmin", "any", "all")),
        *(f"shared(X, '{name}', D, K)" for name in ("amax", "amin")),
        *(f"best(X, '{name}', D, K)[{part}]" for name in ("max", "min") for part in (0, 0, 1)),
    ],
    "off grid": ["X.sum(D, K, **L)"],
    "always": [
        *("X.logsumexp(D, K, **L)",) * 4,
        *("X.mean(D, K, **L)", "X.var(dim=D, keepdim=K, **L)", "(1 + X.tanh() / 64).prod(D, K, **L)"),
        *(f"X.norm({p}, D, K, **L)" for p in (1, 2, 3, "inf")),
    ],
}
WHOLE_REDUCTIONS = {
    "never": [
        "shared(X, 'amax', (), False)",
        "X.argmin(**L)",
        "X.argmax(**L)",
        "shared(X, 'amin', (0, -1), K)",
    ],
    "off grid": ["X.sum(**L)", "X.sum((0, -1), K, **L)"],
    "always": ["X.logsumexp((-2, -1), K, **L)", "X.mean(**L)"],
}
SCANS = {
    "never": [f"scan(X, '{name}', D, K)[{part}]" for name in ("cummax", "cummin") for part in (0, 1)],
    "off grid": ["scan(X, 'cumsum', D, K)"],
    "always": [
        *("scan(X, 'logcumsumexp', D, K)", "scan(1 + X.tanh() / 64, 'cumprod', D, K)"),
        *("recurrence(X.sigmoid(), X.sin(), D)", "X.softmax(D)", "X.log_softmax(D)"),
    ],
}
VIEWS = [
    "X.flip(D)",
    "X.transpose(D, 0)",
    "X.movedim(D, -1)",
    "X.unsqueeze(D)",
    "X.tril(1)",
    "torch.roll(X, 3, D)",
]


class Unsuitable(Exception):
    """The drawn operation does not suit the drawn operands."""


def random_case(seed):
    with torch.device("cpu"):
        case = Generator(seed).case()
    # A third take configurations that only the tuner or an overrun would.
    rank = random.Random(f"rank {seed}").randrange(3 * MAX_RIVALS) + 1
    return case._replace(settings=(*case.settings, f"rank_{rank}")) if rank <= MAX_RIVALS else case


class Generator:
    repetition = 0.3

    def __init__(self, seed):
        self.random, self.spelling = random.Random(seed), Dense("cpu")
        self.choice, self.chance = self.random.choice, lambda share: self.random.random() < share
        self.leaves, self.steps, self.values = {}, {}, {}
        self.dtypes = self.choice([DTYPES, ["float32"], ["float32"]])
        self.data = DATA + list(SPECIAL) * 2 if self.chance(0.4) else DATA
        self.fused = self.chance(0.25)
        self.settings = ["low_thresholds"] * self.chance(0.5) + [x for x in SETTINGS if self.chance(0.2)]

    def case(self):
        openings = [self.anything] * 4 + [self.product, self.pairwise, self.pairwise, self.long_rows]
        openings += [self.matrix, self.vectors, self.windows]
        opening, x = self.choice(openings), None
        while x is None:
            x = self.attempt(opening)
        moves = [self.binary] * 5 + [self.unary, self.reduce] * 3 + [self.view, self.scan] * 2
        moves += [self.slice, self.gather, self.select, self.convert, self.centre, self.matmul]
        moves += [self.topk, self.reshape, self.join]
        count = self.random.randint(2, 8) if opening == self.anything else self.choice([0, 0, 1, 2, 3])
        ending = self.choice([self.reduce] * 4 + [self.nonzero, self.unary] * (count > 0))
        for move in [*self.random.choices(moves, k=count), ending][: count + (count > 0)]:
            x = self.attempt(move, x) or self.attempt(move, x) or x
        outputs = (self.choice([*self.steps, x]), x) if self.fused and self.chance(0.4) else (x,)
        # With nothing stored, a scan whose single row outgrows a strip takes quadratic time.
        is_long = any(size > 600 for value in self.values.values() for size in value.shape)
        settings = tuple(x for x in dict.fromkeys(self.settings) if not (is_long and x == "small_budget"))
        return self.finished(outputs, self.chance(0.4), settings)

    def finished(self, outputs, gradient, settings):
        case = pruned(Case(self.leaves, self.steps, outputs, self.fused, gradient, settings))
        return case._replace(gradient=case.gradient and self.is_differentiable(case))

    def is_differentiable(self, case):
        """torch lacks a few gradients, as for a bool operand of `logaddexp`."""
        try:
            with_gradients(
                case, lambda x: map(case.values(self.spelling, x).get, case.outputs), case.tensors("cpu")
            )
        except RuntimeError:
            return False
        return True

    def attempt(self, move, *operands):
        try:
            return move(*operands)
        except Unsuitable:
            return None

    def leaf(self, shape, dtype=None, data=None):
        name, dtype = f"x{len(self.values)}", dtype or self.choice(self.dtypes)
        fields = data or self.choice(self.data), self.choice(LAYOUTS), self.random.randrange(1000)
        if math.prod(shape) > MAX_ELEMENTS:
            raise Unsuitable
        self.leaves[name] = Leaf(tuple(shape), dtype, *fields)
        self.values[name] = self.leaves[name].tensor("cpu")
        return name

    def step(self, text, rounding="never", **parts):
        """`text` may be a table of texts by their rounding."""
        if isinstance(text, dict):
            rounding = self.choice(list(text))
            text = self.choice(text[rounding])
        if "D" in text and "D" not in parts:
            parts["D"] = self.axis(parts["X"])
        for key, part in ({"K": self.chance(0.3)} | parts).items():
            text = text.replace(key, str(part))
        name, step = f"t{len(self.values)}", Step(text, rounding)
        try:
            value = self.spelling.evaluate(step, self.values)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            raise Unsuitable from error
        if value.numel() > MAX_ELEMENTS or value.dim() > 6:
            raise Unsuitable
        self.steps[name], self.values[name] = step, value
        return name

    def shape(self, x):
        return list(self.values[x].shape)

    def axis(self, x):
        if not self.shape(x):
            raise Unsuitable
        return self.random.randrange(-len(self.shape(x)), len(self.shape(x)))

    def lengths(self, *kinds):
        """Equal lengths are common, since a schedule may take one axis for another."""
        lengths = []
        for kind in kinds:
            known = [n for leaf in self.leaves.values() for n in leaf.shape] + lengths
            again = [n for n in known if n in kind and n > 1]
            lengths.append(self.choice(again if again and self.chance(self.repetition) else kind))
        if math.prod(lengths) > MAX_ELEMENTS:
            raise Unsuitable
        return lengths

    def anything(self):
        shape = self.lengths(*[SHORT + EDGES + [0] * self.chance(0.3)] * self.random.randint(1, 4))
        return self.step(BINARY, X=self.broadcasting(shape), Y=self.broadcasting(shape))

    def pairs(self, rows, terms, width, dtype=None):
        left, right = self.choice([((), ())] * 5 + [((2,), (2,)), ((3,), ()), ((), (2,))])
        return {
            "X": self.leaf([*left, rows, 1, width], dtype),
            "Y": self.leaf([*right, 1, terms, width], dtype),
        }

    def product(self):
        terms = self.step(BINARY, **self.pairs(*self.lengths(EDGES, EDGES, EDGES + SHORT + LONG[:6])))
        self.settings += ["only_product"] * self.chance(0.5)
        return self.step(REDUCTIONS, X=terms, D=-1)

    def pairwise(self):
        points = self.pairs(*self.lengths(EDGES + LONG, EDGES + LONG, SHORT[:7]))
        self.settings += ["only_pairwise"] * self.chance(0.5)
        text = self.choice(["((X - Y) ** 2)", "((X - Y) ** 2)", "(X * Y)", "(X - Y).abs()"])
        return self.over_pairs(self.step(text + ".sum(-1, **L)", "always", **points))

    def matrix(self):
        points = self.pairs(*self.lengths(EDGES[5:10], EDGES[5:], [17, 20, 32, 33, 64, 65]), "float32")
        self.settings += ["small_matrices", *(x for x in ("repaired", "rejected") if self.chance(0.4))]
        text = self.choice(["((X - Y) ** 2).sum(-1, **L) / 32", "(X * Y).sum(-1, **L) / 8"])
        return self.over_pairs(self.step(text, "always", **points))

    def vectors(self):
        points = self.pairs(*self.lengths(SHORT + EDGES, EDGES, EDGES[2:]))
        self.settings += self.choice([[], ["only_vectors"], ["only_vectors"], ["small_matrices", "rejected"]])
        return self.over_pairs(self.step("(X - Y).abs().sum(-1, **L) / 16", "always", **points))

    def over_pairs(self, x):
        for move in self.random.choices([self.unary, self.unary, self.binary], k=self.random.randint(0, 2)):
            x = self.attempt(move, x) or x
        if not self.fused and self.chance(0.3):
            self.data = DATA  # a skipped block is not multiplied by a later NaN, as a dense 0 would be
            rows, columns = self.shape(x)[-2:]
            mask = f"blocks({rows}, {columns}, {self.random.randrange(100)})"
            x = self.step(f"X.where({mask}, {self.choice(['0', '0', 'inf', '-inf'])})", X=x)
        dim = self.choice([-1, -1, -2])
        if self.chance(0.15):
            if "blocks" in self.steps[x].text and self.values[x].eq(-math.inf).all(-1).any():
                raise Unsuitable  # a row with no terms gives 0, where a dense mask gives NaN
            return self.matmul(self.step("X.softmax(-1)", "always", X=x))
        if self.chance(0.5):
            return self.step(REDUCTIONS, X=x, D=dim)
        return self.choice([self.matmul, self.matmul, self.topk, self.topk, self.scan])(x)

    def windows(self):
        rows, length, size = self.lengths([1, 1, 2, 33], EDGES[6:] + LONG[:3], SHORT[3:] + EDGES[:7])
        signal = self.step(f"X.unfold(1, {size}, {self.choice([1, 1, 2])})", X=self.leaf([rows, length]))
        self.settings += ["small_windows"]
        return self.step(REDUCTIONS, X=self.step(BINARY, X=signal, Y=self.leaf([size])), D=-1)

    def long_rows(self):
        shape = self.random.sample(self.lengths([1, 1, 2, 3, 33], LONG), 2)
        x = self.step(BINARY, X=self.leaf(shape), Y=self.broadcasting(shape))
        move = self.choice([REDUCTIONS, SCANS, SCANS, None])
        dim = shape.index(max(shape))
        return self.step(move, X=x, D=dim) if move else self.topk(x, dim)

    def broadcasting(self, shape, dtype=None):
        return self.leaf([1 if self.chance(0.35) else size for size in shape], dtype)

    def partner(self, x):
        """A value that is likely to broadcast with this one: an earlier one, a range or a new leaf."""
        shape = [self.choice(SHORT + EDGES) if n == 1 and self.chance(0.5) else n for n in self.shape(x)]
        if self.chance(0.25):
            return self.choice(list(self.values))
        if shape and self.chance(0.1):
            return self.step(f"arange({shape[-1]})")
        return self.broadcasting(shape)

    def unary(self, x):
        return self.step(UNARY, X=x)

    def binary(self, x):
        first, second = self.random.sample([x, self.partner(x)], 2)
        return self.step(BINARY, X=first, Y=second)

    def select(self, x):
        text = self.choice(
            ["torch.where(Z, X, Y)", "X.masked_fill(Z, -inf)", "X.where(Z, 0)", "X.where(X < Y, Y)"]
        )
        return self.step(text, X=x, Y=self.partner(x), Z=self.broadcasting(self.shape(x), "bool"))

    def convert(self, x):
        dtype = self.choice(DTYPES)
        # A float outside an integer type's range has no defined conversion.
        is_bounded = "int" in dtype and self.values[x].is_floating_point()
        text = "X.nan_to_num(0.0).clamp(0, 100)" if is_bounded else "X"
        return self.step(f"{text}.to(torch.{dtype})", "off grid", X=x)

    def reduce(self, x):
        return self.step(WHOLE_REDUCTIONS if self.chance(0.15) else REDUCTIONS, X=x)

    def centre(self, x):
        return self.step(BINARY, X=x, Y=self.step(REDUCTIONS, X=x, K=True))

    def scan(self, x):
        return self.step(SCANS, X=x)

    def nonzero(self, x):
        return self.step("X.nonzero()", X=self.step("X > 1", X=x) if self.chance(0.5) else x)

    def topk(self, x, dim=None):
        dim = self.axis(x) if dim is None else dim
        k = min(self.shape(x)[dim], self.choice([1, 2, 3, 8, 17, 70]))
        return self.step(f"topk(X, {k}, D, {self.chance(0.5)})[{self.random.randint(0, 1)}]", X=x, D=dim)

    def matmul(self, x):
        if self.values[x].dtype == torch.bool:  # which torch takes only if it is empty
            raise Unsuitable
        shape = [*self.shape(x)[-1:], *self.lengths(SHORT + EDGES[:11])][: self.choice([1, 2, 2])]
        other = self.leaf(shape, str(self.values[x].dtype).removeprefix("torch."))
        return self.step("X.matmul(Y, **L)", "off grid", X=x, Y=other)

    def view(self, x):
        dim = self.axis(x)
        window = self.random.randint(1, max(self.shape(x)[dim], 1)), self.random.randint(1, 3)
        others = ["X.unfold(D, {}, {})".format(*window), f"X.diagonal({self.random.randint(-1, 1)}, D, 0)"]
        return self.step(self.choice(VIEWS + others * 2), X=x, D=dim)

    def slice(self, x):
        key = []
        for size in self.shape(x):
            start = self.random.randint(-size, size)
            sliced = f"{start}:{self.choice(['', '', '', -1])}:{self.choice([1, 1, 2, 3])}"
            key.append(self.choice([":", ":", ":", sliced, sliced, str(start), "None, :"]))
        return self.step(f"X[{', '.join([*key, '...'])}]", X=x)

    def reshape(self, x):
        sizes = self.random.sample(self.shape(x), self.random.randint(0, max(len(self.shape(x)) - 1, 0)))
        sizes.insert(self.random.randint(0, len(sizes)), -1)
        return self.step(f"X.reshape({sizes})", X=x)

    def join(self, x):
        dim, shape, name = self.axis(x), self.shape(x), self.choice(["cat", "stack"])
        if name == "cat":
            shape[dim] = self.choice([0, *SHORT, *EDGES])
        first, second = self.random.sample([x, self.leaf(shape)], 2)
        return self.step(f"torch.{name}([X, Y], D)", X=first, Y=second, D=dim)

    def gather(self, x):
        dim = self.axis(x) % len(self.shape(x))
        size = self.shape(x)[dim]
        if self.chance(0.5):
            shape = [self.choice([1, own]) for own in self.shape(x)]
            shape[dim] = self.choice(SHORT + EDGES[:7])
            text = f"X.take_along_dim(Y % {size}, {dim})"
        else:
            shape = self.random.choices(SHORT + EDGES[:7], k=self.random.randint(0, 2))
            text = f"X[{':, ' * dim}Y % {2 * size} - {size}, ...]"
        return self.step(text, X=x, Y=self.leaf(shape, "int64", "wide"))


def pruned(case):
    """Without what no output needs."""
    needed = set(case.outputs)
    for name, step in reversed(case.steps.items()):
        needed.update(step.operands if name in needed else ())
    leaves, steps = ({name: x for name, x in table.items() if name in needed} for table in case[:2])
    return case._replace(leaves=leaves, steps=steps)
