"""Workloads of `lazyops.linalg`."""

import torch

from benchmarks.workloads import Workload, tensor_text
from lazyops import linalg


def windows(batch, rows, length):
    def inputs(scaled):
        shapes = (scaled(batch), rows, scaled(length)), (scaled(batch), scaled(length), 1)
        return tuple(torch.randn(sum(shape)).as_strided(shape, (1, 1, 1)) for shape in shapes)

    return Workload(
        f"({batch}, {rows}, {length}) @ ({batch}, {length}, 1), all strides 1",
        inputs,
        linalg.bmm,
        lambda a, b: (a * b.mT).sum(-1, keepdim=True),
        row_inputs=2,
        eager=torch.bmm,
        plain=torch.bmm,
    )


def product(left, right, dtype=torch.float32, transposed=False):
    def inputs(scaled):
        a, b = (torch.randn(*map(scaled, shape), dtype=dtype) for shape in (left, right))
        return a.mT if transposed else a, b

    return Workload(
        f"{tensor_text(left, dtype)}{' transposed' * transposed} @ {tensor_text(right, dtype)}",
        inputs,
        linalg.matmul,
        torch.matmul,
        row_inputs=2 if len(right) == 3 else 1,
        eager=torch.matmul,
    )


def exponential(batch, size, dtype=torch.float32, backward=False, **fields):
    return Workload(
        f"matrix exponential{' and gradient' * backward} of {tensor_text((batch, size, size), dtype)}",
        lambda scaled: (torch.randn(scaled(batch), size, size, dtype=dtype) / size**0.5,),
        linalg.matrix_exp,
        torch.linalg.matrix_exp,
        eager=torch.linalg.matrix_exp,
        plain=lambda a: torch.linalg.matrix_exp(a),
        backward=backward,
        cotangent_shape=lambda a: a.shape,
        **fields,
    )
