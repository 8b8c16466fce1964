"""What the symbols of a sympy formula stand for: operands, bound indices, or axes of the result."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

import sympy

from lazyops._codegen.vocabulary import traversal
from lazyops._errors import ShapeError
from lazyops._frontends.symbolic.functions import Selection
from lazyops._graph import Node
from lazyops._graph.elementwise import Operand

NAMED = (sympy.Symbol, sympy.Idx, sympy.IndexedBase)
REDUCTIONS = (sympy.Sum, sympy.Product, Selection)
# In a limit alone these are indices, as in a running sum. Any other name is more likely a forgotten length.
_USUAL_INDICES = ("i", "j", "k", "l")

# An index, and its first and last value.
Limits = tuple[sympy.Expr, sympy.Expr, sympy.Expr]
# An expression, and the limits of the reductions around it, outermost first.
Place = tuple[sympy.Basic, tuple[Limits, ...]]


class Linear(NamedTuple):
    offset: int
    steps: dict[sympy.Expr, int]


def linear(expr: sympy.Expr) -> Linear | None:
    """None unless it is an integer plus integer multiples of symbols."""
    offset, steps = 0, {}
    for term in sympy.Add.make_args(expr):
        factor, rest = term.as_coeff_Mul()
        if not factor.is_Integer or not (rest == 1 or isinstance(rest, NAMED)):
            return None
        if rest == 1:
            offset += int(factor)
        else:
            steps[rest] = int(factor)
    return Linear(offset, steps)


def extremes(expr: sympy.Expr, limits: Sequence[Limits]) -> tuple[sympy.Expr, sympy.Expr] | None:
    """The least and the greatest value of a linear expression, as these indices run through their limits."""
    ends = [expr, expr]
    for index, *bounds in reversed(limits):
        for side, end in enumerate(ends):
            if (form := linear(end)) is None:
                return None
            ends[side] = end.xreplace({index: bounds[side == (form.steps.get(index, 0) > 0)]})
    return (ends[0], ends[1]) if all(map(linear, ends)) else None


def outermost(reduction: sympy.Expr) -> tuple[sympy.Expr, Limits]:
    """The term and the limits of a reduction's outermost index."""
    if isinstance(reduction, Selection):
        return reduction.args[0], tuple(reduction.args[1])
    *inner, outer = reduction.limits
    # The constructor is bypassed because it would rearrange the term.
    term = sympy.Expr.__new__(type(reduction), reduction.function, *inner) if inner else reduction.function
    return term, tuple(outer)


def _children(place: Place) -> list[Place]:
    expr, around = place
    if not isinstance(expr, REDUCTIONS):
        return [] if isinstance(expr, NAMED) else [(each, around) for each in expr.args]
    term, limits = outermost(expr)
    outside = (*limits[1:], expr.rank) if isinstance(expr, Selection) else limits[1:]
    return [(term, (*around, limits)), *((each, around) for each in outside)]


def _places_in(exprs: Sequence[sympy.Basic]) -> list[Place]:
    roots: list[Place] = [(each, ()) for each in exprs]
    return traversal.post_order(roots, _children)


def _symbols_in(exprs: Sequence[sympy.Basic]) -> set[sympy.Basic]:
    return {each for each, _ in _places_in(exprs) if isinstance(each, NAMED)}


class Survey:
    def __init__(self, expr: sympy.Basic, operands: Mapping[str, Operand]) -> None:
        self.operands = operands
        places = _places_in([expr])
        self.subscripted = [place for place in places if isinstance(place[0], sympy.Indexed)]
        self.limits = {around[-1] for _, around in places if around}
        free = self._free_symbols(places)
        self.indices = sorted(self._indices_among(free), key=lambda index: (len(index.name), index.name))
        if missing := sorted(each.name for each in free - set(self.indices) if each.name not in operands):
            raise TypeError(
                f"from_sympy: no value for {', '.join(missing)}. Pass a tensor or a number under each "
                f"symbol's name, or lazyops.arange(length) for an index. Got: {', '.join(operands) or 'none'}"
            )
        self.values = {each: operands[each.name] for each in free - set(self.indices)}
        bound = {index for index, _, _ in self.limits}
        self.numbers = {
            symbol: sympy.sympify(value, strict=True)
            for symbol, value in self.values.items()
            if not isinstance(value, Node | bool) and symbol not in bound
        }
        self._constants: dict[sympy.Basic, bool] = {}
        for element, _ in self.subscripted:
            self._require_tensor(element)

    def is_constant(self, expr: sympy.Basic) -> bool:
        """Whether it needs no tensor and no index."""
        return traversal.memoised(self._is_constant, expr, self._constants)

    def _is_constant(self, expr: sympy.Basic) -> Generator[sympy.Basic, bool, bool]:
        if isinstance(expr, (*NAMED, sympy.Indexed)):
            return expr in self.numbers
        for part in expr.args:
            if not (yield part):
                return False
        return True

    @staticmethod
    def _free_symbols(places: Sequence[Place]) -> set[sympy.Basic]:
        by_name: dict[str, sympy.Basic] = {}
        for symbol, around in places:
            if not isinstance(symbol, NAMED) or any(symbol == index for index, _, _ in around):
                continue
            if (other := by_name.setdefault(symbol.name, symbol)) != symbol:
                raise ValueError(
                    f"from_sympy: two different symbols are named {symbol.name}: {sympy.srepr(other)} and "
                    f"{sympy.srepr(symbol)}. Use one of them throughout, or rename one."
                )
        return set(by_name.values())

    def _indices_among(self, free: set[sympy.Basic]) -> list[sympy.Basic]:
        in_subscripts = _symbols_in([at for element, _ in self.subscripted for at in element.indices])
        in_limits = _symbols_in([end for limits in self.limits for end in limits[1:]])

        def is_index(symbol: sympy.Basic) -> bool:
            if isinstance(given := self.operands.get(symbol.name), Node):
                is_indexed = bool(self.subscripted or self.limits)
                is_integer = symbol.is_integer or symbol in in_subscripts
                return given.kind == "iota" and is_indexed and bool(is_integer)
            is_usual = symbol in in_limits and symbol.is_integer and symbol.name in _USUAL_INDICES
            return given is None and (isinstance(symbol, sympy.Idx) or symbol in in_subscripts or is_usual)

        return [each for each in free if not isinstance(each, sympy.IndexedBase) and is_index(each)]

    def _require_tensor(self, element: sympy.Indexed) -> None:
        if not isinstance(element.base, sympy.IndexedBase):
            raise TypeError(f"from_sympy: only an IndexedBase can have subscripts, not {element.base}")
        tensor = self.values[element.base]
        if not isinstance(tensor, Node) or len(tensor.shape) != element.rank:
            given = f"has shape {tensor.shape}" if isinstance(tensor, Node) else f"is the number {tensor}"
            raise ShapeError(f"from_sympy: {element} needs a tensor of rank {element.rank}, but it {given}")

    def axes(self) -> list[Limits]:
        """The result's indices in order. One with no given length runs as far as its subscripts allow."""
        known = {index: limits for index in self.indices if (limits := self._given_limits(index))}
        while unknown := [index for index in self.indices if index not in known]:
            lengths = {index: self._length(index, list(known.values())) for index in unknown}
            found = {index: length for index, length in lengths.items() if length is not None}
            if not found:
                raise ShapeError(
                    f"from_sympy: the tensors do not tell the length of the index {unknown[0]}; "
                    f"pass {unknown[0]}=lazyops.arange(length)"
                )
            known |= {index: (index, sympy.S.Zero, sympy.Integer(n - 1)) for index, n in found.items()}
        return [known[index] for index in self.indices]

    def _given_limits(self, index: sympy.Expr) -> Limits | None:
        if isinstance(given := self.operands.get(index.name), Node):
            return index, sympy.S.Zero, sympy.Integer(given.shape[0] - 1)
        if not isinstance(index, sympy.Idx) or index.upper is None:
            return None
        numbers = {s: self.operands.get(s.name) for s in index.lower.free_symbols | index.upper.free_symbols}
        numbers = {symbol: sympy.Integer(n) for symbol, n in numbers.items() if isinstance(n, int)}
        first, last = index.lower.xreplace(numbers), index.upper.xreplace(numbers)
        return (index, first, last) if first.is_Integer and last.is_Integer else None

    def _length(self, index: sympy.Expr, known: Sequence[Limits]) -> int | None:
        whole: dict[int, sympy.Indexed] = {}
        margins, spans = [], []  # neither may be negative
        for element, around in self.subscripted:
            if any(index == each for each, _, _ in around):
                continue
            limits = [(at, *(end.xreplace(self.numbers) for end in ends)) for at, *ends in (*known, *around)]
            spans += [last - first for _, first, last in limits]
            tensor = self.values[element.base]
            assert isinstance(tensor, Node)
            for at, size in zip(element.indices, tensor.shape, strict=True):
                if at == index:
                    whole[size] = element
                elif ends := extremes(at.xreplace(self.numbers), limits):
                    margins += [ends[0], size - 1 - ends[1]]
        if len(whole) > 1:
            lengths = " and ".join(f"{size} in {element}" for size, element in sorted(whole.items()))
            raise ShapeError(
                f"from_sympy: the index {index} has length {lengths}; "
                f"pass {index}=lazyops.arange(length) to choose"
            )
        if any(offset < 0 < step for offset, step in _lines(margins, index)):
            return None  # out of range from the start, as in the later pieces of a concatenation
        return min([*whole, *_reaches(margins, index)] or _reaches(spans, index), default=None)


def _lines(exprs: Sequence[sympy.Expr], index: sympy.Expr) -> list[tuple[int, int]]:
    """The offset and the step of those that depend on this index alone."""
    forms = filter(None, map(linear, exprs))
    return [(form.offset, form.steps[index]) for form in forms if form.steps.keys() == {index}]


def _reaches(margins: Sequence[sympy.Expr], index: sympy.Expr) -> list[int]:
    """How many values the index takes before each shrinking margin is negative."""
    return [max(offset // -step + 1, 0) for offset, step in _lines(margins, index) if step < 0]
