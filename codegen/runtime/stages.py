"""When a module's temporaries are allocated and released, and which launches follow each other directly."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..emit.module import Call, Module
from ..ir import Buffer
from ..ir.sizes import round_up
from ..ir.tasks import dense_buffer, size_in_bytes

# An allocation costs about as much as a launch, so small temporaries share one, which lasts the whole call.
MAX_POOLED_BYTES = 2**19
MAX_POOL_BYTES = 2**22
ALIGNMENT = 256


class Place(NamedTuple):
    """A call's tensors have slots in a list that starts with its inputs and outputs. Offsets are in bytes."""

    slot: int
    offset: int = 0


@dataclass
class Stage:
    allocate: list[Buffer] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    release: list[Buffer] = field(default_factory=list)


def buffers_of(call: Call) -> list[Buffer]:
    return [value for value in call.arguments.values() if isinstance(value, Buffer)]


def needing_tensors(module: Module) -> set[Buffer]:
    """Those that torch works on, for which an address is not enough."""
    in_torch = {
        buffer for call in module.written if call.kernel.task.is_left_to_torch for buffer in buffers_of(call)
    }
    return in_torch | {call.kernel.count.buffer for call in module.written if call.kernel.count is not None}


def arrange(module: Module, takes_addresses: bool) -> tuple[list[Stage], dict[Buffer, Place]]:
    program, temporaries = module.program, module.program.temporaries()
    apart = needing_tensors(module) if takes_addresses else set(temporaries)
    offsets, size = _pooled([buffer for buffer in temporaries if buffer not in apart])
    own = [buffer for buffer in temporaries if buffer not in offsets]
    pool = dense_buffer("pool", (size,), torch.uint8)
    places = {each: Place(slot) for slot, each in enumerate([*program.inputs, *program.outputs, *own, pool])}
    places |= {buffer: Place(places[pool].slot, offset) for buffer, offset in offsets.items()}
    stages = _stages(module.calls, own)
    if offsets:
        stages[0].allocate.append(pool)
    return stages, places


def held_bytes(stages: Sequence[Stage], size_of: Callable[[Buffer], int] = size_in_bytes) -> Iterator[int]:
    """Those of the temporaries that exist while each stage runs."""
    held = 0
    for stage in stages:
        held += sum(map(size_of, stage.allocate))
        yield held
        held -= sum(map(size_of, stage.release))


def _pooled(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    offsets, end = {}, 0
    for buffer in sorted(buffers, key=size_in_bytes):
        size = round_up(size_in_bytes(buffer), ALIGNMENT)
        if size <= MAX_POOLED_BYTES and end + size <= MAX_POOL_BYTES:
            offsets[buffer], end = end, end + size
    return offsets, end


def _stages(calls: Sequence[Call], temporaries: Sequence[Buffer]) -> list[Stage]:
    """No allocation moves ahead of a release, so the peak is that of releasing each after its last use."""
    uses = [(Stage(calls=[call]), buffers_of(call)) for call in calls]
    first = {buffer: stage for stage, buffers in reversed(uses) for buffer in buffers}
    last = {buffer: stage for stage, buffers in uses for buffer in buffers}
    for buffer in temporaries:
        first[buffer].allocate.append(buffer)
        last[buffer].release.append(buffer)
    joined: list[Stage] = []
    for stage, _ in uses:
        if joined and _can_join(joined[-1], stage):
            joined[-1].allocate += stage.allocate
            joined[-1].calls += stage.calls
            joined[-1].release += stage.release
        else:
            joined.append(stage)
    return joined


def _can_join(earlier: Stage, later: Stage) -> bool:
    in_torch = earlier.calls[-1].kernel.task.is_left_to_torch or later.calls[0].kernel.task.is_left_to_torch
    return not in_torch and later.calls[0].kernel.count is None and not (earlier.release and later.allocate)
