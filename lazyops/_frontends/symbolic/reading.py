"""A sympy formula as nodes.

Every index in scope has an axis. Those of the result come last, and each reduction adds its own in front.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch

from lazyops._codegen.vocabulary import dtypes, traversal
from lazyops._errors import DTypeError
from lazyops._frontends.symbolic.functions import Selection, Where
from lazyops._frontends.symbolic.indices import NAMED, REDUCTIONS, Limits, Survey, extremes, linear, outermost
from lazyops._frontends.symbolic.operations import READABLE, Arithmetic, counted, is_float
from lazyops._graph import Node, elementwise, gathers, leaves, reductions, scans, views
from lazyops._graph.elementwise import Operand, apply, cast, require_real, truth
from lazyops._graph.shapes import broadcast


class Scope(NamedTuple):
    # The indices, outermost first, with integer limits, and their axes as negative numbers.
    limits: tuple[Limits, ...]
    axes: tuple[int, ...]
    rank: int
    # Where the value is used, if not everywhere. Elsewhere a subscript may be out of range.
    used: Node | None = None

    def with_index(self, index: sympy.Expr, first: int, last: int) -> Scope:
        limits = (index, sympy.Integer(first), sympy.Integer(last))
        return Scope((*self.limits, limits), (*self.axes, -self.rank - 1), self.rank + 1, self.used)

    def only_where(self, condition: Node) -> Scope:
        return self._replace(used=condition if self.used is None else apply("and", self.used, condition))

    def find(self, index: sympy.Basic) -> tuple[int, int, int] | None:
        """Its axis from the front, its first value and its length."""
        for (each, first, last), axis in zip(reversed(self.limits), reversed(self.axes), strict=True):
            if each == index:
                return self.rank + axis, int(first), max(int(last - first) + 1, 0)
        return None


Request = tuple[sympy.Basic, Scope]
# Yields the expressions that it needs and is sent their values, so deep formulas need no recursion.
Reading = Generator[Request, Operand, Operand]


def from_sympy(expr: object, operands: Mapping[str, Operand]) -> Node:
    if isinstance(expr, int | float | complex):
        expr = sympy.sympify(expr, strict=True)
    if not isinstance(expr, sympy.Basic):
        hint = "; a string is never parsed" if isinstance(expr, str | bytes) else ""
        raise TypeError(f"from_sympy: expected a sympy expression, not {type(expr).__name__}{hint}")
    require_real("from_sympy", *operands.values())
    return _Reader(Survey(expr, operands)).result(expr)


def _unsupported(expr: sympy.Basic) -> TypeError:
    hint = "; call doit() first" if isinstance(expr, sympy.Derivative | sympy.Integral | sympy.Subs) else ""
    return TypeError(f"from_sympy: {type(expr).__name__} is not supported{hint}")


def _number(expr: sympy.Basic) -> float:
    if expr is sympy.true or expr is sympy.false:
        return bool(expr)
    if not isinstance(expr, sympy.Expr) or not expr.is_number:
        raise _unsupported(expr)
    if expr.is_Integer and -(2**63) <= expr.p < 2**63:
        return int(expr)
    if not (value := expr.evalf(30)).is_Number:
        raise ValueError(f"from_sympy: {expr} is not a real number, and complex numbers are not supported")
    return float(value)


def _common_denominator(expr: sympy.Expr) -> int:
    return math.lcm(*(term.as_coeff_Mul(rational=True)[0].q for term in sympy.Add.make_args(expr)))


class _Reader:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.tensors = {symbol: each for symbol, each in survey.values.items() if isinstance(each, Node)}
        given = self.tensors.values() or survey.operands.values()
        floats = [each for each in given if isinstance(each, Node) and is_float(each)]
        dtype = elementwise.result_dtype(floats) if floats else torch.get_default_dtype()
        self.arithmetic, self._has_floats = Arithmetic(dtypes.computed_in(dtype)), bool(floats)

    def result(self, expr: sympy.Basic) -> Node:
        limits = tuple(self.survey.axes())
        shapes = [t.shape for symbol, t in self.tensors.items() if not isinstance(symbol, sympy.IndexedBase)]
        shape = broadcast("from_sympy", [tuple(int(last - first) + 1 for _, first, last in limits), *shapes])
        scope = Scope(limits, tuple(range(-len(limits), 0)), len(shape))
        value = traversal.memoised(lambda request: self._read(*request), (expr, scope), {})
        node = self._as_node(value)
        if is_float(node) and not self._has_floats:  # a default of halves was computed in float32
            node = cast(node, torch.get_default_dtype())
        return views.broadcast_to(node, shape)

    def _as_node(self, value: Operand) -> Node:
        if isinstance(value, Node):
            return value
        if isinstance(value, float):
            return self.arithmetic.floating(value)
        return leaves.scalar(value, torch.bool if isinstance(value, bool) else torch.int64)

    def _all(self, exprs: Sequence[sympy.Basic], scope: Scope) -> Generator[Request, Operand, list[Operand]]:
        values = []
        for expr in exprs:
            values.append((yield expr, scope))
        return values

    def _read(self, expr: sympy.Basic, scope: Scope) -> Reading:
        if isinstance(expr, NAMED):
            return self._named(expr, scope)
        if self.survey.is_constant(expr):
            return _number(self._with_numbers(expr))
        match expr:
            case sympy.Indexed():
                return (yield from self._indexed(expr, scope))
            case _ if isinstance(expr, REDUCTIONS):
                return (yield from self._reduction(expr, scope))
            case sympy.Piecewise() | Where():
                return (yield from self._piecewise(expr, scope))
            case sympy.Add():
                return (yield from self._add(expr, scope))
            case sympy.Pow(exp=exponent) if exponent != -1:
                return self.arithmetic.power(*(yield from self._all(expr.args, scope)))
            case sympy.Mul() | sympy.Pow():
                return (yield from self._multiply(expr, scope))
            case sympy.UnevaluatedExpr():
                return (yield expr.args[0], scope)
            case sympy.log(args=[sympy.Abs(args=[sympy.gamma(args=[x])])]):  # gamma itself would overflow
                return self.arithmetic.apply("lgamma", (yield x, scope))
            case sympy.floor(args=[quotient]) if (divisor := _common_denominator(quotient)) > 1:
                dividend = yield quotient * divisor, scope
                if not is_float(dividend):  # exact, and fit for a subscript
                    return self.arithmetic.apply("floor_divide", dividend, divisor)
        if type(expr) not in READABLE:
            raise _unsupported(expr)
        return self.arithmetic.call(type(expr), (yield from self._all(expr.args, scope)))

    def _with_numbers(self, expr: sympy.Basic) -> sympy.Basic:
        return expr.xreplace(self.survey.numbers)

    def _named(self, symbol: sympy.Basic, scope: Scope) -> Operand:
        if found := scope.find(symbol):
            axis, first, length = found
            positions = leaves.positions(length, axis, scope.rank)
            return apply("add", positions, first) if first else positions
        if isinstance(symbol, sympy.IndexedBase):
            raise TypeError(f"from_sympy: the IndexedBase {symbol} needs subscripts")
        value = self.survey.values[symbol]
        return truth(value) if isinstance(value, bool) else value

    def _add(self, expr: sympy.Add, scope: Scope) -> Reading:
        added, subtracted = [], []
        for term in expr.args:
            factor, rest = term.as_coeff_Mul()
            if factor.is_negative and rest != 1:
                subtracted.append((yield rest if factor == -1 else -term, scope))
            else:
                added.append((yield term, scope))
        first = self.arithmetic.folded("add", added or [self.arithmetic.apply("neg", subtracted.pop())])
        return self.arithmetic.folded("sub", [first, *subtracted])

    def _multiply(self, expr: sympy.Expr, scope: Scope) -> Reading:
        factors, divisors, is_negated = [], [], False
        for factor in sympy.Mul.make_args(expr):
            if factor.is_Rational and abs(factor.p) == 1:
                is_negated ^= factor.p < 0
                divisors += [sympy.Integer(factor.q)] * (factor.q > 1)
            elif factor.is_Pow and factor.exp.is_Number and factor.exp.is_negative:
                divisors.append(factor.base if factor.exp == -1 else sympy.Pow(factor.base, -factor.exp))
            else:
                factors.append(factor)
        above, below = (yield from self._all(factors, scope)), (yield from self._all(divisors, scope))
        if below or any(map(is_float, above)):  # so that no product of integers overflows on the way
            above, below = (
                [self.arithmetic.floating(each) if isinstance(each, Node) else 1.0 * each for each in side]
                for side in (above, below)
            )
        value = self.arithmetic.folded("mul", above or [1])
        if below:
            value = self.arithmetic.apply("div", value, self.arithmetic.folded("mul", below))
        return self.arithmetic.apply("neg", value) if is_negated else value

    def _piecewise(self, expr: sympy.Expr, scope: Scope) -> Reading:
        result: Operand = math.nan
        pieces = []
        for value, condition in expr.args:
            holds = yield condition, scope
            if isinstance(holds, Node):
                pieces.append((holds, (yield value, scope.only_where(truth(holds)))))
                scope = scope.only_where(apply("not", truth(holds)))
            elif holds:
                result = yield value, scope
                break
        for holds, chosen in reversed(pieces):
            result = self.arithmetic.where(holds, chosen, result)
        return result

    def _range_of(self, expr: sympy.Expr, scope: Scope) -> tuple[int, int] | None:
        """The least and the greatest value, if they follow from the limits of the indices."""
        ends = extremes(self._with_numbers(expr), scope.limits)
        return (int(ends[0]), int(ends[1])) if ends and all(end.is_Integer for end in ends) else None

    def _indexed(self, element: sympy.Indexed, scope: Scope) -> Reading:
        tensor = self.tensors[element.base]
        ranges = [self._range_of(at, scope) for at in element.indices]
        fits = [bool(r and r[0] >= 0 and r[1] < size) for r, size in zip(ranges, tensor.shape, strict=True)]
        if all(fits):
            return self._view(tensor, element.indices, scope)
        subscripts = {}
        for axis, at in enumerate(element.indices):
            subscripts[axis] = yield from self._subscript(at, scope, fits[axis])
        return gathers.by_indices(tensor, subscripts)

    def _view(self, tensor: Node, subscripts: Sequence[sympy.Expr], scope: Scope) -> Node:
        shape, coordinates = [1] * scope.rank, []
        for at in subscripts:
            form = linear(self._with_numbers(at))
            assert form is not None
            offset, terms = form.offset, []
            for index, step in form.steps.items():
                found = scope.find(index)
                assert found is not None
                axis, first, shape[axis] = found
                offset += first * step
                terms.append((axis, step))
            coordinates.append((offset, tuple(sorted(terms))))
        return views.view(tensor, shape, coordinates)

    def _subscript(
        self, at: sympy.Expr, scope: Scope, fits: bool = False
    ) -> Generator[Request, Operand, Node]:
        node = self._as_node((yield at, scope))
        if is_float(node):
            roundings = {each: sympy.Dummy(integer=True) for each in at.atoms(sympy.floor, sympy.ceiling)}
            if not at.xreplace(roundings).is_integer:
                raise DTypeError(f"from_sympy: the subscript {at} must be an integer, but is {node.dtype}")
        node = cast(node, torch.int64)
        return node if fits or scope.used is None else elementwise.where(scope.used, node, 0)

    def _reduction(self, expr: sympy.Expr, scope: Scope) -> Reading:
        """Limits that depend on other indices become the widest ones, with a mask."""
        term, (index, first, last) = outermost(expr)
        firsts, lasts = self._range_of(first, scope), self._range_of(last, scope)
        if not firsts or not lasts or lasts[1] < firsts[0] - 1:
            raise ValueError(
                f"from_sympy: {index} runs from {first} to {last}, but limits must be finite integers in "
                "ascending order, made of Python numbers and multiples of other indices"
            )
        inner = scope.with_index(index, firsts[0], lasts[1])
        is_running = firsts[0] == firsts[1] <= lasts[0] < lasts[1] and not term.has(*last.free_symbols)
        # A scan takes linear time where a mask takes quadratic, but it reads every term.
        if isinstance(expr, sympy.Sum) and is_running and scope.used is None:
            sums = scans.cumulative(self._terms((yield term, inner), inner), "sum", 0)
            return self._taken(sums, apply("sub", (yield last, scope), firsts[0]))
        inside = None
        for op, end, (least, greatest) in (("ge", first, firsts), ("le", last, lasts)):
            if least < greatest:
                within = apply(op, (yield index, inner), (yield end, scope))
                inside = within if inside is None else apply("and", inside, within)
        terms = self._terms((yield term, inner if inside is None else inner.only_where(inside)), inner)
        if inside is not None:
            terms = elementwise.where(inside, terms, _identity(expr, terms.dtype))
        if not isinstance(expr, Selection):
            return (reductions.total if isinstance(expr, sympy.Sum) else reductions.product)(terms, [0])
        chosen = yield from self._selection(expr, terms, scope)
        return apply("add", chosen, firsts[0]) if expr.gives_index and firsts[0] else chosen

    def _terms(self, value: Operand, scope: Scope) -> Node:
        """With every value of the innermost index on the first axis, even if the terms do not use it."""
        terms = views.with_rank(self._as_node(counted(value)), scope.rank)
        _, first, last = scope.limits[-1]
        return views.broadcast_to(terms, (int(last - first) + 1, *terms.shape[1:]))

    def _taken(self, table: Node, position: Node) -> Node:
        return views.squeeze(gathers.take_along_dim(table, views.with_rank(position, len(table.shape)), 0), 0)

    def _selection(self, expr: Selection, terms: Node, scope: Scope) -> Reading:
        name = "max" if expr.descending else "min"
        if expr.rank == 0 and expr.gives_index:
            return reductions.position_of_extreme(f"arg{name}", terms, [0])
        if expr.rank == 0:
            return reductions.extreme(name, terms, [0])
        ranks = self._range_of(expr.rank, scope)
        count = min(ranks[1] + 1, terms.shape[0]) if ranks and ranks[0] >= 0 else terms.shape[0]
        best = reductions.topk(terms, count, 0, expr.descending)[expr.gives_index]
        return self._taken(best, (yield from self._subscript(expr.rank, scope)))


def _identity(reduction: sympy.Expr, dtype: torch.dtype) -> float:
    if isinstance(reduction, Selection):
        return dtypes.lowest(dtype) if reduction.descending else dtypes.highest(dtype)
    return int(isinstance(reduction, sympy.Product))
