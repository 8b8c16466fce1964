"""Workloads of dense code under `fuse`, whose reference is computed a piece at a time to fit in memory.

A workload's `pieces` takes its inputs, and yields each piece with its place in the result. Pieces at one
place add up. Without gradients they may cover only a sample of the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import torch

from benchmarks.sampling import spaced
from benchmarks.workloads import Workload

STRIPS = 8
SAMPLED_PIECES = 4


@dataclass(frozen=True)
class Fused(Workload):
    pieces: Callable | None = None
    # Other libraries' implementations, by column.
    rivals: dict = field(default_factory=dict)
    # For a rival that answers in another form: takes the inputs and its result, and gives ours. Not timed.
    conversions: dict = field(default_factory=dict)
    # How many inputs, at the end, get no gradient.
    constants: int = 0

    def implementation(self, column):
        return self.rivals.get(column) or super().implementation(column)

    def call(self, function, inputs):
        """What is timed. It gives the value and any gradients."""
        if not self.backward:
            return lambda: (function(*inputs),)
        cotangents = []

        def both_passes():
            arguments, leaves = self._with_leaves(inputs)
            value = function(*arguments)
            if not cotangents:
                cotangents.append(cotangent_for(value))
            return value.detach(), *torch.autograd.grad(value, leaves, cotangents)

        return both_passes

    def reference(self, inputs, results, dtype=None):
        """`results` as plain torch has them in `dtype`, or in the inputs' own, and the entries it covers."""
        inputs = [each.to(dtype) if each.is_floating_point() else each for each in inputs]
        value, *gradients = totals = [torch.zeros_like(each, dtype=torch.float64) for each in results]
        is_covered = torch.zeros_like(value, dtype=torch.bool)
        arguments, leaves = self._with_leaves(inputs) if self.backward else (inputs, [])
        cotangent = cotangent_for(results[0])
        with keeping(dtype):
            for place, piece in self.pieces(*arguments):
                value[place] += piece.detach()
                is_covered[place] = True
                if leaves:
                    found = torch.autograd.grad(piece, leaves, cotangent[place].to(piece.dtype))
                    for total, gradient in zip(gradients, found, strict=True):
                        total += gradient
        return [
            total.to(dtype or each.dtype) for total, each in zip(totals, results, strict=True)
        ], is_covered

    def _with_leaves(self, inputs):
        leaves = [each.detach().requires_grad_() for each in inputs[: len(inputs) - self.constants]]
        return [*leaves, *inputs[len(leaves) :]], leaves


def fused(description, inputs, dense, pieces, peers=("compile",), rivals=None, **fields):
    rivals = rivals or {}
    wanted = ("fuse", *peers, *rivals)
    return Fused(description, inputs, None, dense, pieces=pieces, rivals=rivals, wanted=wanted, **fields)


def cotangent_for(value):
    generator = torch.Generator(value.device).manual_seed(1)
    return torch.rand(value.shape, device=value.device, generator=generator).to(value.dtype)


def keeping(dtype):
    """A formula's `.float()` is there to widen halves, and must not narrow a reference in float64."""
    widen = torch.Tensor.double if dtype == torch.float64 else torch.Tensor.float
    return mock.patch.object(torch.Tensor, "float", widen)


def strips(length, count=STRIPS):
    step = -(-length // count)
    return [slice(start, start + step) for start in range(0, length, step)]


def samples(x):
    return spaced(x).chunk(SAMPLED_PIECES)


def by_rows(dense, places=lambda x: strips(len(x))):
    """For a formula whose row r needs row r of the first input, and all of the others."""
    return lambda x, *others: ((rows, dense(x[rows], *others)) for rows in places(x))
