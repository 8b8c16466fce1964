"""Matrix products that read their operands in place: by torch where it does so, or by generated kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor

from lazyops._capture import functions
from lazyops._compat.numpy_inputs import Unshared
from lazyops._compat.torch_dynamo import entry_point
from lazyops._compat.torch_internals import in_autocast, recording_gradients
from lazyops._compat.torch_modes import has_any_tracer
from lazyops._errors import DTypeError, ShapeError
from lazyops._evaluation.inspection import Request, Section, requiring_gradient
from lazyops._frontends.fuse import autocast, trace
from lazyops._frontends.fuse.purity import Transparent
from lazyops._frontends.lazy_calls import traced
from lazyops._frontends.lazy_calls.remembered import Operation
from lazyops._graph import Node, reductions
from lazyops._graph.elementwise import describe
from lazyops._graph.expression import node_of
from lazyops._linalg import blas
from lazyops._tensor import LazyTensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Product(Transparent):
    """A matrix product, with the inspection methods of a fused function."""

    def __init__(self, in_torch: Callable[[Tensor, Tensor], Tensor], doc: str) -> None:
        self._function = in_torch
        self.__name__ = self.__qualname__ = in_torch.__name__
        self.__doc__ = doc
        self._operation = Operation(f"lazyops.linalg.{self.__name__}", self._eagerly)
        functions.OURS[f"lazyops.linalg.{self.__name__}"] = self

    @overload
    def __call__(self, a: Any, b: Any, *, lazy: Literal[False] = False) -> Tensor: ...
    @overload
    def __call__(self, a: Any, b: Any, *, lazy: Literal[True]) -> LazyTensor: ...
    @overload
    def __call__(self, a: Any, b: Any, *, lazy: bool) -> Tensor | LazyTensor: ...
    @entry_point
    def __call__(self, a: Any, b: Any, *, lazy: bool = False) -> Any:
        if has_any_tracer():
            return traced.call(LazyTensor, self._operation, (a, b), {"lazy": lazy})
        return self._eagerly(a, b, lazy=lazy)

    def _eagerly(self, a: Any, b: Any, *, lazy: bool) -> Any:
        if type(a) in _PLAIN_TYPES and type(b) in _PLAIN_TYPES and not lazy:
            try:
                if blas.obstacle(a, b) is None:
                    return self._function(a, b)
            except RuntimeError:
                pass  # the operands are checked below, which gives the better message
        if lazy:
            return self._formula(a, b)
        if trace.is_recording() and isinstance(a, Tensor) and isinstance(b, Tensor):
            self._check(a, b)
            return self._function(a, b)
        a, b = _stored(a), _stored(b)
        return self._function(a, b) if self._obstacle(a, b) is None else self._formula(a, b).materialize()

    def explain(
        self,
        a: Any,
        b: Any,
        *,
        backward: bool = False,
        target: str | None = None,
        capability: int | None = None,
    ) -> str:
        """Whether torch or generated kernels would run and why, and then as `LazyTensor.explain`."""
        request = Request(backward, target, capability)
        route, sections = self._sections(a, b, request)
        return request.explain([route, *(sections or ["kernels: 0"])])

    def source(
        self, a: Any, b: Any, *, backward: bool = False, target: str = "triton", capability: int | None = None
    ) -> str:
        """The generated module that computes the product. The keywords are those of `LazyTensor.source`."""
        request = Request(backward, target, capability)
        route, sections = self._sections(a, b, request)
        return request.source(sections or [route])

    def _sections(self, a: Any, b: Any, request: Request) -> tuple[str, list[Section]]:
        with recording_gradients(request.backward or torch.is_grad_enabled()):
            a, b = _stored(a), _stored(b)
            if request.backward and all(isinstance(x, Tensor) and not x.requires_grad for x in (a, b)):
                a, b = requiring_gradient(a), requiring_gradient(b)  # which may change what torch would copy
            if (obstacle := self._obstacle(a, b, as_on_gpu=bool(request.capability))) is None:
                return f"runs in torch.{self.__name__}, which reads both operands in place", []
            return f"runs in generated kernels: {obstacle}", request.sections([self._formula(a, b)._node])

    def __repr__(self) -> str:
        return f"<lazyops.linalg.{self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__

    def _obstacle(self, a: Any, b: Any, as_on_gpu: bool = False) -> str | None:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return "an operand is a formula"
        obstacle = blas.obstacle(a, b, as_on_gpu) if _is_dense(a) and _is_dense(b) and not a.is_meta else None
        if obstacle is None:
            self._check(a, b)
        return obstacle

    def _check(self, a: Tensor, b: Tensor) -> None:
        """Raise what the formula would, also for sparse operands."""
        if not (a.is_nested or b.is_nested):
            self._formula(_stand_in(a), _stand_in(b))

    def _formula(self, a: Any, b: Any) -> LazyTensor:
        operands = LazyTensor(a), LazyTensor(b)
        left, right = map(node_of, autocast.converted("matmul", operands) if in_autocast() else operands)
        is_batch = len(left.shape) == len(right.shape) == 3 and left.shape[0] == right.shape[0]
        if self._function is torch.bmm and not is_batch:
            raise ShapeError(
                f"bmm: it needs two 3-D operands of one batch size, "
                f"but got shapes {left.shape} and {right.shape}"
            )
        if left.dtype is not right.dtype or left.dtype is torch.bool:
            raise DTypeError(
                f"{self.__name__}: operands need one numeric dtype, but got {describe([left, right])}"
            )
        return LazyTensor._wrap(reductions.matmul(left, right))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _stand_in(tensor: Tensor) -> LazyTensor:
    return LazyTensor._wrap(Node("input", None, tuple(tensor.shape), tensor.dtype, (), tensor.device, tensor))


def _stored(operand: Any) -> Tensor | LazyTensor:
    """As a tensor, if it is no more than one."""
    if isinstance(operand, Tensor):
        return operand
    node = node_of(operand)
    if node.kind != "input":
        return LazyTensor._wrap(node)
    tensor: Tensor = node.data.read() if isinstance(node.data, Unshared) else node.data
    return tensor


matmul = Product(
    torch.matmul,
    """`torch.matmul`, with no copy of a strided or broadcast operand.

    >>> lazyops.linalg.matmul(torch.arange(5.0).unfold(0, 3, 1), torch.ones(3))
    tensor([3., 6., 9.])

    It takes tensors, NumPy arrays and LazyTensors, and returns a tensor, or with `lazy=True` a LazyTensor.
    Inside a fused function it is part of the formula. `matmul.explain(a, b)` says whether torch or generated
    kernels run, and why. Sparse tensors always go to torch. So does any other product, unless:

    - neither stride of a matrix is 1, or its rows overlap, as in `x[::2, ::2]` or `s.unfold(0, 100, 1)`;
    - the batch axes have no single stride after broadcasting, as in `(B, 1, N, K) @ (1, C, K, M)`;
    - a matrix needs a gradient, and the other operand's batch cannot join its rows;
    - an operand repeats its elements, and needs a gradient or is converted by autocast;
    - torch is set to round float32 operands to TF32 or bfloat16, and `precision` is not "fast";
    - the operands are integers on a GPU, or halves on a CPU that are not dense;
    - an operand is a formula.

    The kernels never store a broadcast or overlapping operand at its whole shape, and the gradient of lazy
    windows goes straight to the tensor under them. A large product may pack an operand's own elements, and
    keep a float32 copy of the result. Where torch's copy is affordable, `torch.matmul` is often quicker.
    """,
)
bmm = Product(torch.bmm, """As `matmul`, for shapes (B, N, L) and (B, L, M).""")
