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

from lazyops._codegen.runtime import backend_for
from lazyops._compat import torch_internals
from lazyops._evaluation import plans
from lazyops._graph import Node, Recipe, Shape, flatten
from lazyops._linalg import exponential_matmul


def derivative(backend: str, *operands: Tensor) -> Tensor:
    if torch_internals.in_transform():
        return _Transformable.apply(backend, *operands)
    records = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    if records or torch_internals.in_forward_mode():
        return _Exponential.apply(backend, *operands)
    return _evaluate(backend, operands)


@functools.lru_cache(maxsize=plans.MAX_PLANS)
def obstacle_to_kernel(
    backend: str, device: torch.device, size: int, dtype: torch.dtype, operands: int
) -> str | None:
    return backend_for(backend, device).obstacle_to_exponential(size, dtype, operands)


@functools.lru_cache(maxsize=plans.MAX_PLANS)
def _recipe(shape: Shape, dtype: torch.dtype, operands: int) -> Recipe:
    leaves = tuple(Node("input", None, tuple(shape), dtype) for _ in range(operands))
    return flatten([Node("expm", None, tuple(shape), dtype, leaves)])[0]


def _evaluate(backend: str, operands: Sequence[Tensor]) -> Tensor:
    a = operands[0]
    shape = a.shape
    if a.is_meta or 0 in shape:
        return a.new_empty(shape)
    if len(shape) != 3:
        # Detached, since autograd forbids writing to a view that a custom function returns.
        return _evaluate(backend, [x.reshape(-1, *shape[-2:]) for x in operands]).view(shape).detach()
    if len(operands) > 2:
        return _by_blocks(backend, *operands)
    if obstacle_to_kernel(backend, a.device, shape[-1], a.dtype, len(operands)) is None:
        setting = plans.Setting(a.device, backend, check_bounds=False, precision="accurate")
        return plans.launch(_recipe(shape, a.dtype, len(operands)), operands, (), setting)[0]
    if not torch_internals.in_autocast():
        return exponential_matmul.exponential(operands)
    with torch.autocast(a.device.type, enabled=False):
        return exponential_matmul.exponential(operands)


def _by_blocks(backend: str, a: Tensor, change: Tensor, *others: Tensor) -> Tensor:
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

    result = _evaluate(backend, [blocks(a, change / scale), *(blocks(each, 0) for each in others)])
    return result[:, :size, size:] * scale


def _in_autograd(backend: str, *operands: Tensor) -> Tensor:
    """For the tensors that autograd hands over, which may lack memory or hide a batch."""
    with torch_internals.without_torch_functions():
        stored = [torch_internals.with_storage(each) for each in operands]
        batches = [torch_internals.legacy_batch(each) for each in stored]
        if all(batch is None for batch in batches):
            return derivative(backend, *stored)
        whole = (x if batch is None else batch for x, batch in zip(stored, batches, strict=True))
        return torch_internals.as_legacy_batch(derivative(backend, *torch.broadcast_tensors(*whole)))


def _save(ctx: Any, backend: str, operands: Sequence[Tensor]) -> None:
    ctx.backend = backend
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*operands)
    ctx.save_for_forward(*operands)


def _varied(operands: Sequence[Tensor], position: int, change: Tensor) -> list[Tensor]:
    """The operands of the derivative with respect to one of them."""
    return [*(x for k, x in enumerate(operands) if k == 0 or k != position), change]


class _Derivatives(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        adjoints = [each.mH for each in ctx.saved_tensors]
        return None, *(
            _in_autograd(ctx.backend, *_varied(adjoints, position, gradient))
            if wanted and gradient is not None
            else None
            for position, wanted in enumerate(ctx.needs_input_grad[1:])
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        terms = (
            _in_autograd(ctx.backend, *_varied(ctx.saved_tensors, position, tangent))
            for position, tangent in enumerate(tangents)
            if tangent is not None
        )
        return functools.reduce(torch.add, terms)


class _Exponential(_Derivatives):
    """Outside `torch.func`. This older form of a function is quicker to call."""

    @staticmethod
    def forward(ctx: Any, backend: str, *operands: Tensor) -> Tensor:
        _save(ctx, backend, operands)
        return _evaluate(backend, operands)


class _Transformable(_Derivatives):
    @staticmethod
    def forward(backend: str, *operands: Tensor) -> Tensor:
        return _evaluate(backend, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, inputs[0], inputs[1:])

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], backend: str, *operands: Tensor) -> tuple[Tensor, int]:
        batches = (
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(operands, in_dims[1:], strict=True)
        )
        return derivative(backend, *batches), 0
