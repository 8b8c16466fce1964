"""Bounds what autograd saves of the operations that a loop leaves to torch.

At first hooks only count it. Once it is too much they keep no more, and a history computes it again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazyops._compat import torch_internals
from lazyops._evaluation import complex_tensors, plans
from lazyops._evaluation.recording import Dense
from lazyops._frontends.fuse import memory, writes
from lazyops._frontends.fuse.deferred import Function
from lazyops._frontends.fuse.history import History
from lazyops._frontends.fuse.inputs import Inputs
from lazyops._frontends.fuse.recorder import Recorder, is_ordinary
from lazyops._graph import Node, device_of, with_data

# The workspace over what one segment of a history may take, and over what its cuts may.
SEGMENT_SHARES = 16
# A smaller tensor takes less than a step of a history does.
MIN_BYTES = 1024


class Saved:
    """Under hooks torch checks no version. `tensor` shares the count, with or without its memory."""

    __slots__ = ("place", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), torch_internals.version_of(tensor)
        self.place: tuple[History, int, int] | None = None

    def drop(self, history: History, place: tuple[int, int]) -> None:
        self.place, self.tensor.data = (history, *place), self.tensor.new_empty(0)

    def unpacked(self) -> Tensor:
        with torch_internals.without_torch_functions():
            tensor = self.tensor if self.place is None else History.saved(*self.place)
            if (version := torch_internals.version_of(self.tensor)) != self.version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace "
                    f"operation: a tensor of shape {tuple(tensor.shape)} is at version {version}; expected "
                    f"version {self.version} instead."
                )
        return tensor


class Saving:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._counted, self._bytes = set[int | None](), 0
        # The device on which too much has been saved, if any.
        self.full: torch.device | None = None
        # While there is one, each write must pass through `call` or come with `forget`.
        self.recorder: Recorder | None = None
        self._is_blind = False

    def call(self, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        if self._is_blind or writes.is_opaque(name) or not (recorder is None or self._inputs.are_watched):
            return self.call_unseen(function, args, kwargs)
        if recorder is not None:
            recorder.history.end_full_segment()
            with recorder:
                return torch_internals.call_with_hooks(self._dropped, Saved.unpacked, function, args, kwargs)
        result = torch_internals.call_with_hooks(self._kept, Saved.unpacked, function, args, kwargs)
        if self.full is not None:
            share = memory.workspace_bytes(self.full) // SEGMENT_SHARES
            self.recorder = Recorder(History(share, self._can_follow))
        return result

    def call_unseen(self, function: Function, args: Any, kwargs: Any) -> Any:
        """For code that cannot be run again. autograd keeps what it saves."""
        was_blind, self._is_blind = self._is_blind, True
        self.forget()
        try:
            return function(*args, **kwargs)
        finally:
            self._is_blind = was_blind

    def close(self) -> None:
        """From now on only autograd keeps the history alive."""
        self.forget()
        self.recorder, self._is_blind = None, True

    def forget(self) -> None:
        """Anything may be written to unseen."""
        if self.recorder is not None:
            self.recorder.history.forget()

    def count(self, tensor: Tensor) -> None:
        """It takes memory until the backward pass."""
        if not is_ordinary(tensor) or (size := (storage := tensor.untyped_storage()).nbytes()) < MIN_BYTES:
            return
        if storage.data_ptr() not in self._counted:
            self._counted.add(storage.data_ptr())
            self._bytes += size
            # The inputs are among them, and each with a gradient allows eight times its size.
            if self._bytes > memory.spare_bytes(tensor.device) + 2 * self._inputs.largest * tensor.itemsize:
                self.full = tensor.device

    def about_to_compute(self, node: Node) -> Callable[[Tensor], None]:
        """What takes the node's tensor, and makes it the result of a step."""
        assert self.recorder is not None
        history, device = self.recorder.history, device_of(node)
        (flat, inputs, scalars), setting = with_data([node], device), plans.setting_on(device)

        def again(*tensors: Tensor) -> list[Tensor]:
            real = complex_tensors.as_real_call(flat, tensors, scalars, Dense())
            return complex_tensors.with_complex_results(flat, plans.launch(*real[:3], setting))

        def note(result: Tensor) -> None:
            if all(map(is_ordinary, (result, *inputs))):
                history.add(again, list(map(history.read, inputs)), {}, (), [result])

        return note

    def _can_follow(self, tensor: Tensor) -> bool:
        limit = max(memory.spare_bytes(tensor.device), self._inputs.largest * tensor.itemsize)
        return tensor.untyped_storage().nbytes() <= limit and not self._inputs.takes_unseen_writes(tensor)

    def _kept(self, tensor: Tensor) -> Saved:
        with torch_internals.without_torch_functions():
            self.count(tensor)
            return Saved(tensor)

    def _dropped(self, tensor: Tensor) -> Saved:
        with torch_internals.without_torch_functions():
            if self.recorder is None or not is_ordinary(tensor):
                return Saved(tensor)
            with torch_internals.without_dispatch_modes():
                saved, history = Saved(tensor), self.recorder.history
                if place := history.save(tensor):
                    saved.drop(history, place)
                return saved
