"""Passes from a task to a task that computes the same values more cheaply."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from .. import ir
from ..analysis import affine, loops
from ..ir import Apply, Expr, Fold, Load, Order, Part, Var, ops
from ..ir.formula import SHORT_AXIS, BestGroups
from ..ir.reductions import DOTS, REDUCTIONS, State, fused, has_shift, made_finite, quick_exp, widened
from ..ir.tasks import Task

MAX_UNROLLED_NODES = 1024


def share_winners(task: Task) -> Task:
    """Read a maximum from the fold that finds its position, when there is one."""
    replacements: dict[Expr, Expr] = {}
    for fold in task.folds():
        if (extreme := REDUCTIONS[fold.reduction].extreme) and extreme != fold.reduction:
            alone = ir.fold(extreme, fold.var, fold.operands[:1], fold.span, fold.running)
            replacements[ir.part(alone, 0)] = ir.part(fold, 0)
    return task.replacing(replacements)


def widen_compounding_scans(task: Task, fast: bool = False) -> Task:
    """In float64 a float32 scan's order does not show, so it need not run in sequence."""

    def widen(scan: Fold) -> State | None:
        if not scan.in_sequence and (fast or not REDUCTIONS[scan.reduction].compounds):
            return None
        in_sequence = scan.in_sequence and any(each.dtype == torch.float64 for each in scan.operands)
        wide = ir.fold(scan.reduction, scan.var, widened(scan.operands), scan.span, True, in_sequence)
        return [ir.cast(new, old.dtype) for new, old in zip(ir.parts(wide), scan.operands, strict=True)]

    return task.regrouped(widen)


def settle_scanned_exponents(task: Task) -> Task:
    """A scan merges each element several times, so infinities are better moved into the weights once."""

    def settle(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Fold) or not node.running or node.reduction != "sumexp":
            return node
        exponent, weight = node.operands
        shift = made_finite(exponent)
        special = ir.apply("maximum", exponent, 0)  # the exponential of an infinity or a NaN
        special = special if ir.is_const(weight, 1) else weight * special
        state = shift, ir.apply("where", ir.apply("eq", shift, exponent), weight, special)
        return ir.fold("sumexp_of_finite", node.var, state, node.span, True, node.in_sequence)

    return task.transformed(settle)


def with_shifts_first(task: Task) -> Task:
    """Where a second pass reads no memory, a sum of exponentials need not rescale as it goes."""

    def split(fold: Fold) -> State | None:
        if fold.reduction != "sumexp" or fold.var not in task.along:
            return None
        exponent = fold.operands[0]
        shift = made_finite(ir.reduced("max", fold.var, exponent))
        return shift, ir.reduced("sum", fold.var, ir.apply("exp", ir.apply("rounded_sub", exponent, shift)))

    return task.regrouped(split)


def flatten_inner_sums(task: Task) -> Task:
    """Make one sum of a pair's nested ones, as over an image, if its operands will be packed anyway."""

    def flatten(_: Expr, node: Expr) -> Expr:
        variables, term = _nest_of(node)
        length = math.prod(variable.extent for variable in variables)
        if len(variables) < 2 or not SHORT_AXIS < length < 2**24:
            return node
        sides = {variable for variable in node.free if variable.extent > SHORT_AXIS}
        reads = [x for x in ir.walk([term]) if isinstance(x, Load | Fold) and sides & x.free]
        if variables[0].order in (Order.SCORE, Order.FIXED):  # whichever way the pairs are reached
            if any(_slides(at, variables) for x in ir.walk([term]) if isinstance(x, Load) for at in x.args):
                return node
        elif not reads or not all(
            isinstance(x, Load) and {*variables} <= x.free and sides - x.free for x in reads
        ):
            return node
        return _one_sum(variables, term)

    return task.transformed(flatten)


def flatten_nested_loop(task: Task, loop: loops.Loop) -> Task:
    """Make one loop of it and the next, if all its folds are sums of sums, as over a batch and its rows."""
    nests = {fold: _nest_of(ir.part(fold, 0)) for fold in loop.folds}
    variables = nests[loop.folds[0]][0]
    is_one_nest = variables[1:] and all(own == variables for own, _ in nests.values())
    if not is_one_nest or any(x.order for x in variables) or math.prod(x.extent for x in variables) >= 2**30:
        return task
    return task.regrouped(lambda fold: [_one_sum(*nests[fold])] if fold in nests else None)


def _nest_of(term: Expr) -> tuple[list[Var], Expr]:
    variables = []
    while isinstance(term, Part) and _is_float_sum(term.fold) and term.fold.is_total:
        variables.append(term.fold.var)
        term = term.fold.operands[0]
    return variables, term


def _one_sum(variables: Sequence[Var], term: Expr) -> Expr:
    first, length = variables[0], math.prod(each.extent for each in variables)
    over = ir.var(first.level, 0, length, first.dtype, first.order)
    places: dict[Var, Expr] = {first: over}
    for variable in reversed(variables[1:]):
        rest, width = places[first], ir.size(variable.extent, "width", over.dtype, variable)
        places[variable] = ir.apply("fmod", rest, width)
        places[first] = ir.apply("quotient", rest, width)
    for variable, place in places.items():
        (term,) = ir.substitute([term], variable, place)
    return ir.reduced("sum", over, term)


def _slides(index: Expr, variables: list[Var]) -> bool:
    """Whether it reads overlapping windows."""
    steps = affine.steps(index, roughly=True) or {}
    longest = max(abs(steps.get(each, 0)) for each in variables)
    return any(abs(step) <= longest for each, step in steps.items() if each not in variables)


def unroll_short_folds(task: Task, fuse: bool = False, longest: int = SHORT_AXIS) -> Task:
    """Write out folds of a few terms, so that each term can be hoisted or packed on its own.

    With `fuse`, sums of products are spelled as fused multiply-adds. A distance then has the same bits in
    every kernel, whether or not the compiler may fuse by itself there.
    """

    def unroll(fold: Fold) -> State | None:
        if not _can_unroll(fold, longest):
            return None
        over = fold.var
        terms = [ir.substitute(fold.operands, over, ir.const(k, over.dtype)) for k in range(over.extent)]
        return fused(fold.reduction, terms) if fuse else REDUCTIONS[fold.reduction].joined(terms)

    return task.regrouped(unroll)


def _is_float_sum(node: Expr) -> bool:
    return isinstance(node, Fold) and node.reduction == "sum" and node.dtype.is_floating_point


def _can_unroll(fold: Fold, longest: int) -> bool:
    if fold.running or fold.var.extent > longest or fold.reduction in DOTS or fold.var.level == 0:
        return False
    body = ir.dependents(fold.operands, fold.var)
    has_loop = any(isinstance(node, Fold) for node in body)
    return not has_loop and len(body) * fold.var.extent <= MAX_UNROLLED_NODES


def in_any_order(task: Task) -> Task:
    def free(fold: Fold) -> State | None:
        return ir.parts(ir.rebound(fold, fold.var.in_order(Order.FREE))) if fold.var.order else None

    return task.regrouped(free)


def exact_values(task: Task) -> set[Expr]:
    """What must have the same bits in every kernel, so that `x == x.max()` holds somewhere.

    That is whatever reaches a comparison, a rounding, an index or an extreme value. A long sum ends the
    chain, unless it takes its terms in sequence or runs along a scan.
    """
    roots = list(task.values if task.is_compared else ())
    for node in task.nodes():
        if isinstance(node, Part):
            is_extreme = REDUCTIONS[node.fold.reduction].extreme and node.position == 0
            is_extreme = is_extreme or isinstance(node.fold.reduction, BestGroups)
            roots += node.fold.operands[:1] if is_extreme or node.fold.var.order else ()
        elif needs_exact_operands(node):
            roots += _deciding(node)

    def operands(node: Expr) -> tuple[Expr, ...]:
        is_scanned = isinstance(node, Fold) and loops.scans_along(node.var, [node, *node.operands])
        is_sum = _is_float_sum(node) or (isinstance(node, Fold) and node.reduction in DOTS)
        return () if is_sum and not is_scanned else node.args

    return set(ir.walk(roots, operands))


def _deciding(node: Expr) -> Sequence[Expr]:
    """A user's only constants are zeros and ones. Any other is a kink, and no scaling moves a zero."""
    constants = [x.value for x in node.args if isinstance(x, ir.Const) and x.dtype.is_floating_point]
    if not constants or 1 in constants or not ir.is_op(node, *ir.COMPARISONS):
        return node.args
    if 0 not in constants:
        return ()
    return ir.outermost(node.args, lambda x: not ir.is_op(x, "mul", "div", "neg", "sqrt"))


def pin_exponents(task: Task) -> Task:
    """Give what a softmax exponentiates the same bits in every kernel, but by the quick instructions.

    Otherwise exp(x - max(x)) would be off by the last bit of x, which for a large x is far from 1.
    """
    return pinned(task, exponents_in(task))


def exponents_in(task: Task) -> list[Expr]:
    roots = [fold.operands[0] for fold in task.folds() if has_shift(fold)]
    return [*roots, *(node.args[0] for node in task.nodes() if ir.is_op(node, "rounded_sub"))]


def pin_operands(task: Task) -> Task:
    """The same for the operands of dots, which one pass may store and another compute in a loop."""
    return pinned(task, [fold.operands[0] for fold in task.folds() if fold.reduction in DOTS])


def pinned(task: Task, roots: list[Expr]) -> Task:
    below = ir.walk(roots, lambda node: () if isinstance(node, Fold) else node.args)
    loose = set(below) - exact_values(task)

    def pin(old: Expr, node: Expr) -> Expr:
        if old not in loose or not isinstance(node, Apply) or not node.dtype.is_floating_point:
            return node
        if node.op in ("add", "sub"):
            return _without_choice_of_fusing(node)
        if node.op == "div" and not node.args[1].free:
            return node.args[0] * ir.apply("div", 1, node.args[1])
        if node.dtype != torch.float32:
            return node
        if node.op == "exp":
            return quick_exp(node.args[0])
        return ir.apply(f"fast_{node.op}", *node.args) if node.op in ("div", "sqrt") else node

    return task.transformed(pin)


def _without_choice_of_fusing(node: Apply) -> Expr:
    def signed(value: Expr) -> Expr:
        return -value if node.op == "sub" else value

    left, right = node.args
    if ir.is_op(right, "mul"):
        return ir.apply("add_product", left, signed(right.args[0]), right.args[1])
    if ir.is_op(left, "mul"):
        return ir.apply("add_product", signed(right), *left.args)
    if isinstance(left, Apply) or isinstance(right, Apply):
        return ir.apply(f"rounded_{node.op}", left, right)
    return node


def relax_loop_math(task: Task) -> Task:
    """Inside loops, use the GPU's float32 division, square root and exp2, which are good to about 2 ulp."""
    task = _with_shared_reciprocals(task)
    exact = exact_values(task)

    def relax(old: Expr, node: Expr) -> Expr:
        if not isinstance(node, Apply) or not node.dtype.is_floating_point or old in exact:
            return node
        innermost = max(node.free, key=lambda variable: variable.level, default=None)
        if innermost is None or innermost.level == 0:
            return node
        if node.dtype != torch.float32:
            is_scaling = node.op == "div" and isinstance(node.args[1], ir.Param)
            return node.args[0] * ir.apply("div", 1, node.args[1]) if is_scaling else node
        if node.op == "exp":
            return _as_exp2(node.args[0], innermost)
        if node.op == "div" and (reciprocals := _reciprocals(node.args[1])):
            return ir.chained("mul", [node.args[0], *reciprocals])
        return ir.apply(f"fast_{node.op}", *node.args) if node.op in ("div", "sqrt") else node

    return task.transformed(relax)


def _with_shared_reciprocals(task: Task) -> Task:
    """Several inverse powers of one base, as in a potential and its slope, are powers of one reciprocal."""
    exact, by_base = exact_values(task), defaultdict(list)
    for node in task.nodes():
        is_loose = node.dtype == torch.float32 and node not in exact and any(x.level for x in node.free)
        if is_loose and ir.is_op(node, "div") and ir.is_const(node.args[0], 1):
            bases = ir.outermost(node.args[1:], lambda x: not ir.is_op(x, "mul"))
            if len(bases) == 1:
                by_base[bases[0]].append(node)
    replacements = {
        node: ir.replace(node.args[1:], {base: ir.apply("div", 1, base)})[0]
        for base, powers in by_base.items()
        for node in powers
        if len(powers) > 1
    }
    return task.replacing(replacements) if replacements else task


def _reciprocals(divisor: Expr) -> list[Expr]:
    """Those of a product's two factors, as of a cosine's norms, if each has fewer variables than it does."""
    if not ir.is_op(divisor, "mul") or not all(factor.free < divisor.free for factor in divisor.args):
        return []
    factors = sorted(divisor.args, key=lambda factor: -max(variable.level for variable in factor.free))
    return [ir.apply("fast_div", 1, factor) for factor in factors]


def needs_exact_operands(node: Expr) -> bool:
    if isinstance(node, Apply):
        return not node.dtype.is_floating_point if node.op == "cast" else ops.OF_EXPRESSIONS[node.op].jumps
    return isinstance(node, Load)


def _as_exp2(exponent: Expr, loop: Var) -> Expr:
    """exp(-d / c) becomes exp2(d * scale), with the scale computed before the loop."""
    sign, factors = 1.0, []
    while isinstance(exponent, Apply):
        first, last = exponent.args[0], exponent.args[-1]
        if exponent.op == "neg":
            sign, exponent = -sign, first
        elif exponent.op in ("mul", "fast_div") and loop not in last.free:
            factors.append((exponent.op.removeprefix("fast_"), last))
            exponent = first
        elif exponent.op == "mul" and loop not in first.free:
            factors.append(("mul", first))
            exponent = last
        else:
            break
    scale: Expr = ir.const(sign * math.log2(math.e), torch.float64 if factors else torch.float32)
    for op, factor in factors:
        scale = ir.apply(op, scale, ir.cast(factor, torch.float64))
    if factors:
        # A scale that overflowed or vanished would turn a zero or an infinite d into NaN.
        scale = ir.cast(ir.apply("within_float32", scale), torch.float32)
    return ir.apply("exp2", exponent * scale)
