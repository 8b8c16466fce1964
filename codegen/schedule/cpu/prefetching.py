"""Asks early for the memory that a processor would not see coming: short runs that lie far apart."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ... import ir
from ...analysis import access, affine
from ...ir import Load, Var
from ...ir.kernels import CpuKernel
from ...ir.tasks import size_in_bytes
from ..planner import Context

TERMS_AHEAD = 6


@dataclass(frozen=True)
class Limits:
    # Processors follow shorter steps and longer runs by themselves.
    min_step_bytes: int = 2048
    max_run_bytes: int = 2048
    # A smaller buffer is likely to be in the cache.
    min_bytes: int = 2**21


def planned(kernel: CpuKernel, context: Context) -> CpuKernel:
    task, forms, limits = kernel.task, affine.Forms(), context.limits(Limits)
    lane = next((axis for axis in task.axes if axis in kernel.in_lanes), None)
    if lane is None or kernel.sweep or task.action != "store":
        return kernel

    def is_run(place: Load) -> bool:
        return forms.address(place).step(lane) == 1 and not access.loads_in(ir.walk(place.args))

    def is_far(place: Load, over: Var) -> bool:
        step, size = forms.address(place).step(over) or 0, place.dtype.itemsize
        is_short = min(kernel.blocks[lane], lane.extent) * size <= limits.max_run_bytes
        is_large = size_in_bytes(place.buffer) >= limits.min_bytes
        return is_short and is_large and step * size >= limits.min_step_bytes

    # The stores of a tile would otherwise wait for their lines, with no other work to do meanwhile.
    is_tile = kernel.whole and task.folds() and not kernel.unroll
    early = {target: target for target in task.targets if is_tile and is_run(target)}
    for read in filter(is_run, access.loads_in(ir.walk(task.values))):
        over = ir.ordered(read.free)[-1]
        if over not in task.axes and is_far(read, over):
            (early[read],) = access.loads_in(ir.substitute([read], over, over + TERMS_AHEAD))
    return replace(kernel, prefetched=early)
