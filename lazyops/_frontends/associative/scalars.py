"""Reads a combine function as one on scalars, which a kernel can hold in registers.

The leading axes of its arguments are a batch that it must not mix. The others, as those of a small matrix,
are written out, and each of their elements is a part of the state.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import SHORT_AXIS, Combiner, Coordinate, dtypes, ops, traversal
from lazyops._errors import ShapeError
from lazyops._graph import Node, Shape, combiners, leaves, rearrangements, reductions, views, walk
from lazyops._graph.elementwise import apply, cast, chained, detached, isfinite, isnan, where
from lazyops._graph.shapes import broadcast

# Limits on what is written out. The gradient's state grows with the square of the parts.
MAX_PARTS = 20
MAX_ELEMENTS = 4096
# Any other number travels with the state, so that changing it compiles nothing.
_PART_OF_THE_CODE = (0, 1, -1, math.inf, -math.inf)
_MERGES = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


class Batch(NamedTuple):
    axis: int


Index = tuple[int | Batch, ...]
Reading = Generator[tuple[Node, Index], Node, Node]


class Scalars(NamedTuple):
    combiner: Combiner
    batch: Shape
    # For each tensor, the elements that are parts of the state.
    elements: list[list[Index]]
    # The last parts, which do not change along the scan. They broadcast to the batch.
    parameters: list[Node]


class _NotScalar(Exception):
    pass


def of(earlier: Sequence[Node], later: Sequence[Node], outputs: Sequence[Node]) -> Scalars | None:
    shapes = [each.shape for each in earlier]
    for rank in range(max(map(len, shapes)), -1, -1):
        if sum(math.prod(shape[rank:]) for shape in shapes) > max(MAX_PARTS, len(shapes)):
            break
        with suppress(ShapeError, _NotScalar):
            batch = broadcast("associative_scan", [(*shape, *[1] * rank)[:rank] for shape in shapes])
            return _Reader(earlier, later, outputs, batch).read()
    return None


def coordinates(index: Index, axes: Sequence[int]) -> list[Coordinate]:
    """Of a view in which the batch's axes are these."""
    return [views.following(axes[at.axis]) if isinstance(at, Batch) else Coordinate(at, ()) for at in index]


def _number(at: int | Batch) -> int:
    if isinstance(at, Batch):
        raise _NotScalar
    return at


def _of_operand(node: Node, index: Index) -> tuple[Node, Index]:
    own = index[len(index) - len(node.shape) :]
    return node, tuple(0 if size == 1 else at for size, at in zip(node.shape, own, strict=True))


class _Reader:
    def __init__(
        self, earlier: Sequence[Node], later: Sequence[Node], outputs: Sequence[Node], batch: Shape
    ) -> None:
        self.outputs, self.batch = outputs, batch
        self.elements = [self._elements(each.shape) for each in earlier]
        # The arguments that stand for the two states. Their positions are set once the parameters are known.
        self.earlier, self.later = (
            {key: Node("argument", None, (), dtypes.computed_in(key[0].dtype)) for key in self._parts(side)}
            for side in (earlier, later)
        )
        self.parameters: dict[Node, Node] = {}
        self.memo = self.earlier | self.later
        self.varying: set[Node] = set()
        self.with_data: set[Node] = set()
        for node in walk(outputs):
            if node.kind == "argument" or not self.varying.isdisjoint(node.operands):
                self.varying.add(node)
            is_parameter = node.kind == "scalar" and node.data not in _PART_OF_THE_CODE
            if is_parameter or node.kind in ("input", "iota") or not self.with_data.isdisjoint(node.operands):
                self.with_data.add(node)

    def _elements(self, shape: Shape) -> list[Index]:
        leading = [Batch(axis) if size > 1 else 0 for axis, size in enumerate(shape[: len(self.batch)])]
        return [(*leading, *rest) for rest in itertools.product(*map(range, shape[len(self.batch) :]))]

    def _parts(self, tensors: Sequence[Node]) -> list[tuple[Node, Index]]:
        return [(x, index) for x, indices in zip(tensors, self.elements, strict=True) for index in indices]

    def read(self) -> Scalars:
        wanted = self._parts(self.outputs)
        values = [traversal.memoised(lambda key: self._element(*key), key, self.memo) for key in wanted]
        for position, argument in enumerate(self.earlier.values()):
            argument.attr = position
        later = [*self.later.values(), *self.parameters]
        for position, argument in enumerate(later, len(later)):
            argument.attr = position
        combiner = combiners.of_graph([*values, *self.parameters])
        return Scalars(combiner, self.batch, self.elements, list(self.parameters.values()))

    def _element(self, node: Node, index: Index) -> Reading:
        dtype = dtypes.computed_in(node.dtype)
        if len(self.memo) > MAX_ELEMENTS and any(indices[1:] for indices in self.elements):
            raise _NotScalar
        if node in self.with_data and node not in self.varying:
            argument, places = Node("argument", None, (), dtype), coordinates(index, range(len(self.batch)))
            self.parameters[argument] = views.view(node, self.batch, places)
            return argument
        match node.kind:
            case "constant":
                return Node("constant", node.attr, (), dtype)
            case "scalar" | "size":
                return leaves.constant(node.data if node.kind == "scalar" else node.number, dtype)
            case "map":
                operands = []
                for operand in node.operands:
                    operands.append((yield _of_operand(operand, index)))
                if node.op in ops.DIVISIONS and not dtype.is_floating_point:
                    self._expose(operands[1])
                return Node("map", node.attr, (), dtype, tuple(operands))
            case "view":
                place = tuple(_composed(each, index) for each in node.coordinates)
                return (yield _of_operand(node.operands[0], place))
            case "reshape":
                return (yield node.operands[0], _reshaped(index, node.shape, node.operands[0].shape))
            case "cat":
                at = _number(index[node.axis])
                for piece in node.operands:
                    if at < piece.shape[node.axis]:
                        return (yield piece, (*index[: node.axis], at, *index[node.axis + 1 :]))
                    at -= piece.shape[node.axis]
            case "reduce" | "amax":
                return (yield from self._reduced(node, index, dtype))
        raise _NotScalar

    def _expose(self, divisor: Node) -> None:
        """Only a division outside the scan is checked for zeros."""
        if (given := self.parameters.get(divisor)) is not None:
            self.parameters[divisor] = apply("add", given, apply("fmod", 0, given))
        elif divisor.kind != "constant" or not divisor.number:
            raise _NotScalar

    def _reduced(self, node: Node, index: Index, dtype: torch.dtype) -> Reading:
        source, (name, axes) = node.operands[0], reductions.name_and_axes(node)
        sizes = [source.shape[axis] for axis in axes]
        if name not in (*_MERGES, "shift", "sumexp") or not 0 < math.prod(sizes) <= SHORT_AXIS:
            raise _NotScalar
        terms = []
        for point in itertools.product(*map(range, sizes)):
            place = list(index)
            for axis, at in zip(axes, point, strict=True):
                place.insert(axis, at)
            terms.append(cast((yield source, tuple(place)), dtype))
        if name in ("max", "min") and dtype.is_floating_point:
            return (_shared_extreme if node.kind == "amax" else _first_extreme)(name, terms)
        if name in _MERGES:
            return _merged(name, terms)
        limit = torch.finfo(dtype).max
        shift = detached(apply("minimum", _merged("max", [*terms, leaves.constant(-limit, dtype)]), limit))
        if name == "shift":
            return shift
        return _merged("sum", [apply("exp", apply("sub", x, shift)) for x in terms])


def _merged(name: str, terms: Sequence[Node]) -> Node:
    return chained(_MERGES[name], terms)


def _first_extreme(name: str, terms: Sequence[Node]) -> Node:
    """The first winner gets the gradient."""

    def better(best: Node, term: Node) -> Node:
        return where(apply("or", apply("ge" if name == "max" else "le", best, term), isnan(best)), best, term)

    return functools.reduce(better, terms)


def _shared_extreme(name: str, terms: Sequence[Node]) -> Node:
    """The winners share the gradient, through terms that are zero."""
    best = _merged(name, terms)
    if len(terms) <= 2:
        return best
    best = detached(best)
    wins = [apply("and", apply("eq", term, best), isfinite(best)) for term in terms]
    zeros = [where(won, apply("sub", term, best), 0) for won, term in zip(wins, terms, strict=True)]
    count = apply("maximum", _merged("sum", [cast(won, best.dtype) for won in wins]), 1)
    return apply("add", best, apply("div", _merged("sum", zeros), count))


def _composed(coordinate: Coordinate, index: Index) -> int | Batch:
    offset, terms = coordinate
    moving = [(index[axis], step) for axis, step in terms if index[axis] != 0]
    if not offset and len(moving) == 1 and moving[0][1] == 1:
        return moving[0][0]
    return offset + sum(_number(at) * step for at, step in moving)


def _reshaped(index: Index, new: Shape, old: Shape) -> Index:
    place: list[int | Batch] = [0] * len(old)
    for olds, news in rearrangements.groups(old, new):
        if len(olds) == len(news) == 1:
            place[olds[0]] = index[news[0]]
            continue
        flat = functools.reduce(lambda total, axis: total * new[axis] + _number(index[axis]), news, 0)
        for axis in reversed(olds):
            flat, place[axis] = divmod(flat, old[axis])
    return tuple(place)
