"""Every use of torch below its public interface, each with the route that is taken if it is gone.

A private name is tried once, on import. Where no public route can exist, a comment says what happens instead.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd import Function, forward_ad

from lazyops._codegen.runtime import private
from lazyops._errors import UnsupportedOperationError

_SAMPLE = torch.empty(1, device="cpu")


def _working(path: str, answer: Any, *arguments: Any, **keywords: Any) -> Any:
    """The private function, if it still takes these arguments and gives that class of answer. Else None."""
    function = private(path)
    try:
        return function if isinstance(function(*arguments, **keywords), answer) else None
    except TypeError:
        return None
    except RuntimeError:  # it understood the question
        return function


def _require(needs: dict[str, Any], feature: str) -> None:
    if lacking := [name for name, found in needs.items() if not found]:
        raise UnsupportedOperationError(
            f"{feature} cannot work with torch {torch.__version__}, in which {' and '.join(lacking)} "
            "has changed or is gone. Upgrade lazyops, or use an older torch."
        )


# Modes


_disable_functions = _working("_C.DisableTorchFunction", AbstractContextManager)
# No public route: modes and subclasses then see our own operations, and `require_tracing` refuses.
without_torch_functions: Callable[[], AbstractContextManager[Any]] = _disable_functions or nullcontext
has_function_modes: Callable[[], bool] = _working("_C._is_torch_function_mode_enabled", bool) or (
    lambda: torch.overrides.has_torch_function((_SAMPLE,))
)
in_autocast: Callable[[], bool] = _working("_C._is_any_autocast_enabled", bool) or (
    lambda: any(map(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")))
)
# The private route takes a tenth of the time.
float32_precision: Callable[[str, str], str] = _working(
    "_C._get_fp32_precision_getter", str, "cuda", "matmul"
) or (lambda backend, op: getattr(getattr(torch.backends, backend), op).fp32_precision)
_count_modes = _working("_C._len_torch_function_stack", int) or has_function_modes


def default_device() -> torch.device | None:
    """None if none is set. Finding it is slow, and only a mode can have set it."""
    return torch.get_default_device() if _count_modes() else None


@contextmanager
def recording_gradients(enabled: bool) -> Iterator[None]:
    """Also from within inference mode, where `enable_grad` has no effect."""
    leaves_inference = enabled and torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if leaves_inference else torch.set_grad_enabled(enabled):
        yield


def _unpacks_duals() -> bool:
    """Outside forward mode, a tensor is its own primal."""
    with without_torch_functions():
        return forward_ad.unpack_dual(_SAMPLE).primal is not _SAMPLE


in_forward_mode: Callable[[], bool] = (
    (lambda: forward_ad._current_level >= 0)
    if isinstance(private("autograd.forward_ad._current_level"), int)
    else _unpacks_duals
)


# Transforms


class Probe(Function):
    """Has no `setup_context`, so transforms refuse it."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _refuses_probe() -> bool:
    try:
        Probe.apply()
    except RuntimeError:
        return True
    return False


in_transform: Callable[[], bool] = _working("_C._are_functorch_transforms_active", bool) or _refuses_probe
# No public route counts transforms. Within one, no two answers are then equal, so fuse runs plain torch.
transform_level: Callable[[], object] = _working("_C._functorch.maybe_current_level", int | None) or (
    lambda: object() if in_transform() else None
)


def _inside(tensor: torch.Tensor) -> torch.Tensor:
    return torch.func.debug_unwrap(tensor, recurse=False)


# The wrapper of `vmap` hides an axis, and that of a derivative does not.
_tracks_derivatives = _working("_C._functorch.is_gradtrackingtensor", bool, _SAMPLE) or (
    lambda tensor: _inside(tensor) is not tensor and _inside(tensor).ndim == tensor.ndim
)
# Any operation drops the wrapper of a finished transform.
_unwrap_if_dead = _working("_C._functorch.unwrap_if_dead", torch.Tensor, _SAMPLE) or (
    lambda tensor: tensor.view_as(tensor)
)
_is_zero = _working("Tensor._is_zerotensor", bool, _SAMPLE) or (lambda tensor: not memory_of(tensor))


def with_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Without the wrapper of a finished transform, and with memory if it is one of autograd's zeros."""
    tensor = _unwrap_if_dead(tensor)
    return tensor.clone() if _is_zero(tensor) else tensor


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Without the outer wrappers of `torch.func`'s derivatives, which a formula can keep beyond their end."""
    while _tracks_derivatives(tensor):
        tensor = _inside(tensor)
    return tensor


def is_vmapped(tensor: torch.Tensor) -> bool:
    return torch.func.debug_unwrap(tensor).ndim > tensor.ndim


_is_legacy_batch = _working("_C._functorch.is_legacy_batchedtensor", bool, _SAMPLE) or (
    lambda tensor: memory_of(tensor) is None and _inside(tensor) is tensor
)
_remove_batch = _working("_remove_batch_dim", torch.Tensor, _SAMPLE, 1, 1, 0)
_add_batch = _working("_add_batch_dim", torch.Tensor, _SAMPLE, 0, 1)


def legacy_batch(tensor: torch.Tensor) -> torch.Tensor | None:
    """The whole batch of a gradient under `is_grads_batched`, which predates `torch.func.vmap`."""
    if not _is_legacy_batch(tensor):
        return None
    # No public route reaches into such a batch.
    _require({"_remove_batch_dim": _remove_batch, "_add_batch_dim": _add_batch}, "is_grads_batched")
    batch: torch.Tensor = _remove_batch(tensor, 1, 1, 0)
    return batch


def as_legacy_batch(batch: torch.Tensor) -> torch.Tensor:
    tensor: torch.Tensor = _add_batch(batch, 0, 1)
    return tensor


# Tensors


_has_base, _has_version = (private(f"Tensor.{name}") is not None for name in ("_base", "_version"))
_fresh_versions = itertools.count(1)
# No public route for these two: `require_tracing` refuses.
tensor_without_memory = private("Tensor._make_wrapper_subclass")
# Unlike `torch.utils.swap_tensors`, it lets others refer to the tensors.
swap_contents = private("_C._swap_tensor_impl")


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that it is a view of. No public route: it then counts as no view, which costs memory."""
    return tensor._base if _has_base else None


def is_watched(tensor: torch.Tensor) -> bool:
    """Whether it has a hook or retains its gradient."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write. Inference mode keeps no count."""
    if not _has_version:  # no public route: every tensor then seems written to, and `require_tracing` refuses
        return next(_fresh_versions)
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
    """`order` lists the pairs to multiply. No public route: `fuse` then takes the result to be contiguous."""
    return private("_VF.einsum")(equation, operands, path=order)


def require_tracing() -> None:
    """Formulas that are written with LazyTensor need none of this."""
    needs = {
        "DisableTorchFunction": _disable_functions,
        "_make_wrapper_subclass": tensor_without_memory,
        "_swap_tensor_impl": swap_contents,
        "_version": _has_version,
    }
    _require(needs, "tracing a function, as fuse, kernels and associative_scan do,")


# Autograd


# No public route: every gradient that could be asked for is then computed.
_will_execute = private("_C._will_engine_execute_node")


def gradients_asked_for(ctx: Any, count: int) -> tuple[bool, ...]:
    """For the last `count` arguments, all tensors. `needs_input_grad` also counts those that a call skips."""
    needed = ctx.needs_input_grad[len(ctx.needs_input_grad) - count :]
    if sum(needed) < 2 or in_transform():
        return tuple(needed)
    return tuple(flag and _will_run(node) for flag, (node, _) in zip(needed, ctx.next_functions, strict=True))


def _will_run(node: Any) -> bool:
    try:
        return _will_execute(node) is not False
    except (RuntimeError, TypeError):  # the first is its answer for a leaf that `autograd.grad` asks for
        return True


_top_hooks = _working("_C._autograd._top_saved_tensors_default_hooks", tuple | None, True)
_pop_hooks = private("_C._autograd._pop_saved_tensors_default_hooks")
_push_hooks = private("_C._autograd._push_saved_tensors_default_hooks")
_reaches_hooks = all((_top_hooks, _pop_hooks, _push_hooks))
_CHECKPOINTS = "torch.utils.checkpoint"


def checkpoint_hooks() -> Any:
    """What stands for the `torch.utils.checkpoint` that is running, if one is."""
    if _reaches_hooks:
        hooks = _top_hooks(True)
        return hooks if hooks and getattr(hooks[0], "__module__", "") == _CHECKPOINTS else None
    depth, frame = 0, inspect.currentframe()
    while frame is not None:
        depth, frame = depth + (frame.f_globals.get("__name__") == _CHECKPOINTS), frame.f_back
    return depth or None


@contextmanager
def outside_checkpoints(outer: Any) -> Iterator[None]:
    """Suspend the checkpoints that began after `checkpoint_hooks` gave `outer`."""
    if not _reaches_hooks and checkpoint_hooks() not in (None, outer):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            yield  # as only the innermost hooks apply
        return
    suspended = []
    while (hooks := checkpoint_hooks()) not in (None, outer):
        suspended.append(hooks)
        _pop_hooks()
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            _push_hooks(*hooks)
