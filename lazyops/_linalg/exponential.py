"""The matrix exponential, as users call it."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from lazyops import _options
from lazyops._codegen.runtime import BACKENDS
from lazyops._codegen.vocabulary import dtypes
from lazyops._compat.numpy_inputs import tensor_of
from lazyops._compat.torch_modes import refuse_tracers
from lazyops._errors import DTypeError, ShapeError
from lazyops._evaluation import inspection
from lazyops._graph import Node, leaves
from lazyops._linalg import exponential_matmul
from lazyops._linalg.exponential_derivatives import derivative, obstacle_to_kernel
from lazyops._tensor import LazyTensor

Matrices = Tensor | np.ndarray | LazyTensor

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128, *dtypes.HALVES)


class MatrixExp:
    """The exponential of each square matrix in the last two axes, as a tensor of the same shape and dtype.

    >>> lazyops.linalg.matrix_exp(torch.tensor([[0.0, 2.0], [0.0, 0.0]]))
    tensor([[1., 2.],
            [0., 1.]])

    It has derivatives of every order. A matrix with a NaN or an infinity gives NaN, and affects no other.
    """

    # What a fused function calls it in errors and explanations.
    __name__ = "matrix_exp"

    def __call__(self, a: Matrices) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(MatrixExp.__call__)(self, a)
        a = _as_tensor(a)
        if has_torch_function((a,)):  # a fused function then stores its operand
            return handle_torch_function(self, (a,), a)
        refuse_tracers()
        backend = _options.backend_on(a.device)
        if a.dtype in dtypes.HALVES:
            return derivative(backend, a.float()).to(a.dtype)
        return derivative(backend, a)

    def explain(self, a: Matrices) -> str:
        """The kernel and its tile, or why batched matmul runs instead."""
        a = _as_tensor(a)
        backend = _options.backend_on(a.device)
        reason = _without_kernel(a, backend)
        return (
            inspection.explain([_node(a)]) if reason is None else f"backend: {backend}\nkernels: 0\n{reason}"
        )

    def source(self, a: Matrices, *, target: str = "triton") -> str:
        """The generated module. Its `run` takes the matrices in the shape (batch, n, n)."""
        _options.require_one_of("target", target, BACKENDS)
        a = _as_tensor(a)
        reason = _without_kernel(a, target)
        return (
            inspection.source([_node(a)], target) if reason is None else f'"""No kernel.\n\n{reason}\n"""\n'
        )


def _as_tensor(a: Matrices) -> Tensor:
    if not isinstance(a, Matrices):
        raise TypeError(f"matrix_exp takes a tensor, a NumPy array or a LazyTensor, not {type(a).__name__}")
    if isinstance(a, Tensor) and (a.layout is not torch.strided or a.is_nested):
        raise TypeError(f"matrix_exp takes dense tensors, and this one is {a.layout} or nested")
    shape = a.shape
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ShapeError(
            f"matrix_exp takes square matrices in the last two axes, but got shape {tuple(shape)}"
        )
    if isinstance(a, np.ndarray) and a.dtype.char in "efdFD":
        a = tensor_of(a)
    if isinstance(a, np.ndarray) or a.dtype not in _DTYPES:
        raise DTypeError(
            f"matrix_exp takes floating-point or complex matrices, but got {a.dtype} of shape {tuple(shape)}"
        )
    return a.materialize() if isinstance(a, LazyTensor) else a


def _computed_in(a: Tensor) -> torch.dtype:
    return torch.promote_types(a.dtype, torch.float32)


def _without_kernel(a: Tensor, backend: str) -> str | None:
    """What runs in place of a kernel, and why."""
    if not a.numel():
        return "nothing runs: the result is empty"
    reason = obstacle_to_kernel(backend, a.device, a.shape[-1], a.dtype, 1)
    if reason is None:
        return None
    dtype = dtypes.name_of(exponential_matmul.working_dtype(_computed_in(a), a.device))
    return f"batched matmul in {dtype}, in chunks, with one wait on the device\nnot a kernel: {reason}"


def _node(a: Tensor) -> Node:
    batch = a.detach().to(_computed_in(a)).reshape(math.prod(a.shape[:-2]), *a.shape[-2:])
    leaf = leaves.from_tensor(batch)
    return Node("expm", None, leaf.shape, leaf.dtype, (leaf,))


matrix_exp = MatrixExp()
