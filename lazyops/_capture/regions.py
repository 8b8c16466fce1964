"""Gives a recorded function to the tracer: as one operator, or as several with torch's calls between them.

An operator is pure, and its text names only torch's functions. So a write to an input, a custom operator or a
custom autograd function is left to the tracer, as an eager call leaves it to torch.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lazyops._capture import operator, recorder, sizes, writing
from lazyops._capture.functions import Function
from lazyops._capture.program import flattened
from lazyops._capture.recorder import Body, Recorder, Step, Unrecordable, Value, mapped
from lazyops._compat import torch_internals, torch_tracers
from lazyops._errors import unsupported

# A value is taken to be pairwise beyond this many times the largest input. So is a large square, since an
# embedding may be larger than a model's scores.
SIZE_RATIO, MIN_SQUARE = 16, 256


def _elements(value: Value) -> int:
    return math.prod(map(sizes.typical, value.fake.shape))


class _Region:
    def __init__(self, recording: Recorder, is_fused: bool) -> None:
        self._origins, self._is_fused = recording.origins, is_fused
        self._largest = max(map(_elements, recording.inputs), default=1)
        self._waiting: list[Step] = []
        # The roots of which the tracer has some part.
        self._shared = set(recording.inputs)

    def emit(self, steps: Sequence[Step], results: Collection[Value]) -> None:
        last_use = {value: k for k, step in enumerate(steps) for value in step.operands}
        last_use |= dict.fromkeys(results, len(steps))
        for position, step in enumerate(steps):
            if step.name is not None and not any(each.root in self._shared for each in step.written):
                self._waiting.append(step)
                continue
            if step.written or any(self._source(each).outer is None for each in step.operands):
                made = (each for earlier in self._waiting for each in earlier.results if each)
                later = {x: self._may_wait(x) for x in made if last_use.get(x, 0) > position}
                self._compute([*step.operands, *(x for x in later if not later[x])], step.label)
                if step.written:
                    self._before_write(step, later)
            self._in_tracer(step)
        self._compute(results, None)
        for value in results:
            self.outer(value)

    def _is_pairwise(self, value: Value) -> bool:
        *_, rows, columns = 1, 1, *map(sizes.typical, value.fake.shape)
        return _elements(value) > SIZE_RATIO * self._largest or rows == columns >= MIN_SQUARE

    def _source(self, value: Value) -> Value:
        """What to compute for it. The tracer takes views itself, so that they share memory as in torch."""
        while value.outer is None and value.base is not None:
            root = value.root
            if root.outer is None and self._is_pairwise(root) and _elements(value) < _elements(root):
                break
            value = value.base
        return value

    def _may_wait(self, value: Value) -> bool:
        """Whether to compute it later, from what is there then. That is how pairs stay formulas."""
        if not isinstance(value.fake, Tensor) or self._source(value).outer is not None:
            return True
        if not self._is_pairwise(value):
            return False
        written = {each.root for step in self._waiting for each in step.written}
        steps = self._steps_for([value])
        if any(isinstance(each, Body) for step in steps for each in step.args):
            return False
        return not any(step.draws or any(x.root in written for x in step.operands) for step in steps)

    def _before_write(self, write: Step, waiting: Iterable[Value]) -> None:
        """The steps that wait take a copy of what they read. A view goes on to show the memory."""
        memories = {torch_tracers.storage_key(self.outer(each)) for each in write.written}
        copies: dict[Value, Value] = {}

        def copied(item: Any) -> Any:
            source = self._source(item).outer if isinstance(item, Value) else None
            if not isinstance(source, Tensor) or torch_tracers.storage_key(source) not in memories:
                return item
            if item not in copies:
                copies[item] = Value(item.fake, operator.snapshot(self.outer(item)))
            return copies[item]

        for step in self._steps_for(waiting):
            if not any(each and each.base for each in step.results):
                step.args, step.kwargs, step.operands = mapped(
                    copied, (step.args, step.kwargs, step.operands)
                )

    def _steps_for(self, values: Iterable[Value]) -> list[Step]:
        needed, steps = {each for each in values if each.outer is None}, []
        memories = {each.root for each in needed}
        for step in reversed(self._waiting):
            writes = any(each.root in memories and each.root.outer is None for each in step.written)
            if writes or not needed.isdisjoint(step.results):
                steps.append(step)
                needed.update(operands := [each for each in step.operands if each.outer is None])
                memories.update(each.root for each in operands)
        return steps[::-1]

    def _compute(self, values: Iterable[Value], stored_for: str | None) -> None:
        sources = {self._source(each): stored_for or each.stored_for for each in values}
        wanted = [each for each in sources if each.outer is None]
        for value in wanted:
            value.stored_for = sources[value]
        if not all(isinstance(each.fake, Tensor) for each in wanted):
            raise Unrecordable(f"a number that it reads from a tensor for {stored_for or 'its caller'}")
        if wanted:
            steps = self._steps_for(wanted)
            found = writing.call(steps, wanted, self._origins, self._is_fused)
            for value, tensor in zip(wanted, found, strict=True):
                value.outer = tensor
                self._shared.add(value.root)

    def outer(self, item: Any) -> Any:
        if not isinstance(item, Value):
            if any(symbol in self._origins for symbol in sizes.symbols_in([item])):
                raise Unrecordable("a length that depends on data, outside a formula")
            return item
        if item.outer is None:
            assert item.step is not None
            self._in_tracer(item.step)
        return item.outer

    def _in_tracer(self, step: Step) -> None:
        args, kwargs = mapped(self.outer, (step.args, step.kwargs))
        with ExitStack() as stack:
            if step.records != torch.is_grad_enabled():
                stack.enter_context(torch.set_grad_enabled(step.records))
            for kind, _ in step.autocast.items() ^ recorder.autocast_now().items():
                stack.enter_context(torch.autocast(kind, step.autocast.get(kind), kind in step.autocast))
            result = step.function(*args, **kwargs)
        for value, tensor in zip(step.results, flattened(result), strict=False):
            if value is not None:
                value.outer = tensor
                self._shared.add(value.root)


class _Left(Tensor):
    """A value that a traced function has left elsewhere. The tracer has no tensor for it."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise unsupported("a traced fused function has kept this value without returning it. Return it")


def _run(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], fixes_floats: bool = False
) -> tuple[Recorder, Any]:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    recording = Recorder(fixes_floats)
    try:
        with recording.recording():
            # The tracer's own tensors have methods that need its modes.
            given = [recording.fake_of(x) if isinstance(x, Tensor) else x for x in args]
            return recording, function(*given, **kwargs)
    except GuardOnDataDependentSymNode:
        if fixes_floats or not isinstance(function, torch.fx.GraphModule):
            raise
    return _run(function, args, kwargs, fixes_floats=True)  # Python needs one, as `math.exp` does


def recorded(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], is_fused: bool) -> Any:
    """The function's result, for the tracer that is running. It may raise `Unrecordable`."""
    if recorder.current():
        return function(*args, **kwargs)
    if isinstance(function, torch.fx.GraphModule):
        if torch_tracers.has_transform(function):
            raise Unrecordable("a torch.func transform")
        torch_tracers.respell_data(function)
    if torch_internals.in_transform():
        raise Unrecordable("a torch.func transform around it")
    recording, returned = _run(function, args, kwargs)
    items, rebuild = torch_tracers.leaves_of(returned)
    items = [recording.known(each) or each for each in items]
    region = _Region(recording, is_fused)
    region.emit(recording.steps, dict.fromkeys(each for each in items if isinstance(each, Value)))
    result = rebuild(list(map(region.outer, items)))
    for value in (each for step in recording.steps for each in step.results):
        if value and isinstance(value.fake, Tensor):
            value.fake.__class__ = _Left
    return result


def captured(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], is_fused: bool) -> Any:
    """As `recorded`, with an error for the user."""
    try:
        return recorded(function, args, kwargs, is_fused)
    except Unrecordable as obstacle:
        if recorder.current():
            raise
        raise unsupported(f"lazyops cannot be traced with {obstacle}") from None
