"""Pickles and deep copies of graphs that are too deep for Python's recursion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast


def bottom_up(holder: object, nodes: Sequence[object]) -> tuple[Any, ...]:
    """The holder's `__reduce_ex__`, with its nodes first, each after its operands.

    A node then finds those in the memo, as does another holder in the same pickle that shares them.
    """
    build, arguments, *state = cast("tuple[Any, ...]", object.__reduce_ex__(holder, 2))
    return (after, (nodes, build, arguments), *state)


def after(nodes: Sequence[object], build: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Pickles refer to it by this name."""
    return build(*arguments)
