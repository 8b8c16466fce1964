"""The copies of its inputs that a backward pass reads, kept no larger and no more often than they must be."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable

import torch

from lazyops._codegen.vocabulary import span
from lazyops._compat import torch_internals, torch_modes
from lazyops._evaluation import overlaps
from lazyops._graph import FlatGraph, Node, walk
from lazyops._graph.derived import Derived, Graph, Strides, placeholder, replaced

# From this size on, equal copies share their memory. To compare them waits for a GPU.
MIN_SHARED_BYTES = {"cpu": 2**14, "cuda": 2**20}
# The parts that are read of an input of this many elements are stored in its place, up to this share of it.
MIN_EXCERPTED_ELEMENTS, MAX_EXCERPT_SHARE = 2**16, 1 / 4

_earlier: weakref.WeakValueDictionary[Hashable, torch.UntypedStorage] = weakref.WeakValueDictionary()


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """It passes gradients on, and is no larger than the memory that the tensor shows."""
    extent = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    if extent >= tensor.numel() or (tensor.requires_grad and overlaps.keeps_own_gradient(tensor)):
        return _shared_clone(tensor)
    return _shared_clone(tensor.as_strided((extent,), (1,))).as_strided(tensor.shape, tensor.stride())


def _shared_clone(tensor: torch.Tensor) -> torch.Tensor:
    """The rounds of a loop read the same input. Only its elements tell that nothing has changed it."""
    clone = tensor.clone()
    if clone.nbytes < MIN_SHARED_BYTES.get(clone.device.type, 2**62) or not can_compare(clone):
        return clone
    stream = torch.cuda.current_stream(clone.device) if clone.is_cuda else None
    key = tensor.data_ptr(), clone.nbytes, clone.dtype, torch_internals.version_of(tensor), stream
    if (storage := _earlier.get(key)) is not None:
        earlier = clone.new_empty(0).set_(storage, 0, clone.shape, clone.stride())
        if torch.equal(earlier, clone):
            clone.data = earlier
            return clone
    _earlier[key] = clone.untyped_storage()
    return clone


def can_compare(tensor: torch.Tensor) -> bool:
    is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    is_special = torch_internals.in_transform() or torch_internals.in_forward_mode()
    return not (is_captured or is_special or torch_modes.is_intercepted())


@functools.lru_cache(maxsize=256)
def excerpts(
    flat: FlatGraph, strides: tuple[Strides, ...], copied: frozenset[int]
) -> tuple[Derived, Derived] | None:
    """A graph for the few rows that are read of large tables, and one that takes those after its inputs."""
    graph = Graph.of(flat)
    sizes = graph.stored_elements(strides)
    parts = [
        part
        for slot in sorted(copied)
        if sizes[slot] >= MIN_EXCERPTED_ELEMENTS
        for part in _parts_read(graph, graph.inputs[slot], MAX_EXCERPT_SHARE * sizes[slot])
    ]
    if not parts:
        return None
    stored = {part: placeholder(part, slot) for slot, part in enumerate(parts, len(graph.inputs))}
    return Derived.of(parts), Derived.of(replaced(graph.outputs, stored))


def _parts_read(graph: Graph, table: Node, limit: float) -> list[Node]:
    """None are given unless all that is read of the table is within the limit."""
    whole, parts = {table}, []
    for node in walk(graph.outputs):
        if whole.isdisjoint(node.operands):
            continue
        indices = node.operands[1:]
        if node.kind not in ("view", "reshape", "gather") or not whole.isdisjoint(indices):
            return []
        # An index that takes a loop would be computed twice.
        if any(each.kind in ("reduce", "amax", "topk", "scan") for each in walk(indices)):
            return []
        if node.numel <= limit:
            parts.append(node)
        else:
            whole.add(node)
    return parts if sum(part.numel for part in parts) <= limit and whole.isdisjoint(graph.outputs) else []
