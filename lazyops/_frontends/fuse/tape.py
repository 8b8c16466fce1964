"""The graph that torch's autograd would have recorded, without its data.

It tells which inputs torch would hold by reference, and which strides it would give to their gradients.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lazyops._evaluation.strides import dense_like
from lazyops._frontends.fuse import layouts
from lazyops._graph import Node, Shape
from lazyops._graph.derived import Strides
from lazyops._graph.elementwise import is_inexact

MAX_TAPES = 256


@dataclass(eq=False, slots=True)
class Twin:
    """A value as torch would have made it. Only a `layer` refers to nodes, and so keeps tensors alive.

    Without a `call`, each operand's gradient is laid out like that operand.
    """

    shape: Shape
    strides: Strides
    operands: Sequence[Twin | None] = ()
    call: layouts.Call | None = None
    position: int = 0
    layer: Any = None
    time: int = field(default_factory=itertools.count().__next__)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A formula that is pickled leaves it behind."""
        return type(None), ()


def twin_of(node: Node) -> Twin | None:
    """A node inside one of torch's operations has none."""
    twin: Twin | None = node.twin
    return twin


class _Entry(NamedTuple):
    shape: Shape
    strides: Strides
    operands: tuple[int | None, ...]
    call: layouts.Call | None
    position: int


@dataclass(frozen=True)
class Tape:
    """Its steps are in the order in which torch would have run them."""

    steps: tuple[_Entry, ...]
    outputs: tuple[int | None, ...]
    inputs: tuple[int | None, ...]

    @staticmethod
    def of(outputs: Sequence[Node], inputs: Sequence[Node]) -> Tape | None:
        """None if a gradient starts or ends in the middle of an operation."""
        floats = [x for x in outputs if is_inexact(x.dtype)]
        if not all(map(twin_of, [*floats, *(x for x in inputs if x.data.requires_grad)])):
            return None
        twins: list[Twin] = list({x.twin for x in outputs} - {None})
        seen = {None, *twins}
        for twin in twins:  # which grows
            for operand in twin.operands:
                if operand is not None and operand not in seen:
                    seen.add(operand)
                    twins.append(operand)
        twins.sort(key=operator.attrgetter("time"))
        places: dict[Twin | None, int] = {}
        steps: list[_Entry] = []
        for place, twin in enumerate(twins):
            places[twin] = place
            operands = tuple(map(places.get, twin.operands))
            steps.append(_Entry(twin.shape, twin.strides, operands, twin.call, twin.position))
        ends = [tuple([places.get(x.twin) for x in side]) for side in (outputs, inputs)]
        return Tape(tuple(steps), *ends)

    def held(self, outputs: tuple[int, ...]) -> Collection[int]:
        reached, held = {self.outputs[each] for each in outputs}, set[int | None]()
        for place, step in reversed(list(enumerate(self.steps))):
            if place in reached:
                reached.update(step.operands)
                if step.call is not None and step.operands:
                    is_held_view = step.call.is_view and place in held
                    held.update(step.operands[k] for k in ((0,) if is_held_view else step.call.held))
        return {slot for slot, place in enumerate(self.inputs) if place is not None and place in held}

    def operation(self, output: int) -> Hashable:
        place = self.outputs[output]
        if place is None or (call := (step := self.steps[place]).call) is None or not call.held:
            return "output", output
        return call, place + step.position  # its results are adjacent, from the last

    @functools.lru_cache(maxsize=MAX_TAPES)  # noqa: B019 (equal tapes share an entry)
    def gradient_strides(self, given: tuple[tuple[int, Strides], ...]) -> Mapping[int, Strides]:
        arrived: dict[int | None, Strides] = {}

        def send(place: int | None, strides: Strides | None) -> None:
            if place is None or strides is None:
                return
            shape, old = self.steps[place].shape, arrived.get(place)
            if old is None:
                arrived[place] = strides
            elif old != dense_like(shape, old):  # or else autograd adds in place
                terms = [torch.empty_strided(shape, each, device="meta") for each in (old, strides)]
                arrived[place] = layouts.call_of(torch.add, terms, {})[0].strides(0, shape)

        for output, strides in given:
            send(self.outputs[output], strides)
        for place, step in reversed(list(enumerate(self.steps))):
            if place in arrived and step.operands:
                for operand, sent in zip(step.operands, self._sent(step, arrived[place]), strict=True):
                    send(operand, sent)
        return {slot: arrived[place] for slot, place in enumerate(self.inputs) if place in arrived}

    def _sent(self, step: _Entry, strides: Strides) -> Sequence[Strides | None]:
        operands = [None if place is None else self.steps[place] for place in step.operands]
        if step.call is None:
            return [x and dense_like(x.shape, x.strides) for x in operands]
        shapes = [None if x is None else x.shape for x in operands]
        return step.call.gradient_strides(step.position, step.shape, strides, shapes)
