"""One use of the tensor cores: what its terms are made of, and what makes a row's result sound."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ... import ir
from ...analysis import access, loops
from ...ir import Expr, Load, Var, dtypes
from ...ir.sizes import round_up
from ...ir.tasks import Task, dense_buffer
from ...transform.split import Parts
from .. import inner_sums
from ..planner import Context
from . import tiles
from .matching import Inner
from .operands import Operands, slot
from .sensitivity import Sensitivity

# The relative error that a row may be estimated to have. For results that are halves it is larger.
TOLERANCE = 8e-6
HALF_TOLERANCE = 2.0**-13

# The operands of each op that, when zero or infinite, make its result the same.
_FACTORS: dict[str, tuple[int, ...]] = {"mul": (0, 1)}
_ADDENDS: dict[str, tuple[int, ...]] = {"add": (0, 1), "sub": (0,), "add_product": (0,)}


class Budget(NamedTuple):
    """An error must be small beside a size. Both are sums over the terms, of squares if `power` is 2.

    Their folds are over one part, unless they are under the op `of_whole_row`.
    """

    error: Expr
    size: Expr
    power: int = 1


class Split(NamedTuple):
    parts: Parts
    # For each state of the folds: where a part's is stored, and what gives the whole row's from those.
    slots: Mapping[Expr, Expr]
    merged: dict[Expr, Expr]


def ranged_loop(task: Task) -> loops.Loop | None:
    return next((loop for loop in loops.outer_loops(task.values) if loop.sparsity), None)


def _are_dots_of_halves(inners: Sequence[Inner]) -> bool:
    return bool(inners) and all(inner.half and not inner.is_distance for inner in inners)


def _is_exact_enough(task: Task, inners: Sequence[Inner]) -> bool:
    """Dots of halves err far less than rounding them would. That does unless other kernels must agree."""
    loads = (x for x in access.loads_in(task.nodes()) if x.dtype.is_floating_point)
    must_agree = inner_sums.has_softmax(task) or ir.strictest(task.values)
    return (
        _are_dots_of_halves(inners) and not must_agree and all(load.dtype in dtypes.HALVES for load in loads)
    )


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
        self.task, self.context = task, context
        self.shapes, self.smaller = [each[0] for each in shapes], shapes[0][1:]
        self.rows, self.terms, self.columns = sides
        # Each of their points is a row that the guard judges.
        self.axes = (*batch, self.rows)
        self.gives_halves = all(target.dtype in dtypes.HALVES for target in task.targets)
        self.fast = context.target.fast and not any(inner.may_have_negative_weights for inner in inners)
        self.fast |= self.gives_halves and _is_exact_enough(task, inners)
        self.tolerance = HALF_TOLERANCE if self.gives_halves else TOLERANCE
        self.ranged = ranged_loop(task)
        self.operands = Operands(sides, self.shapes[0], self.fast, context.architecture, bool(self.ranged))
        # A half hides the drift of a long dot, and a selection or a search ends with the direct formula.
        is_forgiving = self.gives_halves or context.selection is not None or task.action == "compact"
        self.chains = is_forgiving and _are_dots_of_halves(inners)
        self.approximations = {inner: self.operands.approximation(inner, self.chains) for inner in inners}
        self.sensitivity = Sensitivity(list(self.approximations.values()), self.operands)
        # What is stored from inside the loop.
        self.streamed: dict[Load, Expr] = {}
        # Sums with columns that are judged once they are complete, and the error of each if it has any.
        self.wide_sums: dict[Expr, Expr | None] = {}
        # A row is rejected unless all of these hold. They are made of folds over the terms.
        self.sound: list[Expr] = []
        self.rejected = slot("rejected", self.axes, torch.int8)
        # The same in a form that applies to each part of a row's terms.
        self.sound_parts: list[Expr] = []
        self.budgets: list[Budget] = []
        # Conditions on the whole row. Where one fails, later kernels would magnify its error, so each part
        # gets a share of `repairs.ROUNDING` and not of the tolerance.
        self.tolerant: list[Expr] = []
        # If not zero, rejected rows are repaired in at least so many parts.
        self.repaired_parts = 0

    def handed_over(self, weight: Expr) -> Expr:
        """The weight as its outer product gets it."""
        if len(self.shapes) == 1:
            return weight
        shape = [*self.rejected.buffer.shape, round_up(self.terms.extent, 16)]
        stored = ir.load(dense_buffer("weights", shape, weight.dtype), [*self.axes, self.terms])
        self.streamed[stored] = weight
        return self.masked(stored, 0)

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
        return ir.apply("where", ir.apply("lt", self.terms, stop), value, identity)

    def sum(self, term: Expr) -> Expr:
        return ir.reduced("sum", self.terms, term)
