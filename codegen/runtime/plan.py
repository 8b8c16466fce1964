"""A formula made ready for exact shapes and strides: calling it only allocates and launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from codegen import bounds
from codegen.formula import Formula
from codegen.ir import Buffer, Param
from codegen.program import dense_buffer
from codegen.runtime import memory
from codegen.runtime.backends import Backend, Launch
from codegen.runtime.cache import KernelCache

kernel_cache = KernelCache()


class _Stage(NamedTuple):
    """One launch. Tensors are named by their slots in a list that starts with the inputs and outputs."""

    allocate: list[tuple[int, tuple[int, ...], torch.dtype]]
    launch: Launch
    tensors: list[int]
    numbers: list[int]
    release: list[int]


class Plan:
    def __init__(self, formula: Formula, backend: Backend, check_bounds: bool) -> None:
        self.device = backend.device
        self.output_bytes = formula.output_bytes
        self.calls = 0
        results = (formula.steps[output] for output in formula.outputs)
        self._results = [dense_buffer("out", step.shape, step.dtype) for step in results]
        self._require_room()

        formula, self._checks = bounds.with_checks(formula) if check_bounds else (formula, ())
        module = backend.generate(formula)
        loaded = kernel_cache.get(
            f"{backend.toolchain()}\n{module.functions}\n{module.definitions}",
            build=lambda: backend.build(module),
            load=lambda built: backend.load(module, built),
        )
        program = module.program
        temporaries = program.temporaries()
        slots = {
            buffer: slot for slot, buffer in enumerate([*program.inputs, *program.outputs, *temporaries])
        }
        self._outputs = [(buffer.shape, buffer.dtype) for buffer in program.outputs]
        self._unallocated = [None] * len(temporaries)
        self._stages = []
        users: dict[Buffer, list[_Stage]] = {buffer: [] for buffer in slots}
        for call in module.calls:
            buffers = [value for value in call.arguments.values() if isinstance(value, Buffer)]
            numbers = [value.slot for value in call.arguments.values() if isinstance(value, Param)]
            self._stages.append(
                _Stage([], backend.launcher(loaded, call), [slots[b] for b in buffers], numbers, [])
            )
            for buffer in buffers:
                users[buffer].append(self._stages[-1])
        for buffer in temporaries:
            users[buffer][0].allocate.append((slots[buffer], buffer.shape, buffer.dtype))
            users[buffer][-1].release.append(slots[buffer])

    def _require_room(self) -> None:
        if self.output_bytes >= memory.CHECKED_FROM_BYTES:
            memory.require_room(self._results, self.device)

    def __call__(self, inputs: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
        device = self.device
        if self.calls:
            kernel_cache.hits += 1
        self.calls += 1
        if self.output_bytes >= memory.CHECKED_FROM_BYTES and device.type == "cpu":
            self._require_room()
        try:
            outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._outputs]
        except torch.OutOfMemoryError as error:
            raise memory.too_large(self._results, device) from error
        slots: list[Any] = [*inputs, *outputs, *self._unallocated]
        for allocate, launch, tensors, numbers, release in self._stages:
            for slot, shape, dtype in allocate:
                slots[slot] = torch.empty(shape, dtype=dtype, device=device)
            launch([slots[slot] for slot in tensors], [scalars[slot] for slot in numbers])
            for slot in release:
                slots[slot] = None
        if not self._checks:
            return outputs
        extremes = torch.stack(outputs[len(self._results) :]).view(-1, 2).tolist()
        for check, (smallest, largest) in zip(self._checks, extremes, strict=True):
            check.verify(smallest, largest)
        return outputs[: len(self._results)]
