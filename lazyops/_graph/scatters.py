"""`index_add`, `scatter_reduce` and their kin: many terms are merged into the places of a small table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from lazyops._codegen.runtime import OutOfRangeError
from lazyops._codegen.vocabulary import Mode, Scatter
from lazyops._errors import DTypeError, SettingError, ShapeError, Unsupported
from lazyops._graph import CPU, Node, Shape, flattening, gathers, keys, leaves, reductions, shaping, views
from lazyops._graph.elementwise import (
    apply,
    cast,
    describe,
    detached,
    is_inexact,
    isnan,
    proxied,
    require_real,
    rounded,
    where,
    widened,
)
from lazyops._graph.shapes import axis_of, broadcast

_SYNONYMS = {"max": "amax", "min": "amin"}


class Places(NamedTuple):
    """Where in a table each term goes."""

    shape: Shape
    # For each axis of the table, the terms' axis that it follows, or an index that broadcasts to them.
    targets: tuple[int | Node, ...]
    terms: Shape
    mode: Mode = "clamp"

    def _scatter(self, terms: Node, action: Literal["add", "max"]) -> Node:
        attr = Scatter(tuple(None if isinstance(x, Node) else x for x in self.targets), action, self.mode)
        indices = (each for each in self.targets if isinstance(each, Node))
        return Node(
            "scatter", attr, self.shape, terms.dtype, (views.broadcast_to(terms, self.terms), *indices)
        )

    def total(self, terms: Node) -> Node:
        """Halves are added in float32, flags in int64, and narrow integers in int32."""
        if is_inexact(terms.dtype) or terms.dtype is torch.int32:
            return self._scatter(widened(terms), "add")
        is_narrow = terms.dtype not in (torch.bool, torch.int64)
        return self._scatter(cast(terms, torch.int32 if is_narrow else torch.int64), "add")

    def counts(self) -> Node:
        return self.total(leaves.constant(True, torch.bool))

    def largest(self, terms: Node) -> Node:
        """Of integers that are not negative."""
        return self._scatter(terms, "max")

    def read(self, table: Node) -> Node:
        """For each term, the element at its place."""
        mode: Mode = "wrap" if self.mode == "wrap" else "clamp"
        return gathers.pick(table, self.terms, dict(enumerate(self.targets)), mode)


def placed(shape: Shape, targets: Sequence[int | Node], terms: Node, mode: Mode) -> tuple[Places, Node]:
    """With the terms, whose axes are split as they were before they were flattened."""
    rank, indexed = len(terms.shape), [axis for axis, each in enumerate(targets) if isinstance(each, Node)]
    if empty := [axis for axis in indexed if not shape[axis] and terms.numel]:
        raise OutOfRangeError(
            f"dimension {empty[0]} of shape {shape} is empty, so every index is out of range"
        )
    nodes = [terms, *(views.with_rank(each, rank) for each in targets if isinstance(each, Node))]
    follows = {axis: each for axis, each in enumerate(targets) if not isinstance(each, Node)}
    for axis in reversed([each for each in range(rank) if each not in follows.values()]):
        nodes, lengths = flattening.unflattened(nodes, axis)
        follows = {own: each + (len(lengths) - 1) * (each > axis) for own, each in follows.items()}
    split: dict[int, int | Node] = {**follows, **dict(zip(indexed, nodes[1:], strict=True))}
    return Places(shape, tuple(split[axis] for axis in range(len(shape))), nodes[0].shape, mode), nodes[0]


def _require_dtypes(name: str, target: Node, index: Node, source: Node) -> None:
    if index.dtype not in (torch.int32, torch.int64) and index.numel:
        raise DTypeError(f"{name}: the index must be int32 or int64, but is {describe([index])}")
    if source.dtype is not target.dtype:
        raise DTypeError(
            f"{name}: the input and the source need one dtype, but are {describe([target, source])}"
        )


def along_index(name: str, target: Node, dim: int, index: Node, source: Node) -> tuple[Places, Node]:
    """As `index_add` takes them: the source's slices go to those of the target."""
    axis, shape = axis_of(name, dim, target.shape), target.shape or (1,)
    _require_dtypes(name, target, index, source)
    if len(index.shape) > 1:
        raise IndexError(f"{name}: the index must be a vector, but has shape {index.shape}")
    wanted = (*shape[:axis], index.numel, *shape[axis + 1 :])
    if (source.shape or (1,)) != wanted or len(source.shape) != len(target.shape):
        raise ShapeError(
            f"{name}: for an input of shape {target.shape} and {index.numel} indices along dim {dim}, "
            f"the source must have shape {wanted[: len(target.shape)]}, not {source.shape}"
        )
    index = views.place(views.with_rank(_as_index(index), 1), [axis], len(shape))
    targets = [index if each == axis else each for each in range(len(shape))]
    return placed(shape, targets, views.with_rank(source, len(shape)), "strict")


def _as_index(index: Node) -> Node:
    """torch takes an empty index of any dtype."""
    return index if index.numel else cast(index, torch.int64)


def by_element(name: str, target: Node, dim: int, index: Node, source: Node) -> tuple[Places, Node]:
    """As `scatter_add` takes them: each element has an index of its own."""
    axis, shape = axis_of(name, dim, target.shape), target.shape or (1,)
    _require_dtypes(name, target, index, source)
    if not index.numel:
        index, source = (leaves.filled([0] * len(shape), 0, each) for each in (torch.int64, source.dtype))
    index, source = (each if each.shape else views.unsqueeze(each, 0) for each in (index, source))
    fits = len(index.shape) == len(source.shape) == len(shape) and all(
        size <= source.shape[k] and (k == axis or size <= shape[k]) for k, size in enumerate(index.shape)
    )
    if not fits:
        raise ShapeError(
            f"{name}: the index {index.shape} must have the rank of the source {source.shape} and of the "
            f"input {target.shape}, and be no larger than they are, the input's dim {dim} aside"
        )
    if source.shape != index.shape:
        source = views.subscript(source, [slice(size) for size in index.shape])
    return placed(shape, [index if each == axis else each for each in range(len(shape))], source, "strict")


def by_subscript(name: str, target: Node, indices: Sequence[Node], values: Node) -> tuple[Places, Node]:
    """As `index_put` takes them: the indices broadcast, and stand for the first axes."""
    if not indices or any(each.dtype in (torch.bool, torch.uint8) for each in indices):
        raise Unsupported("it is lazy for indices that are integers")
    if len(indices) > len(target.shape):
        raise IndexError(f"{name}: {len(indices)} indices are too many for shape {target.shape}")
    for index in indices:
        _require_dtypes(name, target, index, values)
    if target.device != CPU:  # as in torch, indices may stay on the CPU
        indices = [views.on_device(each, None) if each.device == CPU else each for each in indices]
    joint = broadcast(name, [each.shape for each in indices])
    shape = (*joint, *target.shape[len(indices) :])
    if len(values.shape) > len(shape) or broadcast(name, [values.shape, shape]) != shape:
        raise ShapeError(f"{name}: values of shape {values.shape} do not broadcast to the indexed {shape}")
    leading = (views.with_rank(_as_index(each), len(joint)) for each in indices)
    targets: list[int | Node] = [views.place(each, range(len(joint)), len(shape)) for each in leading]
    targets += range(len(joint), len(shape))
    return placed(target.shape, targets, views.broadcast_to(values, shape), "wrap")


def added(target: Node, places: Places, terms: Node, alpha: float = 1) -> Node:
    total = shaping.reshape(places.total(terms), target.shape)
    total = total if alpha == 1 else apply("mul", total, leaves.scalar(alpha, total.dtype))
    return cast(apply("add", cast(target, total.dtype), total), target.dtype)


def reduced(name: str, target: Node, places: Places, terms: Node, reduce: str, include_self: bool) -> Node:
    """A place that no term goes to keeps its element, whether or not that is included."""
    reduce = _SYNONYMS.get(reduce, reduce)
    if reduce not in _REDUCTIONS:
        raise SettingError(f"{name}: reduce must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
    if reduce == "mean" and target.dtype is torch.bool:
        raise DTypeError(f"{name}: bools have no mean (shape {target.shape})")
    if reduce not in ("sum", "mean"):
        require_real(f"{name} by {reduce}", target)
    table = shaping.reshape(target, places.shape)
    result = _REDUCTIONS[reduce](table, places, terms, include_self)
    return shaping.reshape(cast(result, target.dtype), target.shape)


def _kept(table: Node, places: Places, include_self: bool, identity: int) -> Node:
    filling = leaves.constant(identity, table.dtype)
    return table if include_self else where(apply("eq", places.counts(), 0), table, filling)


def _sum(table: Node, places: Places, terms: Node, include_self: bool) -> Node:
    total = places.total(terms)
    return apply("add", cast(_kept(table, places, include_self, 0), total.dtype), total)


def _mean(table: Node, places: Places, terms: Node, include_self: bool) -> Node:
    count = keys.with_number("maximum", keys.with_number("add", places.counts(), include_self), 1)
    total = _sum(table, places, terms, include_self)
    if is_inexact(total.dtype):
        return apply("div", total, cast(count, total.dtype))
    return apply("floor_divide", cast(cast(total, table.dtype), torch.int64), count)


def _product(table: Node, places: Places, terms: Node, include_self: bool) -> Node:
    product = (_of_floats if terms.dtype.is_floating_point else _of_integers)(places, terms)
    return apply("mul", cast(_kept(table, places, include_self, 1), product.dtype), product)


def _of_floats(places: Places, terms: Node) -> Node:
    """No device multiplies atomically, so logarithms are added in float64. A sole zero keeps its gradient."""
    terms = cast(terms, torch.float64)
    is_zero = apply("eq", terms, 0)
    size = apply("exp2", places.total(apply("log2", apply("abs", where(is_zero, 1, terms)))))
    is_negative = keys.with_number("and", places.total(apply("lt", terms, 0)), 1)
    zeros = places.total(is_zero)
    sole = where(apply("eq", zeros, 1), places.total(where(is_zero, terms, 0)), 0)
    signed = where(apply("eq", is_negative, 1), apply("neg", size), size)
    return apply("mul", signed, where(apply("eq", zeros, 0), 1, sole))


def _of_integers(places: Places, terms: Node) -> Node:
    """They must be exact and wrap, so each place looks through all the terms."""
    own, rank = len(places.shape), len(places.shape) + len(places.terms)
    numbers = shaping.reshape(leaves.iota(math.prod(places.shape)), places.shape)
    goes_to = gathers.pick(numbers, places.terms, dict(enumerate(places.targets)), places.mode)
    matches = apply("eq", views.place(numbers, range(own), rank), goes_to)
    return reductions.product(where(matches, cast(terms, torch.int64), 1), range(own, rank))


def _largest_key(places: Places, key: Node) -> tuple[Node, Node]:
    """And whether the place has a term. A scatter starts at 0, so each quarter of the keys has a table."""
    rest = 8 * key.dtype.itemsize - 2
    quarter = keys.with_number("add", keys.with_number("bitwise_right_shift", key, rest), 2)
    within = keys.with_number("add", keys.with_number("and", key, 2**rest - 1), 1)
    tables = places._replace(shape=(4, *places.shape), targets=(quarter, *places.targets)).largest(within)
    best, found = leaves.constant(0, key.dtype), leaves.constant(False, torch.bool)
    for number in range(4):
        table = views.subscript(tables, [number])
        own = keys.with_number("add", keys.with_number("sub", table, 1), (number - 2) << rest)
        best, found = where(has_term := apply("gt", table, 0), own, best), apply("or", found, has_term)
    return best, found


def _extreme(op: str, table: Node, places: Places, terms: Node, include_self: bool) -> Node:
    is_float = terms.dtype.is_floating_point

    def flipped(value: Node) -> Node:
        return value if op == "maximum" else apply("neg" if is_float else "not", value)

    key, found = _largest_key(places, keys.of(flipped(terms)))
    best = flipped(keys.value_of(key, terms.dtype))
    result = detached(where(found, apply(op, table, best) if include_self else best, table))
    if not is_float:
        return result
    # The winners share the gradient. As in torch, an element that is not included still takes a share.
    own_wins, wins = (apply("eq", rounded(x), y) for x, y in ((table, result), (terms, places.read(result))))
    is_included = own_wins if include_self else apply("and", own_wins, apply("not", found))
    total = apply("add", where(is_included, widened(table), 0), places.total(where(wins, terms, 0)))
    winners = cast(apply("add", places.total(wins), cast(own_wins, torch.int64)), total.dtype)
    return proxied(result, apply("div", total, where(isnan(result), 1, winners)))


_REDUCTIONS = {
    "sum": _sum,
    "prod": _product,
    "mean": _mean,
    "amax": lambda *operands: _extreme("maximum", *operands),
    "amin": lambda *operands: _extreme("minimum", *operands),
}
