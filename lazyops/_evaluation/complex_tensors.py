"""Runs a graph with complex nodes as a real one, on real views of its tensors.

The gradients of those views are torch's convention for complex numbers.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops._compat import torch_internals
from lazyops._evaluation.recording import Dense, Tape
from lazyops._graph import FlatGraph
from lazyops._graph.complexes.splitting import split
from lazyops._graph.derived import Strides


class RealCall(NamedTuple):
    flat: FlatGraph
    tensors: Sequence[Tensor]
    scalars: Sequence[float]
    dense: Dense


def as_real_call(
    flat: FlatGraph, tensors: Sequence[Tensor], scalars: Sequence[float], dense: Dense
) -> RealCall:
    if not flat.has_complex:
        return RealCall(flat, tensors, scalars, dense)
    derived = split(flat, tuple([tensor.is_conj() for tensor in tensors]))
    real, given, scalars = derived.given(tensors, scalars)
    outputs = _complex_outputs(flat)
    strides = (
        _of_parts(own) if own is not None and flag else own
        for own, flag in zip(dense.strides, outputs, strict=False)
    )
    inputs = tuple([(slot, tensors[slot].is_complex()) for slot in derived.tensors])
    private = frozenset(k for k, slot in enumerate(derived.tensors) if slot in dense.private)
    tape = dense.tape and _RealTape(dense.tape, inputs, outputs)
    dense = Dense(tuple(strides), tape, private, dense.is_derivative)
    return RealCall(real, [_parts(x) if x.is_complex() else x for x in given], scalars, dense)


def with_complex_results(flat: FlatGraph, results: Sequence[Tensor]) -> list[Tensor]:
    """`results` are those of the real call."""
    pairs = zip(results, _complex_outputs(flat), strict=True)
    return [_whole(x) if flag else x for x, flag in pairs]


def _complex_outputs(flat: FlatGraph) -> tuple[bool, ...]:
    return tuple([flat.steps[output][3].is_complex for output in flat.outputs])


def _of_parts(strides: Strides) -> Strides:
    return (*(2 * stride for stride in strides), 1)


def _of_whole(strides: Strides) -> Strides:
    return tuple(stride // 2 for stride in strides[:-1])


def _is_transformed() -> bool:
    return torch_internals.in_transform() or torch_internals.in_forward_mode()


def _parts(z: Tensor) -> Tensor:
    z = z.conj() if z.is_conj() else z
    if z.ndim > 1 and z.requires_grad and torch.is_grad_enabled() and not _is_transformed():
        parts: Tensor = _Parts.apply(z)
        return parts
    return torch.view_as_real(z)


def _whole(parts: Tensor) -> Tensor:
    """To the user it is no view."""
    if _is_transformed():
        return torch.view_as_complex(parts)
    whole: Tensor = _Whole.apply(parts) if parts.requires_grad else torch.view_as_complex(parts).detach()
    return whole


class _Whole(torch.autograd.Function):
    """`view_as_complex`, but for its backward pass, which would make every gradient contiguous."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.view_as_complex(parts).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else torch.view_as_real(gradient.resolve_conj())


class _Parts(torch.autograd.Function):
    """Likewise for `view_as_real`."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.view_as_real(z).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        *steps, last = gradient.stride()
        if last == 1 and not any(each % 2 for each in (*steps, gradient.storage_offset())):
            return torch.view_as_complex(gradient)
        return torch.complex(*gradient.unbind(-1))


@dataclass(frozen=True)
class _RealTape:
    """A complex graph's tape, as its real graph sees it."""

    tape: Tape
    # For each real input, its position among the complex graph's and whether it is complex there.
    inputs: tuple[tuple[int, bool], ...]
    outputs: tuple[bool, ...]

    def held(self, outputs: tuple[int, ...]) -> Collection[int]:
        held = self.tape.held(outputs)
        return {own for own, (slot, _) in enumerate(self.inputs) if slot in held}

    def operation(self, output: int) -> Hashable:
        return self.tape.operation(output)

    def gradient_strides(self, given: tuple[tuple[int, Strides], ...]) -> Mapping[int, Strides]:
        found = self.tape.gradient_strides(
            tuple((output, _of_whole(own) if self.outputs[output] else own) for output, own in given)
        )
        return {
            own: _of_parts(found[slot]) if is_complex else found[slot]
            for own, (slot, is_complex) in enumerate(self.inputs)
            if slot in found
        }
