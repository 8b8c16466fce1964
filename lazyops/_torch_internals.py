"""Every use of torch below its public interface."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

without_torch_functions = torch._C.DisableTorchFunction
in_transform = torch._C._are_functorch_transforms_active
in_autocast = torch._C._is_any_autocast_enabled
tensor_without_memory = torch.Tensor._make_wrapper_subclass
has_function_modes = torch._C._is_torch_function_mode_enabled
transform_level = _functorch.maybe_current_level
# What `torch.backends.cuda.matmul.fp32_precision` gives, in a tenth of the time.
float32_precision = torch._C._get_fp32_precision_getter


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def default_device() -> torch.device | None:
    """None if none is set. Finding it is slow, and only a mode can have set it."""
    return torch.get_default_device() if torch._C._len_torch_function_stack() else None


def with_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Without the wrapper of a finished transform, and with memory if it is one of autograd's zeros."""
    tensor = _functorch.unwrap_if_dead(tensor)
    return tensor.clone() if tensor._is_zerotensor() else tensor


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Without the outer wrappers of `torch.func`'s derivatives, which a formula can keep beyond their end."""
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def is_vmapped(tensor: torch.Tensor) -> bool:
    return _functorch.is_batchedtensor(unwrapped(tensor))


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


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that it is a view of."""
    return tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def memory_of(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share memory, or None where a transform's wrapper hides it."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return None


def is_only_reference(tensor: torch.Tensor) -> bool:
    """Whether no view or saved tensor holds it."""
    return bool(tensor._use_count() == 1)  # type: ignore[attr-defined]


def may_be_an_array(tensor: torch.Tensor) -> bool:
    """Memory that NumPy shares cannot be resized."""
    return tensor.is_cpu and memory_of(tensor) is not None and not tensor.untyped_storage().resizable()


@contextmanager
def recording_gradients(enabled: bool) -> Iterator[None]:
    """Also from within inference mode, where `enable_grad` has no effect."""
    leaves_inference = enabled and torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if leaves_inference else torch.set_grad_enabled(enabled):
        yield


def checkpoint_hooks() -> Any:
    """The hooks of the `torch.utils.checkpoint` that is running, if one is."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


@contextmanager
def outside_checkpoints(outer: Any) -> Iterator[None]:
    """Suspend the checkpoints that began after `checkpoint_hooks` gave `outer`."""
    suspended = []
    while (hooks := checkpoint_hooks()) not in (None, outer):
        suspended.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def intercept_custom_functions(intercept: Callable[..., Any]) -> None:
    """Route `Function.apply` through `intercept(name, apply, args, kwargs)`.

    torch offers no hook there, and takes the arguments' autograd history before any that it does offer.
    """
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return intercept(cls.__name__, super(base, cls).apply, args, kwargs)

    base.apply = classmethod(apply)
