"""Lets one node of autograd do the backward pass of others, when a pass is sure to reach it after them.

Each node keeps its own edges, so a pass that reaches only some of them touches no other part of the graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from lazyops._compat import torch_internals


class Meeting:
    __slots__ = ("_leader", "_left")

    def __init__(self) -> None:
        self._leader: Callable[[], Any] = lambda: None
        # By backward pass, since several threads may run one graph. None once the leader has run.
        self._left: dict[int, list[Any] | None] = {}

    def lead(self, node: Any) -> None:
        """It must have an edge to every input of the others, and be older, so that it runs after them."""
        self._leader = weakref.ref(node)

    def leave(self, work: Any) -> bool:
        """Whether the leader will collect it."""
        leader = self._leader()
        if leader is None or not torch_internals.will_execute(leader):
            return False
        if (left := self._left.setdefault(torch_internals.backward_pass_number(), [])) is not None:
            left.append(work)
        return left is not None

    def collect(self) -> list[Any]:
        number = torch_internals.backward_pass_number()
        left, self._left[number] = self._left.get(number), None
        return left or []
