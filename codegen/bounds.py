"""Bounds checks for gathers, as extra outputs of the formula.

Kernels clamp every index that is not provably in range, so a bad one never touches memory. The extremes
of each such index are computed beside the result, and the runtime raises before it returns anything.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .formula import Formula, Step


@dataclass(frozen=True)
class Check:
    source_shape: tuple[int, ...]
    axis: int
    wraps: bool

    def verify(self, smallest: int, largest: int) -> None:
        size = self.source_shape[self.axis]
        if largest >= size or smallest < (-size if self.wraps else 0):
            raise IndexError(
                f"index {largest if largest >= size else smallest} is out of range for dimension "
                f"{self.axis} with size {size}, in a tensor of shape {self.source_shape}"
            )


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


def with_checks(formula: Formula) -> tuple[Formula, tuple[Check, ...]]:
    """Append two int64 outputs for each check: the smallest and the largest index."""
    steps, outputs, checks = list(formula.steps), list(formula.outputs), {}

    def append(step: Step) -> int:
        steps.append(step)
        return len(steps) - 1

    def extreme(name: str, position: int) -> int:
        while shape := steps[position].shape:
            attr = (name, len(shape) - 1)
            position = append(Step("reduce", attr, shape[:-1], steps[position].dtype, (position,)))
        return append(Step("map", "cast", (), torch.int64, (position,)))

    for step in formula.steps:
        if step.kind != "gather" or step.attr[1] == "clamp" or step.numel == 0:
            continue
        shape = formula.steps[step.operands[0]].shape
        for axis, index in indexed_axes(step):
            key = (index, shape[axis], step.attr[1])
            if key not in checks and not provably_in_range(formula, index, shape[axis]):
                checks[key] = Check(shape, axis, wraps=step.attr[1] == "wrap")
                outputs += [extreme("min", index), extreme("max", index)]
    return Formula(tuple(steps), tuple(outputs)), tuple(checks.values())
