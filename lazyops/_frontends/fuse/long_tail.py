"""When a function that has no spelling here is decomposed, and when torch runs it on stored operands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lazyops._errors import ShapeError, Unsupported
from lazyops._frontends import torch_functions
from lazyops._frontends.fuse.deferred import Deferred, Function, tensors_in
from lazyops._frontends.fuse.values import Values
from lazyops._frontends.fuse.writes import out_of_place
from lazyops._frontends.torch_functions.decomposing import Decomposed, Lacking, is_of_operators
from lazyops._graph import walk
from lazyops._graph.elementwise import is_inexact
from lazyops._graph.expression import Expression
from lazyops._graph.nodes import Node
from lazyops._graph.shapes import broadcast

# These pair the rows of their operands, which do not broadcast.
_PAIRING = {
    "tensordot", "kron", "cov", "corrcoef", "vander", "linalg_vander", "cartesian_prod", "diagflat", "addr",
    "addbmm", "block_diag", "chain_matmul", "linalg_multi_dot", "bilinear", "nn.bilinear", "nn.unfold",
}  # fmt: skip


def is_wanted(values: Values, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether an operand is better not stored, or the result might be."""
    if not is_of_operators(name) or not (tensors := tensors_in((args, kwargs))):
        return False
    if values.is_below_vmap or _has_pairs(values, tensors):
        return True
    if any(x.layout is not torch.strided or x.is_nested for x in tensors):
        return False
    largest = max(x.numel() for x in tensors)
    elements = largest**2 if name in _PAIRING else _broadcast_elements([tuple(x.shape) for x in tensors])
    return elements > largest and not values.is_within_room(elements, tensors[0].dtype, tensors[0].device)


def _has_pairs(values: Values, tensors: Sequence[torch.Tensor]) -> bool:
    formulas = tensors_in(tensors, Deferred)
    return values.has_pairs(formulas, values.features) or not all(
        values.is_within_room(x.numel(), x.dtype, x.device) for x in formulas
    )


def _broadcast_elements(shapes: Sequence[tuple[int, ...]]) -> int:
    """If they broadcast as elements, or as batches of matrices."""
    for kept in (0, 2):
        try:
            batch = broadcast(
                "", [shape[: len(shape) - kept] for shape in shapes if len(shape) >= kept] or [()]
            )
        except ShapeError:
            continue
        return math.prod(batch) * min(math.prod(shape[len(shape) - kept :]) for shape in shapes)
    return 0


def decomposed(
    values: Values,
    name: str,
    function: Function,
    given: Any,
    lazy: Any,
    refusal: Exception,
    writes: bool = False,
) -> Decomposed:
    """`given` has the arguments and the keywords, and `lazy` has them with formulas for tensors."""
    is_always = values.is_below_vmap or out_of_place(name) in torch_functions.ALWAYS_DECOMPOSED
    if not is_always and not is_wanted(values, name, *given):
        raise refusal
    try:
        found = torch_functions.decomposed(function, lazy[0], lazy[1], writes)
    except Lacking:
        raise refusal from None
    results, tensors = tensors_in(found.result, Expression), tensors_in(given)
    fits = all(values.is_within_room(x.numel(), x.dtype, x.device) for x in results)
    if not is_always and fits and not _has_pairs(values, tensors):
        raise Unsupported("torch is quicker")
    if found.is_view and not writes and len(tensors) > 1:
        raise Unsupported("it gives views of several operands")
    if not isinstance(found.result, Expression) and 0 < len(results) != len(found.result):
        raise Unsupported("its results are not all tensors")
    return found


def has_gradient(node: Node) -> bool:
    """Whether one could reach an input. torch has none for some special functions."""
    passes = lambda x: x.operands if is_inexact(x.dtype) and x.op != "detach" else ()  # noqa: E731
    return any(x.kind == "input" and x.data.requires_grad for x in walk([node], passes))
