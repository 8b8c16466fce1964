"""Repeats a call of a pure function without running its body, which costs more than a small kernel does."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops import _options
from lazyops._compat import torch_internals, torch_modes
from lazyops._evaluation import autograd, plans
from lazyops._evaluation.evaluate import evaluate_flat
from lazyops._evaluation.launchers import KnownPlan, Launcher
from lazyops._evaluation.recording import Dense
from lazyops._frontends.fuse import attention, stages
from lazyops._frontends.fuse.loops import Loops
from lazyops._frontends.fuse.outcome import Outcome, Result
from lazyops._frontends.fuse.purity import Description, Opaque
from lazyops._frontends.fuse.trace import Trace
from lazyops._graph import FlatGraph, Node, device_of, flatten
from lazyops._graph.derived import Derived

MAX_REPLAYS = 64


class _View(NamedTuple):
    function: Callable[..., Any]
    slot: int
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    # Of its results, of which `split` has several.
    length: int


class _Shortcut(NamedTuple):
    """Straight from the call's tensors to the plan, while the options are the same."""

    choices: Hashable
    known: KnownPlan
    # Whether the plan reads any of the views.
    needs_views: bool
    # If gradients are recorded.
    route: autograd.Route | None


def _pieces(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (result,) if isinstance(result, Tensor) else result


def _with_views(tensors: Sequence[Tensor], views: Sequence[_View]) -> list[Tensor]:
    tensors = list(tensors)
    for function, slot, args, kwargs, _ in views:
        tensors += _pieces(function(tensors[slot], *args, **kwargs))
    return tensors


@dataclass(slots=True)
class _Replay:
    """Slots number the call's tensors, then the seeds of its random numbers, then the views."""

    draws: list[Callable[[], Tensor]]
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
        if self.draws:
            tensors = [*tensors, *(draw() for draw in self.draws)]
        results = self._by_shortcut(tensors) or self._evaluate(tensors)
        return results[0] if self.container is None else self.container(results)

    def _by_shortcut(self, tensors: list[Tensor]) -> list[Tensor] | None:
        if self.shortcut is None or torch_internals.in_forward_mode():
            return None
        choices, known, needs_views, route = self.shortcut
        if _options.choices() != choices:
            return None
        if needs_views:
            tensors = _with_views(tensors, self.views)
        outputs = known.results(tensors, self.scalars)
        if route is None or outputs is None:
            return outputs
        # All that only the backward pass needs comes after the launch.
        if self.views and not needs_views:
            tensors = _with_views(tensors, self.views)
        return route.recorded(
            route.with_copies([tensors[slot] for slot in self.slots]), self.scalars, outputs
        )

    def _evaluate(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        tensors = _with_views(tensors, self.views)
        inputs = [tensors[slot] for slot in self.slots]
        moved = [tensor if tensor.ndim else tensor.to(self.device) for tensor in inputs]
        results = evaluate_flat(self.flat, moved, self.scalars, self.device, self.dense)
        if self.flat.has_complex:  # whose plan takes other tensors
            return results
        is_plain = all(x is y is torch_internals.unwrapped(x) for x, y in zip(inputs, moved, strict=True))
        if is_plain and not torch_internals.in_forward_mode() and not torch_modes.is_intercepted():
            self.shortcut = self._shortcut(tensors, inputs)
        return results

    def _shortcut(self, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> _Shortcut | None:
        setting, route = plans.setting_on(self.device), None
        wanted = tuple(torch.is_grad_enabled() and tensor.requires_grad for tensor in inputs)
        if any(wanted):
            route = autograd.route_of(
                self.flat, tuple(map(Tensor.stride, inputs)), wanted, self.dense, setting, True
            )
            if not route.can_copy_late(inputs):
                return None
            launcher = route.forward.taking(self.slots, len(self.scalars))
        else:
            derived = Derived(self.flat, tuple(self.slots), tuple(range(len(self.scalars))))
            launcher = Launcher(derived, setting, self.dense.strides)
        given = len(tensors) - sum(view.length for view in self.views)
        owners = list(range(given))
        for view in self.views:
            owners += [owners[view.slot]] * view.length
        if (known := KnownPlan.of(launcher, tensors, owners)) is None:
            return None
        return _Shortcut(_options.choices(), known, any(slot >= given for slot, _ in known.inputs), route)


class Replays:
    def __init__(self) -> None:
        self._known: dict[Hashable, _Replay] = {}
        # The calls that were all one loop of small values, and whether they must still be traced.
        self._plain: dict[Hashable, bool] = {}

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        description, key = Description(), None
        has_modes = torch_internals.has_function_modes()
        is_modal = torch_internals.in_autocast() or (has_modes and torch_modes.has_foreign_function_modes())
        if not is_modal and not torch_internals.in_transform():
            device = torch_internals.default_device() if has_modes else None
            with torch_internals.without_torch_functions():
                try:
                    described = description.key((function, *args, *kwargs.items()))
                    key = torch.is_grad_enabled(), torch.get_default_dtype(), device, len(args), described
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
        trace = Trace(key is not None, attention.allows_torchs_kernels())
        trace.loops = loops = Loops(trace.values, starts_in_torch=is_plain)
        outcome = trace.record(function, args, kwargs)
        if not description.is_unchanged():
            return outcome.finish()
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
    tensors = [*tensors, *(seed.tensor for seed in trace.seeds)]
    slots = {id(tensor): slot for slot, tensor in enumerate(tensors)}
    views = []
    for view in trace.views:
        if id(view.base) not in slots:
            return None
        pieces = _pieces(view.result)
        views.append(_View(view.function, slots[id(view.base)], view.args, view.kwargs, len(pieces)))
        slots |= {id(piece): slot for slot, piece in enumerate(pieces, len(tensors))}
        tensors = [*tensors, *pieces]
    flat, leaves, scalars = flatten(nodes)
    if any(id(leaf.data) not in slots for leaf in leaves):
        return None
    container = getattr(outline, "_make", type(outline)) if isinstance(outline, tuple) else None
    with torch_internals.without_torch_functions():
        dense = stages.dense_code(nodes, leaves)
    inputs = [slots[id(leaf.data)] for leaf in leaves]
    draws = [seed.draw for seed in trace.seeds]
    return _Replay(draws, views, flat, inputs, scalars, device_of(nodes[0]), dense, container)
