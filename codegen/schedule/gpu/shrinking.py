"""Smaller tiles for the direct kernels that have overrun a resource of the device."""

from __future__ import annotations

import math
from dataclasses import replace

from ...ir.kernels import GpuKernel
from ..choice import Resources


def as_needed(kernel: GpuKernel, resources: Resources) -> GpuKernel:
    """It must come before the kernel's loop is split or summed in two levels, which follow from the tile."""
    steps = resources.retry_of(kernel.name).steps
    if steps and kernel.registers and resources.architecture.is_measured:  # no other has a cap
        kernel, steps = replace(kernel, registers=None), steps - 1
    for _ in range(steps):
        kernel = _smaller(kernel)
    return replace(kernel, origin=(resources.task_number, kernel.name))


def _smaller(kernel: GpuKernel) -> GpuKernel:
    own = {each: block for each, block in kernel.blocks.items() if each not in kernel.shared}
    width = max((kernel.blocks[each] for each in kernel.shared), default=1)
    largest = max(own, key=own.__getitem__, default=None)
    if largest is not None and own[largest] > 2 and math.prod(own.values()) * width > 32 * kernel.warps:
        return replace(kernel, blocks=kernel.blocks | {largest: own[largest] // 2})
    # The windows' strips are part of their layout, and shrink where that is chosen.
    return kernel if kernel.name == "windows" else replace(kernel, unroll={})
