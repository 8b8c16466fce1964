"""What a program runs, in words."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from .. import ir
from ..analysis import access
from ..ir import Buffer
from ..ir.kernels import CpuKernel, GpuKernel, Kernel
from ..ir.tasks import size_in_bytes
from ..library.source import indented
from ..schedule import costs
from . import notation
from .module import Call, Module


def readable_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} PiB"


def explain(module: Module, backend: str, checks: int, seconds: Callable[[bool], float]) -> str:
    """`seconds` takes whether far tiles are skipped."""
    program = module.program
    names = notation.buffer_names(program)
    lines = [f"backend: {backend}", "formula:", *(f"  {line}" for line in notation.formulas(program))]
    lines.append("inputs:" if program.inputs else "inputs: none")
    lines += [f"  {names[buffer]}: {notation.describe(buffer)}" for buffer in program.inputs]
    if any(kernel.seconds for kernel in program.kernels):
        dense, local = (costs.readable_seconds(seconds(skips)) for skips in (False, True))
        lines.append(f"estimated time: {dense}" + f", or about {local} if is_local" * (local != dense))
    lines += [*program.notes, f"kernels: {len(module.written)}"]
    for _, calls in itertools.groupby(module.written, key=lambda x: (x.function, {*x.kernel.task.buffers()})):
        lines += _kernel(list(calls), names)
    lines.append(f"temporaries: {len(program.temporaries())}")
    for each in program.temporaries():
        lines.append(f"  {names[each]}: {notation.describe(each)}, {readable_bytes(size_in_bytes(each))}")
    if program.repeats_scans:
        lines.append("slow: a scan that is too large to store is computed afresh for each of its elements")
    if any(kernel.count is not None for kernel in program.kernels):
        lines.append("the result's length is read back with one wait on the device")
    if checks:
        lines.append(f"bounds checks: {checks}, read back with one wait on the device")
    return "\n".join(lines)


def _tile(kernel: Kernel) -> str:
    if isinstance(kernel, CpuKernel):  # where a program's lanes belong to one variable at a time
        return " or ".join(dict.fromkeys(map(str, kernel.blocks.values()))) or "1"
    shared, lanes = (kernel.shared, kernel.lanes) if isinstance(kernel, GpuKernel) else (frozenset(), 1)
    own = [str(block) for each, block in kernel.blocks.items() if each not in shared]
    last = dict.fromkeys(str(block) for each, block in kernel.blocks.items() if each in shared)
    return " x ".join(filter(None, [*own, " or ".join(last)])) or str(lanes)


def _kernel(calls: Sequence[Call], names: dict[Buffer, str]) -> list[str]:
    """Several are the passes of a sort, or the levels of a tree."""
    call, kernel = calls[0], calls[0].kernel
    written = dict.fromkeys(names[target.buffer] for target in kernel.task.targets)
    shape = ["no tile" if kernel.task.is_left_to_torch else f"tile {_tile(kernel)}"]
    if isinstance(kernel, CpuKernel):
        shape.append(f"{kernel.programs} programs")
    if isinstance(kernel, GpuKernel) and not kernel.task.is_left_to_torch:
        shape += [f"{kernel.programs} programs", f"{kernel.warps} warp{'s' * (kernel.warps > 1)}"]
    if kernel.split is not None:
        shape.append(f"{kernel.split.extent} parts")
    if kernel.strips is not None:
        shape.append(f"{len(kernel.strips.values)} strips")
    if calls[1:]:
        shape.append(f"{len(calls)} passes")
    if kernel.gate is not None:
        (flag,) = access.loads_in(ir.walk([kernel.gate]))
        shape.append(f"{'if' if kernel.runs_if(True) else 'unless'} {names[flag.buffer]}")
    if kernel.seconds:
        shape.append(f"about {costs.readable_seconds(kernel.seconds)}")
    head = f"  {call.function.name} -> {', '.join(written)}: {', '.join(shape)}"
    return [head, *indented([kernel.summary, *kernel.notes])]
