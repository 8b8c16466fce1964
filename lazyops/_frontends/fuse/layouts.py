"""The strides that torch gives to an operation's results and gradients, and the operands that it saves.

They are asked of torch itself. A view is taken of a tensor without data. Any other operation runs on
miniatures, which have at most two elements along an axis and their strides in the same order.
"""

from __future__ import annotations

import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lazyops._codegen.vocabulary import dense_strides, span
from lazyops._compat.torch_internals import memory_of
from lazyops._frontends.fuse.deferred import needs_gradient, tensors_in
from lazyops._graph import CPU, MAX_RANK, Shape
from lazyops._graph.derived import Strides

T = TypeVar("T")

MAX_CALLS = 4096
_Small = tuple[Shape, Strides]
_META = torch.device("meta")
_warnings_lock = threading.Lock()


class Layout(NamedTuple):
    shape: Shape
    strides: Strides
    dtype: torch.dtype
    needs_gradient: bool

    def tensor(self, device: torch.device, fill: int) -> Tensor:
        if device is _META:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        fill = 1 if self.dtype.is_floating_point else fill
        memory = torch.full([span(self.shape, self.strides)], fill, dtype=self.dtype, device=device)
        return memory.as_strided(self.shape, self.strides)


def _frozen(values: Iterable[Any], operands: dict[int, Tensor], is_exact: bool) -> tuple[Any, ...]:
    """A key for arguments. A tensor, a slice or a sequence becomes a tuple that starts with its class.

    In a miniature, numbers count only if they may be an axis or a switch.
    """
    keys: list[Any] = []
    for value in values:
        if isinstance(value, np.generic):
            value = value.item()
        kind = type(value)
        if kind is int:
            keys.append(value if is_exact or abs(value) <= MAX_RANK else 2)
        elif kind is float:
            # The order of a norm chooses among formulas.
            is_special = value in (0, 1, 2, math.inf, -math.inf)
            keys.append(value if is_special else 0.5 if value < 1 else 1.5 if value < 2 else 2.5)
        elif isinstance(value, Tensor):
            is_new = id(value) not in operands
            operands[id(value)] = value
            keys.append((Tensor, len(operands) - 1 if is_new else list(operands).index(id(value))))
        elif isinstance(value, tuple | list):
            keys.append((list if kind is list else tuple, *_frozen(value, operands, is_exact)))
        elif kind is slice:
            keys.append((slice, value.start, value.stop, value.step))
        else:
            keys.append(2 if kind is np.ndarray else value)
    return tuple(keys)


def _thawed(key: Any, operands: Sequence[Tensor]) -> Any:
    if not isinstance(key, tuple):
        return key
    kind, *items = key
    if kind is Tensor:
        return operands[items[0]]
    return slice(*items) if kind is slice else kind(_thawed(item, operands) for item in items)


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


def _apart(probe: Callable[[], T]) -> T | None:
    """A new thread has none of the caller's modes, transforms and hooks. None if torch refuses."""
    answers = []

    def run() -> None:
        # The caller may be autograd's thread for a device, which then cannot take a task.
        with torch.autograd.set_multithreading_enabled(False), suppress(Exception):
            answers.append(probe())

    with _warnings_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    return answers[0] if answers else None


class Call:
    """A function with its arguments, of which the tensors are its operands and are known by their layouts."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Any,
        layouts: Sequence[Layout],
        is_view: bool,
        writes: bool,
        is_autocast: bool,
    ) -> None:
        self._function, self._arguments, self._layouts = function, arguments, layouts
        self.is_view, self._writes, self._device = is_view, writes, _META if is_view else CPU
        self._gradients = functools.lru_cache(maxsize=16)(self._probe_gradients)
        self.strides = functools.lru_cache(maxsize=16)(self._strides)
        # A view that torch refuses is the user's error.
        found = self._probe() if self.is_view else _apart(self._probe)
        self._results, held, self.returned = found or ([], (), {})
        # The operands that it saves by reference. Under autocast it may save casts of them.
        self.held = () if is_autocast else held

    def _run(self, fill: int, records: bool) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The leaves, the operands and the results."""
        leaves = [each.tensor(self._device, fill) for each in self._layouts]
        for leaf, layout in zip(leaves, self._layouts, strict=True):
            if records and layout.needs_gradient:
                leaf.requires_grad_()
        operands = list(leaves)
        if self._writes:  # to what must not be a leaf
            operands[0] = self._layouts[0].tensor(self._device, fill).detach().copy_(leaves[0])
        args, kwargs = ([_thawed(key, operands) for key in keys] for keys in self._arguments)
        results = self._function(*args, **dict(kwargs))
        return leaves, operands, operands[:1] if self._writes else tensors_in(results)

    def _any_run(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Integers may be indices or divisors."""
        try:
            return self._run(0, True)
        except RuntimeError:
            return self._run(1, True)

    def _probe(self) -> tuple[list[_Small], tuple[int, ...], dict[int, int]]:
        """The results' layouts, the operands that are saved, and those that are results themselves."""
        saved: set[int | None] = set()
        if self.is_view:
            _, operands, results = self._run(0, False)
        else:
            note = lambda tensor: saved.add(memory_of(tensor))  # noqa: E731
            with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
                _, operands, results = self._any_run()
        held = tuple(k for k, x in enumerate(operands) if saved and memory_of(x) in saved)
        same = {
            place: k for place, result in enumerate(results) for k, x in enumerate(operands) if x is result
        }
        return [(tuple(result.shape), result.stride()) for result in results], held, same

    def _strides(self, position: int, shape: Shape) -> Strides:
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
        real = dict(zip(small, strides, strict=True))

        def of(place: int, operand: Shape | None) -> Strides | None:
            if operand is None or not (
                self._layouts[place].needs_gradient if found is None else place in found
            ):
                return None
            if found is None:
                return dense_strides(operand)
            own, is_passed_on = found[place]
            if (
                is_passed_on
                and not self.is_view
                and len(own[1]) == len(operand)
                and real.keys() >= set(own[1])
            ):
                return tuple(real[step] for step in own[1])
            return self._scaled(own, operand)

        return list(map(of, range(len(operands)), operands))

    def _probe_gradients(self, position: int, strides: Strides) -> dict[int, tuple[_Small, bool]] | None:
        """For each operand, its gradient's layout and whether that is a view of the result's."""

        def probe() -> dict[int, tuple[_Small, bool]]:
            leaves, _, results = self._any_run()
            result = results[position]
            given = Layout(tuple(result.shape), strides, result.dtype, False).tensor(self._device, 1)
            wanted = {k: leaf for k, leaf in enumerate(leaves) if leaf.requires_grad}
            found = torch.autograd.grad(_Seed.apply(result, given), list(wanted.values()), allow_unused=True)
            return {
                k: ((tuple(x.shape), x.stride()), memory_of(x) == memory_of(given))
                for k, x in zip(wanted, found, strict=True)
                if x is not None
            }

        return _apart(probe)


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
def _call_on(function: Callable[..., Any], arguments: Any, layouts: Sequence[Any], *flags: bool) -> Call:
    """Operands of other sizes share a miniature."""
    is_view, _, is_autocast = flags

    def probed(shape: Shape, strides: Strides, dtype: torch.dtype, has_gradient: bool) -> Layout:
        dtype = torch.float32 if is_autocast and dtype.is_floating_point else dtype
        return Layout(*((shape, strides) if is_view else _shrunk(shape, strides)), dtype, has_gradient)

    return _call(function, arguments, tuple(probed(*layout) for layout in layouts), *flags)


def call_of(
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    is_view: bool = False,
    writes: bool = False,
    is_autocast: bool = False,
) -> tuple[Call, list[Tensor]]:
    """The call, and its operands: the distinct tensors among the arguments."""
    found: dict[int, Tensor] = {}
    arguments = _frozen(args, found, is_view), _frozen(kwargs.items(), found, is_view) if kwargs else ()
    operands = list(found.values())
    layouts = tuple([(x.shape, x.stride(), x.dtype, needs_gradient(x)) for x in operands])
    return _call_on(function, arguments, layouts, is_view, writes, is_autocast), operands


def of_sum(shape: Shape, *strides: Strides) -> Strides:
    terms = [torch.empty_strided(shape, each, device=_META) for each in strides]
    return call_of(torch.add, terms, {})[0].strides(0, shape)
