"""Runs a combine function once, as `fuse` would, on arguments that have shapes and no data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from lazyops._compat import torch_internals
from lazyops._errors import DTypeError, ShapeError, unsupported
from lazyops._frontends.associative import scalars
from lazyops._frontends.fuse import trace
from lazyops._frontends.fuse.deferred import Deferred, rebuilt
from lazyops._frontends.fuse.outcome import Result
from lazyops._frontends.fuse.purity import Description, Opaque
from lazyops._frontends.fuse.values import Values
from lazyops._graph import Node, Shape, walk
from lazyops._graph.expression import node_of, operand_or_none

MAX_REMEMBERED = 256


class Element(NamedTuple):
    """One tensor of the scan, without the scanned axis."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device


class Traced(NamedTuple):
    earlier: list[Node]
    later: list[Node]
    outputs: list[Node]
    scalars: scalars.Scalars | None


_remembered: dict[Hashable, Traced] = {}


class _WithArguments(Values):
    rounds_halves = False

    def keep_graph_short(self) -> None:
        """Nothing can be evaluated."""

    def _is_pairwise(self, value: Deferred, beside: int = 0) -> bool:
        has_argument = any(node.kind == "argument" for node in walk([value.node]))
        return has_argument or super()._is_pairwise(value, beside)

    def _owner(self, value: Deferred, name: str, reason: str, is_written: bool) -> torch.Tensor:
        if self._is_pairwise(value):
            raise unsupported(
                f"associative_scan: the combine function applies {name} to a value of shape "
                f"{value.node.shape}, which cannot become part of a kernel, as {reason}"
            )
        return super()._owner(value, name, reason, is_written)


def traced(combine: Callable[..., Any], elements: tuple[Element, ...], container: Any) -> Traced:
    """`container` is the user's tuple or list, or None for a lone tensor."""
    device_type = elements[0].device.type
    if torch_internals.autocasts(device_type):
        with torch.autocast(device_type, enabled=False):  # as the state must keep its dtype
            return traced(combine, elements, container)
    description = Description()
    key: Any = None
    with torch_internals.without_torch_functions(), suppress(Opaque):
        key = description.key([combine]), elements, type(container), torch.get_default_dtype()
    if key is None or description.tensors:
        return _trace(combine, elements, container)[0]
    if (known := _remembered.get(key)) is None:
        known, is_repeatable = _trace(combine, elements, container)
        if len(_remembered) >= MAX_REMEMBERED:
            _remembered.clear()
        if is_repeatable:
            _remembered[key] = known
    return known


def _trace(combine: Callable[..., Any], elements: Sequence[Element], container: Any) -> tuple[Traced, bool]:
    recording = trace.Trace()
    recording.values = values = _WithArguments(recording, is_pure=False)
    if outer := trace.current():  # which knows what is written to the tensors later
        values.inputs = outer.values.inputs
    earlier, later = sides = [
        [Node("argument", None, x.shape, x.dtype, (), x.device) for x in elements] for _ in range(2)
    ]
    with torch_internals.without_torch_functions():
        arguments = [[values.new(node, False) for node in side] for side in sides]

    def call(*states: list[Deferred]) -> tuple[Any, ...]:
        result = combine(*(state[0] if container is None else rebuilt(container, state) for state in states))
        is_sequence = isinstance(result, tuple | list)
        if is_sequence == (container is None) or (is_sequence and len(result) != len(elements)):
            given = "one tensor" if container is None else f"{len(elements)} tensors"
            kind = "tensor" if isinstance(result, torch.Tensor) else type(result).__name__
            got = f"{len(result)} values" if is_sequence else f"a {kind}"
            raise TypeError(
                f"associative_scan: the scan is over {given}, with elements of shape "
                f"{' and '.join(str(x.shape) for x in elements)}, but the combine function returns {got}"
            )
        return tuple(result) if is_sequence else (result,)

    results = recording.record(call, arguments, {}).outline
    with torch_internals.without_torch_functions():
        outputs = [_checked(*pair, values) for pair in zip(results, elements, strict=True)]
    if outer and (recording.views != [] or recording.evaluations):
        outer.views = None  # so its body is not skipped, since this function may have looked at data
    if any(node.dtype.is_complex for node in walk(outputs)):
        raise DTypeError("associative_scan: the combine function must not make complex numbers")
    for node in walk(outputs):
        if node.kind == "opaque" and any(x.kind == "argument" for x in walk([node])):
            raise unsupported(
                f"associative_scan: the combine function applies {node.attr.operation.name} to a value of "
                f"shape {node.operands[0].shape}, which cannot become part of a kernel"
            )
    has_inputs = any(node.kind == "input" for node in walk(outputs))
    is_repeatable = not (has_inputs or recording.ran_in_torch or recording.evaluations)
    return Traced(earlier, later, outputs, scalars.of(earlier, later, outputs)), is_repeatable


def _checked(result: Any, element: Element, values: Values) -> Node:
    if isinstance(result, Result):
        node = result.node
    elif isinstance(result, torch.Tensor):
        node = values.node_of(result)
    elif isinstance(operand_or_none(result), Node):
        node = node_of(result)
    else:
        raise TypeError(
            f"associative_scan: the combine function must return tensors, not {type(result).__name__}"
        )
    if node.shape != element.shape:
        raise ShapeError(
            f"associative_scan: the combine function must keep the shape, but turns elements of shape "
            f"{element.shape} into {node.shape}. Its arguments lack the scanned dimension."
        )
    if node.dtype is not element.dtype:
        raise DTypeError(
            f"associative_scan: the combine function must keep the dtype, but turns {element.dtype} into "
            f"{node.dtype}, for elements of shape {element.shape}"
        )
    return node
