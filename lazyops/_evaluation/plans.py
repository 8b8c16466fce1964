"""From a flat graph and plain tensors to results, through a cache of plans."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import torch

from lazyops import _options
from lazyops._codegen.runtime import NoCache, Plan, kernel_cache
from lazyops._compat.torch_modes import DispatchWatcher, has_own_dispatch, is_intercepted
from lazyops._evaluation import dispatched
from lazyops._evaluation.strips.running import Runner
from lazyops._expansion import Layout, for_compiler
from lazyops._graph import FlatGraph
from lazyops._graph.derived import Derived
from lazyops._options import Setting

MAX_PLANS = 1024


_settings: dict[Hashable, Setting] = {}


def setting_on(device: torch.device) -> Setting:
    key = device, _options.choices()
    if (setting := _settings.get(key)) is None:
        setting = Setting.of(device, _options.backend_on(device))
        is_fallback = device.type == "cuda" and setting.backend == "torch" and not _options.chosen_backend()
        if not is_fallback:  # which warns at each call
            _settings[key] = setting
    return setting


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


@functools.lru_cache(maxsize=MAX_PLANS)
def plan_for(
    flat: FlatGraph, layouts: tuple[Layout, ...], setting: Setting, deterministic: bool
) -> tuple[Plan, Derived]:
    formula, slots = for_compiler(flat, layouts, setting, deterministic)
    cache = kernel_cache if setting.runner is None else NoCache()
    return Plan(formula, setting.compiler(), setting.check_bounds, cache), slots


def existing_plan(
    flat: FlatGraph, layouts: tuple[Layout, ...], setting: Setting
) -> tuple[Plan, Derived] | None:
    """The one that a launch has just made, for a caller that will go straight to it from now on."""
    if setting.runner is not None or flat.has_opaque:  # which no shortcut may pass by
        return None
    return plan_for(flat, layouts, setting, torch.are_deterministic_algorithms_enabled())


def launch(
    flat: FlatGraph, tensors: Sequence[torch.Tensor], scalars: Sequence[float], setting: Setting
) -> list[torch.Tensor]:
    if setting.runner is not None:
        return setting.runner(flat, tensors, scalars, setting)
    if flat.has_opaque:
        return Runner(setting, launch)(flat, tensors, scalars)
    if is_intercepted():
        return _as_operator(flat, setting)(tensors, scalars)
    return _run(flat, setting, tensors, scalars)


@functools.lru_cache(maxsize=MAX_PLANS)
def _as_operator(flat: FlatGraph, setting: Setting) -> dispatched.Operator:
    return dispatched.Operator(flat, setting.device, functools.partial(_run, flat, setting))


def _run(
    flat: FlatGraph, setting: Setting, tensors: Sequence[torch.Tensor], scalars: Sequence[float]
) -> list[torch.Tensor]:
    tensors = [tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in tensors]
    plan, slots = plan_for(flat, layouts_of(tensors), setting, torch.are_deterministic_algorithms_enabled())
    return plan(*slots.arguments(tensors, scalars))


def run_without_cache(
    flat: FlatGraph, tensors: Sequence[torch.Tensor], scalars: Sequence[float], setting: Setting
) -> list[torch.Tensor]:
    """A runner that leaves no module and no count in the cache that users see."""
    with DispatchWatcher.paused():
        if flat.has_opaque:
            return Runner(setting, launch)(flat, tensors, scalars)
        return _run(flat, setting, tensors, scalars)
