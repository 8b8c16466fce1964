"""Drops the test for NaN from a product's max or min, which is half its work, where the operands allow.

The kernel has both loops. A pass over the operands, which are far fewer than the terms, says which one runs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from ... import ir
from ...analysis.loops import Loop
from ...ir import Expr, Fold, Var
from ...ir.kernels import CpuKernel
from ...ir.tasks import Task, dense_buffer
from .. import products

# A few sums and two products of numbers below this cannot overflow, and so cannot give NaN.
LIMIT = 1e9
MAX_OPS, MAX_PRODUCTS = 4, 2
_SAFE = ("add", "sub", "mul", "neg", "abs", "minimum", "maximum")


class RangeCheck(NamedTuple):
    tasks: list[Task]
    passes: Expr
    over: Var


def range_check(loop: Loop) -> RangeCheck | None:
    """For the loop of a product."""
    if not all(fold.reduction in ("max", "min") and fold.dtype.is_floating_point for fold in loop.folds):
        return None
    pairs = frozenset().union(*(term.free for term in loop.operands))

    def is_on_pairs(node: Expr) -> bool:
        return node.free == pairs and ir.is_op(node, *_SAFE)

    ops = list(filter(is_on_pairs, ir.walk(loop.operands, lambda x: x.args if is_on_pairs(x) else ())))
    leaves = ir.outermost(loop.operands, lambda node: not is_on_pairs(node))
    if len(ops) > MAX_OPS or sum(ir.is_op(node, "mul") for node in ops) > MAX_PRODUCTS:
        return None
    if any(leaf.free and products.is_pairwise(leaf) for leaf in leaves) or ir.folds_in(ir.walk(leaves)):
        return None
    tasks: list[Task] = []

    def extreme(reduction: str, name: str, leaf: Expr) -> Expr:
        if not leaf.free:
            return leaf
        slot = ir.load(dense_buffer(name, (), leaf.dtype), ())
        tasks.append(Task((), (slot,), (_over_all(reduction, leaf),)))
        return slot

    ends = [(extreme("max", "largest", leaf), extreme("min", "least", leaf)) for leaf in leaves]
    below = ir.chained("and", (ir.apply("lt", largest, LIMIT) for largest, _ in ends))
    above = ir.chained("and", (ir.apply("gt", least, -LIMIT) for _, least in ends))
    # Sums alone may have infinities of one sign, as a tropical zero is.
    only_adds = all(ir.is_op(each, "add") for each in ops)
    return RangeCheck(tasks, below | above if only_adds else below & above, loop.var)


def _over_all(name: str, value: Expr) -> Expr:
    variables = ir.ordered(value.free)
    bound = [ir.var(level, 1, each.extent, each.dtype) for level, each in enumerate(variables, 1)]
    (value,) = ir.replace([value], dict(zip(variables, bound, strict=True)))
    for over in reversed(bound):
        value = ir.reduced(name, over, value)
    return value


def _on_the_multipliers(term: Expr) -> Expr:
    """On Zen 3 a max competes with sums, so a + b * 1 saves 15%. A literal 1 would be dropped."""
    one = ir.cast(ir.size(1, "one", torch.int32), term.dtype)
    return ir.apply("add_product", *term.args, one) if ir.is_op(term, "add") else term


def with_quick_loop(kernel: CpuKernel, check: RangeCheck) -> CpuKernel:
    def both(fold: Fold) -> list[Expr] | None:
        if fold.var is not check.over or fold.reduction not in ("max", "min"):
            return None
        (start, stop, step), (term,) = fold.span, fold.operands
        quick, careful = ((start, ir.apply("if_any", x, stop), step) for x in (check.passes, ~check.passes))
        of_numbers = ir.reduced(f"{fold.reduction}_of_numbers", fold.var, _on_the_multipliers(term), quick)
        return [
            ir.apply("where", check.passes, of_numbers, ir.reduced(fold.reduction, fold.var, term, careful))
        ]

    return replace(kernel, task=kernel.task.regrouped(both))
