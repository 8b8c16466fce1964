"""The matrix exponential and its derivatives of every order, as one node of torch's autograd.

The operands are a matrix and k changes of it, all of one shape. The result is the k-th derivative along them.
It is linear and symmetric in the changes, and its own derivatives and their adjoints are of the same kind.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from lazyops._codegen.vocabulary import dtypes
from lazyops._compat import torch_internals
from lazyops._compat.torch_modes import refuse_tracers
from lazyops._errors import DTypeError, ShapeError
from lazyops._evaluation import plans
from lazyops._evaluation.autograd import in_older_form
from lazyops._evaluation.plans import Setting
from lazyops._graph import FlatGraph, Node, Shape, flatten
from lazyops._linalg import exponential_matmul

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128, *dtypes.HALVES)


def require_matrices(a: Any) -> None:
    """Of anything with a shape and a dtype."""
    if isinstance(a, Tensor) and (a.layout is not torch.strided or a.is_nested):
        raise TypeError(f"matrix_exp takes dense tensors, and this one is {a.layout} or nested")
    shape = a.shape
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ShapeError(
            f"matrix_exp takes square matrices in the last two axes, but got shape {tuple(shape)}"
        )
    if not isinstance(a.dtype, torch.dtype) or a.dtype not in _DTYPES:
        raise DTypeError(
            f"matrix_exp takes floating-point or complex matrices, but got {a.dtype} of shape {tuple(shape)}"
        )


def matrix_exp(a: Tensor) -> Tensor:
    require_matrices(a)
    if has_torch_function((a,)):  # a fused function then stores its operand
        return handle_torch_function(matrix_exp, (a,), a)
    refuse_tracers()
    setting = plans.setting_on(a.device)
    if setting.precision != "accurate":  # it has no fast form, and needs no second plan
        setting = setting._replace(precision="accurate")
    if a.dtype in dtypes.HALVES:
        return derivative(setting, a.float()).to(a.dtype)
    return derivative(setting, a)


def derivative(setting: Setting, *operands: Tensor) -> Tensor:
    if torch_internals.in_transform():
        return _Exponential.apply(setting, *operands)
    records = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    if records or torch_internals.in_forward_mode():
        return _QuickExponential.apply(setting, *operands)
    return _evaluate(setting, operands)


@functools.lru_cache(maxsize=plans.MAX_PLANS)
def obstacle_to_kernel(
    setting: Setting, size: int, dtype: torch.dtype, operands: int, capability: int | None = None
) -> str | None:
    return setting.compiler(capability).obstacle_to_exponential(size, dtype, operands)


@functools.lru_cache(maxsize=plans.MAX_PLANS)
def _flat(shape: Shape, dtype: torch.dtype, operands: int) -> FlatGraph:
    leaves = tuple(Node("input", None, tuple(shape), dtype) for _ in range(operands))
    return flatten([Node("expm", None, tuple(shape), dtype, leaves)])[0]


def _evaluate(setting: Setting, operands: Sequence[Tensor]) -> Tensor:
    a = operands[0]
    shape = a.shape
    if a.is_meta or 0 in shape:
        return a.new_empty(shape)
    if len(shape) != 3:
        # Detached, since autograd forbids writing to a view that a custom function returns.
        return _evaluate(setting, [x.reshape(-1, *shape[-2:]) for x in operands]).view(shape).detach()
    if len(operands) > 2:
        return _by_blocks(setting, *operands)
    if obstacle_to_kernel(setting, shape[-1], a.dtype, len(operands)) is None:
        return plans.launch(_flat(shape, a.dtype, len(operands)), operands, (), setting)[0]
    if not torch_internals.in_autocast():
        return exponential_matmul.exponential(operands, setting)
    with torch.autocast(a.device.type, enabled=False):
        return exponential_matmul.exponential(operands, setting)


def _by_blocks(setting: Setting, a: Tensor, change: Tensor, *others: Tensor) -> Tensor:
    """The upper right block of exp([[a, change], [0, a]]) is the derivative along the change.

    That change is scaled to a norm of 1. A larger one would add squarings, and a smaller one could leave
    the polynomial with a degree under the order of the derivative.
    """
    size = a.shape[-1]
    norm = change.abs().sum(1, keepdim=True).amax(2, keepdim=True)
    scale = norm.where(norm > 0, 1)

    def blocks(diagonal: Tensor, corner: Tensor | float) -> Tensor:
        whole = a.new_zeros(len(a), 2 * size, 2 * size)
        whole[:, :size, :size] = whole[:, size:, size:] = diagonal
        whole[:, :size, size:] = corner
        return whole

    result = _evaluate(setting, [blocks(a, change / scale), *(blocks(each, 0) for each in others)])
    return result[:, :size, size:] * scale


def _in_autograd(setting: Setting, *operands: Tensor) -> Tensor:
    """For the tensors that autograd hands over, which may lack memory or hide a batch."""
    with torch_internals.without_torch_functions():
        stored = [torch_internals.with_storage(each) for each in operands]
        batches = [torch_internals.legacy_batch(each) for each in stored]
        if all(batch is None for batch in batches):
            return derivative(setting, *stored)
        whole = (x if batch is None else batch for x, batch in zip(stored, batches, strict=True))
        return torch_internals.as_legacy_batch(derivative(setting, *torch.broadcast_tensors(*whole)))


def _varied(operands: Sequence[Tensor], position: int, change: Tensor) -> list[Tensor]:
    """The operands of the derivative with respect to one of them."""
    return [*(x for k, x in enumerate(operands) if k == 0 or k != position), change]


class _Exponential(torch.autograd.Function):
    @staticmethod
    def forward(setting: Setting, *operands: Tensor) -> Tensor:
        return _evaluate(setting, operands)

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
        ctx.setting, *operands = arguments
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        adjoints = [each.mH for each in ctx.saved_tensors]
        return None, *(
            _in_autograd(ctx.setting, *_varied(adjoints, position, gradient))
            if wanted and gradient is not None
            else None
            for position, wanted in enumerate(ctx.needs_input_grad[1:])
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        terms = (
            _in_autograd(ctx.setting, *_varied(ctx.saved_tensors, position, tangent))
            for position, tangent in enumerate(tangents)
            if tangent is not None
        )
        return functools.reduce(torch.add, terms)

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], setting: Setting, *operands: Tensor
    ) -> tuple[Tensor, int]:
        batches = (
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(operands, in_dims[1:], strict=True)
        )
        return derivative(setting, *batches), 0


_QuickExponential = in_older_form(_Exponential)
