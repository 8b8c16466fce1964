"""From nodes to tensors, and what users see of the cache behind that."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch

from lazyops._codegen.runtime import kernel_cache, readable_bytes
from lazyops._compat import torch_internals
from lazyops._compat.torch_dynamo import entry_point
from lazyops._errors import DeviceError, LargeResultWarning, users_stack_level
from lazyops._evaluation import autograd, complex_tensors
from lazyops._evaluation.plans import MAX_PLANS, plan_for, setting_on
from lazyops._evaluation.recording import Dense
from lazyops._graph import FlatGraph, Node, device_of, reductions, with_data
from lazyops._graph.derived import Graph, Strides

LARGE_RESULT_BYTES = 256 * 2**20
LARGE_RESULT_RATIO = 100

_UNKNOWN = Dense()
_META = torch.device("meta")

# Each is called at every evaluation. So a trace learns that what it builds may depend on data.
listeners: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("lazyops_listeners", default=())


@entry_point
def evaluate(
    roots: Sequence[Node], last_axis_reduction: bool = False, dense: Dense = _UNKNOWN
) -> Sequence[torch.Tensor]:
    """The roots are distinct and on one device."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(evaluate)(roots, last_axis_reduction, dense)
    device = device_of(roots[0])
    with torch_internals.without_torch_functions():
        flat, tensors, scalars = with_data(roots, device)
        results = evaluate_flat(flat, tensors, scalars, device, dense)
        if last_axis_reduction and _bytes(roots) > LARGE_RESULT_BYTES:
            _warn_once_if_large(flat, tuple(tensor.stride() for tensor in tensors))
        return results


def evaluate_flat(
    flat: FlatGraph,
    tensors: Sequence[torch.Tensor],
    scalars: Sequence[float],
    device: torch.device,
    dense: Dense = _UNKNOWN,
) -> Sequence[torch.Tensor]:
    if device == _META:
        shape = flat.steps[flat.outputs[0]][2]
        raise DeviceError(f"a formula of shape {shape} on the meta device has no data to evaluate")
    for listener in listeners.get():
        listener()
    if flat.has_complex:
        real = complex_tensors.as_real_call(flat, tensors, scalars, dense)
        results = autograd.run(real.flat, real.tensors, real.scalars, setting_on(device), real.dense)
        return complex_tensors.with_complex_results(flat, results)
    return autograd.run(flat, tensors, scalars, setting_on(device), dense)


def nonzero_positions(source: Node, as_tuple: bool) -> torch.Tensor | tuple[torch.Tensor, ...]:
    (found,) = evaluate([reductions.nonzero(source)])
    return found.unbind(1) if as_tuple else found if source.shape else found[:, :0]


def _bytes(nodes: Sequence[Node]) -> int:
    return sum([node.numel * node.dtype.itemsize for node in nodes])


@functools.lru_cache(maxsize=MAX_PLANS)
def _warn_once_if_large(flat: FlatGraph, strides: tuple[Strides, ...]) -> None:
    graph = Graph.of(flat)
    inputs = zip(graph.inputs, graph.stored_elements(strides), strict=True)
    read, stored = sum(leaf.dtype.itemsize * count for leaf, count in inputs), _bytes(graph.outputs)
    if stored > LARGE_RESULT_RATIO * read:
        warnings.warn(
            f"this reduction stores shape {graph.outputs[0].shape}, {readable_bytes(stored)}, from "
            f"{readable_bytes(read)} of inputs. If it is an intermediate value, pass lazy=True.",
            LargeResultWarning,
            stacklevel=users_stack_level(),
        )


class CacheInfo(NamedTuple):
    hits: int
    compiles: int


def cache_info() -> CacheInfo:
    """How many evaluations found their kernels, in memory or on disk, and how many had to compile them."""
    return CacheInfo(kernel_cache.hits, kernel_cache.compiles)


def cache_clear() -> None:
    """Forget every compiled kernel, in memory and on disk, and reset the counts. Other files stay."""
    plan_for.cache_clear()
    _warn_once_if_large.cache_clear()
    kernel_cache.clear()
