"""A program as a Triton module, with the types and hints that each kernel is compiled for."""

from __future__ import annotations

import torch

from ...analysis.identities import negated
from ...ir import Buffer
from ...ir.kernels import (
    AttentionKernel,
    BinningKernel,
    DotKernel,
    GpuKernel,
    MatrixKernel,
    RankingKernel,
    SearchKernel,
)
from ...ir.program import Program
from ...library.source import Definitions, docstring
from .. import in_torch
from ..module import Call, Function, Module, full_source
from ..writer import Argument
from .attention import AttentionWriter
from .binning import BinningWriter
from .dot import DotWriter
from .kernel import KernelWriter
from .local import MergeWriter, RowOrderWriter, TraversalWriter
from .matrix import MatrixWriter
from .ranking import RankingWriter
from .search import SearchWriter
from .templates import ExponentialWriter, SelectionWriter
from .tiles import TileWriter
from .triton_ops import type_name

_SIGNATURE_TYPES = {torch.bool: "u1", torch.bfloat16: "bf16"}
_TEMPLATES: dict[str, type[TileWriter]] = {
    "select": SelectionWriter,
    "judge": SelectionWriter,
    "expm": ExponentialWriter,
    "order": MergeWriter,
    "order_rows": RowOrderWriter,
}
_ON_TENSOR_CORES: dict[type, type[TileWriter]] = {
    MatrixKernel: MatrixWriter,
    SearchKernel: SearchWriter,
    DotKernel: DotWriter,
    AttentionKernel: AttentionWriter,
}
_OTHERS: dict[type, type[TileWriter]] = {RankingKernel: RankingWriter, BinningKernel: BinningWriter}


def emit(program: Program) -> Module:
    definitions = Definitions(decorator="@triton.jit\n")
    calls = tuple(_call(kernel, definitions) for kernel in program.kernels)
    imports = "import torch\nimport triton\nimport triton.language as tl"
    if any("libdevice." in block for block in definitions.blocks):
        imports += "\nfrom triton.language.extra import libdevice"
    return Module(program, definitions.source(imports), calls)


def source(module: Module) -> str:
    def callee(call: Call) -> str:
        return call.function.name + (
            "" if call.kernel.task.is_left_to_torch else f"[({call.kernel.programs},)]"
        )

    return full_source(module, callee)


def _call(kernel: GpuKernel, definitions: Definitions) -> Call:
    if kernel.task.is_left_to_torch:
        return in_torch.call(kernel, definitions)
    kind = _TEMPLATES.get(kernel.task.action, _ON_TENSOR_CORES.get(type(kernel), KernelWriter))
    kind = _OTHERS.get(type(kernel), kind)
    writer = (TraversalWriter if kernel.traversal else kind)(kernel, definitions)
    if kernel.gate is not None:
        writer.leave_if(negated(kernel.gate), "if {}:", "return")
    writer.write()
    arguments = writer.signature()
    parameters = [name + _annotation(value) for name, value in arguments.items()]
    function = Function(
        name=definitions.add(kernel.name, parameters, *docstring(kernel.summary), *writer.lines),
        types=tuple((name, _signature_type(value)) for name, value in arguments.items()),
        aligned=tuple(name for name, value in arguments.items() if value in kernel.layout.aligned),
        options=(
            ("num_warps", kernel.warps),
            ("enable_fp_fusion", kernel.fuses),
            ("enable_reflect_ftz", kernel.flush_denormals),
            # Unlike the hint on a loop, this pipelines only what the tensor cores read.
            *[("num_stages", kernel.stages)] * (type(kernel) in _ON_TENSOR_CORES),
            *[("maxnreg", kernel.registers)] * bool(kernel.registers),
        ),
    )
    return Call(function, kernel, arguments)


def _signature_type(value: Argument) -> str:
    dtype = value.dtype
    kind = "fp" if dtype.is_floating_point else "i" if dtype.is_signed else "u"
    return "*" * isinstance(value, Buffer) + _SIGNATURE_TYPES.get(dtype, f"{kind}{8 * dtype.itemsize}")


def _annotation(value: Argument) -> str:
    """Triton takes a Python number for 32 bits wide unless told otherwise."""
    plain = isinstance(value, Buffer) or value.dtype in (torch.float32, torch.int32)
    return "" if plain else f": {type_name(value.dtype)}"
