"""A formula with its inputs and settings, as plain data whose repr can be pasted into a test."""

import math
import random
import re
from typing import NamedTuple

import torch

import lazyops
from lazyops import LazyTensor

NAME = re.compile(r"\b[xt]\d+\b")
SPECIAL = {
    "nan": [math.nan],
    "inf": [math.inf],
    "-inf": [-math.inf],
    "zeros": [0.0, -0.0],
    "extreme": [math.nan, math.inf, -math.inf, -0.0, 3e4, -1e18, 1e-30],
}


class Leaf(NamedTuple):
    shape: tuple
    dtype: str = "float32"
    data: str = "grid"
    layout: str = "dense"
    seed: int = 0

    def tensor(self, device):
        """The memory between the elements holds a value that would spoil any result."""
        dtype, (strides, offset) = getattr(torch, self.dtype), self._place()
        span = offset + 1 + sum(stride * max(n - 1, 0) for n, stride in zip(self.shape, strides, strict=True))
        used = torch.zeros(span + 64, dtype=torch.bool, device="cpu")
        used[torch.arange(span, device="cpu").as_strided(self.shape, strides, offset)] = True
        storage = torch.full(
            used.shape, math.nan if dtype.is_floating_point else 99, dtype=dtype, device="cpu"
        )
        storage[used] = self._values(int(used.sum()), dtype).to(dtype)
        return storage.to(device).as_strided(self.shape, strides, offset)

    def _place(self):
        choices, axes = random.Random(self.seed), list(reversed(range(len(self.shape))))
        if self.layout in ("permuted", "odd"):
            choices.shuffle(axes)
        strides, span = [0] * len(axes), 1
        for axis in axes:
            gaps = {
                "gaps": [2 * span, span + 1],
                "odd": [span, 3 * span, span + 1, 1, 0],
                "repeated": [span, 0],
            }
            strides[axis] = choices.choice(gaps.get(self.layout, [span]))
            span += strides[axis] * max(self.shape[axis] - 1, 0)
        return strides, choices.choice([1, 4]) if self.layout in ("offset", "odd") else 0

    def _values(self, count, dtype):
        options = {"generator": torch.Generator("cpu").manual_seed(self.seed), "device": "cpu"}
        # Small multiples of 1/4 have exact sums and products, and many ties.
        grid, chance = torch.randint(-8, 9, (count,), **options), torch.rand(count, **options)
        if dtype == torch.bool:
            return chance < (0.5 if self.data == "grid" else 0.03)
        if not dtype.is_floating_point:
            if self.data == "extreme":
                return grid.masked_fill(grid == 8, torch.iinfo(dtype).max).masked_fill(
                    grid == -8, torch.iinfo(dtype).min
                )
            return grid if self.data == "grid" else torch.randint(0, 127, (count,), **options)
        if self.data in SPECIAL:
            special = torch.tensor(SPECIAL[self.data], dtype=torch.float64, device="cpu")
            share = 0.3 if self.data == "zeros" else [0.3, 3 / (count + 9), 3 / (count + 9)][self.seed % 3]
            return special[torch.randint(len(special), (count,), **options)].where(chance < share, grid / 4)
        normal = torch.randn(count, dtype=torch.float64, **options)
        return {
            "grid": grid / 4,
            "normal": normal,
            "offset": normal + 1000,
            "wide": normal * 10 ** (8 * chance - 4),
            "constant": torch.full_like(normal, 0.5),
            "sorted": normal.sort().values,
        }[self.data]


class Step(NamedTuple):
    """`rounding` is "never", "always", or "off grid" for sums and products, which are exact on a grid."""

    text: str
    rounding: str = "never"

    @property
    def is_nonzero(self):
        return self.text.endswith("nonzero()")

    @property
    def operands(self):
        return list(dict.fromkeys(NAME.findall(self.text)))


class Case(NamedTuple):
    leaves: dict
    steps: dict
    outputs: tuple
    fused: bool = False
    gradient: bool = False
    settings: tuple = ()

    def tensors(self, device):
        return [leaf.tensor(device) for leaf in self.leaves.values()]

    def values(self, spelling, tensors, evaluate=None):
        """All leaves and steps, by name."""
        values = dict(zip(self.leaves, tensors, strict=True))
        for name, step in self.steps.items():
            values[name] = evaluate(name, step, values) if evaluate else spelling.evaluate(step, values)
        return values

    def expression(self):
        """The last output as a formula. A `nonzero` has no lazy form, so its flags stand for it."""
        name = self.outputs[-1]
        steps = {each: step for each, step in self.steps.items() if not step.is_nonzero}
        values = self._replace(steps=steps).values(Lazy("cpu"), map(LazyTensor, self.tensors("cpu")))
        return values[name if name in values else self.steps[name].operands[0]]

    def results(self, tensors, device):
        """Through lazyops."""
        if not self.fused:
            values = self.values(Lazy(device), map(LazyTensor, tensors))
            return [
                x.materialize() if isinstance(x, LazyTensor) else x for x in map(values.get, self.outputs)
            ]
        return lazyops.fuse(lambda *x: tuple(map(self.values(Fused(device), x).get, self.outputs)))(*tensors)


def affine(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


class Dense:
    """What the texts of steps may use beside torch. `L` holds the keywords that keep a reduction lazy."""

    def __init__(self, device):
        self.device = device
        self.names = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "L": {}}
        self.names |= {name: getattr(self, name) for name in vars(Dense) if not name.startswith("_")}

    def evaluate(self, step, values):
        return eval(step.text, self.names, values)

    def arange(self, length):
        return torch.arange(length, device=self.device)

    def blocks(self, rows, columns, seed):
        """A random pattern of blocks, some of which are empty."""
        down, across, keep = _blocks(rows, columns, seed)
        return keep.repeat_interleave(down.diff(), 0).repeat_interleave(across.diff(), 1).to(self.device)

    def shared(self, x, name, dim, keepdim):
        return getattr(x, name)(dim, keepdim, **self.names["L"])

    def best(self, x, name, dim, keepdim):
        return getattr(x, name)(dim, keepdim)

    def topk(self, x, k, dim, largest):
        # torch's sort on CUDA tells the signs of zeros and NaNs apart.
        indices = (
            x.cpu().sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k).to(x.device)
        )
        return x.gather(dim, indices), indices

    def scan(self, x, name, dim, reverse):
        result = getattr(x.flip(dim) if reverse else x, name)(dim)
        if not reverse:
            return result
        if isinstance(result, tuple):
            return result[0].flip(dim), x.shape[dim] - 1 - result[1].flip(dim)
        return result.flip(dim)

    def recurrence(self, gates, inputs, dim):
        step = 1
        while step < (length := gates.shape[dim]):
            parts = ([x.narrow(dim, start, length - step) for x in (gates, inputs)] for start in (0, step))
            pairs = zip((gates, inputs), affine(*parts), strict=True)
            gates, inputs = (torch.cat([x.narrow(dim, 0, step), later], dim) for x, later in pairs)
            step *= 2
        return inputs


class Fused(Dense):
    def topk(self, x, k, dim, largest):
        if x.dtype is torch.bool:  # which torch refuses
            values, indices = x.to(torch.uint8).topk(k, dim, largest)
            return values.bool(), indices
        return x.topk(k, dim, largest)

    def recurrence(self, gates, inputs, dim):
        return lazyops.associative_scan(affine, (gates, inputs), dim)[1]


class Lazy(Dense):
    def __init__(self, device):
        super().__init__(device)
        self.names["L"] = {"lazy": True}

    def arange(self, length):
        return lazyops.arange(length, device=self.device)

    def blocks(self, rows, columns, seed):
        return lazyops.block_mask(*(x.to(self.device) for x in _blocks(rows, columns, seed)))

    def best(self, x, name, dim, keepdim):
        return getattr(x, f"{name}_arg{name}")(dim, keepdim, lazy=True)

    def topk(self, x, k, dim, largest):
        return x.topk(k, dim, largest, lazy=True)

    def scan(self, x, name, dim, reverse):
        return getattr(x, name)(dim, reverse=reverse, lazy=True)

    def recurrence(self, gates, inputs, dim):
        return lazyops.associative_scan(affine, (gates, inputs), dim, lazy=True)[1]


def _blocks(rows, columns, seed):
    choices = random.Random(seed)
    down, across = ([0, *sorted(choices.choices(range(n + 1), k=seed % 5)), n] for n in (rows, columns))
    keep = [[choices.random() < 0.6 for _ in across[1:]] for _ in down[1:]]
    return [torch.tensor(x, device="cpu") for x in (down, across, keep)]
