"""Seeded random formulas over every differentiable operation, as functions of dense or lazy tensors.

Arguments are squeezed into each function's domain. A formula avoids kinks and near ties, where rounding would
decide the gradient, but keeps the exact ties that repeated elements give.
"""

import math
import random
from dataclasses import dataclass

import torch

from lazyops import LazyTensor
from tests.campaign.random_expressions import Unsuitable

LENGTHS = [1, 2, 3, 3, 4, 7, 16, 17, 19, 32, 33, 40]
MAX_ELEMENTS = 12_000
MIN_GAP = 1e-4


def positive(x):
    return x.square() + 0.5


def inside(x):
    return x.sin() * 0.8


def method(name, domain=lambda x: x):
    return lambda x, *others: getattr(domain(x), name)(*others)


def log_gamma(x):
    """torch's own second derivative has only nine digits near 1, so the oracle takes it further out."""
    if type(x) is not torch.Tensor or x.dtype != torch.float64:
        return x.lgamma()
    return (x + 8).lgamma() - sum((x + k).log() for k in range(8))


def on_grid(x):
    """Far from every multiple of a half."""
    return x.sin() * 0.1 + 1.25


SMOOTH = {
    **{
        name: method(name)
        for name in [
            "neg",
            "square",
            "sin",
            "cos",
            "atan",
            "tanh",
            "asinh",
            "sigmoid",
            "erf",
            "erfc",
            "positive",
        ]
    },
    **{
        name: method(name, inside)
        for name in ["exp", "exp2", "expm1", "tan", "asin", "acos", "atanh", "sinh", "cosh", "erfinv"]
    },
    **{
        name: method(name, positive)
        for name in ["log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal"]
    },
    **{
        name: lambda x, name=name: x * getattr(on_grid(x), name)()
        for name in ["floor", "ceil", "round", "trunc", "sign"]
    },
    "lgamma": lambda x: log_gamma(positive(x)),
    "frac": method("frac", on_grid),
    "acosh": lambda x: (positive(x) + 1).acosh(),
    "pow": lambda x: positive(x) ** -1.5 + inside(x) ** 3 + positive(x) ** 0.3 + 1.5 ** inside(x),
    "nan_to_num": method("nan_to_num"),
    "detach": lambda x: x * x.detach().cos(),
    "to": lambda x: x.double().sin().to(x.dtype),
}
# Each has a kink or a jump where its argument is 0.
KINKED = {
    "abs": torch.abs,
    "relu": torch.relu,
    "clamp": lambda x: x.clamp(0, 1e3),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(0),
    "where": lambda x: torch.where(x > 0, x.sin(), x * 2),
    "masked_fill": lambda x: x.masked_fill(x < 0, 0.25),
    "copysign": lambda x: positive(x).copysign(x),
}
BINARY = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": lambda a, b: a / positive(b),
    "pow_tensor": lambda a, b: positive(a) ** inside(b),
    "atan2": lambda a, b: a.atan2(positive(b)),
    "hypot": lambda a, b: a.hypot(positive(b)),
    "xlogy": lambda a, b: a.xlogy(positive(b)),
    "logaddexp": torch.logaddexp,
    "fmod": lambda a, b: (2 * on_grid(a) + 0.6).fmod(on_grid(b)),
    "remainder": lambda a, b: (-2 * on_grid(a) - 0.6) % on_grid(b),
    "floor_divide": lambda a, b: a * (2 * on_grid(a) + 0.6).div(on_grid(b), rounding_mode="floor"),
}
ALONG_LAST_AXIS = {
    "sqdist": lambda a, b: ((a - b) ** 2).sum(-1),
    "dist": lambda a, b: (a - b).norm(dim=-1),
    "dot": lambda a, b: (a * b).sum(-1),
}
SUMS = [
    "sum",
    "mean",
    "prod",
    "var",
    "std",
    "norm",
    "logsumexp",
    "softmax",
    "log_softmax",
    "cumsum",
    "matmul",
]
EXTREMES = [
    "amax",
    "amin",
    "max",
    "min",
    "max_argmax",
    "min_argmin",
    "topk",
    "argmax",
    "argmin",
    "any",
    "all",
]
VIEWS = [
    "permute",
    "slice",
    "unsqueeze",
    "squeeze",
    "expand",
    "reshape",
    "flatten",
    "flip",
    "unfold",
    "diagonal",
    "repeat",
    "tril",
    "triu",
]
PICKS = ["index", "gather", "take_along_dim", "index_select", "cat", "stack"]
OPERATIONS = [
    *SMOOTH,
    *KINKED,
    *BINARY,
    "minimum",
    "maximum",
    *ALONG_LAST_AXIS,
    *SUMS,
    *EXTREMES,
    *VIEWS,
    *PICKS,
]


def lazily(x):
    return {"lazy": True} if isinstance(x, LazyTensor) else {}


@dataclass
class Value:
    position: int
    dense: torch.Tensor
    # Whether its last bits depend on the order of a sum, so that equal elements may not tie.
    is_summed: bool


class Formula:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), torch.Generator("cpu").manual_seed(seed)
        self.leaves, self.steps, self.values, self.used = [], [], [], set()
        shape = [self.random.choice(LENGTHS) for _ in range(self.random.randint(2, 4))]
        while math.prod(shape) > MAX_ELEMENTS:
            shape.pop()
        gap = self.random.randrange(len(shape))
        value = self.add(
            "add",
            torch.add,
            *(self.leaf([*shape[:k], 1, *shape[k + 1 :]]) for k in (gap, (gap + 1) % len(shape))),
        )
        # Every operation has its turn, whatever else is drawn.
        names = [OPERATIONS[seed % len(OPERATIONS)]]
        for _ in range(self.random.randint(1, 4)):
            names.append(
                self.random.choice(
                    self.random.choice([[*SMOOTH, *KINKED], [*BINARY], SUMS, EXTREMES, VIEWS, PICKS])
                )
            )
        for name in [
            *self.random.sample(names, len(names)),
            self.random.choice(["sum", "logsumexp", "max", "amin"]),
        ]:
            for _ in range(4):
                try:
                    value = self.apply(name, value)
                    break
                except Unsuitable:
                    continue
        self.result = value.position

    def __call__(self, *leaves):
        values, leaves = [], iter(leaves)
        for function, operands in self.steps:
            values.append(next(leaves) if function is None else function(*(values[k] for k in operands)))
        return values[self.result]

    def randn(self, shape):
        drawn = torch.randn(tuple(shape), generator=self.numbers, dtype=torch.float32, device="cpu")
        return drawn.double().to(torch.get_default_device())

    def integers(self, low, high, shape):
        return torch.randint(low, high, tuple(shape), generator=self.numbers, device="cpu").to(
            torch.get_default_device()
        )

    def leaf(self, shape):
        self.leaves.append(
            self.randn(shape[::-1]).permute(*reversed(range(len(shape))))
            if shape and self.random.random() < 0.3
            else self.randn(shape)
        )
        return self.record(None, (), self.leaves[-1], False)

    def record(self, function, operands, dense, is_summed):
        self.steps.append((function, [each.position for each in operands]))
        self.values.append(Value(len(self.values), dense, is_summed))
        return self.values[-1]

    def add(self, name, function, *operands):
        try:
            dense = function(*(each.dense for each in operands))
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unsuitable from error
        if not 0 < dense.numel() <= MAX_ELEMENTS or not dense.abs().lt(100).all():
            raise Unsuitable
        self.used.add(name)
        is_summed = name in (*SUMS, *ALONG_LAST_AXIS, *SMOOTH, *BINARY) and name != "add"
        return self.record(function, operands, dense, is_summed or any(each.is_summed for each in operands))

    def partner(self, value):
        """An earlier value, or a new leaf that broadcasts with this one."""
        other = self.random.choice(self.values)
        if self.random.random() < 0.3:
            return other
        shape = [
            self.random.choice([size, size, 1] if size > 1 else [1, 1, 5, 18]) for size in value.dense.shape
        ]
        return self.leaf(shape[self.random.choice([0, 0, 0, 1, 9]) :])

    def apply(self, name, value):
        if name in SMOOTH:
            return self.add(name, SMOOTH[name], value)
        if name in KINKED:
            require_apart(value.dense - 0.37)
            return self.add(name, lambda x: KINKED[name](x - 0.37), value)
        if name in BINARY:
            return self.add(name, BINARY[name], *self.random.sample([value, self.partner(value)], 2))
        if name in ("minimum", "maximum"):
            other = self.partner(value)
            require_apart(self.add("sub", torch.sub, value, other).dense)
            return self.add(name, getattr(torch, name), value, other)
        if value.dense.dim() == 0:
            raise Unsuitable
        if name in ALONG_LAST_AXIS:
            other = self.leaf([self.random.choice([1, size]) for size in value.dense.shape])
            return self.add(
                name,
                lambda a, b: getattr(a, name)(b) if lazily(a) else ALONG_LAST_AXIS[name](a, b),
                value,
                other,
            )
        rule = (
            self.summed
            if name in SUMS
            else self.extreme
            if name in EXTREMES
            else self.view
            if name in VIEWS
            else self.pick
        )
        return rule(name, value, self.random.randrange(value.dense.dim()))

    def dims(self, value, dim):
        others = [axis for axis in range(value.dense.dim()) if self.random.random() < 0.2]
        return tuple({dim, *others}) if others else dim

    def summed(self, name, value, dim):
        size, keepdim, dims = value.dense.shape[dim], self.random.random() < 0.4, self.dims(value, dim)
        if name in ("softmax", "log_softmax"):
            return self.add(name, lambda x: getattr(x, name)(dim), value)
        if name == "cumsum":
            return self.add(name, lambda x: x.cumsum(dim, **lazily(x)), value)
        if name == "matmul":
            other = self.leaf(
                [value.dense.shape[-1], self.random.choice(LENGTHS)][: self.random.randint(1, 2)]
            )
            return self.add(name, lambda a, b: a.matmul(b, **lazily(a)), value, other)
        if name == "prod":
            zeros = self.integers(0, size + 1, value.dense.shape) == 0
            return self.add(
                name,
                lambda x: (1 + inside(x) / 4 - (1 + inside(x) / 4).detach() * zeros).prod(
                    dim, keepdim, **lazily(x)
                ),
                value,
            )
        if name == "norm":
            p = self.random.choice([1, 2, 2, 3, 2.5])
            return self.add(name, lambda x: positive(x).norm(p, dims, keepdim, **lazily(x)), value)
        if name in ("var", "std") and (size == 1 or value.dense.var(dims).min() < 0.01):
            raise Unsuitable
        result = self.add(name, lambda x: getattr(x, name)(dims, keepdim=keepdim, **lazily(x)), value)
        return self.add("sub", torch.sub, value, result) if keepdim and self.random.random() < 0.5 else result

    def extreme(self, name, value, dim):
        keepdim = self.random.random() < 0.4
        if name in ("any", "all"):
            require_apart(value.dense - 0.37)
            return self.add(name, lambda x: x * getattr(x > 0.37, name)(dim, True, **lazily(x)), value)
        largest = "min" not in name if name != "topk" else self.random.random() < 0.5
        dims = self.dims(value, dim) if name in ("amax", "amin") else dim
        k = self.random.randint(1, min(value.dense.shape[dim], 6)) if name == "topk" else 1
        axes = dims if isinstance(dims, tuple) else (dims,)
        rows = value.dense.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1)
        gaps = rows.sort(0, descending=largest).values.diff(dim=0)
        require_apart(gaps[:k] if value.is_summed else gaps[:k][gaps[:k] != 0])

        def function(x):
            if name in ("amax", "amin"):
                return getattr(x, name)(dims, keepdim, **lazily(x))
            if name in ("argmax", "argmin"):
                return x.take_along_dim(getattr(x, name)(dim, True, **lazily(x)), dim)
            if name == "topk" and type(x) is torch.Tensor:
                return x.sort(dim=dim, descending=largest, stable=True).values.narrow(dim, 0, k)
            if name == "topk":
                return x.topk(k, dim, largest, **lazily(x)).values
            if not lazily(x):
                return getattr(x, name[:3])(dim, keepdim).values
            result = getattr(x, name)(dim, keepdim, lazy=True)
            return result if name in ("max", "min") else result.values

        return self.add(name, function, value)

    def view(self, name, value, dim):
        shape, draw = list(value.dense.shape), self.random.randint
        size, other = shape[dim], self.random.randrange(len(shape))
        order, offset = self.random.sample(range(len(shape)), len(shape)), draw(-2, 2)
        start, window, step = draw(0, size - 1), draw(1, size), self.random.choice([1, 1, 2, 3, 12])
        key = self.random.choice([start, slice(start, None, step), slice(None, start + 1, step)])
        factor = self.random.choice([k for k in range(1, 41) if math.prod(shape) % k == 0])
        sizes = self.random.choice([(factor, -1), (-1, factor), [shape[axis] for axis in order]])
        functions = {
            "permute": lambda x: x.permute(order),
            "slice": lambda x: x[(*[slice(None)] * dim, key)],
            "unsqueeze": lambda x: x.unsqueeze(dim),
            "squeeze": lambda x: x.squeeze(),
            "expand": lambda x: x.unsqueeze(dim).expand(*shape[:dim], 3 if offset else 17, *shape[dim:]),
            "reshape": lambda x: x.reshape(sizes),
            "flatten": lambda x: x.flatten(min(dim, other), max(dim, other)),
            "flip": lambda x: x.flip(dim),
            "unfold": lambda x: x.unfold(dim, window, step),
            "diagonal": lambda x: x.diagonal(offset, dim, other),
            "repeat": lambda x: x.repeat([1 + (axis == dim) for axis in range(len(shape))]),
            "tril": lambda x: x.tril(offset),
            "triu": lambda x: x.triu(offset),
        }
        return self.add(name, functions[name], value)

    def pick(self, name, value, dim):
        shape, size = list(value.dense.shape), value.dense.shape[dim]
        length = self.random.choice(LENGTHS)
        if name in ("cat", "stack"):
            other = self.leaf([*shape[:dim], length if name == "cat" else size, *shape[dim + 1 :]])
            return self.add(
                name, lambda a, b: getattr(torch, name)([a, b, a][: 2 + length % 2], dim), value, other
            )
        if name == "index_select":
            index = self.integers(0, size, [length])
            return self.add(name, lambda x: x.index_select(dim, index), value)
        if name == "index":
            joint = self.random.choices(LENGTHS[:9], k=self.random.randint(0, 2))
            key = [slice(None)] * len(shape)
            for axis in {dim, self.random.choice([dim, self.random.randrange(len(shape))])}:
                key[axis] = self.integers(
                    -shape[axis], shape[axis], [self.random.choice([1, n, n]) for n in joint]
                )
            return self.add(name, lambda x: x[tuple(key)], value)
        sizes = [
            self.random.choice([own, 1 if name == "take_along_dim" else (own + 1) // 2]) for own in shape
        ]
        index = self.integers(0, size, [*sizes[:dim], length, *sizes[dim + 1 :]])
        return self.add(
            name, lambda x: x.gather(dim, index) if name == "gather" else x.take_along_dim(index, dim), value
        )


def require_apart(gaps):
    if gaps.abs().lt(MIN_GAP).any():
        raise Unsuitable
