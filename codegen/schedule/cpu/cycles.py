"""Estimates a kernel's cycles, and from that picks the variables whose loops become vector code.

At most one output axis is in lanes. A fold may have lanes of its own wherever it does not depend on any.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from ... import ir
from ...analysis import affine, loops
from ...ir import Apply, Expr, Fold, Load, Var
from ...ir.formula import SHORT_AXIS
from ...ir.kernels import CpuKernel
from ...ir.tasks import Task
from ..costs import profile_of

# Of one core, in a second: cycles, and bytes of memory.
CLOCK, BANDWIDTH = 3e9, 6e9
TILE_OVERLAP = 3
WIDTH = 8
# What does not depend on the axis in lanes is computed once for about so many of its values.
BLOCK = 64
# Long axes all count as this long when lanes are chosen, so that new lengths keep their kernel.
LONG = 256
MAX_FOLDS_TRIED = 4
# In cycles.
MERGING_LANES = 40
SCAN_STEP = 3
QUICK = ir.COMPARISONS | {
    *("add", "sub", "mul", "neg", "abs", "minimum", "maximum", "fmin", "where", "cast", "and", "or", "xor"),
    *("larger", "smaller", "not", "add_product", "rounded_add", "rounded_sub", "rounded_mul"),
}


def of_one(node: Expr) -> float:
    if isinstance(node, Apply):
        return 0.5 if node.op in QUICK else 8
    return SCAN_STEP if isinstance(node, Fold) and node.running else 1


def vector_of(lane: Var) -> int | None:
    """How many of its values a vector takes, unless it has too few."""
    return next((width for width in (2 * WIDTH, WIDTH) if width <= lane.extent), None)


def _in_lanes(node: Expr, lane: Var) -> float:
    """For each lane."""
    if isinstance(node, Fold) and node.running and node.var is lane:
        return SCAN_STEP
    # What is left over from the vectors of a short axis runs a lane at a time.
    share = sum(divmod(lane.extent, WIDTH)) / lane.extent if 0 < lane.extent <= SHORT_AXIS else 1 / WIDTH
    share *= 2 if node.dtype == torch.float64 else 1
    if not isinstance(node, Load):
        return of_one(node) * share
    step = affine.Forms().address(node).step(lane)
    stride = math.inf if step is None else abs(step)
    return share if stride <= 1 else max(share, 0.4) if stride <= 4 else 2


def in_sequence(folds: Sequence[Fold], lanes: Collection[Var]) -> set[Var]:
    """A fold takes one term a step wherever it depends on other lanes."""
    return {fold.var for fold in folds if not fold.running and not fold.free.isdisjoint(lanes)}


def _enclosing(folds: Sequence[Fold]) -> dict[Var, frozenset[Var]]:
    """For each fold's variable, those of the loops around its own. They repeat all that depends on it."""
    around: dict[Var, frozenset[Var]] = {}
    for fold in sorted(folds, key=lambda each: each.var.level):
        own = fold.free.union(*(around.get(each, ()) for each in fold.free))
        around[fold.var] = around.get(fold.var, own) | own
    return around


def _per_output(
    nodes: Sequence[Expr],
    lanes: Collection[Var],
    length: Callable[[Var], int],
    axes: Collection[Var],
    written_out: Mapping[Var, int],
) -> float:
    folds = ir.folds_in(nodes)
    total, lanes, around = 0.0, {*lanes} - in_sequence(folds, lanes), _enclosing(folds)
    together = {x: min(length(x), BLOCK) for x in lanes} | dict(written_out)
    for node in nodes:
        variables = node.free | {node.var} if isinstance(node, Fold) else node.free
        own = [each for each in ir.ordered(variables) if each in lanes]
        cost = _in_lanes(node, own[0]) if own else of_one(node)
        if isinstance(node, Fold) and not node.running and own[:1] == [node.var]:
            cost += MERGING_LANES / length(node.var)
        repeating = variables.union(axes, *(around.get(each, ()) for each in variables))
        hoisted = math.prod(together.get(each, 1) for each in repeating - variables)
        total += cost * math.prod(length(each) for each in repeating if each not in axes) / hoisted
    return total


def _costly(task: Task) -> list[Expr]:
    """Index arithmetic is left out, as compilers reduce it to next to nothing."""
    nodes = (node for node in task.nodes() if isinstance(node, Apply | Load | Fold))
    return [node for node in nodes if not isinstance(node, Apply) or affine.steps(node) is None]


def cycles(task: Task, lanes: Collection[Var], written_out: Mapping[Var, int] | None = None) -> float:
    terms = {loop.var: loop.most_terms for loop in loops.outer_loops(task.values)}
    per_output = _per_output(
        _costly(task), lanes, lambda each: terms.get(each, each.extent), task.axes, written_out or {}
    )
    return (per_output + 0.1) * math.prod(axis.extent for axis in task.axes)


def seconds(kernel: CpuKernel) -> float:
    """On one core. A tile in registers keeps several units busy, which the count of cycles does not see."""
    computing = kernel.cycles / CLOCK / (TILE_OVERLAP if kernel.whole else 1)
    return max(computing, profile_of(kernel.task).memory_bytes / BANDWIDTH)


def ranked_lanes(
    task: Task, axes: Sequence[Var], orders_sums: bool, written_out: Callable[[Var | None], Mapping[Var, int]]
) -> list[frozenset[Var]]:
    """`axes` are the output axes that may be in lanes. An ordered inner sum takes its terms in sequence.

    `written_out` tells how many columns share their work, beside an axis in lanes.
    """
    nodes = _costly(task)
    folds = ir.ordered({fold.var for fold in task.folds()} - {*task.axes})
    folds = [x for x in folds if x.extent >= WIDTH and not (x.order or (orders_sums and x.level > 1))]
    tried = folds[:MAX_FOLDS_TRIED]
    subsets = [subset for count in range(len(tried) + 1) for subset in itertools.combinations(tried, count)]
    options = [frozenset({axis, *subset}) for axis in axes[::-1] for subset in subsets]
    # With no loop and no lanes, each element would be a program.
    options += map(frozenset, subsets) if task.folds() or all(x.extent < WIDTH for x in axes) else ()

    def length(variable: Var) -> int:
        return variable.extent if variable.extent <= SHORT_AXIS else LONG

    def cost(lanes: frozenset[Var]) -> float:
        axis = next((each for each in axes if each in lanes), None)
        return _per_output(nodes, lanes, length, task.axes, written_out(axis))

    # In a tie, the one with the fewest lanes comes first.
    return sorted(sorted(options, key=len), key=cost)
