"""Runs a flat graph as a node of torch's autograd. Its derivatives and batches are flat graphs too."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lazyops._codegen.vocabulary import span
from lazyops._compat import torch_internals, torch_modes
from lazyops._evaluation import copies, overlaps, strides
from lazyops._evaluation.plans import Setting
from lazyops._evaluation.recording import Dense, Part, Recording, Tape, recording_of
from lazyops._gradients.differentiation import Results
from lazyops._graph import FlatGraph, batching
from lazyops._graph.derived import Derived


def run(
    flat: FlatGraph, tensors: Sequence[Tensor], scalars: Sequence[float], setting: Setting, dense: Dense
) -> Sequence[Tensor]:
    in_transform, records = torch_internals.in_transform(), torch.is_grad_enabled()
    if in_transform:
        torch_modes.refuse_functionalization()
    else:
        tensors = [torch_internals.unwrapped(tensor) for tensor in tensors]
    wanted = tuple([records and tensor.requires_grad for tensor in tensors])
    is_reverse_only = not (in_transform or torch_internals.in_forward_mode())
    if is_reverse_only and True not in wanted:
        return strides.launch(flat, tensors, scalars, setting, dense.strides)
    memories = [
        overlaps.memory_behind(x) if flag and not in_transform else None
        for x, flag in zip(tensors, wanted, strict=True)
    ]
    if any(memory is not None for memory in memories):
        pairs = list(zip(tensors, memories, strict=True))
        layouts = tuple(None if memory is None else (len(memory), x.stride()) for x, memory in pairs)
        tensors = [x if memory is None else memory for x, memory in pairs]
        derived = overlaps.reading_memory(flat, layouts)
        dense = Dense(dense.strides, is_derivative=dense.is_derivative)
        outputs = run(*derived.given(tensors, scalars), setting, dense)
        overlaps.refuse_late_hooks([x for x, memory in pairs if memory is not None], outputs)
        return outputs
    given = tuple(map(Tensor.stride, tensors))
    recording = recording_of(flat, given, wanted, dense, is_reverse_only)
    if recording.copied and (cut := copies.excerpts(flat, given, recording.copied)):
        excerpts, rest = cut
        parts = run(*excerpts.given(tensors, scalars), setting, Dense(is_derivative=dense.is_derivative))
        private = (k for k, slot in enumerate(rest.tensors) if slot >= len(tensors) or slot in dense.private)
        dense = dense._replace(tape=None, private=frozenset(private))
        return run(*rest.given([*tensors, *parts], scalars), setting, dense)
    tensors = [copies.copy_of(x) if slot in recording.copied else x for slot, x in enumerate(tensors)]
    calls = [
        _Call(recording, part, dense.tape, scalars, setting, is_reverse_only) for part in recording.parts
    ]
    if recording.forward is not None:
        _forward_together(recording.forward, calls, tensors)
    results: dict[int, Tensor] = {}
    for call in calls:
        # An edge that no gradient takes would still make autograd run, and free, the graph behind it.
        flags = zip(tensors, wanted, call.part.wanted, strict=True)
        own = [x.detach() if has_gradient and not gets_one else x for x, has_gradient, gets_one in flags]
        outputs = (_Evaluation if in_transform else _QuickEvaluation).apply(call, *own)
        results.update(zip(call.part.outputs, outputs, strict=False))
    return [results[position] for position in range(len(results))]


def _forward_together(forward: Derived, calls: Sequence[_Call], tensors: Sequence[Tensor]) -> None:
    wanted = tuple(each for call in calls for each in call.part.strides)
    with torch.no_grad():
        outputs = iter(strides.launch(*forward.given(tensors, calls[0].scalars), calls[0].setting, wanted))
    for call in calls:
        call.ready.append(tuple(itertools.islice(outputs, len(call.part.differentiation.outputs))))


def _run_batched(
    derived: Derived,
    tensors: Sequence[Any],
    scalars: Sequence[float],
    setting: Setting,
    batches: Sequence[Tensor | None],
    wanted: strides.Wanted = (),
) -> tuple[Sequence[Tensor], list[bool]]:
    """Where `batches` has a tensor, that takes the argument's place and has a leading batch axis."""
    size = next(len(batch) for batch in batches if batch is not None)
    has_batch = tuple(batches[slot] is not None for slot in derived.tensors)
    batched, flags = batching.batched(derived.flat, size, has_batch)
    merged = [tensor if batch is None else batch for tensor, batch in zip(tensors, batches, strict=True)]
    shapes = (derived.flat.steps[output][2] for output in derived.flat.outputs)
    wanted = tuple(
        (span(shape, own), *own) if flag and own is not None else own
        for own, shape, flag in zip(wanted, shapes, flags, strict=False)
    )
    program = batched.given(*derived.arguments(merged, scalars))
    return run(*program, setting, Dense(wanted, is_derivative=True)), flags


@dataclass(frozen=True, eq=False)
class _Call:
    recording: Recording
    part: Part
    tape: Tape | None
    scalars: Sequence[float]
    setting: Setting
    is_reverse_only: bool
    # The outputs, if they have been computed. They are handed over, since they will refer to this.
    ready: list[tuple[Tensor, ...]] = field(default_factory=list)

    def gradient_strides(self, gradients: Sequence[Tensor | None], inputs: Sequence[int]) -> strides.Wanted:
        pairs = zip(self.part.outputs, gradients, strict=False)
        given = tuple((output, gradient.stride()) for output, gradient in pairs if gradient is not None)
        found = {} if self.tape is None else self.tape.gradient_strides(given)
        return tuple(found.get(slot, self.recording.gradient_strides[slot]) for slot in inputs)

    def derivatives(
        self, results: Results, tensors: Sequence[Any], count: int, wanted: strides.Wanted = ()
    ) -> list[Tensor | None]:
        found: list[Tensor | None] = [None] * count
        derived, positions = results
        if not positions:
            return found
        # The forward pass has checked the indices.
        setting = self.setting._replace(check_bounds=False)
        with torch_internals.without_torch_functions():
            tensors = [None if x is None else torch_internals.with_storage(x) for x in tensors]
            batches = [None if x is None else torch_internals.legacy_batch(x) for x in tensors]
            if any(batch is not None for batch in batches):
                values, flags = _run_batched(derived, tensors, self.scalars, setting, batches)
                values = [
                    torch_internals.as_legacy_batch(x) if flag else x
                    for x, flag in zip(values, flags, strict=True)
                ]
            else:
                dense = Dense(wanted, is_derivative=True)
                values = run(*derived.given(tensors, self.scalars), setting, dense)
        for position, value in zip(positions, values, strict=True):
            found[position] = value
        return found


def _given(tensors: Sequence[Tensor | None]) -> tuple[bool, ...]:
    return tuple([tensor is not None for tensor in tensors])


class _Evaluation(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        if call.ready:
            return call.ready.pop()
        program = call.part.differentiation.forward.given(tensors, call.scalars)
        return tuple(strides.launch(*program, call.setting, call.part.strides))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        call, *tensors = arguments
        ctx.call, ctx.counts = call, (len(tensors), len(outputs))
        ctx.set_materialize_grads(False)
        differentiation = call.part.differentiation
        is_read = differentiation.reads.__contains__
        inputs = (x if is_read(slot) or not call.is_reverse_only else None for slot, x in enumerate(tensors))
        saved = (*inputs, *(outputs[position] for position in differentiation.saved))
        ctx.save_for_backward(*saved)
        ctx.is_linear = not differentiation.saved and not differentiation.reads and call.is_reverse_only
        wanted = ctx.needs_input_grad[1:]
        if torch_internals.in_forward_mode():
            ctx.save_for_forward(*saved)
            wanted = tuple(tensor.is_floating_point() for tensor in tensors)
        ctx.differentiable = differentiation.differentiable(wanted)
        ctx.mark_non_differentiable(
            *(x for x, flag in zip(outputs, ctx.differentiable, strict=True) if not flag)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, (inputs, _) = ctx.call, ctx.counts
        wanted = torch_internals.gradients_asked_for(ctx, inputs)
        results = call.part.differentiation.gradients(_given(gradients), wanted)
        laid_out = call.gradient_strides(gradients, results.positions)
        # With nothing saved, torch allows any number of backward passes.
        saved = [None] * inputs if ctx.is_linear else ctx.saved_tensors
        return None, *call.derivatives(results, (*saved, *gradients), inputs, laid_out)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, (_, outputs) = ctx.call, ctx.counts
        results = call.part.differentiation.tangents(_given(tangents), ctx.differentiable)
        return tuple(call.derivatives(results, (*ctx.saved_tensors, *tangents), outputs))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], call: _Call, *tensors: Tensor) -> Any:
        batches = [
            None if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        outputs, flags = _run_batched(
            call.part.differentiation.forward, tensors, call.scalars, call.setting, batches, call.part.strides
        )
        return tuple(outputs), tuple(0 if flag else None for flag in flags)


def in_older_form(function: Any) -> Any:
    """The autograd function without `setup_context`. It is quicker to call, but `torch.func` refuses it."""
    compute, setup_context = function.forward, function.setup_context

    def forward(ctx: Any, *arguments: Any) -> Any:
        outputs = compute(*arguments)
        setup_context(ctx, arguments, outputs)
        return outputs

    methods = {each.__name__: staticmethod(each) for each in (forward, function.backward, function.jvp)}
    return type(function.__name__, (torch.autograd.Function,), methods)


_QuickEvaluation = in_older_form(_Evaluation)
