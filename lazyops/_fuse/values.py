"""The values of one call of a fused function: their formulas, and their memory once something needs it."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from lazyops import _torch_internals
from lazyops._errors import unsupported
from lazyops._fuse import stages
from lazyops._fuse.deferred import Deferred, Handler, root_of, steps_to, tensors_in, viewed, views_above
from lazyops._fuse.inputs import Inputs, Leaf
from lazyops._graph import Node, device_of, walk
from lazyops._graph.elementwise import detached

# A value is of the order of the inputs up to this many times the largest, and always up to the floor.
SIZE_RATIO = 16
SIZE_FLOOR = 2**14
# What holds no data, as `torch.zeros(n, d)`, has a size that the code asks for in so many words.
MAX_DECLARED_ELEMENTS = 2**28
# Between stages, values are stored up to this many times the largest input.
STAGE_RATIO = 4
# Fewer operations than this are always one program.
STAGED_FROM = 40
# A loop is evaluated as it goes, so that it does not hold on to the tensors of every iteration.
CUT_EVERY = 1024


class Values:
    def __init__(self, handler: Handler, is_pure: bool) -> None:
        self._handler = weakref.ref(handler)
        self.inputs = Inputs(is_pure)
        # None once the function has returned.
        self.arguments: Any = None
        self._formulas: list[weakref.ref[Deferred]] = []
        self._stored: list[weakref.ref[Deferred]] = []
        self._operations = 0
        self._next_cut = CUT_EVERY
        self.records = False
        self.has_evaluated = False
        # The node and the result of a `nonzero`, for as long as it is the function's last use of torch.
        self.last_listing: tuple[Node, Any] | None = None
        # The operations that were programs of their own.
        self.ran_apart: dict[str, None] = {}
        self.checkpoint = _torch_internals.checkpoint_hooks()

    def new(self, node: Node, needs_gradient: bool) -> Deferred:
        handler = self._handler()
        assert handler is not None
        value = Deferred.of(node, device_of(node), handler)
        self.assign(value, node, needs_gradient)
        self._formulas.append(weakref.ref(value))
        return value

    def assign(self, value: Deferred, node: Node, needs_gradient: bool) -> None:
        records = torch.is_grad_enabled()
        value.node, value.records = node, records
        value.needs_gradient = needs_gradient and records and node.dtype.is_floating_point
        self._operations += 1
        self.records |= records

    def alive(self) -> list[Deferred]:
        """Those that are in use and have no memory."""
        values = [value for made in self._formulas if (value := made()) is not None and value.stored is None]
        self._formulas = list(map(weakref.ref, values))
        return values

    def give_memory(self, value: Deferred, tensor: torch.Tensor) -> None:
        value.stored = tensor
        self._stored.append(weakref.ref(value))

    def take_stored(self) -> list[Deferred]:
        """Those that are in use and have memory. Nothing here refers to them afterwards."""
        values = [value for made in self._stored if (value := made()) is not None]
        self._stored, self._formulas = [], []
        return values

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
        for view in views_above(value):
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
        self.has_evaluated = True
        return self.store([value], name, reason, ())[id(value)]

    @contextmanager
    def reading(self, node: Node) -> Iterator[None]:
        """To evaluate something without a gradient from a node, which itself stays a formula."""
        self.has_evaluated = True
        for leaf in walk([node]):
            if isinstance(leaf, Leaf):
                leaf.require_unchanged()
        with torch.no_grad():
            yield

    def is_one_program(self, nodes: Sequence[Node]) -> bool:
        return self._operations < STAGED_FROM or not stages.is_long(nodes, self._stage_elements())

    def _stage_elements(self) -> int:
        return STAGE_RATIO * max(self.inputs.largest(), 1)

    def _can_store(self, value: Deferred) -> bool:
        node = value.node
        # To use a value after the call is to ask for it as a result.
        if self.arguments is None or self.is_of_the_order_of_inputs(node):
            return True
        if node.numel > MAX_DECLARED_ELEMENTS:
            return False
        root = root_of(value)
        needs_no_copy = root is not value and (not isinstance(root, Deferred) or self._can_store(root))
        return needs_no_copy or value.is_declared or not stages.has_data(node)

    def _owner(self, value: Deferred, name: str, reason: str, is_written: bool) -> torch.Tensor:
        """What must have memory for torch to use the value."""
        root = root_of(value)
        # A slice of a pairwise value can be computed to be read, but a write to it would be lost.
        owner = value if isinstance(root, Deferred) and not is_written and not self._can_store(root) else root
        for each in (owner, value):
            if isinstance(each, Deferred) and not self._can_store(each):
                raise unsupported(
                    f"{name} cannot be fused, as {reason}. To run it in torch would store a pairwise value "
                    f"of shape {each.node.shape}, from inputs of at most {self.inputs.largest():,} elements"
                )
        return owner

    def store(
        self, operands: Sequence[torch.Tensor], name: str, reason: str, written: Sequence[torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        """Real tensors for the operands of an operation that runs in torch, by the operands' `id`."""
        self._measure(operands)
        targets = set(map(id, written))
        formulas = {id(x): x for x in operands if isinstance(x, Deferred) and x.stored is None}
        owners = [self._owner(value, name, reason, key in targets) for key, value in formulas.items()]
        tensors = self._store_early([owner for owner in owners if isinstance(owner, Deferred)])
        for value in operands:
            if id(value) not in tensors:
                tensors[id(value)] = viewed(root_of(value), steps_to(value))
                if id(value) in targets and id(value) in formulas and formulas[id(value)].stored is None:
                    # A view keeps what is done to it, as by `requires_grad_`.
                    self.give_memory(formulas[id(value)], tensors[id(value)])
        return tensors

    def take_views(self) -> None:
        """Have torch take those whose base has memory."""
        for value in self.alive():
            if not isinstance(root := root_of(value), Deferred):
                self.give_memory(value, viewed(root, steps_to(value)))

    def watch_views(self, operands: Sequence[torch.Tensor], name: str, reason: str) -> None:
        """Make the gradients of the formulas that use these views pass through their tensors."""
        for value in operands:
            if isinstance(value, Deferred) and value.stored is None and value.view_of and value.ndim:
                node = self.node_of(value)
                tensor = self.store([value], name, reason, [value])[id(value)]
                node.become_alias(Leaf.private(tensor.clone()))

    def _watched(self, values: Iterable[Deferred], nodes: Collection[Node]) -> list[Deferred]:
        """Those among the nodes whose gradient the function may yet ask for."""
        owners = (value for value in values if value.needs_gradient and value.view_of is None)
        return [x for x in owners if x.node in nodes and x.node.numel <= self._stage_elements()]

    def _before_evaluating_early(self, roots: Iterable[Node]) -> set[Node]:
        self.has_evaluated = True
        nodes = walk(roots)
        leaves = [node for node in nodes if isinstance(node, Leaf)]
        is_saved = self.records and any(leaf.data.requires_grad for leaf in leaves)
        for leaf in leaves:
            leaf.require_unchanged()
            if is_saved:  # the backward pass will read it, and the function may yet write to it
                leaf.take_copy()
        return set(nodes)

    def _store_early(self, values: list[Deferred]) -> dict[int, torch.Tensor]:
        if not values:
            return {}
        alive = self.alive()
        searches = stages.searches_in(self.node_of(value, records=False) for value in values)
        values = [
            *values,
            *(
                x
                for x in alive
                if x.view_of is None and stages.is_found_by(searches, x.node, self._stage_elements())
            ),
        ]
        nodes = self._before_evaluating_early([self.node_of(value, records=False) for value in values])
        watched = [*self._watched(alive, nodes), *(x for x in values if x.needs_gradient and not x.view_of)]
        every = {id(value): value for value in (*values, *watched)}
        roots, used_later = [value.node for value in every.values()], [value.node for value in alive]
        with self._evaluating():
            computed = stages.in_stages(roots, self._stage_elements(), used_later, {x.node for x in watched})
        tensors = {key: self.as_made(computed[value.node], value.records) for key, value in every.items()}
        for key, value in every.items():
            if value.view_of is None:  # a slice of a pairwise value goes on following it
                self.give_memory(value, tensors[key])
        return tensors

    def keep_graph_short(self) -> None:
        if self._operations < self._next_cut:
            return
        self._next_cut = self._operations + CUT_EVERY
        self._measure(())
        alive = self.alive()
        roots = [value.node for value in alive]
        watched = self._watched(alive, self._before_evaluating_early(roots))
        with self._evaluating():
            computed = stages.run_early_stages(roots, self._stage_elements(), {x.node for x in watched})
        for value in watched:
            if value.node in computed:
                self.give_memory(value, computed[value.node])

    def evaluate(self, nodes: Sequence[Node], watched: Collection[Node]) -> stages.Tensors:
        """The last values of the call."""
        for leaf in self.inputs.leaves():
            leaf.require_unchanged()
        with torch.set_grad_enabled(self.records):
            if nodes and (watched or self._operations >= STAGED_FROM):
                return stages.in_stages(nodes, self._stage_elements(), None, watched)
            return stages.on_their_devices(nodes)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """The formulas were not made in the modes that the function is in now."""
        with (
            _torch_internals.recording_gradients(self.records),
            _torch_internals.outside_checkpoints(self.checkpoint),
        ):
            yield

    def as_made(self, tensor: torch.Tensor, records: bool) -> torch.Tensor:
        return tensor if records or not self.records else tensor.detach()


def _as_seen(value: Deferred, records: bool) -> Node:
    hidden = records and not value.records and value.node.dtype.is_floating_point
    return detached(value.node) if hidden else value.node
