"""Every use of torch below its public interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

without_torch_functions = torch._C.DisableTorchFunction
in_transform = torch._C._are_functorch_transforms_active
in_autocast = torch._C._is_any_autocast_enabled
transform_level = _functorch.maybe_current_level


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def default_device() -> torch.device | None:
    """None if none is set. Finding it is slow, and only a mode can have set it."""
    return torch.get_default_device() if torch._C._len_torch_function_stack() else None


def with_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Without the wrapper of a finished transform, and with memory if it is one of autograd's zeros."""
    tensor = _functorch.unwrap_if_dead(tensor)
    return tensor.clone() if tensor._is_zerotensor() else tensor


def gradients_asked_for(ctx: Any, count: int) -> tuple[bool, ...]:
    """For the last `count` arguments, all tensors. `needs_input_grad` also counts those that a call skips."""
    needed = ctx.needs_input_grad[len(ctx.needs_input_grad) - count :]
    if sum(needed) < 2 or in_transform():
        return tuple(needed)
    return tuple(flag and _will_run(node) for flag, (node, _) in zip(needed, ctx.next_functions, strict=True))


def _will_run(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # what it answers for a leaf that `torch.autograd.grad` asks for
        return True


def legacy_batch(tensor: torch.Tensor) -> torch.Tensor | None:
    """The whole batch of a gradient under `is_grads_batched`, which predates `torch.func.vmap`."""
    return torch._remove_batch_dim(tensor, 1, 1, 0) if _functorch.is_legacy_batchedtensor(tensor) else None


def as_legacy_batch(batch: torch.Tensor) -> torch.Tensor:
    return torch._add_batch_dim(batch, 0, 1)


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def memory_of(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share memory, or None where a transform's wrapper hides it."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return None


def intercept_custom_functions(intercept: Callable[..., Any]) -> None:
    """Route `Function.apply` through `intercept(name, apply, args, kwargs)`.

    torch offers no hook there, and takes the arguments' autograd history before any that it does offer.
    """
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return intercept(cls.__name__, super(base, cls).apply, args, kwargs)

    base.apply = classmethod(apply)
