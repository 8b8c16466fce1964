"""Repeats a call of a pure function without running its body, which costs more than a small kernel does."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops import _torch_internals
from lazyops._cache import cache_info
from lazyops._evaluate import evaluate_recipe
from lazyops._fuse.outcome import Outcome, Result
from lazyops._fuse.purity import Description, Opaque
from lazyops._fuse.trace import Trace
from lazyops._graph import Recipe, device_of, flatten

MAX_REPLAYS = 64


class _Replay(NamedTuple):
    """Slots number the call's tensors, then the views."""

    views: list[tuple[Callable[..., Any], int, Sequence[Any], Mapping[str, Any]]]
    recipe: Recipe
    slots: list[int]
    scalars: list[float]
    device: torch.device
    # The type of the tuple that is returned, if it is one.
    container: Callable[[Sequence[Tensor]], Any] | None

    def __call__(self, tensors: list[Tensor]) -> Any:
        for view, slot, args, kwargs in self.views:
            tensors.append(view(tensors[slot], *args, **kwargs))
        inputs = [tensors[slot] for slot in self.slots]
        inputs = [tensor if tensor.ndim else tensor.to(self.device) for tensor in inputs]
        results = evaluate_recipe(self.recipe, inputs, self.scalars, self.device)
        return results[0] if self.container is None else self.container(results)


class Replays:
    def __init__(self) -> None:
        self._known: dict[Hashable, _Replay] = {}

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        description, key = Description(), None
        if not _torch_internals.in_autocast() and not _torch_internals.in_transform():
            state = torch.is_grad_enabled(), torch.get_default_dtype(), _torch_internals.default_device()
            with _torch_internals.without_torch_functions():
                try:
                    key = state, description.key((function, args, *kwargs.items()))
                except Opaque:
                    pass
                else:
                    if replay := self._known.get(key):
                        return replay(description.tensors)
        trace, counts = Trace(is_pure=key is not None), cache_info()
        outcome = trace.record(function, args, kwargs)
        # An operation that has evaluated something, as `one_hot` does to count classes, may depend on data.
        if (
            key is not None
            and cache_info() == counts
            and (replay := _replay_of(trace, outcome, description.tensors))
        ):
            if len(self._known) >= MAX_REPLAYS:
                self._known.clear()
            self._known[key] = replay
        return outcome.finish()


def _replay_of(trace: Trace, outcome: Outcome, tensors: Sequence[Tensor]) -> _Replay | None:
    """None unless the call is one program, on views of the described tensors, and gives nothing else."""
    outline, nodes = outcome.outline, outcome.nodes()
    items = outline if isinstance(outline, tuple) else (outline,)
    is_plain = len(items) == len(nodes) > 0 and all(isinstance(item, Result) for item in items)
    if trace.views is None or not is_plain or not outcome.is_one_program():
        return None
    slots = {id(tensor): slot for slot, tensor in enumerate(tensors)}
    views = []
    for count, view in enumerate(trace.views, len(tensors)):
        if id(view.base) not in slots:
            return None
        views.append((view.function, slots[id(view.base)], view.args, view.kwargs))
        slots[id(view.result)] = count
    recipe, leaves, scalars = flatten(nodes)
    if any(id(leaf.data) not in slots for leaf in leaves):
        return None
    container = getattr(outline, "_make", type(outline)) if isinstance(outline, tuple) else None
    return _Replay(
        views, recipe, [slots[id(leaf.data)] for leaf in leaves], scalars, device_of(nodes[0]), container
    )
