"""Drops the test for NaN from a product's max or min, which is half its work, where the operands allow.

The kernel has both loops. A pass over the operands, which are far fewer than the terms, says which one runs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ... import ir
from ...analysis.loops import Loop
from ...ir import Expr, Part, Var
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

    ops = [
        node
        for node in ir.walk(loop.operands, lambda node: node.args if is_on_pairs(node) else ())
        if is_on_pairs(node)
    ]
    leaves = ir.outermost(loop.operands, lambda node: not is_on_pairs(node))
    if len(ops) > MAX_OPS or sum(ir.is_op(node, "mul") for node in ops) > MAX_PRODUCTS:
        return None
    if any(leaf.free and products.is_pairwise(leaf) for leaf in leaves) or any(
        isinstance(x, ir.Fold) for x in ir.walk(leaves)
    ):
        return None
    tasks, below, above = [], [], []
    for leaf in leaves:
        extremes: Sequence[Expr] = (leaf, leaf)
        if leaf.free:
            extremes = slots = [
                ir.load(dense_buffer(name, (), leaf.dtype), ()) for name in ("largest", "least")
            ]
            tasks += [
                Task((), (slot,), (_over_all(name, leaf),))
                for slot, name in zip(slots, ("max", "min"), strict=True)
            ]
        below.append(ir.apply("lt", extremes[0], ir.const(LIMIT, leaf.dtype)))
        above.append(ir.apply("gt", extremes[1], ir.const(-LIMIT, leaf.dtype)))
    bounded = (functools.reduce(functools.partial(ir.apply, "and"), flags) for flags in (below, above))
    # Sums alone may have infinities of one sign, as a tropical zero is.
    return RangeCheck(
        tasks, ir.apply("or" if all(ir.is_op(x, "add") for x in ops) else "and", *bounded), loop.var
    )


def _over_all(name: str, value: Expr) -> Expr:
    variables = ir.ordered(value.free)
    bound = [ir.var(level, 1, each.extent, each.dtype) for level, each in enumerate(variables, 1)]
    (value,) = ir.replace([value], dict(zip(variables, bound, strict=True)))
    for over in reversed(bound):
        value = ir.part(ir.fold(name, over, [value]), 0)
    return value


def _on_the_multipliers(term: Expr) -> Expr:
    """On Zen 3 a max competes with sums, so a + b * 1 saves 15%. A literal 1 would be dropped."""
    one = ir.cast(ir.size(1, "one", torch.int32), term.dtype)
    return ir.apply("add_product", *term.args, one) if ir.is_op(term, "add") else term


def with_quick_loop(kernel: CpuKernel, check: RangeCheck) -> CpuKernel:
    def both(_: Expr, node: Expr) -> Expr:
        if (
            not isinstance(node, Part)
            or node.fold.var is not check.over
            or node.fold.reduction not in ("max", "min")
        ):
            return node
        fold, (start, stop, step) = node.fold, node.fold.span
        loops = (
            (f"{fold.reduction}_of_numbers", list(map(_on_the_multipliers, fold.operands)), check.passes),
            (fold.reduction, fold.operands, ir.apply("not", check.passes)),
        )
        quick, careful = (
            ir.part(ir.fold(name, fold.var, terms, (start, ir.apply("if_any", flag, stop), step)), 0)
            for name, terms, flag in loops
        )
        return ir.apply("where", check.passes, quick, careful)

    return replace(kernel, task=kernel.task.computing(ir.transform(kernel.task.values, both)))
