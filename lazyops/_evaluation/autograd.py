"""Runs a recipe as one node of torch's autograd. Its derivatives and batches are recipes too."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lazyops import _torch_internals
from lazyops._evaluation import overlaps, plans
from lazyops._evaluation.plans import Setting
from lazyops._gradients.differentiation import Differentiation, Results
from lazyops._graph import Recipe, batching
from lazyops._graph.derived import Derived

_differentiation = functools.lru_cache(maxsize=256)(Differentiation)


def run(
    recipe: Recipe, tensors: Sequence[Tensor], scalars: Sequence[float], setting: Setting
) -> Sequence[Tensor]:
    in_transform, records = _torch_internals.in_transform(), torch.is_grad_enabled()
    if not in_transform:
        tensors = [_torch_internals.unwrapped(tensor) for tensor in tensors]
    wanted = tuple([records and tensor.requires_grad for tensor in tensors])
    if not (in_transform or True in wanted or _torch_internals.in_forward_mode()):
        return plans.launch(recipe, tensors, scalars, setting)
    memories = [
        overlaps.memory_behind(x) if flag and not in_transform else None
        for x, flag in zip(tensors, wanted, strict=True)
    ]
    if any(memory is not None for memory in memories):
        pairs = list(zip(tensors, memories, strict=True))
        layouts = tuple(None if memory is None else (len(memory), x.stride()) for x, memory in pairs)
        tensors = [x if memory is None else memory for x, memory in pairs]
        return _run_derived(overlaps.reading_memory(recipe, layouts), tensors, scalars, setting)
    call = _Call(_differentiation(recipe, tuple(map(Tensor.stride, tensors)), wanted), scalars, setting)
    outputs: Sequence[Tensor] = (_Transformable if in_transform else _Formula).apply(call, *tensors)
    return outputs[: len(recipe.outputs)]


def _run_derived(
    derived: Derived, tensors: Sequence[Any], scalars: Sequence[float], setting: Setting
) -> Sequence[Tensor]:
    return run(derived.recipe, *derived.arguments(tensors, scalars), setting)


def _run_batched(
    derived: Derived,
    tensors: Sequence[Any],
    scalars: Sequence[float],
    setting: Setting,
    batches: Sequence[Tensor | None],
) -> tuple[Sequence[Tensor], list[bool]]:
    """Where `batches` has a tensor, that takes the argument's place and has a leading batch axis."""
    size = next(len(batch) for batch in batches if batch is not None)
    has_batch = tuple(batches[slot] is not None for slot in derived.tensors)
    batched, outputs_have_batch = batching.batched(derived.recipe, size, has_batch)
    merged = [tensor if batch is None else batch for tensor, batch in zip(tensors, batches, strict=True)]
    return _run_derived(batched, *derived.arguments(merged, scalars), setting), outputs_have_batch


@dataclass(frozen=True, eq=False)
class _Call:
    differentiation: Differentiation
    scalars: Sequence[float]
    setting: Setting

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        forward = self.differentiation.forward
        return tuple(plans.launch(forward.recipe, *forward.arguments(tensors, self.scalars), self.setting))

    def save(self, ctx: Any, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        ctx.call, ctx.counts = self, (len(tensors), len(outputs))
        ctx.set_materialize_grads(False)
        saved = (*tensors, *(outputs[position] for position in self.differentiation.saved))
        ctx.save_for_backward(*saved)
        wanted = ctx.needs_input_grad[1:]
        if _torch_internals.in_forward_mode():
            ctx.save_for_forward(*saved)
            wanted = tuple(tensor.is_floating_point() for tensor in tensors)
        ctx.differentiable = self.differentiation.differentiable(wanted)
        ctx.mark_non_differentiable(
            *(x for x, flag in zip(outputs, ctx.differentiable, strict=True) if not flag)
        )

    def derivatives(
        self, results: Results, tensors: Sequence[Tensor | None], count: int
    ) -> list[Tensor | None]:
        found: list[Tensor | None] = [None] * count
        if not results.positions:
            return found
        # The forward pass has checked the indices.
        setting = self.setting._replace(check_bounds=False)
        with _torch_internals.without_torch_functions():
            tensors = [None if x is None else _torch_internals.with_storage(x) for x in tensors]
            batches = [None if x is None else _torch_internals.legacy_batch(x) for x in tensors]
            if any(batch is not None for batch in batches):
                values, flags = _run_batched(results.derived, tensors, self.scalars, setting, batches)
                values = [
                    _torch_internals.as_legacy_batch(x) if flag else x
                    for x, flag in zip(values, flags, strict=True)
                ]
            else:
                values = _run_derived(results.derived, tensors, self.scalars, setting)
        for position, value in zip(results.positions, values, strict=True):
            found[position] = value
        return found


def _given(tensors: Sequence[Tensor | None]) -> tuple[bool, ...]:
    return tuple([tensor is not None for tensor in tensors])


class _Derivatives(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, (inputs, _) = ctx.call, ctx.counts
        wanted = _torch_internals.gradients_asked_for(ctx, inputs)
        results = call.differentiation.gradients(_given(gradients), wanted)
        return None, *call.derivatives(results, (*ctx.saved_tensors, *gradients), inputs)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, (_, outputs) = ctx.call, ctx.counts
        results = call.differentiation.tangents(_given(tangents), ctx.differentiable)
        return tuple(call.derivatives(results, (*ctx.saved_tensors, *tangents), outputs))


class _Formula(_Derivatives):
    """Outside `torch.func`. This older form of a function is quicker to call."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = call.forward(tensors)
        call.save(ctx, tensors, outputs)
        return outputs


class _Transformable(_Derivatives):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return call.forward(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        inputs[0].save(ctx, inputs[1:], output)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], call: _Call, *tensors: Tensor) -> Any:
        batches = [
            None if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        outputs, flags = _run_batched(
            call.differentiation.forward, tensors, call.scalars, call.setting, batches
        )
        return tuple(outputs), tuple(0 if flag else None for flag in flags)
