"""The ways to run a program. Each schedules it, prints it, and turns the text into something to call."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import marshal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from codegen.emit import sorting, torch_module, triton_module
from codegen.emit.module import Call, Module
from codegen.formula import Formula
from codegen.ir import Size
from codegen.lowering import lower
from codegen.runtime import cuda_driver, python_code
from codegen.schedule import blocked, gpu
from codegen.schedule.choice import Resources

Launch = Callable[[Sequence[torch.Tensor], Sequence[float]], None]

NAMES = ("triton", "torch")
# Without a GPU, kernels are scheduled as for an H100 or H200.
DEFAULT_PROCESSORS = 132
DEFAULT_CAPABILITY = 90


@functools.cache
def triton_is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _triton_version() -> str:
    """From the metadata where possible, since a warm cache needs no import of Triton."""
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return str(importlib.import_module("triton").__version__)


def _sizes(call: Call) -> list[int]:
    return [value.value for value in call.arguments.values() if isinstance(value, Size)]


class Backend(ABC):
    def __init__(self, device: torch.device, precision: str) -> None:
        self.device, self.precision = device, precision

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def generate(self, formula: Formula) -> Module: ...

    @abstractmethod
    def source(self, module: Module) -> str: ...

    @abstractmethod
    def bind(self, loaded: Any, call: Call) -> Launch: ...

    def launcher(self, loaded: Any, call: Call) -> Launch:
        if not call.kernel.task.sorts:
            return self.bind(loaded, call)
        source = sorting.source(call.kernel)
        sort = python_code.load(source, python_code.build(source))[call.kernel.name]
        return lambda tensors, numbers: sort(*tensors)

    def toolchain(self) -> str:
        """What a built module depends on, beside its own text and types."""
        return f"{type(self).__name__} {sys.version}"

    def build(self, module: Module) -> bytes:
        return python_code.build(module.definitions)

    def load(self, module: Module, built: bytes) -> Any:
        return python_code.load(module.definitions, built)


class BlockedTorch(Backend):
    @property
    def description(self) -> str:
        return f"torch, in blocks on {self.device}"

    def generate(self, formula: Formula) -> Module:
        return torch_module.emit(blocked.schedule(lower(formula), self.device.type))

    def source(self, module: Module) -> str:
        return torch_module.source(module)

    def bind(self, loaded: Any, call: Call) -> Launch:
        function, sizes = loaded[call.function.name], _sizes(call)
        return lambda tensors, numbers: function(*tensors, *numbers, *sizes)


class InterpretedTriton(Backend):
    @property
    def description(self) -> str:
        return "triton, in its interpreter on the CPU"

    def processors(self) -> int:
        return DEFAULT_PROCESSORS

    def capability(self) -> int:
        return DEFAULT_CAPABILITY

    def generate(self, formula: Formula) -> Module:
        data_bytes = formula.input_bytes + formula.output_bytes
        resources = Resources(self.processors(), self.capability(), data_bytes, self.precision == "fast")
        return triton_module.emit(gpu.schedule(lower(formula), resources))

    def source(self, module: Module) -> str:
        return triton_module.source(module)

    def bind(self, loaded: Any, call: Call) -> Launch:
        from codegen.runtime.triton_internals import interpret

        run = functools.partial(interpret, loaded[call.function.name], call.function, call.kernel.programs)
        sizes = _sizes(call)
        return lambda tensors, numbers: run([*tensors, *numbers, *sizes])


class CompiledTriton(InterpretedTriton):
    @property
    def description(self) -> str:
        return f"triton, compiled for {torch.cuda.get_device_name(self.device)} ({self.device})"

    def processors(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).multi_processor_count)

    def capability(self) -> int:
        major, minor = torch.cuda.get_device_capability(self.device)
        return 10 * major + minor

    def toolchain(self) -> str:
        return f"cubin sm_{self.capability()} triton {_triton_version()}"

    def build(self, module: Module) -> bytes:
        from codegen.runtime.triton_internals import compile_for_cuda

        kernels = compile_for_cuda(module.definitions, module.functions, self.capability())
        assert not any(k.metadata.global_scratch_size or k.metadata.profile_scratch_size for k in kernels)
        return marshal.dumps(
            [(k.name, k.asm["cubin"], 32 * k.metadata.num_warps, k.metadata.shared) for k in kernels]
        )

    def load(self, module: Module, built: bytes) -> Any:
        binaries = dict(
            zip(module.functions, map(cuda_driver.Binary._make, marshal.loads(built)), strict=True)
        )
        # Devices of one kind share an entry, and each loads it when it first needs it.
        return functools.cache(lambda function, device: cuda_driver.LoadedKernel(binaries[function], device))

    def bind(self, loaded: Any, call: Call) -> Launch:
        kernel: cuda_driver.LoadedKernel = loaded(call.function, self.device.index)
        return kernel.launcher(call.kernel.programs, [kind for _, kind in call.function.types], _sizes(call))


def backend_for(name: str, device: torch.device, precision: str = "accurate") -> Backend:
    if name == "torch":
        return BlockedTorch(device, precision)
    return (CompiledTriton if device.type == "cuda" else InterpretedTriton)(device, precision)
