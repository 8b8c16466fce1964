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
from lazyops._frontends.separable import RULES, Rule
from lazyops._graph import Node, device_of, leaves, opaque, walk
from lazyops._graph.elementwise import detached, is_inexact, widened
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


def call(name: str, overload: str, *args: Any, **kwargs: Any) -> list[Node]:
    """Of an operator that has a rule. Its tensors are given as nodes."""
    operator = torch_operators.find(name, overload)
    return results(operator, torch_operators.arguments(operator, args, kwargs), RULES[name])


def is_too_large(elements: int, like: Node, sources: Sequence[Node]) -> bool:
    """Whether so many of its elements are pairwise beside the sources' data, and beyond a strip."""
    largest = max(x.numel for x in walk(sources) if not x.operands)
    if elements <= MAX_ROW_RATIO * largest:
        return False
    return elements * like.dtype.itemsize > workspace_of(setting_on(device_of(like))) // SHARES


def results(operator: Operator, arguments: Mapping[str, Any], rule: Rule) -> list[Node]:
    operands = {
        name: x._node if isinstance(x, Expression) else x
        for name, x in arguments.items()
        if isinstance(x, Expression | Node)
    }
    others = {
        name: tuple(x) if isinstance(x, list) else x for name, x in arguments.items() if name not in operands
    }
    settings = tuple((name, value, repr(value)) for name, value in others.items())
    operation = _Call(
        torch_operators.name_of(operator), torch_operators.overload_of(operator), tuple(operands), settings
    )
    given = list(operands.values())
    found = _without_data(operation, given)
    kinds = [(tuple(x.shape), leaves.supported(x.dtype, x.shape)) for x in found]
    rows = rule(arguments, {name: x.shape for name, x in operands.items()}, [shape for shape, _ in kinds])
    nodes = opaque.results(operation, given, rows, kinds)
    if any(is_too_large(opaque.row_elements(x.under("alias")), x, given) for x in nodes):
        raise Unsupported("it needs all of the pairs at once")
    return [
        x if like.requires_grad or not is_inexact(like.dtype) else detached(x)
        for x, like in zip(nodes, found, strict=True)
    ]


def _without_data(call: _Call, operands: Sequence[Node]) -> Sequence[Tensor]:
    """The results' shapes and dtypes, and whether torch has a gradient for them."""

    def stand_in(node: Node) -> Tensor:
        is_setting = not node.shape and any(x.shape for x in operands)  # such as a tolerance
        has_gradient = is_inexact(node.dtype) and not is_setting
        return torch.empty(node.shape, dtype=node.dtype, device="meta", requires_grad=has_gradient)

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
