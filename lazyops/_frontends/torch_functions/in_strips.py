"""A call of one of torch's operators as opaque nodes, which torch runs on strips of rows."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops._compat import torch_operators
from lazyops._compat.torch_operators import Operator
from lazyops._errors import Unsupported
from lazyops._evaluation.plans import setting_on
from lazyops._evaluation.strips.planning import SHARES, workspace_of
from lazyops._frontends.torch_functions.separable import Rule
from lazyops._graph import Node, device_of, leaves, opaque, walk
from lazyops._graph.elementwise import detached, widened
from lazyops._graph.expression import Expression

# One row may have this many times the elements of the largest input, if it does not fit a strip.
MAX_ROW_RATIO = 16


class _Call(NamedTuple):
    name: str
    overload: str
    operands: tuple[str, ...]
    # Each has its repr, so that 1, 1.0 and True differ.
    settings: tuple[tuple[str, Any, str], ...]

    def __call__(self, *operands: Tensor) -> Sequence[Tensor]:
        arguments = {name: value for name, value, _ in self.settings} | dict(
            zip(self.operands, operands, strict=True)
        )
        operator: Operator = torch_operators.find(self.name, self.overload)
        found = operator(**arguments)
        return [found] if isinstance(found, Tensor) else found


def results(operator: Operator, arguments: Mapping[str, Any], rule: Rule) -> list[Node]:
    operands = {name: x._node for name, x in arguments.items() if isinstance(x, Expression)}
    others = {
        name: tuple(x) if isinstance(x, list) else x for name, x in arguments.items() if name not in operands
    }
    settings = tuple((name, value, repr(value)) for name, value in others.items())
    call = _Call(
        torch_operators.name_of(operator), torch_operators.overload_of(operator), tuple(operands), settings
    )
    given = list(operands.values())
    found = _without_data(call, given)
    kinds = [(tuple(x.shape), leaves.supported(x.dtype, x.shape)) for x in found]
    rows = rule(arguments, {name: x.shape for name, x in operands.items()}, [shape for shape, _ in kinds])
    nodes = opaque.results(call, given, rows, kinds)
    _require_short_rows([x.under("alias") for x in nodes])
    return [
        x if like.requires_grad or not like.is_floating_point() else detached(x)
        for x, like in zip(nodes, found, strict=True)
    ]


def _without_data(call: _Call, operands: Sequence[Node]) -> Sequence[Tensor]:
    """The results' shapes and dtypes, and whether torch has a gradient for them."""

    def stand_in(node: Node) -> Tensor:
        return torch.empty(
            node.shape, dtype=node.dtype, device="meta", requires_grad=node.dtype.is_floating_point
        )

    try:
        with torch_operators.as_outside(), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real call gives them
            found = call(*map(stand_in, map(widened, operands)))
            if halves := [x.dtype for x in operands if widened(x) is not x]:
                is_narrow = all(
                    x.dtype in halves or not x.dtype.is_floating_point or not x.shape for x in operands
                )
                found = [x.to(halves[0]) if is_narrow and x.dtype is torch.float32 else x for x in found]
            return found
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        raise Unsupported(f"torch refuses these arguments ({error})") from None


def _require_short_rows(nodes: Sequence[Node]) -> None:
    largest = max(x.numel for x in walk(nodes[0].operands) if not x.operands)
    room = workspace_of(setting_on(device_of(nodes[0]))) // SHARES
    for node in nodes:
        elements = opaque.row_elements(node)
        if elements > MAX_ROW_RATIO * largest and elements * node.dtype.itemsize > room:
            raise Unsupported("it needs all of the pairs at once")
