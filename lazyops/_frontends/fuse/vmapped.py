"""A mask or a bias that `torch.vmap` makes from positions stays a formula.

torch's batching rules turn each call into operators on the whole batches, and those are decomposed.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from lazyops._compat import torch_internals, torch_modes
from lazyops._errors import Unsupported, users_stack_level
from lazyops._frontends import torch_functions
from lazyops._frontends.fuse import building
from lazyops._frontends.fuse.deferred import Deferred, Function, needs_gradient, tensors_in
from lazyops._frontends.fuse.values import Values
from lazyops._graph import walk
from lazyops._graph.elementwise import is_inexact


def stays_lazy(values: Values, operands: Sequence[torch.Tensor]) -> bool:
    """For a call inside a transform. No gradient can pass a formula below autograd."""
    if not torch_internals.in_vmap_alone() or torch_internals.in_forward_mode() or values.has_pairs(operands):
        return False
    wholes = list(map(torch.func.debug_unwrap, operands))
    batches = [x for x, its in zip(wholes, operands, strict=True) if x is not its]
    nodes = walk(each.node for each in tensors_in(batches, Deferred))
    return any(x.shape and not is_inexact(x.dtype) for x in nodes) and not any(map(needs_gradient, wholes))


def without_custom_function(name: str, function: Function, args: Any) -> tuple[Function, Any]:
    """With no gradient, one whose rule is generated is its `forward`. FlexAttention's masks index by one."""
    is_generated = name.endswith("custom_function_call") and args[0].generate_vmap_rule
    return (args[0].forward, args[1:]) if is_generated else (function, args)


def formula(values: Values, operator: Function, args: Any, kwargs: Any) -> Any:
    if torch_modes.written_arguments(operator, args, kwargs) != []:
        raise Unsupported("it writes to memory")
    values.is_below_vmap = True
    try:
        return building.as_formula(values, torch_functions.name_of(operator), operator, args, kwargs)
    finally:
        values.is_below_vmap = False


def warn() -> None:
    message = "a torch.func transform inside a fused function runs as plain torch"
    warnings.warn(f"{message}; fuse the function that it takes", stacklevel=users_stack_level())
