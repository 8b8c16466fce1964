"""The kernels that sort both sides, build the tree and walk it."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ... import ir
from ...analysis import code_size
from ...ir import Expr
from ...ir.kernels import Kernel
from ...ir.tasks import Task
from ...transform import compaction, curve, flushing, pruning, traversals
from ...transform.skipping import terms_of
from ...transform.tables import moved
from ...transform.trees import Tree
from ..planner import Context
from .problems import Machine, Problem

# A leaf's terms are written out in runs of up to so many, and of up to so many ops in all.
MAX_RUN, RUN_NODES = 8, 256
_SUMMARIES = {
    "curve": "Find each point's place on a Hilbert curve through its coordinates.",
    "gather": "Store the terms in the order of the curve.",
    "enclose": "Find each operand's least and greatest value in each node on one level of the terms' tree.",
}
_WALKING = "Local: each tile of rows walks the tree, and skips the boxes whose terms {}."
_ORDERING = "Put each row's pairs in torch's order, and write their coordinates."


@dataclass(frozen=True)
class Sorted:
    machine: Machine
    problem: Problem
    # Of a tile of rows, and the estimated time of a walk.
    height: int
    seconds: float

    def reducing(self) -> Iterator[Kernel]:
        found = yield from self._prepared()
        yield self._walking(found)

    def scattering(self, task: Task, context: Context) -> Iterator[Kernel]:
        (fold,), stores = self.problem.folds, zip(task.targets, task.values, strict=True)
        terms = moved(
            [x for target, value in stores for x in (value, *target.args)], {terms_of(task): fold.var}
        )
        found = yield from self._prepared([fold.operands[0].args[0], *terms])
        corners = tuple(ir.load(x.buffer, [ir.const(0, at.dtype) for at in x.args]) for x in task.targets)
        counts = tuple(ir.cast(found.task.values[0], x.dtype) for x in task.targets)
        kernel = self._walking(found._replace(task=Task(found.task.axes, corners, counts, "add")))
        yield from self.machine.scattering(kernel, context, task)

    def listing(self, task: Task, context: Context) -> Iterator[Kernel]:
        """Count, scan the counts, list each row's terms in the result's last column, and sort them."""
        counting, (fold,) = self.problem.task, self.problem.folds
        scanning, start, total = compaction.offsets(counting.targets[0], counting.axes, fold.var.dtype)
        place = start + total * (len(task.targets) - 1) + ir.cast(ir.part(fold, 0), torch.int64)
        found = yield from self._prepared([fold.operands[0].args[0], ir.cast(fold.var, torch.int64), place])
        yield self._walking(found._replace(traversal=found.traversal._replace(written=())))
        yield from context.plan(scanning)
        writing = replace(found.task, targets=task.targets[-1:], action="list")
        yield replace(self._walking(found._replace(task=writing)), count=total)
        coordinates = ir.substitute(task.values[:-1], task.axes[-1], ir.symbol("position", fold.var.dtype))
        values = start, counting.targets[0], total, *coordinates
        yield self.machine.ordering(_ORDERING, Task(counting.axes, task.targets, values, "order_rows"))

    def _mapping(self, name: str, *tasks: Task) -> list[Kernel]:
        return [self.machine.mapping(name, _SUMMARIES[name], task) for task in tasks]

    def _prepared(self, written: Sequence[Expr] = ()) -> Generator[Kernel, None, traversals.Traversed]:
        problem, orders = self.problem, []
        rows, over, *_ = problem.points
        for side in (over, rows):
            task, order = curve.unsorted(problem.points, side)
            sorting, order = self.machine.sorting(order)
            yield from (*self._mapping("curve", task), *sorting)
            orders.append(order)
        body = ir.dependents(problem.operands, over)
        fitting = 1 << max(RUN_NODES // len(body), 1).bit_length() - 1
        run = min(MAX_RUN, problem.leaf_terms, code_size.most_copies(body), fitting)
        tree = Tree(over, orders[0], problem.leaf_terms)
        found = traversals.traversed(problem.task, rows, orders[1], tree, self.height, run, written)
        yield from (*self._mapping("gather", *found.packing), *self._mapping("enclose", *found.levels))
        return found

    def _walking(self, found: traversals.Traversed) -> Kernel:
        grounds = ", or ".join(dict.fromkeys(filter(None, map(pruning.grounds, self.problem.folds))))
        return flushing.where_harmless(self.machine.walking(_WALKING.format(grounds), found, self.seconds))
