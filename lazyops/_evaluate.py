"""From nodes to tensors."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from codegen.emit.explanation import readable_bytes
from codegen.runtime.plan import Plan, plan_for
from lazyops import _options
from lazyops._errors import DeviceError, LargeResultWarning, users_stack_level
from lazyops._graph import Node, device_of, flatten

LARGE_RESULT_BYTES = 256 * 2**20
LARGE_RESULT_RATIO = 100


def evaluate(roots: Sequence[Node], last_axis_reduction: bool = False) -> Sequence[torch.Tensor]:
    device = device_of(roots[0])
    device_type = device.type
    if device_type == "meta":
        raise DeviceError(f"a formula of shape {roots[0].shape} on the meta device has no data to evaluate")
    steps, outputs, tensors, scalars = flatten(roots, device)
    backend = _options.backend_on(device_type)
    plan = plan_for(steps, outputs, device, backend, _options.current.get().check_bounds)
    if last_axis_reduction and not plan.calls:
        _warn_if_large(plan, roots[0])
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        results: Sequence[torch.Tensor] = _NotDifferentiable.apply(plan, scalars, *tensors)
        return results
    return plan(tensors, scalars)


def _warn_if_large(plan: Plan, root: Node) -> None:
    if plan.output_bytes > max(LARGE_RESULT_BYTES, LARGE_RESULT_RATIO * plan.input_bytes):
        warnings.warn(
            f"this reduction stores shape {root.shape}, {readable_bytes(plan.output_bytes)}, from "
            f"{readable_bytes(plan.input_bytes)} of inputs. If it is an intermediate value, pass lazy=True.",
            LargeResultWarning,
            stacklevel=users_stack_level(),
        )


class _NotDifferentiable(torch.autograd.Function):
    """Makes a backward pass through a result fail, where a detached result would give wrong gradients."""

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, scalars: list[float], *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        return tuple(plan(tensors, scalars))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise NotImplementedError("lazyops formulas have no gradients; detach their inputs or their result")
