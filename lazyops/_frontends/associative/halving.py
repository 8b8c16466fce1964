"""A scan in logarithmic depth, for a state that is too large for registers: pair neighbours, and recur."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lazyops._graph import Node, shaping, views
from lazyops._graph.combiners import Combine

Store = Callable[[Sequence[Node]], Sequence[Node]]


def scanned(combine: Combine, store: Store, xs: Sequence[Node]) -> Sequence[Node]:
    """Along the first axis, which `combine` takes for a batch. `store` is given each level's results."""
    length = xs[0].shape[0]
    if length < 2:
        return xs
    odds = scanned(combine, store, store(combine(_rows(xs, 0, length - 1, 2), _rows(xs, 1, length, 2))))
    evens = _rows(xs, 0, 1)
    if length > 2:
        later = store(combine(_rows(odds, 0, (length - 1) // 2), _rows(xs, 2, length, 2)))
        evens = [shaping.cat(pair, 0) for pair in zip(evens, later, strict=True)]
    return store([_interleaved(*pair, length) for pair in zip(evens, odds, strict=True)])


def _rows(xs: Sequence[Node], start: int, stop: int, step: int = 1) -> list[Node]:
    return [views.subscript(x, [slice(start, stop, step)]) for x in xs]


def _interleaved(evens: Node, odds: Node, length: int) -> Node:
    if length % 2:  # any row will do, as it is cut off again
        odds = shaping.cat([odds, *_rows([odds], 0, 1)], 0)
    pairs = shaping.stack([evens, odds], 1)
    return _rows([shaping.reshape(pairs, (2 * evens.shape[0], *evens.shape[1:]))], 0, length)[0]
