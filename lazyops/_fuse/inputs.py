"""The real tensors that a fused function has used.

Plain torch would have read each at once, so a later write must not reach the formulas that wait for it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch

from lazyops import _torch_internals
from lazyops._codegen import formula
from lazyops._errors import unsupported
from lazyops._evaluation import overlaps
from lazyops._graph import Node, leaves


class Leaf(Node):
    """Its `data` is `origin` until it takes a copy."""

    __slots__ = ("__weakref__", "origin", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        plain = leaves.from_tensor(tensor)
        super().__init__("input", None, plain.shape, plain.dtype, (), plain.device, tensor)
        self.origin: torch.Tensor | None = tensor
        self.version = _torch_internals.version_of(tensor)

    @staticmethod
    def private(tensor: torch.Tensor) -> Leaf:
        """For a tensor that nothing else can write to."""
        leaf = Leaf(tensor)
        leaf.origin = None
        return leaf

    def take_copy(self) -> None:
        self.require_unchanged()
        tensor = self.origin
        if tensor is None or self.data is not tensor:
            return
        span = formula.span(tensor.shape, tensor.stride())
        with _torch_internals.recording_gradients(True):
            if span >= tensor.numel() or (tensor.requires_grad and overlaps.keeps_own_gradient(tensor)):
                self.data = tensor.clone()
            else:  # overlapping, so a plain copy could be far larger
                self.data = tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())

    def require_unchanged(self) -> None:
        tensor = self.origin
        if tensor is not None and self.data is tensor and _torch_internals.version_of(tensor) != self.version:
            raise unsupported(
                f"a tensor of shape {self.shape} was changed in place, by a way that fuse cannot follow, "
                "after the fused function had used it. Use a clone of it"
            )


def _alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A view that requires a gradient is a place in autograd's graph of its own."""
    if a.requires_grad or b.requires_grad or a.layout is not torch.strided or a.is_nested:
        return False
    first, second = ((x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_neg()) for x in (a, b))
    return first == second


class Inputs:
    def __init__(self, is_pure: bool) -> None:
        self._is_pure = is_pure
        self._leaves: dict[int, weakref.ref[Leaf]] = {}
        self._largest = 0
        # For each view that torch took: the view itself, the tensor under it, and the first view like it.
        self._views: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}

    def note_view(self, view: torch.Tensor, base: torch.Tensor) -> None:
        """Equal views get one leaf, so that a gap that is written twice is known to be one."""
        root = self._views[id(base)][1] if id(base) in self._views else base
        twins = (first for _, under, first in self._views.values() if under is root and _alike(first, view))
        self._views[id(view)] = view, root, next(twins, view)

    def leaf(self, tensor: torch.Tensor) -> Leaf:
        if id(tensor) in self._views and _alike(first := self._views[id(tensor)][2], tensor):
            tensor = first
        known = self._leaves.get(id(tensor))
        leaf = None if known is None else known()
        if leaf is None or leaf.origin is not tensor or leaf.version != _torch_internals.version_of(tensor):
            leaf = Leaf(tensor)
            self._leaves[id(tensor)] = weakref.ref(leaf)
            self.measure((tensor,))
            if not self._is_pure and _torch_internals.may_be_an_array(tensor):  # NumPy writes unseen
                leaf.take_copy()
                leaf.origin = None
        return leaf

    def measure(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.numel() > self._largest and tensor.layout is torch.strided and not tensor.is_nested:
                self._largest = max(self._largest, formula.stored_elements(tensor.shape, tensor.stride()))

    def largest(self) -> int:
        """The elements of the largest tensor so far."""
        return self._largest

    def leaves(self) -> list[Leaf]:
        alive = {key: leaf for key, known in self._leaves.items() if (leaf := known()) is not None}
        self._leaves = {key: self._leaves[key] for key in alive}
        return list(alive.values())

    def take_copies(self) -> None:
        for leaf in self.leaves():
            leaf.take_copy()

    def before_writing(self, tensor: torch.Tensor) -> None:
        memory = _torch_internals.memory_of(tensor)
        for leaf in self.leaves():
            if leaf.origin is not None and (
                memory is None or _torch_internals.memory_of(leaf.origin) in (memory, None)
            ):
                leaf.take_copy()
                leaf.origin = None
