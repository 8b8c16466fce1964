"""How a flat graph enters autograd, so that it behaves there as dense torch's operations would.

Results that torch would keep independent get a node each, with an edge to just the inputs that they depend
on. An input that the backward pass reads is copied, unless torch would hold it by reference too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from lazyops._codegen.vocabulary import Combiner, Scan, dtypes
from lazyops._evaluation.strides import Wanted, dense_like
from lazyops._gradients.differentiation import Differentiation, Flags
from lazyops._gradients.pullback import Pullback
from lazyops._graph import FlatGraph, Node, walk
from lazyops._graph.derived import Derived, Graph, Strides

MAX_RECORDINGS = 256


class Tape(Hashable, Protocol):
    """The operations that dense torch would have recorded. Inputs and outputs go by their positions."""

    def held(self, outputs: tuple[int, ...]) -> Collection[int]:
        """The inputs that the backward pass of these outputs holds by reference."""

    def operation(self, output: int) -> Hashable:
        """It is equal for the results of one operation that saves tensors."""

    def gradient_strides(self, given: tuple[tuple[int, Strides], ...]) -> Mapping[int, Strides]:
        """Those of the inputs' gradients, from those of the outputs'."""


class Dense(NamedTuple):
    """What is known of the dense code that a flat graph stands for."""

    strides: Wanted = ()
    tape: Tape | None = None
    # The inputs that nothing else can write to.
    private: frozenset[int] = frozenset()
    # The results of one derivative are never independent.
    is_derivative: bool = False


class Part(NamedTuple):
    """One node of autograd."""

    differentiation: Differentiation
    outputs: tuple[int, ...]
    wanted: Flags
    # With those of what the forward pass adds for the backward pass.
    strides: Wanted
    # An earlier part that has all its inputs and some of its pairs, and so can do its backward pass too.
    leader: int | None


class Recording(NamedTuple):
    parts: list[Part]
    copied: frozenset[int]
    # The forward passes of several parts, which still run together.
    forward: Derived | None
    # Without a tape, a gradient is laid out like its input.
    gradient_strides: tuple[Strides, ...]


def recording_of(
    flat: FlatGraph, strides: tuple[Strides, ...], wanted: Flags, dense: Dense, is_reverse_only: bool
) -> Recording:
    """In forward mode or a transform, an input that is not wanted may still have a derivative."""
    graph = Graph.of(flat)
    elements = graph.elements(strides)
    pullback = Pullback(list(itertools.compress(graph.inputs, wanted)), elements)
    splits = is_reverse_only and not dense.is_derivative
    groups = _groups(graph.outputs, pullback, dense.tape) if splits else [tuple(range(len(graph.outputs)))]
    by_group = {x: set(pullback.path([graph.outputs[each] for each in x])) for x in groups}
    groups.sort(key=lambda outputs: -len(by_group[outputs].intersection(graph.inputs)))
    paths = [by_group[outputs] for outputs in groups]
    flags = tuple(tuple(x in path for x in graph.inputs) if is_reverse_only else wanted for path in paths)
    differentiations = _differentiations(flat, elements, tuple(groups), flags)
    parts, copied = list[Part](), set[int]()
    for outputs, path, own, differentiation in zip(groups, paths, flags, differentiations, strict=True):
        laid_out = [dense.strides[each] if dense.strides else None for each in outputs]
        laid_out += [None] * (len(differentiation.outputs) - len(outputs))
        sources, pairs = path.intersection(graph.inputs), {x for x in path if x.numel > elements}
        leaders = (
            k for k, x in enumerate(parts) if x.leader is None and sources <= paths[k] and pairs & paths[k]
        )
        laid = tuple(laid_out) if dense.strides else ()
        parts.append(Part(differentiation, outputs, own, laid, next(leaders, None)))
        held = _factors(path) if dense.tape is None else dense.tape.held(outputs)
        copied |= differentiation.reads.difference(held, _scanned(path), dense.private)
    joined = [node for part in parts for node in part.differentiation.outputs]
    like_inputs = tuple(dense_like(leaf.shape, own) for leaf, own in zip(graph.inputs, strides, strict=True))
    return Recording(parts, frozenset(copied), Derived.of(joined) if parts[1:] else None, like_inputs)


@functools.lru_cache(maxsize=MAX_RECORDINGS)
def _differentiations(
    flat: FlatGraph, elements: int, groups: tuple[tuple[int, ...], ...], wanted: tuple[Flags, ...]
) -> list[Differentiation]:
    """The steps of a loop share them, though their tapes differ in the positions that they slice."""
    inputs, outputs = Graph.of(flat)
    graphs = (Graph(inputs, [outputs[each] for each in group]) for group in groups)
    return [Differentiation(graph, elements, own) for graph, own in zip(graphs, wanted, strict=True)]


def _groups(outputs: Sequence[Node], pullback: Pullback, tape: Tape | None) -> list[tuple[int, ...]]:
    """Outputs share a node if they have the same sources, and torch too would take one backward pass only."""
    groups: list[tuple[set[Node], set[Hashable], list[int]]] = []
    for position, output in enumerate(outputs):
        if path := pullback.path([output]):
            sources = {node for node in path if node.kind == "input"}
            saving: set[Hashable] = {_operation(node) for node in path if _saves_tensors(node)}
            if tape is not None:
                saving.add(tape.operation(position))
            for others, shared, members in groups:
                if others == sources and shared & saving:
                    shared &= saving
                    members.append(position)
                    break
            else:
                groups.append((sources, saving, [position]))
    first, *rest = [members for _, _, members in groups] or [[]]
    first += (position for position, output in enumerate(outputs) if not pullback.is_active(output))
    return [tuple(sorted(members)) for members in (first, *rest)]


def _operation(node: Node) -> Hashable:
    """The parts of a scan's state come from one."""
    return node.operands if node.kind == "scan" else node


def _saves_tensors(node: Node) -> bool:
    """To miss an operation only costs a second pass over the pairs."""
    if node.op == "mul":
        return all(operand.shape for operand in node.operands)
    is_sum = isinstance(node.attr, Scan) and node.attr.name == "sum"
    return node.op in ("exp", "pow", "sqrt", "norm_root") or (node.kind == "scan" and not is_sum)


def _factors(path: Collection[Node]) -> set[int]:
    """The inputs that torch surely holds: those that multiply a value with a gradient.

    A product may copy a batch of matrices, so only a vector or one matrix counts.
    """
    held = set()
    for product in (node for node in path if node.op == "mul"):
        for factor, other in (product.operands, product.operands[::-1]):
            while factor.kind == "view" and all(step > 0 for x in factor.coordinates for _, step in x.terms):
                factor = factor.operands[0]
            if other in path and factor.kind == "input" and sum(size > 1 for size in factor.shape) <= 2:
                held.add(factor.data.position)
    return held


def _scanned(path: Collection[Node]) -> set[int]:
    """The inputs that a combine function gets, which torch's own `associative_scan` holds."""
    scans = (x for x in path if isinstance(x.attr, Scan) and isinstance(x.attr.name, Combiner))
    operands = [operand for scan in scans for operand in scan.operands]
    viewed = walk(operands, lambda node: node.operands if node.kind == "view" or _is_widened(node) else ())
    return {node.data.position for node in viewed if node.kind == "input"}


def _is_widened(node: Node) -> bool:
    return node.op in ("cast", "alias") and node.dtype is dtypes.computed_in(node.operands[0].dtype)
