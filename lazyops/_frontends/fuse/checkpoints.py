"""`torch.utils.checkpoint` inside a fused function.

torch would run the checkpointed code again unfused, and so store its pairs. In its place, a history of the
operators and kernels that ran computes again what autograd would have saved.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils import checkpoint

from lazyops._compat import torch_internals, torch_modes
from lazyops._frontends.fuse.deferred import Function
from lazyops._frontends.fuse.history import History
from lazyops._frontends.fuse.recorder import Recorder, is_ordinary
from lazyops._frontends.fuse.saving import Saved
from lazyops._frontends.fuse.values import Values


def is_reentrant(apply: Function) -> bool:
    return getattr(apply, "__self__", None) is checkpoint.CheckpointFunction


def without_reentry(function: Function, preserves_generators: bool, *args: Any) -> Any:
    """It has a gradient only if one of its own arguments does."""
    checkpoint.check_backward_validity(args)
    if not any(isinstance(each, Tensor) and each.requires_grad for each in args):
        with torch.no_grad():
            return function(*args)
    return checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)


class _Borrowing(History):
    """One segment, which like a checkpoint keeps the tensors from elsewhere themselves, and no copies."""

    def __init__(self) -> None:
        super().__init__(sys.maxsize, can_follow=lambda tensor: True)
        self._borrowed: list[tuple[Saved, UntypedStorage, int]] = []
        # Whether one of those may have changed, or the steps have missed a write.
        self.is_spoiled = False

    def read(self, tensor: Tensor) -> Any:
        if (storage := tensor.untyped_storage()) not in self._memories:
            with torch_modes.above_autograd():  # where an alias shares the count of versions
                self._borrowed.append((Saved(tensor), storage, storage.nbytes()))
        return super().read(tensor)

    def _copy_of_given(self, storage: UntypedStorage) -> UntypedStorage:
        return storage

    def knows(self, tensor: Tensor) -> bool:
        memory = self._memories.get(tensor.untyped_storage())
        return memory is not None and memory.is_computed

    def forget(self, tensors: Sequence[Tensor] | None = None) -> None:
        self.is_spoiled |= tensors is None or any(x.untyped_storage() in self._memories for x in tensors)

    def _run_up_to(self, wanted: int) -> dict[int, Tensor]:
        for saved, storage, size in self._borrowed:
            saved.unpacked()  # which checks its version
            if storage.nbytes() < size:
                raise RuntimeError("a tensor that a checkpoint has read was freed before the backward pass")
        return super()._run_up_to(wanted)


class _Region:
    """The code under one checkpoint. What it saves is let go of at its end, unless it cannot be repeated."""

    def __init__(self) -> None:
        self.history = _Borrowing()
        self._recorder = Recorder(self.history, ("aten", "lazyops"))
        self._saved: list[tuple[Saved, tuple[int, int]]] = []

    def call(self, function: Function, *args: Any) -> Any:
        with self._recorder, torch.autograd.graph.saved_tensors_hooks(self._packed, Saved.unpacked):
            return function(*args)

    def _packed(self, tensor: Tensor) -> Saved:
        with torch_internals.without_torch_functions(), torch_internals.without_dispatch_modes():
            saved = Saved(tensor)
            if is_ordinary(tensor) and (place := self.history.save(tensor)):
                self._saved.append((saved, place))
            return saved

    def close(self) -> None:
        with torch_internals.without_torch_functions(), torch_internals.without_dispatch_modes():
            for saved, place in () if self.history.is_spoiled else self._saved:
                saved.drop(self.history, place)
        self._saved.clear()


class Checkpoints:
    """Those that begin during one call. Each shows by its hooks, at the first operation under it."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._hooks: Any = None
        self._region: _Region | None = None
        self._is_inside = False
        self._outer = (None, values.checkpoint)

    def is_due(self) -> bool:
        """Whether the next operation needs `follow` and `call`."""
        if self._is_inside:
            return False
        return self._region is not None or torch_internals.checkpoint_hooks() not in self._outer

    def _hooks_now(self) -> Any:
        hooks = torch_internals.checkpoint_hooks()
        return None if hooks == self._values.checkpoint else hooks

    def follow(self) -> None:
        if (hooks := self._hooks_now()) != self._hooks or self._region is None:
            self.close()
            if hooks is not None and not torch_internals.in_transform():
                self._finish_earlier_work()
                self._hooks, self._region = hooks, _Region()

    def call(self, function: Function, *args: Any) -> Any:
        self._is_inside = True
        try:
            return function(*args) if self._region is None else self._region.call(function, *args)
        finally:
            self._is_inside = False

    def _finish_earlier_work(self) -> None:
        """So the history reads only what the checkpointed code does, which the user must leave unchanged."""
        values = self._values
        with torch_internals.without_torch_functions():
            roots = [x for x in values.alive() if x.needs_gradient and x.view_of is None]
            values.store_by(features := [x for x in roots if values.is_features(x)], features)
            values.take_views()
            values.inputs.take_copies()

    def spoil(self) -> None:
        """Code that no history sees may write to anything."""
        if self._region is not None and (self._is_inside or self._hooks_now() == self._hooks):
            self._region.history.forget()
        else:
            self.close()

    def close(self) -> None:
        if self._region is not None:
            self._region.close()
        self._hooks = self._region = None
