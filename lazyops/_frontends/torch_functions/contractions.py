"""torch's sums of products: einsum, and the matrix products that have names."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyops._errors import ShapeError, Unsupported
from lazyops._frontends.torch_functions.general import Lazy, promoted
from lazyops._graph import views
from lazyops._graph.elementwise import is_inexact


def _labels(term: str, rank: int) -> list[str]:
    """An ellipsis stands for labels that count from its end, so that it broadcasts."""
    before, dots, after = term.partition("...")
    hidden = range(rank - len(before + after) - 1, -1, -1) if dots else ()
    return [*before, *(f".{distance}" for distance in hidden), *after]


def _parsed(equation: str, shapes: Sequence[tuple[int, ...]]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    error = ShapeError(f"einsum: {equation!r} does not describe shapes {' and '.join(map(str, shapes))}")
    letters = "".join(term.replace("...", "", 1) for term in (*terms, right))
    if len(terms) != len(shapes) or (letters and not (letters.isascii() and letters.isalpha())):
        raise error
    inputs = [_labels(term, len(shape)) for term, shape in zip(terms, shapes, strict=True)]
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        lone = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
        right = "..." + "".join(lone)
    hidden = sum(not label.isalpha() for label in counts)
    output = _labels(right, len(right.replace("...", "")) + hidden)
    fits = list(map(len, inputs)) == list(map(len, shapes))
    if not fits or len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise error
    return inputs, output


def _einsum(equation: Any, *operands: Any) -> Lazy:
    if not isinstance(equation, str):
        raise Unsupported("only the form with an equation is lazy")
    operands = tuple(operands[0]) if isinstance(operands[0], Sequence) else operands
    shapes = [each._node.shape for each in operands]
    inputs, output = _parsed(equation, shapes)
    order = list(dict.fromkeys([*output, *(label for labels in inputs for label in labels)]))
    lengths = dict.fromkeys(order, 1)
    factors = []
    for operand, labels, shape in zip(operands, inputs, shapes, strict=True):
        own = dict(zip(labels, shape, strict=True))
        for label, size in zip(labels, shape, strict=True):
            if size != own[label] or (size != 1 and lengths[label] not in (1, size)):
                raise ShapeError(f"einsum: {label} has unequal sizes in {equation!r} with shapes {shapes}")
            lengths[label] = lengths[label] if size == 1 else size
        coordinates = [(0, ((order.index(label), 1),)) for label in labels]
        sizes = [own.get(label, 1) for label in order]
        factors.append(operand._wrap(views.view(operand._node, sizes, coordinates)))
    dtype = functools.reduce(operator.mul, factors).dtype
    # torch sums an axis that one operand alone has with `sum`, which widens integers.
    sharers = [sum(each.shape[axis] != 1 for each in factors) for axis in range(len(output), len(order))]
    if not is_inexact(dtype) and (1 in sharers or (sharers and len(factors) == 1)):
        dtype = torch.int64
    factors = [each.to(dtype) for each in factors]

    def terms(axis: int) -> Lazy:
        return functools.reduce(operator.mul, (each for each in factors if each.shape[axis] != 1))

    # The cheapest sum first, over just the factors that have its axis.
    summed = {axis for axis in range(len(output), len(order)) if lengths[order[axis]] != 1}
    while summed:
        axis = min(sorted(summed, reverse=True), key=lambda axis: terms(axis).numel())
        summed.remove(axis)
        total = terms(axis).sum(axis, True, dtype=dtype, lazy=True)
        factors = [total, *(each for each in factors if each.shape[axis] == 1)]
    return functools.reduce(operator.mul, factors)[(..., *[0] * (len(order) - len(output)))]


def _product_of(name: str, ranks: tuple[int, int]) -> Callable[..., Lazy]:
    def product(a: Lazy, *args: Lazy, **kwargs: Lazy) -> Lazy:
        b, *others = (*args, *kwargs.values())
        if others:
            raise Unsupported("out_dtype is not lazy")
        if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2]:
            raise ShapeError(
                f"{name}: it needs ranks {ranks}, but got shapes {tuple(a.shape)} and {tuple(b.shape)}"
            )
        return a.matmul(b, lazy=True)

    return product


def _scaled(x: Lazy, factor: float) -> Lazy:
    """The default is left out. As a kernel's argument, it would hide a mask's -inf from the compiler."""
    return x if type(factor) is int and factor == 1 else x * factor


def _added_to(product: Callable[..., Lazy], names: tuple[str, str]) -> Callable[..., Lazy]:
    def total(x: Lazy, *args: Lazy, beta: float = 1, alpha: float = 1, **kwargs: Lazy) -> Lazy:
        if len(args) > 2 or kwargs.keys() != set(names[len(args) :]):
            raise Unsupported(f"only {', '.join(names)}, beta and alpha are lazy")
        x, result = promoted(x, product(*args, *map(kwargs.get, names[len(args) :])), factors=[beta, alpha])
        result, x = _scaled(result, alpha), x.expand(result.shape)
        # A factor of 0 hides even a NaN, and still gives a gradient.
        return result + (x.masked_fill(True, 0) if beta == 0 else _scaled(x, beta))

    return total


def _outer(a: Lazy, vec2: Lazy) -> Lazy:
    if (a.ndim, vec2.ndim) != (1, 1):
        raise ShapeError(
            f"outer: it needs two vectors, but got shapes {tuple(a.shape)} and {tuple(vec2.shape)}"
        )
    return a[:, None] * vec2


def _inner(a: Lazy, other: Lazy) -> Lazy:
    if not a.ndim or not other.ndim:
        return a * other
    if a.shape[-1] != other.shape[-1]:
        raise ShapeError(f"inner: shapes {tuple(a.shape)} and {tuple(other.shape)} differ in their last size")
    return a[(..., *[None] * other.ndim, slice(None))].matmul(other.unsqueeze(-1), lazy=True)[..., 0, 0]


def _vecdot(x: Lazy, y: Lazy, *, dim: int = -1) -> Lazy:
    if x.ndim == y.ndim == 1 and x.shape != y.shape:  # torch broadcasts all but two vectors
        raise ShapeError(f"vecdot: shapes {tuple(x.shape)} and {tuple(y.shape)} differ")
    return (x.conj() * y).sum(dim, lazy=True)


_MM, _BMM, _MV = _product_of("mm", (2, 2)), _product_of("bmm", (3, 3)), _product_of("mv", (2, 1))

LAZY: dict[str, Callable[..., Any]] = {"outer": _outer, "ger": _outer}
REDUCING: dict[str, Callable[..., Any]] = {
    "einsum": _einsum,
    "mm": _MM,
    "bmm": _BMM,
    "mv": _MV,
    "dot": _product_of("dot", (1, 1)),
    "addmm": _added_to(_MM, ("mat1", "mat2")),
    "baddbmm": _added_to(_BMM, ("batch1", "batch2")),
    "addmv": _added_to(_MV, ("mat", "vec")),
    "inner": _inner,
    "linalg_vecdot": _vecdot,
    "__matmul__": lambda a, b: a.matmul(b, lazy=True),
    "__rmatmul__": lambda b, a: a.matmul(b, lazy=True),
}
