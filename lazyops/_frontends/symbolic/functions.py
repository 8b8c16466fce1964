"""The functions that a formula needs and sympy lacks. Each works with `subs`, `doit` and `lambdify`."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import sympy


class _Lambdifiable(sympy.Function):
    """`lambdify` looks for a method that is named after its module. Each one's `_pythoncode` serves all."""

    is_commutative = True

    def _numpycode(self, printer: Any) -> str:
        return self._pythoncode(printer)

    _mpmathcode = _lambdacode = _numpycode


def _raised(text: str, exponent: str | None) -> str:
    return text if exponent is None else rf"\left({text}\right)^{{{exponent}}}"


class Selection(_Lambdifiable):
    """One of the terms, or its index, by their order. The lowest index wins a tie.

    The arguments are those of a `Sum`, `(term, (index, first, last))`, and for some a rank from 0.
    """

    nargs = 2
    descending: ClassVar[bool]
    gives_index: ClassVar[bool] = False
    notation: ClassVar[str]

    @property
    def rank(self) -> sympy.Expr:
        return self.args[2] if len(self.args) > 2 else sympy.S.Zero

    @property
    def bound_symbols(self) -> list[sympy.Symbol]:
        return [self.args[1][0]]

    @property
    def free_symbols(self) -> set[sympy.Basic]:
        term, (index, first, last) = self.args[:2]
        inside = {each for each in term.free_symbols if not each.has(index)}
        return inside.union(first.free_symbols, last.free_symbols, self.rank.free_symbols)

    def _eval_is_integer(self) -> bool | None:
        return self.gives_index or None

    def _eval_subs(self, old: sympy.Basic, new: sympy.Basic) -> sympy.Expr | None:
        term, (index, first, last), *rank = self.args
        if not old.has(index):
            return None
        limits = (index, first._subs(old, new), last._subs(old, new))
        return self.func(term, limits, *(each._subs(old, new) for each in rank))

    def _eval_derivative(self, variable: sympy.Basic) -> sympy.Expr:
        if self.gives_index:
            return sympy.S.Zero
        term, limits = self.args[:2]
        winner = (ArgLargest if self.descending else ArgSmallest)(term, limits, self.rank)
        return term.diff(variable).subs(limits[0], winner)

    def doit(self, **hints: Any) -> sympy.Expr:
        term, (index, first, last) = self.args[:2]
        first, last, rank = first.doit(**hints), last.doit(**hints), self.rank.doit(**hints)
        if not (first.is_Integer and last.is_Integer and rank.is_Integer):
            return self
        terms = {at: term.subs(index, at).doit(**hints) for at in range(first, last + 1)}
        if all(each.is_comparable for each in terms.values()):
            winner = sorted(terms, key=lambda at: terms[at].evalf(30), reverse=self.descending)[rank]
            return sympy.Integer(winner) if self.gives_index else terms[winner]
        if self.gives_index or rank:
            return self
        return (sympy.Max if self.descending else sympy.Min)(*terms.values())

    def _eval_evalf(self, precision: int) -> sympy.Expr | None:
        return None if self.free_symbols else self.doit()._eval_evalf(precision)

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        term, (index, first, last), *rank = self.args
        is_whole_axis = first == 0 and last.is_Integer
        below = r" \leq ".join(map(printer._print, [index] if is_whole_axis else [first, index, last]))
        above = "".join(f"^{{({printer._print(each)})}}" for each in rank)
        return _raised(rf"{self.notation}_{{{below}}}{above}\left({printer._print(term)}\right)", exp)

    def _pythoncode(self, printer: Any) -> str:
        term, index, first, last, rank = map(printer._print, (self.args[0], *self.args[1], self.rank))
        indices = f"builtins.range({first}, {last} + 1)"
        items = f"{indices}, key=lambda {index}: {term}"
        if not self.gives_index:
            items = f"[{term} for {index} in {indices}]"
        return f"builtins.sorted({items}, reverse={self.descending})[{rank}]"


class Maximum(Selection):
    descending, notation = True, r"\max"


class Minimum(Selection):
    descending, notation = False, r"\min"


class ArgMax(Selection):
    descending, gives_index, notation = True, True, r"\operatorname*{argmax}"


class ArgMin(Selection):
    descending, gives_index, notation = False, True, r"\operatorname*{argmin}"


class Largest(Selection):
    nargs, descending, notation = 3, True, r"\max"


class Smallest(Selection):
    nargs, descending, notation = 3, False, r"\min"


class ArgLargest(Selection):
    nargs, descending, gives_index, notation = 3, True, True, ArgMax.notation


class ArgSmallest(Selection):
    nargs, descending, gives_index, notation = 3, False, True, ArgMin.notation


class Where(_Lambdifiable):
    """A `Piecewise` that stays where it is put: `Where((value, condition), ..., (value, True))`.

    sympy moves a `Piecewise` to the top of a `Sum` or of a condition. That takes exponential time if there
    are several, and gives wrong values if it leaves an inner `Sum` whose index it uses.
    """

    @classmethod
    def eval(cls, *pieces: sympy.Tuple) -> sympy.Expr | None:
        possible = [piece for piece in pieces if piece[1] is not sympy.false]
        return possible[0][0] if possible[0][1] is sympy.true else None

    def _eval_subs(self, old: sympy.Basic, new: sympy.Basic) -> sympy.Expr:
        """Leaves alone the values that are not chosen, since their subscripts may be out of range."""
        pieces = []
        for value, condition in self.args:
            condition = condition._subs(old, new)
            if condition is not sympy.false:
                pieces.append((value._subs(old, new), condition))
            if condition is sympy.true:
                break
        return self.func(*pieces)

    def _eval_derivative(self, variable: sympy.Basic) -> sympy.Expr:
        return self.func(*((value.diff(variable), condition) for value, condition in self.args))

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        cases = printer._print(sympy.Piecewise(*self.args, evaluate=False))
        return _raised(cases, exp) if exp else rf"\left({cases}\right)"

    def _pythoncode(self, printer: Any) -> str:
        choices = (
            f"{printer._print(value)} if {printer._print(test)} else " for value, test in self.args[:-1]
        )
        return f"({''.join(choices)}{printer._print(self.args[-1][0])})"


class Abs(sympy.Abs):
    """Of a real number. sympy takes a plain symbol for complex, and would differentiate its two parts."""

    @classmethod
    def eval(cls, value: sympy.Expr) -> sympy.Expr | None:
        return sympy.Abs(value) if value.is_number else None

    def _eval_derivative(self, variable: sympy.Basic) -> sympy.Expr:
        return sympy.sign(self.args[0]) * self.args[0].diff(variable)


class _Stepwise(_Lambdifiable):
    """A function with integer values, which is computed as Python computes it."""

    is_integer = True
    compute: ClassVar[Callable[..., int]]
    code: ClassVar[str]

    @classmethod
    def eval(cls, *args: sympy.Expr) -> sympy.Expr | None:
        if not all(each.is_comparable or each is sympy.nan for each in args):
            return None
        if cls is not IsNaN and not args[0].is_finite:
            return args[0]
        return sympy.Integer(int(cls.compute(*(int(a) if a.is_Integer else float(a) for a in args))))

    def _eval_derivative(self, variable: sympy.Basic) -> sympy.Expr:
        return sympy.S.Zero

    def _pythoncode(self, printer: Any) -> str:
        return self.code.format(*(f"({printer._print(each)})" for each in self.args))


class Trunc(_Stepwise):
    nargs, compute, code = 1, math.trunc, "builtins.int{0}"


class Round(_Stepwise):
    """Halves go to the even neighbour."""

    nargs, compute, code = 1, builtins.round, "builtins.round{0}"


class IsNaN(_Stepwise):
    """1 or 0. sympy would turn `x != x` into False."""

    nargs, compute, code = 1, math.isnan, "builtins.int({0} != {0})"


class FloorDiv(_Stepwise):
    """Of integers. `lambdify` computes `floor(i / 49)` in floats, and gets 0 at 49."""

    nargs, compute, code = 2, operator.floordiv, "({0} // {1})"

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        above, below = map(printer._print, self.args)
        return _raised(rf"\left\lfloor\frac{{{above}}}{{{below}}}\right\rfloor", exp)


class BitAnd(_Stepwise):
    nargs, compute, code = 2, operator.and_, "({0} & {1})"


class BitOr(_Stepwise):
    nargs, compute, code = 2, operator.or_, "({0} | {1})"


class BitXor(_Stepwise):
    nargs, compute, code = 2, operator.xor, "({0} ^ {1})"
