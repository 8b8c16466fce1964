"""Finds where a mask makes a fold's term its identity, as a condition on the row and the term.

    where(j <= i, s, -inf)  under a max       j > i
    (j <= i) * w[j, c]      under a sum       j > i  and  |w[j, c]| <= the largest float

A condition is sufficient and no more. It must hold for all values of any variable that its fold lacks.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import torch

from .. import ir
from ..ir import Apply, Const, Expr, Fold, Load, Part, Var
from ..ir.formula import SHORT_AXIS, BestGroups
from ..ir.reductions import DOTS, REDUCTIONS
from . import access, dots, finiteness

ALWAYS = ir.const(True, torch.bool)
# A mask is looked for up to so many ops under a fold.
MAX_DEPTH = 48
# The exponential of minus this is zero in any dtype and base.
UNDERFLOW = 1100
# A finite filling may be scaled by as little as this afterwards.
LEAST_SCALE = 2.0**-5

# Intervals say something of these, and little of what else mixes a row with a term, such as a hash.
_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "neg", "abs", "minimum", "maximum", "quotient", "fmod", "div", "where", "cast"}
    | {"floor", "rounded_add", "rounded_sub", *ir.COMPARISONS}
)
# Leaves room for rounding, to halves too.
_ROOM = 1 + 2.0**-7
_LOGIC = ("and", "or", "xor", "not")
# For the value that an op should give, those of its operand that do.
_PREIMAGES: dict[str, dict[float, tuple[float, ...]]] = {
    **{op: {math.inf: (math.inf,), 1: (0,)} for op in ("exp", "exp2")},
    **{op: {-math.inf: (0,), 0: (1,)} for op in ("log", "log2")},
    **{op: {0: (0,), math.inf: (math.inf,)} for op in ("sqrt", "fast_sqrt")},
    **{op: {0: (0,)} for op in ("tanh", "log1p", "expm1", "sin", "erf")},
    "abs": {0: (0,), math.inf: (math.inf, -math.inf)},
}
_SYNONYMS = {"rounded_add": "add", "rounded_sub": "sub", "rounded_mul": "mul", "fast_div": "div"}

# None where nothing is known.
Condition = Expr | None


def every(conditions: Iterable[Condition]) -> Condition:
    found: dict[Expr, None] = {}
    for condition in conditions:
        if condition is None:
            return None
        found[condition] = None
    found.pop(ALWAYS, None)
    return ir.chained("and", found) if found else ALWAYS


def some(conditions: Iterable[Condition]) -> Condition:
    found = dict.fromkeys(each for each in conditions if each is not None)
    parts = {x: {*ir.outermost([x], lambda node: not ir.is_op(node, "and"))} for x in found}
    weakest = [x for x in found if not any(other < parts[x] for other in parts.values())]
    return ALWAYS if ALWAYS in found else ir.chained("or", weakest) if found else None


def negated(condition: Expr) -> Expr:
    return condition.args[0] if ir.is_op(condition, "not") else ~condition


class Identities:
    """For folds over one variable, whose terms pair it with `rows`."""

    def __init__(self, folds: Sequence[Fold], rows: Var) -> None:
        self._folds, self._rows, self._sides = folds, rows, frozenset({rows, folds[0].var})
        nodes = ir.walk([operand for fold in folds for operand in fold.operands])
        free = frozenset().union(*(fold.free for fold in folds))
        of_rows = [load for load in access.loads_in(nodes) if rows in load.free]
        columns = {x for load in of_rows for x, step in access.strides_of(load).items() if step == 1}
        # The batch and the heads, as opposed to the columns of a table that the weights multiply.
        self.batch = frozenset().union(*(load.free for load in of_rows)) & free - self._sides - columns
        self._is_costly = any(fold.var.extent > SHORT_AXIS for fold in ir.folds_in(nodes))
        self._found: dict[tuple[Expr, float], Condition] = {}
        # For the condition that a mask leaves a term out: the mask, and its value where it keeps one.
        self._masks: dict[Expr, tuple[Expr, Const]] = {}
        self._depth = 0

    @functools.cached_property
    def condition(self) -> Condition:
        """That every fold's term is its identity."""
        found = every(map(self._of_fold, self._folds))
        return found if found is not None and self._masks.keys() & ir.walk([found]) else None

    @property
    def masks(self) -> dict[Expr, Const]:
        """Those that the condition rests on, each with its value where it keeps a term."""
        nodes = ir.walk([] if self.condition is None else [self.condition])
        return dict(self._masks[node] for node in nodes if node in self._masks)

    @property
    def is_banded(self) -> bool:
        """Whether a row may keep few terms however many there are, unlike under a triangle or a length."""
        on_pairs = [mask for mask in self.masks if self._sides <= mask.free and mask.dtype == torch.bool]
        is_two_sided = any(
            ir.is_op(x, "eq", "ne", "abs") and self._sides <= x.free for x in ir.walk(on_pairs)
        )
        return is_two_sided or len(on_pairs) > 1

    def _of_fold(self, fold: Fold) -> Condition:
        record, (first, *others) = REDUCTIONS[fold.reduction], fold.operands
        identity = record.initial(fold.operands)[0]
        if fold.running or record.is_ordered or record.improves or not isinstance(identity, Const):
            return None
        if record.rescaling:  # whose weight of zero multiplies the other operands
            sunk = self._is_below(first, -finiteness.USUAL_SCORE - UNDERFLOW)
            vanishes = some([self._is(first, -math.inf), sunk and every([sunk, self._has_usual_score(fold)])])
            return vanishes and every([vanishes, *(self._avoids(x, math.inf, -math.inf) for x in others)])
        if ir.is_op(first, "cast") and first.args[0].dtype == torch.bool and record.extreme and not others:
            return self._is(first, int("min" in record.extreme))
        if isinstance(fold.reduction, BestGroups):  # which takes the first few that are skipped anyway
            return self._is(first, identity.value) or self._is_uniform(first)
        return self._is(first, identity.value)

    def _is_uniform(self, node: Expr, depth: int = MAX_DEPTH // 4) -> Condition:
        """That it has one value, whichever of a row's terms meet the condition."""
        if self._folds[0].var not in node.free:
            return ALWAYS
        if not isinstance(node, Apply) or not depth:
            return None
        if node.op != "where":
            return every(self._is_uniform(arg, depth - 1) for arg in dict.fromkeys(node.args))
        branches = (
            (self._is_uniform(x, depth - 1), flag) for x, flag in zip(node.args[1:], (1, 0), strict=True)
        )
        return next(
            filter(None, (x and every([x, self._is(node.args[0], flag)]) for x, flag in branches)), None
        )

    def _is(self, node: Expr, value: float) -> Condition:
        if isinstance(node, Const):
            return ALWAYS if node.value == value else None
        if (node, value) not in self._found and self._depth < MAX_DEPTH:
            self._depth += 1
            self._found[node, value] = self._rule(node, value)
            self._depth -= 1
        return self._found.get((node, value))

    def _rule(self, node: Expr, value: float) -> Condition:
        if node.dtype == torch.bool:
            return self._of_flag(node, bool(value)) if value in (0, 1) else None
        if isinstance(node, Part):
            fold, extreme = node.fold, REDUCTIONS[node.fold.reduction].extreme
            passes = (extreme and not node.position) or (fold.reduction in ("sum", *DOTS) and value == 0)
            return self._is(fold.operands[0], value) if passes and fold.is_total else None
        if not isinstance(node, Apply):
            return None
        op, a, b = _SYNONYMS.get(node.op, node.op), node.args[0], node.args[-1]
        match op:
            case "where":
                then, otherwise = (self._of_branch(each, value) for each in node.args[1:])
                taken = (every([x, x and self._is(a, flag)]) for x, flag in ((then, 1), (otherwise, 0)))
                return some([*taken, every([then, otherwise])])
            case "cast":
                if value == 0 and isinstance(a, Load) and a.dtype in ir.ops.INTEGERS and self._is_mask(a):
                    return self._leaving_out(ir.apply("eq", a, 0), a, 1)
                is_kept = value in (0, 1) or (math.isinf(value) and a.dtype.is_floating_point)
                return self._is(a, value) if is_kept else None
            case "neg":
                return self._is(a, -value) if a.dtype.is_signed else None
            case "add" | "sub":
                return self._of_sum(a, -b if op == "sub" else b, value)
            case "add_product":
                return self._of_sum(a, node.args[1] * b, value)
            case "mul" if a is b and value == math.inf:
                return some([self._is(a, value), self._is(a, -value)])
            case "mul":
                return some(self._of_product(x, y, value) for x, y in ((a, b), (b, a)))
            case "div" if value == 0:
                return some(
                    [self._absorbing(a, 0, [ir.apply("div", 1, b)]), self._absorbing(b, math.inf, [a])]
                )
            case "div":
                return self._of_product(a, ir.apply("div", 1, b), value)
            case "maximum" | "minimum":
                losing = -math.inf if op == "maximum" else math.inf
                if value == -losing and not b.free and (own := self._is(a, value)):  # as under a clamp
                    return every([own, ir.apply("eq", b, b)])
                pairs = ((x, y) for x, y in ((a, b), (b, a)) if self._is(y, value))
                return some(
                    every([self._is(y, value), some([self._is(x, value), self._is(x, losing)])])
                    for x, y in pairs
                )
            case "exp" | "exp2" if value == 0:
                return some([self._is(a, -math.inf), self._is_below(a, -UNDERFLOW)])
        return some(self._is(a, each) for each in _PREIMAGES.get(op, {}).get(value, ()))

    def _of_branch(self, node: Expr, value: float) -> Condition:
        """A filling may be a tensor of one element."""
        source = _uncast(node)
        if isinstance(source, Load) and not node.free and node.dtype.is_floating_point:
            return ir.apply("eq", node, value)
        return self._is(node, value)

    def _of_sum(self, a: Expr, b: Expr, value: float) -> Condition:
        pairs = (a, b), (b, a)
        if not math.isinf(value):
            for number, other in pairs:
                if isinstance(number, ir.Param) and value in (0, 1):  # as in 1 - mask
                    own = self._is(other, value - 1)
                    return own and every([own, ir.apply("eq", number, 1)])
            return some(every([self._is(x, value), self._is(y, 0)]) for x, y in pairs)
        found = ((self._is(x, value) or self._of_input(x, value, 0), y) for x, y in pairs)
        return some(every([own, self._avoids(other, -value)]) for own, other in found if own)

    def _of_product(self, factor: Expr, other: Expr, value: float) -> Condition:
        if value == 0:
            is_on_pairs = self._sides <= factor.free
            own = self._is(factor, 0) or (self._of_input(factor, 0, 1) if is_on_pairs else None)
            return own and every(
                [own, ALWAYS if other is factor else self._avoids(other, math.inf, -math.inf)]
            )
        if not math.isinf(value) or self._sides <= other.free or ir.folds_in(ir.walk([other])):
            return None
        found = ((self._is(factor, sign * value), op) for sign, op in ((1, "gt"), (-1, "lt")))
        return some(every([own, _compared(op, other, 0)]) for own, op in found if own)

    def _absorbing(self, node: Expr, value: float, finite: Sequence[Expr]) -> Condition:
        own = self._is(node, value)
        return own and every([own, *(self._avoids(each, math.inf, -math.inf) for each in finite)])

    def _avoids(self, node: Expr, *infinities: float) -> Condition:
        if not node.dtype.is_floating_point:
            return ALWAYS
        cases = finiteness.cases(node, infinities, self._sides)
        return some(every(case) for case in cases if all(map(self._can_read, case)))

    def _of_input(self, node: Expr, value: float, kept: float) -> Condition:
        return self._leaving_out(ir.apply("eq", node, value), node, kept) if self._is_input(node) else None

    def _is_input(self, node: Expr) -> bool:
        """Floats in memory are taken for a mask only where the heads share them. They may be scaled first."""
        nodes = ir.walk([node], lambda x: x.args if ir.is_op(x, "cast", "add", "sub", "mul") else ())
        sources = [x for x in nodes if x.free and not ir.is_op(x, "cast", "add", "sub", "mul")]
        if len(sources) != 1 or not isinstance(source := sources[0], Load) or not self.batch:
            return False
        sides = self._sides & source.free
        is_shared = ir.ordered(self.batch)[-1] not in source.free
        return is_shared and bool(sides) and sides <= access.strides_of(source).keys()

    def _is_below(self, node: Expr, limit: float, depth: int = MAX_DEPTH // 4) -> Condition:
        """That a finite filling puts it at or below a negative limit."""
        if not isinstance(node, Apply) or not node.dtype.is_floating_point or not depth:
            return None

        def added(addend: Expr, other: Expr) -> Condition:
            def own(limit: float) -> Condition:
                if self._is_input(addend):
                    return self._leaving_out(ir.apply("le", addend, limit), addend, 0)
                return self._is_below(addend, limit, depth - 1)

            found = own(limit) and finiteness.ceiling(other, self._sides)
            if not found or not all(map(self._can_read, found[1])):
                return None
            return every([own(_ROOM * (limit - max(found[0], 0))), *found[1]])

        def scaled(factor: Expr, scale: Expr) -> Condition:
            if scale.free:  # as a filled triangle is multiplied by a second mask
                return (own := self._is(scale, 1)) and every([self._is_below(factor, limit, depth - 1), own])
            is_set, is_low = self._is(factor, 1), self._is_below(factor, limit / LEAST_SCALE, depth - 1)
            filled = None if isinstance(scale, Const) else every([is_set, ir.apply("le", scale, limit)])
            return some([filled, every([is_low, ir.apply("ge", scale, _ROOM * LEAST_SCALE)])])

        def branch(value: Expr) -> Condition:
            if value.free:
                return self._is_below(value, limit, depth - 1)
            is_given = any(isinstance(x, Load | ir.Param) for x in ir.walk([value]))
            return ir.apply("le", value, limit) if is_given else None

        op, a, b = _SYNONYMS.get(node.op, node.op), node.args[0], node.args[-1]
        match op:
            case "where":
                then, otherwise = map(branch, node.args[1:])
                taken = [x and every([x, self._is(a, flag)]) for x, flag in ((then, 1), (otherwise, 0))]
                pairs = (then, b), (otherwise, node.args[1])
                return some([*taken, *(x and every([x, self._is(other, -math.inf)]) for x, other in pairs)])
            case "cast":
                return self._is_below(a, _ROOM * limit, depth)
            case "add" | "sub" | "add_product":
                b = -b if op == "sub" else node.args[1] * b if op == "add_product" else b
                return some([added(a, b), added(b, a)])
            case "mul" | "div":
                return scaled(a, ir.apply("div", 1, b)) if op == "div" else some([scaled(a, b), scaled(b, a)])
        return None

    def _has_usual_score(self, fold: Fold) -> Expr:
        """That the row's shift is no filling, by its score on the diagonal or at either end."""
        over, rows = fold.var, self._rows
        last = ir.size(over.extent - 1, "last", over.dtype, over)
        # With fewer rows than terms, as against a cache, the diagonal ends in the last corner.
        diagonal = ir.apply("maximum", rows + ir.size(over.extent - rows.extent, "lag", over.dtype), 0)
        (score,) = ir.transform(fold.operands[:1], _as_plain_sum)
        scores = (ir.substitute([score], over, at)[0] for at in (diagonal, ir.const(0, over.dtype), last))
        return ir.chained("or", [ir.apply("ge", each, -finiteness.USUAL_SCORE / 2) for each in scores])

    def _of_flag(self, node: Expr, value: bool) -> Condition:
        if ir.is_op(node, "not"):
            return self._is(node.args[0], not value)
        if ir.is_op(node, "and", "or"):
            join = every if ir.is_op(node, "and") == value else some
            return join(self._is(arg, value) for arg in node.args)
        if ir.is_op(node, "where"):
            flag, then, otherwise = node.args
            return self._is((flag & then) | (negated(flag) & otherwise), value)
        if ir.is_op(node, "cast"):
            return None
        if self._is_mask(node):
            # Only tiles in which both sides have one value would be left out.
            is_thin = ir.is_op(node, "eq" if value else "ne") and all(self._sides & x.free for x in node.args)
            if is_thin:
                return None
            condition = node if value else negated(node)
            return self._leaving_out(condition, node, not value) if self._sides & node.free else condition
        return self._of_comparison(node, value) if ir.is_op(node, *ir.COMPARISONS) else None

    def _of_comparison(self, node: Expr, value: bool) -> Condition:
        """As of a distance that is infinite under a mask with a radius, or of a masked weight with zero."""
        assert isinstance(node, Apply)
        found = []
        for position, filling in itertools.product((0, 1), (0, math.inf, -math.inf)):
            masked, other = node.args[position], node.args[1 - position]
            is_simple = not self._sides <= other.free and not ir.folds_in(ir.walk([other]))
            is_possible = masked.dtype.is_floating_point or not filling
            if is_simple and is_possible and (own := self._is(masked, filling)):
                outcome = ir.apply(node.op, *((filling, other), (other, filling))[position])
                found.append(every([own, outcome if value else ~outcome]))
        return some(found)

    def _leaving_out(self, condition: Expr, mask: Expr, kept: float) -> Expr:
        self._masks[condition] = mask, ir.const(kept, mask.dtype)
        return condition

    def _is_mask(self, node: Expr) -> bool:
        """It compares positions, labels, or one float of each side. Points in space have no order to use."""
        nodes = ir.walk([node])
        if any(x.running or x.var.extent > SHORT_AXIS for x in ir.folds_in(nodes)) or not self._can_read(
            node
        ):
            return False
        on_pairs = [x for x in nodes if isinstance(x, Apply) and self._sides <= x.free]
        if not all(x.op in _ARITHMETIC or (x.op in _LOGIC and x.dtype == torch.bool) for x in on_pairs):
            return False
        floats = [x for x in access.loads_in(nodes) if x.dtype.is_floating_point]
        has_sums = bool(floats and ir.folds_in(nodes))
        return not has_sums and all(sum(side in x.free for x in floats) <= 1 for side in self._sides)

    def _can_read(self, node: Expr) -> bool:
        """A pass over pairs in memory must take far less time than the fold."""
        loads = (x for x in access.loads_in(ir.walk([node])) if self._sides <= x.free)
        return all(self.batch - x.free or (self._is_costly and x.dtype.itemsize == 1) for x in loads)


def _as_plain_sum(_: Expr, node: Expr) -> Expr:
    if isinstance(node, Fold) and node.reduction in ("sum", "ordered_sum", *DOTS) and node.is_total:
        return ir.rebound(dots.as_sum(node), node.var.in_order(ir.Order.FREE))
    return node


def _uncast(node: Expr) -> Expr:
    while ir.is_op(node, "cast") and node.args[0].dtype.is_floating_point:
        node = node.args[0]
    return node


def _compared(op: str, node: Expr, value: float) -> Condition:
    if isinstance(node, Const):
        return ALWAYS if (node.value > value if op == "gt" else node.value < value) else None
    return ir.apply(op, node, value)
