"""The values of one call of a fused function: their formulas, and their memory once something needs it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from lazyops import _torch_internals
from lazyops._elementwise import detached
from lazyops._errors import unsupported
from lazyops._fuse import stages
from lazyops._fuse.deferred import Deferred, Handler, root_of, tensors_in
from lazyops._fuse.inputs import Inputs, Leaf
from lazyops._graph import Node, device_of, walk

# A value is of the order of the inputs up to this many times the largest, and always up to the floor.
SIZE_RATIO = 16
SIZE_FLOOR = 2**14
# What holds no data, as `torch.zeros(n, d)`, has a size that the code asks for in so many words.
MAX_DECLARED_ELEMENTS = 2**28
# Between stages, values are stored up to this many times the largest input.
STAGE_RATIO = 4
# Fewer operations than this are always one program.
STAGED_FROM = 40


@dataclass(frozen=True, eq=False)
class Result:
    """A value to compute. It takes a deferred one's place, so that what else refers to that can be told."""

    node: Node
    records: bool


class Values:
    def __init__(self, handler: Handler) -> None:
        self._handler = weakref.ref(handler)
        self.inputs = Inputs()
        self.arguments: Any = None
        self._made: list[weakref.ref[Deferred]] = []
        self._operations = 0
        self._records = False
        self._has_read = False

    def new(self, node: Node, needs_gradient: bool) -> Deferred:
        handler = self._handler()
        assert handler is not None
        value = Deferred.of(node, device_of(node), handler)
        self.assign(value, node, needs_gradient)
        self._made.append(weakref.ref(value))
        return value

    def assign(self, value: Deferred, node: Node, needs_gradient: bool) -> None:
        records = torch.is_grad_enabled()
        value.node, value.records = node, records
        value.needs_gradient = needs_gradient and records and node.dtype.is_floating_point
        self._operations += 1
        self._records |= records

    def alive(self) -> list[Deferred]:
        """Those that are in use and have no memory."""
        self._made = [made for made in self._made if made() is not None]
        return [value for made in self._made if (value := made()) is not None and value.stored is None]

    def node_of(self, tensor: torch.Tensor, records: bool = True) -> Node:
        """Its contents now. `records` says whether their user takes part in gradients."""
        if not isinstance(tensor, Deferred):
            return self.inputs.leaf(tensor)
        if tensor.stored is not None:
            return self.inputs.leaf(tensor.stored)
        if tensor.view_of is not None:
            self._follow_base(tensor)
        return _as_seen(tensor, records)

    def _follow_base(self, value: Deferred) -> None:
        views: list[Deferred] = []
        base: torch.Tensor = value
        while isinstance(base, Deferred) and base.stored is None and base.view_of is not None:
            views.append(base)
            base = base.view_of.base
        for view in reversed(views):
            assert view.view_of is not None
            current = self.contents(view.view_of.base)
            if current is not view.base_node:
                base = view.view_of.base
                seen = (
                    _as_seen(base, view.records)
                    if isinstance(base, Deferred) and base.stored is None
                    else current
                )
                view.node, view.base_node = view.view_of.of_node(seen), current

    def contents(self, tensor: torch.Tensor) -> Node:
        """What changes exactly when the tensor is written to."""
        if isinstance(tensor, Deferred) and tensor.stored is None:
            return tensor.node
        return self.node_of(tensor)

    def is_of_the_order_of_inputs(self, node: Node) -> bool:
        return node.numel <= SIZE_FLOOR or node.numel <= SIZE_RATIO * self.inputs.largest()

    def has_pairs(self, arguments: Any) -> bool:
        with _torch_internals.without_torch_functions():
            tensors = tensors_in(arguments)
            self._measure(tensors)
            return any(
                isinstance(x, Deferred) and x.stored is None and not self._can_store(x) for x in tensors
            )

    def _measure(self, tensors: Iterable[torch.Tensor]) -> None:
        every = (*tensors, *tensors_in(self.arguments))
        self.inputs.measure(tensor for tensor in every if not isinstance(tensor, Deferred))

    def read(self, value: torch.Tensor, name: str, reason: str) -> torch.Tensor:
        """For a value whose data decides what is built."""
        self._has_read = True
        self.store([value], name, reason, ())
        return self.tensor_of(value)

    def is_one_program(self, results: Sequence[Node]) -> bool:
        """Whether one call of `evaluate` on the results is all that there is to do."""
        if self._has_read or len(set(map(device_of, results))) > 1 or self.alive():
            return False
        return self._operations < STAGED_FROM or not stages.is_long(results, self._stage_elements())

    def _stage_elements(self) -> int:
        return STAGE_RATIO * max(self.inputs.largest(), 1)

    def _can_store(self, value: Deferred) -> bool:
        node = value.node
        if self.is_of_the_order_of_inputs(node):
            return True
        root = root_of(value)
        needs_no_copy = root is not value and (
            not isinstance(root, Deferred) or self.is_of_the_order_of_inputs(root.node)
        )
        return node.numel <= MAX_DECLARED_ELEMENTS and (needs_no_copy or not stages.has_data(node))

    def store(
        self, tensors: Sequence[torch.Tensor], name: str, reason: str, written: Sequence[torch.Tensor]
    ) -> None:
        """Give memory to the operands of an operation that runs in torch."""
        self._measure(tensors)
        owners: dict[int, Deferred] = {}
        for value in tensors:
            if not isinstance(value, Deferred) or value.stored is not None:
                continue
            root = root_of(value)
            # A slice of a pairwise value can be stored to be read, but a write to it would be lost.
            owner = root if isinstance(root, Deferred) else None
            if (
                owner is not None
                and not self._can_store(owner)
                and not any(value is each for each in written)
            ):
                owner = value
            if not self._can_store(value) or (owner is not None and not self._can_store(owner)):
                shape = max(
                    (value, value if owner is None else owner), key=lambda each: each.node.numel
                ).node.shape
                raise unsupported(
                    f"{name} cannot be fused, as {reason}. To run it in torch would store a pairwise value "
                    f"of shape {shape}, from inputs of at most {self.inputs.largest():,} elements"
                )
            if owner is not None:
                owners[id(owner)] = owner
        if owners:
            self._store_early(list(owners.values()))

    def _results_of(self, values: Iterable[Deferred]) -> list[Result]:
        return [Result(self.node_of(value, records=False), value.records) for value in values]

    def _store_early(self, values: list[Deferred]) -> None:
        results = self._results_of(values)
        leaves = [node for node in walk(result.node for result in results) if isinstance(node, Leaf)]
        if self._records and any(leaf.data.requires_grad for leaf in leaves):
            # The backward pass will read them, and the function may yet write to them.
            for leaf in leaves:
                leaf.take_copy()
        tensors = self._evaluate(results, used_later=[value.node for value in self.alive()])
        for value, tensor in zip(values, tensors, strict=True):
            value.stored = tensor

    def tensor_of(self, value: torch.Tensor) -> torch.Tensor:
        """After `store`. A view is taken by torch, so that it shares memory as it would undecorated."""
        views: list[Deferred] = []
        while isinstance(value, Deferred) and value.stored is None and value.view_of is not None:
            views.append(value)
            value = value.view_of.base
        if isinstance(value, Deferred):
            assert value.stored is not None
            value = value.stored
        for view in reversed(views):
            assert view.view_of is not None
            with torch.set_grad_enabled(view.records):
                value = view.view_of.of_tensor(value)
        return value

    def _evaluate(self, results: Sequence[Result], used_later: list[Node] | None) -> list[torch.Tensor]:
        nodes = [result.node for result in results]
        for leaf in self.inputs.leaves():
            leaf.require_unchanged()
        with torch.set_grad_enabled(self._records):
            if nodes and (used_later is not None or self._operations >= STAGED_FROM):
                stages.store_stages(nodes, self._stage_elements(), Leaf.private, used_later)
            tensors = stages.on_their_devices(nodes)
        return [
            tensors[x.node] if x.records or not self._records else tensors[x.node].detach() for x in results
        ]

    def finish(self, results: Sequence[Result]) -> list[torch.Tensor]:
        """Evaluate the results, and the values that the function has left elsewhere, as in an attribute."""
        left, wanted = self.alive(), {result.node for result in results}
        storable = [
            (value, result)
            for value, result in zip(left, self._results_of(left), strict=True)
            if result.node in wanted or self.is_of_the_order_of_inputs(result.node)
        ]
        if len(storable) < len(left):  # these stay formulas, of the inputs as they are now
            for leaf in self.inputs.leaves():
                leaf.take_copy()
        tensors = self._evaluate([*results, *(result for _, result in storable)], used_later=None)
        for (value, _), tensor in zip(storable, tensors[len(results) :], strict=True):
            value.stored = tensor
        if self._made:
            self._make_plain()
        return tensors[: len(results)]

    def _make_plain(self) -> None:
        """Turn each stored value that is still in use into an ordinary tensor, keeping its identity."""
        values = [value for made in self._made if (value := made()) is not None and value.stored is not None]
        self._made = []
        for value in values:
            assert value.stored is not None
            # One that something else refers to weakly stays a stand-in, which passes every operation on.
            with suppress(RuntimeError), torch.enable_grad():
                torch.utils.swap_tensors(value, value.stored.view_as(value.stored))


def _as_seen(value: Deferred, records: bool) -> Node:
    hidden = records and not value.records and value.node.dtype.is_floating_point
    return detached(value.node) if hidden else value.node
