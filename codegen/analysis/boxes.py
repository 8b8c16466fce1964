"""Bounds on a value of one row over a box of terms, in about as few instructions as the value takes.

Rounding keeps order. So the formula's own op on the ends of its operands bounds its result to the last bit,
if the kernel fuses no products, and a tie can be told from a win. That replaces the rules of
`interval_rules.py` for the commonest floats. An end here may be NaN, and then bounds nothing.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from .. import ir
from ..ir import Apply, Const, Expr, Load
from .coordinates import measured_by
from .ends import NO, End, dtype_of_ends
from .finiteness import TABLE_LEVEL
from .interval_rules import ULPS, Interval, everything, of_op, settled
from .intervals import Intervals, floored_division
from .linear import PRODUCTS, QUOTIENTS, Linear

# A value is bounded apart for each outcome of up to so many steps in it.
MAX_STEPS = 3
# A table of up to so many elements that pairs look up, as by their atoms' types, is read for its extremes.
MAX_TABLE = 256
MAX_ANGLE = {torch.float32: 1e3, torch.float64: 1e7}

_ROUNDINGS = ("round", "floor", "ceil", "trunc")
_RISING = (
    *("exp", "exp2", "expm1", "sqrt", "fast_sqrt", "tanh", "erf", "asin", "atan"),
    *("log", "log2", "log1p", "fast_log1p"),
)
_FALLING = ("erfc", "acos")
_DOMAINS = {
    **dict.fromkeys(("sqrt", "fast_sqrt", "rsqrt", "log", "log2"), (0, math.inf)),
    **dict.fromkeys(("log1p", "fast_log1p"), (-1, math.inf)),
    **dict.fromkeys(("asin", "acos"), (-1, 1)),
}
_POSITIVE = ("exp", "exp2", "fast_sqrt", "erfc", "acos")
# The general rules of these pass a NaN end on.
_UNCHANGED = ("where", "minimum", "maximum", "neg", *_ROUNDINGS)
_SUMS = ("add", "rounded_add", "sub", "rounded_sub")
_KEEPING_NAN = (
    *_SUMS,
    *PRODUCTS,
    *QUOTIENTS,
    *_RISING,
    *_UNCHANGED,
    "add_product",
    "abs",
    "fmod",
    "cast",
    "sin",
)


def spanning(low: Expr, high: Expr) -> Interval:
    """From an operand's least and greatest value, which are NaN if any value is."""
    held = dtype_of_ends(low.dtype)
    least, most = (End(x.value if isinstance(x, Const) else ir.cast(x, held), held) for x in (low, high))
    return _with_nan(least, most)


def _is_point(a: Interval) -> bool:
    return a.low.value is a.high.value


def _shows_nan(low: End, high: End) -> End:
    """A sum or a product that may be NaN has a NaN end, or reaches from one infinity to the other."""
    return (low if low.value is high.value or not low.dtype.is_floating_point else low + high).is_nan()


def _with_nan(low: End, high: End, *operands: Interval) -> Interval:
    """For a sum, a product or a quotient, whose ends show whatever its operands' ends show."""
    hidden = (x.nan for x in operands if x.nan.value is not _shows_nan(x.low, x.high).value)
    return Interval(low, high, functools.reduce(End.__or__, hidden, _shows_nan(low, high)))


def _of_sum(node: Expr, low: End, high: End, a: Interval, b: Interval) -> Interval:
    """Sizes cannot cancel, so a test of a distance's low end need not compute its high one."""

    def summands(x: Expr) -> Sequence[Expr]:
        return x.args if ir.is_op(x, "add", "rounded_add") else x.args[: ir.is_op(x, "add_product")]

    are_sizes = all(measured_by(x) or ir.is_op(x, "add", "rounded_add") for x in ir.walk([node], summands))
    return Interval(low, high, a.nan | b.nan) if are_sizes else _with_nan(low, high, a, b)


def _ends(a: Interval) -> Sequence[End]:
    return a[:1] if _is_point(a) else a[:2]


def _least(ends: Iterable[End]) -> End:
    return functools.reduce(End.min, ends)


def _most(ends: Iterable[End]) -> End:
    return functools.reduce(End.max, ends)


def _inexact(a: Interval, is_positive: bool = False) -> Interval:
    """An approximation may not keep order in its last bits."""
    error = ULPS * torch.finfo(a.low.dtype).eps
    if is_positive:
        return Interval(a.low * (1 - error), a.high * (1 + error), a.nan)
    factors = 1 - error, 1 + error
    return Interval(_least(a.low * x for x in factors), _most(a.high * x for x in factors), a.nan)


def _saturating(a: Interval) -> Interval:
    """Once a switching function has reached 1 it stays there, so that 1 minus it is zero."""
    rough = _inexact(a)
    low, high = (x.unless(own.apply("abs").equals(1), own) for x, own in zip(rough[:2], a, strict=False))
    return Interval(low, high, a.nan)


def _apart_from_zero(a: Interval) -> Interval:
    is_apart = (a.low > 0) | (a.high < 0)
    return a if _is_point(a) else _with_nan(is_apart.select(a.low, math.nan), a.high, a)


def _of_corners(op: str, a: Interval, b: Interval) -> Interval:
    corners = [x.apply(op, y) for x in _ends(a) for y in _ends(b)]
    return _with_nan(_least(corners), _most(corners), a, b)


def _of_function(op: str, a: Interval) -> Interval:
    a = _apart_from_zero(a) if op == "rsqrt" else a
    if op in _DOMAINS:  # a NaN at one end would spoil the other in the next product
        least, most = _DOMAINS[op]
        a = Interval(a.low.max(least), a.high, a.nan | (a.low < least))
        a = Interval(a.low, a.high.min(most), a.nan | (a.high > most)) if most < math.inf else a
    low, high = (end.apply(op) for end in (a[:2] if op in _RISING else a[1::-1]))
    found = Interval(low, high, a.nan)
    if op in ("tanh", "erf"):
        return _saturating(found)
    return found if op == "sqrt" else _inexact(found, op in _POSITIVE)


def _of_wave(op: str, a: Interval) -> Interval:
    """A wave is flat at its crest, so for moderate angles it does no harm to misplace that by a rounding."""
    ends = [end.apply(op) for end in a[:2]]

    def reaches(angle: float) -> End:
        first, last = (((end - angle) * (0.5 / math.pi)).apply("floor") for end in a[:2])
        return ~(first >= last) | ~(a.magnitude() < MAX_ANGLE[a.low.dtype])

    crest = math.pi / 2 * (op == "sin")
    low, high = _least(ends).unless(reaches(crest + math.pi), -1), _most(ends).unless(reaches(crest), 1)
    return _inexact(Interval(low, high, a.nan | a.is_unbounded()))


def _of_angle(y: Interval, x: Interval) -> Interval:
    """Only in the first quadrant, where a haversine lies."""
    low = y.low.apply("atan2", x.high).unless(~((y.low > 0) & (x.high >= 0)), -math.pi)
    high = y.high.apply("atan2", x.low).unless(~((y.low >= 0) & (x.low > 0)), math.pi)
    return _inexact(Interval(low, high, y.nan | x.nan))


def _below(op: str, a: Interval, b: Interval) -> Interval:
    opposite = "ge" if op == "lt" else "gt"
    return Interval(a.high.apply(op, b.low) & ~(a.nan | b.nan), ~a.low.apply(opposite, b.high))


def _compared(op: str, a: Interval, b: Interval, is_nan: End) -> Interval:
    if op in ("eq", "ne"):
        found = of_op("and", torch.bool, [_below("le", a, b), _below("le", b, a)])
    else:
        found = _below(op, a, b) if op in ("lt", "le") else _below(op.replace("g", "l"), b, a)
    found = Interval(found.low, found.high & ~is_nan)
    return of_op("not", torch.bool, [found]) if op == "ne" else found


def _outcomes(step: Interval) -> list[Interval]:
    """Of a flag or a whole number: its least value, and the others. Both are that one if it has no other."""
    low, high, nan = step
    rest = high if low.dtype == torch.bool else (low + 1).min(high)
    return [Interval(low, low, nan), Interval(rest, high, nan)]


class InBoxes(Intervals):
    """`of_terms` bounds any value of the term alone. What lacks the term stands for itself."""

    def __init__(
        self,
        forms: Linear,
        of_terms: Callable[[Expr], Interval],
        given: Mapping[Expr, Interval] | None = None,
    ) -> None:
        super().__init__(given)
        self._linear, self._of_terms, self._given = forms, of_terms, dict(given or {})

    def of_term(self, value: Expr) -> Interval:
        """A flag such as i == j may put a 1 in place of a distance, and then drop the term."""
        nodes = self._linear.on_pairs([value])
        uses = Counter(arg for node in nodes for arg in node.args)
        flags = [x for x in nodes if ir.is_op(x, "eq", "ne") and not x.args[0].dtype.is_floating_point]
        flags = [
            x for x in flags if any(uses[y] > 1 for y in nodes if y.dtype == torch.bool and x in ir.walk([y]))
        ]
        return self._by_cases(value, flags[:1], lambda found: found)

    def is_nan(self, *values: Expr) -> End:
        """Whether one of them is NaN throughout the box, as for a point that a sensor has missed."""
        forms, causes = self._linear, dict[Expr, list[Expr]]()
        for node in ir.walk(
            values, lambda x: x.args if forms.is_on_pairs(x) and isinstance(x, Apply) else ()
        ):
            if not node.dtype.is_floating_point or isinstance(node, Const):
                causes[node] = []
            elif not forms.is_on_pairs(node):
                causes[node] = [node] * bool(node.free)
            elif ir.is_op(node, "where"):
                causes[node] = [x for x in causes[node.args[1]] if x in causes[node.args[2]]]
            else:
                args = node.args if ir.is_op(node, *_KEEPING_NAN) else ()
                causes[node] = list(dict.fromkeys(x for arg in args for x in causes[arg]))
        own = dict.fromkeys(x for value in values for x in causes[value])
        sides = (
            [ir.apply("ne", x, x) for x in own if (forms.over in x.free) == side] for side in (False, True)
        )
        return functools.reduce(End.__or__, (self[ir.chained("or", x)].low for x in sides if x), NO)

    def _operands(self, node: Expr) -> tuple[Expr, ...]:
        is_opened = isinstance(node, Apply) and self._linear.is_on_pairs(node)
        return node.args if is_opened and not self._is_expanded(node) else ()

    def _is_expanded(self, node: Expr) -> bool:
        return self._linear.is_inner_product(node) and bool(self._linear.of_terms(node))

    def _found(self, node: Expr) -> Interval:
        if self._linear.over not in node.free:
            return spanning(node, node)
        if self._linear.rows not in node.free:
            return self._of_terms(node)
        if isinstance(node, Load):
            return _of_table(node)
        assert isinstance(node, Apply)
        if self._is_expanded(node):
            return self._of_inner_product(node)
        if _rest_of(node, self._linear):
            return Interval.union(*self._cases(node))
        args = [self[arg] for arg in node.args]
        if node.op == "cast" and (node.dtype.is_floating_point or node.args[0].dtype == torch.bool):
            return Interval(args[0].low.cast(node.dtype), args[0].high.cast(node.dtype), args[0].nan)
        if not args[-1].is_float:
            return super()._found(node)
        return self._of_floats(node, args)

    def _of_floats(self, node: Apply, args: Sequence[Interval]) -> Interval:
        op, a, b = node.op, args[0], args[-1]
        if op in _SUMS:
            low, high = b[:2] if op.endswith("add") else b[1::-1]
            return _of_sum(node, a.low.apply(op, low), a.high.apply(op, high), a, b)
        if op != "hypot" and measured_by(node):
            size = self._size_of(node.args[-1])
            least, most, nan = size
            if op == "add_product":
                return _of_sum(node, a.low.apply(op, least, least), a.high.apply(op, most, most), a, size)
            return size if op == "abs" else Interval(least.apply(op, least), most.apply(op, most), nan)
        if op == "add_product":
            factors = list(itertools.product(_ends(args[1]), _ends(b)))
            lows, highs = ([end.apply(op, *each) for each in factors] for end in a[:2])
            return _with_nan(_least(lows), _most(highs), *args)
        if op in PRODUCTS:
            return _of_corners(op, a, b)
        if op in QUOTIENTS:
            ratio = _of_corners(op, a, _apart_from_zero(b))
            if op == "div":
                return ratio
            return _saturating(ratio) if ir.is_const(node.args[0], 1) else _inexact(ratio)
        if op in ("sin", "cos"):
            return _of_wave(op, a)
        if op == "atan2":
            return _of_angle(a, b)
        if op in (*_RISING, *_FALLING, "rsqrt"):
            return _of_function(op, a)
        if op in ir.COMPARISONS and node.args[0] is not node.args[1]:
            return _compared(op, a, b, self.is_nan(*node.args))
        if op in _ROUNDINGS and ir.is_op(node.args[0], "div"):
            return of_op(op, node.dtype, [self._rough_ratio(*node.args[0].args)])
        if op in _UNCHANGED:
            return of_op(op, node.dtype, args)
        return self._applied(node, {arg: settled(*self[arg]) for arg in node.args})

    def _rough_ratio(self, a: Expr, b: Expr) -> Interval:
        op = "fast_div" if a.dtype == torch.float32 else "div"
        return _inexact(_of_corners(op, self[a], _apart_from_zero(self[b])))

    def _size_of(self, value: Expr) -> Interval:
        """Across a periodic box's seam a difference is near either end of its range, but not near 0."""
        forms = self._linear
        nodes = ir.walk([value], lambda x: _rest_of(x, forms) or (x.args if forms.is_on_pairs(x) else ()))
        nodes = [node for node in nodes if forms.is_on_pairs(node)]
        steps = [x for x in nodes if ir.is_op(x, *_ROUNDINGS, *ir.COMPARISONS) or _rest_of(x, forms)]
        is_difference = len(steps) <= MAX_STEPS and not any(
            measured_by(x) for x in nodes if not ir.is_op(x, "abs")
        )
        return self._by_cases(value, steps * is_difference, lambda x: of_op("abs", value.dtype, [x]))

    def _by_cases(self, value: Expr, steps: Sequence[Expr], then: Callable[[Interval], Interval]) -> Interval:
        steps = [step for step in steps if step not in self._given]
        if not steps:
            return then(self[value])
        cases = (dict(zip(steps, x, strict=True)) for x in itertools.product(*map(self._cases, steps)))
        found = (InBoxes(self._linear, self._of_terms, self._given | case)[value] for case in cases)
        return functools.reduce(Interval.union, map(then, found))

    def _cases(self, step: Expr) -> list[Interval]:
        if not (operands := _rest_of(step, self._linear)):
            return _outcomes(self[step])
        a, b = (self[each] for each in operands)
        turns = of_op(
            "floor" if ir.is_op(step, "where") else "trunc", step.dtype, [self._rough_ratio(*operands)]
        )
        slack = (a.magnitude() + b.magnitude()) * (ULPS * torch.finfo(step.dtype).eps)
        wholes = (_of_corners("mul", each, b) for each in _outcomes(turns))
        return [_with_nan(a.low - x.high - slack, a.high - x.low + slack, a, x) for x in wholes]

    def _of_inner_product(self, node: Expr) -> Interval:
        """Apart, the bounds of |y|² and of 2 x·y are far wider than a distance. Their sum is a parabola."""
        forms = self._linear
        products, curvature = forms.products_in(node), forms.curvature(node)
        of_terms = [*forms.of_terms(node), *(-curvature * each * each for each in products)]
        parts, sizes = [], []
        for summands in filter(None, (of_terms, forms.without_terms(node))):
            parts.append(self[ir.chained("add", summands)])
            sizes.append(self[ir.chained("add", [ir.apply("abs", each) for each in summands])].high)
        for operand, factor in products.items():
            box, slope, bend = self[operand], End(factor, node.dtype), End(curvature, node.dtype)
            turn = (slope * -0.5).apply("div", bend).apply("fmin", box.high).max(box.low)
            values = [at * (at * bend + slope) for at in (box.low, box.high, turn)]
            parts.append(Interval(_least(values), _most(values)))
        for factor, term in forms[node] or ():
            if term is not None and forms.rows in factor.free:
                sizes.append(self[term].magnitude() * End(ir.apply("abs", factor), node.dtype))
        # For the formula's own roundings. It is infinite wherever a sum of the formula may overflow.
        slack = functools.reduce(End.__add__, sizes) * 2 * (ULPS / 2 * torch.finfo(node.dtype).eps)
        low, high = (functools.reduce(End.__add__, (part[k] for part in parts)) for k in (0, 1))
        return _with_nan(low - slack, high + slack)


def _rest_of(node: Expr, forms: Linear) -> tuple[Expr, ...]:
    """The operands of a float's `%` or `fmod`, if the divisor lacks the term."""
    is_floored = isinstance(node, Apply) and node.op == "where" and floored_division(node) == "remainder"
    rest = node.args[2] if is_floored else node
    is_rest = ir.is_op(rest, "fmod") and rest.dtype.is_floating_point and forms.over not in rest.args[1].free
    return rest.args[:2] if is_rest else ()


def _of_table(load: Load) -> Interval:
    shape, dtype = load.buffer.shape, load.args[0].dtype
    if math.prod(shape) > MAX_TABLE or load.dtype.itemsize < 4:
        return everything(load.dtype)
    index = [ir.var(TABLE_LEVEL + axis, 0, length, dtype) for axis, length in enumerate(shape)]

    def extreme(name: str) -> Expr:
        element: Expr = ir.load(load.buffer, index)
        return functools.reduce(lambda inner, over: ir.reduced(name, over, inner), index[::-1], element)

    return spanning(extreme("min"), extreme("max"))
