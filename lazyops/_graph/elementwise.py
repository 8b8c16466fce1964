"""Elementwise nodes: torch's type promotion and broadcasting, and the ops that are made of others."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterable, Sequence

import torch

from lazyops._codegen.vocabulary import COMPARISONS, dtypes, is_expanded_power, ops
from lazyops._errors import DTypeError, users_stack_level
from lazyops._graph import Node, leaves
from lazyops._graph.shapes import broadcast

Operand = Node | complex

# These leave integers as they are. For the other ops of floats alone, integers and bools become floats.
ROUNDINGS = frozenset({"floor", "ceil", "round", "trunc"})
TO_FLOAT = {name for name, op in ops.OF_FORMULAS.items() if op.among == ops.FLOATS} - ROUNDINGS
# These compare or pass on a number, so they need it as the tensor's dtype would hold it.
_PASSING_ON = frozenset({"minimum", "maximum", "clamp_min", "clamp_max", "where"})
SELECTING = COMPARISONS | _PASSING_ON
FLOAT_TO_FLOAT = {name for name, op in ops.OF_FORMULAS.items() if op.among >= ops.FLOATS and not op.gives}
_FULL_FLOATS = (torch.float32, torch.float64)
_OF_COMPLEX = frozenset({
    "add", "sub", "mul", "div", "pow", "neg", "abs", "sign", "eq", "ne", "sqrt", "rsqrt", "exp", "exp2",
    "expm1", "log", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh",
})  # fmt: skip


@functools.cache
def is_inexact(dtype: torch.dtype) -> bool:
    """Whether its values can have a gradient."""
    return dtype.is_floating_point or dtype.is_complex


@functools.cache
def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else 0 if dtype is torch.bool else 1


def _dtype_of(operand: Operand) -> torch.dtype:
    if isinstance(operand, Node):
        return operand.dtype
    if isinstance(operand, float):
        return torch.get_default_dtype()
    if isinstance(operand, complex):
        return torch.promote_types(torch.get_default_dtype(), torch.complex64)
    return torch.bool if isinstance(operand, bool) else torch.int64


def result_dtype(operands: Sequence[Operand]) -> torch.dtype:
    """As in torch, numbers and 0-d tensors count only if they are of a higher kind than the rest."""
    result, highest = torch.bool, (-1, 0)
    for operand in operands:
        dtype = _dtype_of(operand)
        priority = _kind(dtype), (2 if operand.shape else 1) if isinstance(operand, Node) else 0
        if priority > highest:
            result, highest = dtype, priority
        elif priority == highest and dtype is not result:
            result = torch.promote_types(result, dtype)
    return _complex_result(operands) if highest[0] == 3 else result


def _complex_result(operands: Sequence[Operand]) -> torch.dtype:
    """It has the precision that its operands' parts would give."""
    parts = [real_part(x) if isinstance(x, Node) else x.real for x in operands]
    if (dtype := result_dtype(parts)) not in _FULL_FLOATS:
        if dtype is torch.float16:
            raise DTypeError(f"complex halves are not supported, which {describe(operands)} would give")
        return torch.complex64
    return dtype.to_complex()


def real_part(z: Node) -> Node:
    return Node("map", "real", z.shape, z.dtype.to_real(), (z,)) if z.dtype.is_complex else z


def require_real(operation: str, *operands: Operand) -> None:
    if any(_dtype_of(operand).is_complex for operand in operands):
        raise DTypeError(f"{operation} takes no complex numbers, but got {describe(operands)}")


def describe(operands: Sequence[Operand]) -> str:
    return " and ".join(f"{x.dtype} {x.shape}" if isinstance(x, Node) else repr(x) for x in operands)


def cast(source: Node, dtype: torch.dtype) -> Node:
    if source.dtype is dtype:
        return source
    if source.dtype.is_complex and not dtype.is_complex and dtype is not torch.bool:
        message = "Casting complex values to real discards the imaginary part"
        warnings.warn(message, stacklevel=users_stack_level())
    return Node("map", "cast", source.shape, dtype, (source,))


def widened(source: Node) -> Node:
    """In the dtype that it is computed in anyway."""
    return cast(source, dtypes.computed_in(source.dtype))


def narrowed(source: Node, dtype: torch.dtype) -> Node:
    """Back in a dtype that was widened, with no rounding."""
    return source if source.dtype is dtype else alias(source, dtype)


def rounded(source: Node) -> Node:
    """As it would be stored. A half is otherwise computed in float32."""
    if source.dtype in dtypes.HALVES:
        stored = source.under("view")
        if stored.kind != "input" and stored.op != "cast":
            return Node("map", "cast", source.shape, source.dtype, (source,))
    return source


def compare(op: str, *operands: Operand) -> Node:
    """It gives the same whether an operand has been stored or not."""
    return apply(op, *(rounded(each) if isinstance(each, Node) else each for each in operands))


def alias(source: Node, dtype: torch.dtype) -> Node:
    """The same values as a node of their own. Unlike a cast, it does not round float32 to a half."""
    return Node("map", "alias", source.shape, dtype, (source,))


def detached_unless(condition: Node, x: Node) -> Node:
    return Node(
        "map", "detach_unless", broadcast("where", [condition.shape, x.shape]), x.dtype, (condition, x)
    )


def detached(source: Node) -> Node:
    return Node("map", "detach", source.shape, source.dtype, (source,))


def proxied(value: Node, surrogate: Node) -> Node:
    """The first one's values, with the gradient of the second, which is itself never evaluated."""
    return Node("map", "proxy", value.shape, value.dtype, (value, cast(surrogate, value.dtype)))


def mapped(like: Node, operands: Sequence[Node]) -> Node:
    """The same map, on operands of other shapes."""
    return Node("map", like.op, broadcast(like.op, [x.shape for x in operands]), like.dtype, tuple(operands))


def _converted(op: str, operands: Sequence[Operand], dtype: torch.dtype) -> list[Node]:
    nodes = []
    for operand in operands:
        if isinstance(operand, Node):
            nodes.append(cast(operand, dtype))
        elif dtype.is_complex:
            nodes.append(leaves.scalar(operand, dtype))
        elif isinstance(operand, complex):
            raise DTypeError(f"the complex number {operand} cannot be converted to {dtype}")
        elif op in SELECTING and dtype in dtypes.HALVES:
            nodes.append(cast(leaves.scalar(operand, torch.float32), dtype))
        else:
            if op in _PASSING_ON and not dtype.is_floating_point and dtype is not torch.bool:
                _require_in_range(operand, dtype)
            nodes.append(leaves.scalar(operand, dtype))
    return nodes


def _require_in_range(number: float, dtype: torch.dtype) -> None:
    """As in torch, unsigned dtypes take negative integers, which wrap."""
    limits = torch.iinfo(dtype)
    lowest = limits.min if isinstance(number, float) else limits.min or -limits.max
    if not lowest <= number <= limits.max:
        raise DTypeError(f"{number} cannot be converted to {dtype} without overflow")


def apply(op: str, *operands: Operand) -> Node:
    first, last = operands[0], operands[-1]
    if isinstance(first, Node) and first.dtype in _FULL_FLOATS and op in FLOAT_TO_FLOAT:
        # Most calls need no promotion, and building the graph is most of a small call's time.
        if len(operands) == 1:
            return Node("map", op, first.shape, first.dtype, (first,))
        if not isinstance(last, Node) and not isinstance(last, (bool, complex)):
            return Node("map", op, first.shape, first.dtype, (first, leaves.scalar(last, first.dtype)))
        if isinstance(last, Node) and last.dtype is first.dtype:
            shape = first.shape if first.shape == last.shape else broadcast(op, (first.shape, last.shape))
            return Node("map", op, shape, first.dtype, (first, last))
    dtype, among = result_dtype(operands), ops.OF_FORMULAS[op].among
    if dtype.is_floating_point:
        if dtype not in among:
            raise DTypeError(
                f"bitwise {op.removeprefix('bitwise_')} needs integers or bools, but got {describe(operands)}"
            )
    elif dtype.is_complex:
        if op not in _OF_COMPLEX:
            require_real(op, *operands)
        if op == "abs":
            assert isinstance(first, Node)
            return Node("map", op, first.shape, dtype.to_real(), (first,))
    elif op in TO_FLOAT:
        dtype = torch.get_default_dtype()
    elif dtype is torch.bool and dtype not in among:
        raise DTypeError(f"{op} is not defined for bools, but got {describe(operands)}")
    elif op in ROUNDINGS:
        assert isinstance(operands[0], Node)
        return operands[0]
    if op == "sub" and torch.bool in map(_dtype_of, operands):
        raise DTypeError(f"sub is not defined for bools, but got {describe(operands)}; use ~ or ^, or to()")
    if op in ("eq", "ne") and isinstance(first, Node) and first.dtype is torch.bool:  # as in `mask == 0`
        operands = first, _as_filling(last, dtype)
    nodes = _converted(op, operands, dtype)
    shape = broadcast(op, [node.shape for node in nodes])
    return Node("map", op, shape, torch.bool if op in COMPARISONS else dtype, tuple(nodes))


def chained(op: str, operands: Iterable[Node]) -> Node:
    """A binary op between them all, from the left."""
    return functools.reduce(functools.partial(apply, op), operands)


def _as_filling(value: Operand, dtype: torch.dtype) -> Operand:
    """Loops skip what a mask leaves out only if it is filled with a constant, and not an argument."""
    if isinstance(value, Node | complex):
        return value
    is_identity = value in (0, 1) or (dtype.is_floating_point and abs(value) == math.inf)
    return leaves.constant(value, dtype) if is_identity else value


def where(condition: Operand, chosen: Operand, other: Operand) -> Node:
    if _dtype_of(condition) is not torch.bool:
        raise DTypeError(f"where: the condition must be bool, but is {describe([condition])}")
    dtype = result_dtype([chosen, other])
    chosen, other = _as_filling(chosen, dtype), _as_filling(other, dtype)
    nodes = (*_converted("where", [condition], torch.bool), *_converted("where", [chosen, other], dtype))
    return Node("map", "where", broadcast("where", [node.shape for node in nodes]), dtype, nodes)


def power(base: Operand, exponent: Operand) -> Node:
    if isinstance(base, Node) and not isinstance(exponent, (Node, complex)):
        dtype = base.dtype if base.dtype.is_floating_point else result_dtype([base, exponent])
        if exponent < 0 and not is_inexact(dtype):
            raise DTypeError(
                f"pow: integers cannot have negative powers, but got {describe([base, exponent])}"
            )
        # Other exponents are arguments of the kernel.
        if is_expanded_power(exponent) and dtype is not torch.bool:
            operands = cast(base, dtype), leaves.constant(exponent, dtype)
            return Node("map", "pow", base.shape, dtype, operands)
    return apply("pow", base, exponent)


def as_float(x: Node) -> Node:
    return x if is_inexact(x.dtype) else cast(x, torch.get_default_dtype())


def truth(x: Operand) -> Node:
    return cast(x, torch.bool) if isinstance(x, Node) else leaves.constant(bool(x), torch.bool)


def clamp(x: Node, low: Operand | None, high: Operand | None) -> Node:
    bounds = [(op, bound) for op, bound in (("clamp_min", low), ("clamp_max", high)) if bound is not None]
    if not bounds:
        raise ValueError(f"clamp: give min, max or both (shape {x.shape})")
    dtype = result_dtype([x, *(bound for _, bound in bounds)])
    for op, bound in bounds:
        x = apply(op, cast(x, dtype), *_converted(op, [bound], dtype))
    return x


def masked_fill(x: Node, mask: Operand, value: Operand) -> Node:
    if isinstance(value, Node) and not x.dtype.is_complex:
        require_real(f"masked_fill of {x.dtype}", value)
    return where(mask, _converted("where", [_as_filling(value, x.dtype)], x.dtype)[0], x)


def absolute(x: Node) -> Node:
    return x if x.dtype is torch.bool else apply("abs", x)


def square(x: Node) -> Node:
    return power(x, 2)


def squared_modulus(x: Node) -> Node:
    return square(absolute(x) if x.dtype.is_complex else x)


def reciprocal(x: Node) -> Node:
    x = as_float(x)
    return power(x, -1) if x.dtype.is_complex else apply("div", leaves.constant(1, x.dtype), x)


def frac(x: Node) -> Node:
    return apply("sub", x, apply("trunc", x))


def isnan(x: Node) -> Node:
    return apply("ne", x, x)


def parts_of(z: Node) -> list[Node]:
    return [Node("map", op, z.shape, z.dtype.to_real(), (z,)) for op in ("real", "imag")]


def isinf(x: Node) -> Node:
    if x.dtype.is_complex:
        return apply("or", *map(isinf, parts_of(x)))
    if not x.dtype.is_floating_point:
        return isnan(x)
    return apply("eq", apply("abs", rounded(x)), leaves.constant(math.inf, x.dtype))


def isfinite(x: Node) -> Node:
    if x.dtype.is_complex:
        return apply("and", *map(isfinite, parts_of(x)))
    if not x.dtype.is_floating_point:
        return apply("eq", x, x)
    return apply("lt", apply("abs", rounded(x)), leaves.constant(math.inf, x.dtype))
