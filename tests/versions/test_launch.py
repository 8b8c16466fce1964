"""The way from a formula to the CUDA driver, with a stand-in that reads launches as the driver would."""

import contextlib
import ctypes
import functools
import re
import struct
import types

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.runtime import backends
from lazyops._codegen.runtime.cuda import cuda_driver
from lazyops._codegen.runtime.plan import Plan
from lazyops._evaluation.inspection import formula_of

internals = pytest.importorskip("lazyops._codegen.runtime.cuda.triton_internals")

STREAM = 0x5EA
PTX_FORMATS = {"u8": "B", "u16": "h", "u32": "i", "u64": "q", "f32": "f", "f64": "d"}
PRIVATE_CALLS = {
    "torch._C._cuda_getCurrentRawStream": lambda device: STREAM,
    "torch._C._cuda_getDevice": lambda: 0,
    "torch._C._dynamo.guards._empty_strided_cuda": lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype
    ),
}


class Driver:
    def __init__(self):
        self.launches, self.ptx = [], ""

    def __getattr__(self, name):
        return lambda *arguments: 0

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        kinds = [PTX_FORMATS[kind] for kind in re.findall(r"\.param \.(\w+) ", self.ptx)]
        pointers = zip(kinds, parameters._obj, strict=True)
        values = [struct.unpack_from(kind, ctypes.string_at(pointer, 8))[0] for kind, pointer in pointers]
        self.launches.append((config._obj, values))
        return 0


@pytest.fixture
def driver(monkeypatch, empty_cache):
    """The device's memory is the host's."""
    driver, compile_for_cuda, empty_strided = Driver(), internals.compile_for_cuda, torch.empty_strided

    def compile_and_keep(*arguments):
        (kernel,) = compile_for_cuda(*arguments)
        driver.ptx = kernel.asm["ptx"]
        return [kernel]

    monkeypatch.setattr(internals, "compile_for_cuda", compile_and_keep)
    monkeypatch.setattr(cuda_driver, "_driver", lambda: driver)
    monkeypatch.setattr(cuda_driver, "context_of", functools.cache(cuda_driver.Context))
    monkeypatch.setattr(torch, "empty_strided", lambda *a, dtype, device=None: empty_strided(*a, dtype=dtype))
    for path, function in PRIVATE_CALLS.items():
        monkeypatch.setattr(path, function, raising=False)
    for name, answer in {
        "init": None,
        "device": contextlib.nullcontext(),
        "current_device": 0,
        "get_device_capability": (9, 0),
        "get_device_name": "H200",
        "get_device_properties": types.SimpleNamespace(multi_processor_count=132, total_memory=2**36),
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    yield driver
    lazyops.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int16])
def test_the_kernel_gets_its_arguments(driver, dtype):
    x = torch.ones(5000, dtype=dtype)
    backend = backends.backend_for("triton", torch.device("cuda", 0))
    (result,) = Plan(formula_of([(LazyTensor(x) * -77)._node]), backend, False)([x], [-77])
    ((config, values),) = driver.launches
    assert values == [x.data_ptr(), result.data_ptr(), -77, 5000, 0, 0]
    assert f".reqntid {config.block[0]}\n" in driver.ptx and config.grid[0] > 0
    assert (config.stream, config.attribute_count, result.shape, result.dtype) == (STREAM, 0, x.shape, dtype)


@pytest.mark.parametrize("name", ["cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernelEx"])
@pytest.mark.parametrize("is_cached", [True, False])
def test_the_driver_gets_the_memory_that_torch_has_cached(driver, monkeypatch, name, is_cached):
    function, freed, x = getattr(driver, name), [], torch.ones(5000)
    monkeypatch.setattr(driver, name, lambda *arguments: function(*arguments) if any(freed) else 2)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(is_cached))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    backend = backends.backend_for("triton", torch.device("cuda", 0))
    with contextlib.nullcontext() if is_cached else pytest.raises(torch.OutOfMemoryError):
        Plan(formula_of([(LazyTensor(x) * -77)._node]), backend, False)([x], [-77])
    assert (len(freed), len(driver.launches)) == (1, is_cached)


@pytest.mark.gpu
def test_the_private_calls_agree_with_the_public_ones():
    calls, stream = cuda_driver.context_of(0).torch, torch.cuda.Stream(0)
    with torch.cuda.stream(stream):
        assert (calls.current_device(), calls.current_stream(0)) == (0, stream.cuda_stream)
        made = calls.empty_strided((3, 2), (1, 3), torch.int16)
    assert (made.shape, made.stride(), made.dtype, made.device.index) == ((3, 2), (1, 3), torch.int16, 0)
