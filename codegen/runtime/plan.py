"""A formula made ready for exact shapes and strides: calling it only allocates and launches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..ir.formula import Formula
from ..ir.tasks import dense_buffer, size_in_bytes
from ..lower import bounds
from ..pipeline import Generated
from ..schedule.config import Picks
from . import memory, stages, tuning
from .backends import Backend, Launch
from .cache.kernels import compiling, kernel_cache


class _Stage(NamedTuple):
    """Tensors are named by their slots."""

    allocate: list[tuple[int, Callable[[], torch.Tensor]]]
    launch: Launch
    release: list[int]
    # If the stage fills a result whose length is known only now, the tensor that ends with that length.
    length_in: int | None


def _peak_bytes(arranged: Sequence[stages.Stage]) -> int:
    held = peak = 0
    for stage in arranged:
        held += sum(map(size_in_bytes, stage.allocate))
        peak = max(peak, held)
        held -= sum(map(size_in_bytes, stage.release))
    return peak


class Plan:
    def __init__(self, formula: Formula, backend: Backend, check_bounds: bool) -> None:
        self.device = backend.device
        self.output_bytes = formula.output_bytes
        self.calls = 0
        results = (formula.steps[output] for output in formula.outputs)
        self._results = [dense_buffer("out", step.shape, step.dtype) for step in results]
        if self.output_bytes >= memory.CHECKED_FROM_BYTES:
            memory.require_room(self._results, self.device)
        checks_divisors = self.device.type == "cpu"  # as torch does
        self._dividing_scalars = bounds.dividing_scalars(formula) if checks_divisors else []
        with compiling():
            formula, self._checks = bounds.with_checks(formula, check_bounds, checks_divisors)
            self._is_proved = bounds.proof_from_numbers(formula, self._checks)
            winners = backend.winners(formula)
            self._prepare(formula, backend, winners or {})
        self._untuned = (formula, backend) if winners is None else None

    def _tune(self, inputs: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        with compiling():
            is_captured = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if self._untuned is None or is_captured:  # which allows no wait
                return
            formula, backend = self._untuned

            def trial(picks: Picks) -> tuple[Generated, tuning.Call]:
                plan = copy.copy(self)
                return plan._prepare(formula, backend, picks), partial(plan._as_trial, inputs, scalars)

            if winners := tuning.tuned(formula, trial, backend):
                self._prepare(formula, backend, winners)
            self._untuned = None

    def _as_trial(self, inputs: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
        self.calls, self._untuned = 0, None  # so it counts no hit
        return self(inputs, scalars)

    def _prepare(self, formula: Formula, backend: Backend, picks: Picks) -> Generated:
        generated, loaded = backend.compiled(formula, kernel_cache, picks)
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
        self._temporary_bytes = _peak_bytes(arranged)
        # Linux grants more than it has, and then kills the process. A GPU's allocator refuses by itself.
        is_large = self.output_bytes + self._temporary_bytes >= memory.CHECKED_FROM_BYTES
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
        if self.calls:
            kernel_cache.hits += 1
        self.calls += 1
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
