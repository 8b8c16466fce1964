"""Seeded random masked formulas over pairs, as source text that a failing test can print."""

import math
import random

import torch

# `i` and `j` are positions, and `a` and `b` the labels of the rows and of the terms, which are mostly sorted.
MASKS = [
    "j <= i",
    "j <= i + 7",
    "(i - j).abs() < W",
    "(j <= i) & (i - j < W)",
    "(j <= i) | (j < W)",
    "((i - j) % 3 == 0) & ((i - j).abs() < 2 * W)",
    "((i // 12 - j // 12).abs() <= 1) & ((i % 12 - j % 12).abs() <= 2)",
    "((i - j).abs() < W) | (j < 2) | (i < 2)",
    "i // 40 == j // 40",
    "torch.ones(n, m, dtype=torch.bool, device=x.device).tril(3)",
    "torch.ones(n, m, device=x.device).triu(-5) != 0",
    "j < lengths[..., None, None]",
    "(j >= lengths[..., None, None]) & (i < n - 9)",
    "a[..., :, None] == b[..., None, :]",
    "a[..., :, None] == b[..., None, :]",
    "~(a[..., :, None] != b[..., None, :]) & (i != j)",
    "(a[..., :, None] == b[..., None, :]) & (j <= i)",
    "a[..., :, None].to(x.dtype) / 2 >= b[..., None, :].to(x.dtype) / 2",
    "(b > 1)[..., None, :]",
    "flags",
]
PAIRS = ["((x[..., :, None, :] - y[..., None, :, :]) ** 2).mean(-1)", "(x @ y.mT / x.shape[-1])"]
ZEROS = [
    "F.where(M, 0)",
    "F.masked_fill(~M, 0)",
    "F * M",
    "M.to(x.dtype) * F.sigmoid()",
    "(-F * F / 3).exp() * M",
]
ZEROS += [
    "F.masked_fill(~M, -inf).exp()",
    "F.masked_fill(~M, -inf).sigmoid()",
    "F.masked_fill(~M, -inf).relu()",
]
LOWEST = [
    "F.where(M, -inf)",
    "F.masked_fill(M == 0, -inf) / 2",
    "-F.where(M, inf)",
    "F + M.to(x.dtype).log()",
]
LOWEST += ["F + torch.zeros_like(M, dtype=x.dtype).masked_fill(~M, -inf)", "F + bias"]
FINITE = ["F.masked_fill(~M, -1e9)", "F + (1 - M.to(x.dtype)) * -1e30"]
FINITE += [
    "F.where(M, -1e6) / 4",
    "F + torch.zeros_like(M, dtype=x.dtype).masked_fill(~M, -1e30)",
    "F + deep",
]
# For each: how a mask is applied, and whether it has gradients.
ENDINGS = {
    "F.sum(-1)": (ZEROS, True),
    "F.sum(-2)": (ZEROS, True),
    "F.sum()": (ZEROS, True),
    "F @ v": (ZEROS, True),
    "(F > 0.4).sum(-1)": (ZEROS[:2], False),
    "F.logsumexp(-1)": (LOWEST, True),
    "F.logsumexp(-2)": (LOWEST, True),
    "F.softmax(-1) @ v": (LOWEST, True),
    "F.softmax(-1).mul(2) @ v": (FINITE, True),
    "(F * v.flatten()[(i + j) % 20]).sum(-1)": (ZEROS[:2], True),
    "F.amax(-1)": (LOWEST, False),
    "(-F).min(-2).values": (LOWEST, False),
    "(-F).argmin(-1)": (LOWEST, False),
    "F.argmax(-2)": (LOWEST, False),
    "(F > 0.4).any(-1)": (LOWEST, False),
    "(F > 0.4).nonzero()": (LOWEST, False),
    "((F > 0.4) & M).nonzero()": (["F"], False),
    "((F > 0.1) | ~M).all(-1)": (["F"], False),
    "(1 + F / 100).where(M, 1).prod(-1)": (["F"], False),
    "best(F, 3, True)": (LOWEST, False),
    "best(-F, 4, False)": (LOWEST, False),
    "best(F, 2, False)": (
        ["F.where(M, 1e9)", "F.masked_fill(~M, 0.5) * 2", "F.where(M, inf).clamp(min=0.5) ** 2"],
        False,
    ),
}
LENGTHS = (63, 65, 96, 127, 129, 161, 200)


def _best(keys, k, largest):
    """torch's own `topk` may break ties either way, and its sort on a GPU orders NaN by its sign."""
    if keys.dtype == torch.float64:
        return keys.cpu().sort(stable=True, descending=largest).indices[..., :k].to(keys.device)
    return keys.topk(k, largest=largest).indices


class Formula:
    """`function` takes `tensors`. Its numbers are small multiples of 1/8, so that scores are exact."""

    def __init__(self, seed, is_attention=False):
        self.random = choices = random.Random(seed)
        self.numbers = torch.Generator("cpu").manual_seed(seed)
        ending = choices.choice([each for each in ENDINGS if "@" in each or not is_attention])
        fillings, self.has_gradients = ENDINGS[ending]
        mask = choices.choice(MASKS).replace("W", str(choices.choice([1, 9, 33])))
        pair, filling = choices.choice(PAIRS[is_attention:]), choices.choice(fillings)
        self.text = f"M = {mask}; F = {pair}; F = {filling}; return {ending}"

        n, m, batch = choices.choice(LENGTHS), choices.choice(LENGTHS), choices.choice([(), (2,)])
        width, columns = choices.choice([2, 2, 4, 32]), choices.choice([1, 3, 32])
        width, columns = (32, 32) if is_attention else (width, columns)
        labelled = batch if choices.random() < 0.5 else ()
        x, y, v = (self._values(*batch, *shape) for shape in ((n, width), (m, width), (m, columns)))
        a, b = self._labels(*labelled, n), self._labels(*labelled, m)
        flags = (a[..., :, None] == b[..., None, :]).reshape(-1, n, m)[0].clone()
        ends = torch.tensor(
            [choices.choice([0, 31, 32, 33, 64, m]) for _ in range(math.prod(labelled))], device="cpu"
        )
        self.tensors = [x, y, v, a, b, flags, ends.reshape(labelled)]
        self.tensors += [x.new_zeros(n, m).masked_fill(~flags, filling) for filling in (-math.inf, -1e30)]

        namespace = {"torch": torch, "n": n, "m": m, "inf": math.inf, "best": _best}
        positions = "i, j = torch.arange(n, device=x.device)[:, None], torch.arange(m, device=x.device)"
        exec(f"def function(x, y, v, a, b, flags, lengths, bias, deep): {positions}; {self.text}", namespace)
        self.function = namespace["function"]

    def __repr__(self):
        return f"{self.text}  # {[list(x.shape) for x in self.tensors[:4]]}"

    def _values(self, *shape):
        values = torch.randint(-12, 13, shape, generator=self.numbers, device="cpu") / 8
        if self.random.random() < 0.2:
            values.view(-1)[self.random.randrange(values.numel())] = self.random.choice([math.nan, math.inf])
        return values

    def _labels(self, *shape):
        labels = (torch.rand(shape, generator=self.numbers, device="cpu") < 0.04).cumsum(-1)
        if self.random.random() < 0.2:
            labels[..., self.random.randrange(shape[-1])] = self.random.randrange(4)
        return labels.flip(-1) if self.random.random() < 0.15 else labels
