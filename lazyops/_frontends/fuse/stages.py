"""Evaluates a long graph, as a loop builds, one stage after another.

The stages of a loop are alike, so they share their kernels however many times it runs.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

import torch

from lazyops._codegen.vocabulary import SHORT_AXIS, Reduce, dense_strides, dtypes
from lazyops._compat import torch_internals
from lazyops._evaluation.evaluate import evaluate
from lazyops._evaluation.recording import Dense
from lazyops._frontends.fuse import memory, scalings, stencils
from lazyops._frontends.fuse.inputs import Leaf, records_gradient
from lazyops._frontends.fuse.tape import Tape, twin_of
from lazyops._graph import Node, device_of, walk
from lazyops._graph.elementwise import widened
from lazyops._graph.nodes import TopK, inputs_of, positions_under, steps_of
from lazyops._graph.softmax_sums import within_sums

# A graph is one program up to this many reductions in a row.
MAX_DEPTH = 4
# A stage also ends within a chain of operations, at a length between these.
MIN_CHAIN, MAX_CHAIN = 48, 256
# In a chain, the use of a reduction counts as this many operations.
REDUCTION_WEIGHT = 12
# A stage with more values than this is several programs.
MAX_WIDTH = 8
# For so many graphs, of up to so many nodes, it is remembered whether they are simple.
MAX_KNOWN, MAX_KNOWN_NODES = 256, 512

_REDUCTIONS = ("reduce", "amax", "topk")
_VIEWS = ("view", "alias", "detach")
_NO_MARK: tuple[str, ...] = ("~",)

Tensors = dict[Node, torch.Tensor]

_simple: dict[Hashable, bool] = {}


def dense_code(roots: Sequence[Node], inputs: Sequence[Node]) -> Dense:
    """What torch would have done to give the roots. The inputs are those of their flat graph."""
    twins = list(map(twin_of, roots))
    strides = tuple(None if x is None or x.strides == dense_strides(x.shape) else x.strides for x in twins)
    strides = strides if any(strides) else ()
    if not records_gradient(inputs):
        return Dense(strides)
    private = (slot for slot, leaf in enumerate(inputs) if isinstance(leaf, Leaf) and leaf.is_private)
    return Dense(strides, Tape.of(roots, inputs), frozenset(private))


def _evaluated(roots: Sequence[Node]) -> Sequence[torch.Tensor]:
    # A root with no history has no gradient, unless it reads an earlier stage.
    has_history = any((twin := twin_of(x)) is None or twin.operands or x.op == "alias" for x in roots)
    inputs = inputs_of(roots) if has_history and torch.is_grad_enabled() else []
    dense = dense_code(roots, inputs)
    if any(getattr(leaf.data, "requires_grad", False) for leaf in inputs):
        # From its second use on, as in a loop, one copy of an input serves all backward passes.
        shared = {k: x for k, x in enumerate(inputs) if isinstance(x, Leaf) and x.count_use() > 1}
        held = dense.tape.held(tuple(range(len(roots)))) if shared and dense.tape else ()
        for slot in shared.keys() - held:
            shared[slot].take_copy()
            dense = dense._replace(private=dense.private | {slot})
    return evaluate(roots, dense=dense)


def on_their_devices(roots: Sequence[Node]) -> Tensors:
    groups = defaultdict(list)
    for root in dict.fromkeys(roots):
        groups[device_of(root)].append(root)
    tensors: Tensors = {}
    for group in groups.values():
        tensors.update(zip(group, _evaluated(group), strict=True))
    return tensors


def _mark(node: Node) -> tuple[str, ...]:
    """It tells a place in a loop's body from most others, and is the same in every iteration."""
    return tuple(each.op or each.kind for each in (node, *node.operands))


def shared_by(ends: Collection[Node], nodes: Sequence[Node], elements: int) -> set[Node]:
    """The small values that several of the ends are made from, as a loop's outputs are from its state."""
    shared: set[Node] = set()
    owners: dict[Node, set[Node]] = defaultdict(set)
    for node in reversed(nodes):
        own = owners.pop(node, set()) | ({node} if node in ends else set())
        if len(own) > 1 and node.operands and node.under(*_VIEWS) is node and node.numel <= elements:
            shared.add(node)
            own = {node}
        for operand in node.operands if node.numel <= elements else ():
            if len(owners[operand]) < 2:
                owners[operand] |= own
    return shared


def _shared(nodes: Sequence[Node], roots: Collection[Node], elements: int) -> set[Node]:
    """Where a loop seems to have collected its outputs."""
    if len(roots) > MAX_WIDTH:
        return shared_by(set(roots), nodes, elements)
    # A few count too if they are stacked and each takes a reduction: their gradient is slow to compile.
    stacks = (node for node in nodes if node.kind == "cat" and len(node.operands) > MAX_DEPTH)
    pieces = {piece for stack in stacks for piece in stack.operands}
    is_heavy = 0 < len(pieces) <= sum(node.kind in _REDUCTIONS for node in nodes) and records_gradient(nodes)
    return shared_by(pieces, nodes, elements) if is_heavy else set()


def _fits(node: Node, elements: int) -> bool:
    """A scatter's table is stored in any case, and to fill it again would take a pass over the pairs."""
    return node.numel <= elements or node.kind == "scatter"


def _never_stored(nodes: Sequence[Node]) -> set[Node]:
    """Where a cut would cost attention its one pass, and what serves only to state a gradient."""
    inner = within_sums(nodes)
    if all(node.op != "proxy" for node in nodes):
        return inner
    evaluated = walk(set(nodes) - operands_of(nodes), lambda x: x.operands[: 1 if x.op == "proxy" else None])
    return inner | set(nodes).difference(evaluated)


def _levels(nodes: Sequence[Node], cuts: Collection[Node], elements: int) -> dict[Node, int]:
    """How many stages must finish before a node has its value.

    A chain is cut where its least mark recurs, so that the pieces of a loop start at the same place.
    """
    levels: dict[Node, int] = {}
    chains: dict[Node, tuple[int, tuple[str, ...]]] = {}
    inner = _never_stored(nodes)
    for node in nodes:
        level = max((levels[x] + (x in cuts) for x in node.operands), default=0)
        length, least = max((chains[x] for x in node.operands if levels[x] == level), default=(0, _NO_MARK))
        if node.operands and _fits(node, elements) and node not in inner:
            mark = _mark(node)
            reduces = node.kind in _REDUCTIONS and node.operands[0].numel > SHORT_AXIS * node.numel
            if (
                reduces
                or node.kind == "scatter"
                or length >= MAX_CHAIN
                or (length >= MIN_CHAIN and mark == least)
            ):
                level, length, least = level + 1, 0, _NO_MARK
            elif length > MIN_CHAIN // 4:  # the start may come before the loop
                least = min(least, mark)
        level = max(level, node in cuts)
        weight = REDUCTION_WEIGHT if any(x.kind in _REDUCTIONS for x in node.operands) else 1
        levels[node], chains[node] = level, (length + weight, least)
    return levels


def _carried(nodes: Sequence[Node], levels: dict[Node, int], elements: int) -> set[Node]:
    """The pairs that a loop updates, if they fit. Otherwise each stage must redo all before it."""
    carried: set[Node] = set()
    rounds: dict[Node, int] = {}
    for node in (node for node in nodes if node.numel > elements):
        earlier = [x for x in node.operands if x in rounds and levels[x] < levels[node]]
        rounds[node] = max((rounds[x] + (x in earlier) for x in node.operands if x in rounds), default=0)
        carried.update(_to_store(x) for x in earlier if rounds[x])
    if max(rounds.values(), default=0) <= MAX_DEPTH:
        return set()
    sizes = [each.numel * dtypes.computed_in(each.dtype).itemsize for each in carried]
    if records_gradient(nodes):  # which keeps them all
        return carried if sum(sizes) <= memory.workspace_bytes(device_of(nodes[-1])) // 2 else set()
    return carried if max(sizes) <= memory.spare_bytes(device_of(nodes[-1])) else set()


def _is_long(levels: dict[Node, int], depth: int = MAX_DEPTH) -> bool:
    return max(levels.values(), default=0) > depth or len(levels) > MAX_DEPTH * MAX_CHAIN


def is_long(roots: Sequence[Node], elements: int, depth: int) -> bool:
    nodes = walk(roots)
    return _is_long(_levels(nodes, _shared(nodes, roots, elements), elements), depth)


def is_simple(roots: Sequence[Node], *limits: int) -> bool:
    """Whether it is short, with no new chain of scalings and no stencil, by each limit of elements.

    To find out takes longer than to run most such graphs, and each layer and step of a model has the same.
    """
    positions = positions_under(roots)
    if len(positions) > MAX_KNOWN_NODES:
        return False
    # With the steps, this is all that those three questions read.
    inputs = [
        (getattr(x.data, "requires_grad", False), isinstance(x, Leaf) and x.origin is None)
        for x in positions
        if x.kind == "input"
    ]
    modes = torch.is_grad_enabled(), torch_internals.in_transform(), torch_internals.in_forward_mode()
    key = steps_of(positions), tuple(map(positions.get, roots)), tuple(inputs), limits, modes
    if (answer := _simple.get(key)) is None:
        if len(_simple) >= MAX_KNOWN:
            _simple.clear()
        answer = _simple[key] = not any(
            is_long(roots, elements, MAX_DEPTH)
            or scalings.chains(roots, elements, (), ())
            or stencils.has_many_routes(roots, elements)
            for elements in set(limits)
        )
    return answer


def _to_store(node: Node) -> Node:
    """What is under its views. A cut in the middle of torch's operation would lose the gradient's layout."""
    lowest, stored = node.under(*_VIEWS), None
    while node is not lowest:
        stored = node if twin_of(node) and node.numel <= lowest.numel else stored
        node = node.operands[0]
    if stored is None and lowest.op == "cast" and not twin_of(lowest) and twin_of(lowest.operands[0]):
        return _to_store(lowest.operands[0])  # the operation has only rounded or promoted its operand
    return lowest if stored is None or twin_of(lowest) else stored


def searches_in(roots: Iterable[Node]) -> set[Hashable]:
    """The searches for the positions of extremes, each known by the node that gives the extremes."""
    found: set[Hashable] = set()
    for node in walk(roots):
        if node.kind == "reduce" and (name := node.record(Reduce).name) in ("argmax", "argmin"):
            found.add((Reduce(name.removeprefix("arg"), node.axis), node.operands, node.shape))
        elif node.kind == "topk":
            found.add((node.record(TopK)._replace(part="values"), node.operands, node.shape))
    return found


def is_extreme(node: Node) -> bool:
    """Whether any search could find it."""
    source = node.under(*_VIEWS)
    return source.kind == "topk" or (source.kind in _REDUCTIONS and source.attr.name in ("max", "min"))


def is_found_by(searches: Collection[Hashable], node: Node, elements: int) -> bool:
    """Whether it is small and costs nothing beside them, where later it would take a pass of its own."""
    source = node.under(*_VIEWS)
    return node.numel <= elements and (source.attr, source.operands, source.shape) in searches


def operands_of(nodes: Iterable[Node]) -> set[Node]:
    return {operand for node in nodes for operand in node.operands}


def _stages(
    roots: Sequence[Node],
    elements: int,
    used_later: Collection[Node] | None,
    watched: Collection[Node],
    cuts: set[Node],
) -> list[tuple[int, list[Node]]]:
    """Each with its level, in order. They hold values of at most `elements`, and the watched ones."""
    nodes = walk(roots)
    levels = _levels(nodes, cuts | _shared(nodes, roots, elements), elements)
    if not cuts and not _is_long(levels):
        return _short_stages(nodes, roots, elements, used_later, watched)
    kept: set[Node] = set()
    carried, inner = _carried(nodes, levels, elements), _never_stored(nodes)
    for node in nodes:
        is_small = node.numel <= elements and node not in inner
        kept.update(x for x in node.operands if levels[x] and (levels[node] > levels[x] or not is_small))
    return _grouped(levels, (*kept - inner, *roots, *(used_later or ())), elements, watched, carried)


def _short_stages(
    nodes: Sequence[Node],
    roots: Sequence[Node],
    elements: int,
    used_later: Collection[Node] | None,
    watched: Collection[Node],
) -> list[tuple[int, list[Node]]]:
    """A short graph has one level, and is cut only at the values that are needed for their own sake."""
    if used_later is None and not watched:
        return []
    return _grouped(dict.fromkeys(nodes, 1), (*roots, *(used_later or ())), elements, watched, ())


def _grouped(
    levels: dict[Node, int],
    needed: Iterable[Node],
    elements: int,
    watched: Collection[Node],
    carried: Collection[Node],
) -> list[tuple[int, list[Node]]]:
    """The stages. `levels` has all nodes, each after its operands."""
    kept = set(map(_to_store, needed))
    stages = defaultdict(list)
    with_data: set[Node] = set()
    # How many watched values in a row lead up to each node, with itself, where there are any.
    generations: dict[Node, int] = {}
    for node, level in levels.items():
        if node.kind == "input" or not with_data.isdisjoint(node.operands):
            with_data.add(node)
        generation = 0
        for operand in node.operands if generations else ():
            generation = max(generation, generations.get(operand, 0))
        is_watched = node in watched
        if generation or is_watched:
            generations[node] = generation + is_watched
        is_storable = node in kept and node.operands and _fits(node, elements)
        if is_watched or node in carried or (is_storable and (node in with_data or level > 1)):
            stages[max(level, 1), generation].append(node)
    return [
        (level, stage[start : start + MAX_WIDTH])
        for (level, _), stage in sorted(stages.items())
        for start in range(0, len(stage), MAX_WIDTH)
    ]


def _run(stage: Sequence[Node], wanted: Collection[Node], copied: float) -> Tensors:
    """Compute the nodes and make them read their results.

    Those that are wanted get a tensor of their own, up to `copied` elements.
    """
    computed = [node if node in wanted else widened(node) for node in stage]
    for node, source in zip(stage, computed, strict=True):
        source.twin = twin_of(node)  # a widened half is still that value of torch's
    tensors = on_their_devices(computed)
    for node, source in zip(stage, computed, strict=True):
        tensor = tensors[source]
        if node not in wanted:
            leaf = Leaf(tensor, is_private=True)
        elif node.numel <= copied:  # whoever gets the tensor may write to it
            leaf = Leaf(tensor.clone(), is_private=True)
        else:
            leaf = Leaf(tensor.view_as(tensor))
        leaf.stand_for(node)
    return {node: tensors[node] for node in stage if node in wanted}


def in_stages(
    roots: Sequence[Node],
    elements: int,
    used_later: Collection[Node] | None,
    watched: Collection[Node],
    cuts: set[Node],
) -> Tensors:
    """`used_later` is None if the roots are the last values to be computed. A stage ends at each cut.

    Gradients pass through the tensor of each `watched` root, where a hook or `autograd.grad` finds them.
    """
    prepare = stencils.preparation(roots, elements)
    pending = deque(_stages(roots, elements, used_later, watched, cuts))
    return _run_all(pending, roots, elements if used_later is None else math.inf, prepare)


def in_simple_stages(
    roots: Sequence[Node], elements: int, used_later: Collection[Node] | None, watched: Collection[Node]
) -> Tensors:
    """Likewise, where `is_simple` holds."""
    pending = deque(_short_stages(walk(roots), roots, elements, used_later, watched))
    return _run_all(pending, roots, elements if used_later is None else math.inf, lambda stage: stage)


def _run_all(
    pending: deque[tuple[int, list[Node]]],
    roots: Sequence[Node],
    copied: float,
    prepare: Callable[[list[Node]], list[Node]],
) -> Tensors:
    wanted = set(roots)
    tensors: Tensors = {}
    while pending:  # a finished stage is let go of, and so is its memory
        tensors |= _run(prepare(pending.popleft()[1]), wanted, copied)
    return tensors | on_their_devices(prepare([root for root in roots if root not in tensors]))


def run_early_stages(
    alive: Sequence[Node], elements: int, watched: Collection[Node], cuts: set[Node]
) -> Tensors:
    """The last stage of an unfinished graph may still grow, so it waits."""
    prepare = stencils.preparation(alive, elements)
    tensors: Tensors = {}
    pending = deque(_stages(alive, elements, None, watched, cuts))
    while pending and pending[0][0] < pending[-1][0] - 1:
        tensors |= _run(prepare(pending.popleft()[1]), watched, math.inf)
    return tensors
