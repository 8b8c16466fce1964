"""From one operation on a plain tensor straight to its plan, as a short scan is quicker than its graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from lazyops import _options
from lazyops._codegen.runtime import Plan
from lazyops._compat.torch_internals import has_function_modes, in_forward_mode, in_transform
from lazyops._compat.torch_modes import is_intercepted
from lazyops._evaluation import plans
from lazyops._evaluation.evaluate import evaluate, listeners
from lazyops._graph import Node, flatten, reductions

# Weak, so that a plan goes when the cache of plans lets it go.
_known: weakref.WeakValueDictionary[Hashable, Plan] = weakref.WeakValueDictionary()


def evaluate_built(build: Callable[..., Node], source: Node, *arguments: Any) -> torch.Tensor:
    """As `evaluate([build(source, *arguments)])[0]`. Equal arguments must mean the same."""
    tensor = source.data
    if type(tensor) is not torch.Tensor or source.kind != "input" or not _is_plain(tensor):
        return evaluate([build(source, *arguments)])[0]
    address, now = tensor.data_ptr(), (tensor.shape, tensor.dtype, tensor.device)
    if not address or now != (source.shape, source.dtype, source.device):
        return evaluate([build(source, *arguments)])[0]
    key = (build, arguments, now, tensor.stride(), address % 16 == 0, _options.choices())
    if (plan := _known.get(key)) is not None:
        return plan((tensor,), ())[0]
    node = build(source, *arguments)
    results = evaluate([node])
    if source.dtype.is_complex:  # whose plan takes other tensors
        return results[0]
    setting = plans.setting_on(tensor.device)
    if found := plans.existing_plan(flatten([node])[0], plans.layouts_of([tensor]), setting):
        plan, slots = found
        if slots.tensors == (0,) and not slots.scalars:
            _known[key] = plan
    return results[0]


def nonzero_positions(source: Node, as_tuple: bool) -> torch.Tensor | tuple[torch.Tensor, ...]:
    found = evaluate_built(reductions.nonzero, source)
    return found.unbind(1) if as_tuple else found if source.shape else found[:, :0]


def _is_plain(tensor: torch.Tensor) -> bool:
    if is_dynamo_compiling() or has_function_modes() or is_intercepted() or listeners.get():
        return False
    return not (in_transform() or in_forward_mode() or tensor.requires_grad or tensor.is_neg())
