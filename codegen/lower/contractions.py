"""Finds a formula's large matrix products, and spells each as a dot: the sum of one operand times another.

What becomes a dot, and of which kind, follows from the product alone. So it has the same bits in a forward
and a backward pass, and a softmax's best score cancels against a shift that the other has found.

A float32 or float64 product that is compared stays a sum in sequence, unless only an extreme within each pair
sees it, as in MaxSim, or it is the score of a softmax with a gradient.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass

import torch

from ..analysis.attention import MAX_FLOAT32_WIDTH, MAX_WIDTH
from ..ir import Order, traversal
from ..ir.attributes import Coordinate, Input, Reduce
from ..ir.dtypes import HALVES, computed_in
from ..ir.formula import SHORT_AXIS, Formula, Step
from ..ir.reductions import DOTS
from . import comparisons

# Narrower products are unrolled, unless an operand is pairwise and would then be computed for each column.
MIN_SIDE, MIN_PAIRWISE_SIDE = SHORT_AXIS, 8
MIN_QUICK_SIDE = 32
# Fewer rows would leave most lanes of a CPU's attention kernel idle.
MIN_THIN_SIDE = 3
# So many columns would take two passes over the table that a dot has filled.
MIN_SIDE_AFTER_DOT = 11
MAX_FACTORS = 16
# Attention's dots pay from so many times less work on, since they save launches too.
ATTENTION_GAIN = 16
# So few multiplications for each pair take less time than its operands would to pass through memory.
MAX_UNROLLED = 100

# Counted from the last, as they broadcast.
Axes = frozenset[int]


@dataclass(frozen=True)
class Limits:
    # In multiplications. Less is done sooner than its kernels are started, on a GPU and on a CPU.
    min_work: int = 5 * 10**7
    min_cpu_work: int = 2**22
    # From here on, half the products for a float32 are worth packing its operands and checking their range.
    min_quick_work: int = 2**32


class Rewriter:
    """Copies a formula step by step, and knows along which axes each step's value changes."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.steps: list[Step] = []
        self.varying: list[Axes] = []
        self._added: dict[Step, int] = {}
        self._places: list[int] = []
        self.data_elements = formula.input_elements

    def rewritten(self) -> Formula:
        for position, step in enumerate(self.formula.steps):
            step = step._replace(operands=tuple(self._places[each] for each in step.operands))
            is_sum = isinstance(step.attr, Reduce) and step.reduction == "sum"
            self._places.append(self._append(self.of_sum(position, step) or step if is_sum else step))
        return Formula(tuple(self.steps), tuple(self._places[each] for each in self.formula.outputs))

    def of_sum(self, position: int, step: Step) -> Step | None:
        """What takes the place of the sum at that position of the old formula."""
        raise NotImplementedError

    def _append(self, step: Step) -> int:
        rank, below = len(step.shape), [self.varying[each] for each in step.operands]
        axes = {axis - rank for axis, size in enumerate(step.shape) if size > 1}
        if isinstance(step.attr, Input):
            axes = {axis for axis in axes if step.attr.strides[axis]}
        elif step.kind == "map":
            axes.intersection_update(frozenset().union(*below))
        elif step.kind == "view":
            axes &= {own - rank for source in below[0] for own, _ in step.coordinates[source].terms}
        self.steps.append(step)
        self.varying.append(frozenset(axes))
        return len(self.steps) - 1

    def add(self, step: Step) -> int:
        if step not in self._added:
            self._added[step] = self._append(step)
        return self._added[step]

    def mapped(self, op: str, *operands: int, dtype: torch.dtype | None = None) -> Step:
        shapes = [self.steps[each].shape for each in operands]
        sizes = ((x[axis] for x in shapes if -axis <= len(x)) for axis in range(-max(map(len, shapes)), 0))
        return Step("map", op, tuple(map(max, sizes)), dtype or self.steps[operands[-1]].dtype, operands)

    def apply(self, op: str, *operands: int, dtype: torch.dtype | None = None) -> int:
        return self.add(self.mapped(op, *operands, dtype=dtype))

    def product(self, factors: Sequence[int]) -> int:
        """The smallest first, so that loops hoist their product."""
        ordered = sorted(factors, key=lambda each: len(self.varying[each]))
        return functools.reduce(functools.partial(self.apply, "mul"), ordered)

    def viewed(self, source: int, shape: Sequence[int], dropped: int | None = None) -> int:
        """Broadcast to a shape, which may lack one axis, along which the source does not change."""
        own, rank = self.steps[source], len(shape) + (dropped is not None)
        places = (
            axis + rank - (dropped is not None and axis > dropped) for axis in range(-len(own.shape), 0)
        )
        coordinates = tuple(
            Coordinate(0, ((place, 1),) if axis in self.varying[source] else ())
            for axis, place in enumerate(places, -len(own.shape))
        )
        return self.add(Step("view", coordinates, tuple(shape), own.dtype, (source,)))

    def factors(self, position: int) -> list[int]:
        found, pending = list[int](), [position]
        while pending:
            if self.steps[last := pending.pop()].op == "mul" and len(found) + len(pending) < MAX_FACTORS:
                pending += self.steps[last].operands[::-1]
            else:
                found.append(last)
        return found


def elements(shape: Sequence[int], axes: Collection[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def fixed_sums(formula: Formula) -> set[int]:
    """Those over pairs that are compared, and so must have the bits that any direct kernel gives them.

    For a softmax's scores an extreme is no such reason, since their backward pass may lack it.
    """

    def fixed(harmless: Set[int]) -> set[int]:
        orders = comparisons.sums_of(formula, frozenset(), 0, harmless).orders
        return {position for position, order in orders.items() if order is Order.FIXED}

    compared = fixed(comparisons.within_pairs(formula))
    scores = compared & comparisons.scores_of_both_passes(formula)
    if not scores or comparisons.compares_with_selection(formula):
        return compared
    extremes = {at for at, step in enumerate(formula.steps) if step.kind != "map" or step.op == "eq"}
    return compared - (scores - fixed(extremes))


def _is_dot(formula: Formula, step: Step) -> bool:
    return step.kind == "reduce" and step.reduction in DOTS


def _multiplies_halves(formula: Formula, step: Step) -> bool:
    is_sum = isinstance(step.attr, Reduce) and step.reduction == "sum" and not step.operands[1:]
    terms = formula.steps[step.operands[0]] if is_sum else step
    return is_sum and terms.op == "mul" and terms.dtype in HALVES and formula.extent(step) >= SHORT_AXIS


def of_attention(
    formula: Formula, is_dot: Callable[[Formula, Step], bool] = _is_dot
) -> tuple[set[int], set[int]]:
    """The narrow dots whose results make the weights of narrow dots, and those."""
    steps = formula.steps

    def on_pairs(weights: int) -> list[int]:
        def operands(at: int) -> list[int]:
            own = () if steps[at].kind == "reduce" else steps[at].operands
            return [each for each in own if steps[each].numel >= steps[weights].numel]

        return traversal.post_order([weights], operands)

    def rank(at: int) -> tuple[bool, int]:
        return any(steps[each].op == "exp" for each in on_pairs(at)), steps[at].numel

    found: dict[int, set[int]] = {}
    for position in (at for at, step in enumerate(steps) if is_dot(formula, step)):
        terms = steps[steps[position].operands[0]]
        weights = max(terms.operands, key=rank)
        if steps[weights].numel < terms.numel <= MAX_WIDTH * steps[weights].numel:
            inner = (at for at in on_pairs(weights) if is_dot(formula, steps[at]))
            found[position] = {at for at in inner if formula.extent(steps[at]) <= MAX_WIDTH}
    scores: set[int] = set()
    for position in reversed(list(found)):  # a score's operands are features, whatever they are made of
        if position in scores:
            del found[position]
        scores |= found.get(position, set())
    return scores, {position for position, own in found.items() if own}


def small_attention(formula: Formula, min_work: int) -> set[int]:
    """Its sums of halves, which one kernel takes sooner than several even where the queries are few."""
    scores, products = of_attention(formula, _multiplies_halves)
    is_worth_it = any(
        formula.steps[at].numel * formula.extent(formula.steps[at]) >= min_work for at in scores
    )
    is_alone = scores.isdisjoint({*formula.outputs, *fixed_sums(formula)}) if is_worth_it else False
    return scores | products if is_alone else set()


def with_dots(formula: Formula, min_work: int, min_quick_work: float, takes_halves: bool) -> Formula:
    """With `takes_halves`, the operands of a product of halves are rounded, as dense torch's are."""
    return _Dots(formula, min_work, min_quick_work, takes_halves).rewritten()


def with_thin_attention(formula: Formula, min_work: int) -> Formula | None:
    """With dots of a few rows too, if that makes it nothing but the forward pass of attention."""
    if not any(step.kind == "reduce" and step.reduction == "sumexp" for step in formula.steps):
        return None
    thin = _ThinDots(formula, min_work, math.inf, takes_halves=False).rewritten()
    scores, products = of_attention(thin)
    found = {at for at, step in enumerate(thin.steps) if _is_dot(thin, step)}
    return thin if products and found == scores | products else None


class _Dots(Rewriter):
    _min_side = MIN_SIDE

    def __init__(self, formula: Formula, min_work: int, min_quick_work: float, takes_halves: bool) -> None:
        super().__init__(formula)
        self._min_work, self._min_quick_work, self._takes_halves = min_work, min_quick_work, takes_halves
        self._attention = small_attention(formula, min_work // ATTENTION_GAIN) if takes_halves else set()
        self._shared_scores = comparisons.scores_of_both_passes(formula)
        self._fixed, self._meets_direct_sums = (
            fixed_sums(formula),
            comparisons.compares_with_selection(formula),
        )

    def of_sum(self, position: int, step: Step) -> Step | None:
        terms = self.steps[step.operands[0]]
        if position in self._attention:
            halves = tuple(self._rounded(each, terms.dtype) for each in terms.operands)
            product = self.add(terms._replace(operands=halves))
            return step._replace(attr=Reduce("half_dot", step.axis), operands=(product,))
        if terms.op != "mul" or not step.dtype.is_floating_point or terms.numel < self._min_work:
            return None
        over, half = step.axis - len(terms.shape), self._half_of(terms) if self._takes_halves else None
        if position in self._fixed and (self._meets_direct_sums or not half):
            return None
        for factors in [terms.operands] * bool(half) + [self.factors(step.operands[0])]:
            if (groups := self._groups(factors, terms.shape, over, bool(half))) is None:
                continue
            sides, shortest = groups
            operands = list(map(self.product, sides))
            if half:
                name = "half_dot"
                operands = [self._rounded(each, half) for each in operands]
            else:
                is_large = terms.numel >= self._min_quick_work and shortest >= MIN_QUICK_SIDE
                is_quick = is_large and computed_in(step.dtype) == torch.float32 and not step.operands[1:]
                # The other pass may take it in an attention kernel, which has no quick dots.
                is_quick &= position not in self._shared_scores or terms.shape[over] > MAX_FLOAT32_WIDTH
                name = "quick_dot" if is_quick else "dot"
            product = self.add(terms._replace(operands=tuple(operands)))
            return step._replace(attr=Reduce(name, step.axis), operands=(product, *step.operands[1:]))
        return None

    def _groups(
        self, factors: Sequence[int], shape: Sequence[int], over: int, in_halves: bool
    ) -> tuple[list[list[int]], int] | None:
        """The factors of each operand, and the product's shortest side.

        The smaller operand takes all that it can, so that other products may share the larger.
        """
        largest = max((self.varying[each] for each in factors), key=functools.partial(elements, shape))
        other = frozenset().union(*(self.varying[x] for x in factors if not self.varying[x] <= largest))
        sides = [[x for x in factors if (self.varying[x] <= other) is own] for own in (False, True)]
        if over not in largest & other or not sides[0]:
            return None
        rows, columns = elements(shape, largest - other), elements(shape, other - largest)
        shortest, is_pairwise = min(rows, columns, shape[over]), elements(shape, largest) > self.data_elements
        if is_pairwise and math.prod(sorted([rows, columns, shape[over]])[:2]) <= MAX_UNROLLED:
            return None
        is_wide = (
            shortest >= MIN_PAIRWISE_SIDE
            if in_halves
            else shortest >= self._min_side and shape[over] > SHORT_AXIS
        )
        # A few columns on a long loop get an accumulator each.
        is_nested = is_pairwise and shortest >= MIN_PAIRWISE_SIDE
        is_wide |= is_nested and shortest >= MIN_SIDE_AFTER_DOT and any(map(self._has_dot, factors))
        if not is_wide and not (is_nested and (shape[over] <= SHORT_AXIS or self._is_per_pair(shape, over))):
            return None
        return sorted(sides, key=lambda side: factors.index(side[0])), shortest

    def _has_dot(self, position: int) -> bool:
        below = traversal.post_order([position], lambda each: self.steps[each].operands)
        return any(self.steps[x].kind == "reduce" and self.steps[x].reduction in DOTS for x in below)

    def _is_per_pair(self, shape: Sequence[int], over: int) -> bool:
        return math.prod(shape) // shape[over] > self.data_elements

    def _half_of(self, terms: Step) -> torch.dtype | None:
        """A gradient's product is one of halves if it has been narrowed to one, with no rounding."""
        if terms.dtype in HALVES:
            return terms.dtype
        wide = [self._under_views(each) for each in terms.operands]
        narrow = [self._under_views(each.operands[0]) for each in wide if each.op == "cast"]
        dtypes = {each.dtype for each in narrow}
        is_gradient = any(x.op == "alias" and self.steps[x.operands[0]].dtype != x.dtype for x in narrow)
        are_halves = len(narrow) == 2 and len(dtypes) == 1 and narrow[0].dtype in HALVES
        return narrow[0].dtype if is_gradient and are_halves else None

    def _under_views(self, position: int) -> Step:
        while (step := self.steps[position]).kind == "view":
            position = step.operands[0]
        return step

    def _rounded(self, position: int, half: torch.dtype) -> int:
        return self.apply("cast", position, dtype=half)


class _ThinDots(_Dots):
    _min_side = MIN_THIN_SIDE
