"""The intervals of a formula's integer steps, over all their elements."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from .. import ir
from ..ir import Expr, dtypes, traversal
from ..ir.elementwise import lower_map
from ..ir.formula import Formula, Step
from ..ir.reductions import REDUCTIONS, result_of
from .intervals import Interval, Intervals, between, everything, number


class StepIntervals:
    """Maps become expressions, so that the IR's rules serve. Any other step is a symbol with an interval.

    A Python number is not in a plan's key, and so may be anything unless `numbers` has its slot.
    """

    def __init__(
        self, formula: Formula, known: Intervals, numbers: Mapping[int, float] | None = None
    ) -> None:
        self._formula, self._known, self._numbers = formula, known, numbers or {}
        scalars = (position for position, step in enumerate(formula.steps) if step.kind == "scalar")
        self._slots = {position: slot for slot, position in enumerate(scalars)}
        self._values: dict[int, Expr] = {}

    def __getitem__(self, root: int) -> Interval:
        for position in traversal.post_order([root], self._operands):
            if position not in self._values:
                self._values[position] = self._value(position)
        return self._known[self._values[root]]

    def lies_in(self, position: int, low: int, high: int) -> bool:
        return self[position].lies_in(low, high).value is True

    def slots_read(self) -> list[int]:
        """Those of the integers that the answers so far may depend on."""
        read = (position for position in self._slots if position in self._values)
        return [self._slots[at] for at in read if not self._formula.steps[at].dtype.is_floating_point]

    def _operands(self, position: int) -> tuple[int, ...]:
        step = self._formula.steps[position]
        if position in self._values or step.dtype.is_floating_point:
            return ()
        return step.operands if step.kind == "map" else step.operands[:1]

    def _value(self, position: int) -> Expr:
        step = self._formula.steps[position]
        symbol = ir.symbol(f"step{position}", dtypes.computed_in(step.dtype))
        if step.dtype.is_floating_point:  # it may be NaN, which as an integer is anything
            return symbol
        if step.kind == "map":
            return lower_map(step.op, [self._values[each] for each in step.operands], step.dtype)
        if step.kind == "constant":
            return ir.const(step.number, step.dtype)
        # Two views of one step are different symbols, since they pick different elements.
        self._known[symbol] = self._of_symbol(position, step) if step.numel else everything(step.dtype)
        return symbol

    def _of_symbol(self, position: int, step: Step) -> Interval:
        source = self._formula.steps[step.operands[0]] if step.operands else step
        match step.kind:
            case "size":
                return number(step.number, step.dtype)
            case "scalar" if self._slots[position] in self._numbers:
                return number(self._numbers[self._slots[position]], step.dtype)
            case "iota" | "sort" | "select":
                return _from(0, source.shape[-1] - 1)
            case "view" if source.kind == "iota":
                ((offset, terms),) = step.coordinates
                moves = [stride * (step.shape[axis] - 1) for axis, stride in terms]
                return _from(*(offset + sum(pick(move, 0) for move in moves) for pick in (min, max)))
            case "view" | "gather":
                return self[step.operands[0]]
            case "reduce" | "scan" if isinstance(step.reduction, str) and source.numel:
                return self._known[self._folded(step)]
        return everything(step.dtype)

    def _folded(self, step: Step) -> Expr:
        name, result = result_of(step.reduction)
        over = ir.var(1, 0, self._formula.extent(step), torch.int64)
        state = REDUCTIONS[name].lift(self._values[step.operands[0]], over)
        # With more operands, a reduction may leave out any of its terms.
        start, stop, stride = ir.whole(over)
        span = start, ir.symbol("stop", over.dtype) if step.operands[1:] else stop, stride
        return ir.cast(result(ir.parts(ir.fold(name, over, state, span, step.kind == "scan"))), step.dtype)


def _from(low: int, high: int) -> Interval:
    return between(ir.const(low, torch.int64), ir.const(high, torch.int64))
