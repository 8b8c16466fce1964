"""The strides that torch gives to an operation's results and gradients, what it saves and what it refuses.

They are asked of torch itself. A view is taken of a tensor without data. Any other operation runs on
miniatures, which have at most two elements along an axis and their strides in the same order.
"""

from __future__ import annotations

import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lazyops._codegen.vocabulary import HALVES, dense_strides, span
from lazyops._compat.torch_internals import base_of, in_autocast, memory_of
from lazyops._frontends.fuse.deferred import Deferred, Function, needs_gradient, tensors_in
from lazyops._graph import CPU, MAX_RANK, Shape
from lazyops._graph.derived import Strides
from lazyops._graph.elementwise import is_inexact

T = TypeVar("T")

MAX_CALLS = 4096
_Small = tuple[Shape, Strides]
# Its layout, whether it is a view of the result's, and whether it is one part of complex numbers.
_Gradient = tuple[_Small, bool, bool]
_META = torch.device("meta")
_COMMON = {int, float, bool, slice, tuple, type(None), Tensor, Deferred}
_warnings_lock = threading.Lock()


class Layout(NamedTuple):
    shape: Shape
    strides: Strides
    dtype: torch.dtype
    needs_gradient: bool

    def tensor(self, device: torch.device, fill: int) -> Tensor:
        if device is _META:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        fill = 1 if is_inexact(self.dtype) else fill
        memory = torch.full([span(self.shape, self.strides)], fill, dtype=self.dtype, device=device)
        return memory.as_strided(self.shape, self.strides)


def _frozen(values: Iterable[Any], operands: dict[int, Tensor], is_exact: bool) -> tuple[Any, ...]:
    """A key for arguments. Tensors, slices, sequences, floats and bools become tuples led by their class.

    In a miniature, numbers count only if they may be an axis or a switch.
    """
    keys: list[Any] = []
    for value in values:
        kind = type(value)
        if kind not in _COMMON and isinstance(value, np.generic):
            value = value.item()
            kind = type(value)
        if kind is int:
            keys.append(value if is_exact or abs(value) <= MAX_RANK else 2 if value > 0 else -2)
        elif kind is bool:  # or else True, 1 and 1.0 would be one key
            keys.append((bool, value))
        elif kind is float:
            # The order of a norm chooses among formulas.
            is_special = value in (0, 1, 2, math.inf, -math.inf)
            keys.append((float, value if is_special else 0.5 if value < 1 else 1.5 if value < 2 else 2.5))
        elif kind is complex:
            keys.append((complex, 1, 1))
        elif kind is slice:
            keys.append((slice, value.start, value.stop, value.step))
        elif value is None:
            keys.append(None)
        elif isinstance(value, Tensor):
            key = id(value)
            keys.append((Tensor, list(operands).index(key) if key in operands else len(operands)))
            operands[key] = value
        elif isinstance(value, (tuple, list)):
            keys.append((list if kind is list else tuple, *_frozen(value, operands, is_exact)))
        else:
            keys.append(2 if kind is np.ndarray else value)
    return tuple(keys)


def _thawed(key: Any, operands: Sequence[Tensor]) -> Any:
    if not isinstance(key, tuple):
        return key
    kind, *items = key
    if kind is Tensor:
        return operands[items[0]]
    return kind(_thawed(item, operands) for item in items) if kind in (tuple, list) else kind(*items)


@functools.lru_cache(maxsize=MAX_CALLS)
def _shrunk(shape: Shape, strides: Strides) -> _Small:
    """Gaps, repeats and the order of the axes stay."""
    small, extent, small_extent = {0: 0}, 1, 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        small.setdefault(stride, small_extent + (stride != extent))
        if size > 1 and stride:
            extent, small_extent = stride * size, 2 * small[stride]
    return tuple(min(size, 2) for size in shape), tuple(small[stride] for stride in strides)


@functools.lru_cache(maxsize=MAX_CALLS)
def _grown(small: _Small | None, shape: Shape) -> Strides:
    if small is None or len(small[0]) != len(shape):
        return dense_strides(shape)
    axes = list(zip(shape, *small, strict=True))
    if any(size > 1 >= little for size, little, _ in axes):
        return dense_strides(shape)
    return tuple(
        own and math.prod(max(size, 1) for size, little, step in axes if little > 1 and 0 < step < own)
        for own in small[1]
    )


def _apart(probe: Callable[[], T]) -> T | str:
    """A new thread has none of the caller's modes, transforms and hooks. If torch refuses, its message."""
    answers: list[T | str] = []

    def run() -> None:
        try:
            # The caller may be autograd's thread for a device, which then cannot take a task.
            with torch.autograd.set_multithreading_enabled(False):
                answers.append(probe())
        except Exception as error:
            answers.append(str(error))

    with _warnings_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    return answers[0]


@dataclass(eq=False)
class Call:
    """A function with its arguments, of which the tensors are its operands and are known by their layouts."""

    _function: Function
    _arguments: Any
    _layouts: Sequence[Layout]
    is_view: bool
    _writes: bool
    _is_autocast: bool

    def __post_init__(self) -> None:
        self._device = _META if self.is_view else CPU
        self._gradients = functools.lru_cache(maxsize=16)(self._probe_gradients)
        # A view that torch refuses is the user's error.
        found = self._probe() if self.is_view else _apart(self._probe)
        self.refusal = found if isinstance(found, str) else None
        self._results, held, self.returned = ([], (), {}) if isinstance(found, str) else found
        # The operands that it saves by reference. Under autocast it may save casts of them.
        self.held = () if self._is_autocast else held

    def _run(self, records: bool = True, fill: int = 0) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The leaves, the operands and the results."""
        leaves = [each.tensor(self._device, fill) for each in self._layouts]
        for leaf, layout in zip(leaves, self._layouts, strict=True):
            if records and layout.needs_gradient:
                leaf.requires_grad_()
        operands = list(leaves)
        if self._writes:  # to what must not be a leaf
            operands[0] = self._layouts[0].tensor(self._device, fill).detach().copy_(leaves[0])
        args, kwargs = ([_thawed(key, operands) for key in keys] for keys in self._arguments)
        try:
            results = self._function(*args, **dict(kwargs))
        except RuntimeError:
            if fill or self.is_view:
                raise
            return self._run(records, 1)  # its integers may be divisors, and not indices
        return leaves, operands, operands[:1] if self._writes else tensors_in(results)

    def _probe(self) -> tuple[list[_Small], tuple[int, ...], dict[int, int]]:
        """The results' layouts, the operands that are saved, and those that are results themselves."""
        saved: set[int | None] = set()
        if self.is_view:
            _, operands, results = self._run(records=False)
        else:
            note = lambda tensor: saved.add(memory_of(tensor))  # noqa: E731
            with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
                _, operands, results = self._run()
        held = tuple(k for k, x in enumerate(operands) if saved and memory_of(x) in saved)
        same = {
            place: k for place, result in enumerate(results) for k, x in enumerate(operands) if x is result
        }
        return [(tuple(result.shape), result.stride()) for result in results], held, same

    def strides(self, position: int, shape: Shape) -> Strides:
        """Of a result."""
        return self._scaled(self._results[position] if position < len(self._results) else None, shape)

    def _scaled(self, small: _Small | None, shape: Shape) -> Strides:
        return small[1] if self.is_view and small else _grown(small, shape)

    def gradient_strides(
        self, position: int, shape: Shape, strides: Strides, operands: Sequence[Shape | None]
    ) -> list[Strides | None]:
        """Those of the operands' gradients, from that of one result."""
        is_cut = self.is_view and all(x is None or math.prod(x) != math.prod(shape) for x in operands)
        small = strides if self.is_view else _shrunk(shape, strides)[1]
        # The gradient of a part or a repetition is new memory.
        found = None if is_cut else self._gradients(position, small)
        if not isinstance(found, dict):
            pairs = zip(operands, self._layouts, strict=True)
            return [dense_strides(x) if x is not None and its.needs_gradient else None for x, its in pairs]
        real = dict(zip(small, strides, strict=True))

        def of(operand: Shape, own: _Small, is_passed_on: bool, is_part: bool) -> Strides:
            if is_part and not self.is_view:
                return tuple(2 * step for step in _grown(own, operand))
            fits = len(own[1]) == len(operand) and real.keys() >= set(own[1])
            if is_passed_on and fits and not self.is_view:
                return tuple(real[step] for step in own[1])
            return self._scaled(own, operand)

        return [of(x, *found[k]) if x is not None and k in found else None for k, x in enumerate(operands)]

    def _probe_gradients(self, position: int, strides: Strides) -> dict[int, _Gradient] | str:
        def probe() -> dict[int, _Gradient]:
            leaves, _, results = self._run()
            result = results[position]
            given = Layout(tuple(result.shape), strides, result.dtype, False).tensor(self._device, 1)
            wanted = {k: leaf for k, leaf in enumerate(leaves) if leaf.requires_grad}
            found = torch.autograd.grad(_Seed.apply(result, given), list(wanted.values()), allow_unused=True)
            return {
                k: ((tuple(x.shape), x.stride()), memory_of(x) == memory_of(given), _is_part(x))
                for k, x in zip(wanted, found, strict=True)
                if x is not None
            }

        return _apart(probe)


def _is_part(tensor: Tensor) -> bool:
    base = base_of(tensor)
    return base is not None and base.is_complex() and not tensor.is_complex()


class _Seed(torch.autograd.Function):
    """Starts a backward pass with a gradient. To pass one to `autograd.grad` would import sympy."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return torch.zeros((), device=CPU)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient, None


_call = functools.lru_cache(maxsize=MAX_CALLS)(Call)


@functools.lru_cache(maxsize=MAX_CALLS)
def _call_on(function: Function, arguments: Any, layouts: Sequence[Any], widens: bool, *flags: bool) -> Call:
    """Operands of other sizes share a miniature. The flags are those of a `Call`."""
    is_view = flags[0]

    def probed(shape: Shape, strides: Strides, dtype: torch.dtype, has_gradient: bool) -> Layout:
        dtype = torch.float32 if widens and dtype in HALVES else dtype
        return Layout(*((shape, strides) if is_view else _shrunk(shape, strides)), dtype, has_gradient)

    call = _call(function, arguments, tuple(probed(*layout) for layout in layouts), *flags)
    floats = {dtype for _, _, dtype, _ in layouts if dtype.is_floating_point}
    # A kernel that torch lacks for halves alone is no mistake.
    if call.refusal is not None and not widens and len(floats) == 1 and floats.issubset(HALVES):
        return _call_on(function, arguments, layouts, True, *flags)
    return call


def call_of(
    function: Function,
    args: Any,
    kwargs: Any,
    is_view: bool = False,
    writes: bool = False,
    widens: bool = False,
) -> tuple[Call, list[Tensor]]:
    """The call, and its operands: the distinct tensors among the arguments. `widens` makes halves float32."""
    found: dict[int, Tensor] = {}
    arguments = _frozen(args, found, is_view), _frozen(kwargs.items(), found, is_view) if kwargs else ()
    operands = list(found.values())
    layouts = tuple([(x.shape, x.stride(), x.dtype, needs_gradient(x)) for x in operands])
    is_autocast = in_autocast() and not writes
    return _call_on(function, arguments, layouts, widens, is_view, writes, is_autocast), operands
