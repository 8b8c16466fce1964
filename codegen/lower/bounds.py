"""Checks of indices and of integer divisors, as extra outputs of the formula.

Kernels clamp every index that is not provably in range, so a bad one never touches memory, and divide by 1
in place of 0. The extremes of each are computed beside the result, and the runtime raises before it returns.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ..analysis.intervals import Intervals
from ..analysis.step_intervals import StepIntervals
from ..ir.attributes import Gather, Reduce, Scatter
from ..ir.formula import Formula, Step
from ..ir.ops import DIVISIONS

# A proof takes longer than a wait, so numbers that keep changing get none.
MAX_PROOFS = 8


class DivisionByZeroError(ZeroDivisionError, RuntimeError):
    """torch raises a RuntimeError for the same mistake."""


class OutOfRangeError(IndexError, RuntimeError):
    """torch raises either, depending on the operation."""


@dataclass(frozen=True)
class IndexCheck:
    source_shape: tuple[int, ...]
    axis: int
    wraps: bool

    def verify(self, found: Iterator[int]) -> None:
        smallest, largest, size = next(found), next(found), self.source_shape[self.axis]
        if largest >= size or smallest < (-size if self.wraps else 0):
            raise OutOfRangeError(
                f"index {largest if largest >= size else smallest} is out of range for dimension "
                f"{self.axis} with size {size}, in a tensor of shape {self.source_shape}"
            )


@dataclass(frozen=True)
class DivisorCheck:
    shape: tuple[int, ...] = ()

    def verify(self, found: Iterator[float]) -> None:
        if not next(found):
            raise DivisionByZeroError(
                f"ZeroDivisionError: integers are divided by zero, in a divisor of shape {self.shape}"
            )


Check = IndexCheck | DivisorCheck


def indexed_axes(gather: Step) -> Iterator[tuple[int, int]]:
    """Pairs of an axis that a gather reads or a scatter writes, and the position of its index."""
    axes = (axis for axis, target in enumerate(gather.attr.follows) if target is None)
    return zip(axes, gather.operands[1:], strict=True)


def _unproved_indices(formula: Formula, known: StepIntervals) -> Iterator[tuple[int, IndexCheck]]:
    for step in formula.steps:
        if not isinstance(step.attr, Gather | Scatter) or step.attr.mode == "clamp":
            continue
        source = formula.steps[step.operands[0]]
        table, indexed = (source, step) if step.kind == "gather" else (step, source)
        if indexed.numel:
            shape, wraps = table.shape, step.attr.mode == "wrap"
            for axis, index in indexed_axes(step):
                if not known.lies_in(index, -shape[axis] * wraps, shape[axis] - 1):
                    yield index, IndexCheck(shape, axis, wraps)


def proof_from_numbers(formula: Formula, checks: Sequence[Check]) -> Callable[[Sequence[float]], bool]:
    """Tells whether a call's Python numbers put every index in range, as in x[k % 10].

    The host then need not wait for the extremes. Kernels still clamp, as they serve other numbers too.
    """
    if not checks or not all(isinstance(check, IndexCheck) for check in checks):
        return lambda scalars: False
    known = StepIntervals(formula, Intervals())
    list(_unproved_indices(formula, known))
    slots = known.slots_read()
    proved: dict[tuple[float, ...], bool] = {}

    def holds(scalars: Sequence[float]) -> bool:
        numbers = tuple(scalars[slot] for slot in slots)
        if numbers not in proved and len(proved) < MAX_PROOFS:
            given = StepIntervals(formula, Intervals(), dict(zip(slots, numbers, strict=True)))
            proved[numbers] = not any(_unproved_indices(formula, given))
        return proved.get(numbers, False)

    return holds


def _integer_divisors(formula: Formula) -> dict[int, Step]:
    """Those that may be zero."""
    maps = (step for step in formula.steps if step.op in DIVISIONS and step.numel)
    divisors = (step.operands[1] for step in maps if not step.dtype.is_floating_point)
    known = StepIntervals(formula, Intervals())
    return {at: formula.steps[at] for at in divisors if known[at].holds(0).value}


def dividing_scalars(formula: Formula) -> list[int]:
    """The slots of the numbers that integers are divided by. The host checks these itself."""
    scalars = (position for position, step in enumerate(formula.steps) if step.kind == "scalar")
    divisors = _integer_divisors(formula)
    return [slot for slot, position in enumerate(scalars) if position in divisors]


def with_checks(
    formula: Formula, indices: bool = True, divisors: bool = False
) -> tuple[Formula, tuple[Check, ...]]:
    """Append int64 outputs: the smallest and the largest of each index, and whether a divisor has no zero."""
    steps, outputs = list(formula.steps), list(formula.outputs)
    checks: dict[Hashable, Check] = {}

    def append(step: Step) -> int:
        steps.append(step)
        return len(steps) - 1

    def extreme(name: str, position: int) -> int:
        while shape := steps[position].shape:
            attr = Reduce(name, len(shape) - 1)
            position = append(Step("reduce", attr, shape[:-1], steps[position].dtype, (position,)))
        return append(Step("map", "cast", (), torch.int64, (position,)))

    for index, check in _unproved_indices(formula, StepIntervals(formula, Intervals())) if indices else ():
        if (key := (index, check.source_shape[check.axis], check.wraps)) not in checks:
            checks[key] = check
            outputs += [extreme("min", index), extreme("max", index)]
    for position, divisor in _integer_divisors(formula).items() if divisors else ():
        if divisor.kind != "scalar":
            checks[position] = DivisorCheck(divisor.shape)
            is_nonzero = append(Step("map", "cast", divisor.shape, torch.bool, (position,)))
            outputs.append(extreme("min", is_nonzero))
    return Formula(tuple(steps), tuple(outputs)), tuple(checks.values())
