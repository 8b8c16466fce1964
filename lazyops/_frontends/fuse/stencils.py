"""Steps of a stencil on a pairwise value, which torch runs on one tile at a time.

As one formula, each step would multiply the code and the work by the number of its neighbours. Here a tile
and its margin are stored from step to step. The compiler makes the values under the steps for each tile, and
reduces those over them for each strip of tiles. A backward pass computes both again.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyops._codegen.vocabulary import dtypes
from lazyops._compat import torch_internals
from lazyops._evaluation import copies
from lazyops._evaluation.evaluate import evaluate
from lazyops._frontends.fuse import boxes, memory
from lazyops._frontends.fuse.boxes import Box
from lazyops._frontends.fuse.inputs import Leaf, records_gradient
from lazyops._frontends.fuse.recomputed import Recomputed
from lazyops._gradients.pullback import Pullback
from lazyops._graph import Amax, Node, device_of, gathers, leaves, reductions, views, walk
from lazyops._graph.derived import replaced
from lazyops._graph.elementwise import widened

# A formula may repeat its pairwise nodes this many times in all, at other indices. Its gradient takes kernels
# for each index, and so counts this many times.
MAX_REPEATS, GRADIENT_WEIGHT = 512, 4
# The workspace holds this many strips, or twice this many tiles and those that a backward pass keeps.
SHARES = 8
MIN_TILE = 32

_REDUCTIONS = ("reduce", "amax", "topk")
_LINEAR = ("add", "sub", "rounded_sub", "neg", "cast", "alias", "detach")
_SPELLED: dict[str, Callable[..., Tensor]] = {
    "rounded_sub": torch.sub,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
}


def _shifts(node: Node) -> bool:
    return node.kind == "cat" or (node.kind == "view" and any(each.offset for each in node.coordinates))


def has_many_routes(roots: Sequence[Node], elements: int) -> bool:
    """Each index at which a node is read is known by a number. Offsets add up in any order."""
    routes: dict[Node, set[int]] = defaultdict(set)
    nodes, repeats = walk(roots), 0
    weight = GRADIENT_WEIGHT if records_gradient(nodes) else 1
    for node in reversed(nodes):
        own = routes.pop(node, {0})
        repeats += weight * (len(own) - 1)
        if repeats > MAX_REPEATS:
            return not (torch_internals.in_transform() or torch_internals.in_forward_mode())
        for position, operand in enumerate(node.operands):
            if operand.under("view").numel > elements and operand.under("view").operands:
                by = hash(node.attr) if _shifts(node) else 0
                routes[operand].update(
                    hash((x, node.axis, position)) if node.kind == "cat" else x + by for x in own
                )
    return False


def _runs_in_torch(node: Node) -> bool:
    if node.kind == "map":
        return node.op in _LINEAR or node.op in _SPELLED or hasattr(torch, node.op)
    return node.kind == "cat" or (node.kind == "view" and boxes.is_plain_view(node))


def preparation(roots: Sequence[Node], elements: int) -> Callable[[list[Node]], list[Node]]:
    """What each stage on the way to the roots passes through, since the first few would seem harmless."""
    is_needed = has_many_routes(roots, elements)

    def prepared(stage: list[Node]) -> list[Node]:
        if is_needed:
            _store_results(stage, elements)
        return stage

    return prepared


def _store_results(roots: Sequence[Node], elements: int) -> None:
    """Make leaves of the small values and the roots that come of stencils."""
    nodes = walk(roots)
    if not any(_shifts(x) and max(y.numel for y in (x, *x.operands)) > elements for x in nodes):
        return
    # A thin slice of pairs may be on its way back into them, as in a `roll`.
    joined = (x for node in nodes if node.kind == "cat" and node.numel > elements for x in node.operands)
    pieces = {x for x in joined if x.kind == "view" and x.operands[0].numel > elements}
    shifted: set[Node] = set()
    steps: set[Node] = set()
    for node in nodes:
        under = [each for each in node.operands if each in shifted]
        if (node.numel > elements or node in pieces) and (under or _shifts(node)):
            shifted.add(node)
            grows = node.kind != "cat" and bool(under) and all(node.numel > each.numel for each in under)
            if _runs_in_torch(node) and steps.issuperset(under) and not grows:
                steps.add(node)
        if node in roots if node in shifted else under and node.numel:
            # As the values and the positions of the same extremes.
            alike = [x for x in nodes if x.kind in _REDUCTIONS and _loop_of(x) == _loop_of(node)]
            if _store(alike if node in alike else [node], shifted, steps):
                shifted.discard(node)
                steps.discard(node)
        elif node.kind in _REDUCTIONS and node.numel <= elements < node.operands[0].numel:
            Leaf(evaluate([widened(node)])[0], is_private=True).stand_for(
                node
            )  # or each tile would repeat it


def _loop_of(node: Node) -> Any:
    if node.kind not in _REDUCTIONS:
        return None
    return node.operands, node.shape, node.axis if node.kind == "topk" else reductions.name_and_axes(node)[1]


def _store(results: list[Node], shifted: set[Node], steps: set[Node]) -> bool:
    """False if no strip is small enough."""
    nodes, first = walk(results), results[0]
    workspace = memory.workspace_bytes(device_of(first))
    inputs = [node for node in nodes if node.kind == "input"]
    pullback = Pullback([x for x in inputs if x.data.requires_grad and torch.is_grad_enabled()], 0)
    records = any(map(pullback.is_active, results))
    given = (x.data if isinstance(x.data, Tensor) else x.data.read() for x in inputs)
    tensors = [(copies.copy_of(x) if records else x).to(device_of(first)) for x in given]
    # For the backward pass, by when these nodes may have become leaves.
    own: dict[Node, Node] = {}
    for x in nodes:
        data = x.data if x.kind == "scalar" else None
        own[x] = Node(x.kind, x.attr, x.shape, x.dtype, tuple(own[y] for y in x.operands), x.device, data)
    tiles = _Tiles([own[x] for x in inputs], {own[x] for x in nodes if x in steps}, records, workspace)
    if first in steps:
        found = [tiles.part(own[first], boxes.whole(first.shape), *tensors)]
    else:
        inside, ends = (shifted - steps) | set(results), [own[x] for x in results]
        above = [own[x] for x in walk(results, lambda x: x.operands if x in inside else ()) if x in inside]
        if (strips := _strips(ends, above, tiles.steps, workspace)) is None:
            # Ties share a gradient among all the axes, so only then may they be taken in turn.
            is_nested = first.kind == "amax" and not records and len(first.record(Amax).axes) > 1
            return is_nested and _store([_by_rows(first)], shifted, steps)
        axis, parts = strips
        each = [Recomputed.apply(functools.partial(_strip, tiles, ends, above, x), *tensors) for x in parts]
        found = [torch.cat(pieces, axis) if parts[1:] else pieces[0] for pieces in zip(*each, strict=True)]
    for node, tensor in zip(results, found, strict=True):
        Leaf(tensor if pullback.is_active(node) else tensor.detach(), is_private=True).stand_for(node)
    return True


def _by_rows(extreme: Node) -> Node:
    """Make it the extreme of those along its last axis, which are returned."""
    name, axes = extreme.record(Amax)
    rows = reductions.reduce(name, extreme.operands[0], axes[-1], extreme.dtype)
    extreme.become_alias(reductions.nested(name, rows, axes[:-1], extreme.dtype))
    return rows


def _takes_strips(node: Node) -> bool:
    if node.kind == "view":
        return boxes.has_unit_steps(node)
    return node.kind in ("map", "gather", "scan") or (node.kind in _REDUCTIONS and not node.operands[1:])


def _bytes(needed: dict[Node, Box], nodes: Collection[Node]) -> int:
    return max(boxes.volume(box) * node.dtype.itemsize for node, box in needed.items() if node in nodes)


def _strips(
    results: Sequence[Node], above: Sequence[Node], steps: set[Node], workspace: int
) -> tuple[int, list[Box]] | None:
    """The axis that the results are cut along, and their parts."""
    everything = boxes.whole(results[0].shape)

    def fits(box: Box) -> bool:
        return _bytes(boxes.needed(above, results, box), steps) <= workspace // SHARES

    if not all(map(_takes_strips, above)):
        return None
    if fits(everything):
        return 0, [everything]
    whole_axes = {node.axis for node in results if node.kind in ("topk", "scan")}
    for axis, length in sorted(enumerate(results[0].shape), key=lambda each: -each[1]):
        while length > 1 and axis not in whole_axes:
            length = -(-length // 2)
            if fits(boxes.along(everything, axis, ((0, length),))):
                return axis, boxes.cut(everything, axis, length)
    return None


def _strip(
    tiles: _Tiles, results: Sequence[Node], above: Sequence[Node], box: Box, *tensors: Tensor
) -> Sequence[Tensor]:
    parts: dict[tuple[Node, Box], Node] = {}

    def part(node: Node, box: Box) -> Node:
        if (node, box) not in parts:
            parts[node, box] = made(node, box)
        return parts[node, box]

    def made(node: Node, box: Box) -> Node:
        if node in tiles.steps:
            return Leaf(tiles.part(node, box, *tensors), is_private=True)
        if node not in above:
            return tiles.under(node, box, tensors)
        asked = zip(node.operands, boxes.of_operands(node, box), strict=True)
        operands = tuple(part(operand, its) for operand, its in asked if its is not None)
        if node.kind == "view":
            return views.view(
                operands[0], boxes.shape_of(box), [(0, x.terms) for x in views.moving_terms(node)]
            )
        return Node(node.kind, node.attr, boxes.shape_of(box), node.dtype, operands)

    found = evaluate([widened(part(result, box)) for result in results])
    parts.clear()  # these functions refer to each other, and so outlive the call
    return found


class _Tiles:
    """Its methods take the tensors of the inputs, as a backward pass has its own."""

    def __init__(self, inputs: Sequence[Node], steps: set[Node], records: bool, workspace: int) -> None:
        self._inputs, self.steps, self._records, self._workspace = inputs, steps, records, workspace

    def under(self, node: Node, box: Box, tensors: Sequence[Tensor]) -> Node:
        """A part of a value that the compiler makes."""
        given = {old: Leaf(new, is_private=True) for old, new in zip(self._inputs, tensors, strict=True)}
        indices: dict[int, int | Node] = {}
        for axis, spans in enumerate(box):
            if spans != ((0, node.shape[axis]),):
                positions = torch.cat([torch.arange(*span, device=device_of(node)) for span in spans])
                indices[axis] = views.place(Leaf(positions, is_private=True), [axis], len(box))
        (node,) = replaced([node], given)
        return gathers.pick(node, boxes.shape_of(box), indices, "clamp") if indices else node

    def part(self, root: Node, box: Box, *tensors: Tensor) -> Tensor:
        nodes = [x for x in walk([root], lambda x: x.operands if x in self.steps else ()) if x in self.steps]
        saving = [x for x in nodes if x.kind == "map" and x.op not in _LINEAR and not _only_scales(x)]
        room = self._workspace // (2 * (SHARES + 2 * len(saving) * self._records))
        lengths = list(boxes.shape_of(box))
        while max(lengths) > MIN_TILE:
            first = tuple(((spans[0][0], spans[0][0] + n),) for spans, n in zip(box, lengths, strict=True))
            needed = boxes.needed(nodes, [root], first)
            if _bytes(needed, needed) <= room:
                break
            lengths[lengths.index(max(lengths))] = -(-max(lengths) // 2)

        def joined(box: Box, axis: int) -> Tensor:
            if axis == len(box):
                tile: Tensor = Recomputed.apply(functools.partial(self._tile, nodes, box), *tensors)[0]
                return tile
            pieces = [joined(each, axis + 1) for each in boxes.cut(box, axis, lengths[axis])]
            return torch.cat(pieces, axis) if pieces[1:] else pieces[0]

        return joined(box, 0)

    def _tile(self, nodes: Sequence[Node], box: Box, *tensors: Tensor) -> list[Tensor]:
        needed, device = boxes.needed(nodes, nodes[-1:], box), device_of(nodes[-1])
        last_users = {operand: node for node in nodes if node in needed for operand in node.operands}
        held: dict[Node, Tensor] = {}

        def read(node: Node, part: Box) -> Tensor:
            if node.kind in ("scalar", "constant"):
                return torch.full((), _number(node), dtype=dtypes.computed_in(node.dtype), device=device)
            if node not in held:
                source = leaves.pinned(self.under(node, needed[node], tensors), device)
                held[node] = evaluate([source])[0]
            return boxes.read(held[node], needed[node], part)

        for node in filter(needed.__contains__, nodes):
            asked = zip(node.operands, boxes.of_operands(node, needed[node]), strict=True)
            held[node] = _applied(
                node, needed[node], [read(x, part) for x, part in asked if part is not None]
            )
            for operand in node.operands:
                if last_users[operand] is node:
                    held.pop(operand, None)
        return [held[nodes[-1]].contiguous()]


def _only_scales(node: Node) -> bool:
    return node.op in ("mul", "div") and any(each.kind in ("scalar", "constant") for each in node.operands)


def _number(node: Node) -> float:
    number: float = node.data if node.kind == "scalar" else node.number
    return number


def _applied(node: Node, box: Box, operands: list[Tensor]) -> Tensor:
    source = operands[0]
    if node.kind == "cat":
        return torch.cat(operands, node.axis) if operands[1:] else source
    if node.kind == "view":
        axes = [each.terms[0][0] if each.terms else None for each in views.moving_terms(node)]
        order = sorted(range(len(axes)), key=lambda axis: axes[axis] or 0)
        shape = boxes.shape_of(box)
        return (
            source.permute(order).reshape([n if k in axes else 1 for k, n in enumerate(shape)]).expand(shape)
        )
    if node.op in ("cast", "alias", "detach"):
        return source.detach() if node.op == "detach" else source.to(node.dtype)
    if node.op == "pow" and node.operands[1].kind in ("scalar", "constant"):
        return source ** _number(node.operands[1])
    return (_SPELLED.get(node.op) or getattr(torch, node.op))(*operands)
