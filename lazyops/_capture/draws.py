"""A program's random numbers follow from its seed, so that a compiler may run it twice and get the same."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch

_lock = threading.RLock()


class Draws:
    def __init__(self, seed: int, stack: ExitStack) -> None:
        self._seed, self._stack = seed, stack
        self._own: dict[torch.device, torch.Generator] = {}
        self._borrowed: set[torch.device] = set()

    def generator(self, device: torch.device) -> torch.Generator:
        """For numbers on pairs."""
        if device not in self._own:
            self._own[device] = torch.Generator(device).manual_seed(self._seed + 1)
        return self._own[device]

    def borrow_default(self, device: torch.device) -> None:
        """Dropout takes no generator, so torch's own is seeded and put back, as a checkpoint does."""
        if device not in self._borrowed:
            self._borrowed.add(device)
            is_cpu = device.type == "cpu"
            default = torch.default_generator if is_cpu else torch.cuda.default_generators[device.index or 0]
            self._stack.enter_context(_lock)
            self._stack.callback(default.set_state, default.get_state())
            default.manual_seed(self._seed)


current: ContextVar[Draws | None] = ContextVar("lazyops_draws", default=None)


@contextmanager
def from_seed(seed: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(current.reset, current.set(Draws(seed, stack)))
        yield
