"""The compiler's switches for a GPU kernel, and its estimated time."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...ir import Apply
from ...ir.kernels import DotKernel, GpuKernel, MatrixKernel
from ...ir.tasks import Task
from ...lower import rewrites
from .. import costs
from ..planner import Context

_PRODUCTS = ("mul", "add_product")
# A compiler might look through these, from a sum to a product.
_TRANSPARENT = ("neg", "abs", "minimum", "maximum", "where", "cast")
_UNAFFECTED_BY_FUSING = {"add", "sub", "sqrt", "div", "fmod", *_PRODUCTS, *_TRANSPARENT}


def may_fuse(task: Task) -> bool:
    """Fusing makes a * a - b * b nonzero for equal a and b, and gains nothing outside a loop."""
    exact = [node for node in rewrites.exact_values(task) if node.dtype.is_floating_point]
    sums = (x for x in exact if ir.is_op(x, "add", "sub") or (isinstance(x, ir.Fold) and x.running))
    addends = [arg for each in sums for arg in each.args]
    if any(ir.is_op(x, *_PRODUCTS) for x in ir.outermost(addends, lambda x: not ir.is_op(x, *_TRANSPARENT))):
        return False
    ops = {node.op for node in exact if isinstance(node, Apply)}
    stores_pairs = task.sides and any(target.free.issuperset(task.sides) for target in task.targets)
    is_loop = bool(task.folds()) and not task.along and not stores_pairs
    return is_loop and ops <= _UNAFFECTED_BY_FUSING and not ir.strictest(task.values)


def with_fusing(kernel: GpuKernel, context: Context) -> GpuKernel:
    """A packed value must be what any other kernel would compute."""
    may_fuse = context.may_fuse and context.role != "pack" and not kernel.is_exact
    return replace(kernel, fuses=kernel.fuses or may_fuse)


def with_registers(kernel: GpuKernel, context: Context) -> GpuKernel:
    """A low cap pays only where it was timed. With none, ptxas may take 32 registers and spill the rest."""
    card, multiplies = (
        context.architecture,
        isinstance(kernel, MatrixKernel | DotKernel) or kernel.task.action == "expm",
    )
    if card.is_measured or not (kernel.registers or multiplies):
        return kernel
    return replace(kernel, registers=min(card.thread_registers, card.registers // (32 * kernel.warps)))


def with_estimate(kernel: GpuKernel, context: Context) -> GpuKernel:
    return replace(kernel, seconds=kernel.seconds or costs.work_of(kernel).seconds(context.architecture))
