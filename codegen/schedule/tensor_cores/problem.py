"""One use of the tensor cores: what its terms are made of, and the kernels that follow from them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ... import ir
from ...analysis import loops
from ...ir import Expr, Fold, Load, Var, dtypes
from ...ir.kernels import GpuKernel
from ...ir.sizes import round_up
from ...ir.tasks import Task, dense_buffer
from ..planner import Context
from . import redo, repairs, tiles
from .factors import all_of, is_finite, times
from .matching import Inner
from .operands import Operands
from .sensitivity import Sensitivity
from .sweeps import Split, Sweep

# The relative error that a row may be estimated to have. For results that are halves it is larger.
TOLERANCE = 8e-6
HALF_TOLERANCE = 2.0**-13
# For the parts of a sum with both an inner and an outer product, which has no registers to spare.
SPARE_PARTIAL_BYTES = 128 * 2**20

# The operands of each op that, when zero or infinite, make its result the same.
_FACTORS: dict[str, tuple[int, ...]] = {"mul": (0, 1)}
_ADDENDS: dict[str, tuple[int, ...]] = {"add": (0, 1), "sub": (0,), "add_product": (0,)}


@dataclass(frozen=True)
class Pipeline:
    packing: Sequence[Task | GpuKernel]
    kernels: Sequence[GpuKernel]
    finishing: Sequence[Task | GpuKernel]
    redo: Sequence[redo.Work]
    # Other tiles that its first kernel could have.
    smaller: Sequence[tiles.Tile]


def ranged_loop(task: Task) -> loops.Loop | None:
    return next((loop for loop in loops.outer_loops(task.values) if loop.sparsity), None)


class Problem:
    """With two tiles, one kernel stores the weights of outer products and another multiplies them."""

    def __init__(
        self,
        task: Task,
        sides: tuple[Var, Var, Var | None],
        batch: Sequence[Var],
        inners: Sequence[Inner],
        shapes: Sequence[Sequence[tiles.Tile]],
        context: Context,
    ) -> None:
        """`shapes` has, for each kernel, its tile and then the smaller ones that would do."""
        self.task, self.batch, self.context = task, tuple(batch), context
        self.shapes, self.smaller = [each[0] for each in shapes], shapes[0][1:]
        self.rows, self.terms, self.columns = sides
        self.fast = context.target.fast and not any(inner.may_have_negative_weights for inner in inners)
        self.gives_halves = all(target.dtype in dtypes.HALVES for target in task.targets)
        self.tolerance = HALF_TOLERANCE if self.gives_halves else TOLERANCE
        self.ranged = ranged_loop(task)
        self.operands = Operands(sides, self.shapes[0], self.fast, context.architecture, bool(self.ranged))
        self.approximations = {inner: self.operands.approximation(inner) for inner in inners}
        self.sensitivity = Sensitivity(list(self.approximations.values()), self.operands)
        # What is stored from inside the loop.
        self.streamed: dict[Load, Expr] = {}
        # Sums with columns that are judged once they are complete, and the error of each if it has any.
        self.wide_sums: dict[Expr, Expr | None] = {}
        self.rejected = self.per_row("rejected", torch.int8)
        self.criteria = repairs.Criteria()
        # If not zero, rejected rows are repaired in at least so many parts.
        self.repaired_parts = 0

    def per_row(self, name: str, dtype: torch.dtype) -> Load:
        axes = [*self.batch, self.rows]
        return ir.load(dense_buffer(name, [axis.extent for axis in axes], dtype), axes)

    def handed_over(self, weight: Expr) -> Expr:
        """The weight as its outer product gets it."""
        if len(self.shapes) == 1:
            return weight
        shape = [*self.rejected.buffer.shape, round_up(self.terms.extent, 16)]
        slot = ir.load(dense_buffer("weights", shape, weight.dtype), [*self.rejected.args, self.terms])
        self.streamed[slot] = weight
        return self.masked(slot, 0)

    def masked(self, value: Expr, identity: float, is_summed: bool = False) -> Expr:
        """The last tile overhangs the terms, and repeats the last one there.

        A factor or addend that belongs to the term alone takes the mask when it is packed, which costs the
        loop nothing. That gives NaN where the rest is infinite, but then the guard rejects the row anyway.
        """
        is_guarded = is_summed and not self.fast and not self.ranged
        if is_guarded and isinstance(value, ir.Apply) and value.dtype.is_floating_point:
            absorbing = _FACTORS if identity == 0 else _ADDENDS
            for own in (value.args[position] for position in absorbing.get(value.op, ())):
                if self.terms in own.free and self.rows not in own.free:
                    masked = self._where_inside(own, identity)
                    return ir.apply(value.op, *(masked if x is own else x for x in value.args))
        return self._where_inside(value, identity)

    def _where_inside(self, value: Expr, identity: float) -> Expr:
        stop = ir.apply("stop_of_range", self.rows, self.terms) if self.ranged else ir.length(self.terms)
        inside = ir.apply("lt", self.terms, stop)
        return ir.apply("where", inside, value, ir.const(identity, value.dtype))

    def sum(self, term: Expr) -> Expr:
        return ir.part(ir.fold("sum", self.terms, [term]), 0)

    def pipeline(
        self,
        results: dict[Load, Expr],
        sound: Sequence[Expr],
        judge: GpuKernel | None = None,
        granule: int = 1,
        states: Mapping[Expr, Expr] | None = None,
    ) -> Pipeline:
        """`results` and `sound` are made of folds over the terms, as are the `states` of the task's own.

        A row is rejected unless all of `sound` hold, or else if the judge says so.
        """
        nodes = ir.walk([*results.values(), *sound, *self.wide_sums, *filter(None, self.wide_sums.values())])
        folds = [node for node in nodes if isinstance(node, Fold) and node.var is self.terms]
        kernels, split = self._kernels(folds, granule)
        again = self._redo(states, split) if sound or judge or self.wide_sums else redo.Redo([], [])
        kernels[0] = _emptying(kernels[0], again.emptied)

        values = dict(zip(results, ir.replace(list(results.values()), split.merged), strict=True))
        sound = [*ir.replace(sound, split.merged), *self._of_wide_sums(split.merged)]
        verdict = {self.rejected: ir.cast(ir.apply("not", all_of(sound)), torch.int8)} if sound else {}
        groups = (values, verdict) if self.wide_sums else (values | verdict,)
        finishing: list[Task | GpuKernel] = [
            *(self._task(group) for group in groups if group),
            *([judge] if judge else []),
        ]
        return Pipeline(self.operands.steps(), kernels, finishing, again.steps, self.smaller)

    def _redo(self, states: Mapping[Expr, Expr] | None, split: Split) -> redo.Redo:
        axes, repaired = [*self.batch, self.rows], None
        if states and self.repaired_parts and self.criteria.budgets and not self.wide_sums:
            repair = repairs.Repair(self.task, axes, states, split)
            repaired = repair.steps(self.rejected, self.criteria, self.tolerance, self.context)
        return repaired or redo.whole_rows(self.task, axes, self.rejected)

    def _kernels(self, folds: list[Fold], granule: int) -> tuple[list[GpuKernel], Split]:
        values = self._from_tensor_cores([*(x for f in folds for x in f.operands), *self.streamed.values()])
        pairs = iter(values)
        operands = {fold: [next(pairs) for _ in fold.operands] for fold in folds}
        stores = dict(zip(self.streamed, pairs, strict=True))
        has_both = self.columns and self.approximations and len(self.shapes) == 1
        spare = SPARE_PARTIAL_BYTES * bool(has_both and not self.repaired_parts)
        device = self.context, self.context.partial_bytes + spare
        sides = self.batch, self.rows, self.terms, self.columns
        sweep = Sweep(*sides, self.shapes[-1], *device, granule, max(self.repaired_parts, 1), self.ranged)
        summary = "Matrix: products of halves on the tensor cores"
        guarded = f"{summary}, with {'no guard' if self.fast else 'an estimate of the error of each row'}."
        if len(self.shapes) == 1:
            kernel, split = sweep.kernel(operands, stores, guarded)
            return [kernel], split
        wide = {fold: operands.pop(fold) for fold in folds if self.columns in fold.free}
        first, split = replace(sweep, columns=None, tile=self.shapes[0]).kernel(operands, stores, guarded)
        second, products = sweep.kernel(wide, {}, f"{summary}, of the stored weights.")
        return [first, second], split._replace(merged=split.merged | products.merged)

    def _task(self, results: dict[Load, Expr]) -> Task:
        axes = tuple(axis for axis in self.task.axes if any(axis in target.free for target in results))
        return Task(axes, tuple(results), tuple(results.values()))

    def _of_wide_sums(self, merged: dict[Expr, Expr]) -> Iterator[Expr]:
        def largest(value: Expr) -> Expr:
            assert self.columns is not None
            over = ir.var(2, 1, self.columns.extent, self.columns.dtype)
            terms = ir.substitute(ir.replace([ir.apply("abs", value)], merged), self.columns, over)
            return ir.part(ir.fold("max", over, terms), 0)

        for value, error in self.wide_sums.items():
            yield is_finite(largest(value))  # an infinity's pieces are NaN
            if error is not None:
                yield ir.apply("le", largest(error), times(largest(value), self.tolerance))

    def _from_tensor_cores(self, values: list[Expr]) -> list[Expr]:
        if self.fast:
            clamped = {
                inner.value: ir.apply("maximum", x.value, ir.const(0, x.value.dtype))
                for inner, x in self.approximations.items()
                if inner.is_distance
            }
            values = ir.replace(values, clamped)
        return self.operands.with_packed_terms(self.sensitivity.approximated(values))


def _emptying(kernel: GpuKernel, slots: Sequence[Load]) -> GpuKernel:
    task, zeros = kernel.task, (ir.const(0, slot.dtype) for slot in slots)
    return replace(kernel, task=Task(task.axes, (*task.targets, *slots), (*task.values, *zeros)))
