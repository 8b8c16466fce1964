"""Runs a kernel's function as `fuse` would, and keeps the formula instead of evaluating it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops._compat import torch_internals, torch_modes
from lazyops._errors import ShapeError, unsupported
from lazyops._frontends.fuse import trace
from lazyops._frontends.fuse.deferred import tensors_in
from lazyops._frontends.fuse.outcome import Result
from lazyops._frontends.fuse.values import SIZE_FLOOR, SIZE_RATIO
from lazyops._graph import Shape
from lazyops._graph.elementwise import cast, detached, require_real
from lazyops._graph.shapes import broadcast
from lazyops._tensor import LazyTensor


class Pairs(NamedTuple):
    matrix: LazyTensor
    # Whether it reads the points only when it is evaluated, and so holds for new points in the same memory.
    follows_points: bool


class _KernelTrace(trace.Trace):
    def __init__(self, x1: Tensor, x2: Tensor) -> None:
        # Pure in that it writes to no NumPy array, so a memory map needs no protective copy.
        super().__init__(is_pure=True)
        self.values.rounds_halves = self.values.stores_pairs = False
        self._counts = x1.shape[-2], x2.shape[-2]
        self._has_many_pairs = math.prod(self._counts) > max(SIZE_FLOOR, SIZE_RATIO * sum(self._counts))

    def in_torch(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, *reason: Any) -> Any:
        """Torch would make the pairs out of one operand for each side, though neither is large."""
        with torch_internals.without_torch_functions():
            shapes = [tuple(each.shape) for each in tensors_in((args, kwargs))]
        n, m = self._counts
        for side in (slice(-3, -1), slice(-2, None)):
            if self._has_many_pairs and {(n, 1), (1, m)} <= {shape[side] for shape in shapes}:
                raise unsupported(
                    f"the kernel applies {name.rpartition('.')[2]}, which cannot be fused. To run it in "
                    f"torch on shapes {' and '.join(map(str, shapes))} would store every pair"
                )
        return super().in_torch(name, function, args, kwargs, *reason)


def _shape_of_pairs(x_i: Tensor, y_j: Tensor) -> Shape:
    if torch_modes.has_any_tracer():  # whose sizes may be symbols
        return torch.broadcast_shapes(x_i.shape[:-1], y_j.shape[:-1])
    batch = broadcast("kernel", [tuple(x_i.shape[:-3]), tuple(y_j.shape[:-3])])
    return (*batch, *broadcast("kernel", [tuple(x_i.shape[-3:-1]), tuple(y_j.shape[-3:-1])]))


def require_matrix(result: Any, x_i: Tensor, y_j: Tensor) -> None:
    if not isinstance(result, Tensor | LazyTensor):
        raise TypeError(f"a kernel's function must return a tensor, not {type(result).__name__}")
    if result.shape != (shape := _shape_of_pairs(x_i, y_j)):
        raise ShapeError(
            f"a kernel's function must map shapes {tuple(x_i.shape)} and {tuple(y_j.shape)} to {shape}, but "
            f"gives {tuple(result.shape)}. It should reduce the last axis, as .sum(-1) does."
        )


def pairs_of(fn: Callable[..., Any], x1: Tensor, x2: Tensor, dtype: torch.dtype) -> Pairs:
    if torch.compiler.is_dynamo_compiling():
        pairs: Pairs = torch.compiler.disable(pairs_of)(fn, x1, x2, dtype)
        return pairs
    x_i, y_j = x1.unsqueeze(-2), x2.unsqueeze(-3)
    _shape_of_pairs(x_i, y_j)  # batch axes that do not broadcast are named before the function meets them

    def call(x_i: Tensor, y_j: Tensor) -> Any:
        return fn(*(each if each.dtype is dtype else each.to(dtype) for each in (x_i, y_j)))

    if trace.is_recording():
        result, follows_points = call(x_i, y_j), False
    else:
        recording = _KernelTrace(x1, x2)
        result = recording.record(call, (x_i, y_j), {}).outline
        follows_points = recording.views is not None and not recording.evaluations
    if isinstance(result, Result):
        hides_gradient = torch.is_grad_enabled() and not result.records
        result = LazyTensor._wrap(detached(result.node) if hides_gradient else result.node)
    require_matrix(result, x_i, y_j)
    require_real("a kernel's matrix", LazyTensor(result)._node)
    return Pairs(LazyTensor._wrap(cast(LazyTensor(result)._node, dtype)), follows_points)
