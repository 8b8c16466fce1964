"""From a call's tensors straight to the plan that an earlier call has found for the same layouts."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops._codegen.runtime import Plan
from lazyops._compat.torch_modes import has_own_dispatch, is_intercepted
from lazyops._evaluation import plans, strides
from lazyops._graph.derived import Derived, Strides

_is_deterministic = torch.are_deterministic_algorithms_enabled


class KnownPlan(NamedTuple):
    # Weak, so that it goes when the cache of plans lets it go.
    plan: weakref.ref[Plan]
    is_deterministic: bool
    # For each input of the plan, its slot and whether its address is a multiple of 16.
    inputs: Sequence[tuple[int, bool]]
    scalars: Sequence[int]
    placements: Sequence[strides.Placement | None]

    @staticmethod
    def of(launcher: Launcher, tensors: Sequence[Any], owners: Sequence[int] = ()) -> KnownPlan | None:
        """For a launch that has just been made.

        `owners` has for each slot that of the tensor which it views. If the plan needs only addresses and
        those are the same, it takes the owners, as a view costs as much as a launch.
        """
        if is_intercepted():
            return None
        derived, wanted = launcher.derived, launcher.wanted
        flat, slots, scalars = derived
        placements: Sequence[strides.Placement | None] = ()
        if wanted and (arranged := strides.arranged(flat, wanted)):
            inner, placements = arranged
            flat, slots, scalars = _composed(inner, derived)
        given = [tensors[slot] for slot in slots]
        if any(has_own_dispatch(x) or not _address(x) or x.is_neg() for x in given):
            return None
        if (found := plans.existing_plan(flat, plans.layouts_of(given), launcher.setting)) is None:
            return None
        plan, order = found
        _, slots, scalars = _composed(order, Derived(flat, slots, scalars))
        if (
            owners
            and plan.takes_addresses
            and all(_start_alike(tensors[owners[k]], tensors[k]) for k in slots)
        ):
            slots = tuple(owners[slot] for slot in slots)
        inputs = [(slot, tensors[slot].data_ptr() % 16 == 0) for slot in slots]
        return KnownPlan(weakref.ref(plan), _is_deterministic(), inputs, scalars, placements)

    def results(self, tensors: Sequence[Any], scalars: Sequence[float]) -> list[Tensor] | None:
        """For tensors of the same classes and strides. None if the plan will not do for them."""
        reference, is_deterministic, expected, numbers, placements = self
        if (plan := reference()) is None or _is_deterministic() is not is_deterministic or is_intercepted():
            return None
        inputs = []
        try:
            for slot, is_aligned in expected:
                tensor = tensors[slot]
                address = tensor.data_ptr()
                if not address or (address % 16 == 0) is not is_aligned or tensor.is_neg():
                    return None
                inputs.append(tensor)
        except RuntimeError:  # a transform's wrapper has no address
            return None
        if scalars:
            scalars = [scalars[slot] for slot in numbers]
        if plan.takes_addresses:
            results = plan(inputs, scalars)
        else:
            with torch.no_grad():
                results = plan(inputs, scalars)
        return strides.placed(results, placements) if placements else results


def _composed(inner: Derived, outer: Derived) -> Derived:
    """`inner` takes the arguments of `outer`."""
    tensors, scalars = (outer.tensors[k] for k in inner.tensors), (outer.scalars[k] for k in inner.scalars)
    return Derived(inner.flat, tuple(tensors), tuple(scalars))


def _address(tensor: Tensor) -> int:
    try:
        return tensor.data_ptr()
    except RuntimeError:
        return 0


def _start_alike(base: Tensor, view: Tensor) -> bool:
    """A view as another dtype has demands on the address, which torch must check."""
    return base.data_ptr() == view.data_ptr() and base.dtype is view.dtype


class Launcher:
    """Launches one flat graph, and remembers the plan."""

    __slots__ = ("_known", "derived", "setting", "wanted")

    def __init__(self, derived: Derived, setting: plans.Setting, wanted: strides.Wanted) -> None:
        self.derived, self.setting, self.wanted = derived, setting, wanted
        self._known: tuple[KnownPlan, list[tuple[int, type, Strides]]] | None = None

    def taking(self, slots: Sequence[int], scalars: int) -> Launcher:
        """The same, with its tensors at these slots of another list."""
        outer = Derived(self.derived.flat, tuple(slots), tuple(range(scalars)))
        return Launcher(_composed(self.derived, outer), self.setting, self.wanted)

    def again(self, tensors: Sequence[Any], scalars: Sequence[float]) -> list[Tensor] | None:
        """None unless the tensors are plain, and like the last."""
        if self._known is None:
            return None
        known, layouts = self._known
        for slot, kind, steps in layouts:
            if type(tensors[slot]) is not kind or tensors[slot].stride() != steps:
                return None
        return known.results(tensors, scalars)

    def __call__(self, tensors: Sequence[Any], scalars: Sequence[float]) -> list[Tensor]:
        if (results := self.again(tensors, scalars)) is None:
            with torch.no_grad():
                results = strides.launch(*self.derived.given(tensors, scalars), self.setting, self.wanted)
            if known := KnownPlan.of(self, tensors):
                self._known = known, [(k, type(tensors[k]), tensors[k].stride()) for k, _ in known.inputs]
        return results
