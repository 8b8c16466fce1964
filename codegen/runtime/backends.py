"""The ways to run a program. Each schedules it, prints it, and turns the text into something to call."""

from __future__ import annotations

import functools
import marshal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import pipeline
from ..emit import explanation, in_torch
from ..emit.c import c_module
from ..emit.module import Call, Function, Module
from ..emit.torch import torch_module
from ..emit.triton import triton_module
from ..ir import Buffer, Param, Size
from ..ir.formula import Formula
from ..ir.overrides import NO_OVERRIDES, Overrides
from ..ir.sizes import dense_strides
from ..library import c_exponential
from ..pipeline import Generated
from ..schedule import architectures, config, costs
from ..schedule.config import Picks
from ..schedule.gpu import exponential
from ..schedule.planner import Target
from . import python_code
from .cache.kernels import KernelCache, kernel_cache
from .cpu import c_compiler, c_threads
from .cuda import cuda_driver, fitting, triton_toolchain
from .stages import Place

# It takes all of a call's tensors and numbers, and picks its own by their slots.
Launch = Callable[[Sequence[torch.Tensor], Sequence[float]], None]
# A formula's module with some picks.
Generate = Callable[[Picks], Generated]
Places = Mapping[Buffer, Place]
Binaries = Mapping[Function, cuda_driver.Binary]

BACKENDS = tuple(pipeline.PASSES)


@dataclass(frozen=True)
class OtherCard:
    """An override that takes the place of the device's record. Without a GPU, that is an H200's."""

    architecture: architectures.Architecture | None = None


def _in_turn(
    functions: Sequence[Callable[..., Any]],
    calls: Sequence[Call],
    places: Places,
    buffer_at: Callable[[torch.Tensor, int], Any] = lambda tensor, offset: tensor,
) -> Launch:
    """Call Python functions. Their arguments are buffers, then numbers, then sizes."""
    steps = [
        (
            function,
            [places[value] for value in call.arguments.values() if isinstance(value, Buffer)],
            [value.slot for value in call.arguments.values() if isinstance(value, Param)],
            [value.value for value in call.arguments.values() if isinstance(value, Size)],
        )
        for function, call in zip(functions, calls, strict=True)
    ]

    def launch(tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        for function, buffers, numbers, sizes in steps:
            memory = [buffer_at(tensors[slot], offset) for slot, offset in buffers]
            function(*memory, *[scalars[slot] for slot in numbers], *sizes)

    return launch


class Backend(ABC):
    # Whether its kernels need only the address of a buffer.
    takes_addresses = False

    def __init__(self, device: torch.device, target: Target, description: str, tunes: bool = False) -> None:
        self.device, self.target, self.description, self.tunes = device, target, description, tunes

    def generator(self, formula: Formula) -> Generate:
        """The module without picks is made once, for both the tuner's key and the first plan."""
        usual = pipeline.generate(formula, self.target)
        return lambda picks: pipeline.generate(formula, self.target, picks) if picks else usual

    def generate(self, formula: Formula) -> Module:
        generate = self.generator(formula)
        return generate(self.winners(generate) or {}).module

    def winners(self, generate: Generate) -> Picks | None:
        """What the tuner has found, here or in another process. None if it has yet to look."""
        return kernel_cache.find(self.tuning_key(generate), config.decoded) if self.tunes else {}

    def tuning_key(self, generate: Generate) -> str:
        """Lengths within a power of two share their winners."""
        module = generate({}).module
        lengths = [
            [n.bit_length() for n in x.shape] for x in (*module.program.inputs, *module.program.outputs)
        ]
        card = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else ""
        return f"tuned {card} {self.toolchain()} {lengths}\n{module.functions}\n{module.definitions}"

    def seconds(self, module: Module, is_local: bool = False) -> float:
        """The estimated time of a repeated call."""
        return costs.of_call(module.program.kernels, is_local=is_local)

    def explain(self, formula: Formula, checks: int) -> str:
        module = self.generate(formula)
        return explanation.explain(module, self.description, checks, functools.partial(self.seconds, module))

    def obstacle_to_exponential(self, size: int, dtype: torch.dtype, operands: int) -> str | None:
        """Why no kernel takes such matrices. The derivative has two operands."""
        return "the torch backend has none"

    @abstractmethod
    def source(self, module: Module) -> str: ...

    @abstractmethod
    def bind(self, loaded: Any, calls: Sequence[Call], places: Places) -> Launch: ...

    def launcher(self, loaded: Any, calls: Sequence[Call], places: Places) -> Launch:
        """For one step that is left to torch, or for any number of kernels."""
        kernel = calls[0].kernel
        if not kernel.task.is_left_to_torch:
            return self.bind(loaded, calls, places)
        source = in_torch.source(kernel)
        return _in_turn([python_code.load(source, python_code.build(source))[kernel.name]], calls, places)

    def context(self) -> cuda_driver.Context | None:
        """What must be current while its allocators and launchers are called."""
        return None

    def empty_strided(self) -> Callable[..., torch.Tensor]:
        """It takes a shape, strides and a dtype."""
        return lambda shape, strides, dtype: torch.empty_strided(
            shape, strides, dtype=dtype, device=self.device
        )

    def allocator(self, buffer: Buffer) -> Callable[[], torch.Tensor]:
        shape = tuple(map(int, buffer.shape))
        return functools.partial(self.empty_strided(), shape, dense_strides(shape), buffer.dtype)

    def toolchain(self) -> str:
        """What a built module depends on, beside its own text and types."""
        return f"{type(self).__name__} {sys.version}"

    def build(self, module: Module) -> bytes:
        return python_code.build(module.definitions)

    def load(self, module: Module, built: bytes) -> Any:
        return python_code.load(module.definitions, built)

    def cached(self, module: Module, cache: KernelCache) -> Any:
        return cache.get(
            f"{self.toolchain()}\n{module.functions}\n{module.definitions}",
            build=lambda: self.build(module),
            load=lambda built: self.load(module, built),
        )

    def compiled(self, generate: Generate, cache: KernelCache, picks: Picks) -> tuple[Generated, Any]:
        generated = generate(picks)
        return generated, self.cached(generated.module, cache)


class BlockedTorch(Backend):
    def source(self, module: Module) -> str:
        return torch_module.source(module)

    def bind(self, loaded: Any, calls: Sequence[Call], places: Places) -> Launch:
        return _in_turn([loaded[call.function.name] for call in calls], calls, places)


class CompiledC(Backend):
    takes_addresses = True

    @functools.cached_property
    def _compiler(self) -> c_compiler.Compiler:
        if isinstance(found := c_compiler.find(), str):
            raise c_compiler.CompilerError(found)
        return found

    def source(self, module: Module) -> str:
        return c_module.source(module)

    def obstacle_to_exponential(self, size: int, dtype: torch.dtype, operands: int) -> str | None:
        if dtype.is_complex:
            return "kernels take no complex numbers"
        return None if size <= c_exponential.MAX_SIZE else "BLAS is quicker at this size"

    def seconds(self, module: Module, is_local: bool = False) -> float:
        return costs.of_call(module.program.kernels, torch.get_num_threads(), is_local)

    def toolchain(self) -> str:
        return self._compiler.identity

    def build(self, module: Module) -> bytes:
        return self._compiler.build(module.definitions)

    def load(self, module: Module, built: bytes) -> Any:
        return c_compiler.Library(built)

    def bind(self, loaded: Any, calls: Sequence[Call], places: Places) -> Launch:
        return c_threads.launcher(self._compiler.runtime, loaded, calls, places)

    def empty_strided(self) -> Callable[..., torch.Tensor]:
        return c_threads.empty_strided


class InterpretedTriton(Backend):
    takes_addresses = True

    def obstacle_to_exponential(self, size: int, dtype: torch.dtype, operands: int) -> str | None:
        return exponential.obstacle(size, dtype, operands, self.target.architecture)

    def source(self, module: Module) -> str:
        return triton_module.source(module)

    def bind(self, loaded: Any, calls: Sequence[Call], places: Places) -> Launch:
        from .cuda.triton_internals import interpret

        kernels = [
            functools.partial(interpret, loaded[call.function.name], call.function, call.kernel.programs)
            for call in calls
        ]
        return _in_turn(kernels, calls, places, lambda tensor, offset: tensor.data_ptr() + offset)


class CompiledTriton(InterpretedTriton):
    def toolchain(self) -> str:
        return f"cubin and usage {triton_toolchain.identity(self.target.architecture.capability)}"

    def build(self, module: Module) -> bytes:
        if obstacle := triton_toolchain.obstacle(self.device):
            raise RuntimeError(f"the triton backend cannot run: {obstacle}. Use backend='torch'.")
        from .cuda.triton_internals import binary_of, compile_for_cuda

        kernels = compile_for_cuda(module.definitions, module.functions, self.target.architecture.capability)
        binaries = map(binary_of, kernels, module.functions)
        return marshal.dumps([(each.name, each.cubin, tuple(each.usage)) for each in binaries])

    def load(self, module: Module, built: bytes) -> Binaries:
        entries = zip(module.functions, marshal.loads(built), strict=True)
        return {
            function: cuda_driver.Binary(name, cubin, fitting.Usage(*usage))
            for function, (name, cubin, usage) in entries
        }

    def compiled(self, generate: Generate, cache: KernelCache, picks: Picks) -> tuple[Generated, Binaries]:
        return fitting.fitted(
            lambda smaller: generate({**picks, **smaller}),
            lambda module: self.cached(module, cache),
            lambda binaries, function: binaries[function].usage,
            self.target.architecture,
        )

    def bind(self, loaded: Binaries, calls: Sequence[Call], places: Places) -> Launch:
        kernels = [loaded[call.function].on(self.device.index) for call in calls]
        return cuda_driver.launcher(kernels, calls, places, self.device.index)

    def context(self) -> cuda_driver.Context:
        return cuda_driver.context_of(self.device.index)

    def empty_strided(self) -> Callable[..., torch.Tensor]:
        return self.context().torch.empty_strided


def _card(device: torch.device) -> architectures.Architecture:
    card = torch.cuda.get_device_properties(device)
    typical = architectures.of(triton_toolchain.capability_of(device))
    # ROCm's torch lacks it, and may still be asked for the source.
    shared_bytes = getattr(card, "shared_memory_per_block_optin", typical.shared_bytes)
    return replace(typical, processors=card.multi_processor_count, shared_bytes=shared_bytes)


def backend_for(
    name: str,
    device: torch.device,
    precision: str = "accurate",
    capability: int | None = None,
    tune: bool = False,
    overrides: Overrides = NO_OVERRIDES,
) -> Backend:
    """With a capability, Triton's kernels are scheduled as for a typical card of that generation."""
    vector_bytes = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32
    target = Target(name, device.type, architectures.HOPPER, vector_bytes, precision == "fast", overrides)
    if device.type == "cuda":
        target = replace(target, memory_bytes=torch.cuda.get_device_properties(device).total_memory)
    if name == "torch":
        return BlockedTorch(device, target, f"torch, in blocks on {device}")
    if name == "c":
        return CompiledC(device, target, f"c, on up to {torch.get_num_threads()} threads", tune)
    target, other = replace(target, device_type="cuda"), overrides.of(OtherCard).architecture
    if capability is not None:
        target = replace(target, architecture=architectures.of(capability))
        return InterpretedTriton(device, target, f"triton, for compute capability {capability / 10}")
    if device.type != "cuda":
        target = replace(target, architecture=other or target.architecture)
        return InterpretedTriton(device, target, "triton, in its interpreter on the CPU")
    description = f"triton, compiled for {torch.cuda.get_device_name(device)} ({device})"
    return CompiledTriton(device, replace(target, architecture=other or _card(device)), description, tune)
