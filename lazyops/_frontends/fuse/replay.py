"""Repeats a call of a pure function without running its body, which costs more than a small kernel does."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops import _options
from lazyops._codegen.runtime import Plan
from lazyops._compat import torch_internals, torch_modes
from lazyops._evaluation import plans, strides
from lazyops._evaluation.evaluate import evaluate_flat
from lazyops._evaluation.recording import Dense
from lazyops._frontends.fuse import stages
from lazyops._frontends.fuse.loops import Loops
from lazyops._frontends.fuse.outcome import Outcome, Result
from lazyops._frontends.fuse.purity import Description, Opaque
from lazyops._frontends.fuse.trace import Trace
from lazyops._graph import FlatGraph, Node, device_of, flatten

MAX_REPLAYS = 64


class _View(NamedTuple):
    function: Callable[..., Any]
    slot: int
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class _Shortcut(NamedTuple):
    """Straight from the call's tensors to the plan, while the circumstances are the same."""

    circumstances: Hashable
    # Weak, so that it goes when the cache of plans lets it go.
    plan: weakref.ref[Plan]
    views: Sequence[_View]
    # For each input of the plan, its slot and whether its address is a multiple of 16.
    inputs: list[tuple[int, bool]]
    scalars: list[float]
    placements: Sequence[strides.Placement | None]

    def results(self, tensors: list[Tensor]) -> list[Tensor] | None:
        plan = self.plan()
        if plan is None or _circumstances() != self.circumstances or torch_modes.is_intercepted():
            return None
        if self.views:
            tensors = _with_views(tensors, self.views)
        inputs = []
        for slot, is_aligned in self.inputs:
            tensor = tensors[slot]
            address = tensor.data_ptr()
            if not address or (address % 16 == 0) is not is_aligned or tensor.is_neg():
                return None
            inputs.append(tensor)
        results = plan(inputs, self.scalars)
        return strides.placed(results, self.placements) if self.placements else results


def _circumstances() -> Hashable:
    """What decides how a flat graph runs, beside what a replay's key holds."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    return deterministic, _options.choices(), torch_internals.in_forward_mode()


def _with_views(tensors: Sequence[Tensor], views: Sequence[_View]) -> list[Tensor]:
    tensors = list(tensors)
    for function, slot, args, kwargs in views:
        tensors.append(function(tensors[slot], *args, **kwargs))
    return tensors


def _start_alike(base: Tensor, view: Tensor) -> bool:
    """A view as another dtype has demands on the address, which torch must check."""
    return base.data_ptr() == view.data_ptr() and base.dtype is view.dtype


@dataclass(slots=True)
class _Replay:
    """Slots number the call's tensors, then the views."""

    views: list[_View]
    flat: FlatGraph
    slots: list[int]
    scalars: list[float]
    device: torch.device
    dense: Dense
    # The type of the tuple that is returned, if it is one.
    container: Callable[[Sequence[Tensor]], Any] | None
    shortcut: _Shortcut | None = None

    def run(self, tensors: list[Tensor]) -> Any:
        shortcut = self.shortcut
        results = (shortcut and shortcut.results(tensors)) or self._evaluate(tensors)
        return results[0] if self.container is None else self.container(results)

    def _evaluate(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        tensors = _with_views(tensors, self.views)
        inputs = [tensors[slot] for slot in self.slots]
        moved = [tensor if tensor.ndim else tensor.to(self.device) for tensor in inputs]
        results = evaluate_flat(self.flat, moved, self.scalars, self.device, self.dense)
        records = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        is_direct = not records and not torch_internals.in_forward_mode()
        if is_direct and all(x is y and not x.is_neg() for x, y in zip(inputs, moved, strict=True)):
            self.shortcut = self._shortcut(tensors)
        return results

    def _shortcut(self, tensors: Sequence[Tensor]) -> _Shortcut | None:
        flat, slots, scalars, views = self.flat, self.slots, self.scalars, self.views
        placements: Sequence[strides.Placement | None] = ()
        if arranged := strides.arranged(flat, self.dense.strides):
            derived, placements = arranged
            flat, slots, scalars = derived.given(slots, scalars)
        layouts = plans.layouts_of([tensors[slot] for slot in slots])
        if (found := plans.existing_plan(flat, layouts, self.device)) is None:
            return None
        plan, order = found
        # A view costs as much as a launch, and one that starts where its base does adds nothing to a plan.
        if plan.takes_addresses:
            bases = list(range(len(tensors) - len(views)))
            for view in views:
                bases.append(bases[view.slot])
            if all(_start_alike(tensors[bases[slot]], tensors[slot]) for slot in slots):
                slots, views = [bases[slot] for slot in slots], []
        inputs = [(slot, is_aligned) for slot, (_, is_aligned) in zip(slots, layouts, strict=True)]
        arguments = order.arguments(inputs, scalars)
        return _Shortcut(_circumstances(), weakref.ref(plan), views, *arguments, placements)


class Replays:
    def __init__(self) -> None:
        self._known: dict[Hashable, _Replay] = {}
        # The calls that were all one loop of small values, and whether they must still be traced.
        self._plain: dict[Hashable, bool] = {}

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        description, key = Description(), None
        is_modal = torch_internals.in_autocast() or torch_modes.has_foreign_function_modes()
        if not is_modal and not torch_internals.in_transform():
            state = torch.is_grad_enabled(), torch.get_default_dtype(), torch_internals.default_device()
            with torch_internals.without_torch_functions():
                try:
                    key = state, len(args), description.key((function, *args, *kwargs.items()))
                except Opaque:
                    pass
                else:
                    if replay := self._known.get(key):
                        return replay.run(description.tensors)
        # A checkpoint must find the same tensors saved in both of its passes.
        may_be_plain = key is not None and not torch_internals.checkpoint_hooks()
        is_plain = may_be_plain and key in self._plain
        if is_plain and not self._plain[key]:
            return function(*args, **kwargs)
        trace = Trace(is_pure=key is not None)
        trace.loops = loops = Loops(trace.values, starts_in_torch=is_plain)
        outcome = trace.record(function, args, kwargs)
        if may_be_plain and not is_plain and loops.was_all_of_it(description.tensors):
            _remember(self._plain, key, loops.differs_undecorated())
            del trace, loops, outcome
            return self.call(function, args, kwargs)  # so that the first result has the same bits as the rest
        if (
            key is not None
            and not loops.has_run
            and (replay := _replay_of(trace, outcome, description.tensors))
        ):
            _remember(self._known, key, replay)
        return outcome.finish()


def _remember(known: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(known) >= MAX_REPLAYS:
        known.clear()
    known[key] = value


def _roots(trace: Trace, outcome: Outcome) -> list[Node] | None:
    """Those of the one program that is all of the call, if there is such a program."""
    outline, nodes, listing = outcome.outline, outcome.nodes(), trace.values.last_listing
    if listing is not None and outline is listing[1] and trace.evaluations == 1:
        return [listing[0]]
    items = outline if isinstance(outline, tuple) else (outline,)
    is_plain = len(items) == len(nodes) > 0 and all(isinstance(item, Result) for item in items)
    return nodes if is_plain and not trace.evaluations and outcome.is_one_program() else None


def _replay_of(trace: Trace, outcome: Outcome, tensors: Sequence[Tensor]) -> _Replay | None:
    """None unless the call is one program, on views of the described tensors, and gives nothing else."""
    outline, nodes = outcome.outline, _roots(trace, outcome)
    if trace.views is None or nodes is None:
        return None
    slots = {id(tensor): slot for slot, tensor in enumerate(tensors)}
    views = []
    for count, view in enumerate(trace.views, len(tensors)):
        if id(view.base) not in slots:
            return None
        views.append(_View(view.function, slots[id(view.base)], view.args, view.kwargs))
        slots[id(view.result)] = count
    flat, leaves, scalars = flatten(nodes)
    if any(id(leaf.data) not in slots for leaf in leaves):
        return None
    container = getattr(outline, "_make", type(outline)) if isinstance(outline, tuple) else None
    with torch_internals.without_torch_functions():
        dense = stages.dense_code(nodes, leaves)
    inputs = [slots[id(leaf.data)] for leaf in leaves]
    return _Replay(views, flat, inputs, scalars, device_of(nodes[0]), dense, container)
