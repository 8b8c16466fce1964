"""The ends of an interval. Each is a number if that is known, and else an expression that a kernel evaluates.

Arithmetic on them computes what it can and builds IR for the rest, so one rule serves both uses.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from .. import ir
from ..ir import Expr, dtypes


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_COMPARISONS = {op: getattr(operator, op) for op in ir.COMPARISONS}
# Python's integers never wrap around, so a result that is too large shows.
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs")},
    "minimum": min,
    "maximum": max,
    "quotient": _quotient,
    "fmod": lambda a, b: a - b * _quotient(a, b),
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
}


@functools.cache
def dtype_of_ends(dtype: torch.dtype) -> torch.dtype:
    """All integers take 64 bits, in which the ends of narrower ones can pass their dtype's range."""
    return dtypes.computed_in(dtype) if dtype.is_floating_point or dtype == torch.bool else torch.int64


class End:
    """A plain number beside it takes its dtype. It is also the type of conditions on ends."""

    __slots__ = ("dtype", "value")

    def __init__(self, value: Any, dtype: torch.dtype) -> None:
        self.value, self.dtype = value, dtype

    def __repr__(self) -> str:
        return f"End({self.value}, {self.dtype})"

    def __bool__(self) -> bool:
        raise TypeError("an end may be known only at run time: use `select`, or ask whether `value is True`")

    @property
    def is_known(self) -> bool:
        return not isinstance(self.value, Expr)

    @property
    def expr(self) -> Expr:
        return ir.const(self.value, self.dtype) if self.is_known else self.value

    def apply(self, op: str, *others: End | float) -> End:
        ends = [self, *(each if isinstance(each, End) else End(each, self.dtype) for each in others)]
        values, dtype = [each.value for each in ends], torch.bool if op in _COMPARISONS else self.dtype
        if any(isinstance(each, Expr) for each in values):
            return End(ir.apply(op, *(each.expr for each in ends)), dtype)
        if op in _COMPARISONS:
            return End(_COMPARISONS[op](*values), dtype)
        if not dtype.is_floating_point:
            return End(_ON_INTEGERS[op](*values), dtype)
        name = "addcmul" if op == "add_product" else op.removeprefix("rounded_").removeprefix("fast_")
        return End(getattr(torch, name)(*(_tensor(each, dtype) for each in values)).item(), dtype)

    def cast(self, dtype: torch.dtype) -> End:
        """Rounded to the dtype, and held as its ends are."""
        held = dtype_of_ends(dtype)
        if not self.is_known:
            return End(ir.cast(ir.cast(self.value, dtype), held), held)
        if not dtype.is_floating_point:
            return End(int(self.value), held)
        source = torch.float64 if self.dtype.is_floating_point else torch.int64
        return End(_tensor(self.value, source).to(dtype).item(), held)

    def select(self, then: End, otherwise: End | float) -> End:
        other = otherwise if isinstance(otherwise, End) else End(otherwise, then.dtype)
        if self.is_known:
            return then if self.value else other
        if then.is_known and then.value is other.value:
            return then
        return End(ir.apply("where", self.value, then.expr, other.expr), then.dtype)

    def unless(self, condition: End, instead: End | float) -> End:
        return condition.select(instead if isinstance(instead, End) else End(instead, self.dtype), self)

    def min(self, other: End | float) -> End:
        return (
            self & other
            if isinstance(other, End) and self.dtype == torch.bool
            else self.apply("minimum", other)
        )

    def max(self, other: End | float) -> End:
        return (
            self | other
            if isinstance(other, End) and self.dtype == torch.bool
            else self.apply("maximum", other)
        )

    def equals(self, other: End | float) -> End:
        return self.apply("eq", other)

    def is_nan(self) -> End:
        return self.apply("ne", self) if self.dtype.is_floating_point else NO

    def __add__(self, other: End | float) -> End:
        return self.apply("add", other)

    def __sub__(self, other: End | float) -> End:
        return self.apply("sub", other)

    def __mul__(self, other: End | float) -> End:
        return self.apply("mul", other)

    def __neg__(self) -> End:
        return self.apply("neg")

    def __lt__(self, other: End | float) -> End:
        return self.apply("lt", other)

    def __le__(self, other: End | float) -> End:
        return self.apply("le", other)

    def __gt__(self, other: End | float) -> End:
        return self.apply("gt", other)

    def __ge__(self, other: End | float) -> End:
        return self.apply("ge", other)

    def __and__(self, other: End) -> End:
        if self.is_known:
            return other if self.value else self
        return other & self if other.is_known else self.apply("and", other)

    def __or__(self, other: End) -> End:
        if self.is_known:
            return self if self.value else other
        return other | self if other.is_known else self.apply("or", other)

    def __invert__(self) -> End:
        return End(not self.value if self.is_known else ~self.value, torch.bool)


YES, NO = End(True, torch.bool), End(False, torch.bool)


def _tensor(value: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")
