"""Cuts long chains of dependent instructions into several loops over the lanes.

A core overlaps only the few vectors whose instructions it can see at once. A distance and its exponential
take 20% less time in two loops than in one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from ... import ir
from ...analysis import affine
from ...ir import Apply, Expr
from ...ir.kernels import CpuKernel
from . import cycles
from .vector_code import STAGED_LANES

# In quick instructions: the length of any other function, and the shortest chain to cut before one.
FUNCTION, MIN_CHAIN = 16, 2
# These are an instruction or two. The divider works beside the other units if they share its loop.
_SINGLE = ("div", "fast_div", "sqrt", "fast_sqrt", "rsqrt", "floor", "ceil", "round", "trunc", "copysign")
_IN_LIBRARY = {
    torch.float32: ("lgamma", "fmod"),
    torch.float64: ("lgamma", "fmod", "sin", "cos", "tan", "pow", "erfinv"),
}
# More of them give a core enough to overlap.
MAX_FUNCTIONS = 32


def cut(kernel: CpuKernel) -> CpuKernel:
    """Groups are counted in programs, so a kernel that has them keeps its blocks."""
    held = {*_operands_of_functions(kernel), *_library_calls(kernel)}
    lanes = {axis for axis in kernel.task.axes if axis in kernel.in_lanes and held and not kernel.group}
    blocks = {x: min(count, STAGED_LANES) if x in lanes else count for x, count in kernel.blocks.items()}
    return replace(kernel, blocks=blocks, held=kernel.held.union(held, _scanned_terms(kernel)))


def _is_function(node: Expr) -> bool:
    is_cheap = ir.is_op(node, *cycles.QUICK, *_SINGLE)
    return isinstance(node, Apply) and node.dtype.is_floating_point and not is_cheap


def _operands_of_functions(kernel: CpuKernel) -> Iterator[Expr]:
    nodes = [x for x in kernel.task.nodes() if isinstance(x, Apply) and x.free & kernel.in_lanes]
    if kernel.whole or sum(map(_is_function, nodes)) > MAX_FUNCTIONS:
        return
    chains = dict.fromkeys(kernel.held, 0)
    for node in nodes:
        if node in chains or affine.steps(node) is not None:
            continue
        if _is_function(node):
            yield from (arg for arg in node.args if chains.get(arg, 0) >= MIN_CHAIN)
            chains[node] = FUNCTION
        else:
            chains[node] = 1 + max(chains.get(arg, 0) for arg in node.args)


def _library_calls(kernel: CpuKernel) -> Iterator[Expr]:
    """With their operands. All that shares a loop with one is scalar code."""
    for node in kernel.task.nodes():
        if ir.is_op(node, *_IN_LIBRARY.get(node.dtype, ())) and node.free & kernel.in_lanes:
            yield from (x for x in (node, *node.args) if isinstance(x, Apply))


def _scanned_terms(kernel: CpuKernel) -> Iterator[Expr]:
    """A scan along the lanes is scalar code, which should do no more than a load for its terms."""
    scans = (scan for scan in ir.scans_in(kernel.task.nodes()) if scan.var in kernel.in_lanes)
    for term in (term for scan in scans for term in scan.operands):
        if not isinstance(term.args[0] if ir.is_op(term, "cast") else term, ir.Load):
            yield term
