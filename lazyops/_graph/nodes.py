"""The graph's node, and its flat form that is the key of a plan.

Its kinds are the compiler's, in `codegen/ir/formula.py`, and some that `_expansion` spells in those: because
their gradient is not that of their spelling, or because the spelling depends on sizes. These have the records
below, but for "reshape", a "nonzero" with only its flags, and three maps that steer a gradient. "detach"
stops it, "proxy" sends it elsewhere, and "detach_unless" has the values of its second operand and stops it
where its first is false. `complexes` adds some kinds, and takes all complex dtypes away before a run.
"""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from lazyops._codegen.vocabulary import HasAttr, Sparsity, traversal
from lazyops._compat.numpy_inputs import Unshared
from lazyops._errors import DeviceError, ShapeError

MAX_RANK = 16
MAX_NODES = 20_000
# Positions, and the ends of the tiles that hold them, must fit in int64.
MAX_LENGTH = 2**62
CPU = torch.device("cpu")

Shape = tuple[int, ...]


class Along(NamedTuple):
    """Of a "cat", and of "others", which is for each element the product of the rest."""

    axis: int


class Amax(NamedTuple):
    """An extreme whose winners share the gradient."""

    name: str
    axes: tuple[int, ...]


class TopK(NamedTuple):
    axis: int
    largest: bool
    part: Literal["values", "indices"]


class Blocks(NamedTuple):
    """A block mask. Its operands are two tables for each side."""

    by_row: Sparsity
    by_column: Sparsity


class Node(HasAttr):
    """Its values never change. `device` is None for what can join any device, such as a number."""

    __slots__ = ("attr", "data", "device", "dtype", "kind", "numel", "op", "operands", "shape", "twin")
    # This and `numel` follow from the rest, and are kept because every pass over a graph reads them.
    op: str
    # Only on a value of a fused function: what torch would have made.
    twin: Any

    def __init__(
        self,
        kind: str,
        attr: Hashable,
        shape: Shape,
        dtype: torch.dtype,
        operands: tuple[Node, ...] = (),
        device: torch.device | None = None,
        data: Any = None,
    ) -> None:
        if len(shape) > MAX_RANK:
            raise ShapeError(f"shape {shape} has {len(shape)} dimensions, and the limit is {MAX_RANK}")
        for operand in operands:
            if device is None:
                device = operand.device
            elif operand.device is not None and operand.device != device:
                places = " and ".join(f"{each.shape} on {each.device}" for each in operands if each.device)
                raise DeviceError(f"operands must be on one device, but got shapes {places}")
        self.kind = kind
        self.attr = attr
        self.op = self.attr if kind == "map" else ""
        self.shape: Shape = shape
        self.numel: int = math.prod(shape)
        self.dtype = dtype
        self.operands = operands
        self.device: torch.device | None = device
        self.data = data
        self.twin = None

    def under(self, *passed: str) -> Node:
        """The first node on the way down that is of none of these kinds or ops."""
        node = self
        while (node.op or node.kind) in passed:
            node = node.operands[0]
        return node

    def become_alias(self, leaf: Node) -> None:
        """Read the values from a leaf that holds them, and let go of the operands."""
        self.kind, self.attr, self.op, self.operands = "map", "alias", "alias", (leaf,)

    def become(self, other: Node) -> None:
        """Get the same values in the way that the other does."""
        self.kind, self.attr, self.op, self.operands = other.kind, other.attr, other.op, other.operands

    def over(self, operands: Sequence[Node]) -> Node:
        """The same operation on other operands of the same shapes."""
        if all(map(operator.is_, operands, self.operands)):
            return self
        return Node(self.kind, self.attr, self.shape, self.dtype, tuple(operands))


class Unlisted:
    """An input's data that most formulas can do without, and that is not stored: a selection's positions."""

    requires_grad = False

    def resolved(self, roots: Sequence[Node]) -> list[Node]:
        """The same values from a graph that has no such input."""
        raise NotImplementedError

    def read(self) -> torch.Tensor:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class FlatGraph:
    """A graph without its data. Steps are plain tuples, which are quick to build and to hash.

    Equal ones are one object for as long as it is in use, so the caches that it is a key of hash no steps.
    """

    steps: tuple[tuple[Any, ...], ...]
    outputs: tuple[int, ...]

    @functools.cached_property
    def has_opaque(self) -> bool:
        """Whether torch must run some of it. See `opaque.py`."""
        return any(step[0] == "opaque" for step in self.steps)

    @functools.cached_property
    def has_complex(self) -> bool:
        return any(dtype.is_complex for _, _, _, dtype, _ in self.steps)


_flat_graphs = weakref.WeakValueDictionary[Hashable, FlatGraph]()


def device_of(node: Node) -> torch.device:
    return node.device or torch.get_default_device()


def walk(roots: Iterable[Node], children: Callable[[Node], Sequence[Node]] | None = None) -> list[Node]:
    """Every node under the roots, once, with children before their parents."""
    if children is not None:
        return traversal.post_order(roots, children)
    return list(positions_under(roots))


def positions_under(roots: Iterable[Node]) -> dict[Node, int]:
    """The nodes of `walk`, with their places in it. This takes half the time of a general traversal."""
    positions: dict[Node, int] = {}
    for root in roots:
        # The path down to the node, each with the operands that are left to visit.
        path: Any = None
        node, rest = root, iter(root.operands)
        while node not in positions:
            for operand in rest:
                if operand not in positions:
                    if operand.operands:
                        path, node, rest = (path, node, rest), operand, iter(operand.operands)
                        break
                    positions[operand] = len(positions)
            else:
                positions[node] = len(positions)
                if path:
                    path, node, rest = path
    return positions


def steps_of(positions: dict[Node, int]) -> tuple[tuple[Any, ...], ...]:
    """Those of a flat graph."""
    place = positions.__getitem__
    return tuple([(x.kind, x.attr, x.shape, x.dtype, tuple(map(place, x.operands))) for x in positions])


def inputs_of(roots: Sequence[Node]) -> list[Node]:
    """Those that `flatten` gives."""
    inputs = [node for node in positions_under(roots) if node.kind == "input"]
    return flatten(roots)[1] if any(isinstance(each.data, Unlisted) for each in inputs) else inputs


def flatten(roots: Sequence[Node]) -> tuple[FlatGraph, list[Node], list[Any]]:
    """The flat graph, its input nodes and the values of its scalars."""
    positions = positions_under(roots)
    inputs, scalars = [], []
    for node in positions:
        if node.kind == "input":
            if isinstance(node.data, Unlisted):
                return flatten(node.data.resolved(roots))
            inputs.append(node)
        elif node.kind == "scalar":
            scalars.append(node.data)
    key = steps_of(positions), tuple([positions[root] for root in roots])
    return _flat_graphs.get(key) or _flat_graphs.setdefault(key, FlatGraph(*key)), inputs, scalars


def with_data(
    roots: Sequence[Node], device: torch.device
) -> tuple[FlatGraph, list[torch.Tensor], list[float]]:
    """Inputs are looked at here, not when they are wrapped, so that an expression follows updates."""
    flat, inputs, scalars = flatten(roots)
    if len(flat.steps) > MAX_NODES:
        raise ValueError(
            f"the formula has {len(flat.steps):,} nodes, and the limit is {MAX_NODES:,} nodes. "
            "Call materialize() on an intermediate value to cut it in two."
        )
    return flat, [_current(leaf, device) for leaf in inputs], scalars


def _current(leaf: Node, device: torch.device) -> torch.Tensor:
    tensor: torch.Tensor = leaf.data.read() if type(leaf.data) is Unshared else leaf.data
    home, built_on = tensor.device, leaf.device or CPU
    if tensor.shape != leaf.shape or tensor.dtype is not leaf.dtype or home != built_on:
        raise ShapeError(
            f"a tensor was {leaf.dtype} {leaf.shape} on {built_on} when the expression was built, and is "
            f"now {tensor.dtype} {tuple(tensor.shape)} on {home}. Build the expression again."
        )
    return tensor if home == device else tensor.to(device)
