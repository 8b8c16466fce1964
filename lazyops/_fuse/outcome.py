"""What a call of a fused function gives back or leaves elsewhere, as in an attribute, made into tensors."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lazyops import _torch_internals
from lazyops._fuse import stages
from lazyops._fuse.deferred import Deferred, rebuilt, root_of, steps_to, viewed
from lazyops._fuse.values import Values
from lazyops._graph import Node, device_of, walk


class Result:
    """A value to compute. It takes a deferred one's place, so that what else refers to that can be told."""

    def __init__(self, values: Values, value: Deferred) -> None:
        self.node = values.node_of(value, records=False)
        self.records, self.needs_gradient = value.records, value.needs_gradient
        root = root_of(value)
        assert isinstance(root, Deferred)
        # For a view, the value whose memory it shares and the way from there.
        self.base = None if root is value else Result(values, root)
        self.steps = steps_to(value)


def _has_memory(value: Deferred) -> bool:
    return not isinstance(root_of(value), Deferred)


def _held_in(value: Any, seen: set[int]) -> Iterator[Deferred]:
    if isinstance(value, Deferred):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        items: Any = ()
        if isinstance(value, list | tuple | set | dict):
            items = value.values() if isinstance(value, dict) else value
        elif dataclasses.is_dataclass(value):
            items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        for item in items:
            yield from _held_in(item, seen)


class Outcome:
    """Its `outline` is what the function returned, with a `Result` for each formula that tuples hold."""

    def __init__(self, values: Values, returned: Any) -> None:
        self._values = values
        self._results: list[Result] = []
        self.outline = self._outlined(returned)

    def _outlined(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return rebuilt(value, list(map(self._outlined, value)))
        if isinstance(value, Deferred) and _has_memory(value):
            return viewed(root_of(value), steps_to(value))
        # Any other container keeps its identity and its values, which become tensors where they are.
        self._results += (Result(self._values, x) for x in _held_in(value, set()) if not _has_memory(x))
        return self._results[-1] if isinstance(value, Deferred) else value

    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(result.node for result in self._results))

    def _sources(self, results: Sequence[Result]) -> list[Result]:
        """What to compute for each: its base, if it must share memory with another or repeats elements."""
        if not any(result.base for result in results):
            return list(results)
        sharing = Counter({result.node: (result.base or result).node for result in results}.values())
        whole = {result.node for result in results}

        def source(result: Result) -> Result:
            if (base := result.base) is None:
                return result
            can_store = base.node in whole or self._values.is_of_the_order_of_inputs(base.node)
            return (
                base
                if result.node.numel > base.node.numel or (sharing[base.node] > 1 and can_store)
                else result
            )

        return list(map(source, results))

    def is_one_program(self) -> bool:
        """Whether one call of `evaluate` on the nodes is all that there is to do."""
        values, nodes = self._values, self.nodes()
        if values.has_evaluated or len(set(map(device_of, nodes))) > 1 or values.alive():
            return False
        is_direct = self._sources(self._results) == self._results and not _feeding_others(self._results)
        return is_direct and values.is_one_program(nodes)

    def finish(self) -> Any:
        values = self._values
        with _torch_internals.without_torch_functions():
            left = self._left()
            results = [*self._results, *(result for _, result in left)]
            sources = self._sources(results)
            computed = values.evaluate([source.node for source in sources], _feeding_others(sources))
            tensors = {x.node: values.as_made(computed[x.node], x.records) for x in sources}
            stored = values.take_stored()
            for value, result in left:
                if result.node in tensors and _take_place(value, tensors[result.node]):
                    tensors[result.node] = value
            for result, source in zip(results, sources, strict=True):
                if source is not result:
                    tensors[result.node] = viewed(tensors[source.node], result.steps)
            for value, result in left:
                if isinstance(value, Deferred):
                    value.stored = tensors[result.node]
                    stored.append(value)
            # One that is both returned and left elsewhere is one object.
            keys = [id(value.stored) for value in stored]
            same = {key: value for key, value in zip(keys, stored, strict=True) if _become_view(value)}
        return _filled(self.outline, tensors, same)

    def _left(self) -> list[tuple[Deferred, Result]]:
        """The formulas that are still in use and get memory. Pairwise ones that are no result do not."""
        values = self._values
        if not values.alive():
            return []
        values.take_views()
        left, wanted = [(value, Result(values, value)) for value in values.alive()], set(self.nodes())
        stored = [
            (value, result)
            for value, result in left
            if any(
                x.node in wanted or values.is_of_the_order_of_inputs(x.node)
                for x in (result, result.base or result)
            )
        ]
        if len(stored) < len(left):
            values.inputs.take_copies()
        return stored


def _filled(outline: Any, tensors: stages.Tensors, same: dict[int, Deferred]) -> Any:
    if isinstance(outline, tuple):
        return rebuilt(outline, [_filled(item, tensors, same) for item in outline])
    item = tensors[outline.node] if isinstance(outline, Result) else outline
    return same.get(id(item), item)


def _feeding_others(results: Sequence[Result]) -> set[Node]:
    """Results whose gradient includes what comes back through other results."""
    nodes = {result.node for result in results if result.needs_gradient}
    return nodes & stages.operands_of(walk(nodes)) if len(nodes) > 1 else set()


def _swapped(value: Deferred, tensor: torch.Tensor) -> bool:
    """One that cannot be swapped, as something refers to it weakly, passes every operation on instead."""
    try:
        torch.utils.swap_tensors(value, tensor)
    except RuntimeError:
        return False
    return True


def _take_place(value: Deferred, tensor: torch.Tensor) -> bool:
    """Turn the value into a new tensor, keeping its identity. `tensor` is of no use afterwards."""
    return _torch_internals.is_only_reference(tensor) and _swapped(value, tensor)


def _become_view(value: Deferred) -> bool:
    """Turn a value into an ordinary tensor when others may hold its stored one."""
    stored = value.stored
    assert stored is not None
    if stored.requires_grad and stored.is_leaf:  # a view would not collect the gradient
        return False
    with torch.enable_grad():
        return _swapped(value, stored.view_as(stored))
