"""Seeded random formulas over points of a few coordinates, on hard data, as text for a failing test."""

import math
import random

import torch

# `p` are the rows' points and `q` the terms', broadcast against each other. `w` and `r` are a weight for each
# term and a radius for each row, and `a` and `b` are labels.
GAPS = ["p - q"] * 4 + [
    "q - p",
    "(p - q) * 2",
    "p / 4 - q / 4",
    "(p - q) - 4 * ((p - q) / 4).round()",
    "(p - q) - 4 * ((p - q) / 4 + 0.5).floor()",
    "(p - q + 2) % 4 - 2",
    "torch.fmod(p - q + 6, 4) - 2",
    "torch.where(p - q > 2, p - q - 4, torch.where(p - q < -2, p - q + 4, p - q))",
    "torch.minimum((p - q).abs(), 4 - (p - q).abs())",
]
SIZES = ["(G * G).sum(-1)"] * 3 + ["G.abs().sum(-1)", "G.abs().amax(-1)", "(G * G).sum(-1) / r"]
# Its gradient cancels within a pair, and so is left out, as are those with kinks at ties.
EXPANDED = "(p * p).sum(-1) + (q * q).sum(-1) - 2 * (p * q).sum(-1)"
MASKS = [None] * 4 + ["a == b", "i != j", "(a == b) & (i != j)", "j <= i + 40", "w > -1"]
KERNELS = [
    "(-16 * D).exp()",
    "(-D / 0.0078125).exp()",
    "(1 + 8 * D) * (-32 * D).exp()",
    "(1 - 3 * D).clamp(min=0) ** 2",
    "(0.3 - D).relu()",
    "torch.where(D < r, 1 / (1 + D), 0)",
    "(D <= 0.25) * (1 - D)",
    "torch.where((D > 0) & (D < 0.5), 1 / torch.where(D > 0, D, 1) ** 2, 0)",
    "(64 * (0.25 - D)).sigmoid()",
    "torch.nn.functional.softplus(8 - 64 * D)",
    "(1 - (D * 16 - 4).tanh()) * (1 - (D * 4).erf())",
    "(G.abs() < 0.25).all(-1) * (D * 3).cos().square()",
    "(-16 * (D + 0.25).sqrt()).exp() * table[a % 2, b % 2]",
]
# With what fills them under a mask, and whether they have gradients.
ENDINGS = {
    "(K * w).sum(-1)": ("K", True),
    "(K * w).sum(-2)": ("K", True),
    "(K * w).sum()": ("K", True),
    "(K * w)[..., None].mul(G).sum(-2)": ("K", True),
    "K @ v": ("K", True),
    "(w - 32 * D).logsumexp(-1)": ("D", True),
    "(-32 * D).softmax(-1) @ v": ("D", False),
    "(1 - K.clamp(max=1) / 4).prod(-1)": ("K", False),
    "(D < r).sum(-1)": ("D", False),
    "(D <= 0.0625).any(-2)": ("D", False),
    "(D > 0.03125).all(-1)": ("D", False),
    "(D < r).nonzero()": ("D", False),
    "(D <= 0.125).nonzero()": ("D", False),
    "D.amin(-1)": ("D", True),
    "D.amin(-2)": ("D", True),
    "D.argmin(-1)": ("D", False),
    "(D - w).min(-1).indices": ("D", False),
    "(-D).argmax(-2)": ("D", False),
    "D.argmax(-1)": ("D", False),
    "best(D, 5, False)": ("D", False),
    "best(D, 1, False)": ("D", False),
    "best(w - D, 9, True)": ("D", False),
    "best(torch.where(D < r, j, m), 6, False)": ("D", False),
    "best(torch.where(D < r, j, -1).int(), 2, True)": ("D", False),
    "(D[..., None, :, :] < torch.stack([r, r / 2])).nonzero()": ("D", False),
    "(D / 16).sin().argmin(-1)": ("D", False),
    "best(D, 3, True)": ("D", False),
}
SHAPES = ("cube", "cube", "clusters", "surface", "duplicates", "equal")
LENGTHS = (63, 65, 129, 257, 300, 513, 700)


class Formula:
    """Its coordinates are multiples of 1/32, so that distances are exact and often tie."""

    def __init__(self, seed):
        self.random = choices = random.Random(seed)
        self.numbers = torch.Generator("cpu").manual_seed(seed)
        ending = choices.choice(list(ENDINGS))
        filled, self.has_gradients = ENDINGS[ending]
        gap, size = choices.choice(GAPS), choices.choice([*SIZES, EXPANDED])
        kernel, mask = choices.choice(KERNELS), choices.choice(MASKS)
        self.has_gradients &= size != EXPANDED and "abs" not in gap + size
        lines = [f"G = {gap}", f"D = {size}", f"K = {kernel}"]
        lines += [f"{filled} = {filled}.where({mask}, {'inf' if filled == 'D' else 0})"] * bool(mask)
        self.text = f"{'; '.join(lines)}; return {ending}"

        n, m, batch = choices.choice(LENGTHS), choices.choice(LENGTHS), choices.choice([(), (), (2,)])
        width, shape = choices.choice([1, 2, 3, 3, 3, 4]), choices.choice(SHAPES)
        self.centres = self._integers(128, 4, width)
        x = self._points(shape, *batch, n, width)
        y = self._points(shape, *choices.choice([batch, ()]), m, width)
        weights, columns = (
            self._integers(33, m) / 8 - 2,
            self._integers(33, m, choices.choice([1, 3, 12])) / 8 - 2,
        )
        if choices.random() < 0.3:
            target = choices.choice([weights, columns]).view(-1)
            target[choices.randrange(m)] = choices.choice([2.0**60, 2.0**60, -(2.0**60), math.nan, math.inf])
        radii = 2.0 ** -self._integers(5, n, 1)
        labels = [self._integers(3, count).long() * choices.choice([1, 1, 2**21]) for count in (n, m)]
        labels = [each.sort().values for each in labels] if choices.random() < 0.7 else labels
        dtype = choices.choice([torch.float32] * 4 + [torch.float64])
        floats = [x[..., None, :], y[..., None, :, :], weights, radii, columns, self._integers(8, 2, 2) / 4]
        self.tensors = [*(each.to(dtype) for each in floats), labels[0][:, None], labels[1]]
        self._lengths = {"n": n, "m": m}

    def __repr__(self):
        return f"{self.text}  # {[list(x.shape) for x in self.tensors[:2]]}, {self.tensors[0].dtype}"

    def function(self, best, with_sizes=False):
        text = self.text.replace("mul(G)", "mul(G.abs())") if with_sizes else self.text
        namespace = {"torch": torch, "inf": math.inf, "best": best, **self._lengths}
        positions = "i, j = torch.arange(n, device=p.device)[:, None], torch.arange(m, device=p.device)"
        exec(f"def function(p, q, w, r, v, table, a, b): {positions}; {text}", namespace)
        return namespace["function"]

    def _integers(self, stop, *shape):
        return torch.randint(stop, shape, generator=self.numbers, device="cpu").float()

    def _points(self, shape, *sizes):
        cells, picks = self._integers(128, *sizes), self._integers(4, *sizes[:-1]).long()
        if shape == "surface":
            cells[..., -1] = cells[..., 0]
        elif shape != "cube":
            cells = self.centres[picks * (shape != "equal")] + cells % 5 * (shape == "clusters")
        points = cells / 32
        if self.random.random() < 0.3:
            odd = self.random.choice([24.0, -24.0, 24.0, math.nan, math.inf])
            points.view(-1)[
                self.random.randrange(points.numel()) :: self.random.choice([7, 10**4, 10**4])
            ] = odd
        return points
