"""Leaves a dot of stored operands to torch's matrix product, which is cuBLAS or the CPU's BLAS."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from .. import ir
from ..analysis import access, affine, dots
from ..ir import Expr, Fold, Load, Var
from ..ir.kernels import BlasKernel, Kernel
from ..ir.tasks import Task
from ..transform import tables, temporaries
from . import costs
from .config import Candidate, Config, Refusal
from .gpu.dot_operands import is_ready
from .planner import Answers, Context

# cuBLAS is quicker than a generated kernel by this factor, for long products.
SPEEDUP = 1.25
MIN_SIDE, MIN_TERMS, MIN_TERMS_TO_FINISH = 256, 512, 2048
# For the estimate of a CPU's core: multiplications in a second.
CPU_RATE = 2e10

# The variables of the batch, the rows, the terms and the columns, each from the outermost in memory.
Groups = tuple[tuple[Var, ...], ...]


def on_gpu(task: Task, context: Context) -> Answers:
    """For halves and float64 as they lie. In float32 it is slower than the tensor cores, or less accurate."""
    folds = task.folds()
    if context.is_redo or folds[1:] or task.action != "store" or not dots.has_sides(dot := folds[0]):
        return
    operands = [x.args[0] if dot.reduction == "half_dot" else x for x in dots.operands_of(dot)]
    loads = access.loads_in(operands)
    if len(loads) < 2 or loads[0].dtype == torch.float32 or not dot.is_total:
        yield Refusal("it needs two stored operands of halves or float64")
        return
    groups, (target, *others) = _groups(dot, loads), task.targets
    lengths = [tables.elements(group) for group in groups]
    # Anything else takes kernels that are several times slower, and add in another order.
    is_aligned = all(is_ready(x, x.free) for x in loads) and not any(n % 16 for n in lengths[1:])
    is_aligned |= dot.dtype == torch.float64 and all(
        affine.steps(at) is not None for x in loads for at in x.args
    )
    if min(lengths[1:]) < MIN_SIDE or lengths[2] < MIN_TERMS or not is_aligned:
        yield Refusal("its operands are too narrow, or not aligned")
        return
    result: Expr = ir.part(dot, 0)
    adds = target.dtype == dot.dtype and task.values[0] is target + result
    is_plain = (adds or _unrounded(task.values[0], target.dtype) is result) and {*task.axes} == dot.free
    is_plain &= not others and target.dtype in (dot.dtype, loads[0].dtype)
    is_plain &= dot.dtype == torch.float64 or is_ready(target, target.free)
    if not is_plain or not _is_matrix(target, groups):
        if lengths[2] < MIN_TERMS_TO_FINISH:
            yield Refusal("another kernel would have to finish a short product")
            return
        rounded = ir.cast(result, loads[0].dtype)
        result = rounded if {x for x in task.nodes() if result in x.args} == {rounded} else result
        (target,) = temporaries.slots_for("product", [*groups[0], *groups[1], *groups[3]], [result])
    if not all(_is_matrix(x, groups) for x in loads) or not (
        target in task.targets or context.can_pack([target.buffer], dot.var.dtype)
    ):
        yield Refusal("an operand or the result would have to be copied")
        return
    kernel = replace(_kernel(target, loads, groups), adds=adds and target in task.targets)
    multiplications = math.prod(lengths) * costs.tensor_products(dot) / SPEEDUP
    moved = sum(tables.elements(x.free) * x.dtype.itemsize for x in (*loads, target))
    kernel = replace(
        kernel, seconds=costs.Work(Counter(tensor=int(multiplications)), moved).seconds(context.architecture)
    )
    rest = [] if target in task.targets else [task.replacing({result: target})]
    seconds = kernel.seconds + sum(costs.of_copy(x).seconds(context.architecture) for x in rest)
    yield Candidate(
        Config("blas"), seconds, lambda: [kernel, *(x for each in rest for x in context.plan(each))]
    )


def in_torch(task: Task, context: Context) -> Answers:
    """In float64, where no setting of torch's costs accuracy, and no order of terms shows in a float32."""
    dot = next(iter(dots.dots_in(dots.folds_under(task.values))), None)
    is_plain = (
        dot
        and dots.has_sides(dot)
        and dot.is_total
        and dot.free <= {*task.axes}
        and not dots.folds_under(dot.operands)
    )

    def kernels(dot: Fold) -> Iterator[Kernel]:
        dtype = torch.float64 if context.target.has_float64 else dot.dtype
        groups = _groups(dot, dots.operands_of(dot))
        loads = []
        for operand in dots.operands_of(dot):
            axes = [each for group in groups for each in group if each in operand.free]
            loads += temporaries.slots_for("operand", axes, [wide := ir.cast(operand, dtype)])
            yield from context.plan(temporaries.filling(axes, loads[-1:], [wide]), "pack")
        (target,) = temporaries.slots_for("product", [*groups[0], *groups[1], *groups[3]], loads[:1])
        yield replace(
            _kernel(target, loads, groups), seconds=tables.elements(dot.operands[0].free) / CPU_RATE
        )
        yield from context.plan(task.replacing({ir.part(dot, 0): ir.cast(target, dot.dtype)}))

    if dot and is_plain:
        return [Candidate(Config("blas"), 0, lambda: kernels(dot))]
    return [Candidate(Config("one by one"), 0, lambda: context.plan(dots.as_sums(task)))]


def _unrounded(value: Expr, dtype: torch.dtype) -> Expr:
    """Under the casts that storing it in this dtype would repeat."""
    while ir.is_op(value, "cast") and value.dtype in (dtype, torch.float32):
        value = value.args[0]
    return value


def _groups(dot: Fold, operands: Sequence[Expr]) -> Groups:
    left, right = operands

    def in_memory(variables: frozenset[Var], operand: Expr) -> tuple[Var, ...]:
        strides = access.strides_of(operand) if isinstance(operand, Load) else {}
        return tuple(sorted(ir.ordered(variables), key=lambda each: -strides.get(each, 0)))

    batch = in_memory(left.free & right.free - {dot.var}, left)
    return (
        batch,
        in_memory(left.free - right.free, left),
        (dot.var,),
        in_memory(right.free - left.free, right),
    )


def _is_matrix(place: Load, groups: Groups) -> bool:
    """Whether each group has one stride, and one of the matrix's is 1."""
    strides = access.strides_of(place)
    batch, *sides = own = [group for group in groups if place.free.issuperset(group)]
    pairs = (pair for group in own for pair in itertools.pairwise(group))
    merges = all(strides[outer] == strides[inner] * inner.extent for outer, inner in pairs)
    (least, length), (most, _) = sorted((strides[x[-1]], tables.elements(x)) for x in sides)
    return merges and least == 1 and most >= length and all(strides[each] > 0 for each in batch)


def _kernel(target: Load, operands: Sequence[Load], groups: Groups) -> BlasKernel:
    task = Task(tuple(ir.ordered(target.free)), (target,), tuple(operands), "matmul")
    summary = "Matrix product by torch, which calls cuBLAS or the CPU's BLAS."
    return BlasKernel("blas", task, {}, summary, whole=groups[2], groups=groups)
