"""torch's private means to intercept operations: its modes, its tracers, and the calls that pass them."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch.autograd import Function
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

from lazyops._compat.torch_dynamo import F, entry_point
from lazyops._errors import unsupported

_C: Any = torch._C
_count_dispatch_modes, _is_jit_tracing = _C._len_torch_dispatch_stack, _C._is_tracing
# `export` keeps its modes apart from the stack.
_is_before_dispatch = functools.partial(_C._dispatch_tls_is_dispatch_key_included, _C.DispatchKey.PreDispatch)
_TRACING_MODES = {
    _C._TorchDispatchModeKey.PROXY: "make_fx",
    _C._TorchDispatchModeKey.FAKE: "fake tensors",
    _C._TorchDispatchModeKey.FUNCTIONAL: "functionalization",
}


# The dispatcher


def is_intercepted() -> bool:
    """Whether something expects all work on tensors to pass through the dispatcher."""
    return bool(_count_dispatch_modes() or _is_jit_tracing() or _is_before_dispatch())


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is of a class that gives operators their meaning, as a fake or a distributed tensor is."""
    kind = type(tensor)
    return kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_traced() -> bool:
    """Whether `torch.export`, `make_fx`, a compiler's backend or a mode of fake tensors is running."""
    has_mode = _count_dispatch_modes() and any(map(_C._get_dispatch_mode, _TRACING_MODES))
    return bool(has_mode or _is_before_dispatch())


def has_any_tracer() -> bool:
    """Dynamo, or one of those of `is_traced`."""
    return torch.compiler.is_dynamo_compiling() or is_traced()


def refuse_tracers() -> None:
    """A tracer would record the allocation of a result, and miss the kernel that fills it."""
    if not is_intercepted():
        return
    tracers = ["torch.export"] * torch.compiler.is_exporting() + ["torch.jit.trace"] * _is_jit_tracing()
    tracers += (name for key, name in _TRACING_MODES.items() if _C._get_dispatch_mode(key))
    if tracers or _is_before_dispatch():
        raise unsupported(
            f"this part of lazyops cannot run under {tracers[0] if tracers else 'make_fx'}, which cannot see "
            "its kernels. torch.compile, torch.export and make_fx take fused functions and LazyTensor's "
            "operations. Use those, or make this call outside the traced part"
        )


def refuse_functionalization() -> None:
    """Among the transforms of `torch.func`, it alone is a tracer."""
    transforms = _C._functorch.get_interpreter_stack() or ()
    if any(each.key() == _C._functorch.TransformType.Functionalize for each in transforms):
        raise unsupported("lazyops cannot run under torch.func.functionalize, which cannot see its kernels")


def above_autograd(*more_keys: str) -> AbstractContextManager[None]:
    """For work of our own inside `__torch_dispatch__`, where torch has turned autograd and more off."""
    excluded = _C._dispatch_tls_local_exclude_set()
    for key in (
        "AutogradFunctionality",
        "ADInplaceOrView",
        "Negative",
        "Conjugate",
        "ZeroTensor",
        *more_keys,
    ):
        excluded = excluded.remove(getattr(_C.DispatchKey, key))
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


class _Pause:
    def __enter__(self) -> None:
        count = _count_dispatch_modes()
        is_on_top = count and type(_C._get_dispatch_stack_at(count - 1)) is DispatchWatcher
        self._watcher = _C._pop_torch_dispatch_stack(None) if is_on_top else None

    def __exit__(self, *error: object) -> None:
        if self._watcher is not None:
            _C._push_on_torch_dispatch_stack(self._watcher)


class DispatchWatcher(TorchDispatchMode):
    """Shows `before` each operator that reaches the dispatcher, with autograd still at work.

    Under any mode some operators are slower, and some count no versions. So it pauses for known calls.
    """

    supports_higher_order_operators = True
    paused = _Pause

    def __init__(self, before: Callable[[Sequence[Any] | None], None]) -> None:
        """`before` gets the arguments that will be written to, or None if anything may be."""
        self._before = before

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip it would import it, which takes a second

    # The inherited pair also sets flags of the whole process, which threads would leave set.
    def __enter__(self) -> None:
        _C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error: object) -> None:
        _C._pop_torch_dispatch_stack(None)

    def leave_if_alone(self) -> bool:
        is_alone = _count_dispatch_modes() == 1 and _C._get_dispatch_stack_at(0) is self
        if is_alone:
            self.__exit__()
        return bool(is_alone)

    def return_if_alone(self) -> bool:
        is_alone = not _count_dispatch_modes()
        if is_alone:
            self.__enter__()
        return is_alone

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _C.DisableTorchFunction():
            if (written := written_arguments(func, args, kwargs)) != []:
                with above_autograd():
                    self._before(written)
            return func(*args, **kwargs)


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any] | None:
    """None if it may write to anything."""
    # Only torch's own schemas are believed. A collective declares no write, and Python code may hide one.
    is_honest = operator.namespace in ("aten", "prim", "profiler", "lazyops")
    return declared_writes(operator, args, kwargs) if is_honest else None


def writes(operator: Any) -> bool:
    return hasattr(operator, "tags") and bool(_written_places(operator))


def declared_writes(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    places = _written_places(operator)
    return [args[position] if position < len(args) else kwargs.get(name) for position, name in places]


@functools.lru_cache(maxsize=4096)
def _written_places(operator: Any) -> list[tuple[int, str]]:
    updates_statistics = "batch_norm" in operator.name()  # which its schema does not admit
    return [
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.is_write or (updates_statistics and argument.name.startswith("running"))
    ]


# Function modes


def factories() -> set[Any]:
    """The functions that take the default device."""
    return _device_constructors()


def has_foreign_function_modes() -> bool:
    """Other than the default device."""
    count = _C._len_torch_function_stack()
    return bool(count) and not isinstance(_C._get_function_stack_at(count - 1), DeviceContext)


@contextmanager
def beneath_function_modes(mode: TorchFunctionMode) -> Iterator[None]:
    """Enter the mode such that the user's own see each call first, as they would without it."""
    lifted = []
    while has_foreign_function_modes():
        if isinstance(_C._get_function_stack_at(_C._len_torch_function_stack() - 1), type(mode)):
            break
        lifted.append(_C._pop_torch_function_stack())
    for each in (mode, *reversed(lifted)):
        _C._push_on_torch_function_stack(each)
    try:
        yield
    finally:
        *above, _ = (_C._pop_torch_function_stack() for _ in range(len(lifted) + 1))
        for each in reversed(above):
            _C._push_on_torch_function_stack(each)


# Calls that no mode sees in time


class NativeCalls:
    """Within a `with` block, custom functions, TorchScript and new parameters go through `intercept`.

    torch offers no hook there, and takes the arguments' autograd history before any that it does offer.

    Where `Function.apply` is Python, the inherited one that it calls is wrapped. Where it is native, as in
    torch 2.16, only `apply` itself can be, and an earlier `alias = Class.apply` escapes that. So the
    `forward` that torch looks up is also replaced, by `watch(name, forward)`.
    """

    def __init__(self, intercept: Callable[..., Any], watch: Callable[[str, Any], Any]) -> None:
        code = getattr(Function.apply, "__code__", None)
        base = getattr(torch.autograd.function, "_SingleLevelFunction", None)
        sees_aliases = base is not None and code is not None and "super" in code.co_names
        owner: Any = base if sees_aliases else Function
        original = inspect.getattr_static(owner, "apply")

        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            bound = original.__get__(None, cls)
            return intercept(cls.__name__, bound, args, kwargs, "a custom autograd function")

        def look_up(cls: type, name: str) -> Any:
            found = type.__getattribute__(cls, name)
            return watch(cls.__name__, found) if name == "forward" else found

        def scripted(call: Callable[..., Any]) -> Callable[..., Any]:
            return lambda script, /, *args, **kwargs: intercept(
                script.name, functools.partial(call, script), args, kwargs, "TorchScript"
            )

        def parameter(cls: type, *args: Any, **kwargs: Any) -> Any:
            return intercept(cls.__name__, functools.partial(new, cls), args, kwargs, "a parameter")

        new = torch.nn.Parameter.__new__  # which only marks a tensor of a subclass
        patches: list[Any] = [
            (owner, "apply", classmethod(apply)),
            (torch.nn.Parameter, "__new__", staticmethod(parameter)),
        ]
        patches += [
            (kind, "__call__", scripted(kind.__call__)) for kind in (_C.ScriptFunction, _C.ScriptMethod)
        ]
        if torch.distributed.is_available():  # DDP finds unused parameters from the history of the results
            reducer: Any = torch.distributed.Reducer
            prepare, kind = reducer.prepare_for_backward, "part of DDP"
            patches.append(
                (reducer, "prepare_for_backward", lambda *x: intercept("DDP", prepare, x, {}, kind))
            )
        self._patches = patches + [(type(Function), "__getattribute__", look_up)] * (not sees_aliases)
        self._replaced: list[Any] = []
        self._lock, self._blocks = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                self._replaced = [vars(owner).get(name) for owner, name, _ in self._patches]
                for patch in self._patches:
                    setattr(*patch)
            self._blocks += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                for (owner, name, _), replaced in zip(self._patches, self._replaced, strict=True):
                    delattr(owner, name) if replaced is None else setattr(owner, name, replaced)


def untraced(function: F) -> F:
    """`torch.compile` calls it as it is. Disabling it up front would import that compiler."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    @entry_point
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return function(*arguments, **keywords)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*arguments, **keywords)

    return cast(F, wrapper)
