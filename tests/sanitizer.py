"""Memory checks that need no GPU.

In Triton's interpreter, each access must lie inside one buffer of its kernel, and a size that is declared a
multiple of 16 must be one. On every backend, new memory starts as NaN or -1, so that a kernel cannot get by
on reading what nothing wrote.
"""

import importlib
import itertools
import math
import threading

import numpy as np
import pytest

from lazyops._codegen.ir import Size, sizes
from lazyops._codegen.runtime import backends, stages
from lazyops._codegen.runtime.cuda import triton_toolchain

# The interpreter's methods, with the positions of their pointers and their mask.
ACCESSES = {"create_masked_load": (1, 2), "create_masked_store": (1, 3), "create_atomic_rmw": (2, 4)}


def install(monkeypatch, most_accesses=math.inf):
    """For the plans that are made from now on. A test that takes more accesses is skipped, as too slow."""
    allocator = backends.Backend.allocator

    def poisoning(backend, buffer):
        allocate = allocator(backend, buffer)
        return lambda: _poisoned(allocate())

    monkeypatch.setattr(backends.Backend, "allocator", poisoning)
    if triton_toolchain.is_installed():
        _check_accesses(monkeypatch, most_accesses)


def _poisoned(tensor):
    tensor.untyped_storage().fill_(255)
    return tensor


def _extent(buffer, address):
    elements = sizes.span(list(map(int, buffer.shape)), list(map(int, buffer.strides)))
    return address, address + elements * buffer.dtype.itemsize


def _check_accesses(monkeypatch, most_accesses):
    builder = importlib.import_module("triton.runtime.interpreter").InterpreterBuilder
    in_turn, accesses, running = backends._in_turn, itertools.count(), threading.local()

    def with_extents(function, call):
        buffers = stages.buffers_of(call)
        # The length of a `nonzero` is known only when it is allocated.
        results = call.kernel.task.writes() if call.kernel.count else ()

        def run(*arguments):
            running.extents = [
                (at, at + running.sizes[at]) if buffer in results else _extent(buffer, at)
                for buffer, at in zip(buffers, arguments, strict=False)
                if type(at) is int
            ]
            try:
                function(*arguments)
            finally:
                running.extents = None

        return run

    def wrapping(functions, calls, *rest):
        for call in calls:
            declared = (call.arguments[name] for name in call.function.aligned)
            assert all(x.value % 16 == 0 for x in declared if isinstance(x, Size)), "a size is misaligned"
        launch = in_turn(list(map(with_extents, functions, calls)), calls, *rest)

        def noting_sizes(tensors, scalars):
            running.sizes = {x.data_ptr(): x.nbytes for x in tensors if x is not None}
            launch(tensors, scalars)

        return noting_sizes

    def checked(access, pointers_at, mask_at):
        def run(*arguments):
            if next(accesses) > most_accesses:
                pytest.skip("is too long for Triton's interpreter")
            pointers, mask = np.broadcast_arrays(arguments[pointers_at].data, arguments[mask_at].data)
            extents, addresses = getattr(running, "extents", None), pointers[mask.astype(bool)]
            if extents and addresses.size:
                low, high = int(addresses.min()), int(addresses.max())
                assert any(start <= low and high < stop for start, stop in extents), "access out of bounds"
            return access(*arguments)

        return run

    monkeypatch.setattr(backends, "_in_turn", wrapping)
    for name, positions in ACCESSES.items():
        monkeypatch.setattr(builder, name, checked(getattr(builder, name), *positions))
