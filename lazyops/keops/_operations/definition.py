"""What the table holds for an operation, and the forms that a value takes in the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from lazyops._errors import ShapeError
from lazyops._graph import Node, leaves, shaping, views
from lazyops._graph.complexes.arithmetic import Parts

# Every node has the axes (batch..., i, j, vector), with size 1 where it does not vary. The parts of a complex
# vector are interleaved only if an operation on reals reads it.
Value = Node | Parts


class Operation(NamedTuple):
    """`arguments` has a letter for each: first formulas, then parameters.

    a: any formula. s: one of dimension 1. v: a variable.
    f: a formula that broadcasts with the others of kind f or c. c: the same, read as complex numbers.
    i: an integer. d: a dimension. n: a number. l: a list of integers.

    `build` takes the arguments with each formula's value in its place, and says with `require` what else they
    must satisfy. Without formulas it takes the constant 1 first. `defaults` stand for the last arguments.
    """

    arguments: str
    build: Callable[..., Value]
    defaults: tuple[Any, ...] = ()
    # Where it cannot be learnt by building.
    dimension: int | None = None


def require(condition: object, expectation: str) -> None:
    """`term` adds the operation's name and what it was given."""
    if not condition:
        raise ShapeError(expectation)


def constant(value: float, like: Node) -> Node:
    return leaves.constant(value, like.dtype)


def zeros(like: Node, dim: int) -> Node:
    return leaves.filled((*[1] * (len(like.shape) - 1), dim), 0, like.dtype)


def components(vector: Node, start: int, stop: int | None = None, step: int = 1) -> Node:
    return views.subscript(vector, [*[slice(None)] * (len(vector.shape) - 1), slice(start, stop, step)])


def repeated(x: Node, dim: int) -> Node:
    return views.broadcast_to(x, (*x.shape[:-1], dim))


def reshaped(vector: Node, *sizes: int, merging: int = 1) -> Node:
    """With other sizes in place of the last `merging` axes."""
    return shaping.reshape(vector, (*vector.shape[:-merging], *sizes))


def joined(*pieces: Node) -> Node:
    """Concatenated along the last axis, and broadcast along the others."""
    if len(pieces) == 1:
        return pieces[0]
    outer = [max(sizes) * (0 not in sizes) for sizes in zip(*(p.shape[:-1] for p in pieces), strict=True)]
    return shaping.cat([views.broadcast_to(piece, (*outer, piece.shape[-1])) for piece in pieces], -1)


def as_vector(value: Value) -> Node:
    if isinstance(value, Node):
        return value
    return reshaped(shaping.stack(value, -1), 2 * value.real.shape[-1], merging=2)


def as_parts(value: Value) -> Parts:
    return value if isinstance(value, Parts) else Parts(*(components(value, k, None, 2) for k in (0, 1)))
