"""Reductions as records, written once in the IR for every emitter.

Tiling, splitting over the grid and two-level summation all follow from `merge`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from .. import ir
from . import Expr, combiners, dtypes
from .formula import BestGroups, Combiner

State = Sequence[Expr]
Merge = Callable[[State, State], State]
# A list of the best terms is for an axis that is shorter than this.
MAX_RANKED = 2**30


class Rescaling(NamedTuple):
    """How a shift, and sums that are scaled by it, take a whole tile of terms and rescale once."""

    # The next shift, from the last and the tile's largest exponent, and that made finite.
    raised: Callable[[Expr, Expr], Expr]
    finite: Callable[[Expr], Expr]
    # What an exponent, or an earlier shift, counts for under a shift.
    weight: Callable[[Expr, Expr], Expr]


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
    rescaling: Rescaling | None = None
    # Whether rounding error grows with each merge of floats.
    drifts: bool = False
    # The reduction that gives the first part of the state, if that is one of the values.
    extreme: str | None = None
    # Whether a scan of float32 should be computed in float64: the errors of products add up even in a tree.
    compounds: bool = False
    # If set, `merge` is `extend` and `initial` is no identity, so only a scan can use it.
    is_ordered: bool = False
    # If set, a merge is costly and seldom changes the state. This tells whether one term may.
    improves: Callable[[State, State], Expr] | None = None

    def continued(self, is_first: Expr, before: State, own: State) -> State:
        """The state after some more elements. `before` means nothing where they are the first."""
        extended = self.extend(before, own)
        return ir.selected(is_first, own, extended) if self.is_ordered else extended

    def masked(self, counts: Expr, state: State) -> list[Expr]:
        """The state of no elements where this one does not count."""
        return ir.selected(counts, state, self.initial(state))

    def joined(self, states: Sequence[State]) -> State:
        return self.merge_many(states) if self.merge_many else functools.reduce(self.extend, states)


def _summand(value: Expr) -> Expr:
    return value if value.dtype.is_floating_point else ir.cast(value, torch.int64)


def _comparable(value: Expr) -> Expr:
    return ir.cast(value, torch.int32) if value.dtype.itemsize < 4 else value


def _monoid(op: str, identity: Callable[[torch.dtype], float], widen: Callable[[Expr], Expr]) -> Reduction:
    def merge(a: State, b: State) -> State:
        return (ir.apply(op, a[0], b[0]),)

    def initial(state: State) -> State:
        return (ir.const(identity(state[0].dtype), state[0].dtype),)

    return Reduction(("acc",), lambda value, position: (widen(value),), initial, merge, merge)


def _beats(extreme: str, a: Expr, b: Expr) -> Expr:
    """NaN beats every number."""
    better = ~ir.apply("le" if extreme == "max" else "ge", a, b)
    return better & ir.apply("eq", b, b) if a.dtype.is_floating_point else better


def _position(extreme: str, start: int, merge: Merge, extend: Merge) -> Reduction:
    worst = dtypes.lowest if extreme == "max" else dtypes.highest

    def initial(state: State) -> State:
        """`start` survives only if every value is the worst possible, and then it is the answer."""
        return ir.const(worst(state[0].dtype), state[0].dtype), ir.const(start, state[1].dtype)

    fields = "best", "best_index"
    return Reduction(fields, lambda x, at: (_comparable(x), at), initial, merge, extend, extreme=extreme)


def _first_position(extreme: str) -> Reduction:
    """The lowest position wins ties."""

    def merge(a: State, b: State) -> State:
        no_worse = ~_beats(extreme, a[0], b[0])
        earlier_and_no_worse = ir.apply("lt", b[1], a[1]) & no_worse
        return ir.selected(_beats(extreme, b[0], a[0]) | earlier_and_no_worse, b, a)

    return _position(extreme, 0, merge, lambda a, b: ir.selected(_beats(extreme, b[0], a[0]), b, a))


def _in_any_order(record: Reduction) -> Reduction:
    return replace(record, extend=record.merge)


def _sole_position(extreme: str) -> Reduction:
    """The position is -1 if the best value is at several."""

    def merge(a: State, b: State) -> State:
        tie = ir.apply("eq", a[0], b[0]) & ir.apply("ne", a[1], b[1])
        kept = ir.apply("where", tie, -1, a[1])
        return ir.selected(_beats(extreme, b[0], a[0]), b, (a[0], kept))

    return _position(extreme, -1, merge, merge)


def _ordered(fields: tuple[str, ...], lift: Callable[[Expr, Expr], State], extend: Merge) -> Reduction:
    def initial(state: State) -> State:
        return [ir.const(0, each.dtype) for each in state]

    return Reduction(fields, lift, initial, extend, extend, is_ordered=True)


def _last_position(extreme: str) -> Reduction:
    """The latest position wins ties, as in torch's cummax."""
    first = _first_position(extreme)
    latest = _ordered(first.fields, first.lift, lambda a, b: ir.selected(_beats(extreme, a[0], b[0]), a, b))
    return replace(latest, extreme=extreme)


def _running_product() -> Reduction:
    """The second part tells whether some factor is not finite. See `_zero_beats_overflow`."""

    def lift(value: Expr, _: Expr) -> State:
        is_finite = ir.apply("lt", ir.apply("abs", value), math.inf)
        return value, ir.cast(~is_finite, torch.int32)

    def merge(a: State, b: State) -> State:
        return a[0] * b[0], a[1] | b[1]

    def initial(state: State) -> State:
        return ir.const(1, state[0].dtype), ir.const(0, torch.int32)

    return Reduction(("product", "is_special"), lift, initial, merge, merge, compounds=True)


def _zero_beats_overflow(state: State) -> Expr:
    """A block's product may overflow where the running product is 0 already."""
    product, is_special = state
    is_right = ir.apply("eq", product, product) | ir.apply("ne", is_special, 0)
    return ir.apply("where", is_right, product, 0)


@functools.lru_cache(maxsize=256)
def _of_combiner(combiner: Combiner) -> Reduction:
    fields = tuple(f"state_{part}" for part in range(len(combiner.outputs)))
    extend = functools.partial(combiners.combined, combiner)
    record = _ordered(fields, lambda value, position: state_of([value]), extend)
    return replace(
        record, drifts=combiners.rounds(combiner), compounds=combiners.multiplies_cheaply(combiner)
    )


def state_of(values: Sequence[Expr]) -> State:
    return list(map(_comparable, values))


def quick_exp(exponent: Expr) -> Expr:
    """In float32, by the exp2 that a GPU has an instruction for."""
    if exponent.dtype != torch.float32:
        return ir.apply("exp", exponent)
    return ir.apply("exp2", exponent * math.log2(math.e))


def made_finite(shift: Expr, larger: str = "maximum", smaller: str = "minimum") -> Expr:
    limit = torch.finfo(shift.dtype).max
    return ir.apply(smaller, ir.apply(larger, shift, -limit), limit)


# The shift may pass over a NaN, which still reaches the sums through its weight.
_RESCALING = Rescaling(
    raised=functools.partial(ir.apply, "larger"),
    finite=lambda shift: made_finite(shift, "larger", "smaller"),
    weight=lambda exponent, shift: quick_exp(exponent - shift),
)


def _merge_exponentials(states: Sequence[State]) -> State:
    """A state stands for scaled * exp(shift). Merging makes the shift finite, which settles infinities."""
    shift = made_finite(ir.chained("maximum", [state[0] for state in states]))
    terms = []
    for exponent, *sums in states:
        weight = quick_exp(ir.apply("rounded_sub", exponent, shift))
        terms.append([weight if ir.is_const(each, 1) else each * weight for each in sums])
    return shift, *(ir.chained("add", column) for column in zip(*terms, strict=True))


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
        rescaling=_RESCALING,
        drifts=True,
    )


def compensated(count: int) -> str:
    """The name of `_compensated(count)`."""
    return f"compensated_exponentials_{count}" if count else "compensated_sum"


def _compensated(count: int) -> Reduction:
    """Sums, what their roundings have lost, and the sums of their terms' sizes.

    With a count, so many follow a shift and are scaled by it. Otherwise there is one.
    """
    shifts, sums = int(count > 0), max(count, 1)

    def merge(a: State, b: State) -> State:
        shift = [made_finite(ir.apply("maximum", a[0], b[0]))] if shifts else []
        if shifts:
            a, b = (
                [
                    x if ir.is_const(x, 0) else x * quick_exp(ir.apply("rounded_sub", s[0], shift[0]))
                    for x in s[1:]
                ]
                for s in (a, b)
            )
        totals = [x + y for x, y in zip(a, b, strict=True)]
        lost = [
            (a[k] - totals[k]) + b[k] + (a[sums + k] if ir.is_const(b[sums + k], 0) else totals[sums + k])
            for k in range(sums)
        ]
        return *shift, *totals[:sums], *lost, *totals[2 * sums :]

    def initial(state: State) -> State:
        return [ir.const(-math.inf if k < shifts else 0, x.dtype) for k, x in enumerate(state)]

    fields = ("shift",) * shifts + tuple(
        f"{x}{k or ''}" for x in ("acc", "lost", "size") for k in range(sums)
    )
    return Reduction(fields, lambda value, position: (value,), initial, merge, merge)


def _finite_exponentials() -> Reduction:
    """As "sumexp", for states whose shifts are finite already. A merge then takes one exponential."""

    def merge(a: State, b: State) -> State:
        is_later = ir.apply("gt", b[0], a[0])
        (shift, kept), (lower, rescaled) = ir.selected(is_later, b, a), ir.selected(is_later, a, b)
        weight = quick_exp(ir.apply("rounded_sub", lower, shift))
        return shift, kept + rescaled * weight

    def initial(state: State) -> State:
        return ir.const(torch.finfo(state[0].dtype).min, state[0].dtype), ir.const(0, state[1].dtype)

    return replace(_exponentials("scaled"), initial=initial, merge=merge, extend=merge, merge_many=None)


def _least(fields: tuple[str, ...]) -> Reduction:
    """The least value, any position of it and, in a third field, the second least, which is NaN if any is."""

    def merge(a: State, b: State) -> State:
        state = [ir.apply("minimum", a[0], b[0]), ir.apply("where", ir.apply("lt", b[0], a[0]), b[1], a[1])]
        if len(fields) == 3:
            state.append(ir.chained("minimum", [a[2], b[2], ir.apply("maximum", a[0], b[0])]))
        return state

    def lift(value: Expr, position: Expr) -> State:
        return (value, position, ir.const(math.inf, value.dtype))[: len(fields)]

    def initial(state: State) -> State:
        return lift(ir.const(math.inf, state[0].dtype), ir.const(0, state[1].dtype))

    return Reduction(fields, lift, initial, merge, merge)


def _best_terms(kept: int, descending: bool) -> Reduction:
    """Keys and their positions in turn, best first. It takes one term at a time, in any order.

    The keys are negated if they descend. A NaN is held as an infinity, with a position beyond all others.
    """

    def initial(state: State) -> State:
        worst = ir.const(dtypes.highest(state[0].dtype), state[0].dtype)
        return [worst, ir.const(2 * MAX_RANKED - 1, state[1].dtype)] * kept

    def ascending(key: Expr) -> Expr:
        return key if not descending else -key if key.dtype.is_floating_point else ~key

    def may_precede(key: Expr, position: Expr, other: State) -> Expr:
        is_later = ir.apply("eq", key, other[0]) & ir.apply("gt", position, other[1])
        return ~(ir.apply("gt", key, other[0]) | is_later)

    def insert(a: State, b: State) -> State:
        new: State = ascending(b[0]), b[1]
        if b[0].dtype.is_floating_point:
            sign = -1 if descending else 1
            beyond = ir.const(sign * math.inf, b[0].dtype), b[1] + sign * MAX_RANKED
            new = ir.selected(ir.apply("ne", b[0], b[0]), beyond, new)
        state: list[Expr] = []
        moved: State = new
        for own in zip(a[::2], a[1::2], strict=True):
            is_before = may_precede(new[0], new[1], own)
            state += ir.selected(is_before, moved, own)
            moved = ir.selected(is_before, own, new)
        return state

    return Reduction(
        tuple(f"{noun}_{place}" for place in range(kept) for noun in ("key", "position")),
        lambda value, position: (_comparable(value), position, *initial((_comparable(value), position))[2:]),
        initial,
        insert,
        insert,
        improves=lambda a, b: may_precede(ascending(b[0]), b[1], a[-2:]),
    )


def ranked_positions(fold: ir.Fold) -> list[Expr]:
    """Those of the best terms, from that fold."""
    return [position & (MAX_RANKED - 1) for position in ir.parts(fold)[1::2]]


@functools.cache
def _best_groups(name: BestGroups) -> Reduction:
    """Keys and their groups in turn, best first, where -1 is an empty place. It takes one group at a time."""
    if name.width == 1 and not name.in_ranges:
        return _best_terms(name.kept, name.descending)

    def initial(state: State) -> State:
        worst = ir.const(-math.inf if name.descending else math.inf, state[0].dtype)
        return [worst, ir.const(-1, state[1].dtype)] * name.kept

    def lift(value: Expr, position: Expr) -> State:
        return value, ir.apply("quotient", position, name.width), *initial((value, position))[2:]

    def insert(a: State, b: State) -> State:
        state, moved = [], b[:2]
        for own in zip(a[::2], a[1::2], strict=True):
            # As in a sort, NaN is the largest value.
            is_before = _beats("max", *((b[0], own[0]) if name.descending else (own[0], b[0])))
            is_before |= ir.apply("lt", own[1], 0)
            state += ir.selected(is_before, moved, own)
            moved = ir.selected(is_before, own, b[:2])
        return state

    fields = tuple(f"{noun}_{place}" for place in range(name.kept) for noun in ("key", "group"))
    return Reduction(fields, lift, initial, insert, insert)


# Matrix products, whose terms are one operand times another. `schedule/gpu/dot.py` has the kinds.
DOTS = ("half_dot", "dot", "quick_dot")


# A logsumexp's state and a sum that it weights. In the second, weights are rounded to the table's halves.
SOFTMAX_DOTS = ("softmax_sum", "softmax_half_dot")
MAX_SOFTMAX_SUMS = 16


def softmax_sums(count: int) -> str:
    """The same with so many sums, for direct kernels."""
    return f"softmax_sums_{count}"


class _Records(dict[ir.ReductionName, Reduction]):
    def __missing__(self, name: Combiner | BestGroups) -> Reduction:
        return _best_groups(name) if isinstance(name, BestGroups) else _of_combiner(name)


REDUCTIONS = _Records({
    "sum": replace(_monoid("add", lambda dtype: 0, _summand), drifts=True),
    **dict.fromkeys(DOTS, _monoid("add", lambda dtype: 0, _summand)),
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
    # `transform/online.py` makes these.
    **dict.fromkeys(SOFTMAX_DOTS, _exponentials("scaled", "weighted")),
    **{
        softmax_sums(count): _exponentials("scaled", *(f"weighted_{k}" for k in range(count)))
        for count in range(1, MAX_SOFTMAX_SUMS + 1)
    },
    # For scans.
    "float_prod": _running_product(),
    "last_argmax": _last_position("max"),
    "last_argmin": _last_position("min"),
    # The rest are made by schedules. An ordered sum adds neighbours in a tree, whatever the layout.
    "ordered_sum": replace(_monoid("add", lambda dtype: 0, _summand), drifts=True),
    **{compensated(count): _compensated(count) for count in range(MAX_SOFTMAX_SUMS + 2)},
    "unordered_argmax": _in_any_order(_first_position("max")),
    "unordered_argmin": _in_any_order(_first_position("min")),
    "sumexp_and_error": _exponentials("scaled", "error"),
    "sumexp_of_finite": _finite_exponentials(),
    "max_of_numbers": _monoid("larger", dtypes.lowest, _comparable),
    "min_of_numbers": _monoid("smaller", dtypes.highest, _comparable),
    "quick_argmin": _least(("best", "best_index")),
    "runner_up": _least(("best", "best_index", "second")),
})  # fmt: skip


def result_of(name: ir.ReductionName) -> tuple[ir.ReductionName, Callable[[State], Expr]]:
    """The fold behind a step's reduction, and how the step's value follows from its state.

    "sumexp" is the sum of exp(value - shift), where "shift" is the largest value, made finite. In a scan its
    terms may have weights.
    """
    if isinstance(name, Combiner):
        return name._replace(part=0), operator.itemgetter(name.part)
    if name == "shift":
        return "sumexp", operator.itemgetter(0)
    return name, _zero_beats_overflow if name == "float_prod" else operator.itemgetter(-1)


def arguments_of_merge(name: ir.ReductionName, like: State) -> tuple[list[ir.Symbol], list[ir.Symbol]]:
    """Two states with these dtypes, as the parameters of a generated function."""
    fields = ["", *(f"_{field.split('_')[-1]}" for field in REDUCTIONS[name].fields[1:])]
    a, b = (
        [ir.symbol(side + field, x.dtype) for field, x in zip(fields, like, strict=True)] for side in "ab"
    )
    return a, b


def has_shift(fold: ir.Fold) -> bool:
    """Whether its first operand is the exponent of a softmax or a logsumexp."""
    return REDUCTIONS[fold.reduction].rescaling is not None


def drifts(fold: ir.Fold) -> bool:
    """Whether one running float32 accumulator would lose accuracy over a long axis."""
    return REDUCTIONS[fold.reduction].drifts and any(x.dtype == torch.float32 for x in fold.operands)


def fused(name: ir.ReductionName, states: Sequence[State]) -> State:
    """The states joined in order. Products are fused into their sum, so that no compiler has the choice."""
    (total, *_), *others = states
    if name != "sum" or not total.dtype.is_floating_point or not all(ir.is_op(x, "mul") for (x,) in others):
        return REDUCTIONS[name].joined(states)
    for (term,) in others:
        total = ir.apply("add_product", total, *term.args)
    return (total,)


def extended(fold: ir.Fold, terms: State) -> State:
    """A fold's state after one more term."""
    return fused(fold.reduction, [ir.parts(fold), terms])


def improving(folds: Sequence[ir.Fold]) -> Expr | None:
    """Whether the current term may change their states, if that is worth asking."""
    tests = [test(ir.parts(x), x.operands) for x in folds if (test := REDUCTIONS[x.reduction].improves)]
    return ir.chained("or", tests) if len(tests) == len(folds) else None


def widened(state: State) -> list[Expr]:
    return [ir.cast(each, torch.float64) if each.dtype == torch.float32 else each for each in state]


def last_of(scan: ir.Fold, at: Expr, span: ir.Span | None = None) -> list[Expr]:
    """A scan's state at one position, as sums over its variable, for a reduction that must keep its order."""
    is_last = ir.apply("eq", scan.var, at)
    return [ir.reduced("sum", scan.var, ir.apply("where", is_last, x, 0), span) for x in ir.parts(scan)]
