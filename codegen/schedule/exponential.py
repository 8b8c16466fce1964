"""Tiles for the matrix exponential: a matrix to a thread if it is tiny, and else to a program."""

from __future__ import annotations

import torch

from codegen import ir
from codegen.ir import Load
from codegen.program import Kernel, Task, next_power_of_two
from codegen.schedule.choice import Resources

MAX_THREAD_SIZE = 4
MAX_SIZE = 64
MIN_TILE = 16
THREADS = 32
# By the tile's side, for the exponential and for its derivative.
WARPS = {16: (1, 1), 32: (2, 4), 64: (4, 8)}
REGISTERS: dict[int, int] = {}


def obstacle(size: int, dtype: torch.dtype) -> str | None:
    """Why no kernel takes such matrices."""
    if dtype.is_complex:
        return "Triton has no complex numbers"
    if size > MAX_SIZE:
        return f"matrices larger than {MAX_SIZE} x {MAX_SIZE} do not fit on chip"
    return None


def kernel(task: Task, resources: Resources) -> Kernel:
    """A lone matrix gets a batch axis too, so that it shares the kernel of every other batch."""
    target, is_derivative = task.targets[0], len(task.values) == 2
    count, size, _ = target.buffer.shape
    batch, row, column = (ir.var(0, k, n, target.args[0].dtype) for k, n in enumerate((count, size, size)))
    index = (batch, *target.args[1:]) if size <= MAX_THREAD_SIZE else (batch, row, column)
    result, *operands = (ir.load(x.buffer, index) for x in (target, *task.values) if isinstance(x, Load))
    task = Task((batch,), (result,), tuple(operands), task.action)
    subject = "Derivative of the matrix exponential" if is_derivative else "Matrix exponential"
    if size <= MAX_THREAD_SIZE:
        summary = f"{subject}: each thread holds a matrix, in float64."
        return Kernel("expm", task, {batch: THREADS}, summary, warps=1, fuses=True)
    side = max(next_power_of_two(size), MIN_TILE)
    return Kernel(
        "expm",
        task,
        {row: side, column: side},
        f"{subject}: each program holds a matrix, and multiplies on the tensor cores.",
        warps=WARPS[side][is_derivative],
        fuses=True,
        whole=(row, column),
        registers=REGISTERS.get(side),
    )
