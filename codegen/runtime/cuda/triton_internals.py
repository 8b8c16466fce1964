"""Every use of Triton's interfaces below `triton.jit`: compiling ahead of a launch, and the interpreter.

Importing this module imports Triton.

It runs the compiler's stages itself, because Triton's own cache key hashes its whole installation.
"""

from __future__ import annotations

import functools
import importlib
import os
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ...emit.module import Function
from ...ir.ops import PRIMITIVES
from .. import python_code
from . import emulation
from .cuda_driver import Binary, mismatches
from .fitting import Usage, registers_and_stack

# The interpreter swaps out `triton.language` while it runs.
_lock = threading.RLock()
# What `cuda_driver` provides of all that Triton's own launcher can: no cluster, attribute or scratch memory.
_PLAIN_LAUNCH = {
    "num_ctas": 1,
    "launch_cooperative_grid": False,
    "launch_pdl": False,
    "global_scratch_size": 0,
    "profile_scratch_size": 0,
}


class Compiled(NamedTuple):
    name: str
    # The "ptx" and the "cubin".
    asm: dict[str, Any]
    metadata: types.SimpleNamespace


def compile_for_cuda(definitions: str, functions: Sequence[Function], capability: int) -> list[Compiled]:
    """The stages of `triton.compile` without its cache. No GPU is needed.

    That cache would be a second copy of ours, and its key takes longer than most kernels do: it is a hash of
    Triton's whole installation.
    """
    with _lock:
        namespace = python_code.load(definitions, python_code.build(definitions))
    kernels = {function: namespace[function.name] for function in functions}
    if not all(isinstance(kernel, triton.JITFunction) for kernel in kernels.values()):
        raise RuntimeError(
            "TRITON_INTERPRET is set, so Triton cannot compile for a GPU. Unset it: lazyops uses the "
            "interpreter by itself for CPU tensors under options(backend='triton')."
        )
    try:
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        cores = threading.Semaphore(os.cpu_count() or 1)
        with _lock:
            # Parsing is Python, and stays in this thread. The passes and ptxas mostly run without the GIL.
            futures = [_in_thread(_parsed(kernel, each, target), cores) for each, kernel in kernels.items()]
        return [future.result() for future in futures]
    except (ImportError, AttributeError, KeyError, TypeError) as error:  # a faulty kernel has its own class
        raise RuntimeError(
            f"lazyops cannot compile with Triton {triton.__version__}: {error!r}. Use another version of "
            "Triton, or options(backend='torch')."
        ) from error


def binary_of(kernel: Compiled, function: Function) -> Binary:
    """What the driver needs, if it is all that the kernel does. Any other launch could corrupt memory."""
    found = vars(kernel.metadata)
    needs = [
        f"needs {key}={found[key]}" for key, plain in _PLAIN_LAUNCH.items() if found.get(key, plain) != plain
    ]
    # Triton ignores an option that it does not know, and the accuracy of a result depends on some of them.
    expected = ("shared", "num_warps", *dict(function.options))
    needs += [f"has no {key}" for key in expected if found.get(key) is None]
    needs = needs or mismatches(kernel.asm["ptx"], function, 32 * found["num_warps"])
    if needs:
        raise RuntimeError(
            f"lazyops cannot launch what Triton {triton.__version__} compiled: the kernel {function.name} "
            f"{' and '.join(needs)}. Use another version of Triton, or options(backend='torch')."
        )
    cubin, columns = kernel.asm["cubin"], found.get("tmem_size") or 0
    usage = Usage(32 * found["num_warps"], found["shared"], columns, *registers_and_stack(cubin))
    return Binary(kernel.name, cubin, usage)


def _in_thread(job: Callable[[], Compiled], cores: threading.Semaphore) -> Future[Compiled]:
    """Or in this one if none can start, as at exit, where a pool would refuse the job."""
    future: Future[Compiled] = Future()

    def run() -> None:
        with cores:
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

    try:
        threading.Thread(target=run).start()
    except RuntimeError:
        run()
    return future


def _parsed(kernel: Any, function: Function, target: Any) -> Callable[[], Compiled]:
    """The rest of the compilation, which shares nothing with that of another kernel."""
    from triton._C.libtriton import ir

    positions = {name: position for position, (name, _) in enumerate(function.types)}
    hints = {(positions[name],): [["tt.divisibility", 16]] for name in function.aligned}
    source = triton.compiler.ASTSource(kernel, dict(function.types), attrs=hints)
    backend = triton.compiler.make_backend(target)
    # The checks for overflow would be built, never asserted, and removed again.
    options = backend.parse_options({"sanitize_overflow": False, **dict(function.options)})
    stages: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
    backend.add_stages(stages, options, source.language)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    hooks = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, hooks, backend.get_module_map(), context)

    def finish() -> Compiled:
        metadata, code, forms = {"target": target, **vars(options)}, module, {}
        for form, stage in stages.items():
            code = forms[form] = stage(code, metadata)
        asm = {form: forms[form] for form in ("ptx", "cubin")}
        return Compiled(metadata["name"], asm, types.SimpleNamespace(**metadata))

    return finish


def interpret(kernel: Any, function: Function, programs: int, *arguments: float) -> None:
    """Run a kernel on CPU addresses, with the argument types that it would be compiled for.

    There is no public route: under TRITON_INTERPRET, all that `_interpreting` adds is missing or wrong.
    """
    try:
        with (
            _lock,
            _interpreting(kernel.fn.__globals__, memory := emulation.Assembly()),
            np.errstate(all="ignore"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "All-NaN slice")
            kinds = (tl.str_to_ty(kind, None) for _, kind in function.types)
            typed = [_scalar(value, kind) for value, kind in zip(arguments, kinds, strict=True)]
            builder = _interpreter().interpreter_builder
            builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                builder.set_grid_idx(program, 0, 0)
                memory.start_program()
                kernel.fn(*typed)
    except (ImportError, AttributeError, TypeError) as error:
        raise RuntimeError(
            f"lazyops cannot run the kernel {function.name} in the interpreter of Triton "
            f"{triton.__version__}: {error}. For CPU tensors, use backend='c' or 'torch'."
        ) from error


@functools.cache
def _interpreter() -> Any:
    return importlib.import_module("triton.runtime.interpreter")


def _tensor(data: np.ndarray, dtype: Any, shape: Sequence[int]) -> Any:
    return tl.tensor(
        _interpreter().TensorHandle(data, dtype), tl.block_type(dtype, list(shape)) if shape else dtype
    )


def _scalar(value: float, dtype: Any) -> Any:
    return _tensor(np.array([value], dtype=_interpreter()._get_np_dtype(dtype)), dtype, ())


@contextmanager
def _interpreting(namespace: dict[str, Any], memory: emulation.Assembly) -> Iterator[None]:
    """Triton's interpreter without TRITON_INTERPRET, which would rule out compiling in this process.

    It also gains what it lacks: libdevice, typed loop counters, bfloat16 rounding and products, extremes
    that drop NaN, a fused `tl.fma`, and a quick `tl.reduce` and `tl.associative_scan`.
    """
    both_languages = types.FunctionType((lambda: None).__code__, {"tl": tl, "core": tl.core})
    interpreter = _interpreter()
    patches = interpreter._patch_lang(both_languages)

    def patch(owner: Any, name: str, value: Any) -> None:
        getattr(owner, name)  # to replace a name that is no longer used would silently change results
        patches.set_attr(owner, name, value)

    try:
        for decorated in (triton.JITFunction, interpreter.InterpretedFunction):
            patch(decorated, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs))
        patch(tl, "range", _range)
        patch(tl, "map_elementwise", lambda function, *blocks: function(*blocks))
        patch(tl, "inline_asm_elementwise", functools.partial(_in_assembly, memory))
        patch(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves)
        patch(interpreter.ScanOps, "generic_scan", _scan_by_doubling)
        builder = interpreter.InterpreterBuilder
        patch(builder, "cast_impl", functools.partialmethod(_cast_with_exact_bfloat16, builder.cast_impl))
        patch(builder, "create_dot", functools.partialmethod(_dot_in_float32, builder.create_dot))
        patch(builder, "binary_op", functools.partialmethod(_with_boolean_comparisons, builder.binary_op))
        patch(builder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax))
        if not hasattr(interpreter._interpreter, "fma_fp32"):
            patch(builder, "create_fma", functools.partialmethod(_fma_in_float64, builder.create_fma))
        patch(builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))
        # These checks are never asserted, and take most of the time.
        unchecked = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
        patch(interpreter.interpreter_builder, "options", unchecked)
        namespace.update(range=_range, libdevice=_Libdevice())
        yield
    finally:
        patches.restore()


def _range(*bounds: Any, **hints: Any) -> Iterator[Any]:
    tensors = [bound for bound in bounds if isinstance(bound, tl.tensor)]
    dtype = tl.int64 if any(bound.dtype == tl.int64 for bound in tensors) else tl.int32
    numbers = (bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds)
    return (_scalar(counter, dtype) for counter in range(*numbers))


def _in_assembly(
    memory: emulation.Assembly, code: str, constraints: str, operands: Sequence[Any], dtype: Any, *rest: Any
) -> Any:
    data = memory.run(code, *(x.handle.data for x in operands)).astype(_interpreter()._get_np_dtype(dtype))
    return _tensor(data, dtype, data.shape if any(x.shape for x in operands) else ())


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


def _scan_by_doubling(scan: Any, states: Sequence[Any]) -> list[Any]:
    shape, axis = states[0].handle.data.shape, scan.axis
    position = np.arange(shape[axis]).reshape([-1 if each == axis else 1 for each in range(len(shape))])
    for distance in (1 << level for level in range(shape[axis].bit_length() - 1)):
        earlier = [_tensor(np.roll(x.handle.data, distance, axis), x.dtype, shape) for x in states]
        merged = scan.combine_fn.fn(*earlier, *states)
        pairs = zip(states, merged if isinstance(merged, tuple) else (merged,), strict=True)
        states = [
            _tensor(np.where(position < distance, old.handle.data, new.handle.data), old.dtype, shape)
            for old, new in pairs
        ]
    return list(states)


def _cast_with_exact_bfloat16(builder: Any, cast: Callable[..., Any], source: Any, target: Any) -> Any:
    if source.dtype.scalar == tl.bfloat16:
        data = (source.data.astype(np.uint32) << 16).view(np.float32)
    elif target.scalar == tl.bfloat16:
        data = torch.tensor(source.data, device="cpu").bfloat16().view(torch.uint16).numpy()
    else:
        return cast(builder, source, target)
    return _interpreter().TensorHandle(data, target.scalar)


def _dot_in_float32(
    builder: Any, dot: Callable[..., Any], left: Any, right: Any, total: Any, *rest: Any
) -> Any:
    """It rounds after every 16 terms. NumPy's order depends on the processor and on the place in the tile."""
    if left.dtype.scalar == tl.float64:
        return dot(builder, left, right, total, *rest)
    a, b = (builder.cast_impl(each, tl.float32).data.astype(np.float64) for each in (left, right))
    sums = total.data
    for start in range(0, a.shape[-1], 16):
        sums = (a[..., start : start + 16] @ b[..., start : start + 16, :] + sums).astype(sums.dtype)
    return _interpreter().TensorHandle(sums, total.dtype.scalar)


def _fma_in_float64(builder: Any, fma: Callable[..., Any], *operands: Any) -> Any:
    """Triton 3.6 rounds the product."""
    if operands[-1].dtype.scalar != tl.float32:
        return fma(builder, *operands)
    x, y, z = (each.data.astype(np.float64) for each in operands)
    total = x * y + z
    share = total - z
    error = (x * y - share) + (z - (total - share))
    # An inexact sum is made odd, so that to round it again is harmless.
    moves = (abs(error) > 0) & (total.view(np.int64) % 2 == 0)
    total = np.where(moves, np.nextafter(total, error * np.inf), total)
    return _interpreter().TensorHandle(total.astype(np.float32), tl.float32)


def _with_boolean_comparisons(builder: Any, binary_op: Callable[..., Any], *operands: Any) -> Any:
    """The interpreter gives a comparison its operands' type, which a later broadcast turns it into."""
    result = binary_op(builder, *operands)
    return _interpreter().TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        primitives = (op for op, row in PRIMITIVES.items() if row.triton == f"libdevice.{name}")
        plain = {"fast_sinf": "sin", "fast_cosf": "cos"}.get(name, name.removesuffix("_rn"))
        function = getattr(torch, next(primitives, name) if plain == name else plain)

        def elementwise(*operands: Any) -> Any:
            data = function(
                *(torch.tensor(operand.handle.data, device="cpu") for operand in operands)
            ).numpy()
            return _tensor(data, operands[0].dtype, data.shape if any(x.shape for x in operands) else ())

        return elementwise
