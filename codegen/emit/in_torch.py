"""The steps that are left to torch on every backend: sorts, and some matrix products."""

from __future__ import annotations

from .. import ir
from ..analysis import access, affine
from ..ir import Apply, Expr, Load
from ..ir.kernels import BlasKernel, Kernel
from ..library.source import Definitions, docstring
from ..transform.tables import elements
from . import text
from .module import Call, Function
from .text import Text
from .writer import Writer

# Its table is of the order of the data. A few rows at a time, as it takes several times their memory.
_SORT = """\
    keys, order = keys.view(-1, keys.shape[-1]), order.view(-1, order.shape[-1])
    rows = max(2**20 // keys.shape[1], 1)
    for block, first in zip(keys.split(rows), order.split(rows)):
        first.copy_(block.argsort(dim=1, descending={descending}, stable=True)[:, : first.shape[1]])"""
_GROUPS = ("batch", "rows", "terms", "columns")


def call(kernel: Kernel, definitions: Definitions) -> Call:
    if isinstance(kernel, BlasKernel):
        writer = _ProductWriter(definitions)
        writer.write(kernel)
        arguments, lines = writer.signature(), writer.lines
    else:
        (keys,), (order,) = kernel.task.reads(), kernel.task.writes()
        arguments = {"keys": keys, "order": order}
        lines = [_SORT.format(descending=kernel.task.action == "sort_descending")]
    name = definitions.add(kernel.name, arguments, *docstring(kernel.summary), *lines, plain=True)
    return Call(Function(name), kernel, arguments)


def source(kernel: Kernel) -> str:
    """A module with this function alone, which can be loaded without importing Triton."""
    definitions = Definitions()
    call(kernel, definitions)
    return definitions.source("import torch")


class _ProductWriter(Writer):
    def apply(self, node: Apply) -> Text:
        return text.infix(self.text(node.args[0]), *text.OPERATORS[node.op], self.text(node.args[1]))

    def typed(self, node: Expr) -> Text:
        return self.text(node)

    def write(self, kernel: BlasKernel) -> None:
        (target,), (left, right) = kernel.task.targets, access.loads_in(kernel.task.values)
        views = [self._view(*each, kernel) for each in (("left", left), ("right", right), ("result", target))]
        wider = [f"out_dtype={target.dtype}"] * (target.dtype != left.dtype)
        function = (("mm", "addmm"), ("bmm", "baddbmm"))[bool(kernel.groups[0])][kernel.adds]
        operands = [*views[2:] * kernel.adds, *views[:2]]
        self.line(text.call(f"torch.{function}", *operands, *wider, f"out={views[2]}"))

    def _view(self, noun: str, place: Load, kernel: BlasKernel) -> Text:
        name, dtype, strides = self.argument(place.buffer), place.args[0].dtype, access.strides_of(place)
        own = {role: x for role, x in zip(_GROUPS, kernel.groups, strict=True) if x and x[-1] in place.free}
        shape = [self.text(ir.size(elements(group), role, dtype)) for role, group in own.items()]
        steps = [self.text(ir.size(strides[x[-1]], f"{noun}_{role}", dtype)) for role, x in own.items()]
        (corner,) = access.loads_in(ir.replace([place], dict.fromkeys(place.free, ir.const(0, dtype))))
        start = " + ".join(
            [f"{name}.storage_offset()", *(self.text(x).at(7) for x in affine.address_terms(corner))]
        )
        return self.assign(
            noun, f"{name}.detach().as_strided({text.together(shape)}, {text.together(steps)}, {start})"
        )
