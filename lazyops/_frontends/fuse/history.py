"""The operators that a loop has run, from which the backward pass computes again what autograd would save.

It deals in storages, so a view is no step and a write is a step like any other. The steps run a segment at a
time, from a cut: copies of the storages that cross the segment's start. Where cuts would take too much, fewer
are kept, and the backward pass makes the others by bisection.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lazyops._codegen.vocabulary import span
from lazyops._compat import torch_internals
from lazyops._evaluation import copies
from lazyops._frontends.fuse.deferred import Function, mapped, tensors_in

# Without room for a cut, up to this many segments are run again for each of the next.
MAX_UNCUT = 8


class _Memory:
    """Stands for a storage. Unless a step has made it, `given` is a copy of what it held at first."""

    __slots__ = ("copy", "given", "is_computed", "last_step")

    def __init__(self, given: UntypedStorage | None, step: int) -> None:
        self.given, self.is_computed, self.last_step = given, given is None, step
        # The one that cuts share until the next write.
        self.copy: weakref.ref[UntypedStorage] | None = None


Cut = dict[_Memory, UntypedStorage]


class _Place(NamedTuple):
    memory: _Memory
    offset: int
    layout: tuple[torch.dtype, Sequence[int], Sequence[int]]

    def tensor(self, alive: Cut) -> Tensor:
        storage, (dtype, shape, strides) = alive.get(self.memory, self.memory.given), self.layout
        assert storage is not None
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, self.offset, shape, strides)

    def storage_with(self, result: Tensor) -> UntypedStorage:
        """Its own, unless an operand's copy or a setting of torch's has changed its layout."""
        dtype, shape, strides = self.layout
        if (result.dtype, result.storage_offset(), result.stride()) != (dtype, self.offset, strides):
            elements = result.new_empty(self.offset + span(shape, strides), dtype=dtype)
            result = elements.as_strided(shape, strides, self.offset).copy_(result)
        return result.untyped_storage()


class _Step(NamedTuple):
    # Without one, the argument is a tensor that autograd has saved.
    operator: Function | None
    args: Any
    kwargs: Any = None
    written: Sequence[_Memory] = ()
    # None for one that shows an operand's memory.
    results: Sequence[_Place | None] = ()


class History:
    def __init__(self, share: int, can_follow: Callable[[Tensor], bool]) -> None:
        """One segment may save `share` bytes, and the cuts may take as many.

        `can_follow` says of a tensor from elsewhere whether its storage may be copied once for all steps.
        """
        self.share, self._can_follow = share, can_follow
        self._memories: weakref.WeakKeyDictionary[UntypedStorage, _Memory] = weakref.WeakKeyDictionary()
        self._given: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] = weakref.WeakKeyDictionary()
        self._steps: list[_Step] = []
        self._layouts: dict[Any, Any] = {}
        # Each segment's first step, and what the last one has saved.
        self._starts, self._saved, self._saved_bytes = [0], set[_Memory](), 0
        # By segment. The forward pass has one at every multiple of the spacing.
        self._cuts: dict[int, Cut] = {0: {}}
        self._spacing = 1
        # The saved tensors of one segment, by their steps.
        self._ready: dict[int, Tensor] = {}
        self._lock = threading.Lock()

    def knows(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._memories

    def forget(self, tensors: Sequence[Tensor] | None = None) -> None:
        """Something other than a step may change them, or any."""
        if tensors is None:
            self._memories.clear()
        for tensor in tensors or ():
            self._memories.pop(tensor.untyped_storage(), None)

    def read(self, tensor: Tensor) -> _Place:
        """For an operand of the next step."""
        storage, step = tensor.untyped_storage(), len(self._steps)
        if (memory := self._memories.get(storage)) is None:
            if not self._can_follow(tensor):
                tensor = copies.copy_of(tensor.detach())
                return self._place(_Memory(tensor.untyped_storage(), step), tensor)
            memory = self._memories[storage] = _Memory(self._copy_of_given(storage), step)
        elif memory.is_computed and memory.last_step < self._starts[-1]:
            self._enter_cuts(memory, storage)
        memory.last_step = step
        return self._place(memory, tensor)

    def _place(self, memory: _Memory, tensor: Tensor) -> _Place:
        layout = tensor.dtype, tensor.shape, tensor.stride()
        return _Place(memory, int(tensor.storage_offset()), self._layouts.setdefault(layout, layout))

    def _copy_of_given(self, storage: UntypedStorage) -> UntypedStorage:
        """One that was forgotten has seldom changed."""
        now, earlier = _bytes_of(storage), self._given.get(storage)
        if earlier is None or not (copies.can_compare(now) and torch.equal(now, _bytes_of(earlier))):
            earlier = self._given[storage] = storage.clone()
        return earlier

    def _enter_cuts(self, memory: _Memory, storage: UntypedStorage) -> None:
        copy = None if memory.copy is None else memory.copy()
        for segment in reversed(self._cuts):
            if self._starts[segment] <= memory.last_step:
                break
            copy = self._cuts[segment][memory] = storage.clone() if copy is None else copy
            memory.copy = weakref.ref(copy)

    def add(
        self,
        operator: Function,
        args: Any,
        kwargs: Any,
        written: Sequence[Tensor],
        made: Sequence[Tensor | None],
    ) -> None:
        """The arguments have gone through `read`. `made` has None for a result without memory of its own."""
        changed = tuple(self._memories[tensor.untyped_storage()] for tensor in written)
        for memory in changed:
            memory.is_computed, memory.copy = True, None
        results = tuple(None if tensor is None else self._new_place(tensor) for tensor in made)
        self._steps.append(_Step(operator, args, kwargs or None, changed, results))

    def _new_place(self, tensor: Tensor) -> _Place:
        memory = self._memories.setdefault(tensor.untyped_storage(), _Memory(None, len(self._steps)))
        return self._place(memory, tensor)

    def save(self, tensor: Tensor) -> tuple[int, int] | None:
        """What `saved` takes to give the tensor back, if steps have computed it."""
        memory = self._memories.get(storage := tensor.untyped_storage())
        if memory is None or not memory.is_computed:
            return None
        self._steps.append(_Step(None, self.read(tensor)))
        if memory not in self._saved:
            self._saved.add(memory)
            self._saved_bytes += storage.nbytes()
        return len(self._starts) - 1, len(self._steps) - 1

    def end_full_segment(self) -> None:
        if self._saved_bytes < self.share:
            return
        while self._bytes_in_cuts() > self.share:
            self._spacing *= 2
            self._cuts = {k: cut for k, cut in self._cuts.items() if not k % self._spacing}
        if not len(self._starts) % self._spacing:
            self._cuts[len(self._starts)] = {}
        self._starts.append(len(self._steps))
        self._saved, self._saved_bytes = set(), 0

    def _bytes_in_cuts(self) -> int:
        return sum(storage.nbytes() for storage in {x for cut in self._cuts.values() for x in cut.values()})

    def saved(self, segment: int, step: int) -> Tensor:
        with self._lock:
            if step not in self._ready:
                self._ready.clear()
                with torch_internals.without_autocast(), torch_internals.without_transforms():
                    self._ready = self._run_up_to(segment)
            return self._ready[step]

    def _run_up_to(self, wanted: int) -> dict[int, Tensor]:
        # The backward pass goes from the last segment to the first.
        self._cuts = {k: cut for k, cut in self._cuts.items() if k <= wanted}
        latest, ends, ready = max(self._cuts), [*self._starts[1:], len(self._steps)], {}
        # Only a storage that no cut shares may be written to.
        alive, own = dict(self._cuts[latest]), set[_Memory]()
        for segment in range(latest, wanted + 1):
            is_halfway = latest < segment == (latest + wanted + 1) // 2 < wanted
            if is_halfway and (wanted - latest > MAX_UNCUT or self._bytes_in_cuts() < self.share):
                latest, self._cuts[segment], own = segment, dict(alive), set()
            for number in range(self._starts[segment], ends[segment]):
                step = self._steps[number]
                if step.operator is not None:
                    _run(step.operator, step, alive, own)
                elif segment == wanted:
                    ready[number] = step.args.tensor(alive)
                for place in tensors_in((step.args, step.kwargs, step.results), _Place):
                    if place.memory.last_step == number:
                        alive.pop(place.memory, None)
        return ready


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _run(operator: Function, step: _Step, alive: Cut, own: set[_Memory]) -> None:
    for memory in set(step.written) - own:
        storage = alive.get(memory, memory.given)
        assert storage is not None
        alive[memory] = storage.clone()
        own.add(memory)
    args, kwargs = mapped((step.args, step.kwargs or {}), _Place, lambda place: place.tensor(alive))
    for place, result in zip(step.results, tensors_in(operator(*args, **kwargs)), strict=True):
        if place is not None:
            alive[place.memory] = place.storage_with(result)
            own.add(place.memory)  # autograd may save it before a step fills it
