"""Runs a function on fake tensors, unseen by the tracer, and lists its calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from lazyops._capture import functions, sizes
from lazyops._capture.functions import Function
from lazyops._capture.program import flattened
from lazyops._compat import numpy_inputs, torch_internals, torch_modes, torch_tracers
from lazyops._errors import unsupported

_DEVICE_TYPES = ("cpu", "cuda")
LITERALS = (
    bool, int, float, complex, str, range, type(None), type(...), torch.dtype, torch.device, torch.layout,
    torch.memory_format, *sizes.SYMBOLIC,
)  # fmt: skip
# These give no tensor, and still have an effect.
_EFFECTS = ("backward", "retain_grad", "register_hook", "record_stream", "_assert_async")
_READS = ("Tensor.item", "Tensor.tolist")


class Unrecordable(Exception):
    """The function does something that no list of calls can stand for."""


@dataclass(eq=False)
class Value:
    """A tensor, or a number that depends on data."""

    fake: Any
    # The tracer's own tensor, once there is one.
    outer: Any = None
    step: Step | None = None
    # The value that it is a view of.
    base: Value | None = None
    # What needs it in memory, if that is not the caller.
    stored_for: str | None = None

    @property
    def root(self) -> Value:
        return self if self.base is None else self.base.root


@dataclass(eq=False)
class Step:
    # None if it cannot be part of a program.
    name: str | None
    label: str
    function: Function
    # With values for tensors.
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    operands: list[Value]
    records: bool
    autocast: dict[str, torch.dtype]
    # None stands for what is no new value.
    results: list[Value | None] = field(default_factory=list)
    written: list[Value] = field(default_factory=list)
    draws: bool = False
    # What stands for the `torch.utils.checkpoint` that it is under, within the function.
    checkpoint: Any = None


@dataclass(eq=False)
class Body:
    """A function that is an argument."""

    takes: list[Value]
    steps: list[Step]
    returns: Any
    reads: list[Value]


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Over the items of plain containers and slices."""
    if isinstance(value, tuple | list):
        items = [mapped(function, each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: mapped(function, each) for key, each in value.items()}
    if type(value) is slice:
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    return function(value)


def items_of(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def autocast_now() -> dict[str, torch.dtype]:
    return {kind: torch.get_autocast_dtype(kind) for kind in _DEVICE_TYPES if torch.is_autocast_enabled(kind)}


class _Fresh(torch.autograd.Function):
    """Gives a tensor like its operand that is no leaf, and so may be written to."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.new_empty_strided(leaf.shape, leaf.stride())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class _Effects(torch_modes.DispatchWatcher):
    """Finds what a call writes to, and whether it draws random numbers."""

    def __init__(self) -> None:
        self.written: list[Tensor] = []
        self.draws = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = torch_modes.declared_writes(func, args, kwargs) if hasattr(func, "tags") else None
        self.written += (
            x for x in items_of((args, kwargs) if written is None else written) if torch.is_tensor(x)
        )
        self.draws |= torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        return func(*args, **kwargs)


class _Unseen(torch_modes.DispatchWatcher):
    """Records the writes that pass below the function mode, such as `set_`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_own = self._recorder.is_busy or not torch_modes.writes(func)
        return func(*args, **kwargs or {}) if is_own else self._recorder.call(None, func, args, kwargs or {})


class _Local(threading.local):
    recorder: Recorder | None = None


_local = _Local()


def current() -> Recorder | None:
    return recorder if (recorder := _local.recorder) and not recorder.is_busy else None


def _native_call(name: str, call: Function, args: Any, kwargs: Any, kind: str) -> Any:
    recorder = current()
    if recorder and getattr(call, "__self__", None) is checkpoint.CheckpointFunction:
        function, _, *rest = args  # or the tracer would run it unfused
        return checkpoint.checkpoint(function, *rest, use_reentrant=False, preserve_rng_state=False)
    return recorder.call(None, call, args, kwargs, label=name) if recorder else call(*args, **kwargs)


def _watched_forward(name: str, forward: Function) -> Function:
    if current() and not torch.is_grad_enabled():
        raise unsupported(f"with torch {torch.__version__}, fuse cannot trace an alias of {name}.apply")
    return forward


_NATIVE_CALLS = torch_modes.NativeCalls(_native_call, _watched_forward)


class Recorder(TorchFunctionMode):
    def __init__(self, fixes_floats: bool = False) -> None:
        """A float that Dynamo passes as a tensor is read as the program runs, unless it `fixes_floats`."""
        super().__init__()
        self._fixes_floats = fixes_floats
        self.steps: list[Step] = []
        self.inputs: list[Value] = []
        # For each symbol that depends on data, the first value that has it.
        self.origins: dict[Any, Value] = {}
        # While it is set, torch's calls are part of one that is recorded.
        self.is_busy = False
        # By the identity of the tensor, which the value keeps alive.
        self._values: dict[int, Value] = {}
        self._level = torch_internals.transform_level()
        self._default_dtype = torch.get_default_dtype()
        self._default_device = torch_internals.default_device()

    @contextmanager
    def recording(self) -> Iterator[None]:
        outer, _local.recorder = _local.recorder, self
        # A checkpoint around the call must not count what the fakes save.
        unhooked = torch_internals.outside_checkpoints(None)
        try:
            with (
                torch_tracers.on_fakes(),
                unhooked,
                torch_tracers.with_torch_functions(),
                _Unseen(self),
                self,
                _NATIVE_CALLS,
            ):
                yield
        finally:
            _local.recorder = outer

    def known(self, tensor: Any) -> Value | None:
        return self._values.get(id(tensor))

    def fake_of(self, tensor: Tensor) -> Tensor:
        with self._busy():
            fake: Tensor = self._value_of(tensor).fake
        return fake

    def _value_of(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return numpy_inputs.python_number(item)
        if (value := self.known(item)) is None:
            if not torch_tracers.is_ordinary(item):
                raise Unrecordable(f"an operand of class {type(item).__name__} and layout {item.layout}")
            fake = torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=item.device)
            if item.requires_grad:
                with torch.enable_grad():
                    fake = fake.requires_grad_() if item.is_leaf else _Fresh.apply(fake.requires_grad_())
            if self._fixes_floats and not item.ndim:
                torch_tracers.copy_float(item, fake)
            value = self._values[id(item)] = self._values[id(fake)] = Value(fake, item)
            self.inputs.append(value)
        return value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_busy:
            return function(*args, **kwargs)
        for kind in types:
            if not issubclass(kind, Tensor):  # a LazyTensor, which is recorded when it is evaluated
                with self:
                    return kind.__torch_function__(function, types, args, kwargs)
        if self._default_device and function in torch_modes.factories() and kwargs.get("device") is None:
            kwargs = {**kwargs, "device": self._default_device}
        name = functions.name_of(function)
        return self.call(name, function, args, kwargs, on_fakes=sizes.ON_FAKES.get(name))

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self.is_busy = True
        try:
            with torch_internals.without_torch_functions():
                yield
        finally:
            self.is_busy = False

    def call(
        self,
        name: str | None,
        function: Function,
        args: Any,
        kwargs: Any,
        label: str = "",
        on_fakes: Function | None = None,
    ) -> Any:
        """`function`, or else `on_fakes`, gives fakes like the results of the function of that name."""
        if torch_internals.transform_level() != self._level:
            raise Unrecordable("a torch.func transform")
        with self._busy():
            args, kwargs = mapped(self._value_of, (args, kwargs))
            items = items_of((args, kwargs))
            has_sparse_gradient = kwargs.get("sparse") or kwargs.get("sparse_grad")
            if has_sparse_gradient or not all(isinstance(each, (Value, Body, *LITERALS)) for each in items):
                name = None
            operands = [each for each in items if isinstance(each, Value)]
            operands += (value for each in items if isinstance(each, Body) for value in each.reads)
            operands += (self.origins[x] for x in sizes.symbols_in(items) if x in self.origins)
            label = label or getattr(function, "__name__", repr(function))
            step = Step(
                name, label, function, args, kwargs, operands, torch.is_grad_enabled(), autocast_now()
            )
            step.checkpoint = torch_internals.checkpoint_hooks()
            fakes = mapped(lambda each: each.fake if isinstance(each, Value) else each, (args, kwargs))
            if name is not None and any(isinstance(each, Value) for each in items):
                fakes = mapped(sizes.without_unknown_float, fakes)
            effects = _Effects()
            with effects:
                result = (on_fakes or function)(*fakes[0], **fakes[1])
            if name and not operands and isinstance(result, Tensor) and kwargs.get("dtype") is None:
                is_other_default = torch.get_default_dtype() is not self._default_dtype  # as for NumPy's code
                step.kwargs = {**kwargs, "dtype": result.dtype} if is_other_default else kwargs
            self._note(step, result, effects)
            return result

    def _note(self, step: Step, result: Any, effects: _Effects) -> None:
        tensors = [each for each in step.operands if isinstance(each.fake, Tensor)]
        by_memory = {torch_tracers.storage_key(each.fake): each for each in reversed(tensors)}
        written = {
            torch_tracers.storage_key(each) for each in effects.written if torch_tracers.is_ordinary(each)
        }
        step.written = [value for memory, value in by_memory.items() if memory in written]
        if step.label == "__set__":
            raise Unrecordable("an assignment to a tensor's `data` or `grad`")
        is_certain = step.label == "scaled_dot_product_attention" and not (
            step.args[4] if step.args[4:] else step.kwargs.get("dropout_p")
        )
        step.draws = effects.draws and not is_certain
        for each in flattened(result):
            is_read = step.name in _READS and isinstance(each, sizes.SYMBOLIC)
            if not is_read and (not isinstance(each, Tensor) or self.known(each)):
                step.results.append(None)
                continue
            if not is_read and not torch_tracers.is_ordinary(each):
                raise Unrecordable(
                    f"the result of {step.label}, of class {type(each).__name__} and {each.layout}"
                )
            base = None if is_read else by_memory.get(torch_tracers.storage_key(each))
            step.results.append(value := Value(each, None, step, base))
            self._values[id(each)] = value
            for symbol in sizes.unknown_symbols([each] if is_read else each.shape):
                if not any(symbol in sizes.symbols_in(x.fake.shape) for x in self.inputs):
                    self.origins.setdefault(symbol, value)
        has_effect = step.label.endswith(_EFFECTS) or (step.label.endswith("_") and step.label[0] != "_")
        if any(step.results) or step.written or (step.name is None and has_effect and tensors):
            self.steps.append(step)

    def body(self, function: Function, like: Sequence[Any]) -> Body:
        """Of a function whose arguments are like these fakes."""
        with self._busy():
            args = mapped(torch.empty_like, like)
        takes = list(map(Value, flattened(args)))
        self._values |= {id(each.fake): each for each in takes}
        before, self.steps = self.steps, []
        try:
            returned = function(*args)
        finally:
            steps, self.steps = self.steps, before
        with self._busy():
            returns = mapped(self._value_of, returned)
        if foreign := [step.label for step in steps if step.name is None]:
            raise unsupported(
                f"the combine function applies {foreign[0]}, which cannot become part of a kernel"
            )
        own = {*takes, *(each for step in steps for each in step.results)}
        used = (*(each for step in steps for each in step.operands), *items_of(returns))
        return Body(takes, steps, returns, [x for x in used if isinstance(x, Value) and x not in own])
