"""A formula made ready for exact shapes and strides: calling it only allocates and launches."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import ir
from ..ir.formula import Formula
from ..ir.kernels import Kernel
from ..ir.tasks import dense_buffer, size_in_bytes
from ..lower import bounds
from ..pipeline import Generated
from ..schedule.config import Picks
from . import memory, stages, tuning
from .backends import Backend, Generate, Launch
from .cache.kernels import KernelCache, compiling, kernel_cache


class _Stage(NamedTuple):
    """Tensors are named by their slots."""

    allocate: list[tuple[int, Callable[[], torch.Tensor]]]
    launch: Launch
    release: list[int]
    # If the stage fills a result whose length is known only now, the tensor that ends with that length.
    length_in: int | None


class Plan:
    def __init__(
        self, formula: Formula, backend: Backend, check_bounds: bool, cache: KernelCache = kernel_cache
    ) -> None:
        self.device, self._cache = backend.device, cache
        self._output_bytes, self._has_run = formula.output_bytes, False
        results = (formula.steps[output] for output in formula.outputs)
        self._results = [dense_buffer("out", step.shape, step.dtype) for step in results]
        if self._output_bytes >= memory.CHECKED_FROM_BYTES:
            memory.require_room(self._results, self.device)
        checks_divisors = self.device.type == "cpu"  # as torch does
        self._dividing_scalars = bounds.dividing_scalars(formula) if checks_divisors else []
        with compiling():
            formula, self._checks = bounds.with_checks(formula, check_bounds, checks_divisors)
            self._is_proved = bounds.proof_from_numbers(formula, self._checks)
            generate = backend.generator(formula)
            winners = backend.winners(generate)
            generated = self._prepare(backend, generate, winners or {})
        self._untuned = (backend, generate, generated) if winners is None else None

    def _tune(self, inputs: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        with compiling():
            is_captured = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if self._untuned is None or is_captured:  # which allows no wait
                return
            backend, generate, untuned = self._untuned

            def trial(picks: Picks) -> tuple[Generated, tuning.Call]:
                plan = copy.copy(self)
                generated = plan._prepare(backend, generate, picks) if picks else untuned
                return generated, partial(plan._as_trial, inputs, scalars)

            if winners := tuning.tuned(backend.tuning_key(generate), trial, self.device):
                self._prepare(backend, generate, winners)
            self._untuned = None

    def _as_trial(self, inputs: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
        self._has_run, self._untuned = False, None  # so it counts no hit
        return self(inputs, scalars)

    def _prepare(self, backend: Backend, generate: Generate, picks: Picks) -> Generated:
        generated, loaded = backend.compiled(generate, self._cache, picks)
        module, program = generated.module, generated.module.program
        arranged, places = stages.arrange(module, backend.takes_addresses)
        # Whether any tensor that starts at an input's address can stand for it.
        self.takes_addresses = backend.takes_addresses and stages.needing_tensors(module).isdisjoint(
            program.inputs
        )
        is_counted = any(kernel.count is not None for kernel in program.kernels)
        self._outputs = [backend.allocator(buffer) for buffer in program.outputs[is_counted:]]
        self._late_outputs = [None] * is_counted
        self._unallocated = [None] * sum(len(stage.allocate) for stage in arranged)
        self._stages = [
            _Stage(
                [(places[buffer].slot, backend.allocator(buffer)) for buffer in stage.allocate],
                backend.launcher(loaded, stage.calls, places),
                [places[buffer].slot for buffer in stage.release],
                None if (count := stage.calls[0].kernel.count) is None else places[count.buffer].slot,
            )
            for stage in arranged
        ]
        self._context, self._empty_strided = backend.context(), backend.empty_strided()
        self._temporary_bytes = max(stages.held_bytes(arranged), default=0)
        # Linux grants more than it has, and then kills the process. A GPU's allocator refuses by itself.
        is_large = self._output_bytes + self._temporary_bytes >= memory.CHECKED_FROM_BYTES
        self._asks_for_room = is_large and self.device.type == "cpu"
        return generated

    def __call__(self, inputs: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
        try:
            if self._context is None or self._context.is_current():
                return self._run(inputs, scalars)
            with self._context.made_current():
                return self._run(inputs, scalars)
        except (RuntimeError, MemoryError) as error:
            if not memory.is_out_of_memory(error):
                raise
            # Its frames hold all that the call has allocated, for as long as anyone holds the error.
            error.__traceback__ = None
            if isinstance(error, memory.ResultTooLargeError):
                raise error from error.__cause__  # before Python 3.11 a bare raise brings the frames back
            raise memory.too_large_to_compute(self._results, self.device, self._temporary_bytes) from error

    def _run(self, inputs: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
        if self._untuned:
            self._tune(inputs, scalars)
        if self._has_run:
            self._cache.hits += 1
        self._has_run = True
        for slot in self._dividing_scalars:
            bounds.DivisorCheck().verify(iter([scalars[slot]]))
        if self._asks_for_room:
            memory.require_room(self._results, self.device, self._temporary_bytes)
        try:
            outputs = [empty() for empty in self._outputs]
        except RuntimeError as error:
            if not memory.is_out_of_memory(error):
                raise
            raise memory.too_large(self._results, self.device) from error.with_traceback(None)
        slots: list[Any] = [*inputs, *self._late_outputs, *outputs, *self._unallocated]
        for allocate, launch, release, length_in in self._stages:
            for slot, empty in allocate:
                slots[slot] = empty()
            if length_in is not None:  # the last stage
                slots[len(inputs)] = result = self._counted_result(slots[length_in][-1], outputs)
                launch(slots, scalars)
                return [result]
            launch(slots, scalars)
            for slot in release:
                slots[slot] = None
        if not self._checks:
            return outputs
        if not self._is_proved(scalars):
            self._verify(torch.stack(outputs[len(self._results) :]).tolist())
        return outputs[: len(self._results)]

    def _verify(self, extremes: Sequence[int]) -> None:
        found = iter(extremes)
        for check in self._checks:
            check.verify(found)

    def _counted_result(self, count: torch.Tensor, extremes: Sequence[torch.Tensor]) -> torch.Tensor:
        if extremes:
            rows, *found = torch.stack([count, *extremes]).tolist()
            self._verify(found)
        else:
            rows = count.item()
        if rows > memory.most_positions.get():
            raise memory.TooManyPositions(rows)
        shape, dtype = (rows, self._results[0].shape[1]), self._results[0].dtype
        if self.device.type == "cpu" and rows * shape[1] * dtype.itemsize >= memory.CHECKED_FROM_BYTES:
            memory.require_room([dense_buffer("out", shape, dtype)], self.device)
        try:
            return self._empty_strided(shape, (1, max(rows, 1)), dtype)
        except RuntimeError as error:
            if not memory.is_out_of_memory(error):
                raise
            results = [dense_buffer("out", shape, dtype)]
            raise memory.too_large(results, self.device) from error.with_traceback(None)


def peak_bytes(formula: Formula, backend: Backend, check_bounds: bool) -> int:
    """The memory that a call of its plan would take. Nothing is compiled or run."""
    module = backend.generate(bounds.with_checks(formula)[0] if check_bounds else formula)
    arranged, _ = stages.arrange(module, backend.takes_addresses)

    def size_of(buffer: ir.Buffer) -> int:
        return memory.allocated(size_in_bytes(buffer), backend.device)

    peak = 0
    for stage, held in zip(arranged, stages.held_bytes(arranged, size_of), strict=True):
        in_torch = [] if backend.takes_addresses else stage.calls
        peak = max(peak, held + max((_block_bytes(x.kernel, backend.device) for x in in_torch), default=0))
    return sum(map(size_of, module.program.outputs)) + peak


def _block_bytes(kernel: Kernel, device: torch.device) -> int:
    """The torch backend keeps a block of each value in memory, where compiled code has registers."""
    values = (node for node in kernel.task.nodes() if isinstance(node, ir.Apply | ir.Load | ir.Part))
    sizes = (x.dtype.itemsize * math.prod(kernel.blocks.get(axis, 1) for axis in x.free) for x in values)
    return sum(memory.allocated(size, device) for size in sizes)
