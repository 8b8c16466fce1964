"""Bounds on an expression over a tile, from the ranges of its variables and of its operands.

    Intervals()[i - j]                                        # numbers, over the whole of both axes
    AtRunTime({i: between(first, last), j: ...})[j <= i]      # expressions, for a kernel to evaluate

They hold in the lanes that exist, and not in those past the end of an axis.

The errors of the tensor cores are not covered.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch

from .. import ir
from ..ir import Apply, Const, Expr, Fold, Load, Param, Part, Size, Var
from ..ir.reductions import REDUCTIONS
from . import affine
from .ends import End, dtype_of_ends
from .interval_rules import Interval, everything, fitted, of_float_sum, of_op, settled

# A condition narrows the values that are up to so many ops under a branch.
NARROWED_DEPTH = 3

Facts = dict[Expr, Interval]

_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def between(low: Expr, high: Expr) -> Interval:
    """An operand's least and greatest value. As from a `min` and a `max`, they are NaN if any value is."""
    return settled(_end(low), _end(high))


def _end(value: Expr) -> End:
    held = dtype_of_ends(value.dtype)
    if not isinstance(value, Const):
        return End(ir.cast(value, held), held)
    return End(value.value, held).cast(value.dtype) if held.is_floating_point else End(value.value, held)


def number(value: float, dtype: torch.dtype) -> Interval:
    return between(ir.const(value, dtype), ir.const(value, dtype))


def in_any_strip(*roots: Expr) -> Facts:
    """To be given, where a proof must hold wherever a strip starts."""
    offsets = (x for x in ir.walk(roots) if isinstance(x, Size) and x.role == "first_row")
    return {each: everything(each.dtype)._replace(low=End(0, torch.int64)) for each in offsets}


class Intervals(dict[Expr, Interval]):
    """Finds each expression's interval when it is first asked for. It starts with those that are given.

    Any other variable covers its axis, and any other load or parameter may be anything. A size has its value
    in this plan, so the offsets of a kernel that runs in strips must be given. An operand's interval
    holds wherever the given variables are in theirs.
    """

    def __init__(self, given: Mapping[Expr, Interval] | None = None) -> None:
        super().__init__(given or {})
        self._forms = affine.Forms()
        self._tiled = {node for node in self if isinstance(node, Var)}

    def __missing__(self, root: Expr) -> Interval:
        for node in ir.walk([root], lambda node: () if node in self else self._operands(node)):
            if node not in self:
                self[node] = self._found(node)
        return self[root]

    def decided(self, condition: Expr) -> bool | None:
        low, high, _ = self[condition]
        return True if low.value is True else False if high.value is False else None

    def _operands(self, node: Expr) -> tuple[Expr, ...]:
        if isinstance(node, Part):
            return node.fold.operands
        return node.args if isinstance(node, Apply) else ()

    def _found(self, node: Expr) -> Interval:
        match node:
            case Const() | Size():
                return number(node.value, node.dtype)
            case Var():
                return Interval(End(0, torch.int64), self[ir.length(node)].high - 1)
            case Part():
                return self._of_part(node)
            case Apply():
                return self._of_cancelling(node) or self._applied(node, self)
        return everything(node.dtype)

    def _of_cancelling(self, node: Apply) -> Interval | None:
        """A term on both sides of a sum, as in i - i, is counted once. That holds even if a side wraps."""
        if node.op not in ("add", "sub") or node.dtype not in affine.INDEX_DTYPES:
            return None
        left, right = (dict(self._forms[arg].terms) for arg in node.args)
        if left.keys().isdisjoint(right):
            return None
        form = self._forms[node]
        if any(abs(each) >= 2**63 for each in (form.offset, *dict(form.terms).values())):
            return None
        total = number(form.offset, torch.int64)
        for term, factor in form.terms:
            product = of_op("mul", torch.int64, [self[term], number(factor, torch.int64)])
            total = of_op("add", torch.int64, [total, product])
        return fitted(total, node.dtype)

    def _applied(self, node: Apply, known: Mapping[Expr, Interval]) -> Interval:
        op, args, dtype = node.op, node.args, node.dtype

        def product(a: Expr, b: Expr) -> Interval:
            return of_op("square", dtype, [known[a]]) if a is b else of_op("mul", dtype, [known[a], known[b]])

        if op in ("mul", "rounded_mul"):
            return product(*args)
        if op == "add_product":
            return of_op("add", dtype, [known[args[0]], product(*args[1:])])
        if op == "if_any":
            return known[args[1]].union(number(0, dtype))
        if op in ir.COMPARISONS and args[0] is args[1]:
            is_number = Interval(~known[args[0]].nan, End(True, torch.bool))
            if op in ("lt", "gt"):
                return number(False, dtype)
            return of_op("not", dtype, [is_number]) if op == "ne" else is_number
        if op == "where" and known is self:
            return self._of_choice(node)
        return of_op(op, dtype, [known[arg] for arg in args])

    def _of_choice(self, node: Apply) -> Interval:
        condition, then, otherwise = node.args
        if division := floored_division(node):
            return of_op(division, node.dtype, [self[arg] for arg in otherwise.args])
        if (outcome := self.decided(condition)) is not None:
            return self[then if outcome else otherwise]
        branches = [
            self._assuming(self._facts(condition, holds), branch)
            for holds, branch in ((True, then), (False, otherwise))
        ]
        return of_op("where", node.dtype, [self[condition], *branches])

    def _facts(self, condition: Expr, holds: bool, depth: int = NARROWED_DEPTH) -> Facts:
        """What a condition's outcome tells of the integers that it compares.

        Floats are left out: a branch may use a product that was compared after rounding, and is fused before.
        """
        if not isinstance(condition, Apply) or depth < 0:
            return {}
        op, args = condition.op, condition.args
        if op == "not":
            return self._facts(args[0], not holds, depth - 1)
        if op in ("and", "or"):
            first, second = (self._facts(arg, holds, depth - 1) for arg in args)
            shared = [each for each in first if each in second]
            if holds == (op == "and"):
                return first | second | {x: _intersection(first[x], second[x]) for x in shared}
            return {each: first[each].union(second[each]) for each in shared}
        if op not in ir.COMPARISONS or args[0].dtype.is_floating_point:
            return {}
        op = op if holds else _OPPOSITES[op]
        left, right = args[::-1] if op in ("gt", "ge") else args
        a, b = self[left], self[right]
        if op in ("eq", "ne"):
            return dict.fromkeys(args, _intersection(a, b)) if op == "eq" else {}
        gap = int(op in ("lt", "gt"))
        return {
            left: Interval(a.low, a.high.min(b.high.max(a.low + gap) - gap)),
            right: Interval(b.low.max(a.low.min(b.high - gap) + gap), b.high),
        }

    def _assuming(self, facts: Facts, node: Expr, depth: int = NARROWED_DEPTH) -> Interval:
        if node in facts:
            return facts[node]
        if not facts or not depth or not isinstance(node, Apply):
            return self[node]
        args = {arg: self._assuming(facts, arg, depth - 1) for arg in node.args}
        is_narrowed = any(interval is not self[arg] for arg, interval in args.items())
        return self._applied(node, args) if is_narrowed else self[node]

    def _of_part(self, part: Part) -> Interval:
        fold = part.fold
        record, terms = REDUCTIONS[fold.reduction], self[fold.operands[part.position]]
        if fold.var in self._tiled:  # its terms reach beyond the tile
            return everything(part.dtype)
        if fold.reduction in ("sum", "ordered_sum"):
            return self._of_sum(fold, terms)
        if not record.extreme:
            return everything(part.dtype)
        # Each part of an extreme's state is that of one of its terms, or else the initial one.
        found = _over_all_terms(fold, terms)
        if part.position == 0 and (fold.running or fold.is_total):
            return found
        return found.union(self[record.initial(fold.operands)[part.position]])

    def _of_sum(self, fold: Fold, terms: Interval) -> Interval:
        count = self[ir.length(fold.var)]
        if not fold.is_total:  # a term that is left out counts as 0
            terms = terms.union(number(0, fold.dtype))
        if not fold.dtype.is_floating_point:
            return of_op("mul", fold.dtype, [_over_all_terms(fold, terms), count])

        def total(end: End) -> End:
            return (
                _folded("sum", fold.var, end) if _varies(end, fold.var) else end * count.high.cast(end.dtype)
            )

        return of_float_sum(terms._replace(nan=_over_all_terms(fold, terms).nan), count.high, total)


class AtRunTime(Intervals):
    """Its ends are expressions that hold no length and no Python number, so their kernel is reused.

    Sizes, parameters, the `steady` variables and loads by those alone have one value in a tile, and stand for
    themselves. Integer ends test for wrapping, and `simplify.decided` drops the tests that cannot fail.
    """

    def __init__(self, given: Mapping[Expr, Interval], steady: Collection[Var] = ()) -> None:
        super().__init__(given)
        self._steady = frozenset(steady)
        self._tiled |= self._steady

    def _found(self, node: Expr) -> Interval:
        if isinstance(node, Size | Param | Var | Load) and node.free <= self._steady:
            return between(node, node)
        return super()._found(node)


class AtAnyLength(Intervals):
    """Proves nothing that depends on whether the last of some groups is full.

    It would be true, but a kernel that rests on it is compiled once more for lengths that are multiples.
    """

    def _found(self, node: Expr) -> Interval:
        is_start = ir.is_op(node, "mul") and not ir.is_const(node.args[1], -1)
        # A reshape divides a plain position, and its groups are always full.
        is_group = ir.is_op(node, "quotient") and ir.is_op(node.args[0], "add", "sub")
        return everything(node.dtype) if is_start or is_group else super()._found(node)


def _intersection(a: Interval, b: Interval) -> Interval:
    """If they are apart it is for a branch that is not taken, and any interval will do."""
    return a.clipped(b.low, b.high)


def floored_division(choice: Apply) -> str | None:
    """Which of torch's two divisions this is the expansion of, if either."""
    condition, then, truncated = choice.args
    if not ir.is_op(truncated, "fmod", "quotient"):
        return None
    rest, divisor = ir.apply("fmod", *truncated.args), truncated.args[1]
    zero, one = ir.const(0, rest.dtype), ir.const(1, rest.dtype)
    signs_differ = ir.apply("xor", ir.apply("lt", rest, zero), ir.apply("lt", divisor, zero))
    if condition is not ir.apply("ne", rest, zero) & signs_differ:
        return None
    if truncated is rest:
        return "remainder" if then is rest + divisor else None
    return "floor_divide" if then is truncated - one else None


def _varies(end: End, over: Var) -> bool:
    return not end.is_known and over in end.value.free


def _folded(reduction: str, over: Var, end: End) -> End:
    return End(ir.reduced(reduction, over, end.value), end.dtype)


def _over_all_terms(fold: Fold, terms: Interval) -> Interval:
    """Ends may depend on a fold's variable, as a box's do on the coordinate."""

    def extreme(name: str, end: End) -> End:
        if not _varies(end, fold.var):
            return end
        is_flag = end.dtype == torch.bool
        return _folded(name, fold.var, end.cast(torch.int64)) > 0 if is_flag else _folded(name, fold.var, end)

    return Interval(*map(extreme, ("min", "max", "max"), terms))
