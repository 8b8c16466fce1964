"""torch's general functions that no method answers, or that mean something else than the method."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lazyops._codegen.vocabulary import SHORT_AXIS, dtypes
from lazyops._compat.torch_kinks import FMAX_AT_A_TIE
from lazyops._errors import ShapeError, Unsupported
from lazyops._evaluation.evaluate import nonzero_positions
from lazyops._frontends.methods.reductions import Reducible
from lazyops._graph import elementwise, leaves, shaping, statistics, views
from lazyops._graph.expression import Expression, node_of, operand_of
from lazyops._graph.shapes import axis_of, broadcast

Lazy = Any


def positions(like: Lazy, length: int) -> Lazy:
    return like._wrap(leaves.narrow_positions(length, 0, 1))


def promoted(*values: Any, factors: Sequence[Any] = ()) -> list[Any]:
    """In their common dtype, so that no step of a composite op works in a narrower one or changes it."""
    dtype = elementwise.result_dtype([operand_of(value) for value in values])
    kinds = [elementwise.result_dtype([operand_of(factor)]) for factor in factors]
    if not elementwise.is_inexact(dtype) and any(map(elementwise.is_inexact, kinds)):
        raise Unsupported("integers need integer factors")
    if not dtype.is_complex and any(kind.is_complex for kind in kinds):
        raise Unsupported("real numbers need real factors")
    return [value.to(dtype) if isinstance(value, Expression) else value for value in values]


def _where(condition: Lazy, input: Any = None, other: Any = None) -> Any:
    if input is None:
        return nonzero_positions(condition._node, as_tuple=True)
    operands = condition, input, other
    like = next(each for each in operands if isinstance(each, Expression))
    return like._wrap(elementwise.where(*map(operand_of, operands)))


def _joined(join: Callable[..., Any], /, tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    return tensors[0]._wrap(join([node_of(each) for each in tensors], dim))


def _split(x: Lazy, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Lazy, ...]:
    length, sizes = x.size(dim), split_size_or_sections
    if not isinstance(sizes, Sequence):
        size = operator.index(sizes)
        sizes = [min(size, length - at) for at in range(0, max(length, 1), size)] if size > 0 else [size]
    if sum(sizes) != length:
        raise ShapeError(f"split: sizes {tuple(sizes)} do not add up to dim {dim} of shape {tuple(x.shape)}")
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False))


def _chunk(x: Lazy, chunks: int, dim: int = 0) -> tuple[Lazy, ...]:
    if operator.index(chunks) <= 0:
        raise ShapeError(f"chunk: shape {tuple(x.shape)} cannot be cut into {chunks} chunks")
    return _split(x, -(-x.size(dim) // chunks) if x.size(dim) else [0] * chunks, dim)


def _repeat_interleave(
    x: Lazy, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Lazy:
    if not isinstance(repeats, int):
        raise Unsupported("its result's shape depends on the data")
    if repeats < 0 or output_size not in (None, repeats * (x.numel() if dim is None else x.size(dim))):
        raise ShapeError(
            f"repeat_interleave: {repeats} repeats and output_size {output_size} "
            f"do not suit dim {dim} of shape {tuple(x.shape)}"
        )
    x, axis = (x.flatten(), 0) if dim is None else (x, axis_of("repeat_interleave", dim, x._node.shape))
    shape = (*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
    return x.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)


def _roll(x: Lazy, shifts: Any, dims: Any = None) -> Lazy:
    if dims is None or dims in ((), []):
        return _roll(x.flatten(), shifts, 0).reshape(x.shape)
    shifts, dims = (each if isinstance(each, Sequence) else [each] for each in (shifts, dims))
    if len(shifts) != len(dims):
        raise ShapeError(f"roll: shifts {shifts} and dims {dims} differ in number (shape {tuple(x.shape)})")
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -operator.index(shift) % max(x.size(dim), 1)
        x = LAZY["cat"](_split(x, [cut, x.size(dim) - cut], dim)[::-1], dim)
    return x


def broadcast_tensors(*tensors: Lazy) -> tuple[Lazy, ...]:
    shape = broadcast("broadcast_tensors", [each._node.shape for each in tensors])
    return tuple(each.expand(shape) for each in tensors)


def _meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Lazy, ...]:
    vectors = tensors[0] if isinstance(tensors[0], Sequence) else tensors
    if indexing not in (None, "ij", "xy"):
        raise ValueError(f"meshgrid: indexing must be 'ij' or 'xy', not {indexing!r}")
    if any(each.ndim > 1 or each.dtype is not vectors[0].dtype for each in vectors):
        raise Unsupported("it needs vectors of one dtype")
    axes = list(range(len(vectors)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    pairs = zip(vectors, axes, strict=True)
    return broadcast_tensors(*(x._wrap(views.place(x._node, [k][: x.ndim], len(axes))) for x, k in pairs))


def _ignoring_nan(wins: Callable[[Lazy, Lazy], Lazy], extreme: str, a: Lazy, other: Lazy) -> Lazy:
    """The method `extreme` gives the winner too, but splits the gradient at a tie."""
    if FMAX_AT_A_TIE == 1:
        return a.where(wins(a, other) | other.isnan(), other)
    return a.where(other.isnan(), getattr(a, extreme)(other).where(~a.isnan(), other))


def _rsub(x: Lazy, other: Any, alpha: float = 1) -> Lazy:
    if alpha == 1:
        return other - x
    x, other = promoted(x, other, factors=[alpha])
    return other - alpha * x


def _sinc(x: Lazy) -> Lazy:
    x = x._wrap(elementwise.as_float(x._node))
    angle = x.where(x != 0, 1) * math.pi
    return (angle.sin() / angle).where(x != 0, 1 - (math.pi * x) ** 2 / 6)


def compares_two(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return "other" in kwargs or (bool(args) and isinstance(args[0], Expression | torch.Tensor))


def _extreme(name: str, /, x: Lazy, *args: Any, **kwargs: Any) -> Any:
    """torch.max is three functions: of all elements, of two tensors, and along a dimension with indices."""
    if compares_two(args, kwargs):
        return getattr(x, f"{name}imum")(*args, **kwargs)
    return getattr(x, f"{name}_arg{name}" if args or kwargs else name)(*args, **kwargs, lazy=True)


def _with_mean(spread: Callable[..., Any]) -> Callable[..., Any]:
    def both(x: Lazy, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
        mean = x.mean(None if isinstance(dim, bool) else dim, keepdim, lazy=True)
        return spread(x, dim, unbiased, keepdim, **kwargs, lazy=True), mean

    return both


def _norm(x: Lazy, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Lazy:
    if p == "nuc":
        raise Unsupported("the nuclear norm needs singular values")
    return x.norm(p, dim, keepdim, dtype, lazy=True)


def _vector_norm(x: Lazy, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy:
    return x.norm(ord, dim, keepdim, dtype, lazy=True)


def _linalg_norm(x: Lazy, ord: Any = None, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Lazy:
    axes = x.ndim if dim is None else len(dim) if isinstance(dim, Sequence) else 1
    if ord is not None and (axes, ord == "fro") not in ((1, False), (2, True)):
        raise Unsupported("only vector norms and the Frobenius norm are lazy")
    return _vector_norm(x, ord, dim, keepdim, **kwargs)


def takes_products(rows: int, p: float = 2.0, compute_mode: str = "if_necessary") -> bool:
    """Whether torch's `cdist` does, for so many points on its longer side."""
    return p == 2 and (rows > 25 if compute_mode.endswith("if_necessary") else compute_mode.startswith("use"))


def _cdist(x1: Lazy, x2: Lazy, p: float = 2.0, compute_mode: str = "if_necessary") -> Lazy:
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        raise ShapeError(
            f"cdist: shapes {tuple(x1.shape)} and {tuple(x2.shape)} with p = {p} are not two sets of points"
        )
    rows, width = max(x1.shape[-2], x2.shape[-2]), x1.shape[-1]
    if x1.dtype == x2.dtype in dtypes.HALVES and width > SHORT_AXIS and takes_products(rows, p, compute_mode):
        return x1._wrap(statistics.distances_of_halves(x1._node, x2._node))
    return x1.unsqueeze(-2).dist(x2.unsqueeze(-3), p)


LAZY: dict[str, Callable[..., Any]] = {
    "torch.where": _where,
    **dict.fromkeys(("cat", "concat", "concatenate"), functools.partial(_joined, shaping.cat)),
    "stack": functools.partial(_joined, shaping.stack),
    "split": _split,
    "chunk": _chunk,
    "repeat_interleave": _repeat_interleave,
    "roll": _roll,
    "broadcast_tensors": broadcast_tensors,
    "meshgrid": _meshgrid,
    "ravel": Reducible.flatten,
    "rsub": _rsub,
    "fmax": lambda a, other: _ignoring_nan(operator.ge, "maximum", a, other),
    "fmin": lambda a, other: _ignoring_nan(operator.le, "minimum", a, other),
    "sinc": _sinc,
    "cdist": _cdist,
}
REDUCING: dict[str, Callable[..., Any]] = {
    "max": functools.partial(_extreme, "max"),
    "min": functools.partial(_extreme, "min"),
    "var_mean": _with_mean(Reducible.var),
    "std_mean": _with_mean(Reducible.std),
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": _vector_norm,
    "dist": lambda x, other, p=2: (x - other).norm(p, lazy=True),
}
