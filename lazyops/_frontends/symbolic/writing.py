"""One element of a formula as a sympy expression, or as LaTeX."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

import sympy

from lazyops._codegen.vocabulary import INPUT_NAMES, Gather, Reduce, Scan, traversal
from lazyops._frontends.symbolic import functions
from lazyops._frontends.symbolic.operations import as_number, number, piecewise, pinned, written, written_map
from lazyops._graph import Node, TopK, flatten, reductions

INDEX_NAMES = "ijklmnopqrst"
_ZERO = sympy.S.Zero
_SELECTIONS = {
    "max": functions.Maximum,
    "min": functions.Minimum,
    "argmax": functions.ArgMax,
    "argmin": functions.ArgMin,
}
# By whether the order is descending.
_RANKED = {
    "values": {True: functions.Largest, False: functions.Smallest},
    "indices": {True: functions.ArgLargest, False: functions.ArgSmallest},
}


class Extent(NamedTuple):
    """Of an expression as a tree. sympy walks it as one, and by recursion."""

    size: int
    depth: int


SYMPY_LIMIT = Extent(size=4_000, depth=100)
LATEX_LIMIT = Extent(size=600, depth=40)
# Views and terms that cancel take time but leave nothing to measure.
_VISITS_PER_TERM = 5

Index = tuple[sympy.Expr, ...]
# A node, the coordinates of its element, and how many index names are taken there.
Element = tuple[Node, Index, int]
# Yields the elements that it needs and is sent their expressions, so deep graphs need no recursion.
Writing = Generator[Element, sympy.Basic, sympy.Basic]


def to_sympy(node: Node) -> sympy.Basic:
    return _Writer(node, SYMPY_LIMIT).expression()


def to_latex(node: Node) -> str | None:
    """None makes a notebook show the `repr`, which is better than an error from merely looking at a value."""
    try:
        writer = _Writer(node, LATEX_LIMIT)
        formula = sympy.latex(writer.expression())
    except Exception:
        return None
    subscript = ",".join(sympy.latex(at) for at in writer.output if at != 0)
    name = f"out_{{{subscript}}}" if subscript else "out"
    return f"${name} = {formula}$" if node.numel else None


def _symbol(level: int) -> sympy.Symbol:
    return sympy.Symbol(INDEX_NAMES[level] if level < len(INDEX_NAMES) else f"i{level}", integer=True)


def _broadcast(node: Node, index: Index, level: int) -> Element:
    own = index[len(index) - len(node.shape) :]
    return node, tuple(_ZERO if size == 1 else at for size, at in zip(node.shape, own, strict=True)), level


def _replaced(index: Index, axis: int, at: sympy.Expr) -> Index:
    return (*index[:axis], at, *index[axis + 1 :])


def _reduced(name: str, term: sympy.Expr, at: sympy.Symbol, last: sympy.Expr) -> sympy.Expr:
    limits = (at, 0, last)
    if name in ("sum", "prod"):
        # sympy moves a Piecewise to the top. That is safe for a lone one that is there already, or a factor.
        choices = term.atoms(sympy.Piecewise)
        is_lone = len(choices) <= 1 and term.count(sympy.Piecewise) <= 1
        if not is_lone or not choices <= set(sympy.Mul.make_args(term)):
            term = pinned(term)
        return (sympy.Sum if name == "sum" else sympy.Product)(term, limits)
    if name == "sumexp":
        return _reduced("sum", written("exp", term), at, last)
    if name not in _SELECTIONS:
        raise ValueError(f"to_sympy: the reduction {name!r} has no form in sympy")
    return term if term.is_Number and not _SELECTIONS[name].gives_index else _SELECTIONS[name](term, limits)


class _Writer:
    def __init__(self, root: Node, limit: Extent) -> None:
        if flatten([root])[0].has_complex:
            raise ValueError(f"to_sympy: this formula of shape {root.shape} has complex numbers")
        self.root, self.limit = root, limit
        self.names = {
            leaf: INPUT_NAMES[count] if count < len(INPUT_NAMES) else f"x{count}"
            for count, leaf in enumerate(flatten([root])[1])
        }
        levels = itertools.count()
        self.output = tuple(_ZERO if size == 1 else _symbol(next(levels)) for size in root.shape)
        self.first_level = next(levels)
        self.visits = 0
        self.extents: dict[sympy.Basic, Extent] = {}
        # The indices that may be negative, by their wrapped form and the length of their axis.
        self.unwrapped: dict[tuple[sympy.Expr, int], sympy.Expr] = {}

    def expression(self) -> sympy.Basic:
        return traversal.memoised(self._bounded, (self.root, self.output, self.first_level), {})

    def _bounded(self, element: Element) -> Writing:
        self.visits += 1
        self._require_within(Extent(self.visits // _VISITS_PER_TERM, 0))
        for at in element[1]:
            self._require_within(traversal.memoised(self._extent, at, self.extents))
        value = yield from self._element(*element)
        self._require_within(traversal.memoised(self._extent, value, self.extents))
        return value

    @staticmethod
    def _extent(expr: sympy.Basic) -> Generator[sympy.Basic, Extent, Extent]:
        size = depth = 0
        for part in expr.args:
            inner = yield part
            size, depth = size + inner.size, max(depth, inner.depth)
        return Extent(size + 1, depth + 1)

    def _require_within(self, extent: Extent) -> None:
        if extent.size > self.limit.size or extent.depth > self.limit.depth:
            raise ValueError(
                f"to_sympy: the formula is too large for sympy, which repeats what is shared. The limits are "
                f"{self.limit.size:,} terms and {self.limit.depth} levels. Convert a part of it, or call "
                "materialize() on an intermediate value."
            )

    def _element(self, node: Node, index: Index, level: int) -> Writing:
        if not node.numel:
            return _ZERO
        match node.kind:
            case "input":
                # As in Python, a negative subscript counts from the end.
                places = [self.unwrapped.get(each, each[0]) for each in zip(index, node.shape, strict=True)]
                name = self.names[node]
                return sympy.IndexedBase(name)[places] if places else sympy.Symbol(name)
            case "scalar":
                return number(node.data)
            case "constant" | "size":
                return number(node.number)
            case "iota":
                return index[0]
            case "map":
                operands = []
                for operand in node.operands:
                    operands.append((yield _broadcast(operand, index, level)))
                return written_map(node, operands)
            case "view":
                source = (sympy.Add(x.offset, *(index[a] * n for a, n in x.terms)) for x in node.coordinates)
                return (yield _broadcast(node.operands[0], tuple(source), level))
            case "reshape":
                return (yield node.operands[0], _reshaped(index, node.shape, node.operands[0].shape), level)
            case "cat":
                return (yield from self._cat(node, index, level))
            case "gather":
                return (yield from self._gather(node, index, level))
            case "blocks":
                return sympy.Ne(sympy.IndexedBase(self.names[node.operands[0]])[index], 0)
            case "reduce" | "amax":
                return (yield from self._reduce(node, index, level))
            case "scan" | "topk":
                return (yield from self._along_axis(node, index, level))
        raise ValueError(f"to_sympy: a node of kind {node.kind!r} has no form in sympy")

    def _cat(self, node: Node, index: Index, level: int) -> Writing:
        axis, start, pieces = node.axis, 0, []
        at = index[axis]
        for piece in node.operands:
            stop = start + piece.shape[axis]
            if start < stop and (not at.is_Integer or start <= at < stop):
                value = yield _broadcast(piece, _replaced(index, axis, at - start), level)
                is_last = stop == node.shape[axis]
                pieces.append((as_number(value), sympy.true if is_last else written("lt", at, number(stop))))
            start = stop
        return piecewise(*pieces)

    def _gather(self, node: Node, index: Index, level: int) -> Writing:
        table, (follows, mode) = node.operands[0], node.record(Gather)
        places, indices = [], iter(node.operands[1:])
        for axis, size in zip(follows, table.shape, strict=True):
            at = index[axis] if axis is not None else (yield _broadcast(next(indices), index, level))
            if size == 1:
                at = _ZERO
            elif axis is None and mode == "wrap" and not isinstance(at, functions.Selection):
                given, at = at, written("remainder", at, number(size))
                self.unwrapped[at, size] = at if at.is_Integer else given
            elif axis is None and mode == "clamp":
                at = written("minimum", written("maximum", at, _ZERO), number(size - 1))
            places.append(at)
        return (yield table, tuple(places), level)

    def _reduce(self, node: Node, index: Index, level: int) -> Writing:
        (name, own_axes), source = reductions.name_and_axes(node), node.operands[0]
        if name == "shift":  # It only keeps exponentials finite, and cancels. "sumexp" leaves it out too.
            return _ZERO
        axes = list(own_axes)
        while name == "sum" and isinstance(source.attr, Reduce) and source.attr.name == "sum":
            inner = source.axis
            axes, source = sorted([inner, *(axis + (axis >= inner) for axis in axes)]), source.operands[0]
        if not source.numel:
            return number(name == "prod")
        place = list(index)
        bound: list[tuple[sympy.Symbol, int]] = []
        for axis in axes:
            place.insert(axis, _symbol(level + len(bound)) if source.shape[axis] > 1 else _ZERO)
            if source.shape[axis] > 1:
                bound.append((place[axis], source.shape[axis]))
        taken_out = _ZERO
        if name == "sum" and source.op == "sub":
            # Taking a constant out of the sum makes the corrections in a variance cancel, as they do exactly.
            subtracted = _broadcast(source.operands[1], tuple(place), level)
            if not any(at in subtracted[1] for at, _ in bound):
                source, taken_out = source.operands[0], math.prod(n for _, n in bound) * (yield subtracted)
        value = as_number((yield _broadcast(source, tuple(place), level + len(bound))))
        if not bound and name not in ("sum", "prod", "max", "min"):
            return written("exp", value) if name == "sumexp" else _ZERO
        for at, size in reversed(bound):
            value = _reduced(name, value, at, number(size - 1))
        return value - taken_out

    def _along_axis(self, node: Node, index: Index, level: int) -> Writing:
        """For the kinds whose elements each depend on a whole row."""
        source, axis, at = node.operands[0], node.axis, _symbol(level)
        term = as_number((yield _broadcast(source, _replaced(index, axis, at), level + 1)))
        here, last = index[axis], number(source.shape[axis] - 1)
        if node.kind == "scan":
            name = str(node.record(Scan).name).removeprefix("float_")
            if name.startswith("last_"):  # the first, seen from the end
                return here - _reduced(name.removeprefix("last_"), term.subs(at, here - at), at, here)
            return _ZERO if name == "shift" else _reduced(name, term, at, here)
        top = node.record(TopK)
        return _RANKED[top.part][top.largest](term, (at, 0, last), here)


def _reshaped(index: Index, shape: Sequence[int], source: Sequence[int]) -> Index:
    """The same place in row-major order. Each coordinate is made of only the axes that can change it."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    places = []
    for axis, size in enumerate(source):
        stride = math.prod(source[axis + 1 :])
        # The others add whole turns of this coordinate, or less than one step of it.
        own = [k for k, step in enumerate(strides) if step % (stride * size) and stride % (step * shape[k])]
        unit = math.gcd(stride, *(strides[k] for k in own))
        at = sympy.Add(*(index[k] * (strides[k] // unit) for k in own))
        if unit < stride:
            at = written("floor_divide", at, number(stride // unit))
        if sum((shape[k] - 1) * strides[k] for k in own) >= stride * size:
            at = written("remainder", at, number(size))
        places.append(at if size > 1 else _ZERO)
    return tuple(places)
