"""Gradients for huge inputs that repeat their elements, as an expanded tensor or one of windows does.

Autograd wants a gradient of the input's whole shape. So such an input is read as a view of the tensor that it
was taken from, which gets the gradient directly.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from lazyops._codegen.vocabulary import sizes
from lazyops._compat import torch_internals
from lazyops._errors import UnsupportedOperationError
from lazyops._graph import FlatGraph, Node, views
from lazyops._graph.derived import Derived, Graph, Strides, replaced

# A smaller input gets its own gradient, which hooks and `autograd.grad` can then see.
MIN_ELEMENTS = 2**22
MIN_REPEATS = 4


def keeps_own_gradient(tensor: torch.Tensor) -> bool:
    """Whether a user may look at it, so that elements which share memory must not share a gradient."""
    return tensor.numel() < MIN_ELEMENTS or tensor.is_leaf or torch_internals.is_watched(tensor)


def refuse_late_hooks(bypassed: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
    """Have the backward pass raise if an input's own gradient has been asked for after the call."""

    def check(_: object) -> None:
        if any(map(torch_internals.is_watched, bypassed)):
            raise UnsupportedOperationError(
                "the gradient of a large input that repeats its elements goes straight to the tensor that it "
                "is a view of. For its own, call register_hook or retain_grad before the formula is evaluated"
            )

    for node in {result.grad_fn for result in results}:
        if node is not None:
            node.register_prehook(check)


def memory_behind(tensor: torch.Tensor) -> torch.Tensor | None:
    """The vector of memory that it shows, with a gradient, if its own would be far larger."""
    base = torch_internals.base_of(tensor)
    if base is None or keeps_own_gradient(tensor):
        return None
    span = sizes.span(tensor.shape, tensor.stride())
    is_plain = base.requires_grad and base.dtype is tensor.dtype and base.is_contiguous()
    start = int(tensor.storage_offset() - base.storage_offset())
    if not is_plain or MIN_REPEATS * span > tensor.numel() or not 0 <= start <= base.numel() - span:
        return None
    return base.view(-1)[start : start + span]


@functools.lru_cache(maxsize=64)
def reading_memory(flat: FlatGraph, layouts: Sequence[tuple[int, Strides] | None]) -> Derived:
    """The flat graph that takes a vector of the given length in place of each input that has a layout."""
    graph, rereads = Graph.of(flat), {}
    for leaf, layout in zip(graph.inputs, layouts, strict=True):
        if layout is not None:
            memory = Node("input", None, (layout[0],), leaf.dtype, data=leaf.data)
            terms = tuple((axis, stride) for axis, stride in enumerate(layout[1]) if stride)
            rereads[leaf] = views.view(memory, leaf.shape, [(0, terms)])
    return Derived.of(replaced(graph.outputs, rereads))
