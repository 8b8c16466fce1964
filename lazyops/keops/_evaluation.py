"""From a formula and its data to results. The graph is built once for each formula and set of shapes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lazyops._errors import DeviceError, ShapeError
from lazyops._evaluation.evaluate import evaluate_flat
from lazyops._evaluation.plans import MAX_PLANS
from lazyops._gradients.pullback import passes_gradient
from lazyops._graph import CPU, MAX_NODES, FlatGraph, Node, Shape, leaves, shaping, views, walk, with_data
from lazyops._graph.derived import Derived, Graph, Slot
from lazyops._graph.elementwise import cast
from lazyops._graph.shapes import broadcast
from lazyops.keops import _operations, _ranges, _reductions, _settings
from lazyops.keops._arrays import tensor_of
from lazyops.keops._reductions import Domain, Reduction
from lazyops.keops._terms import CATEGORY_NAMES, FlatTerms, Variable


class Layout(NamedTuple):
    """A variable without its values. A Python number has no shape, and a table of pairs no category."""

    shape: Shape | None
    batch: Shape
    length: int
    dim: int
    category: int | None


class Data(NamedTuple):
    """The variables and the ranges of a call, on the device that runs it."""

    layouts: tuple[Layout, ...]
    # A tensor or a float for each.
    values: list[Any]
    dtype: torch.dtype
    home: torch.device
    device: torch.device
    # The pairs that `ranges` keep: a graph, and its data.
    mask: FlatGraph | None = None
    tables: Sequence[torch.Tensor] = ()

    @staticmethod
    def of(
        variables: Sequence[Variable], backend: str, device_id: int | None, ranges: Any, axis: int
    ) -> Data:
        values: list[Any] = [each.source.data for each in variables]
        values = [x if isinstance(x, float | list) else tensor_of(x) for x in values]
        dtype, home = _kind_of([x for x in values if isinstance(x, torch.Tensor)])
        device = _settings.device_for(home, backend, device_id)
        layouts = []
        for slot, (variable, value) in enumerate(zip(variables, values, strict=True)):
            if isinstance(value, float):
                values[slot] = leaves.scalar(value, dtype).data
            elif isinstance(value, list):
                values[slot] = torch.tensor(value, dtype=dtype, device=device)
            elif value.device != device:
                values[slot] = value.to(device)
            shape = getattr(values[slot], "shape", None)
            layouts.append(Layout(shape, variable.source.batch, variable.source.length, *variable[1:]))
        if ranges is None or (isinstance(ranges, tuple | list) and not ranges):
            return Data(tuple(layouts), values, dtype, home, device)
        rows, columns = pairs_of(tuple(layouts))[-2:]
        mask, tables, _ = with_data([_ranges.mask(ranges, (rows, columns), device, axis)], device)
        return Data(tuple(layouts), values, dtype, home, device, mask, tables)


def _kind_of(tensors: Sequence[torch.Tensor]) -> tuple[torch.dtype, torch.device]:
    if not tensors:
        return torch.get_default_dtype(), torch.get_default_device()
    if len({x.dtype for x in tensors}) > 1:
        found = " and ".join(f"{x.dtype} {tuple(x.shape)}" for x in tensors)
        raise ValueError(f"the variables must have one dtype, but are {found}")
    # As in torch, a CPU tensor with no dimensions mixes with any device.
    devices = {x.device for x in tensors if x.ndim or not x.is_cpu} or {CPU}
    if len(devices) > 1:
        found = " and ".join(f"{tuple(x.shape)} on {x.device}" for x in tensors)
        raise DeviceError(f"the variables must be on one device, but are {found}")
    return tensors[0].dtype, devices.pop()


@functools.lru_cache(maxsize=MAX_PLANS)
def pairs_of(layouts: tuple[Layout, ...]) -> Shape:
    """The sizes of the batch axes, of i and of j."""
    lengths = []
    for category, name in enumerate(CATEGORY_NAMES[:2]):
        members = [each for each in layouts if each.category == category]
        if len({each.length for each in members}) > 1:
            shapes = " and ".join(str(tuple(each.shape or ())) for each in members)
            raise ShapeError(f"the {name} variables must have one length, but have shapes {shapes}")
        lengths.append(members[0].length if members else 1)
    return (*broadcast("batch dimensions", [(), *(each.batch for each in layouts)]), *lengths)


@functools.lru_cache(maxsize=MAX_PLANS)
def _compiled(
    formula: FlatTerms,
    reduction: Reduction,
    layouts: tuple[Layout, ...],
    dtype: torch.dtype,
    mask: FlatGraph | None,
) -> tuple[Derived, tuple[int, ...]]:
    """The graph, and the slots of the tensors from which no gradient reaches its first result.

    The mask's tensors have the first slots, and the variables the rest.
    """
    pairs = pairs_of(layouts)
    rank, kept = len(pairs) + 1, None
    inputs: list[Node] = []
    if mask is not None:
        inputs, (matrix,) = Graph.of(mask)
        kept = views.place(matrix, [rank - 3, rank - 2], rank)
    variables = []
    for slot, (shape, batch, length, dim, category) in enumerate(layouts, len(inputs)):
        kind = "scalar" if shape is None else "input"
        leaf = Node(kind, None, tuple(shape or ()), dtype, data=Slot(slot))
        inputs += [leaf] * (kind == "input")
        own = (*batch, *(length if category == axis else 1 for axis in (0, 1)), dim)
        node = leaf if category is None else shaping.reshape(leaf, (*[1] * (rank - len(own)), *own))
        if reduction.sums_in_float64 and kind == "input":
            # Repeated for the pairs while in float64, so that its gradient is summed in float64 too.
            node = cast(views.broadcast_to(cast(node, torch.float64), (*pairs, dim)), dtype)
        variables.append(node)
    values = _operations.build(formula, variables, leaves.filled([1] * rank, 1, dtype), pairs)
    results = _reductions.results(Domain(reduction, pairs, kept), values, dtype)
    derived = Derived.of(results)
    if (count := len(derived.flat.steps)) > MAX_NODES:
        raise ValueError(f"the formula has {count:,} nodes, and the limit is {MAX_NODES:,} nodes")
    active = set(walk(results[:1], lambda node: node.operands if passes_gradient(node) else ()))
    inert = [leaf.data.position for leaf in inputs if leaf not in active and passes_gradient(results[0])]
    return derived, tuple(inert)


def reduced(formula: FlatTerms, reduction: Reduction, data: Data) -> list[torch.Tensor]:
    """The results, on the device that ran the call."""
    derived, inert = _compiled(formula, reduction, data.layouts, data.dtype, data.mask)
    values: list[Any] = [*data.tables, *data.values]
    results = list(evaluate_flat(derived.flat, *derived.arguments(values, values), data.device))
    for slot in inert:
        if values[slot].requires_grad:  # its gradient is zero in KeOps, and not missing
            results[0] = results[0] + values[slot][None][:0].sum()
    return results
