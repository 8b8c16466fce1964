"""Writes the operators of torch's calls into a history. It sees them below autograd and autocast."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyops._compat import torch_internals, torch_modes
from lazyops._frontends.fuse.deferred import Function, mapped, tensors_in
from lazyops._frontends.fuse.history import History


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its storage and its layout say all about it."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return not is_special and bool(torch_internals.memory_of(tensor))


@functools.lru_cache(maxsize=4096)
def _kind_of(operator: Any, namespaces: tuple[str, ...]) -> str:
    # A library's recurrent layer has a state and a workspace that no schema tells of.
    if operator.namespace not in namespaces or "rnn" in operator.name() or "resize" in operator.name():
        return "unrepeatable"
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return "view"
    return "random" if torch.Tag.nondeterministic_seeded in operator.tags else "plain"


def _with_the_same_numbers(operator: Function, args: Any, kwargs: Any) -> Function | None:
    """None if the generator's state cannot be had."""
    devices = (tensor.device for tensor in tensors_in(args))
    device = kwargs.get("device") or next(devices, torch.device("cpu"))
    if device.type == "cpu":
        default = torch.default_generator
    elif device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        default = torch.cuda.default_generators[torch.empty(0, device=device).device.index]
    else:
        return None
    generator, *_ = *tensors_in((args, kwargs), torch.Generator), default
    return functools.partial(_drawing, operator, generator, generator.get_state())


def _drawing(
    operator: Function, generator: torch.Generator, state: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    present = generator.get_state()
    generator.set_state(state)
    try:
        return operator(*args, **kwargs)
    finally:
        generator.set_state(present)


class Recorder(torch_modes.DispatchWatcher):
    """What an operator makes without being recorded is an input of the history, like any other."""

    def __init__(self, history: History, namespaces: tuple[str, ...] = ("aten",)) -> None:
        self.history, self._namespaces = history, namespaces

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind, history = kwargs or {}, _kind_of(func, self._namespaces), self.history
        with torch_internals.without_torch_functions():
            if kind == "view":
                return func(*args, **kwargs)
            written = torch_modes.written_arguments(func, args, kwargs)
            operands, targets = tensors_in((args, kwargs)), tensors_in(written)
            again = _with_the_same_numbers(func, args, kwargs) if kind == "random" else func
            is_ordinary_call = all(map(is_ordinary, operands))
            # What steps only write to, as a buffer for their results, need not be followed.
            if again and kind != "unrepeatable" and is_ordinary_call and all(map(history.knows, targets)):
                return self._recorded(func, again, (args, kwargs), operands, targets)
            history.forget(targets if written is not None and all(map(is_ordinary, targets)) else None)
            return func(*args, **kwargs)

    def _recorded(
        self,
        func: Function,
        again: Function,
        given: Any,
        operands: Sequence[Tensor],
        targets: Sequence[Tensor],
    ) -> Any:
        history = self.history
        read = mapped(given, Tensor, history.read) if targets else None
        result = func(*given[0], **given[1])
        results = tensors_in(result)
        # A large result, as the stack of all steps is, would draw its many operands into the cuts.
        if results and all(is_ordinary(x) and (targets or x.nbytes <= history.share) for x in results):
            used = set(map(torch_internals.memory_of, operands))
            made = [None if torch_internals.memory_of(x) in used else x for x in results]
            args, kwargs = read or mapped(given, Tensor, history.read)
            history.add(again, args, kwargs, targets, made)
        else:
            history.forget(targets)
        return result
