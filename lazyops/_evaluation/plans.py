"""From a recipe and plain tensors to results, through a cache of plans."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lazyops._codegen.runtime import Backend, Plan, backend_for
from lazyops._codegen.vocabulary import NO_OVERRIDES, Overrides
from lazyops._compat.torch_modes import has_own_dispatch, is_intercepted
from lazyops._evaluation import dispatched
from lazyops._expansion import Expanded, Layout, expanded
from lazyops._graph import Recipe
from lazyops._graph.derived import Derived

MAX_PLANS = 1024


class Setting(NamedTuple):
    """Where and how a call runs. Its backward pass may be in another thread, and so takes this along."""

    device: torch.device
    backend: str
    check_bounds: bool
    precision: str
    tune: bool = False
    overrides: Overrides = NO_OVERRIDES

    def compiler(self, capability: int | None = None) -> Backend:
        """With a capability, Triton's kernels are scheduled as for that generation of GPU."""
        return backend_for(self.backend, self.device, self.precision, capability, self.tune, self.overrides)


def layouts_of(tensors: Sequence[torch.Tensor]) -> tuple[Layout, ...]:
    layouts = []
    for tensor in tensors:
        address = 0 if has_own_dispatch(tensor) else tensor.data_ptr()
        if not address and tensor.numel():
            raise TypeError(
                f"a {type(tensor).__name__} of shape {tuple(tensor.shape)} has no plain memory to read"
            )
        layouts.append((tensor.stride(), address % 16 == 0))
    return tuple(layouts)


def for_compiler(
    recipe: Recipe,
    layouts: Sequence[Layout],
    setting: Setting,
    deterministic: bool,
    for_signature: bool = False,
) -> Expanded:
    return expanded(
        recipe, layouts, deterministic, setting.device.type != "mps", setting.overrides, for_signature
    )


@functools.lru_cache(maxsize=MAX_PLANS)
def plan_for(
    recipe: Recipe, layouts: tuple[Layout, ...], setting: Setting, deterministic: bool
) -> tuple[Plan, Derived]:
    formula, slots = for_compiler(recipe, layouts, setting, deterministic)
    return Plan(formula, setting.compiler(), setting.check_bounds), slots


def launch(
    recipe: Recipe, tensors: Sequence[torch.Tensor], scalars: Sequence[float], setting: Setting
) -> list[torch.Tensor]:
    if is_intercepted():
        return _as_operator(recipe, setting)(tensors, scalars)
    return _run(recipe, setting, tensors, scalars)


@functools.lru_cache(maxsize=MAX_PLANS)
def _as_operator(recipe: Recipe, setting: Setting) -> dispatched.Program:
    return dispatched.Program(recipe, setting.device, functools.partial(_run, recipe, setting))


def _run(
    recipe: Recipe, setting: Setting, tensors: Sequence[torch.Tensor], scalars: Sequence[float]
) -> list[torch.Tensor]:
    tensors = [tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in tensors]
    plan, slots = plan_for(recipe, layouts_of(tensors), setting, torch.are_deterministic_algorithms_enabled())
    return plan(*slots.arguments(tensors, scalars))
