"""The real tensors that a fused function has used.

Plain torch would have read each at once, so a later write must not reach the formulas that wait for it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from lazyops._codegen.vocabulary import sizes
from lazyops._compat import torch_internals
from lazyops._errors import unsupported
from lazyops._evaluation import copies
from lazyops._frontends.fuse import layouts
from lazyops._frontends.fuse.tape import Twin, twin_of
from lazyops._graph import Node, leaves


class Leaf(Node):
    """Its `data` is `origin` until it takes a copy."""

    __slots__ = ("__weakref__", "_uses", "origin", "version")

    def __init__(self, tensor: torch.Tensor, is_private: bool = False) -> None:
        """Nothing else can write to a private tensor."""
        plain = leaves.from_tensor(tensor)
        super().__init__("input", None, plain.shape, plain.dtype, (), plain.device, tensor)
        self.origin = None if is_private else tensor
        self.version = torch_internals.state_of(tensor)
        self._uses = 0

    def count_use(self) -> int:
        self._uses += 1
        return self._uses

    def stand_for(self, node: Node) -> None:
        """The node reads its values from here, and its history ends here."""
        node.become_alias(self)
        self.twin = twin = twin_of(node)
        if twin is not None:
            twin.call, twin.operands, twin.layer = None, (), None

    @property
    def is_private(self) -> bool:
        return self.data is not self.origin

    def take_copy(self) -> None:
        self.require_unchanged()
        if not self.is_private:
            with torch_internals.recording_gradients(True):
                self.data = copies.copy_of(self.data)

    def require_unchanged(self) -> None:
        tensor = self.origin
        if tensor is not None and self.data is tensor and torch_internals.state_of(tensor) != self.version:
            raise unsupported(
                f"a tensor of shape {self.shape} was changed in place, by a way that fuse cannot follow, "
                "after the fused function had used it. Use a clone of it"
            )


def records_gradient(nodes: Iterable[Node]) -> bool:
    """Whether one of the inputs among the nodes would take part in autograd."""
    wanted = (getattr(node.data, "requires_grad", False) for node in nodes if node.kind == "input")
    return torch.is_grad_enabled() and any(wanted)


def _alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A view that requires a gradient is a place in autograd's graph of its own."""
    if a.requires_grad or b.requires_grad or a.layout is not torch.strided or a.is_nested:
        return False
    first, second = (
        (x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_neg(), x.is_conj()) for x in (a, b)
    )
    return first == second


class _Memory(NamedTuple):
    start: int
    end: int
    # It came from another library or from a file, which may show it at other addresses too.
    is_foreign: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> _Memory | None:
        if (start := torch_internals.memory_of(tensor)) is None:
            return None
        storage = tensor.untyped_storage()
        return _Memory(start, start + storage.nbytes(), not storage.resizable())


def _may_overlap(a: _Memory | None, b: _Memory | None) -> bool:
    if a is None or b is None:
        return True
    return a == b or (a.start < b.end and b.start < a.end) or (a.is_foreign and b.is_foreign)


class Inputs:
    def __init__(self, is_pure: bool) -> None:
        self._is_pure = is_pure
        self._leaves: weakref.WeakValueDictionary[int, Leaf] = weakref.WeakValueDictionary()
        # The elements of the largest tensor so far.
        self.largest = 0
        # Those of the values that a loop has left to torch, which are no inputs.
        self.intermediate_sizes: set[int] = set()
        # For each view that torch took: the view itself, the tensor under it, and the first view like it.
        self._views: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        # Of those views and their bases, whose gradients meet outside the formula.
        self._twins: dict[int, Twin] = {}
        # Whether operators that pass below the function mode are seen.
        self.are_watched = True
        # Memory whose address the function has taken.
        self._exposed: set[_Memory] = set()

    def note_view(self, view: torch.Tensor, base: torch.Tensor, call: layouts.Call | None) -> None:
        """Equal views get one leaf, so that a gap that is written twice is known to be one."""
        root = self._views[id(base)][1] if id(base) in self._views else base
        alike = (first for _, under, first in self._views.values() if under is root and _alike(first, view))
        self._views[id(view)] = view, root, next(alike, view)
        if call is not None:
            self._twins[id(base)] = twin = self.leaf(base).twin
            self._twins[id(view)] = Twin(tuple(view.shape), view.stride(), (twin,), call)

    def leaf(self, tensor: torch.Tensor) -> Leaf:
        if id(tensor) in self._views and _alike(first := self._views[id(tensor)][2], tensor):
            tensor = first
        leaf = self._leaves.get(id(tensor))
        if leaf is None or leaf.origin is not tensor or leaf.version != torch_internals.state_of(tensor):
            if leaf is not None:
                leaf.require_unchanged()
            leaf = self._leaves[id(tensor)] = Leaf(tensor)
            leaf.twin = self._twins.get(id(tensor)) or Twin(leaf.shape, tensor.stride())
            self.measure((tensor,))
            if not self.are_watched or self.takes_unseen_writes(tensor):
                leaf.take_copy()
                leaf.origin = None
        return leaf

    def takes_unseen_writes(self, tensor: torch.Tensor) -> bool:
        if self._is_pure or (memory := _Memory.of(tensor)) is None:
            return False
        return memory.is_foreign or any(_may_overlap(memory, each) for each in self._exposed)

    def expose(self, tensor: torch.Tensor) -> None:
        """From now on, its memory may change at any time."""
        self._is_pure = False
        if (memory := _Memory.of(tensor)) is not None:
            self._exposed.add(memory)

    def measure(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            is_larger = tensor.numel() > self.largest and tensor.numel() not in self.intermediate_sizes
            if is_larger and tensor.layout is torch.strided and not tensor.is_nested:
                self.largest = max(self.largest, sizes.stored_elements(tensor.shape, tensor.stride()))

    def leaves(self) -> list[Leaf]:
        return list(self._leaves.values())

    def are_awaited(self) -> bool:
        """Whether a formula may still read one."""
        return bool(self._leaves.valuerefs())

    def take_copies(self) -> None:
        for leaf in self.leaves():
            leaf.take_copy()

    def before_writing(self, tensors: Iterable[torch.Tensor] | None) -> None:
        """None stands for any."""
        self._twins.clear()
        if not (pending := [leaf for leaf in self.leaves() if leaf.origin is not None]):
            return
        written = [None] if tensors is None else list(map(_Memory.of, tensors))
        for leaf in pending:
            assert leaf.origin is not None
            memory = _Memory.of(leaf.origin)
            if any(_may_overlap(memory, each) for each in written):
                leaf.take_copy()
                leaf.origin = None
