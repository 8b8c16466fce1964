"""Every use of Triton's interfaces below `triton.jit`: compiling ahead of a launch, and the interpreter.

Importing this module imports Triton.
"""

from __future__ import annotations

import tempfile
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import interpreter

from codegen.emit.module import Function
from codegen.runtime import python_code

# The interpreter swaps out `triton.language` while it runs, and compiling redirects Triton's cache.
_lock = threading.RLock()


def compile_for_cuda(definitions: str, functions: Sequence[Function], capability: int) -> list[Any]:
    """Triton's compiled kernels. No GPU is needed."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError(
            "TRITON_INTERPRET is set, so Triton cannot compile for a GPU. Unset it: lazyops uses the "
            "interpreter by itself for CPU tensors under options(backend='triton')."
        )
    # Triton's own cache would be a second copy of ours, and one that a damaged file breaks.
    with _lock, tempfile.TemporaryDirectory() as scratch, triton.knobs.cache.scope():
        triton.knobs.cache.dir = scratch
        namespace = python_code.load(definitions, python_code.build(definitions))
        return [_compile(namespace[function.name], function, capability) for function in functions]


def _compile(kernel: Any, function: Function, capability: int) -> Any:
    positions = {name: position for position, (name, _) in enumerate(function.types)}
    hints = {(positions[name],): [["tt.divisibility", 16]] for name in function.aligned}
    source = ASTSource(kernel, dict(function.types), attrs=hints)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=dict(function.options))


def interpret(kernel: Any, function: Function, programs: int, arguments: Sequence[Any]) -> None:
    """Run a kernel on CPU tensors, with the argument types that it would be compiled for."""
    builder = interpreter.interpreter_builder
    with _lock, _interpreting(kernel.fn.__globals__), np.errstate(all="ignore"):
        typed = [_argument(value, kind) for value, (_, kind) in zip(arguments, function.types, strict=True)]
        builder.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            builder.set_grid_idx(program, 0, 0)
            kernel.fn(*typed)


def _tensor(data: np.ndarray, dtype: Any, shape: Sequence[int]) -> Any:
    return tl.tensor(
        interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(shape)) if shape else dtype
    )


def _scalar(value: float, dtype: Any) -> Any:
    return _tensor(np.array([value], dtype=interpreter._get_np_dtype(dtype)), dtype, ())


def _argument(value: Any, kind: str) -> Any:
    return _scalar(value.data_ptr() if kind.startswith("*") else value, tl.str_to_ty(kind, None))


@contextmanager
def _interpreting(namespace: dict[str, Any]) -> Iterator[None]:
    """Triton's interpreter without TRITON_INTERPRET, which would rule out compiling in this process.

    It also gains what it lacks: libdevice, typed loop counters, bfloat16 rounding and products, a
    `tl.minimum` that drops NaN and a quick `tl.reduce`.
    """
    both_languages = types.FunctionType((lambda: None).__code__, {"tl": tl, "core": tl.core})
    patches = interpreter._patch_lang(both_languages)
    try:
        for decorated in (triton.JITFunction, interpreter.InterpretedFunction):
            patches.set_attr(decorated, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs))
        patches.set_attr(tl, "range", _range)
        patches.set_attr(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves)
        builder = interpreter.InterpreterBuilder
        patches.set_attr(builder, "cast_impl", _with_exact_bfloat16(builder.cast_impl))
        patches.set_attr(builder, "create_dot", _with_float32_operands(builder.create_dot))
        patches.set_attr(builder, "binary_op", _with_boolean_comparisons(builder.binary_op))
        patches.set_attr(builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))
        # These checks are never asserted, and take most of the time.
        unchecked = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
        patches.set_attr(interpreter.interpreter_builder, "options", unchecked)
        namespace.update(range=_range, libdevice=_Libdevice())
        yield
    finally:
        patches.restore()


def _range(*bounds: Any, **hints: Any) -> Iterator[Any]:
    tensors = [bound for bound in bounds if isinstance(bound, tl.tensor)]
    dtype = tl.int64 if any(bound.dtype == tl.int64 for bound in tensors) else tl.int32
    numbers = (bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds)
    return (_scalar(counter, dtype) for counter in range(*numbers))


def _reduce_by_halves(reduction: Any, states: Sequence[Any]) -> list[Any]:
    axis = reduction.axis
    while states[0].handle.data.shape[axis] > 1:
        halves = [(np.split(state.handle.data, 2, axis), state.dtype) for state in states]
        sides = [_tensor(pair[side], dtype, pair[side].shape) for side in (0, 1) for pair, dtype in halves]
        merged = reduction.combine_fn.fn(*sides)
        states = merged if isinstance(merged, tuple) else (merged,)
    if reduction.keep_dims:
        return list(states)
    return [reduction.to_tensor(state.handle.data.squeeze(axis), state.dtype) for state in states]


def _with_exact_bfloat16(cast: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any, Any], Any]:
    def exact(builder: Any, source: Any, target: Any) -> Any:
        if source.dtype.scalar == tl.bfloat16:
            data = (source.data.astype(np.uint32) << 16).view(np.float32)
        elif target.scalar == tl.bfloat16:
            data = torch.tensor(source.data, device="cpu").bfloat16().view(torch.uint16).numpy()
        else:
            return cast(builder, source, target)
        return interpreter.TensorHandle(data, target.scalar)

    return exact


def _with_float32_operands(dot: Callable[..., Any]) -> Callable[..., Any]:
    def widened(builder: Any, left: Any, right: Any, *rest: Any) -> Any:
        return dot(builder, *(builder.cast_impl(each, tl.float32) for each in (left, right)), *rest)

    return widened


def _with_boolean_comparisons(binary_op: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter gives a comparison its operands' type, which a later broadcast turns it into."""

    def typed(*args: Any) -> Any:
        result = binary_op(*args)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    return typed


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(torch, "round" if name == "rint" else name.removesuffix("_rn"))

        def elementwise(*operands: Any) -> Any:
            data = function(
                *(torch.tensor(operand.handle.data, device="cpu") for operand in operands)
            ).numpy()
            return _tensor(data, operands[0].dtype, data.shape if any(x.shape for x in operands) else ())

        return elementwise
