"""Tiles for the matrix exponential: a matrix to a thread if it is tiny, and else to a program.

Some kernels spill their float64 matrices on every card: with Triton 3.6, from 1.5 to 4.6 KiB a thread at
64 x 64, and 2.3 KiB for the derivative at 4 x 4. The ways that avoid it took 2 to 13 times as long.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import torch

from ... import ir
from ...ir import Load
from ...ir.kernels import GpuKernel
from ...ir.sizes import next_power_of_two
from ...ir.tasks import Task, size_in_bytes
from .. import costs
from ..architectures import Architecture
from ..planner import Answers, Context, only

MAX_THREAD_SIZE = 4
MAX_SIZE = 64
MIN_TILE = 16
THREADS = 32
# By the tile's side, for the exponential and for its derivative.
WARPS = {16: (1, 1), 32: (2, 2), 64: (4, 8)}
# Without tensor cores for float64, a product is written out only if a thread has at most so many entries.
MAX_WRITTEN_ENTRIES = 8
MAX_PLAIN_DERIVATIVE_SIZE = 32
MAX_WARPS = 8
# A warp with one small matrix mostly waits, so it pays to make room for more of them.
SMALL_TILE_REGISTERS = 96
# For the estimate: products of matrices, and the instructions that scale, split and move each entry.
PRODUCTS, ENTRY_INSTRUCTIONS = 5, 170


def _side(size: int) -> int:
    return max(next_power_of_two(size), MIN_TILE)


def obstacle(size: int, dtype: torch.dtype, operands: int, architecture: Architecture) -> str | None:
    """Why no kernel takes such matrices. The derivative has two operands."""
    if dtype.is_complex:
        return "Triton has no complex numbers"
    if size > MAX_SIZE:
        return f"matrices larger than {MAX_SIZE} x {MAX_SIZE} do not fit on chip"
    if size > MAX_THREAD_SIZE and not architecture.multiplies_halves:
        return "Triton does not use this device's tensor cores"
    if operands > 1 and size > MAX_PLAIN_DERIVATIVE_SIZE and not architecture.multiplies_float64:
        return "without tensor cores for float64, a matrix and its derivative do not fit on chip"
    return None


def schedule(task: Task, context: Context) -> Answers:
    kernel, (count, size, _) = _kernel(task, context), task.targets[0].buffer.shape
    side = _side(size) if kernel.whole else size
    entries = count * side**2 * (3 if task.values[1:] else 1)
    if kernel.whole:
        instructions = Counter(plain=entries * ENTRY_INSTRUCTIONS, tensor=entries * 3 * PRODUCTS * side)
    else:
        instructions = Counter(float64=entries * 2 * PRODUCTS * side)
    work = costs.Work(instructions, 2 * size_in_bytes(task.targets[0].buffer))
    return only(replace(kernel, seconds=work.seconds(context.architecture)))


def _kernel(task: Task, context: Context) -> GpuKernel:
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
        return GpuKernel("expm", task, {batch: THREADS}, summary, warps=1, fuses=True)
    side, is_plain = _side(size), not context.architecture.multiplies_float64
    warps = WARPS[side][is_derivative]
    # More warps hold float64 matrices without a spill. For float32 ones they would double the usual time.
    if is_plain and target.dtype == torch.float64 and side > MIN_TILE:
        warps = MAX_WARPS
    is_light = side == MIN_TILE and target.dtype == torch.float32 and not is_derivative
    return GpuKernel(
        "expm",
        task,
        {row: side, column: side},
        f"{subject}: each program holds a matrix, and multiplies on the tensor cores.",
        warps=warps,
        fuses=True,
        float64_in_steps=is_plain and side**2 > MAX_WRITTEN_ENTRIES * THREADS * warps,
        whole=(row, column),
        registers=SMALL_TILE_REGISTERS if is_light else None,
    )
