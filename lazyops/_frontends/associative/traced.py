"""`associative_scan` under a tracer. Its combine function becomes part of the stored program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lazyops._capture import functions, recorder, regions
from lazyops._compat import torch_dynamo
from lazyops._frontends.fuse import traced

NAME = "lazyops.associative_scan"

Combine = Callable[[Any, Any], Any]


def scan(combine: Combine, xs: Any, dim: int, reverse: bool) -> Any:
    """For a tensor, or a tuple or list of them."""
    if is_dynamo_compiling():
        return traced.under_dynamo(_for_dynamo, (combine, xs, dim, reverse), {})
    return regions.captured(_recorded, (combine, xs, dim, reverse), {}, is_fused=True)


def _items(xs: Any) -> list[Tensor]:
    return [xs] if isinstance(xs, Tensor) else list(xs)


def _like(xs: Any, items: Sequence[Tensor]) -> Any:
    if isinstance(xs, Tensor):
        return items[0]
    return type(xs)(*items) if hasattr(xs, "_fields") else type(xs)(items)


def _recorded(combine: Combine, xs: Any, dim: int, reverse: bool) -> Any:
    recording, state = recorder.current(), [x.select(dim, 0) for x in _items(xs)]
    assert recording is not None
    body = recording.body(lambda a, b: tuple(_items(combine(_like(xs, a), _like(xs, b)))), (state, state))

    def on_fakes(body: Any, items: Sequence[Tensor], dim: int, reverse: bool) -> list[Tensor]:
        return [x.clone(memory_format=torch.contiguous_format) for x in items]

    return _like(xs, recording.call(NAME, on_fakes, (body, tuple(_items(xs)), dim, reverse), {}))


# Dynamo must see the combine function, to guard what it reads. So it traces one call of it into a graph,
# whose results then carry that graph to the scan.


def _for_dynamo(combine: Combine, xs: Any, dim: int, reverse: bool) -> Any:
    if not is_dynamo_compiling():  # the combine function has broken the graph
        return functions.OURS[NAME](combine, xs, dim, reverse)
    _prepare_dynamo()
    earlier, later = ([x.select(dim, 0).clone() for x in _items(xs)] for _ in range(2))

    def once() -> list[Tensor]:
        return [x.clone() for x in _items(combine(_like(xs, earlier), _like(xs, later)))]

    carriers = torch_dynamo.in_subgraph(_carrying, once, (), {})
    return _like(xs, _scanned(carriers, [*earlier, *later], _items(xs), dim, reverse))


def _carrying(graph: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        results = graph(*args)
        vars(results[0])["combine"] = graph, args
        return results

    return call


def _scanned(
    carriers: Sequence[Tensor], state: Sequence[Tensor], items: Sequence[Tensor], dim: int, reverse: bool
) -> Sequence[Tensor]:
    if "combine" not in vars(carriers[0]):  # Dynamo asks only what the results are like
        return [(x + y.unsqueeze(dim)).contiguous() for x, y in zip(items, carriers, strict=True)]
    graph, args = vars(carriers[0]).pop("combine")

    def combine(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Any:
        given = dict(zip(map(id, state), (*earlier, *later), strict=True))
        return tuple(graph(*(given.get(id(each), each) for each in args))[: len(items)])

    results: Sequence[Tensor] = functions.OURS[NAME](combine, tuple(items), dim, reverse)
    return results


@torch_dynamo.run_while_tracing
def _prepare_dynamo() -> None:
    torch.compiler.allow_in_graph(_scanned)
