"""A call that is one program, made again on other tensors without building its graph."""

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
from lazyops._graph import FlatGraph
from lazyops._graph.derived import Derived


class View(NamedTuple):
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


def pieces_of(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (result,) if isinstance(result, Tensor) else result


def _with_views(tensors: Sequence[Tensor], views: Sequence[View]) -> list[Tensor]:
    tensors = list(tensors)
    for function, slot, args, kwargs, _ in views:
        tensors += pieces_of(function(tensors[slot], *args, **kwargs))
    return tensors


@dataclass(slots=True)
class Replay:
    """Slots number the call's tensors, then the seeds of its random numbers, then the views."""

    draws: list[Callable[[], Tensor]]
    views: list[View]
    flat: FlatGraph
    slots: list[int]
    # Those of the first call.
    numbers: list[float]
    device: torch.device
    dense: Dense
    # The type of the tuple that is returned, if it is one.
    container: Callable[[Sequence[Tensor]], Any] | None
    shortcut: _Shortcut | None = None

    def run(self, tensors: Sequence[Any], scalars: Sequence[float]) -> Any:
        """The tensors have the shapes, strides, dtypes, devices and `requires_grad` of the first call's."""
        if self.draws:
            tensors = [*tensors, *(draw() for draw in self.draws)]
        results = self._by_shortcut(tensors, scalars) or self._evaluate(tensors, scalars)
        return results[0] if self.container is None else self.container(results)

    def _by_shortcut(self, tensors: Sequence[Tensor], scalars: Sequence[float]) -> list[Tensor] | None:
        if self.shortcut is None or torch_internals.in_forward_mode():
            return None
        choices, known, needs_views, route = self.shortcut
        if _options.choices() != choices:
            return None
        if needs_views:
            tensors = _with_views(tensors, self.views)
        outputs = known.results(tensors, scalars)
        if route is None or outputs is None:
            return outputs
        # All that only the backward pass needs comes after the launch.
        if self.views and not needs_views:
            tensors = _with_views(tensors, self.views)
        return route.recorded(route.with_copies([tensors[slot] for slot in self.slots]), scalars, outputs)

    def _evaluate(self, tensors: Sequence[Tensor], scalars: Sequence[float]) -> Sequence[Tensor]:
        tensors = _with_views(tensors, self.views)
        inputs = [tensors[slot] for slot in self.slots]
        moved = [tensor if tensor.ndim else tensor.to(self.device) for tensor in inputs]
        results = evaluate_flat(self.flat, moved, scalars, self.device, self.dense)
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
            launcher = route.forward.taking(self.slots, len(self.numbers))
        else:
            derived = Derived(self.flat, tuple(self.slots), tuple(range(len(self.numbers))))
            launcher = Launcher(derived, setting, self.dense.strides)
        given = len(tensors) - sum(view.length for view in self.views)
        owners = list(range(given))
        for view in self.views:
            owners += [owners[view.slot]] * view.length
        if (known := KnownPlan.of(launcher, tensors, owners)) is None:
            return None
        return _Shortcut(_options.choices(), known, any(slot >= given for slot, _ in known.inputs), route)
