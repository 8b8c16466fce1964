"""Turns a reduction over all terms into one over the leaves that a tile of nearby rows needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import ir
from ..analysis.boxes import InBoxes
from ..analysis.linear import Linear
from ..ir import Expr, Fold, Var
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
    task: Task, rows: Var, order: Order, tree: Tree, height: int, run: int, written: Sequence[Expr] = ()
) -> Traversed:
    """Tiles have `height` rows, and a leaf's terms go in runs. `written` is as in `Traversal`."""
    over, folds = tree.over, task.folds()
    roots = [*(x for fold in folds for x in fold.operands), *(x for x in written if over in x.free)]
    packing, sorted_roots = tree.records(roots, rows)
    packed = dict(zip(roots, sorted_roots, strict=True))
    takes_terms = bool(written) or improving(folds) is not None
    merged = {x: _merged(x, [packed[y] for y in x.operands], tree, 0 if takes_terms else run) for x in folds}
    task = task.regrouped(lambda fold: pruning.results(fold, merged[fold]) if fold in merged else None)
    so_far: dict[Expr, Expr] = {ir.part(fold, 0): ir.part(merged[fold], 0) for fold in folds}
    written = [packed[x] if x in packed else ir.replace([x], so_far)[0] for x in written]

    leaf, level, tests = (ir.var(1, position, 2**31, torch.int32) for position in (1, 2, 3))
    leaves = ir.size(tree.leaves, "leaves", torch.int32)
    width = ir.size(tree.width, "padded_leaves", torch.int32)
    own = ir.apply("minimum", leaf, leaves - 1)
    test = pruning.is_any_needed(
        merged, InBoxes(Linear(rows, over), tree.bounds), _weight(tree, level, tests)
    )
    levels, test = tree.boxes(test, ir.cast(ir.apply("shift_right", width + own, level), over.dtype))
    test &= ir.apply("le", ir.apply("shift_right", leaf, level), ir.apply("shift_right", leaves - 1, level))

    tile = temporaries.new_axis(task.axes, ceil_div(rows.extent, height), rows.dtype)
    lane = temporaries.new_axis([tile], height, rows.dtype)
    # A tile that overhangs the rows repeats the last, which must not write twice.
    last = ir.size(rows.extent - 1, "last", rows.dtype)
    row, middle = (order.at(ir.apply("minimum", tile * height + x, last)) for x in (lane, height // 2))
    written[:1] = [flag & ir.apply("le", tile * height + lane, last) for flag in written[:1]]
    first_key = tree.order.at(ir.cast(own, over.dtype) * tree.leaf_terms).keys
    precedes = ir.apply("lt", first_key, middle.keys) & ir.apply("lt", leaf, leaves)

    test, *written = ir.substitute([test, *written], rows, row.positions)
    states = tuple(ir.folds_in(ir.substitute([*merged.values()], rows, row.positions)))
    found = Traversal(states, tree.leaf_terms, width, leaf, level, tests, precedes, test, tuple(written))
    axes = (*(axis for axis in task.axes if axis is not rows), tile, lane)
    return Traversed(packing, levels, replace(task.at(rows, [row.positions]), axes=axes), found)


def _merged(fold: Fold, operands: Sequence[Expr], tree: Tree, run: int) -> Fold:
    """The fold that the walk extends: by the state of a leaf, or with no runs by one term after another."""
    over = fold.var
    if not run:
        return pruning.watched(fold, over, operands)
    first = ir.companion(over, "two levels", over.extent, over.dtype)
    span = first, ir.apply("minimum", first + tree.leaf_terms, ir.length(over)), ir.const(1, over.dtype)
    leaf = Task((), (), ir.parts(pruning.in_any_order(ir.fold(fold.reduction, over, operands), span)))
    return pruning.watched(fold, first, runs.in_runs(leaf, [over] * (run > 1), run).values)


def _weight(tree: Tree, level: Var, tests: Var) -> Expr:
    """A node's terms, over the share of the rounding that it may take."""
    terms, later = (
        ir.cast(x, torch.float32) for x in (ir.apply("shift_left", tree.leaf_terms, level), tests + TESTS)
    )
    return terms * later * later * (1 / TESTS)
