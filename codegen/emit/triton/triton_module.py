"""A program as a Triton module, with the types and hints that each kernel is compiled for."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ... import ir
from ...analysis.access import loads_in, strides_of
from ...ir import Buffer, Load, Size
from ...ir.formula import SHORT_AXIS
from ...ir.kernels import GpuKernel
from ...ir.program import Program
from ...library.triton_exponential import ExponentialWriter
from ...library.triton_selection import SelectionWriter
from .. import sorting
from ..module import Call, Definitions, Function, Module, docstring, full_source
from ..writer import Argument, address_terms
from .kernel import KernelWriter
from .matrix import MatrixWriter
from .tiles import TileWriter
from .triton_ops import type_name

SIGNATURE_TYPES = {
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_WRITERS: dict[str, Callable[[GpuKernel, Definitions], TileWriter]] = {
    "select": SelectionWriter,
    "judge": SelectionWriter,
    "matrix": MatrixWriter,
    "expm": ExponentialWriter,
}


def emit(program: Program) -> Module:
    definitions = Definitions(decorator="@triton.jit\n")
    calls = tuple(_call(kernel, definitions) for kernel in program.kernels)
    imports = "import torch\nimport triton\nimport triton.language as tl"
    if any("libdevice." in block for block in definitions.blocks):
        imports += "\nfrom triton.language.extra import libdevice"
    return Module(program, definitions.source(imports), calls)


def source(module: Module) -> str:
    def callee(call: Call) -> str:
        return call.function.name + ("" if call.kernel.task.sorts else f"[({call.kernel.programs},)]")

    return full_source(module, callee)


def _call(kernel: GpuKernel, definitions: Definitions) -> Call:
    if kernel.task.sorts:
        return sorting.call(kernel, definitions)
    writer = _WRITERS.get(kernel.name, KernelWriter)(kernel, definitions)
    writer.write()
    arguments = writer.signature()
    parameters = [name + _annotation(value) for name, value in arguments.items()]
    aligned = _aligned(kernel) | {
        v for v in arguments.values() if isinstance(v, Size) and v.role in ("chunk", "padded_width")
    }
    function = Function(
        name=definitions.add(kernel.name, parameters, [*docstring(kernel.summary), *writer.lines]),
        types=tuple(
            (k, "*" * isinstance(v, Buffer) + SIGNATURE_TYPES[v.dtype]) for k, v in arguments.items()
        ),
        aligned=tuple(name for name, value in arguments.items() if value in aligned),
        options=(
            ("num_warps", kernel.warps),
            ("enable_fp_fusion", kernel.fuses),
            ("enable_reflect_ftz", kernel.flush_denormals),
            # Unlike the hint on a loop, this pipelines only what the tensor cores read.
            *[("num_stages", kernel.stages)] * (kernel.name == "matrix"),
            *[("maxnreg", kernel.registers)] * bool(kernel.registers),
        ),
    )
    return Call(function, kernel, arguments)


def _annotation(value: Argument) -> str:
    """Triton takes a Python number for 32 bits wide unless told otherwise."""
    plain = isinstance(value, Buffer) or value.dtype in (torch.float32, torch.int32)
    return "" if plain else f": {type_name(value.dtype)}"


def _aligned(kernel: GpuKernel) -> set[Argument]:
    """The arguments to declare as multiples of 16, which is what lets Triton vectorise an access.

    Packed operands always are. The others are declared all together or not at all, to keep the variants few.
    """
    always: set[Argument] = set()
    wanted: set[Buffer | Size] = set()
    nodes = kernel.task.nodes()
    for access in loads_in(nodes):
        strides = strides_of(access)
        contiguous = [each for each in kernel.blocks if strides.get(each) == 1 and each.extent > SHORT_AXIS]
        if (access.buffer.padded or access.buffer.fields) and access not in kernel.task.targets:
            always |= _address_parts(access)
        elif contiguous:
            wanted |= _address_parts(access) | set(map(ir.length, contiguous))
    if kernel.vectorises and all(
        each.aligned if isinstance(each, Buffer) else each.value % 16 == 0 for each in wanted
    ):
        always |= wanted
    return always


def _address_parts(access: Load) -> set[Buffer | Size]:
    """The pointer, strides and offsets of an access."""
    terms = ir.walk(address_terms(access), lambda n: n.args if getattr(n, "op", "") in ("add", "mul") else ())
    return {access.buffer, *(node for node in terms if isinstance(node, Size))}
