"""Finds the sums whose last bits matter, so that `d == d.min()` holds though each side computes its own `d`.

The bits of a sum follow from the order of its terms, which schedules choose. So a sum that reaches a
comparison, a rounding or an extreme is computed once, by a task of its own, if it is of the order of its
inputs. One over pairs takes its terms in sequence in every kernel. Which it is follows from the sum alone,
as it may be compared with the result of another formula.

A softmax is such a comparison too: its largest score must cancel against a shift from another kernel.
"""

from __future__ import annotations

from collections.abc import Hashable, Set
from typing import NamedTuple

from ..ir import COMPARISONS, Order, ops
from ..ir.formula import Formula, Step
from ..ir.reductions import REDUCTIONS, result_of

_JUMPS = {*ops.DIVISIONS, *(name for name, op in ops.OF_FORMULAS.items() if op.jumps)}
# A sum with so few elements is always stored. In sequence it would leave the device idle.
_NEGLIGIBLE = 2**16
_CLAMPS = ("clamp_min", "clamp_max", "minimum", "maximum")


class Sums(NamedTuple):
    """By their positions in the formula. Products, logsumexps and scans count as sums."""

    stored_once: set[int]
    orders: dict[int, Order]
    # The steps of any kind that must have the same bits wherever they are computed.
    compared: set[int]
    # A softmax's sums, of which some are also computed on their own.
    picked: set[int]

    def given(self, stored: Set[int]) -> Sums:
        """Scores that are computed once need no order."""
        scores = (at for at in self.picked - stored if self.orders.get(at) is not Order.FIXED)
        return self._replace(orders=self.orders | dict.fromkeys(scores, Order.SCORE))


def sums_of(formula: Formula, loops: Set[int], spare: int, harmless: Set[int] = frozenset()) -> Sums:
    """A sum of `spare` elements may be stored however small the inputs are. `harmless` steps ask no order."""
    steps, largest = formula.steps, _largest_inputs(formula)
    clamped = {frozenset(step.operands) for step in steps if step.op in _CLAMPS}
    wanted = [Order.KEPT if position in formula.outputs else Order.FREE for position in range(len(steps))]
    scanned, picked = _scores(formula)
    wanted = [Order.FIXED if position in scanned else order for position, order in enumerate(wanted)]
    room = max(largest, default=0) + 2 * spare  # for all that are stored, as they may be live at once
    compared: set[int] = set()
    once: set[Hashable] = set()
    orders: dict[Hashable, Order] = {}
    for position, step in reversed(list(enumerate(steps))):
        order = wanted[position] if step.dtype.is_floating_point else Order.FREE
        if position not in harmless and _decides(formula, step, clamped):
            order = Order.FIXED
        elif step.kind == "scatter" or step.has_ranges or (_fold_of(step) and step.reduction == "shift"):
            order = Order.FREE  # the first two are always stored, and any shift will do
        elif order is Order.KEPT and step.op == "rounded_sub":
            order = Order.FREE  # a softmax has an order of its own
        elif order and (fold := _fold_of(step)):
            is_small = step.numel <= largest[position]
            is_on_pairs = not is_small and step.numel > max(step.shape, default=1) * formula.extent(step)
            is_on_pairs &= step.kind == "reduce"
            fits = step.numel <= max(room, _NEGLIGIBLE) and (
                is_small or (step.numel <= spare and not is_on_pairs)
            )
            if fold in once or (order is Order.KEPT and not is_on_pairs):
                order = Order.FREE
            elif position in loops and fits and fold not in orders:
                once.add(fold)
                room -= step.numel
                order = Order.FREE
            else:
                orders[fold] = max(order, orders.get(fold, order))
        if order is wanted[position] is Order.FIXED:
            compared.add(position)
        for operand in step.operands:
            wanted[operand] = max(wanted[operand], order)
    folds = dict(enumerate(map(_fold_of, steps)))
    stored_once = {position for position, fold in folds.items() if fold in once}
    return Sums(stored_once, {at: orders[x] for at, x in folds.items() if x in orders}, compared, picked)


def within_pairs(formula: Formula) -> set[int]:
    """The extremes for each pair, as of MaxSim, and comparisons with them. No other formula sees them."""
    steps, data = formula.steps, formula.input_elements
    shown = set(formula.outputs)
    for position, step in reversed(list(enumerate(steps))):
        shown.update(step.operands if position in shown and step.kind in ("map", "view") else ())
    extremes: set[int] = set()
    for position, step in enumerate(steps):
        is_extreme = step.kind == "reduce" and _decides(formula, step, set()) and position not in shown
        if (is_extreme and step.numel > data) or (step.kind == "view" and step.operands[0] in extremes):
            extremes.add(position)
    return extremes | {at for at, x in enumerate(steps) if x.op == "eq" and extremes.intersection(x.operands)}


def compares_with_selection(formula: Formula) -> bool:
    """As `s >= s.topk(k).values[:, -1:]` does. A selection's values are direct sums, whatever found them."""
    selected: set[int] = set()
    for position, step in enumerate(formula.steps):
        if step.kind in ("select", "sort") or not selected.isdisjoint(step.operands):
            selected.add(position)
        sides = [each for each in step.operands if formula.steps[each].dtype.is_floating_point]
        if (
            step.op in COMPARISONS
            and len(selected.intersection(sides)) == 1
            and _decides(formula, step, set())
        ):
            return True
    return False


def scores_of_both_passes(formula: Formula) -> set[int]:
    """The steps on pairs under a softmax whose shift one pass hands to another, which may compare less."""
    steps, data = formula.steps, formula.input_elements
    scores: set[int] = set()
    for position, step in reversed(list(enumerate(steps))):
        is_given = step.kind == "reduce" and step.reduction == "shift" and position in formula.outputs
        if is_given or (step.op == "rounded_sub" and _under_views(formula, step.operands[1]).kind == "input"):
            scores.add(step.operands[0])
        elif position in scores and step.dtype.is_floating_point:
            scores.update(each for each in step.operands if steps[each].numel > data or step.kind == "map")
    return {position for position in scores if steps[position].numel > data}


def _scores(formula: Formula) -> tuple[set[int], set[int]]:
    """Among a softmax's scores, the scans, and the sums of which some are also picked on their own.

    Kernels over all the pairs agree on a plain sum. One for a few, such as the true classes, would not.
    """
    steps = formula.steps
    exponents: set[int] = set()
    # Those whose shift is subtracted, here or by a gradient.
    subtracted: set[int] = set()
    picked: set[int] = set()
    for position, step in reversed(list(enumerate(steps))):
        is_shift, is_gap = step.kind == "reduce" and step.reduction == "shift", step.op == "rounded_sub"
        if is_shift or is_gap:
            exponents.add(step.operands[0])
        if is_gap or (is_shift and position in formula.outputs):
            subtracted.add(step.operands[0])
        takes_some = step.kind in ("view", "gather") and step.numel < steps[step.operands[0]].numel
        if takes_some and position not in exponents:
            picked.add(step.operands[0])
        if step.dtype.is_floating_point and (step.kind in ("map", "view", "gather") or _is_plain_sum(step)):
            for marked in (exponents, subtracted, picked):
                marked.update(step.operands if position in marked else ())
    picked &= exponents
    sums = {at for at in picked if _is_plain_sum(steps[at])}
    return {at for at in subtracted | picked if steps[at].kind == "scan"}, sums


def _is_plain_sum(step: Step) -> bool:
    is_sum = step.kind == "reduce" and step.reduction == "sum"
    return is_sum and step.dtype.is_floating_point and len(step.operands) == 1


def _fold_of(step: Step) -> Hashable:
    """For a step that rounds as it merges, what it has in common with the other parts of its state."""
    if step.kind not in ("reduce", "scan") or not step.dtype.is_floating_point:
        return None
    name = result_of(step.reduction)[0]
    rounds = REDUCTIONS[name].drifts or name in ("prod", "float_prod")
    return (step.kind, name, step.axis, step.operands) if rounds else None


def _largest_inputs(formula: Formula) -> list[int]:
    largest: list[int] = []
    for step in formula.steps:
        below = (largest[operand] for operand in step.operands)
        largest.append(max(below, default=step.stored_elements))
    return largest


def _decides(formula: Formula, step: Step, clamped: Set[frozenset[int]]) -> bool:
    """Whether a last bit of its operands can change it by far more, or show in a later comparison."""
    if step.kind in ("reduce", "scan"):
        return REDUCTIONS[result_of(step.reduction)[0]].extreme is not None
    if step.kind != "map":
        return step.kind in ("sort", "select")
    if step.op in COMPARISONS:
        # A gradient's kinks are no reason to slow it. They lie at constants, or at the number of a clamp.
        kinds, operands = {_under_views(formula, x).kind for x in step.operands}, frozenset(step.operands)
        is_kink = "constant" in kinds or ("scalar" in kinds and operands in clamped)
        return len(operands) > 1 and not is_kink
    return step.op in _JUMPS or (step.op == "cast" and not step.dtype.is_floating_point)


def _under_views(formula: Formula, position: int) -> Step:
    """And under casts."""
    while (step := formula.steps[position]).op in ("cast", "alias") or step.kind == "view":
        position = step.operands[0]
    return step
