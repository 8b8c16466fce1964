"""A flat graph's derivatives: what its forward pass saves, and the graphs of its gradients and tangents.

Small results of long loops become extra outputs of the forward pass. Forward mode is the pullback of the
pullback, and needs no rules.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from lazyops._codegen.vocabulary import SHORT_AXIS, Reduce, dtypes
from lazyops._gradients.pullback import Pullback
from lazyops._graph import Node, leaves, walk
from lazyops._graph.derived import Derived, Graph, Interner, placeholder, replaced
from lazyops._graph.elementwise import alias, narrowed, widened
from lazyops._graph.softmax_sums import canonical, products_under_softmax
from lazyops._graph.sorting import with_topk

Flags = tuple[bool, ...]


class Results(NamedTuple):
    """A flat graph that gives values for some positions of a list. The others have none."""

    derived: Derived
    positions: tuple[int, ...]


class Differentiation:
    """Its flat graphs take the inputs, then the saved outputs of `forward`, then gradients or tangents."""

    def __init__(self, graph: Graph, elements: int, wanted: Flags) -> None:
        self._intern = Interner()
        self._inputs, self.outputs = graph.inputs, self._intern(canonical(with_topk(graph.outputs)))
        self._elements = elements
        self._pullback = functools.cache(lambda flags: Pullback([*compress(graph.inputs, flags)], elements))
        self.differentiable = functools.cache(self._differentiable)
        self.gradients = functools.cache(self._gradients)
        self.tangents = functools.cache(self._tangents)

        seeds = [(output, placeholder(output, -1)) for output in self.outputs]
        gradients = self._intern(list(self._pullback(wanted)(seeds).values()))
        needed = set(walk(gradients))
        # The positions of the inputs that a backward pass may read.
        self.reads = frozenset(position for position, leaf in enumerate(self._inputs) if leaf in needed)
        worth_saving = self._worth_saving(gradients, {seed for _, seed in seeds})
        self.outputs = [
            alias(x, x.dtype) if x in worth_saving and _is_saved_apart(x) else x for x in self.outputs
        ]
        kept = self._intern([widened(node) for node in worth_saving])
        self.outputs += [node for node in kept if node not in self.outputs]
        self.saved = [self.outputs.index(node) for node in kept]
        self.forward = Derived.of(self.outputs)
        self._kept = worth_saving
        self._known = _from_slots(worth_saving, len(self._inputs))
        self._first_free_slot = len(self._inputs) + len(kept)

    def _differentiable(self, wanted: Flags) -> Flags:
        return tuple(map(self._pullback(wanted).is_active, self.outputs))

    def _worth_saving(self, gradients: Sequence[Node], seeds: set[Node]) -> list[Node]:
        """Small results of long loops that the gradients need and the forward pass has nearly for free."""
        forward = set(walk(self.outputs))
        loops = {_loop_of(node) for node in forward if self._is_stored_loop(node)}
        late, scores = set(seeds), products_under_softmax(forward)
        after_a_loop: set[Node] = set()
        saved: set[Node] = set()
        for node in walk(gradients):
            is_loop = self._is_stored_loop(node) and len(node.operands) == 1 and node not in scores
            is_at_hand = is_loop and (node in forward or _finds_positions(node))
            is_at_hand |= node.kind == "scatter" and node in forward and node.numel <= self._elements
            if not late.isdisjoint(node.operands):
                late.add(node)
            elif is_at_hand or (node.kind == "scan" and node in self.outputs):
                saved.add(node)
            elif is_loop and _loop_of(node) in loops and after_a_loop.isdisjoint(node.operands):
                # As the slope of a kernel sum along its rows, which can share the forward pass's loop.
                saved.add(node)
            if is_loop or not after_a_loop.isdisjoint(node.operands):
                after_a_loop.add(node)
        still_needed = walk(gradients, lambda node: () if node in saved else node.operands)
        return [node for node in still_needed if node in saved]

    def _is_stored_loop(self, node: Node) -> bool:
        if node.kind not in ("reduce", "amax", "topk") or node.numel > self._elements:
            return False
        return node.kind == "topk" or node.operands[0].numel > SHORT_AXIS * node.numel

    def _results(self, values: dict[int, Node]) -> Results:
        roots = replaced(self._intern(list(values.values())), self._known)
        return Results(Derived.of(roots), tuple(values))

    def _gradients(self, given: Flags, wanted: Flags) -> Results:
        found = self._pullback(wanted)(_seeds(self.outputs, given, self._first_free_slot))
        return self._results({k: found[leaf] for k, leaf in enumerate(self._inputs) if leaf in found})

    def gradients_with(
        self, others: Sequence[Differentiation], given: Sequence[Flags], wanted: Flags
    ) -> Results:
        """For more outputs of its graph. After the inputs come each one's saved outputs and gradients."""
        if not others:
            return self.gradients(given[0], wanted)
        intern, slot = Interner(), len(self._inputs)
        known: dict[Node, Node] = {}
        seeds: list[tuple[Node, Node]] = []
        for member, flags in zip((self, *others), given, strict=True):
            known = _from_slots(intern(member._kept), slot) | known
            seeds += _seeds(intern(member.outputs), flags, slot + len(member._kept))
            slot += len(member._kept) + len(flags)
        found = Pullback([*compress(self._inputs, wanted)], self._elements)(seeds)
        values = {k: found[leaf] for k, leaf in enumerate(self._inputs) if leaf in found}
        return Results(Derived.of(replaced(intern(list(values.values())), known)), tuple(values))

    def _tangents(self, given: Flags, wanted: Flags) -> Results:
        """The gradients are linear in those of the outputs, and their pullback is the forward derivative."""
        unknowns = [leaves.filled(output.shape, 0, output.dtype) for output in self.outputs]
        gradients = self._pullback(given)(list(zip(self.outputs, unknowns, strict=True)))
        tangents = _seeds(self._inputs, given, self._first_free_slot)
        seeds = [(gradients[x], tangent) for x, tangent in tangents if x in gradients]
        found = Pullback(unknowns, self._elements)(seeds)
        return self._results({k: found.get(zero, zero) for k, zero in enumerate(unknowns) if wanted[k]})


def _from_slots(saved: Sequence[Node], first: int) -> dict[Node, Node]:
    return {x: narrowed(placeholder(widened(x), slot), x.dtype) for slot, x in enumerate(saved, first)}


def _seeds(nodes: Sequence[Node], given: Flags, first: int) -> list[tuple[Node, Node]]:
    slots = enumerate(zip(nodes, given, strict=True), first)
    return [(node, placeholder(node, slot)) for slot, (node, flag) in slots if flag]


def _is_saved_apart(result: Node) -> bool:
    """A half is saved as it was computed. torch saves no sum, so the user may write to one."""
    return result.dtype in dtypes.HALVES or result.kind == "reduce"


def _finds_positions(node: Node) -> bool:
    return node.kind == "topk" or (isinstance(node.attr, Reduce) and "arg" in node.attr.name)


def _loop_of(node: Node) -> tuple[tuple[int, bool], ...] | None:
    """A reduction's long axes, and which of them it runs along."""
    if node.kind != "reduce":
        return None
    sizes = enumerate(node.operands[0].shape)
    return tuple((size, axis == node.axis) for axis, size in sizes if size > SHORT_AXIS)
