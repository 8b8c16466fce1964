"""Reductions as records, written once in the IR for every emitter.

Tiling, splitting over the grid and two-level summation all follow from `merge`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from codegen import dtypes, ir
from codegen.ir import Expr

State = Sequence[Expr]


@dataclass(frozen=True)
class Reduction:
    # The state of one element, from its value and its position.
    lift: Callable[[Expr, Expr], State]
    # The state of no elements, with the dtypes of the given state.
    initial: Callable[[State], State]
    # Joins two states in either order.
    merge: Callable[[State, State], State]
    # The same, and maybe cheaper, when the second state's elements come after the first's.
    extend: Callable[[State, State], State]
    finish: Callable[[State], Expr]
    # Whether rounding error grows with each merge of floats.
    drifts: bool = False


def _summand(value: Expr) -> Expr:
    return value if value.dtype.is_floating_point else ir.cast(value, torch.int64)


def _comparable(value: Expr) -> Expr:
    return ir.cast(value, torch.int32) if value.dtype.itemsize < 4 else value


def _monoid(
    op: str, identity: Callable[[torch.dtype], float], widen: Callable[[Expr], Expr], drifts: bool = False
) -> Reduction:
    def merge(a: State, b: State) -> State:
        return (ir.apply(op, a[0], b[0]),)

    return Reduction(
        lift=lambda value, position: (widen(value),),
        initial=lambda state: (ir.const(identity(state[0].dtype), state[0].dtype),),
        merge=merge,
        extend=merge,
        finish=lambda state: state[0],
        drifts=drifts,
    )


def _position_of_best(no_better: str, worst: Callable[[torch.dtype], float]) -> Reduction:
    """NaN beats every number, and the lowest position wins ties."""

    def beats(a: Expr, b: Expr) -> Expr:
        better = ir.apply("not", ir.apply(no_better, a, b))
        return ir.apply("and", better, ir.apply("eq", b, b)) if a.dtype.is_floating_point else better

    def select(second: Expr, a: State, b: State) -> State:
        return [ir.apply("where", second, new, old) for old, new in zip(a, b, strict=True)]

    def merge(a: State, b: State) -> State:
        earlier_and_no_worse = ir.apply("and", ir.apply("lt", b[1], a[1]), ir.apply("not", beats(a[0], b[0])))
        return select(ir.apply("or", beats(b[0], a[0]), earlier_and_no_worse), a, b)

    return Reduction(
        lift=lambda value, position: (_comparable(value), position),
        # Position 0 survives only if every value is the worst possible, and then it is the answer.
        initial=lambda state: (ir.const(worst(state[0].dtype), state[0].dtype), ir.const(0, state[1].dtype)),
        merge=merge,
        extend=lambda a, b: select(beats(b[0], a[0]), a, b),
        finish=lambda state: state[1],
    )


REDUCTIONS = {
    "sum": _monoid("add", lambda dtype: 0, _summand, drifts=True),
    "max": _monoid("maximum", dtypes.lowest, _comparable),
    "min": _monoid("minimum", dtypes.highest, _comparable),
    "argmax": _position_of_best("le", dtypes.lowest),
    "argmin": _position_of_best("ge", dtypes.highest),
}


def drifts(fold: ir.Fold) -> bool:
    """Whether one running float32 accumulator would lose accuracy over a long axis."""
    return REDUCTIONS[fold.reduction].drifts and fold.dtype == torch.float32
