"""What a call of a fused function gives back or leaves elsewhere, as in an attribute, made into tensors."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lazyops._compat import torch_internals
from lazyops._errors import unsupported
from lazyops._evaluation.strides import overlaps_itself
from lazyops._frontends.fuse import hooks, stages
from lazyops._frontends.fuse.deferred import Deferred, rebuilt, root_of, viewed, views_above
from lazyops._frontends.fuse.inputs import Leaf
from lazyops._frontends.fuse.values import Values
from lazyops._graph import Node, device_of, walk

# Slices that overlap get the memory of their pairwise base up to this size, or this many times their own.
MAX_SHARED_BYTES = 2**26
MAX_SHARED_RATIO = 4


class Result:
    """A value to compute. It takes a deferred one's place, so that what else refers to that can be told."""

    def __init__(self, values: Values, value: Deferred) -> None:
        self.node = values.node_of(value, records=False)
        self.records, self.needs_gradient = value.records, value.needs_gradient
        self.strides, self.attributes = value.stride(), value.attributes()
        self.is_bypassed, self.is_conj = value.is_bypassed, value.is_conj()
        root = root_of(value)
        assert isinstance(root, Deferred)
        # For a view, the value whose memory it shares and the way from there.
        self.base = None if root is value else Result(values, root)
        self.path = [(x.node, (x.view_of.of_tensor, x.records)) for x in views_above(value) if x.view_of]

    def taken(self, tensors: stages.Tensors) -> torch.Tensor:
        """As a view of its base's tensor, by way of the views that have been taken already."""
        assert self.base is not None
        tensor = tensors[self.base.node]
        for node, step in self.path:
            tensor = tensors[node] if node in tensors else viewed(tensor, [step])
        return tensor

    def places(self) -> torch.Tensor:
        """Where its real numbers lie in the memory of its base."""
        assert self.base is not None
        node = self.base.node
        base = torch.empty_strided(node.shape, self.base.strides, dtype=node.dtype, device="meta")
        view = viewed(base, (step for _, step in self.path))
        if view.is_complex():
            view = torch.view_as_real(view.conj() if view.is_conj() else view)
        places = torch.tensor([view.storage_offset()], device="cpu")
        for size, stride in zip(view.shape, view.stride(), strict=True):
            places = (places[:, None] + stride * torch.arange(size if stride else 1, device="cpu")).flatten()
        return places.unique()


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
        self.results: list[Result] = []
        values.run_layers(_held_in(returned, set()))
        self.outline = self._outlined(returned)

    def _outlined(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return rebuilt(value, list(map(self._outlined, value)))
        if isinstance(value, Deferred) and _has_memory(value):
            return self._values.take_view(value)
        # Any other container keeps its identity and its values, which become tensors where they are.
        self.results += (Result(self._values, x) for x in _held_in(value, set()) if not _has_memory(x))
        return self.results[-1] if isinstance(value, Deferred) else value

    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(result.node for result in self.results))

    def _sources(self, results: Sequence[Result]) -> list[Result]:
        """What to compute for each: its base, if it must share memory with another or with itself."""
        if not any(result.base for result in results):
            return list(results)
        families: dict[Node, dict[Node, Result]] = defaultdict(dict)
        for result in results:
            families[(result.base or result).node][result.node] = result
        whole = {base for base, family in families.items() if self._needs_base(base, [*family.values()])}
        return [x.base if x.base and x.base.node in whole else x for x in results]

    def _needs_base(self, base: Node, family: Sequence[Result]) -> bool:
        repeats = any(overlaps_itself(each.node.shape, each.strides) for each in family)
        if len(family) == 1 and not repeats and not family[0].is_conj:
            return False
        elements = sum(each.node.numel for each in family)
        if self._values.is_small(base) or base.numel <= MAX_SHARED_RATIO * elements:
            return True
        places = [each.places() for each in family]
        if len(torch.cat(places).unique()) == sum(map(len, places)):
            return False
        if base.numel * base.dtype.itemsize > MAX_SHARED_BYTES:
            shapes = " and ".join(str(each.node.shape) for each in family)
            raise unsupported(
                f"the results of shapes {shapes} are overlapping slices of a pairwise value of shape "
                f"{base.shape}, which is too large to store for them to share. Return a clone of each"
            )
        return True

    def is_one_program(self) -> bool:
        """Whether one call of `evaluate` on the nodes is all that there is to do."""
        values, nodes = self._values, self.nodes()
        if len(set(map(device_of, nodes))) > 1 or values.alive():
            return False
        is_direct = self._sources(self.results) == self.results and not _feeding_others(self.results)
        return is_direct and not any(x.attributes for x in self.results) and values.is_one_program(nodes)

    def finish(self) -> Any:
        values = self._values
        with torch_internals.without_torch_functions():
            left = self._left()
            results = [*self.results, *(result for _, result in left)]
            stored = {id(value) for value, _ in left}
            kept = [value for value in values.alive() if id(value) not in stored]
            used = stages.operands_of(walk(result.node for result in results)) if kept else set()
            tensors = self._tensors(results)
            for value, result in left:
                if id(tensors[result.node]) not in stored:
                    value.become(tensors[result.node])
                    tensors[result.node] = value
            for result in results:
                vars(tensors[result.node]).update(result.attributes)
                if result.is_bypassed:
                    tensors[result.node].__class__ = hooks.Bypassed
            self._leave(kept, results, tensors, used)
        return _filled(self.outline, tensors)

    def _leave(
        self, kept: Sequence[Deferred], results: Sequence[Result], tensors: stages.Tensors, used: set[Node]
    ) -> None:
        """Prepare the pairwise values that outlive the call for whatever is done to them."""
        for value in kept:
            slices = {x.node: x for x in results if x.base and x.base.node is value.node}
            value.slices = [(tensors[node], [step for _, step in x.path]) for node, x in slices.items()]
            value.is_bypassed |= value.needs_gradient and value.node in used
            if value.needs_gradient and not torch_internals.in_transform():
                hooks.Guarded.apply([value], torch.empty(0, device="cpu", requires_grad=True))

    def _tensors(self, results: Sequence[Result]) -> stages.Tensors:
        sources, tensors = self._sources(results), stages.Tensors()
        watched = _feeding_others([*results, *sources])

        def compute(wanted: Iterable[Result]) -> None:
            wanted = [each for each in wanted if each.node not in tensors]
            computed = self._values.evaluate([x.node for x in wanted], watched & {x.node for x in wanted})
            tensors.update({x.node: self._values.as_made(computed[x.node], x.records) for x in wanted})

        views = {x.node: x for x, source in zip(results, sources, strict=True) if source is not x}
        # Gradients must pass through the tensor of a view that others use, so its base comes first.
        for node in walk(watched.intersection(views)):
            if node in views and node in watched:
                before = set(walk([node]))
                compute(source for source in sources if source.node in before)
                tensors[node] = view = views[node].taken(tensors)
                with torch_internals.recording_gradients(True):
                    Leaf(view.view_as(view)).stand_for(node)
        compute(sources)
        for node, view_result in views.items():
            tensors[node] = view_result.taken(tensors)
        return tensors

    def _left(self) -> list[tuple[Deferred, Result]]:
        """The formulas that are still in use and get memory. Pairwise ones that are no result do not."""
        values = self._values
        if not values.alive():
            return []
        values.take_views()
        left, wanted = [(value, Result(values, value)) for value in values.alive()], set(self.nodes())

        def gets_memory(result: Result) -> bool:
            return any(x.node in wanted or values.is_small(x.node) for x in (result, result.base or result))

        stored = [(value, result) for value, result in left if gets_memory(result)]
        if len(stored) < len(left):
            values.inputs.take_copies()
        return stored


def _filled(outline: Any, tensors: stages.Tensors) -> Any:
    if isinstance(outline, tuple):
        return rebuilt(outline, [_filled(item, tensors) for item in outline])
    return tensors[outline.node] if isinstance(outline, Result) else outline


def _feeding_others(results: Sequence[Result]) -> set[Node]:
    """Results whose gradient includes what comes back through other results."""
    nodes = {result.node for result in results if result.needs_gradient}
    return nodes & stages.operands_of(walk(nodes)) if len(nodes) > 1 else set()
