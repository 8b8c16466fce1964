"""Every use of torch below its public interface. If a name is gone, importing this says which."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.autograd import forward_ad

from lazyops._codegen.runtime import private

# Modes

without_torch_functions: Callable[[], AbstractContextManager[Any]] = private("_C.DisableTorchFunction")
without_dispatch_modes: Callable[[], AbstractContextManager[Any]] = private("_C._DisableTorchDispatch")
has_function_modes: Callable[[], bool] = private("_C._is_torch_function_mode_enabled")
in_autocast: Callable[[], bool] = private("_C._is_any_autocast_enabled")
without_autocast: Callable[[], AbstractContextManager[Any]] = private("_C._DisableAutocast")
float32_precision: Callable[[str, str], str] = private("_C._get_fp32_precision_getter")
_count_modes = private("_C._len_torch_function_stack")


def default_device() -> torch.device | None:
    """None if none is set. Finding it is slow, and only a mode can have set it."""
    return torch.get_default_device() if _count_modes() else None


def autocasts(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


@contextmanager
def recording_gradients(enabled: bool) -> Iterator[None]:
    """Also from within inference mode, where `enable_grad` has no effect."""
    leaves_inference = enabled and torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if leaves_inference else torch.set_grad_enabled(enabled):
        yield


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


# Transforms

in_transform: Callable[[], bool] = private("_C._are_functorch_transforms_active")
transform_level: Callable[[], int | None] = private("_C._functorch.maybe_current_level")
without_transforms: Callable[[], AbstractContextManager[Any]] = private("_C._DisableFuncTorch")
_tracks_derivatives = private("_C._functorch.is_gradtrackingtensor")
_unwrap_if_dead = private("_C._functorch.unwrap_if_dead")
_is_zero = private("Tensor._is_zerotensor")
_is_legacy_batch = private("_C._functorch.is_legacy_batchedtensor")
_remove_batch, _add_batch = private("_remove_batch_dim"), private("_add_batch_dim")


def with_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Without the wrapper of a finished transform, and with memory if it is one of autograd's zeros."""
    tensor = _unwrap_if_dead(tensor)
    return tensor.clone() if _is_zero(tensor) else tensor


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Without the outer wrappers of `torch.func`'s derivatives, which a formula can keep beyond their end."""
    while _tracks_derivatives(tensor):
        tensor = torch.func.debug_unwrap(tensor, recurse=False)
    return tensor


def in_vmap_alone() -> bool:
    """Whether no other transform is running."""
    functorch = private("_C._functorch")
    return all(each.key() == functorch.TransformType.Vmap for each in functorch.get_interpreter_stack() or ())


def is_vmapped(tensor: torch.Tensor) -> bool:
    return torch.func.debug_unwrap(tensor).ndim > tensor.ndim


def legacy_batch(tensor: torch.Tensor) -> torch.Tensor | None:
    """The whole batch of a gradient under `is_grads_batched`, which predates `torch.func.vmap`."""
    return _remove_batch(tensor, 1, 1, 0) if _is_legacy_batch(tensor) else None


def as_legacy_batch(batch: torch.Tensor) -> torch.Tensor:
    return _add_batch(batch, 0, 1)


# Tensors

tensor_without_memory = private("Tensor._make_wrapper_subclass")
# Unlike `torch.utils.swap_tensors`, it lets others refer to the tensors.
swap_contents = private("_C._swap_tensor_impl")


BASE = "_base"


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that it is a view of."""
    return tensor._base


def is_watched(tensor: torch.Tensor) -> bool:
    """Whether it has a hook or retains its gradient."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def state_of(tensor: torch.Tensor) -> tuple[int, int]:
    """It changes with each write, and when the object is given another tensor's contents."""
    return version_of(tensor), tensor._cdata


def memory_of(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share memory, or None where a transform's wrapper hides it."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return None


def einsum_in_order(equation: str, operands: list[torch.Tensor], order: tuple[int, ...]) -> Any:
    """`order` lists the pairs to multiply."""
    return private("_VF.einsum")(equation, operands, path=order)


_attention_kernel = private("_fused_sdp_choice")


def fuses_attention(*args: Any, **kwargs: Any) -> bool:
    """Whether `scaled_dot_product_attention` would take a kernel that stores no scores."""
    try:
        return bool(_attention_kernel(*args, **kwargs) > 0)
    except (RuntimeError, IndexError):  # none takes these arguments
        return False


# Autograd


will_execute: Callable[[Any], bool] = private("_C._will_engine_execute_node")
backward_pass_number: Callable[[], int] = private("_C._current_graph_task_id")
_runs_every_node = private("autograd._is_checkpoint_valid")
_Accumulator = private("_C._functions.AccumulateGrad")
_set_grad_enabled = private("_C._set_grad_enabled")


def gradients_asked_for(ctx: Any, count: int) -> tuple[bool, ...]:
    """For the last `count` arguments, all tensors. `needs_input_grad` also counts those that a call skips."""
    needed = ctx.needs_input_grad[-count:] if count else ()
    if sum(needed) < 2 or _runs_every_node() or in_transform():
        return tuple(needed)
    edges = zip(needed, ctx.next_functions, strict=True)
    return tuple([flag and _will_run(node) for flag, (node, _) in edges])


def _will_run(node: Any) -> bool:
    if type(node) is _Accumulator:
        return _is_asked_for(node)
    try:
        return will_execute(node) is not False
    except RuntimeError:  # its answer for a node without edges that `autograd.grad` asks for
        return True


def _is_asked_for(accumulator: Any) -> bool:
    """For a leaf `will_execute` would raise, which takes as long as a small backward pass.

    But a node of torch's own gives None for an edge that the running pass does not take.
    """
    leaf, was_enabled = accumulator.variable, torch.is_grad_enabled()
    with without_torch_functions():
        _set_grad_enabled(True)
        try:
            probe = leaf[...].grad_fn
        finally:
            _set_grad_enabled(was_enabled)
        return probe is None or probe.next_functions[0][0] is not accumulator or probe(leaf) is not None


_top_hooks = private("_C._autograd._top_saved_tensors_default_hooks")
_pop_hooks = private("_C._autograd._pop_saved_tensors_default_hooks")
_push_hooks = private("_C._autograd._push_saved_tensors_default_hooks")
_allows_hooks = private("_C._autograd._saved_tensors_hooks_is_enabled")


def call_with_hooks(pack: Any, unpack: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Or without them, where saved tensors already have hooks or can have none."""
    if _top_hooks(True) or not _allows_hooks() or in_transform() or in_forward_mode():
        return function(*args, **kwargs)
    _push_hooks(pack, unpack)
    try:
        return function(*args, **kwargs)
    finally:
        _pop_hooks()


def checkpoint_hooks() -> Any:
    """What stands for the `torch.utils.checkpoint` that is running, if one is."""
    hooks = _top_hooks(True)
    return hooks if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


def saves_checkpoint_inputs(apply: Any) -> bool:
    """In torch 2.11 a custom function does. It takes a dummy tensor, the keywords and the arguments."""
    owner = getattr(apply, "__self__", None)
    return (
        getattr(owner, "__name__", "") == "_NoopSaveInputs" and owner.__module__ == "torch.utils.checkpoint"
    )


@contextmanager
def outside_checkpoints(outer: Any) -> Iterator[None]:
    """Suspend the checkpoints that began after `checkpoint_hooks` gave `outer`."""
    suspended = []
    while (hooks := checkpoint_hooks()) not in (None, outer):
        suspended.append(hooks)
        _pop_hooks()
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            _push_hooks(*hooks)


# Modules

# What `Module.compile()` sets, and a call then takes in the place of `forward` and its hooks.
COMPILED_CALL = "_compiled_call_impl"


def share_distributed_state(module: torch.nn.Module, other: torch.nn.Module) -> None:
    """`fully_shard` and its kin find a module's state by its identity. They are slow to import."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    if module in states:
        states[other] = states[module]


def is_of_fsdp(function: Any) -> bool:
    """Whether it is the hook that starts a layer's backward pass, or the `apply` that ends it."""
    owner = getattr(function, "__self__", None)
    owner = owner if isinstance(owner, type) else getattr(function, "func", function)
    names = "_pre_backward", "_pre_backward_hook", "RegisterPostBackwardFunction"
    return getattr(owner, "__name__", "") in names and owner.__module__.startswith("torch.distributed.fsdp.")
