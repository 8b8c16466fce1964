"""Seeded random formulas, each built side by side with its value in dense float64 torch.

Leaves hold small multiples of 1/4, so that sums and products are exact and ties are common. Ops that jump
(comparisons, rounding, argmax) are applied only to exact values; the rest carry a bound on their magnitude,
to which the tolerance is relative.
"""

import math
import operator
import random
from dataclasses import dataclass, replace

import torch

import lazyops
from lazyops import LazyTensor
from tests.oracle import TOLERANCE, assert_same, widened

DTYPES = [torch.float32] * 7 + [torch.float64, torch.float16, torch.bfloat16]
DTYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
LENGTHS = [1, 2, 3, 3, 4, 5, 7, 15, 16, 17, 18, 31, 32, 33, 40, 63, 64, 65, 130]
MAX_ELEMENTS = 150_000

SMOOTH = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.atan, torch.erf, torch.asinh]
SMOOTH += [lambda x: (-x.abs() / 0.7).exp(), lambda x: (x.abs() + 1).sqrt(), lambda x: 1 / (1.5 + x.abs())]
EXACT_UNARY = [torch.neg, torch.abs, torch.relu, lambda x: x**2, lambda x: x.clamp(-1, 2), lambda x: 2 - x]
EXACT_BINARY = [operator.add, operator.add, operator.sub, operator.mul, torch.minimum, torch.maximum]
JUMPING_UNARY = [torch.floor, torch.round, torch.sign, torch.logical_not, lambda x: x // 2, lambda x: x % 3]
JUMPING_BINARY = [operator.lt, operator.ge, operator.eq, operator.and_, operator.xor, torch.logical_or]


class Unsuitable(Exception):
    """The drawn operation does not suit the drawn operands."""


@dataclass
class Value:
    lazy: LazyTensor
    native: torch.Tensor  # dense torch in the formula's own dtypes, for its type rules
    dense: torch.Tensor
    magnitude: torch.Tensor
    exact: bool
    tolerance: float = 0.0

    def check(self):
        actual = self.lazy.materialize()
        assert (actual.dtype, actual.shape) == (self.native.dtype, self.native.shape)
        if self.exact:
            assert_same(actual, self.native)
        else:
            allowed = self.tolerance * self.magnitude + TOLERANCE[actual.dtype] * self.dense.abs() + 1e-7
            assert ((actual.double() - self.dense).abs() <= allowed).all()


def _combined(lazy_op, dense_op, operands, magnitude, keeps_exact=True, needs_exact=False):
    if needs_exact and not all(operand.exact for operand in operands):
        raise Unsuitable
    try:
        native = dense_op(*(operand.native for operand in operands))
    except (RuntimeError, TypeError, IndexError) as error:
        raise Unsuitable from error
    if native.numel() > MAX_ELEMENTS:
        raise Unsuitable
    exact = keeps_exact and all(operand.exact for operand in operands)
    if native.is_floating_point():
        converted = [x for x in operands if x.native.dtype != native.dtype and x.native.dtype != torch.bool]
        if native.itemsize == 2 and any(not x.exact or x.dense.double().abs().gt(8).any() for x in converted):
            raise Unsuitable  # the conversion to a half would round
        dense = widened(
            dense_op(*(x.dense if x.native.dtype == torch.bool else x.dense.double() for x in operands))
        )
        on_grid = (dense * 64).frac().eq(0).all() and dense.abs().le(1024).all()
        exact = bool(exact and on_grid and torch.equal(native.double(), dense))
    else:
        dense = native
    bound = dense.double().abs() if exact else magnitude(*(operand.magnitude for operand in operands))
    if not bound.le(1e4).all() and native.is_floating_point():
        raise Unsuitable
    own = 1e-12 if native.dtype == torch.float64 else 1e-5
    tolerance = 0.0 if exact else max(own, *(operand.tolerance for operand in operands))
    return Value(lazy_op(*(operand.lazy for operand in operands)), native, dense, bound, exact, tolerance)


def _rearranged(value, lazy_op, dense_op=None):
    dense_op = dense_op or lazy_op
    if dense_op(value.native).numel() > MAX_ELEMENTS:
        raise Unsuitable
    fields = {name: dense_op(getattr(value, name)) for name in ("native", "dense", "magnitude")}
    return replace(value, lazy=lazy_op(value.lazy), **fields)


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = torch.Generator("cpu").manual_seed(seed)
        self.pool = []

    def expression(self):
        shape = [self.random.choice(LENGTHS) for _ in range(self.random.randint(1, 4))]
        while math.prod(shape) > MAX_ELEMENTS:
            shape.pop()
        value = self.leaf(shape, broadcasts=True)
        moves = [self.binary] * 6 + [self.unary, self.reduce] * 3
        moves += [
            self.view,
            self.view,
            self.gather,
            self.scan,
            self.select,
            self.convert,
            self.centre,
            self.matmul,
            self.statistic,
            self.statistic,
            self.softmax,
            self.topk,
            self.rearrange,
            self.rearrange,
            self.join,
        ]
        for move in [self.binary, *self.random.choices(moves, k=self.random.randint(2, 9)), self.reduce]:
            self.pool.append(value)
            self.shape = shape if value.native.dim() == len(shape) else list(value.native.shape)
            for _ in range(3):
                try:
                    value = move(value)
                    break
                except Unsuitable:
                    continue
        return value

    def integers(self, low, high, shape):
        drawn = torch.randint(low, high, tuple(shape), generator=self.numbers, device="cpu")
        return drawn.to(torch.get_default_device())

    def leaf(self, shape, broadcasts, dtype=None):
        shape = [1 if broadcasts and self.random.random() < 0.35 else size for size in shape]
        dtype = dtype or self.random.choice(DTYPES)
        strides, span = [0] * len(shape), 1
        order = list(reversed(range(len(shape))))
        if self.random.random() < 0.4:
            self.random.shuffle(order)
        for axis in order:
            # Mostly dense; sometimes with gaps, overlaps or a stride of 0.
            strides[axis] = self.random.choice([span] * 12 + [2 * span, span + 1, 1, 0])
            span += strides[axis] * max(shape[axis] - 1, 0)
        offset = self.random.choice([0, 0, 0, 1, 4])
        storage = (
            self.integers(0, 2, [span + offset])
            if dtype == torch.bool
            else self.integers(-8, 9, [span + offset])
        )
        storage = (storage / 4 if dtype.is_floating_point else storage).to(dtype)
        tensor = storage.as_strided(shape, strides, offset)
        return Value(LazyTensor(tensor), tensor, widened(tensor), tensor.double().abs(), exact=True)

    def partner(self, value):
        """A value that broadcasts with this one: an earlier one, a range or a new leaf."""
        own = value.native.shape
        shape = [wide if size == 1 else size for size, wide in zip(own, self.shape, strict=True)]
        draw = self.random.random()
        if draw < 0.2:
            other = self.random.choice(self.pool)
            pairs = zip(reversed(own), reversed(other.native.shape), strict=False)
            if all(a == b or 1 in (a, b) for a, b in pairs):
                return other
        if draw < 0.3 and shape:
            positions = torch.arange(shape[-1])
            return Value(
                lazyops.arange(shape[-1]).to(positions.device), positions, positions, positions.double(), True
            )
        return self.leaf(shape, broadcasts=True)

    def axis(self, value):
        if value.native.dim() == 0:
            raise Unsuitable
        return self.random.randrange(-value.native.dim(), value.native.dim())

    def unary(self, value):
        draw = self.random.random()
        if draw < 0.5 and value.native.is_floating_point():
            op = self.random.choice(SMOOTH)
            return _combined(op, op, [value], lambda m: 2 * m + 2, keeps_exact=False)
        op = self.random.choice(EXACT_UNARY if draw < 0.8 else JUMPING_UNARY)
        return _combined(op, op, [value], lambda m: m * m + m + 2, needs_exact=draw >= 0.8)

    def binary(self, value):
        jumps = self.random.random() < 0.12
        op = self.random.choice(JUMPING_BINARY if jumps else EXACT_BINARY)
        operands = self.random.sample([value, self.partner(value)], 2)
        if jumps and any(x.dense.double().abs().gt(8).any() for x in operands):
            raise Unsuitable
        return _combined(op, op, operands, torch.mul if op is operator.mul else torch.add, needs_exact=jumps)

    def select(self, value):
        mask = self.leaf(value.native.shape, broadcasts=True, dtype=torch.bool)
        return _combined(torch.where, torch.where, [mask, value, self.partner(value)], lambda m, a, b: a + b)

    def convert(self, value):
        dtype = self.random.choice(DTYPES)
        if not value.exact or value.dense.double().abs().gt(100).any():
            raise Unsuitable
        native = value.native.long().to(dtype) if dtype == torch.uint8 else value.native.to(dtype)
        return Value(value.lazy.to(dtype), native, widened(native), native.double().abs(), exact=True)

    def reduce(self, value, keepdim=None):
        name = self.random.choice(["sum", "sum", "sum", "amax", "amin", "argmax", "argmin"])
        dim = self.axis(value)
        if self.random.random() < 0.15:
            dim = (
                None
                if name.startswith("arg")
                else tuple(range(value.native.dim()))[self.random.randint(0, 1) :]
            )
        keepdim = self.random.random() < 0.3 if keepdim is None else keepdim
        return _combined(
            lambda x: getattr(x, name)(dim, keepdim, lazy=True),
            lambda x: getattr(x, name)(dim, keepdim),
            [value],
            lambda m: (
                m.sum(dim, keepdim) if name == "sum" else m.amax(dim or (0 if dim == 0 else ()), keepdim)
            ),
            needs_exact=name.startswith("arg"),
        )

    def statistic(self, value):
        name = self.random.choice(["mean", "prod", "var", "any", "all", "norm", "logsumexp"])
        dim, keepdim = self.axis(value), self.random.random() < 0.3
        length = value.native.shape[dim]
        if length < 1 + (name == "var") or (name == "prod" and length > 7):
            raise Unsuitable
        options = {"dim": dim, "keepdim": keepdim}
        if name == "norm":
            options["p"] = self.random.choice([1, 2, 3, math.inf])
        bounds = {
            "var": lambda m: 8 * (m * m).mean(**options),
            "logsumexp": lambda m: (m + 1).logsumexp(**options),
        }
        return _combined(
            lambda x: getattr(x, name)(**options, lazy=True),
            lambda x: getattr(x, name)(**options),
            [value],
            bounds.get(name, lambda m: getattr(m, name)(**options)),
            keeps_exact=name in ("prod", "any", "all"),
            needs_exact=name in ("any", "all"),
        )

    def softmax(self, value):
        dim, name = self.axis(value), self.random.choice(["softmax", "log_softmax"])
        if value.native.numel() == 0:
            raise Unsuitable
        op = operator.methodcaller(name, dim)
        return _combined(
            op, op, [value], lambda m: (2 * m.amax(dim, True) + 6).expand_as(m), keeps_exact=False
        )

    def topk(self, value):
        dim, largest, part = self.axis(value), self.random.random() < 0.5, self.random.randint(0, 1)
        k = min(value.native.shape[dim], self.random.choice([1, 2, 3, 17]))
        return _combined(
            lambda x: x.topk(k, dim, largest, lazy=True)[part],
            lambda x: (
                x.cpu().sort(dim=dim, descending=largest, stable=True)[part].narrow(dim, 0, k).to(x.device)
            ),
            [value],
            lambda m: m.amax(dim, True).expand_as(m).narrow(dim, 0, k),
            needs_exact=True,
        )

    def rearrange(self, value):
        dim, other, draw = self.axis(value), self.axis(value), self.random.random()
        if value.native.numel() == 0:
            raise Unsuitable
        if draw < 0.25:
            size, step = self.random.randint(1, value.native.shape[dim]), self.random.randint(1, 3)
            return _rearranged(value, lambda x: x.unfold(dim, size, step))
        if draw < 0.5 and (dim - other) % value.native.dim():
            offset = self.random.randint(-1, 1)
            return _rearranged(value, lambda x: x.diagonal(offset, dim, other))
        sizes = self.random.sample(value.native.shape, self.random.randint(0, value.native.dim() - 1))
        sizes.insert(self.random.randint(0, len(sizes)), -1)
        return _rearranged(value, lambda x: x.reshape(sizes))

    def join(self, value):
        dim, shape = self.axis(value), list(value.native.shape)
        join = self.random.choice([torch.cat, torch.stack])
        if join is torch.cat:
            shape[dim] = self.random.choice(LENGTHS)

        def op(*pieces):
            return join(pieces, dim)

        return _combined(op, op, self.random.sample([value, self.leaf(shape, broadcasts=False)], 2), op)

    def centre(self, value):
        return _combined(operator.sub, operator.sub, [value, self.reduce(value, keepdim=True)], torch.add)

    def scan(self, value):
        dim = self.axis(value)
        return _combined(
            lambda x: x.cumsum(dim, lazy=True), lambda x: x.cumsum(dim), [value], lambda m: m.cumsum(dim)
        )

    def matmul(self, value):
        if value.native.dim() == 0 or not value.native.is_floating_point():
            raise Unsuitable
        shape = [value.native.shape[-1], self.random.choice(LENGTHS)][: self.random.randint(1, 2)]
        other = self.leaf(shape, broadcasts=False, dtype=value.native.dtype)
        return _combined(lambda a, b: a.matmul(b, lazy=True), torch.matmul, [value, other], torch.matmul)

    def view(self, value):
        dim, draw = self.axis(value), self.random.random()
        if draw < 0.25:
            order = self.random.sample(range(value.native.dim()), value.native.dim())
            return _rearranged(value, lambda x: x.permute(order))
        if draw < 0.35:
            return _rearranged(value, lambda x: x.flip(dim))
        key = []
        for size in value.native.shape:
            if size == 0:
                raise Unsuitable
            start = self.random.randrange(-size, size)
            sliced = slice(
                start, self.random.choice([None, None, None, -1]), self.random.choice([1, 1, 2, 3])
            )
            key += self.random.choice(
                [[slice(None)]] * 3 + [[sliced], [sliced], [start], [None, slice(None)]]
            )
        return _rearranged(value, lambda x: x[tuple(key)])

    def gather(self, value):
        dim = self.axis(value) % value.native.dim()
        size = value.native.shape[dim]
        if value.native.numel() == 0:
            raise Unsuitable
        if self.random.random() < 0.5:
            shape = [self.random.choice([1, own]) for own in value.native.shape]
            shape[dim] = self.random.choice(LENGTHS[:12])
            index = self.integers(0, size, shape)
            return _rearranged(value, lambda x: x.take_along_dim(index, dim))
        shape = self.random.choices(LENGTHS[:12], k=self.random.randint(0, 2))
        index, before = self.integers(-50, 50, shape), (slice(None),) * dim
        return _rearranged(
            value,
            lambda x: x[(*before, LazyTensor(index) % (2 * size) - size, ...)],
            lambda x: x[(*before, index % (2 * size) - size, ...)],
        )
