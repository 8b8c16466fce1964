"""Checks of indices and of integer divisors, as extra outputs of the formula.

Kernels clamp every index that is not provably in range, so a bad one never touches memory, and divide by 1
in place of 0. The extremes of each are computed beside the result, and the runtime raises before it returns.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch

from ..ir.elementwise import DIVISIONS
from ..ir.formula import Formula, Step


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
    axes = (axis for axis, target in enumerate(gather.attr[0]) if target is None)
    return zip(axes, gather.operands[1:], strict=True)


def provably_in_range(formula: Formula, index: int, size: int) -> bool:
    step = formula.steps[index]
    while step.kind in ("view", "gather"):
        step = formula.steps[step.operands[0]]
    if step.kind == "iota":
        return step.shape[0] <= size
    if step.kind in ("sort", "select"):
        return formula.steps[step.operands[0]].shape[-1] <= size
    return step.kind == "reduce" and step.attr[0] in ("argmax", "argmin") and formula.extent(step) <= size


def _integer_divisors(formula: Formula) -> dict[int, Step]:
    """Those that may be zero. Lengths, which the compiler's own divisions take, are known not to be."""
    found = {}
    for step in formula.steps:
        if step.kind == "map" and step.attr in DIVISIONS and not step.dtype.is_floating_point and step.numel:
            divisor = known = formula.steps[step.operands[1]]
            while known.kind == "view" or (known.attr == "cast" and known.dtype.itemsize >= 4):
                known = formula.steps[known.operands[0]]
            if known.kind not in ("size", "constant") or not 1 <= abs(float(known.attr)) < 2**31:
                found[step.operands[1]] = divisor
    return found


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
            attr = (name, len(shape) - 1)
            position = append(Step("reduce", attr, shape[:-1], steps[position].dtype, (position,)))
        return append(Step("map", "cast", (), torch.int64, (position,)))

    for step in formula.steps if indices else ():
        if step.kind != "gather" or step.attr[1] == "clamp" or step.numel == 0:
            continue
        shape = formula.steps[step.operands[0]].shape
        for axis, index in indexed_axes(step):
            key = (index, shape[axis], step.attr[1])
            if key not in checks and not provably_in_range(formula, index, shape[axis]):
                checks[key] = IndexCheck(shape, axis, wraps=step.attr[1] == "wrap")
                outputs += [extreme("min", index), extreme("max", index)]
    for position, divisor in _integer_divisors(formula).items() if divisors else ():
        if divisor.kind != "scalar":
            checks[position] = DivisorCheck(divisor.shape)
            outputs.append(
                extreme("min", append(Step("map", "cast", divisor.shape, torch.bool, (position,))))
            )
    return Formula(tuple(steps), tuple(outputs)), tuple(checks.values())
