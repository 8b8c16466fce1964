"""The matrix exponential, as users call it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyops._capture import functions
from lazyops._codegen.vocabulary import dtypes
from lazyops._compat.numpy_inputs import tensor_of
from lazyops._compat.torch_dynamo import entry_point
from lazyops._compat.torch_modes import has_any_tracer
from lazyops._evaluation.inspection import BACKWARD, FORWARD, Launch, Request, Section
from lazyops._frontends.lazy_calls import traced
from lazyops._frontends.lazy_calls.remembered import Operation
from lazyops._graph import Node, leaves
from lazyops._linalg import exponential_derivatives, exponential_matmul
from lazyops._linalg.exponential_derivatives import obstacle_to_kernel
from lazyops._tensor import LazyTensor

Matrices = Tensor | np.ndarray | LazyTensor


class MatrixExp:
    """The exponential of each square matrix in the last two axes, as a tensor of the same shape and dtype.

    >>> lazyops.linalg.matrix_exp(torch.tensor([[0.0, 2.0], [0.0, 0.0]]))
    tensor([[1., 2.],
            [0., 1.]])

    It takes a tensor of any strides, a NumPy array or a LazyTensor, real or complex, and has derivatives of
    every order. Halves are computed as float32. It raises `ShapeError` unless the matrices are square, and
    `DTypeError` for integers. Under `fuse` its operand is stored first, so it must not be pairwise. A matrix
    with a NaN or an infinity, or whose float64 1-norm overflows, gives NaN and affects no other.

    The method is that of Bader, Blanes and Casas (Mathematics 2019, 7, 1174): a Taylor polynomial of degree
    up to 18, with scaling and squaring. Each matrix gets its own degree and squarings from its 1-norm. The
    identity is kept apart, so that a large entry does not round away a small one. The gradient is the
    adjoint Fréchet derivative, whose accuracy does not depend on the size of the cotangent.

    `matrix_exp.explain(a)` says which of these paths runs:

    - Real matrices up to 64×64 take one kernel on a GPU, and up to 32×32 on a CPU. It computes in float64,
      which is up to 64 times slower than float32 on consumer GPUs. Its first call takes seconds to compile.
    - On a GPU, float32 matrices from 5×5 with a 1-norm under 12 and no diagonal entry under -2 take the
      tensor cores in that kernel, at float32's accuracy.
    - Larger or complex ones take batched matmuls in double precision, or in single on MPS. So do those from
      5×5 on GPUs before Ampere, and derivatives from 33×33 on cards other than capability 8.0 and 9.0. This
      path waits for the device, so a CUDA graph cannot capture it, and its last bits are those of the BLAS.
      It is slower than torch's function for small batches and on a CPU.

    For float32 on an H200, the largest relative errors in norm were 1.7e-6 from 5×5 to 64×64 and 6e-8
    otherwise, where torch's reached 3e-4. That covers values and gradients, 1-norms from 1e-8 to 30, and up
    to 1e3 for skew, negative definite and Markov matrices. An entry that is made of factors under about 1e-5
    has fewer correct digits of its own: pass float64 if it matters. `precision="fast"`, autocast and torch's
    TF32 switches change nothing.
    """

    __name__ = "matrix_exp"

    @entry_point
    def __call__(self, a: Matrices) -> Tensor:
        result: Tensor = traced.call(LazyTensor, _OPERATION, (a,), {}) if has_any_tracer() else _eagerly(a)
        return result

    def explain(
        self, a: Matrices, *, backward: bool = False, target: str | None = None, capability: int | None = None
    ) -> str:
        """The kernel and its tile, or why batched matmul runs instead. The keywords are a LazyTensor's."""
        request = Request(backward, target, capability)
        return request.explain(_sections(a, request))

    def source(
        self, a: Matrices, *, backward: bool = False, target: str = "triton", capability: int | None = None
    ) -> str:
        """The generated module. Its `run` takes the matrices in the shape (batch, n, n)."""
        request = Request(backward, target, capability)
        return request.source(_sections(a, request))


def _eagerly(a: Matrices) -> Tensor:
    given = a if isinstance(a, Tensor) else _checked(a)
    return exponential_derivatives.matrix_exp(given.materialize() if isinstance(given, LazyTensor) else given)


_OPERATION = Operation("lazyops.linalg.matrix_exp", _eagerly)
functions.OURS["lazyops.linalg.matrix_exp"] = _eagerly


def _checked(a: Any) -> Any:
    """A tensor or a LazyTensor."""
    if not isinstance(a, Matrices):
        raise TypeError(f"matrix_exp takes a tensor, a NumPy array or a LazyTensor, not {type(a).__name__}")
    if isinstance(a, np.ndarray) and a.dtype.char in "efdFD":
        a = tensor_of(a)
    exponential_derivatives.require_matrices(a)
    return a


def _sections(matrices: Matrices, request: Request) -> list[Section]:
    a = _checked(matrices)
    if isinstance(a, LazyTensor):
        a = torch.empty(a.shape, dtype=a.dtype, device=a.device)
    a = a.detach().to(torch.promote_types(a.dtype, torch.float32))
    setting = request.setting(a.device)._replace(precision="accurate")

    def one_pass(*operands: Tensor) -> list[Section]:
        size = a.shape[-1]
        if not a.numel():
            reasons = ["nothing runs: the result is empty"]
        elif reason := obstacle_to_kernel(setting, size, a.dtype, len(operands), request.capability):
            dtype = dtypes.name_of(exponential_matmul.working_dtype(a.dtype, a.device))
            reasons = [
                f"batched matmul in {dtype}, in chunks, with one wait on the device",
                f"not a kernel: {reason}",
            ]
            if setting.backend == "triton":
                return ["backend: triton", "kernels: 1, which combines the powers", *reasons]
        else:
            batches = tuple(leaves.from_tensor(x.reshape(-1, size, size)) for x in operands)
            return [Launch.of([Node("expm", None, batches[0].shape, a.dtype, batches)], setting)]
        return [f"backend: {setting.backend}", "kernels: 0", *reasons]

    if not request.backward:
        return one_pass(a)
    return [FORWARD, *one_pass(a), BACKWARD, *one_pass(a.mH, a.new_empty(a.shape))]


matrix_exp = MatrixExp()
