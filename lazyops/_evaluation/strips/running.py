"""Runs the steps that `planning.py` lists."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lazyops._codegen.vocabulary import stored_elements
from lazyops._compat import torch_internals
from lazyops._evaluation.strips import merging
from lazyops._evaluation.strips.planning import Call, Launch, Loop, program_for, workspace_of
from lazyops._graph import FlatGraph
from lazyops._graph.derived import Derived
from lazyops._options import Setting

Launcher = Callable[[FlatGraph, Sequence[Tensor], Sequence[float], Setting], list[Tensor]]


class Runner:
    def __init__(self, setting: Setting, launch: Launcher) -> None:
        """`launch` takes the flat graphs that have no opaque node."""
        self._setting, self._launch, self._workspace = setting, launch, workspace_of(setting)
        self._is_repeated = False

    def __call__(self, flat: FlatGraph, tensors: Sequence[Tensor], scalars: Sequence[float]) -> list[Tensor]:
        with torch_internals.without_torch_functions(), torch_internals.without_autocast(), torch.no_grad():
            return self._run(flat, [x.detach() for x in tensors], scalars)

    def _run(self, flat: FlatGraph, given: Sequence[Tensor], scalars: Sequence[float]) -> list[Tensor]:
        if not flat.has_opaque:
            return self._launch(flat, given, scalars, self._setting)
        data = sum(stored_elements(x.shape, x.stride()) * x.itemsize for x in given)
        steps, results = program_for(flat, data, self._workspace, self._is_repeated)
        tensors, numbers = dict(enumerate(given)), dict(enumerate(scalars))
        for step, unused in steps:
            if isinstance(step, Launch):
                tensors.update(zip(step.results, self._derived(step.derived, tensors, numbers), strict=True))
            elif isinstance(step, Call):
                tensors.update(self._call(step, [tensors[slot] for slot in step.operands]))
            else:
                tensors.update(self._loop(step, tensors, numbers))
            for slot in unused:
                tensors.pop(slot, None)
        return [tensors[slot].contiguous() for slot in results]

    def _derived(
        self, derived: Derived, tensors: dict[int, Tensor], numbers: dict[int, float]
    ) -> list[Tensor]:
        return self._run(
            derived.flat, [tensors[k] for k in derived.tensors], [numbers[k] for k in derived.scalars]
        )

    def _call(self, call: Call, operands: Sequence[Tensor]) -> dict[int, Tensor]:
        found = call.operation(*operands)
        # A gradient may be a view of an operand, or be broadcast.
        taken = {torch_internals.memory_of(x) for x in operands}
        return {
            slot: x.clone() if torch_internals.memory_of(x := found[part].detach()) in taken else x
            for part, slot in call.results.items()
        }

    def _loop(self, loop: Loop, tensors: dict[int, Tensor], numbers: dict[int, float]) -> dict[int, Tensor]:
        states: list[merging.State | None] = [None] * len(loop.targets)
        outer, self._is_repeated = self._is_repeated, self._is_repeated or loop.repeats
        for body in loop.bodies:
            for strip in range(body.strips):
                own = dict(tensors)
                for slot, (source, axis, span) in body.slices.items():
                    own[slot] = own[source].narrow(axis, span.start(strip), span.length)
                starts = {slot: span.start(strip) for slot, span in body.starts.items()}
                parts = self._derived(body.derived, own, numbers | starts)
                for k, target in enumerate(loop.targets):
                    states[k] = target.merge(states[k], parts[: target.parts], body.span.start(strip))
                    del parts[: target.parts]
        self._is_repeated = outer
        pairs = zip(loop.targets, states, strict=True)
        return {x.slot: merging.finished(x.node, state or ()) for x, state in pairs}
