"""From a flat graph with complex nodes to a real one, in which each has become its two parts.

Complex inputs and outputs become real ones with a last axis of 2, as `view_as_real` shows them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from lazyops._codegen.vocabulary import Reduce, Scan
from lazyops._errors import DTypeError
from lazyops._graph import FlatGraph, Node, leaves, opaque, reductions, shaping, views, walk
from lazyops._graph.complexes import arithmetic
from lazyops._graph.complexes.arithmetic import Parts, is_zero, times
from lazyops._graph.derived import Derived, Graph
from lazyops._graph.elementwise import (
    apply,
    cast,
    describe,
    detached,
    detached_unless,
    is_inexact,
    truth,
    where,
)

MAX_SPLIT_GRAPHS = 1024

Value = Node | Parts


def _scaled(factor: float, z: Parts) -> Parts:
    return arithmetic.scaled(leaves.constant(factor, z.real.dtype), z)


# By op. Each takes the values of the operands.
_MAPS: dict[str, Callable[..., Value]] = {
    **{op: getattr(arithmetic, op) for op in ("add", "sub", "mul", "div", "neg", "conj", "sign", "angle")},
    **{op: getattr(arithmetic, op) for op in ("exp", "expm1", "log", "sqrt", "polar")},
    **{op: getattr(arithmetic, op) for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "complex": Parts.of,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "abs": arithmetic.modulus,
    "pow": arithmetic.power,
    "rsqrt": lambda z: arithmetic.constant_power(z, -0.5),
    "exp2": lambda z: arithmetic.exp(_scaled(math.log(2), z)),
    "log2": lambda z: _scaled(1 / math.log(2), arithmetic.log(z)),
    "log10": lambda z: _scaled(1 / math.log(10), arithmetic.log(z)),
    "eq": lambda a, b: apply("and", *(apply("eq", *pair) for pair in zip(a, b, strict=True))),
    "ne": lambda a, b: apply("or", *(apply("ne", *pair) for pair in zip(a, b, strict=True))),
    "alias": lambda z: z,
    "detach": lambda z: z.each(detached),
    "detach_unless": lambda flags, z: z.each(lambda x: x if is_zero(x) else detached_unless(flags, x)),
    "where": lambda condition, a, b: Parts(*map(functools.partial(_chosen, condition), a, b)),
}


@functools.lru_cache(maxsize=MAX_SPLIT_GRAPHS)
def split(flat: FlatGraph, conjugated: tuple[bool, ...]) -> Derived:
    """`conjugated` says for each input whether its memory holds its conjugate."""
    graph, splitter = Graph.of(flat), _Splitter()
    inputs = []
    for leaf, is_conjugated in zip(graph.inputs, conjugated, strict=True):
        if leaf.dtype.is_complex:
            inputs.append(Node("input", None, (*leaf.shape, 2), leaf.dtype.to_real(), data=leaf.data))
            parts = _unstacked(inputs[-1])
            splitter.values[leaf] = arithmetic.conj(parts) if is_conjugated else parts
        else:
            inputs.append(leaf)
    for node in walk(graph.outputs):
        if node not in splitter.values:
            splitter.values[node] = splitter.value_of(node)
    outputs = []
    for output in graph.outputs:
        value = splitter.values[output]
        result = _stacked(value) if isinstance(value, Parts) else value
        lost = sorted(_differentiable_inputs(output) - _differentiable_inputs(result))
        outputs.append(_tied(result, [inputs[position] for position in lost]))
    return Derived.of(outputs)


def _stacked(z: Parts) -> Node:
    return shaping.stack(z, -1)


def _unstacked(x: Node) -> Parts:
    return Parts(*(views.subscript(x, [*[slice(None)] * (len(x.shape) - 1), part]) for part in (0, 1)))


def _differentiable_inputs(root: Node) -> set[int]:
    def passes(node: Node) -> bool:
        return is_inexact(node.dtype) and node.op != "detach"

    reached = walk([root], lambda node: node.operands if passes(node) else ())
    return {node.data.position for node in reached if node.kind == "input" and passes(node)}


def _tied(result: Node, inputs: Sequence[Node]) -> Node:
    """Plus a sum of no elements of each. `(1j * x).real` has lost x, to which torch gives zeros."""
    for leaf in inputs:
        nothing = views.subscript(views.unsqueeze(leaf, 0), [slice(0)])
        result = apply("add", result, reductions.total(nothing, range(len(nothing.shape)), result.dtype))
    return result


def _chosen(condition: Node, a: Node, b: Node) -> Node:
    # Loops skip what a mask leaves out only if it is filled with a plain constant.
    chosen = where(condition, *(leaves.constant(0, x.dtype) if is_zero(x) else x for x in (a, b)))
    return arithmetic.zeros_like(chosen) if is_zero(a) and is_zero(b) else chosen


def _converted(value: Value, dtype: torch.dtype) -> Value:
    if not isinstance(value, Parts):
        return arithmetic.of_real(cast(value, dtype.to_real()))
    if dtype.is_complex:
        return value.each(lambda part: cast(part, dtype.to_real()))
    return apply("or", *value.each(truth)) if dtype is torch.bool else cast(value.real, dtype)


def _is_linear(node: Node) -> bool:
    """Whether it does to each part what it does to the whole."""
    if isinstance(node.attr, Reduce | Scan):
        return node.attr.name == "sum"
    return node.kind in ("view", "gather", "scatter", "reshape", "cat")


class _Splitter:
    def __init__(self) -> None:
        self.values: dict[Node, Value] = {}

    def _parts(self, node: Node) -> Parts:
        value = self.values[node]
        assert isinstance(value, Parts)
        return value

    def value_of(self, node: Node) -> Value:
        value = self._unshaped(node)
        if isinstance(value, Parts):
            return value.each(lambda part: views.broadcast_to(part, node.shape))
        return value

    def _unshaped(self, node: Node) -> Value:
        operands = [self.values[each] for each in node.operands]
        reals = [each for each in operands if isinstance(each, Node)]
        source = node.operands[0] if operands else node
        exponent = _constant_exponent(node)
        if exponent == 2 and source.op == "abs" and source.operands[0].dtype.is_complex:
            return arithmetic.squared_modulus(self._parts(source.operands[0]))
        if node.kind == "opaque":
            return _of_opaque(node, operands)
        if not node.dtype.is_complex and len(reals) == len(operands):
            return node.over(reals)
        if exponent is not None:
            return arithmetic.constant_power(self._parts(source), exponent)
        if node.op == "cast":
            return _converted(operands[0], node.dtype)
        if node.op in _MAPS:
            return _MAPS[node.op](*operands)
        if node.kind == "view_as_real":
            return _stacked(self._parts(source))
        if node.kind == "view_as_complex":
            return _unstacked(reals[0])
        if not _is_linear(node):
            raise DTypeError(f"{node.op or node.kind} takes no complex numbers, but got {describe([source])}")
        if node.kind == "reduce" and source.op in ("mul", "div") and not reals:
            return self._sum_of_products(source, node.axis)
        return Parts(*(_of_part(node, operands, part) for part in (0, 1)))

    def _sum_of_products(self, terms: Node, axis: int) -> Parts:
        """As four real ones. Each is then a multiply-add in one loop, or a matrix product."""

        def summed(a: Node, b: Node) -> Node:
            products = times(a, b)
            total = reductions.reduce("sum", products, axis, products.dtype)
            return arithmetic.zeros_like(total) if is_zero(products) else total

        a, b = map(self._parts, terms.operands)
        return (arithmetic.div if terms.op == "div" else arithmetic.mul)(a, b, summed)


def _of_opaque(node: Node, operands: Sequence[Value]) -> Value:
    flags = tuple(isinstance(each, Parts) for each in operands)
    own = tuple(_stacked(each) if isinstance(each, Parts) else each for each in operands)
    attr = opaque.on_parts(node.record(opaque.Opaque), flags)
    if node.dtype.is_complex:
        return _unstacked(Node("opaque", attr, (*node.shape, 2), node.dtype.to_real(), own))
    return Node("opaque", attr if any(flags) else node.attr, node.shape, node.dtype, own)


def _constant_exponent(node: Node) -> float | None:
    exponent = node.operands[1].under("cast") if node.op == "pow" else node
    return exponent.number if exponent is not node and exponent.kind == "constant" else None


def _of_part(node: Node, operands: Sequence[Value], part: int) -> Node:
    own = tuple(each[part] if isinstance(each, Parts) else each for each in operands)
    result = Node(node.kind, node.attr, node.shape, node.dtype.to_real(), own)
    is_known = all(is_zero(each[part]) for each in operands if isinstance(each, Parts))
    # A gather or a scatter stays, so that its indices are checked.
    return (
        arithmetic.zeros_like(result)
        if is_known and (part or node.kind not in ("gather", "scatter"))
        else result
    )
