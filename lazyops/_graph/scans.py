"""Scans. A node always runs forwards, so a reversed one lies between two flips."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from lazyops._codegen.vocabulary import Combiner, ReductionName, Scan
from lazyops._graph import Node, leaves, views
from lazyops._graph.elementwise import apply, as_float, cast, require_real
from lazyops._graph.reductions import to_sum
from lazyops._graph.shapes import axis_of
from lazyops._graph.statistics import logsumexp


def scan(name: ReductionName, operands: Sequence[Node], axis: int, dtype: torch.dtype) -> Node:
    """The operands have one shape."""
    if name != "sum":
        require_real(f"a running {name}" if isinstance(name, str) else "associative_scan", *operands)
    return Node("scan", Scan(name, axis), operands[0].shape, dtype, tuple(operands))


def combined(combiner: Combiner, state: Sequence[Node], axis: int) -> list[Node]:
    return [scan(combiner._replace(part=part), state, axis, each.dtype) for part, each in enumerate(state)]


def directed(
    forwards: Callable[[Sequence[Node]], Sequence[Node]], sources: Sequence[Node], axis: int, reverse: bool
) -> Sequence[Node]:
    if not reverse:
        return forwards(sources)
    return [views.flip(each, axis) for each in forwards([views.flip(each, axis) for each in sources])]


def cumulative(
    source: Node, name: str, dim: int, reverse: bool = False, dtype: torch.dtype | None = None
) -> Node:
    """`name` is "sum" or "prod"."""
    axis, (terms, dtype) = axis_of(f"cum{name}", dim, source.shape), to_sum(source, dtype)
    if not source.shape:
        return cast(terms, dtype)
    own = "float_prod" if name == "prod" and dtype.is_floating_point else name
    return directed(lambda sources: [scan(own, sources, axis, dtype)], [terms], axis, reverse)[0]


def cumulative_extreme(name: str, source: Node, dim: int, reverse: bool) -> Sequence[Node]:
    """The values and their indices. Of equal ones, that which the scan meets last wins."""
    axis = axis_of(f"cum{name}", dim, source.shape)
    if not source.shape:
        return source, leaves.constant(0, torch.int64, source.device)

    def forwards(sources: Sequence[Node]) -> Sequence[Node]:
        position = scan(f"last_arg{name}", sources, axis, torch.int64)
        index = apply("sub", leaves.size(source.shape[axis] - 1), position) if reverse else position
        return scan(name, sources, axis, source.dtype), index

    return directed(forwards, [source], axis, reverse)


def log_cumulative_sum(source: Node, dim: int, reverse: bool) -> Node:
    axis, source = axis_of("logcumsumexp", dim, source.shape), as_float(source)
    if not source.shape or source.shape[axis] == 1:
        return logsumexp(source, [])
    require_real("logcumsumexp", source)

    def forwards(sources: Sequence[Node]) -> Sequence[Node]:
        shift, scaled = (scan(name, sources, axis, source.dtype) for name in ("shift", "sumexp"))
        return [apply("add", shift, apply("log_scaled", scaled))]

    return directed(forwards, [source], axis, reverse)[0]
