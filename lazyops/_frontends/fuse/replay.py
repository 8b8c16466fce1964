"""Repeats a call of a pure function without running its body, which costs more than a small kernel does."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyops._compat import torch_internals, torch_modes
from lazyops._evaluation.replays import Replay, View, pieces_of
from lazyops._frontends.fuse import attention, stages
from lazyops._frontends.fuse.loops import Loops
from lazyops._frontends.fuse.outcome import Outcome, Result
from lazyops._frontends.fuse.purity import Description, Opaque
from lazyops._frontends.fuse.trace import Trace
from lazyops._graph import Node, device_of, flatten

MAX_REPLAYS = 64


class Replays:
    def __init__(self) -> None:
        self._known: dict[Hashable, Replay] = {}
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
                        return replay.run(description.tensors, replay.numbers)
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


def _replay_of(trace: Trace, outcome: Outcome, tensors: Sequence[Tensor]) -> Replay | None:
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
        pieces = pieces_of(view.result)
        views.append(View(view.function, slots[id(view.base)], view.args, view.kwargs, len(pieces)))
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
    return Replay(draws, views, flat, inputs, scalars, device_of(nodes[0]), dense, container)
