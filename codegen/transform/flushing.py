"""Decides whether a kernel's exponentials may be 0 where they would be subnormal."""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..ir import Apply
from ..ir.kernels import AnyKernel, DotKernel, MatrixKernel
from ..ir.reductions import has_shift
from ..lower import rewrites

# Flushing subnormal numbers saves a quarter of a Gaussian's instructions. It is a switch for a whole kernel,
# so it is off unless the exponential is all that it would touch.
_UNAFFECTED_BY_FLUSHING = {
    *("add", "sub", "mul", "neg", "abs", "minimum", "maximum", "where", "cast", "exp2", "fast_div", "div"),
    *("add_product", "rounded_add", "rounded_sub", "within_float32", "rounded_mul"),
    *("tanh", "fast_log1p", "fmin"),
}


def where_harmless(kernel: AnyKernel) -> AnyKernel:
    nodes = kernel.task.nodes()
    ops = {node.op for node in nodes if isinstance(node, Apply) and node.dtype.is_floating_point}
    if isinstance(kernel, MatrixKernel):
        # The guard rejects a distance that is so small, so its root may be flushed.
        ops -= {*ir.MATRIX_PRODUCTS, "fast_sqrt", "sqrt"}
        ops |= {"exp2" for fold in kernel.task.folds() if str(fold.reduction).startswith("sumexp")}
    elif any(ir.is_op(node, "exp2") for node in rewrites.exact_values(kernel.task)):
        return replace(kernel, flush_denormals=False)
    elif isinstance(kernel, DotKernel) or kernel.sweep:
        ops = ops - {"scaled_pieces"} | {"exp2" for fold in kernel.task.folds() if has_shift(fold)}
    if kernel.task.rows:  # beside a score, a root of 1e-19 counts for nothing
        sigmoids = [x.args[0] for x in nodes if ir.is_op(x, "rsqrt")]
        ops -= {"fast_sqrt", *["rsqrt"] * all(x.args and ir.is_const(x.args[-1], 1) for x in sigmoids)}
    return replace(kernel, flush_denormals=bool(ops & {"exp2", "tanh"}) and ops <= _UNAFFECTED_BY_FLUSHING)
