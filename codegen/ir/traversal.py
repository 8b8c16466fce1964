"""Walks of graphs that share nodes and may be too deep for Python's recursion."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


def post_order(roots: Iterable[Key], children: Callable[[Key], Sequence[Key]]) -> list[Key]:
    """Every node under the roots, once, with children before their parents."""
    order: list[Key] = []
    seen = set()
    # The path to the current node, and what is left to visit beside each node on it.
    path: list[Key] = []
    stack = [iter(roots)]
    while stack:
        for node in stack[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                stack.append(iter(children(node)))
                break
        else:
            stack.pop()
            if path:
                order.append(path.pop())
    return order


def memoised(
    function: Callable[[Key], Generator[Key, Value, Value]], key: Key, memo: dict[Key, Value]
) -> Value:
    """Call a recursive function that yields the keys whose values it needs, and is sent those values."""
    value = memo.get(key)
    stack = [(key, function(key))] if value is None else []
    while stack:
        key, call = stack[-1]
        try:
            needed = next(call) if value is None else call.send(value)
        except StopIteration as done:
            value = memo[key] = done.value
            stack.pop()
        else:
            value = memo.get(needed)
            if value is None:
                stack.append((needed, function(needed)))
    assert value is not None
    return value
