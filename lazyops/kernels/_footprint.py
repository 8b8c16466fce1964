"""A formula that is ready to be evaluated again and again, and the memory that one evaluation takes."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lazyops._codegen import ir
from lazyops._codegen.ir.program import Kernel, size_in_bytes
from lazyops._codegen.lower import bounds
from lazyops._codegen.runtime import stages
from lazyops._codegen.runtime.backends import backend_for
from lazyops._compat import torch_internals
from lazyops._evaluation import plans
from lazyops._evaluation.evaluate import setting_for
from lazyops._expansion import Layout
from lazyops._graph import Recipe, with_data
from lazyops._tensor import LazyTensor

# Torch's CUDA allocator rounds a request up to this, and may give a large one a block that is 1 MiB larger.
_GRANULE, _LARGE = 512, 2**20


def allocated(size: int, device: torch.device) -> int:
    """The most that a request for so many bytes takes."""
    if device.type != "cuda":
        return size
    return -(-size // _GRANULE) * _GRANULE + (_LARGE if size > _LARGE else 0)


class Prepared:
    """It reads its inputs at each call, and records no gradient."""

    def __init__(self, formula: LazyTensor) -> None:
        self._recipe, self._tensors, self._scalars = with_data([formula._node], formula.device)
        self._setting = setting_for(self._recipe, formula.device)

    def __call__(self) -> Tensor:
        return plans.launch(self._recipe, self._tensors, self._scalars, self._setting)[0]

    def reading(self, moves: Sequence[tuple[Tensor, Tensor]]) -> Prepared:
        """The same formula, on the second of each pair in place of the first. They share their storage."""
        other = copy.copy(self)
        for old, new in moves:
            memory, distance = torch_internals.memory_of(old), new.storage_offset() - old.storage_offset()
            other._tensors = [
                x.as_strided(x.shape, x.stride(), x.storage_offset() + distance)
                if torch_internals.memory_of(x) == memory
                else x
                for x in other._tensors
            ]
        return other

    def peak_bytes(self) -> int:
        """Of its result and temporaries, from its schedule. Nothing is compiled or run."""
        return _peak_bytes(self._recipe, plans.layouts_of(self._tensors), self._setting)


@functools.lru_cache(maxsize=plans.MAX_PLANS)
def _peak_bytes(recipe: Recipe, layouts: tuple[Layout, ...], setting: plans.Setting) -> int:
    formula, _ = plans.for_compiler(recipe, layouts, setting.device, False)
    backend = backend_for(setting.backend, setting.device, setting.precision)
    module = backend.generate(bounds.with_checks(formula)[0] if setting.check_bounds else formula)

    def total(buffers: list[ir.Buffer]) -> int:
        return sum(allocated(size_in_bytes(buffer), setting.device) for buffer in buffers)

    held = peak = total(list(module.program.outputs))
    for stage in stages.arrange(module, backend.takes_addresses)[0]:
        held += total(stage.allocate)
        blocks = [
            _block_bytes(call.kernel, setting.device) for call in stage.calls if setting.backend == "torch"
        ]
        peak = max(peak, held + max(blocks, default=0))
        held -= total(stage.release)
    return peak


def _block_bytes(kernel: Kernel, device: torch.device) -> int:
    """The torch backend keeps a block of each value in memory, where compiled code has registers."""
    return sum(
        allocated(node.dtype.itemsize * math.prod(kernel.blocks.get(axis, 1) for axis in node.free), device)
        for node in kernel.task.nodes()
        if isinstance(node, ir.Apply | ir.Load | ir.Part)
    )
