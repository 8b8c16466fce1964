"""Runs a flat graph as a node of torch's autograd. Its derivatives and batches are flat graphs too."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops._codegen.vocabulary import span
from lazyops._compat import torch_internals, torch_modes
from lazyops._compat.torch_dynamo import entry_point
from lazyops._evaluation import copies, overlaps, strides
from lazyops._evaluation.launchers import Launcher
from lazyops._evaluation.meetings import Meeting
from lazyops._evaluation.plans import Setting
from lazyops._evaluation.recording import MAX_RECORDINGS, Dense, Part, Recording, Tape, recording_of
from lazyops._gradients.differentiation import Flags, Results
from lazyops._graph import FlatGraph, batching
from lazyops._graph.derived import Derived, Strides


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
    route = route_of(flat, tuple(map(Tensor.stride, tensors)), wanted, dense, setting, is_reverse_only)
    if route.overlapping and not in_transform:
        memories = [
            overlaps.memory_behind(x) if k in route.overlapping else None for k, x in enumerate(tensors)
        ]
        if any(memory is not None for memory in memories):
            return _run_on_memories(flat, tensors, scalars, setting, dense, memories)
    if route.excerpts:
        excerpts, rest = route.excerpts
        parts = run(*excerpts.given(tensors, scalars), setting, Dense(is_derivative=dense.is_derivative))
        private = (k for k, slot in enumerate(rest.tensors) if slot >= len(tensors) or slot in dense.private)
        dense = dense._replace(tape=None, private=frozenset(private))
        return run(*rest.given([*tensors, *parts], scalars), setting, dense)
    tensors = route.with_copies(tensors)
    if is_reverse_only:
        return route.recorded(tensors, scalars, route.forward(tensors, scalars))
    (node,) = route.nodes
    outputs = (_Evaluation if in_transform else _QuickEvaluation).apply(_Call(node, scalars), *tensors)
    return list(outputs[: len(node.part.outputs)])


def _run_on_memories(
    flat: FlatGraph,
    tensors: Sequence[Tensor],
    scalars: Sequence[float],
    setting: Setting,
    dense: Dense,
    memories: Sequence[Tensor | None],
) -> Sequence[Tensor]:
    pairs = list(zip(tensors, memories, strict=True))
    layouts = tuple(None if memory is None else (len(memory), x.stride()) for x, memory in pairs)
    tensors = [x if memory is None else memory for x, memory in pairs]
    dense = Dense(dense.strides, is_derivative=dense.is_derivative)
    outputs = run(*overlaps.reading_memory(flat, layouts).given(tensors, scalars), setting, dense)
    overlaps.refuse_late_hooks([x for x, memory in pairs if memory is not None], outputs)
    return outputs


class Route:
    """All that calls share if they differ only in their data."""

    def __init__(
        self,
        flat: FlatGraph,
        given: tuple[Strides, ...],
        wanted: Flags,
        dense: Dense,
        setting: Setting,
        is_reverse_only: bool,
    ) -> None:
        recording = recording_of(flat, given, wanted, dense, is_reverse_only)
        shapes = (shape for kind, _, shape, _, _ in flat.steps if kind == "input")
        layouts = enumerate(zip(shapes, given, strict=True))
        self.overlapping = {k for k, layout in layouts if wanted[k] and strides.overlaps_itself(*layout)}
        self.copied = sorted(recording.copied)
        self._copies_keep_strides = all(given[k] == recording.gradient_strides[k] for k in self.copied)
        self.excerpts = copies.excerpts(flat, given, recording.copied) if self.copied else None
        self.nodes = [_Node(recording, part, dense.tape, setting, wanted) for part in recording.parts]
        forward = recording.forward or recording.parts[0].differentiation.forward
        self.forward = Launcher(forward, setting, tuple(x for part in recording.parts for x in part.strides))
        self._count = len(flat.outputs)
        self._leaders = {part.leader for part in recording.parts if part.leader is not None}

    def can_copy_late(self, tensors: Sequence[Tensor]) -> bool:
        """Whether `forward` has the same plan for these inputs as for those that `run` gives it."""
        is_aligned = not any(tensors[slot].data_ptr() % 16 for slot in self.copied)
        return is_aligned and self._copies_keep_strides and not self.overlapping and not self.excerpts

    def with_copies(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = list(tensors)
        for slot in self.copied:
            tensors[slot] = copies.copy_of(tensors[slot])
        return tensors

    def recorded(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], outputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """The results, from what `forward` has given. So a GPU works while autograd takes its notes."""
        results: list[Any] = [None] * self._count
        start, meetings = 0, {leader: Meeting() for leader in self._leaders}
        for number, node in enumerate(self.nodes):
            own, stop = tensors, start + node.outputs
            meeting = meetings.get(number if node.part.leader is None else node.part.leader)
            if node.detached:
                own = [x.detach() if slot in node.detached else x for slot, x in enumerate(tensors)]
            found = _Recorded.apply((_Call(node, scalars, meeting), outputs[start:stop]), *own)
            for position, result in zip(node.part.outputs, found, strict=False):
                results[position] = result
            start = stop
        return results


route_of = functools.lru_cache(maxsize=MAX_RECORDINGS)(Route)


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


class _Node:
    """One node of autograd, and the backward passes that it has been asked for."""

    def __init__(
        self, recording: Recording, part: Part, tape: Tape | None, setting: Setting, wanted: Flags
    ) -> None:
        self.part, self.setting = part, setting
        self._tape, self._like_inputs = tape, recording.gradient_strides
        differentiation = part.differentiation
        self.inputs, self.outputs = len(wanted), len(differentiation.outputs)
        # An edge that no gradient takes would still make autograd run, and free, the graph behind it.
        self.detached = {slot for slot, flag in enumerate(wanted) if flag and not part.wanted[slot]}
        self.unread = [slot for slot in range(self.inputs) if slot not in differentiation.reads]
        self.constant = [k for k, flag in enumerate(differentiation.differentiable(part.wanted)) if not flag]
        self._passes: dict[Hashable, _Pass] = {}

    def backward_pass(self, wanted: Flags, arrivals: Sequence[_Arrival]) -> _Pass:
        """For its own gradients, which come first, and those that other nodes have left to it."""
        key = tuple([(x.node, *[None if g is None else g.stride() for g in x.gradients]) for x in arrivals])
        if (found := self._passes.get((wanted, key))) is None:
            own, *others = (each.node.part.differentiation for each in arrivals)
            results = own.gradients_with(others, [_given(each.gradients) for each in arrivals], wanted)
            pairs = (pair for x in arrivals for pair in zip(x.node.part.outputs, x.gradients, strict=False))
            arriving = tuple(
                (output, gradient.stride()) for output, gradient in pairs if gradient is not None
            )
            by_tape = {} if self._tape is None else self._tape.gradient_strides(tuple(sorted(arriving)))
            laid_out = tuple(by_tape.get(slot, self._like_inputs[slot]) for slot in results.positions)
            found = self._passes[wanted, key] = _Pass(results, self.inputs, self.setting, laid_out)
        return found


class _Arrival(NamedTuple):
    node: _Node
    saved: Sequence[Tensor | None]
    gradients: Sequence[Tensor | None]


class _Pass:
    """A flat graph of derivatives, which gives some of `count` values."""

    def __init__(self, results: Results, count: int, setting: Setting, wanted: strides.Wanted = ()) -> None:
        self._positions, self._count = results.positions, count
        # The forward pass has checked the indices.
        self._launcher = Launcher(results.derived, setting._replace(check_bounds=False), wanted)
        self._dense = Dense(wanted, is_derivative=True)

    def __call__(self, tensors: Sequence[Any], scalars: Sequence[float]) -> list[Tensor | None]:
        found: list[Tensor | None] = [None] * self._count
        if self._positions:
            with torch_internals.without_torch_functions():
                values = self._values(tensors, scalars)
            for position, value in zip(self._positions, values, strict=True):
                found[position] = value
        return found

    def _values(self, tensors: Sequence[Any], scalars: Sequence[float]) -> Sequence[Tensor]:
        launcher = self._launcher
        is_last = not (
            torch.is_grad_enabled() or torch_internals.in_transform() or torch_internals.in_forward_mode()
        )
        if is_last and (results := launcher.again(tensors, scalars)) is not None:
            return results
        tensors = [None if x is None else torch_internals.with_storage(x) for x in tensors]
        batches = [None if x is None else torch_internals.legacy_batch(x) for x in tensors]
        if any(batch is not None for batch in batches):
            values, flags = _run_batched(launcher.derived, tensors, scalars, launcher.setting, batches)
            pairs = zip(values, flags, strict=True)
            return [torch_internals.as_legacy_batch(x) if flag else x for x, flag in pairs]
        if is_last:
            return launcher([None if x is None else torch_internals.unwrapped(x) for x in tensors], scalars)
        return run(*launcher.derived.given(tensors, scalars), launcher.setting, self._dense)


@dataclass(eq=False, slots=True)
class _Call:
    """`torch.func` would look into a tuple."""

    node: _Node
    scalars: Sequence[float]
    meeting: Meeting | None = None


def _given(tensors: Sequence[Tensor | None]) -> tuple[bool, ...]:
    return tuple([tensor is not None for tensor in tensors])


@entry_point
def _backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    node, meeting = ctx.call.node, ctx.call.meeting
    # With nothing saved, torch allows any number of backward passes.
    saved = [None] * node.inputs if ctx.is_linear else ctx.saved_tensors
    arrivals, tensors = [_Arrival(node, saved, gradients)], [*saved, *gradients]
    if meeting and node.part.leader is None:
        arrivals += meeting.collect()
    elif meeting and meeting.leave(arrivals[0]):
        return (None,) * (1 + node.inputs)
    for other in arrivals[1:]:
        for slot in node.unread:
            tensors[slot] = other.saved[slot] if tensors[slot] is None else tensors[slot]
        tensors += (*other.saved[node.inputs :], *other.gradients)
    backward_pass = node.backward_pass(torch_internals.gradients_asked_for(ctx, node.inputs), arrivals)
    return None, *backward_pass(tensors, ctx.call.scalars)


class _Recorded(torch.autograd.Function):
    """For reverse mode alone. Its outputs have been computed."""

    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, Sequence[Tensor]], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, outputs = given
        node = ctx.call.node
        if ctx.call.meeting and node.part.leader is None:
            ctx.call.meeting.lead(ctx)
        saved: list[Tensor | None] = list(tensors)
        for slot in node.unread:
            saved[slot] = None
        for position in node.part.differentiation.saved:
            saved.append(outputs[position])
        ctx.is_linear = len(saved) == len(node.unread)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if node.constant:
            ctx.mark_non_differentiable(*[outputs[position] for position in node.constant])
        return tuple(outputs)

    backward = staticmethod(_backward)


class _Evaluation(torch.autograd.Function):
    """For forward mode and transforms, where any input may have a derivative."""

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        part = call.node.part
        program = part.differentiation.forward.given(tensors, call.scalars)
        return tuple(strides.launch(*program, call.node.setting, part.strides))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        call, *tensors = arguments
        ctx.call, ctx.is_linear = call, False
        ctx.set_materialize_grads(False)
        differentiation = call.node.part.differentiation
        saved = (*tensors, *(outputs[position] for position in differentiation.saved))
        ctx.save_for_backward(*saved)
        wanted = ctx.needs_input_grad[1:]
        if torch_internals.in_forward_mode():
            ctx.save_for_forward(*saved)
            wanted = tuple(tensor.is_floating_point() for tensor in tensors)
        ctx.differentiable = differentiation.differentiable(wanted)
        ctx.mark_non_differentiable(
            *(x for x, flag in zip(outputs, ctx.differentiable, strict=True) if not flag)
        )

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        node = ctx.call.node
        results = node.part.differentiation.tangents(_given(tangents), ctx.differentiable)
        forward_pass = _Pass(results, node.outputs, node.setting)
        return tuple(forward_pass((*ctx.saved_tensors, *tangents), ctx.call.scalars))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], call: _Call, *tensors: Tensor) -> Any:
        batches = [
            None if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        part, setting = call.node.part, call.node.setting
        outputs, flags = _run_batched(
            part.differentiation.forward, tensors, call.scalars, setting, batches, part.strides
        )
        return tuple(outputs), tuple(0 if flag else None for flag in flags)


def in_older_form(function: Any) -> Any:
    """The autograd function without `setup_context`. It is quicker to call, but `torch.func` refuses it."""
    compute, setup_context = function.forward, function.setup_context

    def forward(ctx: Any, *arguments: Any) -> Any:
        outputs = compute(*arguments)
        setup_context(ctx, arguments, outputs)
        return outputs

    methods = {"forward": forward, "backward": function.backward, "jvp": function.jvp}
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type(function.__name__, (torch.autograd.Function,), members)


_QuickEvaluation = in_older_form(_Evaluation)
