"""What is known of an evaluation of a form: for each layout of its tensors, the way to the plan."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops._compat.torch_internals import has_function_modes, in_transform, without_torch_functions
from lazyops._compat.torch_modes import has_foreign_function_modes, is_traced
from lazyops._evaluation.evaluate import listeners
from lazyops._evaluation.recording import Dense
from lazyops._evaluation.replays import Replay
from lazyops._frontends.lazy_calls.remembered import Operation
from lazyops._graph import Node, flatten, reductions

MAX_LAYOUTS = 8

_is_grad_enabled = torch.is_grad_enabled


class _Known(NamedTuple):
    replay: Replay
    # For each tensor its slot, and how it was.
    tensors: list[tuple[int, tuple[Any, ...]]]
    records: bool
    # The slots that held one object.
    same: list[tuple[int, int]]
    # For each of the replay's numbers that is open, its place and its slot.
    numbers: list[tuple[int, int]]
    # What is done to each result, as to put back the reduced axes.
    finish: Callable[[Tensor], Any] | None


def _is_plain_call() -> bool:
    return not (in_transform() or listeners.get() or is_traced())


def repeated(layouts: Sequence[_Known], open_: Sequence[Any]) -> Any:
    """None if no earlier call was like it."""
    if has_function_modes():
        if has_foreign_function_modes():
            return None
        with without_torch_functions():
            return repeated(layouts, open_)
    if not _is_plain_call():
        return None
    for replay, tensors, records, same, numbers, finish in layouts:
        if records is not _is_grad_enabled() or (same and any(open_[a] is not open_[b] for a, b in same)):
            continue
        for slot, layout in tensors:
            x = open_[slot]
            if (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) != layout:
                break
        else:
            scalars = replay.numbers
            if numbers:
                scalars = scalars.copy()
                for place, slot in numbers:
                    scalars[place] = open_[slot]
            result = replay.run(open_, scalars)
            if finish is None:
                return result
            return finish(result) if replay.container is None else replay.container(list(map(finish, result)))
    return None


def _roots(
    operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, list[Node], Any]:
    """The lazy form of an evaluation, its nodes, and what is then done to their tensors."""
    owner = args[0]
    match operation.name:
        case "LazyTensor.materialize":
            return owner, [owner._node], None
        case "LazyTensor.nonzero":
            columns = operator.methodcaller("unbind", 1) if kwargs.get("as_tuple") else None
            return owner, [reductions.nonzero(owner._node)], columns
        case None:
            lazy = getattr(owner, operation.function.__name__)(*args[1:], **kwargs, lazy=True)
        case "LazyTensor.__matmul__" | "LazyTensor.__rmatmul__":
            left, right = args if operation.name.endswith("__matmul__") else args[::-1]
            lazy = left.matmul(right, lazy=True)
        case _:
            lazy = operation.build(*args, **{**kwargs, "lazy": True})
    parts = lazy if isinstance(lazy, tuple) else [lazy]
    nodes, (reduction, _) = [x._node for x in parts], getattr(parts[0], "_origin", (None, 0))
    if reduction is None or not (reduction.keepdim and reduction.axes):
        return lazy, nodes, None
    kept = tuple(None if axis in reduction.axes else slice(None) for axis in range(len(nodes[0].shape)))
    return lazy, [node.operands[0] for node in nodes], operator.itemgetter(kept)


def learn(
    layouts: list[_Known],
    operation: Operation,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    open_: Sequence[Any],
) -> None:
    """Add the call that has just been made, if it is one program on the tensors of its form."""
    is_reshaped = operation.name == "LazyTensor.nonzero" and not args[0]._node.shape
    if len(layouts) >= MAX_LAYOUTS or is_reshaped or not _is_plain_call():
        return
    lazy, roots, finish = _roots(operation, args, kwargs)
    flat, inputs, scalars = flatten(roots)
    slots = {id(each): slot for slot, each in reversed(list(enumerate(open_)))}
    floats = {id(each) for each in open_ if type(each) is float}
    is_found = floats.issubset(map(id, scalars)) and all(id(leaf.data) in slots for leaf in inputs)
    if is_found and (device := roots[0].device):  # or else it follows the default
        container = getattr(type(lazy), "_make", None)
        taken = [slots[id(leaf.data)] for leaf in inputs]
        replay = Replay([], [], flat, taken, scalars, device, Dense(), container)
        tensors = {slots[id(x)]: x for x in open_ if type(x) is not float}
        layouts.append(
            _Known(
                replay,
                [(k, (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)) for k, x in tensors.items()],
                _is_grad_enabled(),
                [(slot, slots[id(x)]) for slot, x in enumerate(open_) if slots[id(x)] != slot],
                [(place, slots[id(x)]) for place, x in enumerate(scalars) if id(x) in floats],
                finish,
            )
        )
