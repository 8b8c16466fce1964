"""Turns a reduction over all terms into one over the leaves that a tile of nearby rows needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import ir
from ..analysis.boxes import InBoxes
from ..analysis.linear import Linear
from ..ir import Expr, Fold, Load, Var
from ..ir.kernels import Traversal
from ..ir.reductions import improving
from ..ir.sizes import ceil_div
from ..ir.tasks import Task
from . import pruning, runs, temporaries
from .curve import Order
from .trees import Tree

# The n-th box that is tested may take TESTS / (TESTS + n)² of a sum's rounding, which adds up to all of it.
TESTS = 128


class Traversed(NamedTuple):
    # They fill the records and the boxes.
    packing: Sequence[Task]
    levels: Sequence[Task]
    # Its last two axes are the tiles of sorted rows, and the rows of one.
    task: Task
    traversal: Traversal


def traversed(
    task: Task, rows: Var, order: Order, tree: Tree, height: int, run: int, listed: Sequence[Expr] = ()
) -> Traversed:
    """Tiles have `height` rows, and a leaf's terms go in runs. `listed` are those of `Traversal`."""
    over, folds = tree.over, task.folds()
    leaf, level, tests = (ir.var(1, position, 2**31, torch.int32) for position in (1, 2, 3))
    operands = [operand for fold in folds for operand in fold.operands]
    packing, roots = tree.records([*operands, *listed[1:]], rows)
    packed = dict(zip([*operands, *listed[1:]], roots, strict=True))

    takes_terms = bool(listed) or improving(folds) is not None
    outer = over if takes_terms else ir.companion(over, "two levels", over.extent, over.dtype)
    span = outer, ir.apply("minimum", outer + tree.leaf_terms, ir.length(over)), ir.const(1, over.dtype)
    merged: dict[Fold, Fold] = {}
    for fold in folds:
        state: Sequence[Expr] = [packed[operand] for operand in fold.operands]
        if not takes_terms:
            inner = ir.parts(pruning.in_any_order(ir.fold(fold.reduction, over, state), span))
            state = runs.in_runs(Task((), (), inner), [over] * (run > 1), run).values
        merged[fold] = pruning.watched(fold, outer, state)

    later = ir.cast(tests + TESTS, torch.float32)
    weight = (
        ir.cast(ir.apply("shift_left", tree.leaf_terms, level), torch.float32) * later * later * (1 / TESTS)
    )
    bounds = InBoxes(Linear(rows, over), tree.bounds)
    test = pruning.is_any_needed(merged, bounds, weight)
    leaves, width = (
        ir.size(tree.leaves, "leaves", torch.int32),
        ir.size(tree.width, "padded_leaves", torch.int32),
    )
    own = ir.apply("minimum", leaf, leaves - 1)
    levels, test = tree.boxes(test, ir.cast(ir.apply("shift_right", width + own, level), over.dtype))
    test &= ir.apply("le", ir.apply("shift_right", leaf, level), ir.apply("shift_right", leaves - 1, level))

    tile = temporaries.new_axis(task.axes, ceil_div(rows.extent, height), rows.dtype)
    lane = temporaries.new_axis([tile], height, rows.dtype)

    def sorted_row(within: Expr | int) -> Order:
        """A tile that overhangs the rows repeats the last."""
        return order.at(
            ir.apply("minimum", tile * height + within, ir.size(rows.extent - 1, "last", rows.dtype))
        )

    def in_tile(roots: Sequence[Expr]) -> list[Expr]:
        return ir.substitute(roots, rows, sorted_row(lane).positions)

    first_key = tree.order.at(ir.cast(own, over.dtype) * tree.leaf_terms).keys
    precedes = ir.apply("lt", first_key, sorted_row(height // 2).keys) & ir.apply("lt", leaf, leaves)
    task = task.regrouped(lambda fold: pruning.results(fold, merged[fold]) if fold in merged else None)
    targets = tuple(x for x in in_tile(task.targets) if isinstance(x, Load))
    axes = (*(axis for axis in task.axes if axis is not rows), tile, lane)
    place = ir.replace(listed[:1], {ir.part(x, 0): ir.part(merged[x], 0) for x in folds})
    (test, *listed), states = (
        in_tile([test, *place, *map(packed.__getitem__, listed[1:])]),
        in_tile([*merged.values()]),
    )
    found = Traversal(
        outer,
        tuple(ir.folds_in(states)),
        tree.leaf_terms,
        width,
        leaf,
        level,
        tests,
        precedes,
        test,
        tuple(listed),
    )
    return Traversed(
        packing, levels, replace(task, axes=axes, targets=targets, values=tuple(in_tile(task.values))), found
    )
