"""Reductions as records, written once in the IR for every emitter.

Tiling, splitting over the grid and two-level summation all follow from `merge`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from codegen import dtypes, ir
from codegen.ir import Expr

State = Sequence[Expr]
Merge = Callable[[State, State], State]


@dataclass(frozen=True)
class Reduction:
    # What each part of the state is called in generated code.
    fields: tuple[str, ...]
    # The state of one element, from its value and its position.
    lift: Callable[[Expr, Expr], State]
    # The state of no elements, with the dtypes of the given state.
    initial: Callable[[State], State]
    # Joins two states in either order.
    merge: Callable[[State, State], State]
    # The same, and maybe cheaper, when the second state's elements come after the first's.
    extend: Callable[[State, State], State]
    # Joins any number of states, if that is cheaper than joining them one by one.
    merge_many: Callable[[Sequence[State]], State] | None = None
    # Whether rounding error grows with each merge of floats.
    drifts: bool = False
    # The reduction that gives the first part of the state, if that is one of the values.
    extreme: str | None = None

    def joined(self, states: Sequence[State]) -> State:
        return self.merge_many(states) if self.merge_many else functools.reduce(self.extend, states)


def _summand(value: Expr) -> Expr:
    return value if value.dtype.is_floating_point else ir.cast(value, torch.int64)


def _comparable(value: Expr) -> Expr:
    return ir.cast(value, torch.int32) if value.dtype.itemsize < 4 else value


def _monoid(op: str, identity: Callable[[torch.dtype], float], widen: Callable[[Expr], Expr]) -> Reduction:
    def merge(a: State, b: State) -> State:
        return (ir.apply(op, a[0], b[0]),)

    return Reduction(
        fields=("acc",),
        lift=lambda value, position: (widen(value),),
        initial=lambda state: (ir.const(identity(state[0].dtype), state[0].dtype),),
        merge=merge,
        extend=merge,
    )


def _beats(extreme: str, a: Expr, b: Expr) -> Expr:
    """NaN beats every number."""
    better = ir.apply("not", ir.apply("le" if extreme == "max" else "ge", a, b))
    return ir.apply("and", better, ir.apply("eq", b, b)) if a.dtype.is_floating_point else better


def _select(second: Expr, a: State, b: State) -> State:
    return [ir.apply("where", second, new, old) for old, new in zip(a, b, strict=True)]


def _position(extreme: str, start: int, merge: Merge, extend: Merge) -> Reduction:
    worst = dtypes.lowest if extreme == "max" else dtypes.highest
    return Reduction(
        fields=("best", "best_index"),
        lift=lambda value, position: (_comparable(value), position),
        # `start` survives only if every value is the worst possible, and then it is the answer.
        initial=lambda state: (
            ir.const(worst(state[0].dtype), state[0].dtype),
            ir.const(start, state[1].dtype),
        ),
        merge=merge,
        extend=extend,
        extreme=extreme,
    )


def _first_position(extreme: str) -> Reduction:
    """The lowest position wins ties."""

    def merge(a: State, b: State) -> State:
        no_worse = ir.apply("not", _beats(extreme, a[0], b[0]))
        earlier_and_no_worse = ir.apply("and", ir.apply("lt", b[1], a[1]), no_worse)
        return _select(ir.apply("or", _beats(extreme, b[0], a[0]), earlier_and_no_worse), a, b)

    return _position(extreme, 0, merge, lambda a, b: _select(_beats(extreme, b[0], a[0]), a, b))


def _sole_position(extreme: str) -> Reduction:
    """The position is -1 if the best value is at several."""

    def merge(a: State, b: State) -> State:
        tie = ir.apply("and", ir.apply("eq", a[0], b[0]), ir.apply("ne", a[1], b[1]))
        kept = ir.apply("where", tie, ir.const(-1, a[1].dtype), a[1])
        return _select(_beats(extreme, b[0], a[0]), (a[0], kept), b)

    return _position(extreme, -1, merge, merge)


def quick_exp(exponent: Expr) -> Expr:
    """In float32, by the exp2 that a GPU has an instruction for."""
    if exponent.dtype != torch.float32:
        return ir.apply("exp", exponent)
    return ir.apply("exp2", ir.apply("mul", exponent, ir.const(math.log2(math.e), exponent.dtype)))


def _merge_exponentials(states: Sequence[State]) -> State:
    """A state stands for scaled * exp(shift). Merging makes the shift finite, which settles infinities."""
    dtype = states[0][0].dtype
    limit = torch.finfo(dtype).max
    shift = functools.reduce(functools.partial(ir.apply, "maximum"), [state[0] for state in states])
    shift = ir.apply("minimum", ir.apply("maximum", shift, ir.const(-limit, dtype)), ir.const(limit, dtype))
    terms = []
    for exponent, *sums in states:
        weight = quick_exp(ir.apply("rounded_sub", exponent, shift))
        terms.append([weight if ir.is_const(each, 1) else ir.apply("mul", each, weight) for each in sums])
    add = functools.partial(ir.apply, "add")
    return shift, *(functools.reduce(add, column) for column in zip(*terms, strict=True))


def _exponentials(*sums: str) -> Reduction:
    return Reduction(
        fields=("shift", *sums),
        lift=lambda value, position: (value, *[ir.const(1, value.dtype)] * len(sums)),
        initial=lambda state: (
            ir.const(-math.inf, state[0].dtype),
            *(ir.const(0, x.dtype) for x in state[1:]),
        ),
        merge=lambda a, b: _merge_exponentials([a, b]),
        extend=lambda a, b: _merge_exponentials([a, b]),
        merge_many=_merge_exponentials,
        drifts=True,
    )


def _least(fields: tuple[str, ...]) -> Reduction:
    """The least value, any position of it and, in a third field, the second least, which is NaN if any is."""

    def merge(a: State, b: State) -> State:
        state = [ir.apply("minimum", a[0], b[0]), ir.apply("where", ir.apply("lt", b[0], a[0]), b[1], a[1])]
        if len(fields) == 3:
            state.append(
                ir.apply("minimum", ir.apply("minimum", a[2], b[2]), ir.apply("maximum", a[0], b[0]))
            )
        return state

    def state_of(value: Expr, position: Expr) -> State:
        return (value, position, ir.const(math.inf, value.dtype))[: len(fields)]

    def initial(state: State) -> State:
        return state_of(ir.const(math.inf, state[0].dtype), ir.const(0, state[1].dtype))

    return Reduction(fields, state_of, initial, merge, merge)


REDUCTIONS = {
    "sum": replace(_monoid("add", lambda dtype: 0, _summand), drifts=True),
    "prod": _monoid("mul", lambda dtype: 1, _summand),
    "max": replace(_monoid("maximum", dtypes.lowest, _comparable), extreme="max"),
    "min": replace(_monoid("minimum", dtypes.highest, _comparable), extreme="min"),
    # NaN only if every value is.
    "nanmin": replace(_monoid("fmin", lambda dtype: math.nan, _comparable), extreme="nanmin"),
    "argmax": _first_position("max"),
    "argmin": _first_position("min"),
    "sole_argmax": _sole_position("max"),
    "sole_argmin": _sole_position("min"),
    "sumexp": _exponentials("scaled"),
    # The rest are made by schedules. An ordered sum adds neighbours in a tree, whatever the layout.
    "ordered_sum": replace(_monoid("add", lambda dtype: 0, _summand), drifts=True),
    "sumexp_and_error": _exponentials("scaled", "error"),
    "quick_argmin": _least(("best", "best_index")),
    "runner_up": _least(("best", "best_index", "second")),
}


def result_of(name: str) -> tuple[str, int]:
    """The fold behind a step's reduction, and the part of its state that is the step's value.

    "sumexp" is the sum of exp(value - shift), where "shift" is the largest value, made finite.
    """
    return ("sumexp", 0) if name == "shift" else (name, len(REDUCTIONS[name].fields) - 1)


def drifts(fold: ir.Fold) -> bool:
    """Whether one running float32 accumulator would lose accuracy over a long axis."""
    return REDUCTIONS[fold.reduction].drifts and fold.dtype == torch.float32
