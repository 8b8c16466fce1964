"""Elementwise operations in both directions: an op as a sympy expression, and a sympy function as nodes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from sympy.codegen import cfunctions

from lazyops._codegen.vocabulary import COMPARISONS, ops, traversal
from lazyops._frontends.symbolic import functions
from lazyops._graph import Node, elementwise, leaves
from lazyops._graph.elementwise import Operand, cast, truth
from lazyops._graph.expression import IN_SYMPY, Expression

_FUNCTIONS = {
    **{op: own for op in ops.OF_FORMULAS if isinstance(own := getattr(sympy, op, None), sympy.FunctionClass)},
    "abs": functions.Abs,
    "ceil": sympy.ceiling,
    "trunc": functions.Trunc,
    "round": functions.Round,
    "remainder": sympy.Mod,
    "floor_divide": functions.FloorDiv,
    "maximum": sympy.Max,
    "minimum": sympy.Min,
    "and": functions.BitAnd,
    "or": functions.BitOr,
    "xor": functions.BitXor,
    **{op: getattr(sympy, op.title()) for op in COMPARISONS},
}
_LOGIC = {"and": sympy.And, "or": sympy.Or, "xor": sympy.Xor, "not": sympy.Not}
_LOGIC_OF_ARITHMETIC = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
# A longer integer is a float, so that repeated powers cannot take all the memory.
_EXACT_BITS = 64

# Writing. A bool is a condition, or a number that is 0 or 1, and each user converts it to what it needs.


def number(value: float) -> sympy.Expr:
    is_whole = isinstance(value, int) or (value.is_integer() and abs(value) < 1e15)
    return sympy.Integer(int(value)) if is_whole else sympy.Float(value)


def as_number(value: sympy.Basic) -> sympy.Expr:
    return value if isinstance(value, sympy.Expr) else piecewise((1, value), (0, sympy.true))


def as_condition(value: sympy.Basic) -> sympy.Basic:
    return written("ne", value, sympy.S.Zero) if isinstance(value, sympy.Expr) else value


def piecewise(*pieces: tuple[Any, sympy.Basic]) -> sympy.Expr:
    return sympy.Piecewise(*((value, pinned(test)) for value, test in pieces), evaluate=False)


def pinned(expr: sympy.Basic) -> sympy.Basic:
    """With no `Piecewise` that sympy could move. See `Where`."""
    changed: dict[sympy.Basic, sympy.Basic] = {}
    for part in traversal.post_order([expr], operator.attrgetter("args")):
        args = [changed.get(each, each) for each in part.args]
        if isinstance(part, sympy.Piecewise):
            changed[part] = functions.Where(*(piece.args for piece in args))
        elif any(each in changed for each in part.args):
            as_written = {"evaluate": False} if isinstance(part, sympy.Function | sympy.Rel) else {}
            changed[part] = part.func(*args, **as_written)
    return changed.get(expr, expr)


def _power(base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr:
    if exponent.is_Float and float(exponent) % 1 == 0.5:
        exponent = sympy.Rational(exponent)
    factor, rest = base.as_coeff_Mul(rational=True)
    if exponent.is_Rational and (max(abs(factor.p), factor.q).bit_length() - 1) * abs(exponent) > _EXACT_BITS:
        base = sympy.Float(factor) * rest
    return sympy.oo if base == 0 and exponent.is_negative else base**exponent


def _divided(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    return a * sympy.oo if b == 0 else a / b


def written(op: str, *operands: sympy.Expr) -> sympy.Basic:
    if op in IN_SYMPY:
        return sympy.sympify(IN_SYMPY[op], dict(zip("xy", operands, strict=False)))
    if op in _COMPOSITIONS:
        return _COMPOSITIONS[op](*operands)
    function = _FUNCTIONS.get(op) or sympy.Function(op)
    is_relation = issubclass(function, sympy.Rel)
    if sympy.nan in operands:
        return sympy.sympify(op == "ne") if is_relation else sympy.nan
    if not all(each.is_Number for each in operands):
        # Left as the user wrote it. sympy's simplifications can take exponential time in the depth.
        value = function(*operands, evaluate=False)
        return value.reversed if is_relation and operands[0].is_Number else value
    if operands[-1] == 0 and op in ("log", "remainder", "floor_divide"):
        return -sympy.oo if op == "log" else sympy.nan
    return function(*operands)


_COMPOSITIONS: dict[str, Callable[..., sympy.Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rounded_sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _divided,
    "pow": _power,
    "norm_root": sympy.sqrt,
    "rsqrt": lambda x: _power(x, -sympy.S.Half),
    "exp2": lambda x: _power(sympy.Integer(2), x),
    "expm1": lambda x: written("exp", x) - 1,
    "log_scaled": functools.partial(written, "log"),
    "log2": lambda x: written("log", x) / sympy.log(2),
    "log10": lambda x: written("log", x) / sympy.log(10),
    "log1p": lambda x: written("log", 1 + x),
    "logaddexp": lambda a, b: written("log", written("exp", a) + written("exp", b)),
    "xlogy": lambda a, b: piecewise((a * written("log", b), as_condition(a)), (0, sympy.true)),
    "sigmoid": lambda x: 1 / (1 + written("exp", -x)),
    # sympy's loggamma is complex below zero.
    "lgamma": lambda x: written("log", written("abs", sympy.gamma(x, evaluate=x.is_Number))),
    "relu": lambda x: written("maximum", x, sympy.S.Zero),
    "clamp_min": functools.partial(written, "maximum"),
    "clamp_max": functools.partial(written, "minimum"),
    "copysign": lambda a, b: written("abs", a) * (1 - 2 * as_number(written("lt", b, sympy.S.Zero))),
    "quotient": lambda a, b: written("trunc", _divided(a, b)),
    "fmod": lambda a, b: a - b * written("quotient", a, b),
    "not": lambda x: -x - 1,
    "bitwise_left_shift": lambda a, b: a * written("exp2", b),
    "bitwise_right_shift": lambda a, b: written("floor_divide", a, written("exp2", b)),
}


def written_map(node: Node, operands: Sequence[sympy.Basic]) -> sympy.Basic:
    """Numbers are exact here: nothing rounds to a narrower float, and no integer overflows."""
    op, source, first = node.op, node.operands[0], operands[0]
    if op == "cast" and node.dtype is torch.bool:
        return as_condition(first)
    if op == "cast" and source.dtype.is_floating_point and not node.dtype.is_floating_point:
        return written("trunc", first)
    if op in ("cast", "alias", "detach"):
        return as_number(first) if op == "cast" else first
    if op == "where":
        return piecewise((as_number(operands[1]), as_condition(first)), (as_number(operands[2]), sympy.true))
    if op in ("eq", "ne") and source is node.operands[1] and source.dtype.is_floating_point:
        return written(op, functions.IsNaN(first), sympy.S.Zero)
    if source.dtype is torch.bool and (logic := _LOGIC.get(_LOGIC_OF_ARITHMETIC.get(op, op))):
        return logic(*map(as_condition, operands))
    if op == "floor_divide" and node.dtype.is_floating_point:
        return written("floor", _divided(*operands))
    if op == "not" and node.dtype is torch.uint8:
        return 255 - first
    value = written(op, *map(as_number, operands))
    if all(each.is_Number for each in operands) and isinstance(value, sympy.Expr) and not value.is_Rational:
        # A float, as in the kernel, where sympy would go on with complex or astronomical numbers.
        return number(float(value)) if value.is_comparable else sympy.nan
    return value


# Reading.


def _gamma(x: Any) -> Any:
    size = x.lgamma().exp()
    signed = (-size).where((x < 0) & (x.floor() % 2 == 1), size)
    return signed.masked_fill((x < 0) & (x == x.floor()), math.nan)


def _sinc(x: Any) -> Any:
    """The parabola gives the right slopes at 0."""
    safe = x.where(x != 0, 1)
    return (safe.sin() / safe).where(x != 0, 1 - x**2 / 6)


_OPS = {
    **{function: op for op, function in _FUNCTIONS.items()},
    **{getattr(cfunctions, name): name for name in ("exp2", "expm1", "log2", "log10", "log1p", "hypot")},
    sympy.Abs: "abs",
    sympy.KroneckerDelta: "eq",
    cfunctions.Sqrt: "sqrt",
}
_CONNECTIVES: dict[type, Callable[..., Any]] = {
    sympy.And: lambda *tests: functools.reduce(operator.and_, tests),
    sympy.Or: lambda *tests: functools.reduce(operator.or_, tests),
    sympy.Xor: lambda *tests: functools.reduce(operator.xor, tests),
    sympy.Not: operator.invert,
    sympy.Implies: lambda premise, conclusion: ~premise | conclusion,
    sympy.Equivalent: lambda first, *rest: functools.reduce(operator.and_, (first == each for each in rest)),
    sympy.ITE: lambda test, chosen, other: chosen.where(test, other),
}
_OF_FLOATS: dict[type, Callable[..., Any]] = {
    sympy.sec: lambda x: 1 / x.cos(),
    sympy.csc: lambda x: 1 / x.sin(),
    sympy.cot: lambda x: 1 / x.tan(),
    sympy.sech: lambda x: 1 / x.cosh(),
    sympy.csch: lambda x: 1 / x.sinh(),
    sympy.coth: lambda x: 1 / x.tanh(),
    sympy.asec: lambda x: (1 / x).acos(),
    sympy.acsc: lambda x: (1 / x).asin(),
    sympy.acot: lambda x: (1 / x).atan(),
    sympy.asech: lambda x: (1 / x).acosh(),
    sympy.acsch: lambda x: (1 / x).asinh(),
    sympy.acoth: lambda x: (1 / x).atanh(),
    sympy.sinc: _sinc,
    sympy.gamma: _gamma,
    sympy.factorial: lambda x: _gamma(x + 1),
    sympy.loggamma: lambda x: x.lgamma().masked_fill(x < 0, math.nan),
    sympy.frac: lambda x: x - x.floor(),
    sympy.Heaviside: lambda x, middle: (
        (x > 0).to(x.dtype).where(x != 0, middle).masked_fill(x != x, math.nan)
    ),
    functions.IsNaN: lambda x: x.isnan().long(),
    # sympy brings these in by itself, for symbols that are not declared real.
    sympy.re: lambda x: x,
    sympy.conjugate: lambda x: x,
    sympy.im: lambda x: Expression._wrap(leaves.filled(x.shape, 0, x.dtype, x._node.device)),
}
READABLE = frozenset({*_OPS, *_CONNECTIVES, *_OF_FLOATS})


def is_float(value: Operand) -> bool:
    return value.dtype.is_floating_point if isinstance(value, Node) else isinstance(value, float)


def counted(value: Operand) -> Operand:
    """In sympy's arithmetic True + True is 2."""
    if isinstance(value, Node):
        return cast(value, torch.int64) if value.dtype is torch.bool else value
    return int(value) if isinstance(value, bool) else value


class Arithmetic:
    """Builds nodes as torch would, except that integers and numbers become floats of the formula's dtype."""

    def __init__(self, float_dtype: torch.dtype) -> None:
        self.float_dtype = float_dtype

    def floating(self, value: Operand) -> Node:
        if isinstance(value, Node):
            return value if is_float(value) else cast(value, self.float_dtype)
        return leaves.scalar(value, self.float_dtype)

    def _promoted(self, operands: Sequence[Operand], to_float: bool) -> Sequence[Operand]:
        floats = [each for each in operands if is_float(each)]
        if (to_float or floats) and not any(isinstance(each, Node) for each in floats):
            return [self.floating(each) for each in operands]
        return operands

    def apply(self, op: str, *operands: Operand) -> Node:
        numbers = [counted(each) for each in operands]
        return elementwise.apply(op, *self._promoted(numbers, op in elementwise.TO_FLOAT))

    def folded(self, op: str, operands: Sequence[Operand]) -> Operand:
        return functools.reduce(functools.partial(self.apply, op), operands)

    def where(self, condition: Operand, chosen: Operand, other: Operand) -> Node:
        return elementwise.where(truth(condition), *self._promoted([chosen, other], False))

    def power(self, base: Operand, exponent: Operand) -> Node:
        if not isinstance(exponent, Node) and abs(exponent) == 0.5:
            return self.apply("sqrt" if exponent.real > 0 else "rsqrt", base)
        stays_whole = isinstance(exponent, int) and exponent >= 0
        if isinstance(base, Node) and not isinstance(exponent, Node):
            return elementwise.power(counted(base) if stays_whole else self.floating(base), exponent)
        return elementwise.power(*self._promoted([base, exponent], not stays_whole))

    def call(self, function: type, operands: Sequence[Operand]) -> Operand:
        if function in _CONNECTIVES:
            return _CONNECTIVES[function](*(Expression._wrap(truth(each)) for each in operands))._node
        if function in _OF_FLOATS:
            first, *rest = operands
            others = (Expression._wrap(each) if isinstance(each, Node) else each for each in rest)
            return _OF_FLOATS[function](Expression._wrap(self.floating(first)), *others)._node
        if function is sympy.log and len(operands) == 2:
            return self.apply("div", *(self.apply("log", each) for each in operands))
        if function in (sympy.Max, sympy.Min):
            return self.folded(_OPS[function], operands)
        if function is sympy.KroneckerDelta:
            return counted(self.apply("eq", *operands[:2]))
        return self.apply(_OPS[function], *operands)
