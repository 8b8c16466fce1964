"""The memory that one evaluation takes, from its schedule. Nothing is compiled or run."""

from __future__ import annotations

import math

import torch

from .. import ir
from ..ir.formula import Formula
from ..ir.kernels import Kernel
from ..ir.tasks import size_in_bytes
from ..lower import bounds
from . import stages
from .backends import Backend

# Torch's CUDA allocator rounds a request up to this, and may give a large one a block that is 1 MiB larger.
_GRANULE, _LARGE = 512, 2**20


def allocated(size: int, device: torch.device) -> int:
    """The most that a request for so many bytes takes."""
    if device.type != "cuda":
        return size
    return -(-size // _GRANULE) * _GRANULE + (_LARGE if size > _LARGE else 0)


def peak_bytes(formula: Formula, backend: Backend, check_bounds: bool) -> int:
    module = backend.generate(bounds.with_checks(formula)[0] if check_bounds else formula)

    def total(buffers: list[ir.Buffer]) -> int:
        return sum(allocated(size_in_bytes(buffer), backend.device) for buffer in buffers)

    held = peak = total(list(module.program.outputs))
    for stage in stages.arrange(module, backend.takes_addresses)[0]:
        held += total(stage.allocate)
        in_torch = [] if backend.takes_addresses else stage.calls
        peak = max(peak, held + max((_block_bytes(x.kernel, backend.device) for x in in_torch), default=0))
        held -= total(stage.release)
    return peak


def _block_bytes(kernel: Kernel, device: torch.device) -> int:
    """The torch backend keeps a block of each value in memory, where compiled code has registers."""
    return sum(
        allocated(node.dtype.itemsize * math.prod(kernel.blocks.get(axis, 1) for axis in node.free), device)
        for node in kernel.task.nodes()
        if isinstance(node, ir.Apply | ir.Load | ir.Part)
    )
